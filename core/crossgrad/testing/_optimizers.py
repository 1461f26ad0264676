"""Checks of what the optimizer hooks promise beyond the numbers of an ordinary run."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pytest

from .. import CheckpointError
from .._kernel.convert import numpy_copies
from ..plugin import AdamRule, NativeOptimizer, NDArray, SGDRule, Slots, Step, numpy_dtype
from ._base import (
    Dense,
    ModelKit,
    expect,
    expect_close,
    expect_same,
    expecting,
    expecting_no_error,
    sample,
    step,
)
from ._direct import Direct

RULES: dict[str, SGDRule | AdamRule] = {"sgd": SGDRule(0.9), "adam": AdamRule(0.8, 0.9, 0.05)}


def _gradients(dense: Dense, seed: int) -> dict[str, NDArray]:
    return {name: sample(*value.shape, seed=seed) for name, value in dense.model.get_params().items()}


class OptimizerChecks(ModelKit):
    @pytest.mark.parametrize("kind", RULES)
    def test_steppers_share_slots_and_leave_the_gradients_alone(self, kind: str) -> None:
        self._require_hook("create_optimizer")
        dense, rule = self._dense(), RULES[kind]
        direct, weights = Direct(dense.model), dense.model.get_params()
        expected = {name: [np.zeros_like(value) for _ in rule.slot_names] for name, value in weights.items()}
        slots = {
            name: Slots(dict(zip(rule.slot_names, map(direct.own, arrays), strict=True)))
            for name, arrays in expected.items()
        }
        both, only_bias = tuple(weights), (dense.bias_name,)
        steppers = {
            names: direct.hooks.create_optimizer(direct.handle, rule, names, [slots[name] for name in names])
            for names in (both, only_bias)
        }
        for t, names in enumerate((both, only_bias, both), start=1):
            numbers = Step(0.1, 0.95, 0.5, t, bias1=1 - 0.8**t, bias2=1 - 0.9**t)
            grads = _gradients(dense, seed=t)
            given = [direct.own(grads[name]) for name in names]
            steppers[names](given, numbers)
            for name, grad in zip(names, given, strict=True):
                expect_close(
                    grad, grads[name], "the function from create_optimizer must not write to `grads`"
                )
                weights[name], expected[name] = rule.apply(
                    weights[name], grads[name], expected[name], numbers
                )
                slots[name].updates = t
            advice = (
                "the function from create_optimizer must step only its `names`, read `slots` anew in each "
                "call, since another function may share them, and keep them current"
            )
            for name, value in dense.model.get_params().items():
                expect_close(value, weights[name], advice)
                for slot, array in zip(rule.slot_names, expected[name], strict=True):
                    expect_close(slots[name].arrays[slot], array, advice)

    def test_the_gradient_norm_is_wide_and_shows_overflow(self) -> None:
        self._require_hook("gradient_norm")
        direct = Direct(self._dense().model)

        def norm(*values: Any, dtype: str = "float32") -> float:
            arrays = [np.array(each, numpy_dtype(dtype)) for each in values]
            return direct.hooks.gradient_norm([direct.own(array) for array in arrays])

        advice = "gradient_norm must give the 2-norm of all the arrays together"
        expect(math.isclose(norm([[3, 0], [0, -4]], [12]), 13, rel_tol=1e-5), advice)
        if "complex64" not in self.lacks_dtypes and "complex_gradients" not in self.lacks:
            is_right = math.isclose(norm([3 + 4j], dtype="complex64"), 5, rel_tol=1e-5)
            expect(is_right, f"{advice}, complex ones too")
        for name in sorted({"float16", "bfloat16"} - set(self.lacks_dtypes)):
            is_wide = math.isclose(norm([320] * 1001, dtype=name), 320 * 1001**0.5, rel_tol=1e-4)
            expect(is_wide, f"gradient_norm must square and sum {name} in float32 or wider")
        for value in (np.inf, np.nan):
            shows = not math.isfinite(norm([1, 2], [1, value]))
            expect(shows, f"gradient_norm must not be finite if an element is {value}")

    def _with_own_optimizer(self, make: Callable[[Any], Any]) -> tuple[Dense, Direct, NativeOptimizer]:
        self.require("native_optimizer")
        dense = self._dense(optimizer=make)
        direct = Direct(dense.model)
        return dense, direct, direct.layer.ensure_native_optimizer()

    def test_a_native_optimizer_steps_only_the_named_weights(self) -> None:
        dense, direct, optimizer = self._with_own_optimizer(self.native_optimizer)
        grads = _gradients(dense, seed=1)
        given = direct.layer.admit(grads)
        optimizer.step(given)
        before = dense.model.get_params()[dense.weight_name]
        optimizer.step({dense.bias_name: given[dense.bias_name]})
        advice = "the `step` from adapt_optimizer must leave alone a weight that has momentum and no gradient"
        expect_close(dense.model.get_params()[dense.weight_name], before, advice, tolerance=0)
        expect_same(numpy_copies(given), grads, "the `step` from adapt_optimizer must not write to `grads`")

    def test_a_native_optimizers_state_is_replaced_whole(self) -> None:
        dense, direct, optimizer = self._with_own_optimizer(self.native_optimizer)
        weights, unused_state = dense.model.get_params(), numpy_copies(optimizer.get_state())
        grads = _gradients(dense, seed=1)
        optimizer.step(direct.layer.admit(grads))
        expected = dense.model.get_params()
        dense.model.set_params(weights)
        optimizer.set_state(unused_state)
        optimizer.step(direct.layer.admit(grads))
        advice = "the `set_state` from adapt_optimizer must replace all earlier state"
        expect_same(dense.model.get_params(), expected, advice)

    def test_a_native_optimizer_resumes_with_its_step_count(self) -> None:
        (saved, *_), (fresh, *_) = (self._with_own_optimizer(self.native_adam) for _ in range(2))
        for t in range(3):
            step(saved.model, None, sample(5, 4, seed=t))
        fresh.model.set_params(saved.model.get_params())
        state = numpy_copies(Direct(saved.model).layer.ensure_native_optimizer().get_state())
        Direct(fresh.model).layer.ensure_native_optimizer().set_state(state)
        for dense in (saved, fresh):
            step(dense.model, None, sample(5, 4, seed=3))
        advice = (
            "the `get_state` and `set_state` from adapt_optimizer must keep the step count and every slot"
        )
        expect_same(fresh.model.get_params(), saved.model.get_params(), advice)

    def test_another_kind_of_native_optimizers_state_is_refused(self) -> None:
        dense, _, adam = self._with_own_optimizer(self.native_adam)
        step(dense.model, None, sample(5, 4))
        *_, sgd = self._with_own_optimizer(self.native_optimizer)
        advice = "the `set_state` from adapt_optimizer must raise CheckpointError for another kind's state"
        with expecting(CheckpointError, advice):
            sgd.set_state(numpy_copies(adam.get_state()))

    def test_a_native_optimizers_state_follows_a_resize(self) -> None:
        self.require("resize")
        dense, _, _ = self._with_own_optimizer(self.native_optimizer)
        X = sample(5, 4)
        step(dense.model, None, X)
        first_move = dense.model.get_params()[dense.bias_name] - dense.bias
        advice = 'the `get_state` from adapt_optimizer must name its arrays "<weight\'s name>/<slot>"'
        with expecting_no_error(advice):
            dense.model.resize_output(5).begin_update(X)[1](np.zeros((5, 5)))
            dense.model.finish_update()
        expect_close(dense.model.get_params()[dense.bias_name][:3], dense.bias + 1.9 * first_move, advice)
