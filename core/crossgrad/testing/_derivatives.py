"""Checks of the optional `derive` hook, against finite differences in float64."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pytest

from .. import Model
from .._training.derivative import Derivative, Mapped
from ..embedding import Guest, GuestFunction
from ..embedding._derivatives.hook import call_derive
from ..plugin import ONE_ARRAY, NDArray, Wanted, to_numpy
from ._base import Dense, ModelKit, expect, expect_close, expect_same, expecting_no_error, sample
from ._direct import Direct

Reference = Callable[[Sequence[NDArray]], Sequence[NDArray]]
_STEP = 1e-3
_TOLERANCE = 2e-4


def _slopes(function: Reference, arrays: Sequence[NDArray], directions: Sequence[NDArray]) -> list[NDArray]:
    """Return the derivative of each result along the directions, which belong to the first arrays."""

    def moved(by: float) -> Sequence[NDArray]:
        first = [x + by * direction.astype(float) for x, direction in zip(arrays, directions, strict=False)]
        return function([*first, *arrays[len(first) :]])

    return [(after - before) / (2 * _STEP) for after, before in zip(moved(_STEP), moved(-_STEP), strict=True)]


def _dense_output(dense: Dense) -> Reference:
    """Return the layer as a function of its input, its weight as it stores it, and its bias."""
    return lambda arrays: [np.tanh(arrays[0] @ (arrays[1].T if dense.transposed else arrays[1]) + arrays[2])]


def _dense_gradients(dense: Dense) -> Reference:
    def gradients(arrays: Sequence[NDArray]) -> list[NDArray]:
        X, weight, _, dY = arrays
        inner = dY * (1 - _dense_output(dense)(arrays)[0] ** 2)
        if dense.transposed:
            return [inner @ weight, inner.T @ X, inner.sum(axis=0)]
        return [inner @ weight.T, X.T @ inner, inner.sum(axis=0)]

    return gradients


def _like(arrays: Sequence[NDArray], seed: int) -> list[NDArray]:
    return [sample(*array.shape, seed=seed) for array in arrays]


def _expect_all_close(found: Sequence[Any], expected: Sequence[NDArray], advice: str) -> None:
    for actual, wanted in zip(found, expected, strict=True):
        expect_close(actual, wanted, advice, _TOLERANCE)


def _mapped_pass(model: Model, examples: NDArray) -> NDArray | None:
    """Return the outputs of `derive` at order 0, or None if it raises. The core would then loop."""
    derivative = Derivative((Mapped((0,)),), input_count=1, names=())
    try:
        (outputs,), _ = call_derive(Direct(model).layer, derivative, [examples], ONE_ARRAY, train=True)
    except Exception:
        return None
    return outputs


class DerivativeChecks(ModelKit):
    def _after_a_pass(
        self, model: Model, X: NDArray, names: Sequence[str] = ()
    ) -> tuple[GuestFunction, list[NDArray], NDArray]:
        """Run a training pass as a host would. Return it as a function, with its operands and its output."""
        self._require_hook("derive")
        guest = self._guest = Guest(model, self.framework)
        (Y,), call = guest.forward([X], ONE_ARRAY, train=True, wanted=Wanted((True,), weights=True))
        operands = [X, *map(model.get_params().__getitem__, names)]
        return GuestFunction.of_call(guest, call, names, live=False), operands, np.array(to_numpy(Y))

    def _dense_pass(self) -> tuple[Dense, GuestFunction, list[NDArray]]:
        dense = self._dense()
        function, operands, _ = self._after_a_pass(
            dense.model, sample(5, 4), [dense.weight_name, dense.bias_name]
        )
        return dense, function, operands

    def test_forward_derivatives_are_right(self) -> None:
        dense, function, operands = self._dense_pass()
        tangents = _like(operands, seed=1)
        found = function.forward([0, 1, 2], [0])([*operands, *tangents])
        expected = _slopes(_dense_output(dense), operands, tangents)
        _expect_all_close(found, expected, "derive gives a wrong forward derivative. Look at Transforms.jvp.")

    def test_second_derivatives_are_right_in_both_modes(self) -> None:
        dense, function, operands = self._dense_pass()
        every, dY, directions = [0, 1, 2], sample(5, 3), _like(operands, seed=1)
        backward = function.reverse(every, [0])
        # A Hessian is symmetric, so both modes give the same product.
        expected = _slopes(_dense_gradients(dense), [*operands, dY], directions)
        advice = "derive gives a wrong second derivative. A pullback must itself be differentiable."
        for _ in range(3):  # a plugin may compile what it is asked for again
            for second in (backward.reverse(every, every), backward.forward(every, every)):
                _expect_all_close(second([*operands, dY, *directions]), expected, advice)

    def test_third_derivatives_are_right(self) -> None:
        dense, function, operands = self._dense_pass()
        every, dY, first, second = [0, 1, 2], sample(5, 3), _like(operands, seed=1), _like(operands, seed=2)
        third = function.reverse(every, [0]).reverse(every, every).reverse(every, every)
        expected = _slopes(
            lambda arrays: _slopes(_dense_gradients(dense), arrays, first), [*operands, dY], second
        )
        for actual, wanted in zip(third([*operands, dY, *first, *second]), expected, strict=True):
            expect_close(actual, wanted, "derive gives a wrong third derivative. Transforms must nest.", 2e-3)

    def test_a_mapped_backward_pass_equals_a_loop(self) -> None:
        dense, function, operands = self._dense_pass()
        grads = sample(2, 5, 3)
        found = function.reverse([0, 1, 2], [0]).mapped([3])([*operands, grads])
        if self._guest.unmappable:
            pytest.skip("derive raised for a mapped call, so the core looped. Look at Transforms.vmap")
        rows = [_dense_gradients(dense)([*operands, dY]) for dY in grads]
        advice = (
            "derive gives a wrong mapped result. Transforms.vmap maps the first axis of arrays and results."
        )
        _expect_all_close(found, [np.stack(column) for column in zip(*rows, strict=True)], advice)

    def test_a_mapped_pass_moves_the_random_state_as_forward_does(self) -> None:
        self.require("random_state")
        self._require_hook("derive")
        model = self._dropout()
        direct = Direct(model)
        direct.mask()
        start = direct.hooks.get_random_state(direct.handle)
        first, second = direct.mask(), direct.mask()
        direct.hooks.set_random_state(direct.handle, start)
        outputs = _mapped_pass(model, np.ones((2, *first.shape), np.float32))
        if outputs is None:
            pytest.skip("derive raises for a mapped call of dropout")
        advice = "at order 0, derive must draw as one forward pass does, and leave the random state moved"
        expect(np.array_equal(outputs != 0, [first, first]) and np.array_equal(direct.mask(), second), advice)

    def test_a_mapped_pass_raises_if_its_examples_move_state_apart(self) -> None:
        self._require_hook("derive")
        advice = "at order 0, derive must raise if each example would leave other running statistics"
        expect(_mapped_pass(self._batch_norm(), sample(2, 5, 4)) is None, advice)

    def test_a_derivative_sees_the_mask_of_its_pass(self) -> None:
        self.require("random_state")
        X = np.ones((8, 16), np.float32)
        function, operands, Y = self._after_a_pass(self._dropout(), X)
        advice = "derive must draw what forward draws from the same random state"
        with expecting_no_error(advice):
            (tangent,) = function.forward([0], [0])([*operands, X])
        expect_close(tangent, Y, advice)

    def test_a_derivative_leaves_the_running_statistics_alone(self) -> None:
        model, X = self._batch_norm(), sample(5, 4)
        function, operands, _ = self._after_a_pass(model, X)
        moved_once = model.get_state()
        advice = "derive must run in training mode, where a shift of the whole batch changes nothing"
        with expecting_no_error(advice):
            (tangent,) = function.forward([0], [0])([*operands, np.ones_like(X)])
        expect_close(tangent, np.zeros_like(X), advice, _TOLERANCE)
        expect_same(model.get_state(), moved_once, "derive must write only to the variables that it is lent")
