"""Traced functions: a forward pass and its backward pass as two graphs, called with little overhead."""

import functools
import textwrap
import warnings
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import tensorflow as tf

from crossgrad import CrossgradWarning
from crossgrad.plugin import Structure

from .._arrays import is_differentiable
from .._compat.devices import tf_device
from .._compat.graphs import DirectCall, operation_types, parameters_so_far
from .._compat.randomness import hides_draws
from .._handle.handle import TensorFlowHandle
from .tape import Gradients, Recording, Request

# TensorFlow marks these as stateful, though they only check values or run other operations.
_WITHOUT_OWN_STATE = {"Assert", "Case", "CheckNumerics", "If", "StatefulPartitionedCall", "While"}


class Graph(DirectCall):
    """A traced function from a list of tensors to a list of tensors."""

    def __init__(self, function: Callable[..., Any], specs: Sequence[tf.TensorSpec], device: str) -> None:
        with tf.device(tf_device(device)):
            # AutoGraph is off because its rewriting of `if` and `for` changes what side effects do.
            concrete = tf.function(function, autograph=False).get_concrete_function(*specs)
        super().__init__(concrete, tf_device(device))


def warn_of_fallback(what: str, reason: str | Exception) -> None:
    if isinstance(reason, Exception):
        reason = f"{type(reason).__name__}: {textwrap.shorten(str(reason), 300)}"
    warnings.warn(
        f"{what} cannot be traced, so it runs eagerly, which is much slower. Pass compile=False to cg.wrap "
        f"to accept that, or compile=True to insist on tracing. The cause: {reason}",
        CrossgradWarning,
        stacklevel=1,
    )


class _Part(NamedTuple):
    """Which part of the backward pass a graph holds.

    Attributes:
        given: For each output, whether it has a gradient.
        with_loss: Whether the model's own loss counts.
        inputs_only: Whether the weights are left out.
    """

    given: tuple[bool, ...]
    with_loss: bool
    inputs_only: bool


class _BackwardGraph:
    """A backward pass as a graph. It captures tensors of the forward graph.

    Attributes:
        names: The weights that get a gradient.
        reaches: For each input, whether it gets a gradient.
        can_run: Whether the forward pass keeps all the tensors that this graph reads. `link` sets it.
    """

    def __init__(self, recording: Recording, part: _Part, device: str) -> None:
        given, self.takes_scale, inputs_only = part

        def backward(*arguments: tf.Tensor) -> list[tf.Tensor]:
            rest = iter(arguments)
            grads = [next(rest) if flag else None for flag in given]
            of_inputs, of_weights = recording.backward(grads, next(rest, None), inputs_only=inputs_only)
            self.reaches = [grad is not None for grad in of_inputs]
            self.names = list(of_weights)
            return [*of_weights.values(), *compress(of_inputs, self.reaches)]

        specs = [tf.TensorSpec(y.shape, y.dtype) for y in compress(recording.outputs, given)]
        if self.takes_scale:
            specs.append(tf.TensorSpec((), tf.float64))
        self.graph = Graph(backward, specs, device)

    @functools.cached_property
    def is_pure(self) -> bool:
        """Whether a second run would give the same gradients, and change nothing.

        A custom gradient may read or move variables, and that of `tf.py_function` uses up its tape.
        """
        graph = self.graph.concrete.graph
        kinds = operation_types(graph) - _WITHOUT_OWN_STATE
        return not any(graph.op_def_for_type(kind).is_stateful for kind in kinds)

    def link(self, kept: Sequence[tf.Tensor]) -> None:
        """Find each captured tensor's position among those that a forward pass keeps, or the constants."""
        self.constants = [tensor for tensor in self.graph.captured if not tf.is_symbolic_tensor(tensor)]
        positions = {id(tensor): index for index, tensor in enumerate([*kept, *self.constants])}
        self.positions = [positions.get(id(tensor), -1) for tensor in self.graph.captured]
        self.can_run = -1 not in self.positions

    def __call__(self, kept: list[tf.Tensor], grads: list[tf.Tensor], loss_scale: float) -> Gradients:
        if not self.names and not any(self.reaches):
            return [None] * len(self.reaches), {}
        if self.takes_scale:
            grads = [*grads, tf.constant(loss_scale, tf.float64)]
        available = kept + self.constants
        captured = map(available.__getitem__, self.positions)
        found = self.graph([*grads, *captured])
        of_weights = dict(zip(self.names, found, strict=False))
        rest = iter(found[len(self.names) :])
        of_inputs = [next(rest) if flag else None for flag in self.reaches]
        return of_inputs, of_weights


class Trace:
    """A model's passes as graphs, for inputs that fit `specs`.

    The forward graph returns the outputs, the model's own loss, and each of its tensors that the backward
    graph reads. So the model runs once, and every call has residuals of its own.

    Attributes:
        kept: The forward graph's tensors whose values a call keeps: its results, and then its arguments.
        full_backward: The backward graph from all the differentiable outputs, or None if none is wanted.
        backwards: All the backward graphs so far.
    """

    def __init__(self, handle: TensorFlowHandle, specs: list[tf.TensorSpec], request: Request) -> None:
        self.device = handle.placement().device
        self.parts = handle.parts()  # keeps alive the objects whose ids are in the handle's fingerprint
        by_graph = {}  # TensorFlow traces a function twice if it makes variables

        def forward(*inputs: tf.Tensor) -> list[tf.Tensor]:
            graph = tf.compat.v1.get_default_graph()
            recording = Recording(handle, inputs, request)
            returned, backward = list(recording.outputs), None
            if request.wanted is not None:
                given, has_loss = tuple(map(is_differentiable, returned)), recording.loss is not None
                backward = _BackwardGraph(recording, _Part(given, has_loss, inputs_only=False), self.device)
                if has_loss:
                    returned.append(recording.loss)
                # The caller already has the values of the graph's parameters, so they need not be returned.
                parameters = {id(tensor) for tensor in (*parameters_so_far(graph), *inputs)}
                returned += [
                    tensor
                    for tensor in backward.graph.captured
                    if tf.is_symbolic_tensor(tensor) and id(tensor) not in parameters
                ]
            by_graph[graph] = recording, backward, returned
            return returned

        self.graph = Graph(forward, specs, self.device)
        self.recording, self.full_backward, returned = by_graph[self.graph.concrete.graph]
        self.kept = [*returned, *self.graph.parameters]
        self.differentiable = tuple(map(is_differentiable, self.recording.outputs))
        self.has_loss = self.recording.loss is not None
        self.backwards: dict[_Part, _BackwardGraph] = {}
        if self.full_backward is not None:
            self.full_backward.link(self.kept)
            if not self.full_backward.can_run:
                raise ValueError("its gradient reads tensors of another graph")
            self.backwards[_Part(self.differentiable, self.has_loss, inputs_only=False)] = self.full_backward
        handle.hides_draws |= hides_draws(self.graph.concrete.graph)

    def forward(self, inputs: list[tf.Tensor]) -> tuple[list[tf.Tensor], Structure, "Residuals"]:
        arguments = inputs + self.graph.captured
        returned = self.graph(arguments) or []
        outputs = returned[: len(self.differentiable)]
        return outputs, self.recording.structure, Residuals(self, returned + arguments)

    def backward(
        self, kept: list[tf.Tensor], grads: list[tf.Tensor | None], loss_scale: float, *, inputs_only: bool
    ) -> Gradients:
        given = tuple([grad is not None for grad in grads])
        # A loss that does not count is left out, since zero times an infinite gradient is not zero.
        with_loss = self.has_loss and loss_scale != 0
        part = _Part(given, with_loss, inputs_only and bool(self.recording.weights))
        if part not in self.backwards:
            with self.graph.concrete.graph.as_default():
                partial = _BackwardGraph(self.recording, part, self.device)
            partial.link(self.kept)
            self.backwards[part] = partial
        backward = self.backwards[part]
        if backward.can_run:
            return backward(kept, list(compress(grads, given)), loss_scale)

        # This graph needs a tensor that was not kept. The full one gives the same numbers if the missing
        # gradients are zeros, and this one still tells which inputs and weights are reached.
        assert self.full_backward is not None
        filled = [
            tf.zeros_like(y) if grad is None else grad
            for y, grad, flag in zip(kept, grads, self.differentiable, strict=False)
            if flag
        ]
        of_inputs, of_weights = self.full_backward(kept, filled, loss_scale)
        reached_inputs = [
            grad if flag else None for grad, flag in zip(of_inputs, backward.reaches, strict=True)
        ]
        reached_weights = {name: of_weights[name] for name in backward.names}
        return reached_inputs, reached_weights


class Residuals:
    """What one traced forward pass has kept."""

    def __init__(self, trace: Trace, kept: list[tf.Tensor]) -> None:
        self.trace = trace
        self.kept = kept

    @property
    def is_reusable(self) -> bool:
        backward = self.trace.full_backward
        return backward is not None and backward.is_pure

    @property
    def loss(self) -> tf.Tensor | None:
        return self.kept[len(self.trace.differentiable)] if self.trace.has_loss else None

    def backward(self, grads: list[tf.Tensor | None], loss_scale: float, *, inputs_only: bool) -> Gradients:
        return self.trace.backward(self.kept, grads, loss_scale, inputs_only=inputs_only)
