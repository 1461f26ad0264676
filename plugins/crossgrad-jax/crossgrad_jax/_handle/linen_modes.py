"""Puts a Linen module in training or inference mode, where it has its mode in a field."""

import dataclasses
from collections.abc import Container
from typing import Any

import jax
from flax import linen

# Each flag with its value in training.
_FLAGS = {
    "train": True,
    "training": True,
    "is_training": True,
    "inference": False,
    "deterministic": False,
    "use_running_average": False,
}


def _fields_of(module: Any) -> dict[str, Any]:
    names = [field.name for field in dataclasses.fields(module) if field.init and field.name != "parent"]
    return {name: getattr(module, name) for name in names}


def flags_of(module: Any) -> dict[str, bool | None]:
    """Return the fields of a module, or of its settings, that hold the mode or leave it to the call."""
    fields = _fields_of(module)
    return {name: fields[name] for name in _FLAGS if name in fields and isinstance(fields[name], bool | None)}


def _settings_in_mode(module: linen.Module, *, train: bool) -> dict[str, Any]:
    """Return the module's dataclasses of settings that have a flag, each in that mode."""
    changes = {}
    for name, value in _fields_of(module).items():
        if dataclasses.is_dataclass(value) and not isinstance(value, type | linen.Module):
            flags = [flag for flag, old in flags_of(value).items() if old is not None]
            if flags:
                changes[name] = dataclasses.replace(value, **{flag: train == _FLAGS[flag] for flag in flags})
    return changes


def in_mode(root: linen.Module, parameters: Container[str], *, train: bool) -> linen.Module:
    """Return a copy of a module in that mode. `parameters` are those of its `__call__`.

    The root's flags follow the mode. So do those of the modules in its fields, except that one which has
    been put in inference mode stays there, and one that waits for its caller's argument is left to it.
    """
    copies: dict[int, linen.Module] = {}  # a module that is used twice must stay one, to share its weights

    def visit(module: Any, parent: linen.Module | None) -> Any:
        if not isinstance(module, linen.Module):
            return module
        if id(module) not in copies:
            changes = _settings_in_mode(module, train=train) if parent is None or not train else {}
            for name, value in flags_of(module).items():
                if parent is None:
                    follows = value is not None or name not in parameters
                else:
                    follows = isinstance(parent, linen.Sequential) if value is None else not train
                if follows:
                    changes[name] = train == _FLAGS[name]
            for name, value in _fields_of(module).items():
                leaves = jax.tree.leaves(value)
                if any(visit(leaf, module) is not leaf for leaf in leaves):
                    changes[name] = jax.tree.map(lambda leaf: visit(leaf, module), value)
            copies[id(module)] = module.clone(**changes) if changes else module
        return copies[id(module)]

    return visit(root, None)
