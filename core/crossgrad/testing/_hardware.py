"""Checks of devices and mixed precision."""

from __future__ import annotations

import contextlib
import re

import numpy as np
import pytest

from .. import SGD, Adam, DeviceError, GradScaler, Linear, NotSupportedError, chain
from ._base import ModelKit, expect, expect_close, expect_same, expecting, expecting_no_error, sample, step
from ._direct import Direct
from ._modes import snapshot
from ._training import Reference


class DeviceChecks(ModelKit):
    def test_an_absent_device_is_refused_and_the_model_stays_whole(self) -> None:
        dense = self._dense()
        before = dense.model.device
        present = Direct(dense.model).hooks.list_devices()
        is_well_named = all(re.fullmatch(r"cpu|gpu:\d+|mps", name) for name in present)
        expect(
            "cpu" in present and is_well_named, f'list_devices must give "cpu", "gpu:N" or "mps": {present}'
        )
        expect(before in present, f"get_placement gives {before!r}, which is not in list_devices")
        with pytest.raises(DeviceError, match="present: cpu"):
            dense.model.to_gpu(99)
        expect(dense.model.device == before, "a refused move changed the device")
        expect_close(dense.model.predict(sample(5, 4)), dense.output(sample(5, 4)), "a refused move broke it")

    def test_gradients_and_optimizer_state_follow_the_weights(self) -> None:
        if self.device == "cpu":
            self._skip_as_declared("a second device: `device` is the CPU")
        dense, optimizer, X = self._dense(), SGD(0.1, momentum=0.9, averages=True), sample(5, 4)
        reference = Reference(dense, momentum=0.9)
        for device in (self.device, "cpu", self.device):
            Y, backprop = dense.model.begin_update(X)
            backprop(Y)
            dense.model.to_device(device)
            expect(
                dense.model.device.startswith(device), "get_placement must report where to_device moved it"
            )
            dense.model.finish_update(optimizer)
            reference.step(X, 0.1)
        dense.expect_params("to_device must move the weights with their values")

    def test_full_precision_is_a_context_that_ends(self) -> None:
        self._require_hook("full_precision")
        dense, X = self._dense(), sample(5, 4)
        hooks, before = Direct(dense.model).hooks, snapshot(self.modes(dense.model))
        advice = "full_precision must return a new context manager in each call, in which models run"
        for _ in range(2):
            with expecting_no_error(advice), hooks.full_precision() or contextlib.nullcontext():
                Y = dense.model.predict(X)
            expect_close(Y, dense.output(X), advice)
        advice = "full_precision must let an error out of its context, and restore its flags in `finally`"
        with expecting(LookupError, advice), hooks.full_precision() or contextlib.nullcontext():
            raise LookupError
        expect(self.modes(dense.model) == before, advice)

    @pytest.mark.parametrize(("precision", "tolerance"), [("float16", 5e-3), ("bfloat16", 5e-2)])
    def test_mixed_precision_computes_low_and_returns_float32(self, precision: str, tolerance: float) -> None:
        if "mixed_precision" in self.lacks:
            with pytest.raises(NotSupportedError, match="mixed precision"):
                self._dense(mixed_precision=precision)
            return
        dense = self._dense(mixed_precision=precision, grad_scaler=GradScaler(256.0))
        X, dY = sample(5, 4), sample(5, 3)
        Y, backprop = dense.model.begin_update(X)
        dX, *weight_grads = dense.gradients(X, dY)
        expect_close(backprop(dY), dX, "backward is wrong in mixed precision", tolerance)
        dense.expect_grads(
            weight_grads[0], weight_grads[1], "backward is wrong in mixed precision", tolerance
        )
        for output in (Y, dense.model.predict(X)):
            expect_close(output, dense.output(X), "forward is wrong in mixed precision", tolerance)
            expect(
                np.abs(output - dense.output(X)).max() > 1e-5, "forward must really compute in `precision`"
            )
        arrays = [Y, *dense.model.get_grads().values(), *dense.model.get_params().values()]
        expect(all(a.dtype == np.float32 for a in arrays), "forward and backward must return float32")
        dense.expect_params("forward must cast copies to `precision`, and leave the weights as they are")

    def test_an_overflow_skips_the_whole_chains_step(self) -> None:
        self.require("mixed_precision")
        layer = self._dense(mixed_precision="float16").model
        model, optimizer = chain(Linear(4, n_in=2), layer, Linear(2, n_in=3)), Adam(0.1, averages=True)
        scaler, before, X = layer.grad_scaler, model.get_params(), sample(5, 2)
        assert scaler is not None
        dX = model.begin_update(X)[1](np.full((5, 2), 1e3))
        expect_close(dX, np.zeros((5, 2)), "backward must let float16 overflow, and gradient_norm show it")
        model.finish_update(optimizer)
        expect_same(
            model.get_params(), before, "backward must let float16 overflow, so that the step is skipped"
        )
        expect((scaler.scale, scaler.skipped) == (32768, 1), f"the scale must back off once; got {scaler}")
        scaler.scale = 64.0
        step(model, optimizer, X)
        with model.use_params(optimizer.averages):
            for name, value in model.get_params().items():
                expect(np.isfinite(value).all() and (value != before[name]).any(), f"{name} did not recover")
