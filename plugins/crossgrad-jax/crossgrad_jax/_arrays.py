"""JAX arrays to and from portable arrays, and JAX's devices."""

import functools
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.dlpack
import jax.numpy as jnp
import numpy as np

from crossgrad import ConversionError, DeviceError
from crossgrad.plugin import DeviceArray, DType, NDArray, Portable, hookimpl, is_differentiable

from ._compat.jax import cpu_borrower, outside_traces
from ._joined import Part, separate


@functools.cache
def _gpus() -> list[Any]:
    try:
        return jax.local_devices(backend="gpu")
    except RuntimeError:  # no such backend
        return []


@functools.cache
def jax_device(name: str) -> Any:
    if name == "cpu":
        return jax.local_devices(backend="cpu")[0]
    if name not in list_devices():
        raise DeviceError(f"JAX has no device {name!r}; it has {', '.join(list_devices())}")
    return _gpus()[int(name.removeprefix("gpu:"))]


def device_name(array: jax.Array) -> str:
    devices = array.devices()
    device = next(iter(devices))
    if device.platform == "cpu":
        return "cpu"
    if len(devices) > 1 or device not in _gpus():
        raise ConversionError(
            f"a JAX array on {sorted(map(str, devices))} is not on the CPU or on one GPU. "
            "Move it with jax.device_put first."
        )
    return f"gpu:{_gpus().index(device)}"


def committed(array: Any, device: str | None = None) -> jax.Array:
    """Pin an array to its device and give it a fixed dtype.

    The results of a step are like that, and `jit` would compile again if the first weights were not.
    """
    if device is None and isinstance(array, jax.Array):
        if array.committed and not jax.typeof(array).weak_type:
            return array
        device = device_name(array)
    with outside_traces():
        placed = jax.device_put(array, jax_device(device or "cpu"))
        return placed.astype(placed.dtype) if jax.typeof(placed).weak_type else placed


class JaxDeviceArray(DeviceArray):
    def __init__(self, array: jax.Array, writeable: bool = False) -> None:
        super().__init__(array, array.dtype, device_name(array), writeable)

    def astype(self, dtype: DType) -> DeviceArray:
        if jax.dtypes.canonicalize_dtype(dtype) != dtype:
            raise _needs_x64(dtype)
        with outside_traces():
            return JaxDeviceArray(jnp.array(self.array, dtype, copy=True), writeable=True)

    def to_numpy(self) -> NDArray:
        return np.array(self.array, order="C")

    def equals(self, other: DeviceArray) -> bool | None:
        if self.array.is_deleted():  # it has been donated, so its values are gone
            return False
        if not isinstance(other, JaxDeviceArray) or other.device != self.device:
            return None
        with outside_traces():
            return not other.array.is_deleted() and bool(_same_bits(self.array, other.array))

    @property
    def address(self) -> int | None:
        # Another array may now lie where a donated one did.
        return None if self.array.is_deleted() else self.array.unsafe_buffer_pointer()


@jax.jit
def _same_bits(first: Any, second: Any) -> Any:
    """Compare floats as integers, so that a NaN equals itself and -0 differs from 0."""
    if jnp.iscomplexobj(first):
        return _same_bits(first.real, second.real) & _same_bits(first.imag, second.imag)
    if jnp.issubdtype(first.dtype, jnp.floating):
        bits = jnp.dtype(f"uint{jnp.finfo(first.dtype).bits}")  # type: ignore[no-untyped-call]
        first, second = first.view(bits), second.view(bits)
    return jnp.array_equal(first, second)


class Slice:
    """One weight's part of the joined optimizer state in `holder[position]`, which each step replaces.

    The core takes it for a JAX array, and it is cut out only when someone reads it.
    """

    def __init__(self, holder: list[Any], position: int, start: int, shape: tuple[int, ...]) -> None:
        self.holder, self.position, self.shape = holder, position, shape
        self.span = slice(start, start + math.prod(shape))
        self.dtype = holder[position].dtype


def as_array(array: jax.Array | Slice) -> jax.Array:
    """Return a `Slice`'s values as an array of their own, and any other array as it is."""
    if not isinstance(array, Slice):
        return array
    source = array.holder[array.position]
    if device_name(source) == "cpu":  # NumPy cuts it out, since JAX would compile each slice
        values = np.asarray(source)[array.span].reshape(array.shape).copy()
        return cpu_borrower()(values, committed=True)
    with outside_traces():
        return source[array.span].reshape(array.shape)


def conjugate(array: Any) -> Any:
    """Turn JAX's complex gradients into crossgrad's, or the other way round."""
    return jax.numpy.conj(array) if array.dtype.kind == "c" else array


def is_key(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def key_like(old: jax.Array, data: jax.Array) -> jax.Array:
    """Return saved data as a random key of the kind that `old` is, or unchanged if `old` is no key."""
    return jax.random.wrap_key_data(data, impl=jax.random.key_impl(old)) if is_key(old) else data


# The types that have passed `_check_plain`, so that it runs once for each.
_plain_types: set[type] = set()


def _check_plain(array: Any) -> None:
    if isinstance(array, jax.core.Tracer):
        raise ConversionError(
            "a JAX tracer has no values yet. To run a model under jax.jit, jax.grad or jax.vmap, "
            'call cg.embed(model, "jax") outside them and use the function that it returns.'
        )
    if not isinstance(array, jax.Array):
        raise ConversionError("a sparse JAX array is no dense array. Call its todense() first.")
    if is_key(array):
        raise ConversionError(
            "a JAX random key is no array of numbers. Pass jax.random.key_data(key), or give the "
            "function a parameter called `key`, which crossgrad fills."
        )
    _plain_types.add(type(array))


@functools.cache
def _only_cpu() -> bool:
    return jax.default_backend() == "cpu" and not _gpus()


def is_on_one_gpu(array: Any) -> bool:
    if _only_cpu() or not isinstance(array, jax.Array):
        return False
    first, *others = array.devices()
    return not others and first in _gpus()


def _export(array: Any) -> Portable:
    if type(array) is Part and _only_cpu():
        return array.joined.views[array.index]
    if type(array) not in _plain_types:
        array = as_array(separate(array))
        _check_plain(array)
    if _only_cpu() or device_name(array) == "cpu":
        return np.asarray(array)  # waits for the values, and is a read-only view
    return JaxDeviceArray(array.block_until_ready())


def _needs_x64(dtype: DType, detail: str = "") -> ConversionError:
    return ConversionError(
        f"JAX would narrow {dtype} to 32 bits{detail}. Cast the array first, or call "
        'jax.config.update("jax_enable_x64", True) at the start of the program.'
    )


def _narrowed(array: Portable, dtype: DType, for_model: bool) -> Portable:
    """Narrow a model's 64-bit integers if their values fit. Refuse any other narrowing."""
    if not for_model or is_differentiable(array.dtype):
        raise _needs_x64(array.dtype)
    values = array if isinstance(array, np.ndarray) else array.to_numpy()
    narrow = values.astype(dtype)
    if not np.array_equal(narrow, values):
        raise _needs_x64(array.dtype, f", and these values do not fit {dtype}")
    return narrow if isinstance(array, np.ndarray) else array.astype(dtype)


@functools.cache
def _check_dtype(dtype: DType) -> None:
    try:
        jnp.dtype(dtype)
        jax.core.ShapedArray((), dtype)
        supported = dtype.type not in (np.longdouble, np.clongdouble) and (
            dtype.kind == "b" or jnp.issubdtype(dtype, jnp.number)
        )
    except TypeError:
        supported = False
    if not supported:
        raise ConversionError(f"JAX has no dtype {dtype}. Cast the array first.")


def _import(array: Portable, device: str | None, for_model: bool) -> jax.Array:
    dtype = array.dtype
    _check_dtype(dtype)
    if dtype.itemsize > 4 and (narrow := jax.dtypes.canonicalize_dtype(dtype)) != dtype:
        array = _narrowed(array, narrow, for_model)
    if isinstance(array, np.ndarray) and device in (None, "cpu"):
        result = cpu_borrower()(array, committed=device is not None)
        # What JAX cannot borrow it copies in the background, so wait before the caller changes the source.
        # A model's call need not, since it waits for its results anyway.
        return result if for_model else result.block_until_ready()
    with outside_traces():
        if isinstance(array, JaxDeviceArray):
            source = array.array
        elif isinstance(array, np.ndarray) or array.device == "mps" or device == "cpu":
            source = array if isinstance(array, np.ndarray) else array.to_numpy()
        else:
            array.require_reach("JAX", list_devices())
            source = jax.dlpack.from_dlpack(array)  # passes JAX's stream to the producer
            if array.needs_own_copy(for_model):
                source = jnp.array(source, copy=True).block_until_ready()
        return jax.device_put(source, jax_device(device) if device else None).block_until_ready()


@hookimpl
def convert_outputs(arrays: Sequence[jax.Array]) -> list[Portable]:
    # The views also keep JAX from reusing a buffer that is donated while someone holds them.
    if _plain_types.issuperset(map(type, arrays)) and _only_cpu():
        return list(map(np.asarray, arrays))
    return [_export(array) for array in arrays]


@hookimpl
def convert_inputs(arrays: Sequence[Portable], device: str | None, for_model: bool) -> list[jax.Array]:
    return [_import(array, device, for_model) for array in arrays]


@hookimpl
def list_devices() -> list[str]:
    return ["cpu", *(f"gpu:{index}" for index in range(len(_gpus())))]


@hookimpl
def full_precision() -> AbstractContextManager[Any]:
    return jax.default_matmul_precision("highest")
