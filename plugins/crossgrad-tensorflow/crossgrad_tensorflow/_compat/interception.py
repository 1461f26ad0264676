"""Stands in for some of TensorFlow's own functions, in one thread and for a while. Nothing public does."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from crossgrad import keras_support
from crossgrad.plugin import private_api

from .loaded import traces_of
from .lookup import private_attribute

_TRACING = "trace a model"
_TRANSLATING = "translate a model"
_STATEFUL = "tensorflow.python.ops.gen_random_ops"
_STATELESS = "tensorflow.python.ops.gen_stateless_random_ops_v2"

# The functions through which `tf.random` runs each kind of draw: the one without a seed, then the one with.
_SAMPLERS = {
    "uniform": ("random_uniform", "stateless_random_uniform_v2"),
    "normal": ("random_standard_normal", "stateless_random_normal_v2"),
    "truncated": ("truncated_normal", "stateless_truncated_normal_v2"),
    "integer": ("random_uniform_int", "stateless_random_uniform_int_v2"),
}

# This module's frames lie between a handler and the code that has made the call.
DISPATCHER = sys.modules[keras_support.intercepting.__module__]

# Takes the original function, and then its arguments.
Handler = Callable[..., Any]


def intercepting(
    owner: Any, name: str, handler: Handler, purpose: str = _TRACING
) -> contextlib.AbstractContextManager[None]:
    """Send this thread's calls of `owner.name` to `handler`."""
    return keras_support.intercepting(tf, owner, name, handler, purpose)


@contextlib.contextmanager
def intercepting_draws(handler: Handler) -> Iterator[None]:
    """Send draws to `handler(kind, has_seed, original, *args, **kwargs)`."""
    modules = [private_api(tf, name, _TRANSLATING) for name in (_STATEFUL, _STATELESS)]
    with contextlib.ExitStack() as stack:
        for kind, names in _SAMPLERS.items():
            for module, name, has_seed in zip(modules, names, (False, True), strict=True):
                draw = functools.partial(handler, kind, has_seed)
                stack.enter_context(intercepting(module, name, draw, _TRANSLATING))
        yield


def intercepting_seeding(handler: Handler) -> contextlib.AbstractContextManager[None]:
    """Send each call of `tf.random.set_seed` to `handler(original, seed)`."""
    module = private_api(tf, "tensorflow.python.framework.random_seed", _TRANSLATING)
    return intercepting(module, "set_random_seed", handler, _TRANSLATING)


@functools.cache
def function_class() -> Any:
    return type(tf.function(lambda: None))


def intercepting_functions(handler: Handler) -> contextlib.AbstractContextManager[None]:
    """Send each call of a `tf.function` to `handler(original, function, *args, **kwargs)`."""
    return intercepting(function_class(), "__call__", handler)


def without_traces(function: Any) -> Any:
    """Return a `tf.function` like this one that has traced nothing. A loaded one cannot be traced anew."""
    is_loaded = type(function) is not function_class()
    if is_loaded:
        return function
    return private_attribute(tf, function, "_clone", _TRACING)(function.python_function)


def symbolic_tensor_class() -> Any:
    return private_api(tf, "tensorflow.python.framework.ops.SymbolicTensor", _TRACING)


def saved_shapes(function: Any) -> set[tuple[str, ...]]:
    """Return the distinct input shapes among a loaded function's graphs. Any other function has none."""
    if type(function) is function_class():
        return set()
    signatures = [tf.nest.flatten(graph.structured_input_signature) for graph in traces_of(function)]
    return {tuple(str(x.shape) for x in each if isinstance(x, tf.TensorSpec)) for each in signatures}


@contextlib.contextmanager
def watching_operations(watcher: Callable[[Sequence[Any], Sequence[Any]], None]) -> Iterator[None]:
    """Give `watcher` the inputs and outputs of each operation that this thread runs eagerly."""
    module = "tensorflow.python.framework.op_callbacks"
    add, remove = (
        private_api(tf, f"{module}.{verb}_op_callback", _TRANSLATING) for verb in ("add", "remove")
    )

    def callback(
        kind: Any, inputs: Any, attrs: Any, outputs: Any, op_name: Any = None, graph: Any = None
    ) -> None:
        if graph is None:
            watcher(inputs, outputs or ())

    add(callback)
    try:
        yield
    finally:
        remove(callback)
