"""What lets a GPU test run on the CPU too, and shows whether arrays stay on their device."""

import contextlib
import ctypes
import math
import types

from crossgrad._kernel.convert import admit, export
from crossgrad._kernel.discovery import get_framework
from crossgrad._kernel.loading import hooks_of
from crossgrad.plugin import DeviceArray, device_of
from support.networks import as_model


def place(array, framework, device):
    """Return a copy of a NumPy array in a framework, on a device."""
    return admit([array], get_framework(framework), device, private=True)[0]


def on_device(model, device):
    return as_model(model).to_device(device)


def where(array):
    return device_of(export([array])[0])


@contextlib.contextmanager
def sizes_copied_to_the_cpu(monkeypatch):
    """Yield a list that gets the number of elements of each device array that is copied to the CPU."""
    sizes = []

    def counting(to_numpy):
        return lambda array: sizes.append(math.prod(array.shape)) or to_numpy(array)

    with monkeypatch.context() as patch:
        for kind in DeviceArray.__subclasses__():
            patch.setattr(kind, "to_numpy", counting(kind.to_numpy))
        yield sizes


def stand_in_for_a_gpu(request, monkeypatch, frameworks):
    """Send the CPU arrays of torch and JAX through the code that their GPU arrays take.

    They then cross by DLPack, as device arrays. TensorFlow takes those as it would on a GPU, and keeps its
    own arrays on the CPU.
    """
    if "torch" in frameworks:
        _stand_in_for_torch(monkeypatch)
    if "jax" in frameworks:
        _stand_in_for_jax(request, monkeypatch)
    if "tensorflow" in frameworks:
        monkeypatch.setattr("crossgrad_tensorflow._arrays.wait_for_gpu", lambda ordinal: None)


def _as_device_arrays(monkeypatch, framework, make_portable):
    hooks = hooks_of(get_framework(framework))
    convert_inputs = hooks.convert_inputs

    def staying_on_the_device(arrays, device, for_model):
        # Asked for "cpu", a plugin would take a device array by way of NumPy.
        places = [None if isinstance(array, DeviceArray) else device for array in arrays]
        return [convert_inputs([x], each, for_model)[0] for x, each in zip(arrays, places, strict=True)]

    monkeypatch.setattr(hooks, "convert_outputs", lambda arrays: list(map(make_portable, arrays)))
    monkeypatch.setattr(hooks, "convert_inputs", staying_on_the_device)


def _stand_in_for_torch(monkeypatch):
    import torch

    from crossgrad_torch._arrays import TorchDeviceArray

    _as_device_arrays(monkeypatch, "torch", lambda tensor: TorchDeviceArray(tensor.detach()))
    stream = types.SimpleNamespace(cuda_stream=0, synchronize=lambda: None)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)


def _stand_in_for_jax(request, monkeypatch):
    import jax

    from crossgrad_jax import _arrays, _joined
    from crossgrad_jax._host import callback, gpu_buffers, primitive

    def make_portable(array):
        return _arrays.JaxDeviceArray(_arrays.as_array(_joined.separate(array)).block_until_ready())

    def stream_on_the_cpu(self, context, any_buffer):
        self.handle, self.ordinal, self.device = None, 0, "cpu"

    _as_device_arrays(monkeypatch, "jax", make_portable)
    monkeypatch.setattr(callback, "is_on_one_gpu", lambda array: isinstance(array, jax.Array))
    monkeypatch.setattr(gpu_buffers.Stream, "__init__", stream_on_the_cpu)
    monkeypatch.setattr(gpu_buffers, "cuda_driver", _driver_on_the_cpu)
    primitive._lower_to(callback.call_from_gpu, "cpu")
    request.addfinalizer(lambda: primitive._lower_to(callback.call_from_cpu, "cpu"))


@contextlib.contextmanager
def _driver_on_the_cpu(ordinal):
    """Like a stream, it is sure to make a copy only once somebody waits for it."""
    queued = []

    def call(function, *args):
        if function == "cuMemcpyAsync":
            queued.append([each.value for each in args[:3]])
        else:
            assert function == "cuStreamSynchronize"
            while queued:
                ctypes.memmove(*queued.pop(0))

    yield call
