"""Makes CuPy take its GPU memory from torch's pool or TensorFlow's."""

import contextlib
import importlib
import sys
import warnings
from typing import Any

from crossgrad import ArgumentError, CrossgradWarning, DeviceError, PluginError, StateError
from crossgrad.plugin import suggest

from ._import import import_cupy, import_cupy_with_gpu

_NAMES = ("torch", "tensorflow", "cupy")
_made: dict[str, Any] = {}
_warned = False


def _import_owner(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise PluginError(
            f"cannot use {name}'s memory pool, since importing {name} failed: {error}"
        ) from error


def _no_gpu(name: str) -> DeviceError:
    return DeviceError(f"cannot use {name}'s memory pool: {name} sees no GPU. Install a CUDA build of it.")


def _torch_allocator(cupy: Any) -> Any:
    cuda = _import_owner("torch").cuda
    if not cuda.is_available():
        raise _no_gpu("torch")
    cuda.init()

    def allocate(size: int, device: int) -> int:
        # torch hands a freed block only to the stream it was taken for, as CuPy's own pool does.
        return cuda.caching_allocator_alloc(size, device, cupy.cuda.get_current_stream(device).ptr)

    return cupy.cuda.PythonFunctionAllocator(
        allocate, lambda address, device: cuda.caching_allocator_delete(address)
    ).malloc


def _tensorflow_allocator(cupy: Any) -> Any:
    tf = _import_owner("tensorflow")
    if not tf.config.list_logical_devices("GPU"):
        raise _no_gpu("tensorflow")
    blocks: dict[int, Any] = {}

    # TensorFlow reuses a block as soon as its own stream has the last use queued, and knows nothing of
    # CuPy's streams. So the device is drained whenever a block changes hands.
    def allocate(size: int, device: int) -> int:
        with tf.init_scope(), tf.device(f"/GPU:{device}"):
            tensor = tf.raw_ops.Empty(shape=[-(-size // 256), 64], dtype=tf.float32)
        block = cupy.from_dlpack(tf.experimental.dlpack.to_dlpack(tensor))
        if block.device.id != device:
            raise DeviceError(
                f"TensorFlow's GPU {device} is CuPy's GPU {block.device.id}. Choose GPUs with "
                "CUDA_VISIBLE_DEVICES, not with tf.config, so that both number them alike."
            )
        block.device.synchronize()
        blocks[block.data.ptr] = block
        return block.data.ptr

    def free(address: int, device: int) -> None:
        blocks[address].device.synchronize()
        del blocks[address]

    return cupy.cuda.PythonFunctionAllocator(allocate, free).malloc


def use_allocator(framework: str) -> contextlib.AbstractContextManager[object]:
    """Make CuPy take new GPU memory from a framework's pool, in every thread, from now on.

    Use the result in a `with` statement to get the previous allocator back at its end. An array
    keeps its block for as long as it lives, whichever allocator is in use by then.

    Args:
        framework: `"torch"`, `"tensorflow"`, or `"cupy"` for CuPy's default pool.

    Raises:
        PluginError: CuPy, the driver or the framework is missing.
        DeviceError: The framework sees no GPU.
    """
    if framework not in _NAMES:
        raise ArgumentError(
            f"there is no allocator {framework!r}; choose from {', '.join(_NAMES)}."
            + suggest(framework, _NAMES)
        )
    cupy = import_cupy_with_gpu()
    if framework == "cupy":
        allocator = cupy.get_default_memory_pool().malloc
    elif framework in _made:
        allocator = _made[framework]
    else:
        make = _torch_allocator if framework == "torch" else _tensorflow_allocator
        allocator = _made.setdefault(framework, make(cupy))
    previous = cupy.cuda.get_allocator()
    try:
        cupy.cuda.set_allocator(allocator)
    except ValueError as error:
        raise StateError("call use_allocator outside any cupy.cuda.using_allocator block") from error
    restore = contextlib.ExitStack()
    restore.callback(cupy.cuda.set_allocator, previous)
    if framework != "cupy":
        cupy.get_default_memory_pool().free_all_blocks()  # its idle blocks would serve nobody
    return restore


def current_allocator() -> str:
    """Return whose pool CuPy allocates from: `"cupy"`, `"torch"`, `"tensorflow"`, or `"other"`."""
    cupy = import_cupy()
    known = {"cupy": cupy.get_default_memory_pool().malloc, **_made}
    current = cupy.cuda.get_allocator()
    return next((name for name, allocator in known.items() if allocator == current), "other")


def warn_of_two_pools() -> None:
    """Warn, once in a process, if torch holds GPU memory while CuPy keeps a pool of its own."""
    global _warned
    torch = sys.modules.get("torch")
    if _warned or torch is None or not torch.cuda.is_initialized() or current_allocator() != "cupy":
        return
    _warned = True
    warnings.warn(
        "CuPy and torch each keep a pool of GPU memory, so one can run out while the other holds idle "
        'blocks. To share one, call crossgrad_cupy.use_allocator("torch") before making CuPy arrays.',
        CrossgradWarning,
        stacklevel=1,
    )
