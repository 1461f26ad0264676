"""Calling a NumPy function on JAX arrays, which may be traced."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from crossgrad import ConversionError
from crossgrad.embedding import Spec
from crossgrad.plugin import DType, NDArray, convert

from .._compat.jax import buffer_callback
from .values import jax_dtype

Run = Callable[[list[NDArray]], list[Any]]


def call_at_once(run: Run, operands: Sequence[Any], dtypes: Sequence[DType]) -> list[jax.Array]:
    """Return copies of what `run` gives, in `dtypes` if there are any.

    Outside a trace, a direct call compiles nothing and keeps the guest's exceptions.
    """
    results = run(list(map(np.asarray, operands)))
    dtypes = dtypes or [result.dtype for result in results]
    specs = [Spec(result.shape, dtype) for result, dtype in zip(results, dtypes, strict=True)]
    return convert(_copies(results, specs), "jax")


def call_from_graph(run: Run, operands: Sequence[Any], specs: Sequence[Spec]) -> list[jax.Array]:
    types = [jax.ShapeDtypeStruct(spec.shape, jax_dtype(spec.dtype)) for spec in specs]  # type: ignore[no-untyped-call]

    def in_place(context: Any, buffers: Any, *arrays: Any) -> None:
        _fill(list(map(np.asarray, buffers)), run(list(map(np.asarray, arrays))))

    def by_copy(*arrays: Any) -> list[NDArray]:
        return _copies(run(list(map(np.asarray, arrays))), types)

    if jax.default_backend() == "cpu":
        return buffer_callback(in_place, types)(*operands)
    return jax.pure_callback(by_copy, types, *operands)


def _copies(results: Sequence[Any], types: Sequence[Any]) -> list[NDArray]:
    copies = [np.empty(each.shape, jax_dtype(each.dtype)) for each in types]
    _fill(copies, results)
    return copies


def _fill(targets: Sequence[NDArray], results: Sequence[Any]) -> None:
    for target, result in zip(targets, results, strict=True):
        target[...] = result
        if target.dtype.kind in "iu" and target.dtype != result.dtype and not np.array_equal(target, result):
            raise ConversionError(f"the embedded model gave integers that do not fit JAX's {target.dtype}")
