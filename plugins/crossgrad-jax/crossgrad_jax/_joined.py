"""Small gradients that travel from the backward pass to the update as one array.

Each array that `jit` takes or gives costs microseconds, which for a deep network add up to more than its
arithmetic. The core still sees one gradient for each weight.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from crossgrad.plugin import NDArray

from ._compat.jax import outside_traces

# Up to this many elements, handing an array to or from `jit` costs more than copying it.
SMALL = 8192

Shapes = tuple[tuple[int, ...], ...]


def join(arrays: Sequence[Any]) -> Any:
    """Return the arrays' elements end to end. A single array keeps its shape."""
    return arrays[0] if len(arrays) == 1 else jnp.concatenate([array.ravel() for array in arrays])


def cut(joined: Any, shapes: Shapes) -> list[Any]:
    """Undo `join`, in JAX or NumPy."""
    flat = joined.ravel()
    return [flat[span].reshape(shape) for span, shape in zip(_spans(shapes), shapes, strict=True)]


@functools.lru_cache(256)
def _spans(shapes: Shapes) -> list[slice]:
    ends = list(itertools.accumulate(map(math.prod, shapes)))
    return list(map(slice, [0, *ends], ends))


_compiled_cut = jax.jit(cut, static_argnums=1)


def groups_of(arrays: Sequence[Any]) -> tuple[tuple[int, ...], ...]:
    """Return the positions to join: the small arrays of each dtype together, and each large one alone."""
    by_kind: dict[str | int, list[int]] = {}
    for index, array in enumerate(arrays):
        by_kind.setdefault(array.dtype.name if array.size <= SMALL else index, []).append(index)
    return tuple(map(tuple, by_kind.values()))


class Joined:
    """Several gradients in one array. They are cut out together, when someone first needs one."""

    def __init__(self, array: jax.Array, shapes: Shapes) -> None:
        self.array, self.shapes = array, shapes

    @functools.cached_property
    def arrays(self) -> list[jax.Array]:
        with outside_traces():
            return _compiled_cut(self.array, self.shapes)

    @functools.cached_property
    def views(self) -> list[NDArray]:
        return cut(np.asarray(self.array), self.shapes)


class Part:
    """One gradient in a `Joined`. The core takes it for a JAX array."""

    __slots__ = ("index", "joined")

    def __init__(self, joined: Joined, index: int) -> None:
        self.joined, self.index = joined, index

    @property
    def shape(self) -> tuple[int, ...]:
        return self.joined.shapes[self.index]

    @property
    def dtype(self) -> Any:
        return self.joined.array.dtype

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray:
        view = np.asarray(self.joined.views[self.index], dtype)
        return view.copy() if copy else view

    def __add__(self, other: Any) -> Any:
        return separate(self) + separate(other)

    __radd__ = __add__

    def __mul__(self, factor: float) -> Any:
        return separate(self) * factor


def separate(gradient: Any) -> Any:
    """Return a `Part` as an array of its own, and any other array as it is."""
    return gradient.joined.arrays[gradient.index] if type(gradient) is Part else gradient


def fewest_arrays(gradients: Sequence[Any]) -> list[Any]:
    """Return arrays with the same elements in the same order: just one, if they are all of a `Joined`."""
    if gradients and type(gradients[0]) is Part:
        joined = gradients[0].joined
        indices = [each.index if type(each) is Part and each.joined is joined else -1 for each in gradients]
        if indices == list(range(len(joined.shapes))):
            return [joined.array]
    return list(map(separate, gradients))
