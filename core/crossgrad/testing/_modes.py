"""Checks that no call leaves a mode, a flag or a setting changed."""

from __future__ import annotations

import gc
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import pytest

from .. import SGD, CrossgradError, Model
from ._base import ModelKit, expect, expect_close, sample

_ADVICE = "put back what was there, part by part, and restore it in a `finally` block"


def snapshot(modes: object) -> object:
    """Copy the containers in what `modes` returned, since a live one would always equal itself."""
    if isinstance(modes, dict):
        return {key: snapshot(value) for key, value in modes.items()}
    if type(modes) in (list, tuple, set):
        return type(modes)(map(snapshot, modes))  # type: ignore[call-arg,call-overload]
    return modes


def _process_settings(model: Model) -> object:
    return np.geterr(), np.get_printoptions(), gc.isenabled(), os.getcwd()


def _interrupted(x: Any) -> Any:
    raise KeyboardInterrupt


def _expect_unchanged_by_calls(model: Model, read: Callable[[Model], object], *, refuses: bool) -> None:
    """Make every kind of call. `refuses` says whether the model raises for an input of another width."""
    before, X = snapshot(read(model)), sample(5, 4)

    def expect_unchanged(hook: str) -> None:
        now = read(model)
        expect(now == before, f"{hook} changed a mode or flag: {_ADVICE}.\nBefore: {before}\nAfter: {now}")

    model.predict(X)
    expect_unchanged("forward")
    for train in (True, False):
        Y, backprop = model.begin_update(X, train=train)
        expect_unchanged("forward")
        backprop(Y)
        expect_unchanged("backward")
        model.finish_update(SGD(0.1, max_grad_norm=1.0))
        expect_unchanged("create_optimizer, gradient_norm or set_variables")
    model.initialize(X)
    expect_unchanged("initialize")
    model.from_bytes(model.to_bytes())
    expect_unchanged("serialize or deserialize")
    for call in (model.predict, model.begin_update) if refuses else ():
        with pytest.raises(CrossgradError):
            call(sample(5, 9))
        expect_unchanged("a forward pass that raised")


class ModeChecks(ModelKit):
    def _require_modes(self, model: Model) -> None:
        if self.modes(model) is None:
            pytest.skip("supply `modes(self, model)`, if the framework or its models have any")

    def test_no_call_leaks_a_mode(self) -> None:
        model = self._dense().model
        self._require_modes(model)
        _expect_unchanged_by_calls(model, self.modes, refuses=True)

    def test_each_part_keeps_its_own_mode(self) -> None:
        self.require("submodule_modes")
        model = self.wrap(self.mixed_modes())
        self._require_modes(model)
        _expect_unchanged_by_calls(model, self.modes, refuses=False)

    def test_every_part_follows_the_mode(self) -> None:
        self.require("submodule_modes", "dropout")
        model, X = self.wrap(self.mixed_modes()), np.ones((64, 4), np.float32)
        advice = "forward must set the mode of every part of the model from `train`, not only the root's"
        expect_close(model.predict(X), X, advice)
        expect((model.begin_update(X)[0] == 0).any(), advice)

    @pytest.mark.parametrize("precision", ["float16", "bfloat16"])
    def test_mixed_precision_leaks_no_mode(self, precision: str) -> None:
        self.require("mixed_precision")
        model = self._dense(mixed_precision=precision).model
        self._require_modes(model)
        _expect_unchanged_by_calls(model, self.modes, refuses=True)

    def test_an_interrupt_leaks_no_mode(self) -> None:
        bystander = self._dense().model
        self._require_modes(bystander)
        model, before = self._wrap_function(_interrupted), snapshot(self.modes(bystander))
        for call in (model.predict, model.begin_update):
            with pytest.raises(KeyboardInterrupt):
                call(sample(5, 4))
            advice = f"forward leaves a mode changed after Ctrl-C, which is no `Exception`: {_ADVICE}"
            expect(self.modes(bystander) == before, advice)

    def test_no_call_changes_a_setting_of_numpy_or_python(self) -> None:
        model = self._dense().model
        _expect_unchanged_by_calls(model, _process_settings, refuses=True)
