"""NDArrays to and from portable arrays, and MXNet's devices.

Host memory is reached through MXNet's C API. `asnumpy` and `nd.array` would add a copy and a trip
through the engine, and cannot make 0-d or empty arrays.
"""

import contextlib
import ctypes
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from crossgrad import ConversionError
from crossgrad.plugin import DeviceArray, DType, NDArray, Portable, hookimpl, numpy_dtype, on_host

from ._import import import_mxnet

mx = import_mxnet()
_LIB, _check = mx.base._LIB, mx.base.check_call

DTYPES = ("float32", "float64", "float16", "uint8", "int32", "int8", "int64", "bool")
_CODES = {np.dtype(name): code for code, name in enumerate(DTYPES)}
_MAX_SIZE = 2**31 - 1
_DLPACK_CUDA = 2
_LEGACY_DEFAULT_STREAM = 1


def device_name(context: Any) -> str:
    return f"gpu:{context.device_id}" if context.device_type == "gpu" else "cpu"


def context_of(device: str) -> Any:
    return mx.cpu() if device == "cpu" else mx.gpu(int(device.partition(":")[2]))


def dtype_of(array: Any) -> DType:
    dtype = np.dtype(array.dtype)
    return numpy_dtype("bfloat16") if dtype.names else dtype


def is_degenerate(shape: tuple[int, ...]) -> bool:
    """Return whether a shape is 0-d or empty, which classic MXNet takes to mean "unknown"."""
    return not shape or 0 in shape


def classic(arrays: Iterable[Any]) -> list[Any]:
    """Return arrays as the operators in `mx.nd` take them, also if they are `mx.np`'s."""
    return [array.as_nd_ndarray() for array in arrays]


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Run the plugin's own operators: off the caller's tape, and with every shape taken literally."""
    with mx.autograd.pause(), mx.np_shape(True):
        yield


def wait(arrays: Iterable[Any]) -> None:
    """Wait for all the arrays, then raise the first error that MXNet's engine met in computing them.

    `waitall` would also wait for other threads' work, and deadlocks inside a custom backward.
    """
    errors = []
    for array in arrays:
        try:
            array.wait_to_read()
        except Exception as error:
            errors.append(error)
    if errors:
        raise errors[0]


class Degenerate(mx.nd.NDArray):  # type: ignore[misc,name-defined]
    """A 0-d or empty gradient, with the arithmetic that the core does on gradients."""

    __slots__ = ()

    def __add__(self, other: Any) -> Any:
        with paused():
            return as_gradient(mx.nd.elemwise_add(self, other.as_nd_ndarray()))

    def __mul__(self, factor: float) -> Any:
        with paused():
            return as_gradient(super().__mul__(factor))


def as_gradient(array: Any) -> Any:
    if is_degenerate(array.shape):
        array.__class__ = Degenerate
    return array


def _address(array: Any) -> int | None:
    address = ctypes.c_void_p()
    # This call also turns oneDNN's blocked layouts into the plain one.
    _check(_LIB.MXNDArrayGetData(array.handle, ctypes.byref(address)))
    return address.value


class _Memory:
    """Shows an NDArray's host memory to NumPy, and keeps it alive."""

    __slots__ = ("__array_interface__", "array")

    def __init__(self, array: Any, shape: tuple[int, ...], dtype: DType) -> None:
        self.array = array
        self.__array_interface__ = {
            "version": 3,
            "shape": shape,
            "typestr": dtype.str,
            "data": (_address(array), not array.writable),
        }


class MXNetDeviceArray(DeviceArray):
    def __init__(self, array: Any) -> None:
        super().__init__(array, dtype_of(array), device_name(array.ctx), array.writable)

    @property
    def address(self) -> int | None:
        return _address(self.array)

    def __dlpack__(self, **options: Any) -> Any:
        if self.dtype == bool:
            raise ConversionError("MXNet's GPU booleans do not follow DLPack. Cast the array to uint8 first.")
        # MXNet waits on the host until the array is computed, so it is ready on every stream.
        return self.array.to_dlpack_for_read()

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CUDA, self.array.ctx.device_id

    def astype(self, dtype: DType) -> DeviceArray:
        _code_of(dtype)
        with paused():
            return MXNetDeviceArray(self.array.astype(dtype, copy=True))

    def to_numpy(self) -> NDArray:
        with paused():
            return on_host(_export(self.array.copyto(mx.cpu())))


def _export(array: Any) -> Portable:
    if isinstance(array, mx.nd.sparse.BaseSparseNDArray):
        raise ConversionError("a sparse MXNet array is no dense array. Call its .tostype('default') first.")
    array.wait_to_read()
    if array.ctx.device_type == "gpu":
        return MXNetDeviceArray(array)
    shape, dtype = array.shape, dtype_of(array)
    if 0 in shape:
        return np.empty(shape, dtype)
    view = np.asarray(_Memory(array, shape, dtype))
    return view if dtype.isbuiltin == 1 else view.view(dtype)


def _code_of(dtype: DType) -> int:
    if dtype not in _CODES:
        raise ConversionError(f"MXNet has no dtype {dtype}. Cast the array to one of {', '.join(DTYPES)}.")
    return _CODES[dtype]


def allocate(shape: tuple[int, ...], dtype: DType, lazily: bool = False, context: Any = None) -> Any:
    """Return an uninitialised array, by default on the CPU. A lazy one takes no memory until written."""
    if math.prod(shape) >= _MAX_SIZE:
        raise ConversionError(f"MXNet holds under 2**31 elements in an array, and this has shape {shape}")
    handle = ctypes.c_void_p()
    sizes = (ctypes.c_uint * len(shape))(*shape)
    place = (1, 0) if context is None else (context.device_typeid, context.device_id)
    _check(_LIB.MXNDArrayCreateEx(sizes, len(shape), *place, lazily, _code_of(dtype), ctypes.byref(handle)))
    return mx.nd.NDArray(handle)


def _from_host(array: NDArray, for_model: bool) -> Any:
    dtype = array.dtype
    if for_model and dtype.kind in "iu" and dtype not in _CODES and array.max(initial=0) <= 2**63 - 1:
        dtype = np.dtype(np.int64)
    result = allocate(array.shape, dtype)
    if array.size:
        np.copyto(np.asarray(_Memory(result, array.shape, dtype)), array, "unsafe")
    return result


def _from_device(array: DeviceArray, context: Any) -> Any:
    _code_of(array.dtype)
    if isinstance(array, MXNetDeviceArray):
        return array.array.as_nd_ndarray().detach().as_in_context(context)
    if array.dtype == bool:  # MXNet's code for booleans is not DLPack's
        return _import(array.astype(np.dtype(np.uint8)), device_name(context), False).astype(bool)
    # MXNet's streams are blocking ones, so they run after what the legacy default stream waits for.
    borrowed = mx.nd.from_dlpack(array.__dlpack__(stream=_LEGACY_DEFAULT_STREAM))
    copy = borrowed.copyto(context)
    copy.wait_to_read()
    return copy


def _import(array: Portable, device: str | None, for_model: bool) -> Any:
    if isinstance(array, np.ndarray):
        result = _from_host(array, for_model)
        if device is None or device == "cpu":
            return result
        with paused():
            return result.copyto(context_of(device))
    device = device or array.device
    if device == "cpu":
        return _import(array.to_numpy(), device, for_model)
    array.require_reach("MXNet", list_devices())
    with paused():
        return _from_device(array, context_of(device))


@hookimpl
def convert_outputs(arrays: Sequence[Any]) -> list[Portable]:
    return [_export(array) for array in arrays]


@hookimpl
def convert_inputs(arrays: Sequence[Portable], device: str | None, for_model: bool) -> list[Any]:
    results = [_import(array, device, for_model) for array in arrays]
    return [result.as_np_ndarray() for result in results] if mx.is_np_array() else results


@hookimpl
def list_devices() -> list[str]:
    try:
        count = mx.context.num_gpus()
    except mx.MXNetError:  # a CUDA build without a driver
        count = 0
    return ["cpu", *(f"gpu:{index}" for index in range(count))]


@hookimpl
def array_ops() -> Any:
    from ._ops import primitives

    return primitives()
