"""Python callbacks through which a graph reaches an embedded model."""

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from crossgrad.embedding import Guest

from .._compat.devices import CPU
from .._compat.hosting import order_accesses_after, stop_recording
from .._compat.variables import storage_of
from .._handle.handle import must_run_eagerly

Tensors = list[tf.Tensor]
# Takes a callback's operands, its results and their gradients, and gives each operand's, or None.
Gradient = Callable[[Tensors, Tensors, list[Any]], list[Any]]

_GRADIENT_NAMES = map("CrossgradCallback{}".format, itertools.count())
# The guests that some graph calls.
_in_graphs: weakref.WeakSet[Guest] = weakref.WeakSet()


@contextlib.contextmanager
def untraced(guest: Guest) -> Iterator[None]:
    """Hold the guest's lock, and run all TensorFlow layers eagerly, stand-ins for built-in ones too.

    A callback occupies one of TensorFlow's threads. A graph run from inside it could wait forever for one.
    """
    token = must_run_eagerly.set(True)
    try:
        with guest.lock:
            yield
    finally:
        must_run_eagerly.reset(token)


def holding(guest: Guest) -> contextlib.AbstractContextManager[Any]:
    """Hold the guest's lock outside a callback. Callbacks that wait for it may occupy all the threads."""
    return untraced(guest) if guest in _in_graphs else guest.lock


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

    _in_graphs.add(guest)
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
