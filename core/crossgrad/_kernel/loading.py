"""Imports a plugin's hooks on first use, into a plugin manager of that framework's own."""

from __future__ import annotations

import dataclasses
import functools
import pkgutil
import random
import threading
import warnings
from typing import Any

import numpy as np
import pluggy

from .. import hookspecs
from .declaration import Plugin
from .discovery import DISABLE_VARIABLE, disabled_names, entry_points, get_framework
from .errors import CrossgradWarning, PluginError, suggest
from .framework import Framework
from .hooks import HOOK_NAMES, Hooks

_DEFAULT_HOOKS = "crossgrad._builtin.defaults:Defaults"
_NAMING_ERRORS = "crossgrad._builtin.extensions:naming_errors"

_loaded: dict[Framework, Hooks] = {}
_loading = threading.RLock()
_seed_for_later_frameworks: int | None = None


def hooks_of(framework: Framework) -> Hooks:
    """Return a framework's hooks. The first call imports the framework, or raises `PluginError`."""
    return _loaded.get(framework) or _load(framework)


def loaded_hooks(framework: Framework) -> Hooks | None:
    """Return a framework's hooks if they have been loaded."""
    return _loaded.get(framework)


def hooks_named(name: str) -> Hooks:
    """Return a framework's hooks, for a plugin that has them run its models. See `Plugin.backend`."""
    return hooks_of(get_framework(name))


def seed_later_frameworks(value: int) -> None:
    """Have each framework that loads from now on seeded with `value`."""
    global _seed_for_later_frameworks
    _seed_for_later_frameworks = value


def _load(framework: Framework) -> Hooks:
    make_defaults = pkgutil.resolve_name(_DEFAULT_HOOKS)
    with _loading:
        if framework in _loaded:  # another thread got there first
            return _loaded[framework]
        framework.check()
        # Without a colon, `resolve_name` would hide a module's ImportError behind an AttributeError.
        names = [name if ":" in name else f"{name}:" for name in framework.plugin.hooks]
        try:
            manager = checked_manager(list(map(pkgutil.resolve_name, names)))
        except (Exception, SystemExit) as error:
            framework.problem = PluginError(_explain(framework.plugin, error))
            framework.problem.__cause__ = error
            framework.check()
        if framework.plugin.backend:
            below = vars(get_framework(framework.plugin.backend()).plugin)
            traits = {name: below[name] for name in ("mutable", "fixed_arrays", "alignment", "strided")}
            framework.plugin = dataclasses.replace(framework.plugin, **traits)
        implemented = implemented_hooks(manager)
        for name, extension in extensions().items():
            if not isinstance(extension, PluginError):
                manager.register(pkgutil.resolve_name(_NAMING_ERRORS)(name, extension), f"extension {name}")
        hooks = _loaded[framework] = Hooks(manager, make_defaults(framework), implemented)
        if _seed_for_later_frameworks is not None:
            _seed_only_the_framework(hooks, _seed_for_later_frameworks)
        return hooks


def _seed_only_the_framework(hooks: Hooks, value: int) -> None:
    # A framework's own seeding may also rewind these two, and the program has drawn from them since.
    python_state, numpy_state = random.getstate(), np.random.get_state()
    hooks.seed(value)
    random.setstate(python_state)
    np.random.set_state(numpy_state)


def _explain(plugin: Plugin, error: BaseException) -> str:
    if isinstance(error, ModuleNotFoundError) and error.name == plugin.module:
        command = plugin.install or f"pip install {plugin.module}"
        return f"{plugin.module} is not installed. Install it (`{command}`), then restart Python."
    if isinstance(error, PluginError):
        return str(error)
    return f"it is installed, but importing it raised {type(error).__name__}: {error}"


def checked_manager(modules: list[Any]) -> pluggy.PluginManager:
    """Register the modules' hooks in a new manager. Raise `PluginError` for a misspelt hook or argument."""
    manager = pluggy.PluginManager("crossgrad")
    manager.add_hookspecs(hookspecs)
    try:
        for module in modules:
            manager.register(module)
        manager.check_pending()
    except pluggy.PluginValidationError as error:
        unknown = [name for name, caller in vars(manager.hook).items() if not caller.has_spec()]
        raise PluginError(f"{error}." + "".join(suggest(name, HOOK_NAMES) for name in unknown)) from error
    return manager


def implemented_hooks(manager: pluggy.PluginManager) -> dict[str, set[str]]:
    """Return each hook that has an implementation, with the names of the arguments that it takes."""
    found = {}
    for name in HOOK_NAMES:
        if implementations := getattr(manager.hook, name).get_hookimpls():
            found[name] = {argument for each in implementations for argument in each.argnames}
    return found


@functools.cache
def extensions() -> dict[str, Any]:
    """Return each installed extension by name: its module, or the `PluginError` that stopped it."""
    found: dict[str, Any] = {}
    for entry in entry_points("crossgrad.extensions"):
        if entry.name in found:
            found[f"{entry.name} ({entry.value})"] = PluginError(f"the name {entry.name!r} is taken")
        elif entry.name in disabled_names():
            found[entry.name] = PluginError(f"it is switched off by {DISABLE_VARIABLE}")
        else:
            try:
                found[entry.name] = entry.load()
                checked_manager([found[entry.name]])
            except (Exception, SystemExit) as error:
                found[entry.name] = PluginError(f"loading it raised {type(error).__name__}: {error}")
                message = f"The extension {entry.name!r} is skipped: {found[entry.name]}"
                warnings.warn(message, CrossgradWarning, stacklevel=1)
    return found
