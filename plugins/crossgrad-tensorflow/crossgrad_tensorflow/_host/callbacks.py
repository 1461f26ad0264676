"""Python callbacks through which a graph reaches an embedded model."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from crossgrad.embedding import Guest

from .._compat.devices import CPU
from .._compat.hosting import order_accesses_after
from .._compat.variables import storage_of
from .._handle.handle import TensorFlowHandle

Tensors = list[tf.Tensor]


@contextlib.contextmanager
def untraced(guest: Guest) -> Iterator[None]:
    """Hold the guest's lock, and run its TensorFlow layers eagerly.

    A callback occupies one of TensorFlow's threads. A graph run from inside it could wait forever for one.
    """
    with guest.lock:
        handles = [handle for handle in guest.handles if isinstance(handle, TensorFlowHandle)]
        settings = [(handle, handle.traces_passes) for handle in handles]
        try:
            for handle in handles:
                handle.traces_passes = False
            yield
        finally:
            for handle, setting in settings:
                handle.traces_passes = setting


def callback(
    guest: Guest,
    function: Callable[..., Sequence[Any]],
    operands: Tensors,
    *,
    like: Sequence[Any],
    may_assign: Iterable[keras.Variable] = (),
) -> Tensors:
    """Call a function of eager tensors from the graph. They share the graph's buffers.

    Args:
        guest: The guest that the function uses.
        function: It returns at least one result.
        operands: Its arguments.
        like: Objects with the shapes and dtypes of its results.
        may_assign: The variables that the core may write to meanwhile. The graph's later uses of them wait.
    """

    def run(*tensors: tf.Tensor) -> Sequence[Any]:
        with untraced(guest):
            return function(*tensors)

    operands = [tf.stop_gradient(x) for x in operands]
    with tf.device(CPU):
        results: Tensors = tf.py_function(run, operands, [each.dtype for each in like])
    for result, each in zip(results, like, strict=True):
        result.set_shape(each.shape)
    order_accesses_after(results[0], list(map(storage_of, may_assign)))
    return results


def spread(values: Iterable[Any], flags: Sequence[bool]) -> list[Any]:
    """Put the values where the flags are set, and None elsewhere. A callback cannot pass None itself."""
    rest = iter(values)
    return [next(rest) if flag else None for flag in flags]
