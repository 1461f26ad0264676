"""Running a model for a look at it, leaving no trace."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._kernel.arrays import NDArray, is_differentiable
from .._kernel.convert import to_numpy
from .._kernel.tree import Structure, flatten
from .._training.exactness import full_precision
from .._training.layer_set import LayerSet


@contextlib.contextmanager
def undisturbed(layers: LayerSet) -> Iterator[None]:
    """Bring the layers up to date, and put their state and random state back after the block.

    Within it they compute in full precision.
    """
    layers.pull_from_hosts()
    frameworks = [layer.framework for _, layer in layers]
    with layers.keeping_variables(), layers.keeping_random_state(), full_precision(frameworks):
        yield


def numpy_arrays(tree: Any) -> tuple[list[NDArray], Structure]:
    arrays, structure = flatten(tree)
    return [np.array(to_numpy(array)) for array in arrays], structure


def wide(array: Any) -> NDArray:
    """Return a NumPy copy in double precision."""
    values = to_numpy(array)
    return values.astype(np.complex128 if values.dtype.kind == "c" else np.float64)


def noise_like(array: NDArray, rng: np.random.Generator) -> NDArray:
    noise = np.asarray(rng.standard_normal(array.shape))
    return noise + 1j * rng.standard_normal(array.shape) if array.dtype.kind == "c" else noise


def random_gradients(outputs: list[NDArray], rng: np.random.Generator) -> list[NDArray | None]:
    return [noise_like(y, rng) if is_differentiable(y.dtype) else None for y in outputs]
