"""Which stored dtypes may load into a variable of another, and the cast."""

from __future__ import annotations

import functools

import numpy as np
from ml_dtypes import finfo

from .._kernel.arrays import NDArray, numpy_dtype
from .._kernel.errors import CheckpointError
from .container import TensorType
from .reader import Source, empty


def are_floats(*names: str) -> bool:
    return all(name.startswith(("float", "bfloat")) for name in names)


@functools.cache
def holds_every_value(wide: str, narrow: str) -> bool:
    """Return whether a cast between the dtypes of these names is exact, and keeps the kind of number."""
    if wide == narrow:
        return True
    if are_floats(wide, narrow):
        # `np.can_cast` is wrong both ways about the dtypes that are not NumPy's own.
        to, given = (finfo(numpy_dtype(name)) for name in (wide, narrow))  # type: ignore[no-untyped-call]
        has_range = float(to.max) >= float(given.max)
        has_steps = to.nmant >= given.nmant and float(to.smallest_subnormal) <= float(
            given.smallest_subnormal
        )
        return to.bits > given.bits and has_range and has_steps
    kinds = ("int", "uint"), "complex"
    return any(wide.startswith(kind) and narrow.startswith(kind) for kind in kinds) and np.can_cast(
        narrow, wide
    )


def read_as(source: Source, name: str, tensor_type: TensorType) -> NDArray:
    """Return a stored tensor as a new array of the variable's dtype."""
    stored = source.read(name)
    if stored.dtype.name == tensor_type.dtype:
        return stored
    cast = empty(tensor_type)
    with np.errstate(over="ignore", invalid="ignore"):
        np.copyto(cast, stored, "unsafe")
    is_rounded = not holds_every_value(tensor_type.dtype, stored.dtype.name)
    if is_rounded and (np.isfinite(stored) & ~np.isfinite(cast)).any():
        raise CheckpointError(
            f"{name!r} has values that are too large for {tensor_type.dtype}. Give the model a wider dtype."
        )
    return cast
