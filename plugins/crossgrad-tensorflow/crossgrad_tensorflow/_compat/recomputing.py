"""Runs a function in `tf.recompute_grad`, which `keras.remat` also uses, once and as ordinary code.

TensorFlow would run it again in the backward pass, with other draws, modes and state. It would also give no
gradient to the function's losses, its keyword arguments or the tensors that it closes over. Nothing shows
that a Python function is free of all that, so a backward graph repeats its operations instead: see `Blocks`.
"""

import contextlib
import functools
import inspect
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from crossgrad import CrossgradWarning
from crossgrad.plugin import missing_api, private_api

from .interception import function_class, intercepting, without_traces
from .lookup import private_attribute
from .reading import custom_gradient_of
from .repeating import Blocks

_PURPOSE = "get the right gradient of a recomputed function"
_NOT_RECOMPUTED = (
    "This pass keeps the tensors of a function in keras.remat or tf.recompute_grad, so no memory is saved. "
    "The function can be recomputed exactly only in crossgrad's own trace, outside any tf.function, tf.cond "
    "or loop. Build the model first and leave `compile` on, or add up the gradients of smaller batches."
)

# Whether each graph has a recomputed function, and the copies of the `tf.function`s with such a graph.
_verdicts: weakref.WeakKeyDictionary[tf.Graph, bool] = weakref.WeakKeyDictionary()
_copies: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def without_recomputation(blocks: Blocks, *, warn: bool) -> Iterator[None]:
    """Make each call of `tf.recompute_grad(function)` in this thread a call of `function`.

    In the graph that is being traced, its operations become one of the `blocks`. Only that saves memory.
    """
    graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
    module = private_api(tf, "tensorflow.python.ops.custom_gradient", _PURPOSE)

    def call(original: Callable[..., Any], decorated: Any, args: Any, kwargs: Any) -> Any:
        if getattr(decorated, "__code__", None) not in _recompute_grad_constants():
            return original(decorated, args, kwargs)
        function = inspect.getclosurevars(decorated).nonlocals.get("f")
        if function is None:
            raise missing_api(tf, "the argument f of tf.recompute_grad", _PURPOSE)
        if inspect.ismethod(decorated):
            args = (decorated.__self__, *args)
        if graph is not None and tf.compat.v1.get_default_graph() is graph:
            with blocks.marking():
                return function(*args, **kwargs)
        if warn:
            warnings.warn(_NOT_RECOMPUTED, CrossgradWarning, stacklevel=1)
        return function(*args, **kwargs)

    with (
        intercepting(module, "_eager_mode_decorator", call, _PURPOSE),
        intercepting(module, "_graph_mode_decorator", call, _PURPOSE),
        intercepting(function_class(), "_call", _call_traced, _PURPOSE),
    ):
        yield


@functools.cache
def _recompute_grad_constants() -> list[object]:
    """Among these is the code of the function that `tf.recompute_grad` gives a custom gradient."""
    return list(filter(inspect.iscode, inspect.unwrap(tf.recompute_grad).__code__.co_consts))


def _call_traced(original: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a copy of a `tf.function` whose traces recompute, as they do if it has run outside crossgrad."""
    traces = private_attribute(tf, function, "_function_cache", _PURPOSE).values()
    if not any(_recomputes(trace.graph) for trace in traces):
        return original(function, *args, **kwargs)
    if function not in _copies:
        _copies[function] = without_traces(function)
    return original(_copies[function], *args, **kwargs)


def _recomputes(graph: tf.Graph) -> bool:
    if graph not in _verdicts:
        called = private_attribute(tf, graph, "_functions", _PURPOSE).values()
        graphs = [graph, *(each.graph for each in called if each.graph is not None)]
        operations = [each for inner in graphs for each in inner.get_operations() if each.type == "IdentityN"]
        gradients = filter(None, map(custom_gradient_of, operations))
        _verdicts[graph] = any(gradient.kind == "recomputed" for gradient in gradients)
    return _verdicts[graph]
