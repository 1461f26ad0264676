"""Adding and joining arrays of any frameworks on their device, and the shapes and dtypes that result."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .._kernel.arithmetic import added, computing_beside
from .._kernel.arrays import DType, Portable, device_of
from .._kernel.contract import Spec
from .._kernel.convert import admit, export, framework_of, to_numpy
from .._kernel.discovery import get_framework
from .._kernel.errors import ArgumentTypeError, ShapeError
from .._kernel.loading import hooks_of

if TYPE_CHECKING:
    from ..ops import Primitives

# Shapes and dtypes. A length of None is unknown, and agrees with any other.


def sum_spec(output: Spec, skipped: Spec) -> Spec:
    """Return the spec of the sum of a layer's output and its input, or raise if they cannot be added."""
    shape = _common_shape([output.shape, skipped.shape])
    if shape is None:
        raise ShapeError(
            f"its layer turns the shape {skipped.shape} into {output.shape}, and they must be equal to be "
            "added. End the layer with one that restores the shape."
        )
    dtype = _merged_dtype([output, skipped])
    if dtype.kind == "b":
        raise ArgumentTypeError("it cannot add booleans. Keep masks out of its input and output.")
    return Spec(shape, dtype)


def joined_spec(parts: Sequence[Spec], axis: int) -> Spec:
    """Return the spec of arrays joined along an axis, or raise if they cannot be."""
    shapes = [part.shape for part in parts]
    rank = len(shapes[0])
    if not all(-len(shape) <= axis < len(shape) for shape in shapes):
        raise ShapeError(f"its layers give the shapes {shapes}, which do not all have an axis {axis}")
    position = axis % rank
    others = _common_shape([(*shape[:position], None, *shape[position + 1 :]) for shape in shapes])
    if others is None or any(len(shape) != rank for shape in shapes):
        raise ShapeError(f"its layers give the shapes {shapes}, which may differ only in axis {axis}")
    lengths = [shape[position] for shape in shapes]
    total = None if None in lengths else sum(length or 0 for length in lengths)
    return Spec((*others[:position], total, *others[position + 1 :]), _merged_dtype(parts))


def _common_shape(shapes: Sequence[tuple[int | None, ...]]) -> tuple[int | None, ...] | None:
    if len(set(map(len, shapes))) > 1:
        return None
    known = [set(lengths) - {None} for lengths in zip(*shapes, strict=True)]
    if any(len(lengths) > 1 for lengths in known):
        return None
    return tuple(lengths.pop() if lengths else None for lengths in known)


def _merged_dtype(specs: Sequence[Spec]) -> DType:
    dtypes = [spec.dtype for spec in specs]
    if len({dtype.kind == "c" for dtype in dtypes}) > 1:
        raise ArgumentTypeError(
            f"it cannot mix real and complex arrays, and has {', '.join(map(str, dtypes))}. "
            "Cast them in a layer."
        )
    return promoted(dtypes)


def promoted(dtypes: Sequence[DType]) -> DType:
    if len(set(dtypes)) == 1:
        return dtypes[0]
    from ..ops._base import promote

    return functools.reduce(promote, dtypes)


# Real arrays. Results may share memory with their operands.


def add_arrays(output: Any, skipped: Any) -> Any:
    """Return the sum of a layer's output and its input."""
    exported = export([output, skipped])
    spec = sum_spec(*specs_of(exported))
    return _sum([output, skipped], exported, spec.dtype)


def add_gradients(grads: Sequence[Any]) -> Any:
    """Return the sum of one array's gradients from its several uses."""
    if len(grads) == 1:
        return grads[0]
    exported = export(grads)
    return _sum(grads, exported, promoted([grad.dtype for grad in exported]))


def _sum(arrays: Sequence[Any], exported: Sequence[Portable], dtype: DType) -> Any:
    terms = _brought_together(arrays, exported, dtype)
    shape = exported[0].shape
    if shape and 0 not in shape:
        return functools.reduce(added, terms)
    # In some frameworks, `+` fails for an array that is empty or has no axes.
    total = np.asarray(functools.reduce(np.add, map(to_numpy, terms)))
    return admit([total], framework_of(terms[0]), device_of(export(terms)[0]), private=False)[0]


def join_arrays(arrays: Sequence[Any], axis: int) -> Any:
    """Return arrays joined along an axis."""
    exported = export(arrays)
    spec = joined_spec(specs_of(exported), axis)
    primitives, parts = _with_primitives(_brought_together(arrays, exported, spec.dtype))
    with computing_beside(parts[0]):
        return primitives.concat(parts, axis % len(spec.shape))


def cut_array(array: Any, lengths: Sequence[int], axis: int) -> list[Any]:
    """Undo `join_arrays` for parts of these lengths. The axis is not negative."""
    primitives, (whole,) = _with_primitives([array])
    bounds = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    with computing_beside(whole):
        return [primitives.slice(whole, axis, start, stop) for start, stop in bounds]


def specs_of(exported: Sequence[Portable]) -> list[Spec]:
    return [Spec(tuple(array.shape), array.dtype) for array in exported]


def _brought_together(arrays: Sequence[Any], exported: Sequence[Portable], dtype: DType) -> list[Any]:
    """Return the arrays in one dtype, with the framework and device of the first that has it already."""
    home = next((index for index, array in enumerate(exported) if array.dtype == dtype), 0)
    framework, device = framework_of(arrays[home]), device_of(exported[home])
    return admit(exported, framework, device, private=False, dtypes=[dtype] * len(arrays))


def _with_primitives(arrays: list[Any]) -> tuple[Primitives, list[Any]]:
    """Return the operations of the arrays' framework. If its plugin has none, the arrays go to NumPy."""
    from ..ops._select import primitives_of

    framework = framework_of(arrays[0])
    if "array_ops" in hooks_of(framework).implemented:
        return primitives_of(framework), arrays
    return primitives_of(get_framework("numpy")), [to_numpy(array) for array in arrays]
