"""A few elements of a pass's outputs, by which to notice that running it again gives other ones."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from .._kernel.arrays import NDArray, Portable, is_differentiable
from .._kernel.errors import StateError
from .._training.rounding import close_in_each_element

_SAMPLES = 256
WITNESS_SIZE = 32
_EVENLY = np.arange(WITNESS_SIZE)


def samples_of(outputs: Sequence[Portable]) -> list[NDArray]:
    """Copy a few elements from all over each output."""
    floats = [y for y in outputs if isinstance(y, np.ndarray) and is_differentiable(y.dtype)]
    return [y.flat[:: y.size // _SAMPLES | 1] for y in floats]


def equal_to_rounding(first: NDArray, second: NDArray) -> bool:
    """Compare samples of two runs of the same code."""
    if first.shape != second.shape:
        return False
    if first.tobytes() == second.tobytes():
        return True
    tolerance = 1e-4 if first.itemsize > 2 else 2e-2
    return close_in_each_element(first, second, tolerance)


def witness_of(outputs: Sequence[NDArray], examples: tuple[int, ...] = ()) -> NDArray:
    """Return a fixed number of elements for each example, which a traced graph can carry.

    The outputs' samples give the same result as the outputs.
    """
    parts = []
    for y in outputs:
        size = math.prod(y.shape[len(examples) :])
        if size and is_differentiable(y.dtype):
            samples = y.reshape(*examples, size)[..., :: size // _SAMPLES | 1]
            parts.append(samples[..., _EVENLY * samples.shape[-1] // WITNESS_SIZE].real)
    witness = np.zeros((*examples, WITNESS_SIZE), np.float32)
    with np.errstate(over="ignore"):
        for index, part in enumerate(parts[:WITNESS_SIZE]):
            witness[..., index :: len(parts)] = part[..., index :: len(parts)]
    return witness


def require_same_pass(name: str, expected: NDArray, found: NDArray, *, is_coarse: bool) -> None:
    """Compare witnesses. A transformed pass adds in another order, so this allows more than a replay does."""
    if expected.tobytes() == found.tobytes():
        return
    relative, absolute = (5e-2, 5e-2) if is_coarse else (1e-3, 1e-4)
    if not close_in_each_element(expected, found, relative, absolute):
        raise gave_another_output(name)


def gave_another_output(name: str) -> StateError:
    return StateError(
        f"the embedded {name!r} had to run again for this gradient, and gave another "
        "output. Its input has changed, or it draws random numbers that its framework cannot "
        "replay. Take one gradient for each forward pass, or draw the numbers in the host."
    )
