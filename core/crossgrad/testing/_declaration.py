"""Checks of what a plugin declares, and of `adapt`."""

from __future__ import annotations

import inspect
import os
import subprocess
import sys

import pytest

from .. import SGD, Model, chain
from .._kernel.discovery import entry_points, get_framework, model_owners
from .._kernel.loading import hooks_of
from ..plugin import to_numpy, type_name
from ._base import ModelKit, expect, expect_close, sample, step
from ._direct import Direct

_IMPORTS_THE_FRAMEWORK = "import sys, {declaration}; print({framework!r} in sys.modules)"


class DeclarationChecks(ModelKit):
    def test_the_declaration_imports_no_framework(self) -> None:
        framework = get_framework(self.framework).plugin.module
        modules = [
            each.module for each in entry_points("crossgrad.frameworks") if each.name == self.framework
        ]
        if not modules or framework in ("numpy", modules[0].partition(".")[0]):
            pytest.skip(f"{self.framework} has no framework that could be imported late")
        code = _IMPORTS_THE_FRAMEWORK.format(declaration=modules[0], framework=framework)
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        printed = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
        advice = f"{modules[0]} imports {framework}. Only the modules in the Plugin's `hooks` may do that"
        expect(printed.split()[-1] == "False", advice)

    def test_a_model_is_found_by_its_type(self) -> None:
        handle, framework = Direct(self._dense().model).handle, get_framework(self.framework)
        if not framework.plugin.model_types or handle.params is not None or inspect.isroutine(handle.native):
            pytest.skip("`dense` is a function, or the Plugin has no `model_types`")
        advice = f"the Plugin's `model_types` and `claims` must cover a {type_name(handle.native)}"
        expect(framework in model_owners(handle.native), advice)

    def test_the_users_own_object_is_trained(self) -> None:
        self.require("shared_natives")
        dense = self._dense()
        again = self.wrap(dense.model.native)
        step(again, SGD(0.5), sample(5, 4))
        advice = "adapt must train the user's object in place, and get_variables must read it as it is now"
        for name, trained in again.get_params().items():
            expect_close(dense.model.get_params()[name], trained, advice)
        expect_close(dense.model.predict(sample(5, 4)), again.predict(sample(5, 4)), advice)

    def test_fixed_arrays_keep_their_values(self) -> None:
        dense = self._dense()
        if not get_framework(self.framework).plugin.fixed_arrays:
            pytest.skip("the Plugin does not declare `fixed_arrays`")
        for _ in range(2):
            bias = Direct(dense.model).variables().params[dense.bias_name]
            before = to_numpy(bias).copy()
            step(dense.model, SGD(0.5), sample(5, 4))
            expect_close(bias, before, "an array changed its values, so the Plugin has no `fixed_arrays`")

    def test_the_demo_stage_has_the_widths_asked_for(self) -> None:
        self._require_hook("demo_stage")
        stage = hooks_of(get_framework(self.framework)).demo_stage(4, 3)
        model: Model = chain(stage).initialize(sample(5, 4))
        is_right = model.predict(sample(5, 4)).shape == (5, 3) and model.get_params()
        expect(is_right, "demo_stage must return a layer with weights, from `n_in` to `n_out`")
