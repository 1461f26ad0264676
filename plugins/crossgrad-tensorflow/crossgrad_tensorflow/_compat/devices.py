"""TensorFlow's full device names, and a way around the CUDA stream that it keeps to itself."""

import functools

import tensorflow as tf

from crossgrad.plugin import cuda_driver


@functools.cache
def device_name(tf_name: str) -> str:
    """Return crossgrad's name for one of TensorFlow's devices."""
    spec = tf.DeviceSpec.from_string(tf_name)
    return f"gpu:{spec.device_index or 0}" if spec.device_type == "GPU" else "cpu"


@functools.cache
def tf_device(name: str) -> str:
    """Return TensorFlow's name for one of crossgrad's devices, spelt in full as its tensors report it."""
    kind, _, index = name.partition(":")
    return f"/job:localhost/replica:0/task:0/device:{kind.upper()}:{index or 0}"


CPU = tf_device("cpu")


def wait_for_gpu(ordinal: int) -> None:
    """Wait for every framework's work on a GPU.

    A DLPack producer orders its work before a stream that the consumer names. TensorFlow does not
    reveal its stream, and that stream does not wait for the default one.
    """
    with cuda_driver(ordinal) as call:
        call("cuCtxSynchronize")
