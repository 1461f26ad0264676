"""Notices state that a model keeps in Python, such as a counter, which a trace would freeze."""

from __future__ import annotations

import argparse
import collections
import contextlib
import enum
import functools
import itertools
import operator
import pickle
import random
import sys
import types
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._kernel.declaration import Plugin

_PLAIN = bool | int | float | complex | str | bytes | enum.Enum | np.generic
_SEQUENCES = (list, tuple, collections.deque)
# The standard library's objects that hold nothing but what their user puts in them.
NAMESPACES = (types.SimpleNamespace, argparse.Namespace)
GENERATORS = (np.random.Generator, np.random.BitGenerator, np.random.RandomState, random.Random)
# Larger containers are tables, which are only measured.
_MAX_ITEMS = 10_000


class PythonState:
    """The plain values that can be reached from a model, by attributes, containers, closures and globals.

    A framework's own objects are not entered, unless they are models. They hold caches that change nothing.
    """

    def __init__(self, native: Any, plugin: Plugin) -> None:
        self._model_types, self._bookkeeping = set(plugin.model_types), plugin.bookkeeping
        dotted = (plugin.module, *plugin.model_types, *plugin.array_types)
        self._libraries = {name.partition(".")[0] for name in dotted} | sys.stdlib_module_names | {"numpy"}
        self._values: dict[str, str | bytes | None] = {}
        # It holds each object, so that no id is used again during the walk.
        seen: dict[int, Any] = {}
        waiting = collections.deque([("self", native)])
        while waiting:
            path, value = waiting.popleft()
            if (summary := _summary(value)) is not None:
                self._values[path] = summary
            if not isinstance(value, _PLAIN) and id(value) not in seen:
                seen[id(value)] = value
                waiting.extend(self._parts(path, value))
        self._values["Python's random generator"] = position_of(random)
        self._values["NumPy's global random generator"] = position_of(np.random)

    def changes_since(self, before: PythonState) -> list[str]:
        """Return the path of each value that differs."""
        return [path for path, value in self._values.items() if before._values.get(path, value) != value]

    def _is_library(self, module: str | None) -> bool:
        package = (module or "").partition(".")[0]
        return package in self._libraries or package.startswith("crossgrad")

    def _is_users(self, module: types.ModuleType) -> bool:
        is_installed = "site-packages" in (vars(module).get("__file__") or "")
        return not is_installed and not self._is_library(module.__name__)

    def _is_model(self, kind: type) -> bool:
        """Compare by package and class name, since a class's public path is not its `__module__`."""
        known = {(name.partition(".")[0], name.rpartition(".")[2]) for name in self._model_types}
        bases = {(base.__module__.partition(".")[0], base.__name__) for base in kind.__mro__}
        return not kind.__module__.startswith("crossgrad") and not known.isdisjoint(bases)

    def _parts(self, path: str, value: Any) -> Iterator[tuple[str, Any]]:
        kind = type(value)
        if isinstance(value, dict) and len(value) <= _MAX_ITEMS:
            # A subclass's own `items` may load what it lists, as the tables of transformers do.
            items = dict.items(value) if issubclass(kind, dict) else value.items()
            yield from ((f"{path}[{shown_key(key)}]", item) for key, item in items)
        elif isinstance(value, _SEQUENCES) and len(value) <= _MAX_ITEMS:
            yield from ((f"{path}[{index}]", item) for index, item in enumerate(value))
        elif isinstance(value, types.FunctionType):
            yield from self._parts_of_function(value)
        elif isinstance(value, types.MethodType):
            yield from ((path, value.__self__), (path, value.__func__))
        elif isinstance(value, staticmethod | classmethod):
            yield path, value.__func__
        elif isinstance(value, property):
            yield path, value.fget
        elif isinstance(value, types.GeneratorType) and value.gi_frame is not None:
            yield from ((f"{name} in {path}", item) for name, item in value.gi_frame.f_locals.items())
        elif isinstance(value, functools.partial):
            yield from (
                (path, value.func),
                (f"{path}.args", value.args),
                (f"{path}.keywords", value.keywords),
            )
        elif isinstance(value, type):
            for base in value.__mro__:
                if not self._is_library(base.__module__):
                    yield from ((f"{base.__name__}.{name}", item) for name, item in vars(base).items())
        elif kind in NAMESPACES or not self._is_library(kind.__module__) or self._is_model(kind):
            yield path, kind
            skipped = self._bookkeeping if self._is_model(kind) else ()
            attributes = _attributes(value).items()
            yield from ((f"{path}.{name}", item) for name, item in attributes if name not in skipped)

    def _parts_of_function(self, function: types.FunctionType) -> Iterator[tuple[str, Any]]:
        code, name = function.__code__, function.__name__
        if wrapped := getattr(function, "__wrapped__", None):
            yield name, wrapped
        if self._is_library(function.__globals__.get("__name__")):
            return
        yield from ((f"{name}.{attribute}", item) for attribute, item in vars(function).items())
        yield f"the defaults of {name}", (function.__defaults__, function.__kwdefaults__)
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        # An empty cell has no contents to read.
        outside = {
            f"{each} in {name}": cell.cell_contents for each, cell in cells if cell != types.CellType()
        }
        # Other libraries' globals lead to all of their code, and to the state of their loggers.
        names = [] if "site-packages" in code.co_filename else _names_in(code)
        outside |= {f"the global {each}": value for each, value in _among(function.__globals__, names)}
        yield from outside.items()
        for module in outside.values():
            if isinstance(module, types.ModuleType) and self._is_users(module):
                yield from ((f"{module.__name__}.{each}", item) for each, item in _among(vars(module), names))


def codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    """Yield some code, and that of the functions that it defines."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from codes_in(constant)


def _names_in(code: types.CodeType) -> list[str]:
    """Return the globals and attributes that some code names."""
    return [name for each in codes_in(code) for name in each.co_names]


def _among(namespace: dict[str, Any], names: list[str]) -> list[tuple[str, Any]]:
    return [(name, namespace[name]) for name in names if name in namespace]


def shown_key(key: Any) -> str:
    """Any other key's `repr` may be slow, or change while the key does not."""
    parts = key if isinstance(key, tuple) else (key,)
    is_plain = all(part is None or isinstance(part, _PLAIN) for part in parts)
    return repr(key) if is_plain else f"<{type(key).__name__} at {id(key):#x}>"


def slots_of(kind: type) -> dict[str, Any]:
    """Return the descriptors of a class's slots, by name."""
    members = [vars(base) for base in kind.__mro__ if "__slots__" in vars(base)]
    found = itertools.chain.from_iterable(each.items() for each in members)
    return {name: slot for name, slot in found if isinstance(slot, types.MemberDescriptorType)}


def _attributes(value: Any) -> dict[str, Any]:
    """Return what an object holds in its `__dict__` and in its slots."""
    found = dict(getattr(value, "__dict__", {}))
    for name, slot in slots_of(type(value)).items():
        with contextlib.suppress(AttributeError):  # the slot is empty
            found[name] = slot.__get__(value)
    return found


def position_of(source: Any) -> str | bytes | None:
    """Return how far a random generator, its module or an iterator has got, or None if that is hidden."""
    if source is np.random:
        return pickle.dumps(np.random.get_state(legacy=False))
    if isinstance(source, random.SystemRandom):
        return None
    if source is random or isinstance(source, random.Random):
        return repr(source.getstate())
    if isinstance(source, GENERATORS):
        return pickle.dumps(source)
    if isinstance(source, itertools.count):
        return repr(source)
    return str(operator.length_hint(source)) if hasattr(source, "__length_hint__") else None


def _summary(value: Any) -> str | bytes | None:
    """Return what tells whether a value has changed, or None if only its parts can."""
    if value is None or isinstance(value, _PLAIN | itertools.count):
        return repr(value)
    if isinstance(value, np.memmap):  # it may be far larger than the memory
        return str(value.shape)
    if isinstance(value, np.ndarray):
        return f"{value.shape} {zlib.crc32(value.tobytes())}"
    if isinstance(value, GENERATORS) or (
        type(value).__module__ == "builtins" and isinstance(value, Iterator)
    ):
        return position_of(value)
    return str(len(value)) if isinstance(value, (dict, set, *_SEQUENCES)) else None
