"""The primitives of every framework that follows the Python array API standard."""

from __future__ import annotations

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from .._kernel.arrays import DType, NDArray
from ._primitives import Primitives
from ._types import Array, Axes, Shape


class ArrayAPIPrimitives(Primitives):
    """Every required primitive, through array-api-compat.

    A framework whose dtypes are not NumPy's overrides `dtype` and `native_dtype`, and one with
    devices overrides `device` and `native_device`.

    Args:
        sample: Any array of the framework.

    Attributes:
        xp: The framework's array API namespace.
    """

    def __init__(self, sample: Array) -> None:
        import array_api_compat

        self.xp: Any = array_api_compat.array_namespace(sample)

    def native_dtype(self, dtype: DType) -> Any:
        """Return what the namespace takes as `dtype=`."""
        return dtype

    def native_device(self, device: str | None) -> Any:
        """Return what the namespace takes as `device=`."""
        return None

    # Every operation calls these, and an attrgetter runs no Python frame.
    dtype: Any = attrgetter("dtype")
    shape: Any = attrgetter("shape")
    ndim: Any = attrgetter("ndim")

    # Several namespaces take no `device=`, or no `dtype=`, so each is passed only where nothing else will do.

    def _placement(self, device: str | None) -> dict[str, Any]:
        native = self.native_device(device)
        return {} if native is None else {"device": native}

    def _as(self, x: Array, dtype: DType) -> Array:
        return x if self.dtype(x) == dtype else self.astype(x, dtype)

    def constant(self, value: NDArray, device: str | None) -> Array:
        return self.xp.asarray(value, **self._placement(device))

    def full(self, shape: Shape, value: Any, dtype: DType, device: str | None) -> Array:
        try:
            return self.xp.full(shape, value, dtype=self.native_dtype(dtype), **self._placement(device))
        except TypeError:  # no `dtype=`, and a cast afterwards would come too late for a wide value
            return super().full(shape, value, dtype, device)

    def arange(self, n: Any, device: str | None) -> Array:
        return self._as(self.xp.arange(n, **self._placement(device)), self.index_dtype())

    def astype(self, x: Array, dtype: DType) -> Array:
        return self.xp.astype(x, self.native_dtype(dtype))

    def exp(self, x: Array) -> Array:
        return self.xp.exp(x)

    def log(self, x: Array) -> Array:
        return self.xp.log(x)

    def log1p(self, x: Array) -> Array:
        return self.xp.log1p(x)

    def tanh(self, x: Array) -> Array:
        return self.xp.tanh(x)

    def sin(self, x: Array) -> Array:
        return self.xp.sin(x)

    def cos(self, x: Array) -> Array:
        return self.xp.cos(x)

    def sqrt(self, x: Array) -> Array:
        return self.xp.sqrt(x)

    def square(self, x: Array) -> Array:
        return self.xp.square(x)

    def abs(self, x: Array) -> Array:
        return self.xp.abs(x)

    def conj(self, x: Array) -> Array:
        return self.xp.conj(x)

    def less(self, a: Array, b: Array) -> Array:
        return a < b

    def equal(self, a: Array, b: Array) -> Array:
        return a == b

    def less_equal(self, a: Array, b: Array) -> Array:
        return a <= b

    def not_equal(self, a: Array, b: Array) -> Array:
        return a != b

    # The standard does not say where the gradient goes at a tie.

    def maximum(self, a: Array, b: Array) -> Array:
        return super().maximum(a, b) if self.differentiates else self.xp.maximum(a, b)

    def minimum(self, a: Array, b: Array) -> Array:
        return super().minimum(a, b) if self.differentiates else self.xp.minimum(a, b)

    def where(self, condition: Array, a: Array, b: Array) -> Array:
        return self.xp.where(condition, a, b)

    def sum(self, x: Array, axes: Axes, keepdims: bool) -> Array:
        return self._as(self.xp.sum(x, axis=axes, keepdims=keepdims), self.dtype(x))

    def prod(self, x: Array, axes: Axes, keepdims: bool) -> Array:
        return self._as(self.xp.prod(x, axis=axes, keepdims=keepdims), self.dtype(x))

    def mean(self, x: Array, axes: Axes, keepdims: bool) -> Array:
        return self.xp.mean(x, axis=axes, keepdims=keepdims)

    def max(self, x: Array, axes: Axes, keepdims: bool) -> Array:
        return self.xp.max(x, axis=axes, keepdims=keepdims)

    def cumsum(self, x: Array, axis: int) -> Array:
        if not hasattr(self.xp, "cumulative_sum"):  # older versions of the standard lack it
            return super().cumsum(x, axis)
        return self._as(self.xp.cumulative_sum(x, axis=axis), self.dtype(x))

    def argmax(self, x: Array, axis: int) -> Array:
        return self.xp.argmax(x, axis=axis)

    def argmin(self, x: Array, axis: int) -> Array:
        return self.xp.argmin(x, axis=axis)

    def sort(self, x: Array, axis: int) -> Array:
        return self.xp.sort(x, axis=axis)

    def reshape(self, x: Array, shape: Shape) -> Array:
        return self.xp.reshape(x, shape)

    def permute_dims(self, x: Array, axes: Axes) -> Array:
        return self.xp.permute_dims(x, axes)

    def broadcast_to(self, x: Array, shape: Shape) -> Array:
        return self.xp.broadcast_to(x, shape)

    def slice(self, x: Array, axis: int, start: int, stop: int, step: int = 1) -> Array:
        return x[(*[slice(None)] * axis, slice(start, stop, step), ...)]

    def concat(self, arrays: Sequence[Array], axis: int) -> Array:
        return self.xp.concat(arrays, axis=axis)

    def stack(self, arrays: Sequence[Array], axis: int) -> Array:
        return self.xp.stack(arrays, axis=axis)

    def unstack(self, x: Array, axis: int) -> Sequence[Array]:
        return self.xp.unstack(x, axis=axis)

    def take(self, x: Array, indices: Array, axis: int) -> Array:
        return self.xp.take(x, indices, axis=axis)

    def matmul(self, a: Array, b: Array) -> Array:
        return a @ b

    def cholesky(self, x: Array) -> Array:
        return self.xp.linalg.cholesky(x)

    def solve(self, a: Array, b: Array) -> Array:
        return self.xp.linalg.solve(a, b)

    def inv(self, x: Array) -> Array:
        return self.xp.linalg.inv(x)

    def einsum(self, inputs: Sequence[str], output: str, operands: Sequence[Array]) -> Array:
        if not hasattr(self.xp, "einsum"):  # common, but not in the standard
            return super().einsum(inputs, output, operands)
        return self.xp.einsum(f"{','.join(inputs)}->{output}", *operands)
