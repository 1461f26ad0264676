"""Checks of the hooks that describe, build, swap and constrain a model's variables."""

from __future__ import annotations

import weakref

import numpy as np
import pytest

from .. import SGD, Model, NotSupportedError
from .._kernel.convert import numpy_copies
from .._training.layer_pass import call_structure
from ..plugin import ONE_ARRAY, Spec, to_numpy
from ._base import (
    ModelKit,
    expect,
    expect_close,
    expect_same,
    expecting,
    expecting_no_error,
    sample,
    step,
    variables_of,
)
from ._direct import Direct


class VariableChecks(ModelKit):
    def _model_of_kind(self, kind: str) -> Model:
        if kind == "tied":
            return self.wrap(self.tied(sample(2, 3)))
        return self._dense().model if kind == "dense" else getattr(self, f"_{kind}")()

    @pytest.mark.parametrize("kind", ["dense", "tied", "batch_norm"])
    def test_the_variables_are_consistent(self, kind: str) -> None:
        model = self._model_of_kind(kind)
        model.predict(sample(2, 3) if kind == "tied" else sample(5, 4))
        variables = Direct(model).variables()
        params, aliases = variables.params.keys(), variables.aliases
        expect(variables.built, "get_variables must say `built` once every weight exists")
        expect(not params & variables.state.keys(), "get_variables lists a name in `params` and in `state`")
        expect(set(variables.frozen) <= params, "get_variables names in `frozen` what is not in `params`")
        is_one_way = set(aliases.values()) <= params and not aliases.keys() & params
        expect(is_one_way, "get_variables must map each further name in `aliases` to one in `params`")

    def test_each_weight_has_an_owner_for_good(self) -> None:
        self.require("shared_natives")
        models = [self._dense().model for _ in range(2)]
        first, second = (dict(Direct(model).variables().owners or {}) for model in models)
        advice = "get_variables must give each weight a weakly referenceable object of its own in `owners`"
        expect(first.keys() == models[0].get_params().keys(), advice)
        expect(len({id(owner) for owner in (*first.values(), *second.values())}) == 4, advice)
        with expecting_no_error(advice):
            references = {name: weakref.ref(owner) for name, owner in first.items()}
        step(models[0], SGD(0.1), sample(5, 4))
        models[0].set_params(models[1].get_params())
        owners = Direct(models[0]).variables().owners or {}
        is_kept = all(owners[name] is reference() for name, reference in references.items())
        expect(is_kept, "get_variables must give the same `owners` after set_variables, or slots are lost")

    def test_setting_variables_answers(self) -> None:
        dense = self._dense()
        direct = Direct(dense.model)
        with expecting_no_error("set_variables must return True, since None declines"):
            direct.hooks.set_variables(direct.handle, {dense.bias_name: direct.own(sample(3))})

    def test_reported_widths_are_true(self) -> None:
        self._require_hook("get_widths")
        direct = Direct(self._dense(4, 3).model)
        widths = direct.hooks.get_widths(direct.handle)
        is_true = widths.n_in in (None, 4) and widths.n_out in (None, 3) and not widths.preserved
        expect(is_true, f"get_widths gives {widths} for a dense layer from 4 to 3")

    def test_initializing_keeps_existing_weights(self) -> None:
        dense = self._dense()
        dense.model.initialize().initialize(sample(5, 4), np.arange(5) % 3)
        dense.expect_params("initialize must leave existing weights alone")

    @pytest.mark.parametrize("first_call", ["initialize", "begin_update"])
    def test_a_lazy_layer_is_built_by_its_first_input(self, first_call: str) -> None:
        self.require("lazy_layers")
        model, X = self.wrap(self.lazy_dense(3)), sample(5, 4)
        expect(not Direct(model).variables().built, "get_variables must say `built=False` while weights wait")
        if first_call == "initialize":
            model.initialize(X)
        else:
            model.begin_update(X)[1](sample(5, 3))
            advice = "forward must build a lazy layer before it records, or the first gradients are lost"
            expect(all(grad.any() for grad in model.get_grads().values()), advice)
        is_built = Direct(model).variables().built and any(w.size == 12 for w in model.get_params().values())
        expect(is_built, "get_variables must list a lazy layer's weights once they exist, and say `built`")

    def test_a_refused_resize_changes_nothing(self) -> None:
        self.require("resize")
        model = self.wrap(self.partly_used(sample(2, 3), sample(7))).initialize(sample(2, 3))
        before = variables_of(model)
        with expecting(NotSupportedError, "resize must raise NotSupportedError if there is no linear layer"):
            model.resize_output(5)
        expect_same(variables_of(model), before, "resize must refuse before it changes anything")

    def test_swapped_variables_are_used_and_given_back(self) -> None:
        self._require_hook("swap_variables")
        dense, X, dY = self._dense(), sample(5, 4), sample(5, 3)
        direct, own = Direct(dense.model), dense.model.get_params()
        owners = dict(direct.variables().owners or {})
        (dX,), weight_grads = direct.gradients(X, dY)
        expected = numpy_copies(weight_grads | {"X": dX})
        _, waiting = direct.forward(X)
        other = self._dense(seed=1)
        lent = direct.layer.admit(other.model.get_params())
        before = direct.hooks.swap_variables(direct.handle, lent)
        expect_same(numpy_copies(before), own, "swap_variables must return the arrays that were in use")
        expect_close(dense.model.predict(X), other.output(X), "forward must use what swap_variables put in")
        if direct.layer.framework.plugin.mutable and self.device == "cpu":
            in_use = direct.variables().params
            is_shared = all(np.shares_memory(to_numpy(in_use[name]), to_numpy(lent[name])) for name in lent)
            expect(is_shared, "swap_variables must not copy, since a host shares memory through it")
        now = direct.variables().owners or {}
        expect(all(now[name] is owners[name] for name in owners), "swap_variables must keep the `owners`")
        direct.hooks.swap_variables(direct.handle, before)
        (dX,), weight_grads = direct.backward(waiting, dY)
        advice = "swap_variables must leave a waiting backward pass valid once its arrays are back"
        for name, grad in expected.items():
            expect_close((weight_grads | {"X": dX}).get(name), grad, advice)

    def test_state_is_swapped_too(self) -> None:
        self._require_hook("swap_variables")
        model = self._batch_norm()
        direct, own = Direct(model), model.get_state()
        lent = {name: np.asarray(value + 1) for name, value in own.items()}
        before = direct.hooks.swap_variables(direct.handle, direct.layer.admit(lent))
        advice = "swap_variables must swap `state` as it does weights"
        expect_same(model.get_state(), lent, advice)
        expect_same(numpy_copies(before), own, advice)

    @pytest.mark.parametrize("kind", ["dense", "batch_norm", "dropout"])
    def test_traced_shapes_are_forwards_and_leave_no_trace(self, kind: str) -> None:
        self._require_hook("trace_shapes")
        model = self._model_of_kind(kind)
        direct, X = Direct(model), sample(5, 4)
        hooks, handle = direct.hooks, direct.handle
        (output,), _ = direct.forward(X)
        before = variables_of(model) | numpy_copies(hooks.get_random_state(handle))
        call = call_structure(direct.layer, ONE_ARRAY, hooks.get_placement(handle))
        try:
            shapes = hooks.trace_shapes(handle, [Spec(X.shape, X.dtype)], call, True, None)
        except Exception:  # the spec lets it raise in place of declining
            shapes = None
        after = variables_of(model) | numpy_copies(hooks.get_random_state(handle))
        expect_same(after, before, "trace_shapes must change no variable and draw nothing")
        if shapes is None:
            pytest.skip(f"trace_shapes cannot tell the shapes of `{kind}`")
        expected = [Spec(to_numpy(output).shape, to_numpy(output).dtype)]
        advice = f"trace_shapes gives {shapes.outputs}, and forward gives {expected}"
        expect(list(shapes.outputs) == expected and shapes.structure == ONE_ARRAY, advice)
        expect(not shapes.written, "trace_shapes names in `written` a weight that the pass does not write to")

    def test_a_constraint_is_reported_and_not_written(self) -> None:
        self.require("constraints")
        weight = sample(2, 3)
        model = self.wrap(self.constrained(weight.copy()))
        direct, (name,) = Direct(model), model.get_params()
        projected = direct.hooks.constrain(direct.handle, [name]) or {}
        expect_close(projected.get(name), np.maximum(weight, 0), "constrain must give the constrained value")
        expect_close(model.get_params()[name], weight, "constrain must not write the value")
        expect(not direct.hooks.constrain(direct.handle, []), "constrain must answer only for its `names`")
