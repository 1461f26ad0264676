"""Calling a function of portable arrays on JAX arrays, which may be traced."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from crossgrad import ConversionError
from crossgrad.embedding import Spec
from crossgrad.plugin import DeviceArray, DType, NDArray, Portable, convert, export, on_cpu

from .._arrays import convert_inputs, is_on_one_gpu
from .._compat.jax import buffer_callback
from . import gpu_buffers
from .values import jax_dtype

Run = Callable[[list[Portable]], list[Portable]]


def call_at_once(run: Run, operands: Sequence[Any], dtypes: Sequence[DType]) -> list[jax.Array]:
    """Return copies of what `run` gives, in `dtypes` if there are any.

    Outside a trace, a direct call compiles nothing and keeps the guest's exceptions.
    """
    results = run([export([x])[0] if is_on_one_gpu(x) else np.asarray(x) for x in operands])
    dtypes = dtypes or [result.dtype for result in results]
    copies = [_copy(y, y.shape, jax_dtype(dtype)) for y, dtype in zip(results, dtypes, strict=True)]
    if all(isinstance(copy, np.ndarray) for copy in copies):
        return convert(copies, "jax")
    return convert_inputs(copies, device=None, for_model=True)


def call_from_cpu(run: Run, operands: Sequence[Any], specs: Sequence[Spec]) -> list[jax.Array]:
    def in_place(context: Any, buffers: Any, *arrays: Any) -> None:
        for buffer, result in zip(buffers, run(list(map(np.asarray, arrays))), strict=True):
            _fill(np.asarray(buffer), on_cpu(result))

    return buffer_callback(in_place, _types(specs))(*operands)


def call_from_gpu(run: Run, operands: Sequence[Any], specs: Sequence[Spec]) -> list[jax.Array]:
    def in_place(context: Any, buffers: Any, *arrays: Any) -> None:
        stream = gpu_buffers.Stream(context, arrays[0])
        results = run(gpu_buffers.read(arrays, stream))
        copies = [_copy(y, buffer.shape, buffer.dtype) for y, buffer in zip(results, buffers, strict=True)]
        gpu_buffers.write(buffers, copies, stream)

    return buffer_callback(in_place, _types(specs))(*operands)


def call_through_cpu(run: Run, operands: Sequence[Any], specs: Sequence[Spec]) -> list[jax.Array]:
    """For any other accelerator, from which JAX copies the arrays to the CPU and back."""
    types = _types(specs)

    def by_copy(*arrays: Any) -> list[NDArray]:
        results = run(list(map(np.asarray, arrays)))
        return [on_cpu(_copy(y, each.shape, each.dtype)) for y, each in zip(results, types, strict=True)]

    return jax.pure_callback(by_copy, types, *operands)


def _types(specs: Sequence[Spec]) -> list[Any]:
    return [jax.ShapeDtypeStruct(spec.shape, jax_dtype(spec.dtype)) for spec in specs]  # type: ignore[no-untyped-call]


def _copy(result: Portable, shape: tuple[int, ...], dtype: DType) -> Portable:
    """Return a copy in C order. It stays on its device, unless integers must be read to see that they fit."""
    if isinstance(result, DeviceArray) and result.shape == shape and not _narrows(result.dtype, dtype):
        return result.astype(dtype)
    copy = np.empty(shape, dtype)
    _fill(copy, on_cpu(result))
    return copy


def _narrows(source: DType, target: DType) -> bool:
    return target.kind in "iu" and target != source


def _fill(target: NDArray, result: NDArray) -> None:
    target[...] = result
    if _narrows(result.dtype, target.dtype) and not np.array_equal(target, result):
        raise ConversionError(f"the embedded model gave integers that do not fit JAX's {target.dtype}")
