"""The buffers that XLA hands to a callback on an NVIDIA GPU, read and filled without leaving that GPU.

XLA calls back as soon as it has queued the earlier work on its stream, so the operands may not be computed
yet. It goes on as soon as the callback returns, and reuses their memory. JAX itself is no help here: it has
no way to write into a buffer, and a computation that is started within another can deadlock.
"""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from crossgrad.plugin import DeviceArray, DType, NDArray, Portable, cuda_driver

# Where the two fields that locate the data lie in DLPack's `DLTensor`.
_DATA_FIELD, _BYTE_OFFSET_FIELD = 0, 40
_open_capsule = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _address_in(capsule: Any) -> int:
    """Return where the first element of a DLPack capsule's array is."""
    tensor = _open_capsule(capsule, b"dltensor")
    return sum(ctypes.c_uint64.from_address(tensor + at).value for at in (_DATA_FIELD, _BYTE_OFFSET_FIELD))


class Stream:
    """The CUDA stream of the computation that is calling back.

    Attributes:
        handle: The stream, as the CUDA driver and DLPack know it.
        ordinal: Its GPU's number.
        device: That GPU's name.
    """

    def __init__(self, context: Any, any_buffer: Any) -> None:
        self.handle = context.stream
        _, self.ordinal = any_buffer.__dlpack_device__()
        self.device = f"gpu:{self.ordinal}"

    def copy_and_wait(self, copies: Sequence[tuple[int, int, int]] = ()) -> None:
        """Queue copies, each `(target, source, bytes)`, and wait until all that is queued has been done.

        The driver tells by an address whether it is the GPU's or the CPU's.
        """
        stream = ctypes.c_void_p(self.handle)
        with cuda_driver(self.ordinal) as call:
            for target, source, size in copies:
                addresses = ctypes.c_uint64(target), ctypes.c_uint64(source)
                call("cuMemcpyAsync", *addresses, ctypes.c_size_t(size), stream)
            call("cuStreamSynchronize", stream)


class Operand(DeviceArray):
    """One of XLA's buffers. It lasts only for the callback, so a framework that takes it must copy it."""

    temporary = True

    def __init__(self, buffer: Any, stream: Stream) -> None:
        super().__init__(buffer, buffer.dtype, stream.device)
        self._stream = stream

    @property
    def address(self) -> int:
        return _address_in(self.array.__dlpack__())

    def __dlpack__(self, **options: Any) -> Any:
        return self.array.__dlpack__()  # `read` has waited, so any consumer's stream is safe.

    def astype(self, dtype: DType) -> NDArray:
        """XLA lends no further memory. Only integers that JAX has narrowed usually come this way."""
        return self.to_numpy().astype(dtype, copy=False)

    def to_numpy(self) -> NDArray:
        values = np.empty(self.shape, self.dtype)
        self._stream.copy_and_wait([(values.ctypes.data, self.address, self.nbytes)])
        return values


def read(buffers: Sequence[Any], stream: Stream) -> list[Portable]:
    """Wait until a callback's operands have been computed, and return them."""
    stream.copy_and_wait()
    # An empty buffer may have no address, which not every framework accepts.
    return [Operand(x, stream) if math.prod(x.shape) else np.empty(x.shape, x.dtype) for x in buffers]


def write(buffers: Sequence[Any], results: Sequence[Portable], stream: Stream) -> None:
    """Fill a callback's result buffers from arrays in C order with the same shapes and dtypes."""
    copies, sources = [], []  # a source's memory must stay its own until the copy has been made
    for buffer, result in zip(buffers, results, strict=True):
        if not result.nbytes:
            continue
        if isinstance(result, DeviceArray) and result.device == stream.device:
            # This has XLA's stream wait for the work that the result's framework has queued.
            sources.append(result.__dlpack__(stream=stream.handle))
            address = _address_in(sources[-1])
        else:
            sources.append(result if isinstance(result, np.ndarray) else result.to_numpy())
            address = sources[-1].ctypes.data
        copies.append((_address_in(buffer.__dlpack__()), address, result.nbytes))
    stream.copy_and_wait(copies)
