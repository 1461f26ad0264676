"""Calling and inspecting traced functions, and restarting gradient tapes."""

import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from crossgrad.plugin import missing_api, private_api

from .lookup import optional_api, private_attribute, private_function, require_attributes

_TFE = "tensorflow.python.pywrap_tfe"
_TRACING = "run a model as a graph"
_RECORDING = "record gradients"

_tapes_are_stopped = private_function(tf, f"{_TFE}.TFE_Py_TapeSetIsStopped", _RECORDING)
_restart_tapes = private_function(tf, f"{_TFE}.TFE_Py_TapeSetRestartOnThread", _RECORDING)
_stop_tapes = private_function(tf, f"{_TFE}.TFE_Py_TapeSetStopOnThread", _RECORDING)


@contextlib.contextmanager
def tapes_running() -> Iterator[None]:
    """Let tapes record. `tf.init_scope` stops all of them, new ones too, and nothing public undoes that."""
    was_stopped = _tapes_are_stopped()
    _restart_tapes()
    try:
        yield
    finally:
        if was_stopped:
            _stop_tapes()


class DirectCall:
    """Runs a `ConcreteFunction` as the operation that it is registered as.

    The public call binds and checks its arguments in Python, which takes longer than a small model's whole
    pass. It also cannot be given values for tensors that were captured from another graph.

    All that a call needs is looked up here. So if something is missing, tracing fails, and the model can
    still run eagerly.

    Attributes:
        concrete: The function, which stays registered only while it is alive.
        captured: The tensors from outside that the function uses. They follow the arguments in a call.
        parameters: The graph's own tensors for the arguments and the captured tensors.
    """

    def __init__(self, concrete: Any, device: str) -> None:
        self._execute = private_api(tf, f"{_TFE}.TFE_Py_Execute", _TRACING)
        self._get_context = private_api(tf, "tensorflow.python.eager.context.context", _TRACING)
        self._status_error = private_api(tf, "tensorflow.python.eager.core._NotOkStatusException", _TRACING)
        self._to_op_error = private_api(tf, "tensorflow.python.eager.core._status_to_exception", _TRACING)
        require_attributes(tf, self._get_context(), ["_handle", "function_call_options"], _TRACING)
        options = self._get_context().function_call_options
        require_attributes(tf, options, ["executor_type", "config_proto_serialized"], _TRACING)
        try:
            self.captured: list[tf.Tensor] = list(concrete.captured_inputs)
            self.parameters: list[tf.Tensor] = list(concrete.inputs)
            self._variables = concrete.variables  # kept alive here, since the function holds them weakly
            self._name = concrete.name.decode()
            self._output_count = len(concrete.outputs)
        except AttributeError as error:
            raise missing_api(tf, f"ConcreteFunction.{error.name}", _TRACING) from error
        self.concrete = concrete
        self._device = device

    def __call__(self, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        context = self._get_context()
        options = context.function_call_options
        executor = options.executor_type or ""
        attributes = ("executor_type", executor, "config_proto", options.config_proto_serialized)
        try:
            return self._execute(
                context._handle, self._device, self._name, tensors, attributes, self._output_count
            )
        except self._status_error as error:
            raise self._to_op_error(error) from None


def parameters_so_far(graph: tf.Graph) -> list[tf.Tensor]:
    """Return the tensors for the arguments and captures of a function that is still being traced."""
    arguments = private_attribute(tf, graph, "inputs", _TRACING)
    captures = private_attribute(tf, graph, "internal_captures", _TRACING)
    return [*arguments, *captures]


def written_resources(concrete: Any) -> list[tf.Tensor]:
    """Return the handles of the variables that a traced function may assign, also in a branch or a loop."""
    name = "tensorflow.python.framework.auto_control_deps_utils.get_read_only_resource_input_indices_graph"
    only_read = set(private_api(tf, name, "find the weights that a pass writes to")(concrete.graph))
    captured = concrete.captured_inputs
    numbered = enumerate(captured, start=len(concrete.inputs) - len(captured))
    return [tensor for index, tensor in numbered if tensor.dtype == tf.resource and index not in only_read]


def operation_types(graph: tf.Graph) -> set[str]:
    """Return the types of a graph's operations, including those in the functions that it calls."""
    try:
        functions = [function.cached_definition for function in graph._functions.values()]
    except AttributeError:
        functions = graph.as_graph_def().library.function  # public, but it copies every constant
    nested = {node.op for function in functions for node in function.node_def}
    return nested | {operation.type for operation in graph.get_operations()}


def has_started() -> bool:
    """Return whether TensorFlow has made its runtime, with its threads. If it does not say, it may have."""
    get_context = optional_api(tf, "tensorflow.python.eager.context.context")
    return get_context is None or getattr(get_context(), "_initialized", True)
