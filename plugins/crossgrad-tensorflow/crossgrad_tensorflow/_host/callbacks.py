"""Python callbacks through which a graph reaches an embedded model."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from crossgrad.embedding import Guest

from .._compat.devices import CPU
from .._compat.hosting import order_accesses_after, stop_recording
from .._compat.variables import storage_of
from .._handle.handle import TensorFlowHandle

Tensors = list[tf.Tensor]
# Takes a callback's operands, its results and their gradients, and gives each operand's, or None.
Gradient = Callable[[Tensors, Tensors, list[Any]], list[Any]]

_GRADIENT_NAMES = map("CrossgradCallback{}".format, itertools.count())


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


def _overriding(gradient: Gradient | None) -> contextlib.AbstractContextManager[object]:
    if gradient is None:
        return contextlib.nullcontext()
    name = next(_GRADIENT_NAMES)
    tf.RegisterGradient(name)(lambda copy, *grads: gradient(list(copy.inputs), copy.outputs, list(grads)))
    return tf.compat.v1.get_default_graph().gradient_override_map({"EagerPyFunc": name})


def callback(
    guest: Guest,
    function: Callable[..., Sequence[Any]],
    operands: Tensors,
    *,
    like: Sequence[Any],
    gradient: Gradient | None = None,
    may_assign: Iterable[keras.Variable] = (),
) -> Tensors:
    """Call a function of eager tensors from the graph. They share the graph's buffers.

    Args:
        guest: The guest that the function uses.
        function: It returns at least one result.
        operands: Its arguments.
        like: Objects with the shapes and dtypes of its results.
        gradient: Serves the copies that `tf.vectorized_map` and `tape.jacobian` make of the operation, which
            lose any `tf.custom_gradient`. It must use no tensors but its arguments.
        may_assign: The variables that the core may write to meanwhile. The graph's later uses of them wait.
    """

    def run(*tensors: tf.Tensor) -> Sequence[Any]:
        with untraced(guest):
            return function(*tensors)

    if gradient is None:
        operands = [tf.stop_gradient(x) for x in operands]
    with _overriding(gradient), stop_recording(), tf.device(CPU):
        results: Tensors = tf.py_function(run, operands, [each.dtype for each in like])
    for result, each in zip(results, like, strict=True):
        result.set_shape(each.shape)
    order_accesses_after(results[0], list(map(storage_of, may_assign)))
    return results


def spread(values: Iterable[Any], flags: Sequence[bool]) -> list[Any]:
    """Put the values where the flags are set, and None elsewhere. A callback cannot pass None itself."""
    rest = iter(values)
    return [next(rest) if flag else None for flag in flags]
