"""Tensors to and from portable arrays."""

import contextlib
import functools
from collections.abc import Hashable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from crossgrad import ConversionError
from crossgrad.plugin import DeviceArray, DType, NDArray, Plugin, Portable, hookimpl, numpy_dtype, type_name

from ._compat.devices import CPU, device_name, tf_device, wait_for_gpu
from ._compat.storage import read_all
from ._compat.tensors import EagerTensor, cpu_tensor, dtype_key, numpy_view
from ._compat.variables import storage_of

_DLPACK_CUDA = 2
_ADDED_TO_NUMPY = 2  # `dtype.isbuiltin` for bfloat16 and the like
# `cpu_tensor` borrows a read-only array quicker than DLPack, but lets go of it only at some later call.
_SMALL_BYTES = 2**16
_from_dlpack = tf.experimental.dlpack.from_dlpack
_numeric_dtypes: set[Hashable] = set()


def is_differentiable(tensor: Any) -> bool:
    return tensor.dtype.is_floating or tensor.dtype.is_complex


@functools.cache
def to_numpy_dtype(dtype: tf.DType) -> DType:
    try:
        return numpy_dtype(dtype.name)
    except (TypeError, AttributeError):
        raise ConversionError(
            f"a TensorFlow tensor of dtype {dtype.name} holds no plain numbers. Encode or cast it first."
        ) from None


@functools.cache
def to_tf_dtype(dtype: DType) -> tf.DType:
    found = getattr(tf.dtypes, dtype.name, None) or getattr(tf.dtypes.experimental, dtype.name, None)
    if not isinstance(found, tf.DType):
        raise ConversionError(f"tensorflow has no dtype {dtype}. Cast the array first.")
    return found


def _copy(tensor: tf.Tensor) -> tf.Tensor:
    # Not DeepCopy, which has GPU kernels only for floats and int64, and would run on the CPU for the rest.
    return tf.raw_ops.Snapshot(input=tensor)


class TensorFlowDeviceArray(DeviceArray):
    def __init__(self, tensor: tf.Tensor) -> None:
        device = device_name(tensor.backing_device)
        super().__init__(tensor, to_numpy_dtype(tensor.dtype), device, writeable=False)

    def __dlpack__(self, **options: Any) -> Any:
        # TensorFlow waits for its stream before it gives the pointer, so any consumer's stream is safe.
        return tf.experimental.dlpack.to_dlpack(self.array)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CUDA, int(self.device.partition(":")[2])

    def astype(self, dtype: DType) -> Portable:
        with tf.init_scope(), tf.device(tf_device(self.device)):
            tensor = _copy(self.array) if dtype == self.dtype else tf.cast(self.array, to_tf_dtype(dtype))
        copy = _export(tensor)  # it may be on the CPU, where TensorFlow puts most int32 results
        if isinstance(copy, DeviceArray):
            copy.writeable = True
        return copy

    def to_numpy(self) -> NDArray:
        return np.asarray(self.array.numpy())

    def can_lend(self, plugin: Plugin) -> bool:
        return True  # a tensor is always dense, and starts on a 64-byte boundary


def _has_no_values(array: Any) -> ConversionError:
    if isinstance(array, tf.Tensor):
        return ConversionError(
            "a symbolic tensor inside a tf.function has no values. To call a model from a traced function, "
            "use cg.embed(model, 'tensorflow')."
        )
    return ConversionError(
        f"a sparse or ragged tensor ({type_name(array)}) is no dense array. Make it dense or pad it first."
    )


def _eager_tensors(arrays: Sequence[Any]) -> Sequence[tf.Tensor]:
    """Return the arrays with each variable replaced by its value."""
    kinds = set(map(type, arrays)) - {EagerTensor}
    if not kinds:
        return arrays
    for kind in kinds:
        if not issubclass(kind, tf.Variable | keras.Variable):
            raise _has_no_values(next(array for array in arrays if type(array) is kind))
    values = iter(read_all([storage_of(array) for array in arrays if type(array) is not EagerTensor]))
    return [array if type(array) is EagerTensor else next(values) for array in arrays]


def same_buffer(first: tf.Tensor, second: tf.Tensor) -> bool:
    """Return whether two values of one variable are known to be in the same memory, and so equal."""
    if first.backing_device != CPU or second.backing_device != CPU:
        return False
    # A scalar is read as a copy, so both must stay alive while their addresses are compared.
    views = np.asarray(numpy_view(first)), np.asarray(numpy_view(second))
    return views[0].ctypes.data == views[1].ctypes.data


def _export(tensor: tf.Tensor) -> Portable:
    if dtype_key(tensor) not in _numeric_dtypes:
        to_numpy_dtype(tensor.dtype)  # raises for strings and the like
        _numeric_dtypes.add(dtype_key(tensor))
    if tensor.backing_device != CPU and device_name(tensor.backing_device) != "cpu":
        return TensorFlowDeviceArray(tensor)
    view: NDArray = np.asarray(numpy_view(tensor))
    view.flags.writeable = False  # it may be a variable's buffer, or one of TensorFlow's cached constants
    return view


def _borrow(array: NDArray) -> tf.Tensor:
    dtype = to_tf_dtype(array.dtype)
    if not array.size or (array.itemsize == 1 and dtype.name.startswith("float8")):  # bitcast has no float8
        return cpu_tensor(array, dtype)
    if array.dtype.isbuiltin == _ADDED_TO_NUMPY:
        # NumPy does not export such dtypes, so the bits cross as integers.
        bits = _borrow(array.view(f"u{array.itemsize}"))
        with tf.init_scope(), tf.device(CPU):
            return tf.bitcast(bits, dtype)
    if not array.flags.writeable:
        if array.nbytes <= _SMALL_BYTES:
            return cpu_tensor(array, dtype)
        # NumPy exports only writeable arrays. Such a view is safe, as TensorFlow never writes to it.
        interface = array.__array_interface__ | {"data": (array.ctypes.data, False)}
        array = np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
    return _from_dlpack(array.__dlpack__())


def _from_device(array: DeviceArray, device: str | None, for_model: bool) -> tf.Tensor:
    if isinstance(array, TensorFlowDeviceArray):
        return array.array
    if array.device == "mps" or device == "cpu":  # this build of TensorFlow may have no CUDA
        return cpu_tensor(array.to_numpy(), to_tf_dtype(array.dtype))
    array.require_reach("TensorFlow", list_devices())
    capsule = array.__dlpack__()
    _, ordinal = array.__dlpack_device__()
    wait_for_gpu(ordinal)
    borrowed = _from_dlpack(capsule)
    if not array.needs_own_copy(for_model):
        return borrowed
    with tf.init_scope(), tf.device(borrowed.device):
        copy = _copy(borrowed)
        tf.test.experimental.sync_devices()
    return copy


def _moved(tensor: tf.Tensor, device: str) -> tf.Tensor:
    if device_name(tensor.backing_device) == device:
        return tensor
    with tf.init_scope(), tf.device(tf_device(device)):
        return tf.identity(tensor)


@hookimpl
def convert_outputs(arrays: Sequence[Any]) -> list[Portable]:
    return [_export(tensor) for tensor in _eager_tensors(arrays)]


@hookimpl
def convert_inputs(arrays: Sequence[Portable], device: str | None, for_model: bool) -> list[tf.Tensor]:
    tensors = [
        _borrow(a) if isinstance(a, np.ndarray) else _from_device(a, device, for_model) for a in arrays
    ]
    return tensors if device is None else [_moved(tensor, device) for tensor in tensors]


@hookimpl
def list_devices() -> list[str]:
    return ["cpu", *(device_name(device.name) for device in tf.config.list_logical_devices("GPU"))]


@contextlib.contextmanager
def _without_tf32() -> Iterator[None]:
    before = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(before)


@hookimpl
def full_precision() -> contextlib.AbstractContextManager[None]:
    return _without_tf32()
