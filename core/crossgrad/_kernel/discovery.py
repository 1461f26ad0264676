"""Finds plugins through their entry points, without importing any framework."""

from __future__ import annotations

import functools
import os
import pkgutil
import sys
from typing import TYPE_CHECKING, Any, NamedTuple

from .._version import __version__
from .declaration import API_VERSION, Plugin
from .errors import ArgumentTypeError, NoPluginError, PluginError, suggest, type_name
from .framework import Framework

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

DISABLE_VARIABLE = "CROSSGRAD_DISABLE_PLUGINS"
_BUILT_IN_PLUGIN = "crossgrad._builtin.numpy:plugin"

# The only place where the core knows plugins by name: top-level module -> framework.
INSTALL_HINTS = {
    "torch": "torch",
    "tensorflow": "tensorflow",
    "keras": "keras",
    "mxnet": "mxnet",
    "jax": "jax",
    "jaxlib": "jax",
    "flax": "jax",
    "equinox": "jax",
    "haiku": "jax",
    "cupy": "cupy",
    "thinc": "thinc",
}
DEMO_FRAMEWORKS = ("torch", "tensorflow", "mxnet")  # the demo says how to install those that are missing
WORKER_HINT = "crossgrad-isolate"  # `crossgrad port --python` needs a plugin that starts workers


def disabled_names() -> set[str]:
    return set(os.environ.get(DISABLE_VARIABLE, "").replace(",", " ").split())


def entry_points(group: str) -> list[EntryPoint]:
    from importlib import metadata  # slow to import, so it waits for first use

    return sorted(metadata.entry_points(group=group), key=lambda entry: (entry.name, entry.value))


def _read_declaration(entry: EntryPoint) -> Plugin:
    if entry.name in disabled_names():
        raise PluginError(f"it is switched off by {DISABLE_VARIABLE}")
    try:
        plugin = getattr(entry.load(), "plugin", None)
    except (Exception, SystemExit) as error:
        raise PluginError(f"importing {entry.value} raised {type(error).__name__}: {error}") from error
    if not isinstance(plugin, Plugin):
        raise PluginError(f"{entry.value} must define `plugin = crossgrad.plugin.Plugin(...)`")
    if plugin.api > API_VERSION:
        raise PluginError(
            f"it needs plugin API {plugin.api} and this crossgrad has {API_VERSION}. Upgrade crossgrad"
        )
    return plugin


def _record_of(entry: EntryPoint) -> Framework:
    distribution = entry.dist.name if entry.dist else entry.value
    version = entry.dist.version if entry.dist else None
    try:
        return Framework(entry.name, distribution, version, _read_declaration(entry))
    except PluginError as problem:
        return Framework(entry.name, distribution, version, Plugin(module=entry.name, hooks=()), problem)


class _Installed(NamedTuple):
    by_name: dict[str, Framework]
    all: list[Framework]  # also those whose name another plugin has taken


@functools.cache
def _discover() -> _Installed:
    declared = [_record_of(entry) for entry in entry_points("crossgrad.frameworks")]
    # A contested name goes to the distribution that is named after it, then to one that loads.
    declared.sort(key=lambda each: (each.distribution != f"crossgrad-{each.name}", each.problem is not None))
    built_in = Framework("numpy", "crossgrad", __version__, pkgutil.resolve_name(_BUILT_IN_PLUGIN))
    installed = _Installed({}, [built_in, *declared])
    for framework in installed.all:
        holder = installed.by_name.setdefault(framework.name, framework)
        if holder is not framework:
            framework.problem = PluginError(f"the name {framework.name!r} is taken by {holder.distribution}")
    return installed


def all_frameworks() -> list[Framework]:
    """Return every framework plugin that is installed, also those that cannot load."""
    return _discover().all


def usable_frameworks() -> list[Framework]:
    """Return the plugins that have shown no problem so far."""
    return [framework for framework in all_frameworks() if framework.problem is None]


def get_framework(name: str) -> Framework:
    if not isinstance(name, str):
        raise ArgumentTypeError(
            f"a framework is named by a string such as 'numpy', not by a {type_name(name)}"
        )
    try:
        return _discover().by_name[name]
    except KeyError:
        raise no_plugin(name) from None


def require_host_name(host: object) -> None:
    if not isinstance(host, str):
        raise ArgumentTypeError(f"the host is a framework's name, such as 'torch', not a {type_name(host)}")


def no_plugin(name: str) -> NoPluginError:
    installed = _discover().by_name
    message = f"No installed plugin handles {name!r}; installed: {', '.join(installed)}."
    if name not in INSTALL_HINTS.values():
        close = suggest(INSTALL_HINTS.get(name, name), {*installed, *INSTALL_HINTS.values()})
        return NoPluginError(message + close)
    return NoPluginError(
        f"{message} Install crossgrad-{name} (in a checkout: `pip install ./plugins/crossgrad-{name}`), "
        "then restart Python."
    )


def _is_instance(value: object, dotted_class: str) -> bool:
    """Check without importing anything: an instance can only exist once its class's module is imported."""
    module, _, name = dotted_class.rpartition(".")
    attributes = [name]
    while module and module not in sys.modules:
        module, _, name = module.rpartition(".")
        attributes.insert(0, name)
    found: Any = sys.modules.get(module)
    for attribute in attributes:
        found = getattr(found, attribute, None)
    return isinstance(found, type) and isinstance(value, found)


def _owns(plugin: Plugin, kinds: tuple[str, ...], value: object) -> bool:
    return any(_is_instance(value, kind) for kind in kinds) and (not plugin.claims or plugin.claims(value))


def _require_hinted_plugin(value: object) -> None:
    """Raise if the value comes from a well-known framework whose plugin is missing or broken."""
    for kind in type(value).__mro__:
        package = str(kind.__module__).partition(".")[0]
        if package in INSTALL_HINTS:
            # Another plugin than the hinted one may serve the same library.
            serving = (each for each in _discover().by_name.values() if _serves(each.plugin, package, value))
            (next(serving, None) or get_framework(INSTALL_HINTS[package])).check()
            return


def _serves(plugin: Plugin, package: str, value: object) -> bool:
    has_its_models = any(kind.startswith(f"{package}.") for kind in plugin.model_types)
    return has_its_models and plugin.claims is not None and plugin.claims(value)


def model_owners(native: object) -> list[Framework]:
    """Return the frameworks that declare the object's class among their `model_types`."""
    installed = _discover().by_name.values()
    owners = [each for each in installed if _owns(each.plugin, each.plugin.model_types, native)]
    if not owners:
        _require_hinted_plugin(native)
    return owners


def array_owner(value: object) -> Framework | None:
    """Return the framework whose array this is, or None. Raise for an array that no plugin handles."""
    for framework in _discover().by_name.values():
        if _owns(framework.plugin, framework.plugin.array_types, value):
            return framework
    looks_like_an_array = hasattr(type(value), "shape") and hasattr(type(value), "dtype")
    if looks_like_an_array and not isinstance(value, type):
        _require_hinted_plugin(value)
        if hasattr(value, "__dlpack__"):
            raise no_plugin(type(value).__module__.partition(".")[0])
    return None
