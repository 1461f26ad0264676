"""Tensors to and from portable arrays, and the names of torch's dtypes and devices."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from crossgrad import ConversionError
from crossgrad.plugin import DeviceArray, DType, NDArray, Portable, hookimpl, numpy_dtype

_IS_CPU = operator.attrgetter("is_cpu")
# A dtype that NumPy lacks, such as bfloat16, crosses as integers of as many bytes.
_TORCH_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_NUMPY_INTEGERS = {1: np.uint8, 2: np.int16}


def is_inexact(x: object) -> bool:
    """Return whether this is a tensor that can have a gradient."""
    return isinstance(x, torch.Tensor) and (x.is_floating_point() or x.is_complex())


@functools.cache
def to_numpy_dtype(dtype: torch.dtype) -> DType:
    try:
        return numpy_dtype(str(dtype).removeprefix("torch."))
    except (TypeError, AttributeError):
        raise ConversionError(
            f"the torch dtype {dtype} has no counterpart in NumPy. Cast it first."
        ) from None


@functools.cache
def to_torch_dtype(dtype: DType) -> torch.dtype:
    found = getattr(torch, dtype.name, None)
    if not isinstance(found, torch.dtype):
        raise ConversionError(f"torch has no dtype {dtype}. Cast the array first.")
    return found


@functools.cache
def device_name(device: torch.device) -> str:
    return f"gpu:{device.index or 0}" if device.type == "cuda" else device.type


def torch_device(name: str) -> torch.device:
    return torch.device(name.replace("gpu", "cuda"))


def present_devices() -> list[str]:
    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    devices = ["cpu", *(f"gpu:{index}" for index in range(gpu_count))]
    if torch.backends.mps.is_available():
        devices.append("mps")
    return devices


class TorchDeviceArray(DeviceArray):
    """A tensor that is not on the CPU, as a portable array."""

    def __init__(self, tensor: torch.Tensor) -> None:
        super().__init__(tensor, to_numpy_dtype(tensor.dtype), device_name(tensor.device))

    @property
    def address(self) -> int:
        return self.array.data_ptr()

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple(stride * self.dtype.itemsize for stride in self.array.stride())

    @property
    def stream(self) -> int | None:
        return torch.cuda.current_stream(self.array.device).cuda_stream if self.array.is_cuda else None

    def __dlpack__(self, **options: Any) -> Any:
        if not self.array.is_cuda:
            return self.array.__dlpack__(**options)
        with torch.cuda.device(self.array.device):  # torch exports only from the current device.
            return self.array.__dlpack__(**options)

    def astype(self, dtype: DType) -> DeviceArray:
        if self.array.is_mps and dtype in (np.float64, np.complex128):
            raise ConversionError(f"torch has no {dtype} on mps. Use 32 bits, or move the array to the CPU.")
        with torch.inference_mode(False):  # A tensor made in that mode can never enter a graph.
            copy = torch.empty(self.shape, dtype=to_torch_dtype(dtype), device=self.array.device)
            return TorchDeviceArray(copy.copy_(self.array))

    def to_numpy(self) -> NDArray:
        return _numpy_view(self.array.contiguous().cpu())

    def equals(self, other: DeviceArray) -> bool | None:
        if other.device != self.device:
            return None
        if isinstance(other, TorchDeviceArray):
            tensor = other.array
        elif self.array.is_cuda:
            tensor = from_dlpack(other)
        else:
            return None
        # Numbers would not do, since a NaN differs from itself and 0.0 equals -0.0.
        return torch.equal(_bits(self.array), _bits(tensor))


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return real.view(_TORCH_INTEGERS[real.element_size()])


def _numpy_view(tensor: torch.Tensor) -> NDArray:
    dtype = to_numpy_dtype(tensor.dtype)
    if dtype.isbuiltin == 1:
        return tensor.numpy()
    return tensor.view(_TORCH_INTEGERS[dtype.itemsize]).numpy().view(dtype)


def _export(tensor: torch.Tensor) -> Portable:
    try:
        return (tensor.detach() if tensor.requires_grad else tensor).numpy()
    except (TypeError, RuntimeError):
        # It is on another device, is lazily conjugated or negated, or has a dtype or layout that NumPy lacks.
        pass
    if tensor.layout != torch.strided or tensor.is_nested:
        raise ConversionError(
            "a sparse or nested torch tensor is no dense array. Make it dense or pad it first."
        )
    if tensor.is_meta:
        raise ConversionError("a torch tensor on the meta device has no values. Load the weights first.")
    plain = tensor.detach().resolve_conj().resolve_neg()  # DLPack would ignore either operation.
    return _numpy_view(plain) if plain.is_cpu else TorchDeviceArray(plain)


def _from_device(array: DeviceArray, device: str | None, for_model: bool) -> torch.Tensor:
    if isinstance(array, TorchDeviceArray):
        return array.array
    if device == "cpu":  # Go through NumPy, since this build of torch may have no CUDA.
        return _import(array.to_numpy(), device, for_model)
    array.require_reach("torch", present_devices())
    # DLPack makes torch's current stream wait for the work that the array's framework has queued.
    borrowed = from_dlpack(array)
    stream = torch.cuda.current_stream(borrowed.device)
    if not array.needs_own_copy(for_model, stream.cuda_stream):
        return borrowed
    copy = borrowed.clone()
    stream.synchronize()
    return copy


def _from_numpy(array: NDArray) -> torch.Tensor:
    try:
        return torch.from_numpy(array)
    except TypeError:
        dtype = to_torch_dtype(array.dtype)
        same_width = _NUMPY_INTEGERS[array.itemsize] if array.itemsize < 4 else array.dtype.name
        return torch.from_numpy(array.view(same_width)).view(dtype)


def borrowed_view(tensor: torch.Tensor) -> torch.Tensor:
    """Return a CPU tensor's memory under a storage that does not own it, and so can never free it."""
    return _from_numpy(_numpy_view(tensor.detach()))


def _import(array: Portable, device: str | None, for_model: bool) -> torch.Tensor:
    if not isinstance(array, np.ndarray):
        return _from_device(array, device, for_model)
    tensor = _from_numpy(array)
    base: Any = array.base
    if type(base) is np.ndarray:
        base = base.base
    # A view of a whole tensor gets that tensor's storage, since `share_memory_` frees the old memory.
    if type(base) is torch.Tensor and _is_same_view(base, tensor):
        return base.data if base.dtype is tensor.dtype else base.view(tensor.dtype).data
    return tensor


def _is_same_view(base: torch.Tensor, tensor: torch.Tensor) -> bool:
    return (
        base.data_ptr() == tensor.data_ptr()
        and (base.shape, base.stride(), base.itemsize) == (tensor.shape, tensor.stride(), tensor.itemsize)
        and not base.is_inference()
    )


@hookimpl
def convert_outputs(arrays: Sequence[torch.Tensor]) -> list[Portable]:
    return list(map(_export, arrays))


@hookimpl
def convert_inputs(arrays: Sequence[Portable], device: str | None, for_model: bool) -> list[torch.Tensor]:
    if for_model and torch.is_inference_mode_enabled():
        with torch.inference_mode(False):  # A tensor made in that mode can never enter a graph.
            return convert_inputs(arrays, device, for_model)
    tensors = [_import(array, device, for_model) for array in arrays]
    if device is None or (device == "cpu" and all(map(_IS_CPU, tensors))):
        return tensors
    return [tensor.to(torch_device(device)) for tensor in tensors]
