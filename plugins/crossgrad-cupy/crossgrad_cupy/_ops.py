"""CuPy's primitives for `cg.get_ops`."""

import contextlib
from typing import Any

import cupy
import cupyx
from cupyx.scipy import sparse, special

from crossgrad import ArgumentTypeError
from crossgrad.ops import Array, ArrayAPIPrimitives, Distribution, Shape
from crossgrad.plugin import DType, NDArray, type_name


def _on(device: str | None) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext() if device is None else cupy.cuda.Device(int(device.partition(":")[2]))


def _generator(seed: int | None) -> Any:
    return cupy.random.get_random_state() if seed is None else cupy.random.RandomState(seed)


class CupyPrimitives(ArrayAPIPrimitives):
    """As everywhere in CuPy, the current device does the computing."""

    checks_matrices = True

    def accept(self, x: Any) -> Array:
        if not isinstance(x, cupy.ndarray):
            raise ArgumentTypeError(f"a {type_name(x)} is no dense array. Call its toarray() first.")
        return x

    def supports(self, dtype: DType) -> bool:
        return dtype.char in "?bhilqBHILQefdFD"

    def device(self, x: Array) -> str:
        return f"gpu:{x.device.id}"

    def default_device(self) -> str:
        return f"gpu:{cupy.cuda.get_device_id()}"

    def read(self, x: Array) -> Any:
        return x.item()

    def constant(self, value: NDArray, device: str | None) -> Array:
        with _on(device):
            return cupy.asarray(value)

    def full(self, shape: Shape, value: Any, dtype: DType, device: str | None) -> Array:
        with _on(device):
            return cupy.full(shape, value, dtype)

    def arange(self, n: Any, device: str | None) -> Array:
        with _on(device):
            return cupy.arange(int(n), dtype=self.index_dtype())

    def astype(self, x: Array, dtype: DType) -> Array:
        return x.astype(dtype, order="C")

    def draw(
        self, kind: Distribution, shape: Shape, dtype: DType, device: str | None, seed: int | None
    ) -> Array:
        with _on(device):
            generator = _generator(seed)
            if kind == "normal":
                return generator.standard_normal(shape, dtype=dtype)
            unit = generator.random_sample(shape, dtype=dtype)
            if kind == "uniform":
                return unit
            tail = special.ndtr(cupy.asarray(-2, dtype))
            return special.ndtri(tail + unit * (1 - 2 * tail)).clip(-2, 2).astype(dtype)

    def draw_gamma(self, alpha: Array, seed: int | None) -> Array:
        with alpha.device:
            return _generator(seed).standard_gamma(alpha, alpha.shape, dtype=alpha.dtype)

    def relu(self, x: Array) -> Array:
        return cupy.maximum(x, x.dtype.type(0))

    # CuPy's forms of the next four return float32 for float16.

    def sigmoid(self, x: Array) -> Array:
        return special.expit(x).astype(x.dtype, copy=False)

    def erf(self, x: Array) -> Array:
        return special.erf(x).astype(x.dtype, copy=False)

    def gammaln(self, x: Array) -> Array:
        return special.gammaln(x).astype(x.dtype, copy=False)

    def digamma(self, x: Array) -> Array:
        return special.digamma(x).astype(x.dtype, copy=False)

    def sort(self, x: Array, axis: int) -> Array:
        return cupy.sort(x, axis)

    # Unless it is asked to raise, CuPy answers a failed factorisation with numbers that may look right.

    def cholesky(self, x: Array) -> Array:
        with cupyx.errstate(linalg="raise"):
            return cupy.linalg.cholesky(x)

    def solve(self, a: Array, b: Array) -> Array:
        with cupyx.errstate(linalg="raise"):
            return cupy.linalg.solve(a, b)

    def inv(self, x: Array) -> Array:
        with cupyx.errstate(linalg="raise"):
            return cupy.linalg.inv(x)

    def sparse_dot(self, matrix: Any, dense: Array) -> Array:
        if dense.dtype.kind not in "fc":  # cuSPARSE has no integers.
            return super().sparse_dot(matrix, dense)
        parts = tuple(cupy.asarray(part) for part in (matrix.data, matrix.indices, matrix.indptr))
        return sparse.csr_matrix(parts, shape=matrix.shape) @ dense


def primitives() -> CupyPrimitives:
    return CupyPrimitives(cupy.empty(0))
