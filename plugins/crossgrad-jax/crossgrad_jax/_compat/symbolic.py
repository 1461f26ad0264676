"""Lets the tracer answer what Python code asks about JAX's symbolic sizes.

JAX says that a size is unequal to whatever it is not provably equal to, and that every size is true. It has
no way to learn that a model has asked, so the methods of its private class are replaced during a trace.
"""

import contextlib
import dataclasses
import math
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax

from crossgrad.plugin import missing_api, private_api

# Takes the method's name, the file that asks, JAX's own method and its arguments.
Answer = Callable[[str, str, Callable[..., Any], tuple[Any, ...]], Any]

_METHODS = (
    "__eq__",
    "__ne__",
    "__ge__",
    "__gt__",
    "__le__",
    "__lt__",
    "__hash__",
    "max",
    "rmax",
    "min",
    "rmin",
)
_PURPOSE = "notice what a model decides by a free size"
_lock = threading.RLock()


def _always_true(size: Any) -> bool:
    return True


def _file_of(frame: types.FrameType) -> str:
    """The methods that `dataclass` writes have no file. JAX's caches hash and compare sizes through them."""
    code = frame.f_code
    if code.co_filename == "<string>" and code.co_name == "__hash__":
        return dataclasses.__file__
    if code.co_filename == "<string>" and code.co_name == "__eq__" and frame.f_back:
        return _file_of(frame.f_back)  # a cache must not be told that a free size equals the sample's
    return code.co_filename


@contextlib.contextmanager
def answering(scope: Any, answer: Answer) -> Iterator[None]:
    """Send questions about the sizes of one scope to `answer`. Other sizes behave as ever."""
    kind = private_api(jax, "jax._src.export.shape_poly._DimExpr", _PURPOSE)
    if missing := [name for name in _METHODS if name not in vars(kind)]:
        raise missing_api(jax, f"_DimExpr.{missing[0]}", _PURPOSE)

    def replacement(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
        def method(size: Any, *others: Any) -> Any:
            sizes = (size, *others)
            if any(isinstance(each, kind) and each.scope is not scope for each in sizes):
                return original(*sizes)
            return answer(name, _file_of(sys._getframe(1)), original, sizes)

        return method

    with _lock, _allowing_free_mapped_axes(kind):
        originals = {name: vars(kind).get(name) for name in (*_METHODS, "__bool__")}
        try:
            for name, original in originals.items():
                setattr(kind, name, replacement(name, original or _always_true))
            yield
        finally:
            for name, original in originals.items():
                if original is None:
                    delattr(kind, name)
                else:
                    setattr(kind, name, original)


@contextlib.contextmanager
def _allowing_free_mapped_axes(kind: type) -> Iterator[None]:
    """`lax.pmean`, and with it Equinox's batch norm, turns the length of a mapped axis into an integer."""
    parallel = sys.modules.get("jax._src.lax.parallel")
    original = getattr(parallel, "_axis_size", None)
    get_axis_env = getattr(sys.modules.get("jax._src.core"), "get_axis_env", None)
    if original is None or get_axis_env is None:  # such a model is then traced with fixed sizes
        yield
        return

    def axis_size(axis_name: Any, groups: Any = None, /) -> Any:
        names = axis_name if isinstance(axis_name, tuple | list) else (axis_name,)
        sizes = get_axis_env().axis_sizes
        if groups is None and all(name in sizes for name in names):
            size = math.prod(sizes[name] for name in names)
            if isinstance(size, kind):
                return size
        return original(axis_name, groups)

    vars(parallel)["_axis_size"] = axis_size
    try:
        yield
    finally:
        vars(parallel)["_axis_size"] = original


def inconclusive_error() -> type[Exception]:
    """Return what JAX raises when it cannot tell which of two sizes is larger."""
    return private_api(jax, "jax._src.core.InconclusiveDimensionOperation", _PURPOSE)
