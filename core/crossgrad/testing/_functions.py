"""Checks of wrapped functions: their arguments, their `params` and `state`, and `compile`."""

from __future__ import annotations

from typing import Any

import numpy as np
import pytest

from .. import SGD, ArgsKwargs
from ..plugin import Compile
from ._base import ModelKit, expect, expect_close, expect_same, sample, step
from ._direct import Direct


def _nested(params: Any, x: Any) -> Any:
    return {"z": x * params["layers"][1]["w"], "a": [x * params["layers"][0]]}


def _scaled(params: Any, x: Any) -> Any:
    return x * params["weight"]


def _summing(params: Any, state: Any, x: Any) -> Any:
    return x * params["weight"] + state["total"], {"total": state["total"] + x}


class FunctionChecks(ModelKit):
    def test_keywords_and_constants_reach_a_function(self) -> None:
        model, X = self._wrap_function(lambda x, *, factor=1.0, shift=0.0: x * factor + shift), sample(2, 3)
        advice = "forward must pass on all of `structure.unflatten(inputs)`, and key any trace by `structure`"
        for factor in (2.0, 2.0, 2.0, 3.0):
            Y = model.predict(ArgsKwargs((X,), {"factor": factor, "shift": X + 1}))
            expect_close(Y, X * factor + X + 1, advice)

    def test_a_functions_params_and_outputs_keep_their_nesting(self) -> None:
        first, second, X = (sample(2, 3, seed=seed) for seed in range(3))
        model = self._wrap_function(_nested, params={"layers": [first.copy(), {"w": second.copy()}]})
        Y, backprop = model.begin_update(X)
        advice = "forward must return `flatten(output)`, which keeps containers and the order of keys"
        expect(isinstance(Y, dict) and list(Y) == ["z", "a"] and isinstance(Y["a"], list), advice)
        expect_close(Y["z"], X * second, advice)
        expect_close(backprop({"z": X, "a": [2 * X]}), X * (second + 2 * first), advice)

    def test_a_0d_output_stays_0d(self) -> None:
        model = self._wrap_function(_scaled, params={"weight": np.array(3, np.float32)})
        Y, backprop = model.begin_update(np.array(2, np.float32))
        advice = "forward and backward must keep the shape of a 0-d array, such as a loss"
        expect_close(Y, 6, advice)
        expect_close(backprop(Y), 18, advice)
        expect_close(model.get_grads()["weight"], 12, advice)

    def test_float64_weights_keep_their_digits(self) -> None:
        if "float64" in self.lacks_dtypes:
            self._skip_as_declared("float64")
        weight, X, dY = (sample(2, 3, seed=seed).astype(np.float64) / 3 for seed in range(3))
        model = self._wrap_function(_scaled, params={"weight": weight})
        Y, backprop = model.begin_update(X)
        expect_close(Y, X * weight, "forward must compute in the weights' dtype, also float64", 1e-13)
        expect_close(backprop(dY), dY * weight, "backward must not round float64 to float32", 1e-13)
        model.finish_update(SGD(0.5))
        advice = "create_optimizer and set_variables must not round a float64 weight to float32"
        expect_close(model.get_params()["weight"], weight - 0.5 * X * dY, advice, 1e-13)

    def test_an_integer_among_the_params_is_frozen(self) -> None:
        self.require("embedding")
        params = {"weight": sample(2, 3), "sizes": np.array([2, 3], np.int32)}
        direct = Direct(self._wrap_function(_scaled, params=params))
        variables = direct.variables()
        advice = "get_variables must name in `frozen` the weights whose dtype has no gradient, and no others"
        expect(len(variables.params.keys() - set(variables.frozen)) == 1, advice)

    def test_the_callers_params_are_not_trained(self) -> None:
        weight = sample(2, 3)
        model = self._wrap_function(_scaled, params={"weight": weight})
        before = model.get_params()
        weight[...] = 0
        advice = "adapt must copy a function's `params`, as FunctionParams does"
        expect_same(model.get_params(), before, advice)
        step(model, SGD(0.1, weight_decay=1.0), sample(2, 3))
        expect_close(weight, np.zeros((2, 3)), advice)

    def test_a_copy_of_a_function_has_params_of_its_own(self) -> None:
        self.require("copy")
        model = self._wrap_function(_scaled, params={"weight": sample(2, 3)})
        twin = model.copy()
        step(model, SGD(0.5), sample(2, 3, seed=1))
        advice = "copy must give a function `params` of its own"
        expect_close(twin.predict(np.ones((2, 3), np.float32)), sample(2, 3), advice)

    @pytest.mark.parametrize("compile", [False, "auto"])
    def test_a_changed_python_value_is_seen(self, compile: Compile) -> None:
        settings, X = {"factor": 2.0}, sample(2, 3)
        model = self._wrap_function(lambda x: x * settings["factor"], compile=compile)
        advice = f"with compile={compile!r}, forward must give the eager answer. See TraceGuard"
        for factor in (2.0, 2.0, 2.0, 3.0):
            settings["factor"] = factor
            expect_close(model.predict(X), X * factor, advice)
            expect_close(model.begin_update(X)[1](X), X * factor, advice)

    def test_only_a_training_pass_keeps_a_functions_new_state(self) -> None:
        self._require_hook("adapt_with_state")
        weight, total, X = (sample(2, 3, seed=seed) for seed in range(3))
        model = self._wrap_function(_summing, params={"weight": weight}, state={"total": total})
        expect_close(model.predict(X), X * weight + total, "forward must call `native(params, state, *args)`")
        model.begin_update(X, train=False)[1](X)
        expect_same(model.get_state(), {"total": total}, "forward must drop the new state unless `train`")
        for _ in range(2):
            expect_close(model.begin_update(X)[1](X), X * weight, "backward must not differentiate state")
        expect_close(model.get_state()["total"], total + 2 * X, "forward must keep the new state in training")
        if "copy" not in self.lacks:
            expect_same(
                model.copy().get_state(), model.get_state(), "`handle.function_state` must be current"
            )
