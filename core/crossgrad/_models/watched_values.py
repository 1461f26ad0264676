"""The Python values that a trace takes as constants, with a quick test of whether they are still the same."""

from __future__ import annotations

import collections
import dis
import functools
import gc
import operator
import random
import sys
import types
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from itertools import chain, compress
from typing import Any, NamedTuple

import numpy as np

from .._kernel.errors import NotSupportedError
from .descriptions import Description, checksum, is_read_only, plain_summary
from .python_places import (
    MISSING,
    Place,
    read_cell,
    read_slot,
    refill,
    refill_dict,
    write_attribute,
    write_cell,
    write_item,
    write_slot,
)
from .python_state import GENERATORS, NAMESPACES, codes_in, shown_key, slots_of

MAX_VALUES = 200_000
MAX_DEPTH = 200

_LOADS_OF_GLOBALS = ("LOAD_GLOBAL", "LOAD_NAME")


class Untraceable(NotSupportedError):
    """A trace of this call could give another answer than the eager call. The message says why."""


class Reach(NamedTuple):
    """How far to look into a framework's own objects. Most hold caches, which change no result.

    Attributes:
        libraries: The framework's top-level packages. Their objects count by identity alone.
        entered: The exceptions, such as `"keras.Layer"`: a package and a class, with its subclasses.
        is_bookkeeping: Takes an object and an attribute's name. True if no result depends on that attribute.
        unwrap: Returns the plain container inside one of the framework's, and any other value as it is.
    """

    libraries: Collection[str]
    entered: Collection[str] = ()
    is_bookkeeping: Callable[[Any, str], bool] = lambda owner, name: False
    unwrap: Callable[[Any], Any] = lambda value: value


class WatchedValues:
    """One reading of all that some objects lead to: attributes, containers, closures and named globals.

    Args:
        roots: The objects, by the names with which their paths start.
        reach: What to leave out of the framework's objects.
        passed: The ids of objects that every call passes to the trace, so that they are no constants.
        ignored: Paths to leave out.

    Attributes:
        description: The values.
        sources: Random generators and iterators, by path. A trace that leaves one alone has not used it,
            so their positions are no part of the description.
        arrays: The NumPy arrays that can be written to.
    """

    def __init__(
        self, roots: Mapping[str, Any], reach: Reach, passed: Collection[int], ignored: Collection[str]
    ) -> None:
        self._reach, self._passed, self._ignored = reach, passed, ignored
        self.sources: dict[str, Any] = {}
        self.arrays: list[np.ndarray[Any, Any]] = []
        self._views: list[Collection[Any]] = []  # live views of containers
        self._counts: list[bool] = []  # for each of their items, whether it matters
        self._places: list[Place] = []
        self._restorers: list[Callable[[], object]] = []
        self._opaque: dict[int, Any] = {}
        self._waiting = collections.deque((path, value, 0) for path, value in roots.items())
        self._depth = 0
        self.description = Description(self._walk(), self._opaque)

        self._lengths = list(map(len, self._views))
        self._contents = list(compress(chain.from_iterable(self._views), self._counts))
        self._checksums = list(map(checksum, self.arrays))

    def is_current(self) -> bool:
        """Return whether every place holds the same object, and every array the same bytes."""
        contents = compress(chain.from_iterable(self._views), self._counts)
        return (
            list(map(len, self._views)) == self._lengths
            and all(map(operator.is_, contents, self._contents))
            and all(read() is value for read, _, value in self._places)
            and list(map(checksum, self.arrays)) == self._checksums
        )

    def restore(self) -> None:
        """Put every object back in its place. The contents of arrays are not kept here."""
        for restore in self._restorers:
            restore()
        for read, write, value in self._places:
            if read() is not value:
                write(value)

    def _walk(self) -> dict[str, Hashable]:
        summaries: dict[str, Hashable] = {}
        first_paths: dict[int, tuple[str, Any]] = {}  # it holds each object, so that its id stays its own
        while self._waiting:
            path, value, self._depth = self._waiting.popleft()
            if len(summaries) + len(self._waiting) > MAX_VALUES or self._depth > MAX_DEPTH:
                raise Untraceable(
                    f"it holds more than {MAX_VALUES:,} Python values, or nests them more than {MAX_DEPTH} "
                    f"deep, which is too much to check in each call (see {path[:200]})"
                )
            summary: Hashable = plain_summary(value)
            if summary is None:
                first, _ = first_paths.setdefault(id(value), (path, value))
                try:
                    summary = self._enter(path, value) if first == path else ("the same as", first)
                except Exception as error:  # a proxy may run any code when it is looked at
                    raise Untraceable(f"{path} cannot be watched for changes ({error!r})") from error
            summaries[path] = summary
        return summaries

    def _follow(self, path: str, value: Any) -> bool:
        """Queue a value, and return whether it matters."""
        if path in self._ignored or id(value) in self._passed:
            return False
        self._waiting.append((path, value, self._depth + 1))
        return True

    def _identity(self, value: Any) -> int:
        self._opaque[id(value)] = value
        return id(value)

    def _enter(self, path: str, value: Any) -> Hashable:
        """Watch and queue a value's parts. Return what tells it apart from others with the same parts."""
        kind = type(value)
        if issubclass(kind, type):
            self._enter_class(path, value)
            return self._identity(value)
        if kind is types.FunctionType:
            self._enter_function(path, value)
            return self._identity(value.__code__), id(value.__globals__)
        if issubclass(kind, np.ndarray):
            return self._enter_array(path, value)
        if issubclass(kind, GENERATORS) or _is_iterator(value):
            self.sources[path] = value
            return self._identity(value)
        if issubclass(kind, types.ModuleType):
            return self._identity(value)
        plain = self._reach.unwrap(value)
        contents = self._enter_container(path, plain, wrapper=value)
        if plain is value and self._is_open(kind):
            self._enter_instance(path, value)
            if contents is None and _hides_state(kind):
                return self._identity(value)
        elif contents is None:
            # A library's decorator may run the function inside anew in each eager call.
            if callable(value) and "__wrapped__" in getattr(value, "__dict__", ()):
                self._follow(f"{path}.__wrapped__", vars(value)["__wrapped__"])
            return self._identity(value)
        return self._identity(kind), contents

    def _enter_container(self, path: str, value: Any, wrapper: Any) -> Hashable:
        """Return None if it is none of Python's containers. It is read directly, and written by `wrapper`."""
        kind = type(value)
        if kind is types.MappingProxyType:
            (shown,) = gc.get_referents(value)  # nothing else leads to the mapping behind it
            self._follow(f"{path}.mapping", shown)
            return 0
        if issubclass(kind, dict):
            # A subclass's own methods may load what they list, as the tables of transformers do.
            base: Any = collections.OrderedDict if issubclass(kind, collections.OrderedDict) else dict
            items = list(base.items(value))
            labels = tuple([shown_key(key) for key, _ in items])
            self._watch(base.keys(value), [True] * len(items))
            for label, (key, _) in zip(labels, items, strict=True):
                if plain_summary(key) is None:
                    self._follow(f"the key {label} of {path}", key)
            paths = [f"{path}[{label}]" for label in labels]
            self._watch(base.values(value), map(self._follow, paths, [item for _, item in items]))
            self._restorers.append(functools.partial(refill_dict, wrapper, base.items(value), items))
            return labels
        for base in (tuple, frozenset, list, collections.deque, set):
            if issubclass(kind, base):
                held = list(value)
                counts = [self._follow(f"{path}[{index}]", item) for index, item in enumerate(held)]
                if base not in (tuple, frozenset):
                    self._watch(value, counts)
                    self._restorers.append(functools.partial(refill, wrapper, value, held))
                return len(held)
        parts = _fixed_parts(value)
        for name, part in parts.items():
            self._follow(f"{path}.{name}", part)
        return (getattr(value, "__name__", None) if kind is types.BuiltinMethodType else 0) if parts else None

    def _watch(self, view: Collection[Any], counts: Iterable[bool]) -> None:
        self._views.append(view)
        self._counts.extend(counts)

    def _watch_place(self, path: str, read: Callable[[], Any], write: Callable[[Any], object]) -> None:
        value = read()
        if self._follow(path, value):
            self._places.append(Place(read, write, value))

    def _enter_array(self, path: str, array: np.ndarray[Any, Any]) -> Hashable:
        if is_read_only(array):
            return self._identity(array)
        self.arrays.append(array)
        if array.dtype == object:
            self._follow(f"{path}.flat", tuple(array.flat))
        return checksum(array)

    def _is_library(self, module: Any) -> bool:
        package = str(module).partition(".")[0]
        is_ours = package == "crossgrad" or package.startswith("crossgrad_")
        return is_ours or package in sys.stdlib_module_names or package in (*self._reach.libraries, "numpy")

    def _is_entered(self, kind: type) -> bool:
        """Compare by package and class name, since a class's public path is not its `__module__`."""
        names = (f"{str(base.__module__).partition('.')[0]}.{base.__name__}" for base in kind.__mro__)
        return any(name in self._reach.entered for name in names)

    def _is_open(self, kind: type) -> bool:
        if issubclass(kind, (*NAMESPACES, collections.UserDict, collections.UserList, collections.ChainMap)):
            return True
        # `dataclasses.make_dataclass` gives its classes the module `types`.
        is_made = kind.__module__ == "types" and hasattr(kind, "__dataclass_fields__")
        has_attributes = kind.__dictoffset__ != 0 or bool(slots_of(kind))
        return has_attributes and (is_made or not self._is_library(kind.__module__) or self._is_entered(kind))

    def _enter_instance(self, path: str, owner: Any) -> None:
        kind = type(owner)
        is_skipped = functools.partial(self._reach.is_bookkeeping, owner)
        if kind.__dictoffset__:
            attributes = vars(owner)
            write = functools.partial(write_item, attributes)
            self._enter_namespace(path, attributes, write, is_skipped)
        for name, slot in slots_of(kind).items():
            if not is_skipped(name):
                read = functools.partial(read_slot, slot, owner)
                self._watch_place(f"{path}.{name}", read, functools.partial(write_slot, slot, owner))
        self._follow(f"{path}.__class__", kind)

    def _enter_namespace(
        self,
        path: str,
        namespace: Mapping[str, Any],
        write: Callable[[str, Any], object],
        is_skipped: Callable[[str], bool],
    ) -> None:
        held = dict(namespace)
        counts = [not is_skipped(name) and self._follow(f"{path}.{name}", held[name]) for name in held]
        self._watch(namespace.values(), counts)
        left_out = {name for name, matters in zip(held, counts, strict=True) if not matters}

        def restore() -> None:
            for name in {*held, *namespace} - left_out:
                before = held.get(name, MISSING)
                if not is_skipped(name) and namespace.get(name, MISSING) is not before:
                    write(name, before)

        self._restorers.append(restore)

    def _enter_class(self, path: str, kind: type) -> None:
        if self._is_library(kind.__module__):
            return
        attributes = vars(kind)

        def is_pythons_own(name: str) -> bool:
            return name.startswith("__") and name.endswith("__") and not callable(attributes.get(name))

        self._enter_namespace(path, attributes, functools.partial(write_attribute, kind), is_pythons_own)
        self._follow(f"{path}.__bases__", kind.__bases__)

    def _enter_function(self, path: str, function: types.FunctionType) -> None:
        code, namespace = function.__code__, function.__globals__
        outside = {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            read, write = functools.partial(read_cell, cell), functools.partial(write_cell, cell)
            self._watch_place(f"{path}.<{name}>", read, write)
            outside[f"{path}.<{name}>"] = read()
        if self._is_library(namespace.get("__name__", "__main__")):
            self._follow(f"{path}.__wrapped__", vars(function).get("__wrapped__"))
            return
        attributes = vars(function)
        self._enter_namespace(path, attributes, functools.partial(write_item, attributes), lambda _: False)
        self._follow(f"{path}.__defaults__", function.__defaults__)
        self._follow(f"{path}.__kwdefaults__", function.__kwdefaults__)
        # The globals of an installed package lead to all of its code, and to the state of its loggers.
        if _is_installed(code.co_filename):
            return
        global_names, all_names = _names_in(code)
        for name in global_names:
            self._watch_name(f"{path}.<global {name}>", namespace, name)
            outside[f"{path}.<global {name}>"] = namespace.get(name)
        for module_path, module in outside.items():
            if issubclass(type(module), types.ModuleType):
                self._enter_module(module_path, module, all_names)

    def _watch_name(self, path: str, namespace: dict[str, Any], name: str) -> None:
        read = functools.partial(namespace.get, name, MISSING)
        self._watch_place(path, read, functools.partial(write_item, namespace, name))

    def _enter_module(self, path: str, module: types.ModuleType, names: Collection[str]) -> None:
        """Watch those of a module's globals that a function may name."""
        namespace = vars(module)
        if module is random:
            self.sources["Python's random generator"] = random
        elif module is np.random or (module is np and "random" in names):
            self.sources["NumPy's global random generator"] = np.random
        elif not self._is_library(module.__name__) and not _is_installed(namespace.get("__file__") or ""):
            for name in names:
                if name in namespace:
                    self._watch_name(f"{path}.{name}", namespace, name)
                    if issubclass(type(namespace[name]), types.ModuleType):  # as in `project.config.SCALE`
                        others = [other for other in names if other != name]
                        self._enter_module(f"{path}.{name}", namespace[name], others)


def _fixed_parts(value: Any) -> dict[str, Any]:
    """Return the parts of one of Python's own objects that cannot be given others."""
    kind = type(value)
    names: tuple[str, ...] = ()
    if kind is types.MethodType:
        names = ("__self__", "__func__")
    elif kind is types.BuiltinMethodType and not isinstance(value.__self__, types.ModuleType | None):
        names = ("__self__",)
    elif issubclass(kind, staticmethod | classmethod):
        names = ("__func__",)
    elif issubclass(kind, property):
        names = ("fget",)
    elif issubclass(kind, functools.cached_property):
        names = ("func",)
    elif issubclass(kind, functools.partial | functools.partialmethod):
        names = ("func", "args", "keywords")
    elif kind is slice:
        names = ("start", "stop", "step")
    return {name: getattr(value, name) for name in names}


def _hides_state(kind: type) -> bool:
    """Return whether it extends a type that is not written in Python, so that its attributes are not all."""
    bases = [base for base in kind.__mro__ if base not in (object, types.SimpleNamespace)]
    return any(isinstance(vars(base).get("__new__"), types.BuiltinFunctionType) for base in bases)


def _is_iterator(value: Any) -> bool:
    kind = type(value)
    return kind.__module__ in ("builtins", "itertools") and issubclass(kind, Iterator)


def _is_installed(filename: str) -> bool:
    return "site-packages" in filename or "dist-packages" in filename


@functools.lru_cache(4096)
def _names_in(code: types.CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the globals that some code reads, and all its names, which include those of attributes."""
    instructions = chain.from_iterable(map(dis.get_instructions, codes_in(code)))
    global_names = dict.fromkeys(each.argval for each in instructions if each.opname in _LOADS_OF_GLOBALS)
    return tuple(global_names), tuple(
        dict.fromkeys(name for each in codes_in(code) for name in each.co_names)
    )
