"""Calls of the CUDA driver, for the waits and copies that a framework does not offer."""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Callable, Iterator

from .._kernel.errors import DeviceError


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _call(function: str, *args: object) -> None:
    if status := getattr(_driver(), function)(*args):
        raise DeviceError(f"the CUDA driver's {function} failed with status {status}")


@contextlib.contextmanager
def cuda_driver(ordinal: int) -> Iterator[Callable[..., None]]:
    """Make current the context that all frameworks share on a GPU, and yield a way to call the CUDA driver.

    That takes a function's name and its `ctypes` arguments, and raises `DeviceError` if the call fails.
    """
    device, context = ctypes.c_int(), ctypes.c_void_p()
    _call("cuDeviceGet", ctypes.byref(device), ordinal)
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    try:
        _call("cuCtxPushCurrent_v2", context)
        try:
            yield _call
        finally:
            _call("cuCtxPopCurrent_v2", ctypes.byref(context))
    finally:
        _call("cuDevicePrimaryCtxRelease_v2", device)
