"""Lets pickles from released commits load, though the private modules that they name have moved."""

import functools
import importlib
import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Each old module with its new one. A "module:name" row overrides that for one class or function.
_NEW_PATHS = {
    "crossgrad._arrays": "crossgrad._kernel.arrays",
    "crossgrad._chain": "crossgrad._models.chain",
    "crossgrad._chain:NotOneLayerError": "crossgrad._models.combinator:NotOneLayerError",
    "crossgrad._checkpoint:default_deserialize": "crossgrad:default_deserialize",
    "crossgrad._checkpoint:default_serialize": "crossgrad:default_serialize",
    "crossgrad._checks": "crossgrad._diagnostics",
    "crossgrad._checks.comparison": "crossgrad._diagnostics",
    "crossgrad._checks.gradients": "crossgrad._diagnostics",
    "crossgrad._checks.report": "crossgrad._diagnostics",
    "crossgrad._contract": "crossgrad._kernel.contract",
    "crossgrad._convert": "crossgrad._kernel.convert",
    "crossgrad._converters": "crossgrad._models.model",
    "crossgrad._declaration": "crossgrad._kernel.declaration",
    "crossgrad._errors": "crossgrad._kernel.errors",
    "crossgrad._layer": "crossgrad._training.layer",
    "crossgrad._losses": "crossgrad._training.losses",
    "crossgrad._model": "crossgrad._models.model",
    "crossgrad._numpy": "crossgrad._builtin.numpy",
    "crossgrad._numpy.kernels": "crossgrad._builtin.numpy.kernels",
    "crossgrad._numpy.layers": "crossgrad._models.layers",
    "crossgrad._optimizers": "crossgrad._training.optimizers",
    "crossgrad._params": "crossgrad._kernel.function_params",
    "crossgrad._registry": "crossgrad._config",
    "crossgrad._rules": "crossgrad._kernel.rules",
    "crossgrad._scaler": "crossgrad._training.scaler",
    "crossgrad._seed": "crossgrad._kernel.seed",
    "crossgrad._tree": "crossgrad._kernel.tree",
    "crossgrad._wrap": "crossgrad._models.wrapping",
    "crossgrad.embedding._probe": "crossgrad.embedding",
}


def keep_old_paths(new_paths: Mapping[str, str]) -> None:
    """Let pickles that name a plugin's old modules load. Call it in the plugin's `__init__`.

    Args:
        new_paths: The new module for each old one, and a new `"module:name"` for each old
            `"module:name"` that went elsewhere.
    """
    _NEW_PATHS.update(new_paths)


def find_moved(old_module: str, name: str) -> Any:
    """Return what a module used to hold under that name. It serves as the old module's `__getattr__`."""
    if f"{old_module}:{name}" in _NEW_PATHS:
        new_module, new_name = _NEW_PATHS[f"{old_module}:{name}"].split(":")
        return getattr(importlib.import_module(new_module), new_name)
    # Tools that walk through sys.modules ask for names such as `__file__`, and must not cause an import.
    if old_module in _NEW_PATHS and not name.startswith("__"):
        return getattr(importlib.import_module(_NEW_PATHS[old_module]), name)
    raise AttributeError(f"module {old_module!r} has no attribute {name!r}")


class _OldModuleImporter:
    """Makes up a module for an old path. Python asks it only after finding no file of that name."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in _NEW_PATHS:
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Let Python create a plain module."""

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = functools.partial(find_moved, module.__name__)


sys.meta_path.append(_OldModuleImporter())
