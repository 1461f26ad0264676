"""CuPy's arrays to and from portable ones. Importing this module fails, saying why, without a GPU."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from crossgrad import ConversionError, DeviceError
from crossgrad.plugin import DeviceArray, DType, NDArray, Portable, hookimpl, is_float, type_name

from ._allocators import warn_of_two_pools
from ._import import import_cupy_with_gpu

cupy = import_cupy_with_gpu()

# CuPy has had bfloat16 since version 14, where NumPy is new enough.
_HAS_BFLOAT16 = (
    int(cupy.__version__.partition(".")[0]) >= 14 and np.lib.NumpyVersion(np.__version__) >= "2.1.2"
)


def _require_dtype(dtype: DType) -> None:
    if dtype.char not in "?bhilqBHILQefdFD" and not (dtype.name == "bfloat16" and _HAS_BFLOAT16):
        raise ConversionError(f"CuPy has no dtype {dtype}. Cast the array first.")


class CupyDeviceArray(DeviceArray):
    """Each method first selects the array's device, since CuPy works on the current one's stream."""

    def __init__(self, array: Any) -> None:
        super().__init__(array, array.dtype, f"gpu:{array.device.id}")

    @property
    def address(self) -> int:
        return self.array.data.ptr

    @property
    def strides(self) -> tuple[int, ...]:
        return self.array.strides

    @property
    def stream(self) -> int:
        return cupy.cuda.get_current_stream(self.array.device.id).ptr

    def selected(self) -> Any:
        return self.array.device

    def __dlpack__(self, **options: Any) -> Any:
        with self.array.device:
            return self.array.__dlpack__(**options)

    def astype(self, dtype: DType) -> DeviceArray:
        _require_dtype(dtype)
        with self.array.device:
            return CupyDeviceArray(self.array.astype(dtype, order="C", copy=True))

    def to_numpy(self) -> NDArray:
        with self.array.device:
            return self.array.get()


def _export(array: Any) -> Portable:
    if not isinstance(array, cupy.ndarray):
        raise ConversionError(f"a {type_name(array)} is no dense array. Call its .toarray() first.")
    if array.dtype.kind not in "biuc" and not is_float(array.dtype):
        raise ConversionError(f"a CuPy array of dtype {array.dtype} holds no plain numbers. Cast it first.")
    return CupyDeviceArray(array)


def _gpu(device: str | None) -> Any:
    if device is None:
        return cupy.cuda.Device()
    if not device.startswith("gpu:"):
        raise DeviceError(f"CuPy has no device {device!r}; present: {', '.join(list_devices())}")
    return cupy.cuda.Device(int(device.partition(":")[2]))


def _import(array: Portable, device: str | None, for_model: bool) -> Any:
    _require_dtype(array.dtype)
    if isinstance(array, DeviceArray) and not array.device.startswith("gpu:"):
        array = array.to_numpy()
    if isinstance(array, np.ndarray):
        with _gpu(device):
            return cupy.asarray(array, order="C", blocking=True)  # the caller may refill its buffer at once
    if isinstance(array, CupyDeviceArray):
        result = array.array
    else:
        # Here, and not in an extension, which would slow every framework's hooks down.
        if for_model:
            warn_of_two_pools()
        result = cupy.from_dlpack(array)  # gives the producer CuPy's current stream to order its work before
    target = _gpu(device or array.device)
    if target != result.device:
        with result.device:  # CuPy copies on the target's stream, which waits for no other device's
            result = cupy.asarray(result, order="C")
            cupy.cuda.get_current_stream().synchronize()
    elif isinstance(array, CupyDeviceArray) or not array.needs_own_copy(
        for_model, cupy.cuda.get_current_stream(target.id).ptr
    ):
        return result
    with target:
        copy = result.copy()  # to the current device
        cupy.cuda.get_current_stream().synchronize()  # before `result` goes back to its pool
    return copy


@hookimpl
def convert_outputs(arrays: Sequence[Any]) -> list[Portable]:
    return [_export(array) for array in arrays]


@hookimpl
def convert_inputs(arrays: Sequence[Portable], device: str | None, for_model: bool) -> list[Any]:
    return [_import(array, device, for_model) for array in arrays]


@hookimpl
def gradient_norm(arrays: Sequence[Any]) -> float:
    squares = []
    for array in arrays:
        with array.device:
            wide = cupy.abs(array.astype(np.complex128 if array.dtype.kind == "c" else np.float64))
            squares.append(CupyDeviceArray((wide * wide).sum()))
    return math.sqrt(sum(float(square.to_numpy()) for square in squares))


@hookimpl
def list_devices() -> list[str]:
    return [f"gpu:{index}" for index in range(cupy.cuda.runtime.getDeviceCount())]


@hookimpl
def seed(value: int) -> bool:
    cupy.random.seed(value)
    return True


@hookimpl
def array_ops() -> Any:
    from ._ops import primitives

    return primitives()
