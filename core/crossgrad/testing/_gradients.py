"""Checks of which gradients `backward` gives, and in what form."""

from __future__ import annotations

import contextlib

import numpy as np
import pytest

from .. import SGD, ConversionError, CrossgradError, NotSupportedError
from ..plugin import NDArray, Wanted, to_numpy
from ._base import ModelKit, expect, expect_close, expecting_no_error, sample, step
from ._direct import Direct


def _complex(seed: int) -> NDArray:
    return (sample(2, 3, seed=seed) + 1j * sample(2, 3, seed=seed + 10)).astype(np.complex64)


class GradientChecks(ModelKit):
    def test_gradients_are_like_what_they_belong_to(self) -> None:
        model, X = self._dense().model, sample(5, 4)
        input_grads, weight_grads = Direct(model).gradients(X, sample(5, 3))
        params = model.get_params()
        advice = "backward must give a gradient for each input, and the weights' under get_variables' names"
        expect(len(input_grads) == 1 and weight_grads.keys() == params.keys(), advice)
        for grad, owner in [(input_grads[0], X), *((weight_grads[name], params[name]) for name in params)]:
            expect(grad is not None, advice)
            found, wanted = (f"{array.dtype} {array.shape}" for array in (to_numpy(grad), owner))
            expect(found == wanted, f"backward gives a gradient of {found} for an array of {wanted}")
            arithmetic = "backward must give dense arrays that support `+`, and `*` by a float"
            expect_close((grad + grad) * 0.25, to_numpy(grad) / 2, arithmetic)

    def test_each_gradient_may_be_wanted_alone(self) -> None:
        direct, X, dY = Direct(self._dense().model), sample(5, 4), sample(5, 3)
        (input_grad,), weight_grads = direct.gradients(X, dY)
        (alone,), _ = direct.gradients(X, dY, wanted=Wanted((True,), weights=False))
        expect_close(alone, to_numpy(input_grad), "backward is wrong when `wanted.weights` is False")
        input_grads, found = direct.gradients(X, dY, wanted=Wanted((False,), weights=True))
        for name, grad in weight_grads.items():
            expect_close(found.get(name), to_numpy(grad), "backward is wrong when no input is `wanted`")
        is_none = [grad is None for grad in input_grads]
        expect(is_none == [True], "backward must give None for an input that is not `wanted`")

    def test_a_backward_pass_for_the_inputs_alone_leaves_later_ones_whole(self) -> None:
        direct, X, dY = Direct(self._dense().model), sample(5, 4), sample(5, 3)
        (of_input,), of_weights = direct.gradients(X, dY)
        dX, expected = to_numpy(of_input), {name: to_numpy(grad) for name, grad in of_weights.items()}
        _, residuals = direct.forward(X)
        input_grads, _ = direct.backward(residuals, dY, inputs_only=True)
        expect_close(input_grads[0], dX, "backward must give the inputs' gradients with `inputs_only`")
        if not getattr(residuals, "is_reusable", False):
            _, residuals = direct.forward(X)
        _, weight_grads = direct.backward(residuals, dY)
        for name, grad in expected.items():
            expect_close(weight_grads.get(name), grad, "`inputs_only` must hold for one backward alone")

    def test_one_input_among_several_may_be_wanted(self) -> None:
        gate, x, h, c, dY = (sample(2, 3, seed=seed) for seed in range(5))
        direct = Direct(self.wrap(self.recurrent(gate.copy())))
        wanted = Wanted((False, True, False), weights=True)
        (dx, dh, dc), _ = direct.gradients((x, (h, c)), dY, None, None, wanted=wanted)
        advice = "forward and backward must follow each flag in `wanted.inputs`, by position"
        expect_close(dh, dY * gate * (c * gate + x), advice, 1e-4)
        expect(dx is None and dc is None, f"{advice}, and give None for the other inputs")

    def test_reusable_residuals_serve_twice(self) -> None:
        dense, X = self._dense(), sample(5, 4)
        direct, grads = Direct(dense.model), [sample(5, 3, seed=seed) for seed in range(2)]
        for _ in range(3):  # a plugin may compile what it is asked for again
            direct.gradients(X, grads[0])
        _, residuals = direct.forward(X)
        if not getattr(residuals, "is_reusable", False):
            pytest.skip("the residuals do not say that they are reusable")
        advice = (
            "backward must leave residuals whole if they say `is_reusable`, and give each call new arrays "
            "that hold only that call's gradients"
        )
        with expecting_no_error(advice):
            answers = [direct.backward(residuals, dY) for dY in grads]
        for dY, (input_grads, weight_grads) in zip(grads, answers, strict=True):
            dX, d_weight, d_bias = dense.gradients(X, dY)
            expect_close(input_grads[0], dX, advice)
            for name, expected in dense.named(d_weight, d_bias).items():
                expect_close(weight_grads.get(name), expected, advice)

    def test_all_gradients_may_be_none(self) -> None:
        direct = Direct(self._dense().model)
        advice = (
            "when all `grads` are None, backward must give None for each input, and leave out each weight"
        )
        with expecting_no_error(advice):
            input_grads, weight_grads = direct.gradients(sample(5, 4), None)
        expect([grad is None for grad in input_grads] == [True] and not weight_grads, advice)

    @pytest.mark.parametrize("used", [0, 1])
    def test_a_weight_that_only_feeds_an_output_without_a_gradient_stays(self, used: int) -> None:
        # The shapes tell the weights apart, whatever their names.
        weights, X = [sample(2, 3), sample(1, 3)], sample(2, 3, seed=1)
        model = self.wrap(self.two_outputs(weights[0].copy(), weights[1].copy()))
        model.begin_update(X)[1]((np.ones((2, 3)), np.ones((2, 3))))  # a plugin must not remember this pass
        model.clear_grads()
        dY = tuple(np.ones((2, 3)) if position == used else None for position in range(2))
        dX = model.begin_update(X)[1](dY)
        expect_close(
            dX, np.broadcast_to(weights[used], (2, 3)), "backward must treat a None gradient as zero"
        )
        model.finish_update(SGD(0.1, weight_decay=1.0))
        trained = {value.shape: value for value in model.get_params().values()}
        idle = weights[1 - used]
        advice = (
            "backward must leave out a weight that only feeds outputs whose gradient is None, or weight "
            "decay moves it. Pull back from the other outputs alone, and put no zeros in None's place"
        )
        expect_close(trained[idle.shape], idle, advice)
        grad = X.sum(axis=0, keepdims=True) if used else X
        expect_close(trained[grad.shape], 0.9 * weights[used] - 0.1 * grad, "backward lost the used weight")

    def test_a_weight_whose_gradient_is_zero_still_decays(self) -> None:
        dense = self._dense()
        dense.model.begin_update(sample(5, 4))[1](np.zeros((5, 3)))
        dense.model.finish_update(SGD(0.1, weight_decay=1.0))
        dense.weight, dense.bias = 0.9 * dense.weight, 0.9 * dense.bias
        dense.expect_params("backward must give a used weight's gradient, also when it is all zeros")

    def test_an_unused_input_gets_none_and_a_repeated_output_counts_twice(self) -> None:
        weight, X, first, second = (sample(2, 3, seed=seed) for seed in range(4))
        direct = Direct(self.wrap(self.repeated(weight.copy())))
        (dX, d_unused), _ = direct.gradients((X, X + 1), first, second)
        expect_close(dX, (first + second) * weight, "backward must sum the gradients of a repeated output")
        expect(d_unused is None, "backward must give None, not zeros, for an input that is not used")

    def test_an_integer_output_passes_by(self) -> None:
        self.require("embedding")
        weight, X, ids = sample(2, 3), sample(2, 3, seed=1), np.array([4, 7], np.int32)
        (found, Y), backprop = self.wrap(self.with_ids(weight.copy())).begin_update((X, ids))
        expect(found.dtype.kind == "i" and found.tolist() == [4, 7], "forward must keep an integer output")
        advice = "backward must match `grads` to the outputs by position, those without gradients included"
        expect_close(backprop((None, Y))[0], X * weight**2, advice)

    def test_an_empty_batch_gives_zero_gradients_or_raises(self) -> None:
        dense = self._dense()
        with contextlib.suppress(CrossgradError):  # some frameworks have no empty arrays
            dense.model.begin_update(sample(0, 4))[1](sample(0, 3))
        advice = "backward must give zeros for the weights after an empty batch, or raise"
        dense.expect_grads(np.zeros((4, 3)), np.zeros(3), advice)

    def test_a_nan_is_not_hidden(self) -> None:
        model, dY = self._dense().model, sample(5, 3)
        dY[0, 0] = np.nan
        dX = model.begin_update(sample(5, 4))[1](dY)
        shows = [np.isnan(grad).any() for grad in (dX, *model.get_grads().values())]
        expect(all(shows), "backward must pass a NaN on, or a diverging model would go unnoticed")
        expect(
            np.isnan(model.predict(np.full((5, 4), np.nan, np.float32))).all(), "forward must pass a NaN on"
        )

    def test_gradients_of_any_size_are_kept(self) -> None:
        dense, X, dY = self._dense(), sample(5, 4), sample(5, 3)
        for scale in (2.0**40, 2.0**-40):
            dense.model.clear_grads()
            dX = dense.model.begin_update(X)[1](dY * scale)
            expected, d_weight, d_bias = dense.gradients(X, dY)
            advice = "backward must not clip or round a gradient, however large or small"
            expect_close(dX / scale, expected, advice)
            for name, grad in dense.named(d_weight, d_bias).items():
                expect_close(dense.model.get_grads()[name] / scale, grad, advice)

    def test_complex_gradients_follow_torchs_convention(self) -> None:
        self.require("complex_gradients")
        if "complex64" in self.lacks_dtypes:
            self._skip_as_declared("complex64")
        weight, X, dY = _complex(0), _complex(1), _complex(2)
        try:
            model = self.wrap(self.product(weight.copy()))
            dX = model.begin_update(X)[1](dY)
        except (NotSupportedError, ConversionError) as refusal:
            pytest.skip(f'add "complex_gradients" to `lacks`, since {refusal}')
        advice = (
            "backward must follow torch's convention, where the gradient of x in x * w is dy * conj(w). "
            "If the framework gives dy * w, conjugate both what goes in and what comes out"
        )
        expect_close(dX, dY * weight.conj(), advice)
        (d_weight,) = model.get_grads().values()
        expect_close(d_weight, dY * X.conj(), advice)
        model.finish_update(SGD(0.5))
        (trained,) = model.get_params().values()
        advice = "set_variables must keep the imaginary part of a weight"
        expect_close(trained, weight - 0.5 * dY * X.conj(), advice)

    def test_frozen_weights_are_named_and_get_no_gradient(self) -> None:
        self.require("freezing")
        model = self._dense().model
        step(model, SGD(0.1), sample(5, 4))
        self.freeze(model)
        self._expect_frozen(Direct(model), set(model.get_params()))

    def test_one_weight_may_be_frozen_alone(self) -> None:
        self.require("freezing")
        dense, optimizer = self._dense(), SGD(0.1, momentum=0.9, weight_decay=1.0)
        step(dense.model, optimizer, sample(5, 4))
        self.freeze_bias(dense.model)
        self._expect_frozen(Direct(dense.model), {dense.bias_name})
        before = dense.model.get_params()
        step(dense.model, optimizer, sample(5, 4))
        moved = [name for name, value in dense.model.get_params().items() if (value != before[name]).any()]
        expect(moved == [dense.weight_name], f"create_optimizer must step only its `names`; {moved} moved")

    def _expect_frozen(self, direct: Direct, names: set[str]) -> None:
        _, weight_grads = direct.gradients(sample(5, 4), sample(5, 3))
        variables = direct.variables()
        advice = f"get_variables must name {sorted(names)} in `frozen`, and gives {sorted(variables.frozen)}"
        expect(set(variables.frozen) == names, advice)
        advice = f"backward must leave out exactly the frozen weights, and gives {sorted(weight_grads)}"
        expect(weight_grads.keys() == variables.params.keys() - names, advice)
