"""Runs a finished graph with some of its operations replaced. Nothing public edits a function's graph."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from crossgrad.plugin import private_api

from .interception import intercepting
from .lookup import private_attribute
from .reading import called_graph, gradient_name, saved_gradient_of

_PURPOSE = "control the random draws of a SavedModel"
_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_FUNCTION_ATTRIBUTES = {
    **dict.fromkeys(_CALLS, ("f",)),
    **dict.fromkeys(("If", "StatelessIf"), ("then_branch", "else_branch")),
}
_CONCRETE = "tensorflow.python.eager.polymorphic_function.concrete_function.ConcreteFunction"

# Takes an operation and its new inputs. Returns its one new output, or None to keep the operation.
Substitute = Callable[[tf.Operation, list[tf.Tensor]], tf.Tensor | None]


class CannotReplay(Exception):
    """A gradient is Python code, which is tied to the graph that it was traced in."""


@contextlib.contextmanager
def intercepting_graphs(handler: Callable[..., Any]) -> Iterator[None]:
    """Send each call of a traced function to `handler(original, concrete, arguments, captures)`."""

    def named(original: Any, concrete: Any, tensor_inputs: Any, captured_inputs: Any) -> Any:
        return handler(original, concrete, tensor_inputs, captured_inputs)

    with intercepting(private_api(tf, _CONCRETE, _PURPOSE), "_call_flat", named, _PURPOSE):
        yield


def contains(graph: tf.Graph, types: Sequence[str]) -> bool:
    """Return whether a graph has such operations, also in calls and `tf.cond` but not in loops."""
    return any(each.type in types or _calls_any(each, types) for each in graph.get_operations())


def _calls_any(operation: tf.Operation, types: Sequence[str]) -> bool:
    return any(contains(callee, types) for callee in _callees(operation))


def _callees(operation: tf.Operation) -> list[Any]:
    names = _FUNCTION_ATTRIBUTES.get(operation.type, ())
    return [called_graph(operation, operation.get_attr(name).name) for name in names]


def replayed(
    concrete: Any, captures: Sequence[tf.Tensor], types: Sequence[str], substitute: Substitute
) -> Any:
    """Return a concrete function like this one, with `substitute` applied to the operations of some types.

    It takes flat arguments, and returns a list of the flat outputs.
    """
    flat_outputs = tf.nest.flatten(concrete.structured_outputs, expand_composites=True)
    output_count = sum(output is not None for output in flat_outputs)

    def function(*arguments: tf.Tensor) -> list[tf.Tensor]:
        graph = tf.compat.v1.get_default_graph()
        inputs = [*arguments, *map(graph.capture, captures)]
        return _replay(concrete.graph, inputs, output_count, types, substitute)

    parameters = concrete.inputs[: len(concrete.inputs) - len(captures)]
    specs = [tf.TensorSpec(parameter.shape, parameter.dtype) for parameter in parameters]
    with tf.init_scope():
        return tf.function(function, autograph=False).get_concrete_function(*specs)


def captured_by(tensor: tf.Tensor) -> tf.Tensor | None:
    """Return the tensor of an outer graph that a placeholder stands for, or None."""
    pairs = (
        private_attribute(tf, tensor.graph, "captures", _PURPOSE) if tensor.op.type == "Placeholder" else ()
    )
    return next((outer for outer, inner in pairs if inner is tensor and tf.is_symbolic_tensor(outer)), None)


def packed(concrete: Any, outputs: list[tf.Tensor]) -> Any:
    """Nest flat outputs as the function returns them."""
    return private_attribute(tf, concrete.function_type, "pack_output", _PURPOSE)(outputs)


def _in_order(graph: Any) -> Iterator[tf.Operation]:
    """Yield a graph's operations as they were made, but each after those that it reads.

    Differentiating a loop gives it further inputs, which are made after it.
    """
    done = {parameter.op.name for parameter in graph.inputs}
    waiting = graph.get_operations()[::-1]
    while waiting:
        operation = waiting[-1]
        if earlier := [tensor.op for tensor in operation.inputs if tensor.op.name not in done]:
            waiting += earlier
            continue
        waiting.pop()
        if operation.name not in done and operation.type != "NoOp":
            done.add(operation.name)
            yield operation


def _replay(
    graph: Any, inputs: Sequence[tf.Tensor], output_count: int, types: Sequence[str], substitute: Substitute
) -> list[tf.Tensor]:
    """Add a graph's operations to the one being traced, which orders their effects as they were made."""
    values = {parameter.name: tensor for parameter, tensor in zip(graph.inputs, inputs, strict=True)}
    for operation in _in_order(graph):
        arguments = [values[tensor.name] for tensor in operation.inputs]
        if _calls_any(operation, types):
            outputs = _replay_callees(operation, arguments, types, substitute)
        elif operation.type in types and (output := substitute(operation, arguments)) is not None:
            outputs = [output]
        else:
            outputs = _copy(operation, arguments, values).outputs
        for old, new in zip(operation.outputs, outputs, strict=True):
            new.set_shape(old.shape)
            values[old.name] = new
    return [values[tensor.name] for tensor in graph.outputs[:output_count]]


def _replay_callees(
    operation: tf.Operation, inputs: list[tf.Tensor], types: Sequence[str], substitute: Substitute
) -> list[tf.Tensor]:
    def replay(graph: Any, arguments: list[tf.Tensor]) -> list[tf.Tensor]:
        return _replay(graph, arguments, len(operation.outputs), types, substitute)

    if operation.type in _CALLS:
        return replay(_callees(operation)[0], inputs)
    (if_true, if_false), (condition, *rest) = _callees(operation), inputs
    return tf.nest.flatten(tf.cond(condition, lambda: replay(if_true, rest), lambda: replay(if_false, rest)))


def _copy(operation: tf.Operation, inputs: list[tf.Tensor], values: dict[str, tf.Tensor]) -> tf.Operation:
    graph = tf.compat.v1.get_default_graph()
    # "_class" names other operations of the old graph, on whose device this one is to run.
    attributes = {name: value for name, value in operation.node_def.attr.items() if name != "_class"}
    for value in attributes.values():
        for function in [value.func] if value.HasField("func") else value.list.func:
            find = private_attribute(tf, operation.graph, "_get_function", _PURPOSE)
            private_attribute(tf, graph, "_add_function_recursive", _PURPOSE)(find(function.name))
    dtypes = [tensor.dtype for tensor in operation.outputs]
    copy = graph.create_op(operation.type, inputs, dtypes, name=operation.name, attrs=attributes)
    copy_handle_data = private_api(tf, "tensorflow.python.ops.handle_data_util.copy_handle_data", _PURPOSE)
    for old, new in zip(operation.outputs, copy.outputs, strict=True):
        copy_handle_data(old, new)
    if operation.type in _CALLS:
        copy._gradient_function = private_attribute(tf, operation, "_gradient_function", _PURPOSE)
    elif (gradient_name(operation) or "").startswith("CustomGradient"):
        copy._gradient_function = _rebound_gradient(operation, values)
    return copy


def _rebound_gradient(operation: tf.Operation, values: dict[str, tf.Tensor]) -> Callable[..., Any]:
    """Return a saved custom gradient that reads the new graph's tensors in place of the old one's."""
    func = saved_gradient_of(operation)  # that also finds the one below, by this variable's name
    if func is None:
        raise CannotReplay

    def gradient(copy: tf.Operation, *grads: tf.Tensor | None) -> Any:
        filled = [tf.zeros_like(x) if g is None else g for g, x in zip(grads, copy.inputs, strict=True)]
        captures = [values[x.name] if tf.is_symbolic_tensor(x) else x for x in func.captured_inputs]
        return private_attribute(tf, func, "_call_flat", _PURPOSE)(filled, captures)

    return gradient
