"""Reading a traced function: the functions that it calls, and the gradients that it declares."""

import inspect
import itertools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import tensorflow as tf

from crossgrad.plugin import missing_api, private_api

from .lookup import private_attribute

_PURPOSE = "translate a model"
_CUSTOM_PREFIX = "CustomGradient"

# The custom gradients of TensorFlow's own that are the true derivative, by where their function is defined.
_EXACT_GRADIENTS: dict[tuple[str, str], Literal["silu", "recomputed"]] = {
    ("tensorflow.python.ops.nn_impl", "swish"): "silu",
    ("tensorflow.python.ops.custom_gradient", "recompute_grad"): "recomputed",
}


def called_graph(operation: tf.Operation, name: str) -> Any:
    """Return the graph of a function that an operation names. It has `inputs` and `outputs`."""
    graph = operation.graph
    while graph is not None:
        if (function := private_attribute(tf, graph, "_get_function", _PURPOSE)(name)) is not None:
            return private_attribute(tf, function, "graph", _PURPOSE)
        graph = getattr(graph, "outer_graph", None)
    raise missing_api(tf, f"the function {name} in a graph's library", _PURPOSE)


def captures_of(concrete: Any) -> list[tf.Tensor]:
    """Return the tensors from outside that a traced function uses. They follow its arguments."""
    return list(private_attribute(tf, concrete, "captured_inputs", _PURPOSE))


def gradient_name(operation: tf.Operation) -> str | None:
    """Return the name of the gradient that replaces an operation's own, if any."""
    try:
        return operation.get_attr("_gradient_op_type").decode()
    except ValueError:
        return None


class CustomGradient(NamedTuple):
    """What `tf.custom_gradient` has attached to an `IdentityN` of the results, arguments and variables.

    Attributes:
        result_count: How many of the operation's inputs are results.
        backward: Takes the results' gradients. Returns one for each input, with None for the results.
        kind: Which of TensorFlow's own it is, or None.
    """

    result_count: int
    backward: Callable[..., list[Any]]
    kind: Literal["silu", "recomputed"] | None


def _gradient_function(operation: tf.Operation) -> Callable[..., Any]:
    return private_api(tf, "tensorflow.python.framework.ops.get_gradient_function", _PURPOSE)(operation)


def saved_gradient_of(operation: tf.Operation) -> Any:
    """Return the concrete function of a custom gradient that was loaded from a SavedModel, or None."""
    try:
        return inspect.getclosurevars(_gradient_function(operation)).nonlocals.get("func")
    except (LookupError, TypeError):  # it was not saved, or is not a plain function
        return None


def _loaded_gradient(operation: tf.Operation, saved: Any) -> CustomGradient:
    """It takes a gradient for each output of the `IdentityN`, and returns None for each of the results."""
    count = len(list(itertools.takewhile(lambda grad: grad is None, saved.structured_outputs)))
    others = [None] * (len(operation.outputs) - count)
    return CustomGradient(
        count, lambda *grads: _gradient_function(operation)(operation, *grads, *others), None
    )


def saves_for_backward(operation: tf.Operation) -> bool:
    """Return whether it only keeps a loop's or a branch's values for the backward pass.

    Differentiating either adds such operations for good, and a loaded function cannot be traced anew.
    """
    is_start = operation.type == "EmptyTensorList" and "accumulator" in operation.name
    is_step = operation.type == "TensorListPushBack" and "accumulator" in operation.inputs[0].name
    return is_start or is_step or operation.type in ("OptionalFromValue", "OptionalNone")


def custom_gradient_of(operation: tf.Operation) -> CustomGradient | None:
    """Return None unless `tf.custom_gradient` made this operation."""
    name = gradient_name(operation)
    if name is None or not name.startswith(_CUSTOM_PREFIX):
        return None
    if (saved := saved_gradient_of(operation)) is not None:
        return _loaded_gradient(operation, saved)
    try:
        backward = inspect.getclosurevars(_gradient_function(operation)).nonlocals["tape_grad_fn"]
        enclosed = inspect.getclosurevars(backward).nonlocals
        count, given = enclosed["flat_result_len"], enclosed["grad_fn"]
    except (LookupError, TypeError) as error:
        raise missing_api(tf, "the function behind a custom gradient", _PURPOSE) from error
    origin = getattr(given, "__module__", ""), getattr(given, "__qualname__", "").partition(".")[0]
    return CustomGradient(count, backward, _EXACT_GRADIENTS.get(origin))
