"""Finding and resizing a model's first and last `Dense` layers."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from .._kernel.arrays import NDArray, overlay
from .._kernel.contract import Side, Widths
from .._kernel.convert import to_numpy
from .._kernel.errors import NotSupportedError
from . import _structure
from ._compat import own_weights
from ._parts import ModelParts

_ELEMENTWISE = (
    "InputLayer", "Identity", "Activation", "ReLU", "LeakyReLU", "ELU", "Softmax", "Dropout",
    "GaussianDropout", "GaussianNoise", "AlphaDropout", "ActivityRegularization",
)  # fmt: skip

# Stands in a list of steps where a graph forks. Errors quote it.
_BRANCH = "a branch"
_OPPOSITE: dict[Side, Side] = {"input": "output", "output": "input"}


def _is_among(item: Any, others: list[Any]) -> bool:
    """Compare by identity, since `==` on tensors and variables compares their elements."""
    return any(item is other for other in others)


class Edges:
    """The layers that decide the widths of a model's input and output."""

    def __init__(self, keras: ModuleType, model: Any) -> None:
        self._keras = keras
        self._model = model
        self._elementwise = tuple(getattr(keras.layers, name) for name in _ELEMENTWISE)

    def widths(self) -> Widths:
        """Do what the `get_widths` hook asks."""
        try:
            first, _ = self._edge(self._model, "input")
            last, _ = self._edge(self._model, "output")
        except NotSupportedError:  # Keras's graph cannot be read, so the neighbours will need a sample
            return Widths()
        if first is None:
            return Widths(preserved=True)
        return Widths(
            n_in=first.kernel.shape[0] if self._is_plain_dense(first) and first.built else None,
            n_out=last.units if self._is_plain_dense(last) else None,
        )

    def resize(
        self, parts: ModelParts, side: Side, width: int, make_storage: Callable[[Any, NDArray], Any]
    ) -> None:
        """Do what the `resize` hook asks. `make_storage` returns what a variable keeps new values in."""
        keras = self._keras
        dense, outside = self._outermost_dense(parts, side)
        self._refuse_if_shared(dense, parts)
        _structure.require_resizable(keras, dense, parts.layers.values())
        n_in, n_out = (width, dense.units) if side == "input" else (dense.kernel.shape[0], width)
        changes: list[tuple[Any, Any, tuple[int, ...]]] = [
            (dense.kernel, dense.kernel_initializer, (n_in, n_out))
        ]
        if dense.bias is not None and side == "output":
            changes.append((dense.bias, dense.bias_initializer, (n_out,)))
        new = []
        for variable, initializer, shape in changes:
            fresh = initializer(shape, dtype=variable.dtype)
            new.append((variable, make_storage(variable, overlay(to_numpy(variable), to_numpy(fresh)))))
        for variable, storage in new:
            _structure.replace_storage(variable, storage)
        dense.units = n_out
        dense.input_spec = keras.InputSpec(min_ndim=2, axes={-1: n_in})
        for step in [dense, *outside]:
            _structure.declare_width(keras, step, side, width)
            if self._keeps_width(step):
                _structure.declare_width(keras, step, _OPPOSITE[side], width)

    def _keeps_width(self, step: Any) -> bool:
        halves = getattr(step, "activation", None) is self._keras.activations.glu
        return isinstance(step, self._elementwise) and not halves

    def _is_graph(self, layer: Any) -> bool:
        """Return whether it is a Sequential or Functional model whose `call` is Keras's own."""
        is_graph = isinstance(layer, self._keras.Sequential | self._keras.Function)
        return is_graph and _structure.is_from_keras(type(layer).call)

    def _is_plain_dense(self, step: Any) -> bool:
        keras = self._keras
        return (
            isinstance(step, keras.layers.Dense)
            and type(step).call is keras.layers.Dense.call
            and step.activation is not keras.activations.glu
            and not (step.lora_enabled or step.quantization_mode)
        )

    def _unbranched_steps(self, model: Any, side: Side) -> list[Any]:
        """Return a Functional model's operations from one side inwards, as far as nothing branches."""
        nodes = _structure.graph_nodes(self._keras, model)
        tensors = model.inputs if side == "input" else model.outputs
        steps = []
        while len(tensors) == 1:
            touching = [node for node in nodes if _is_among(tensors[0], node.tensors(side))]
            if len(touching) != 1:
                break
            steps.append(touching[0].operation)
            tensors = touching[0].tensors(_OPPOSITE[side])
        reached_far_side = not tensors or (side == "input" and tensors[0] is model.outputs[0])
        return steps if reached_far_side else [*steps, _BRANCH]

    def _inwards(self, layer: Any, side: Side) -> list[Any]:
        """Return the steps that are sure to run, from one side inwards, each model before its layers."""
        if not self._is_graph(layer):
            return [layer]
        if isinstance(layer, self._keras.Sequential):
            children = layer.layers if side == "input" else layer.layers[::-1]
        else:
            children = self._unbranched_steps(layer, side)
        return [layer, *(step for child in children for step in self._inwards(child, side))]

    def _edge(self, layer: Any, side: Side) -> tuple[Any, list[Any]]:
        """Return the first step from one side that decides its own width, or None, and those outside it."""
        steps = self._inwards(layer, side)
        for index, step in enumerate(steps):
            if not self._is_graph(step) and not self._keeps_width(step):
                return step, steps[:index]
        return None, steps

    def _outermost_dense(self, parts: ModelParts, side: Side) -> tuple[Any, list[Any]]:
        """Return the `Dense` that decides the width on one side, and the steps outside it."""
        step, outside = self._edge(self._model, side)
        is_custom = isinstance(step, parts.owner_types) and not _structure.is_from_keras(type(step))
        if is_custom and not self._is_plain_dense(step):
            holder = step
            held = self._layers_with_weights(holder, parts, side)
            if held:
                # Its own code decides what runs when, so go by the order in which its layers were assigned.
                step, inner = self._edge(held[0] if side == "input" else held[-1], side)
                outside += [holder, *inner]
        if not self._is_plain_dense(step) or not step.built:
            found = step if step is _BRANCH else f"a {type(step).__name__}"
            raise NotSupportedError(f"its {side} is decided by {found}, not by a plain keras.layers.Dense")
        return step, outside

    def _layers_with_weights(self, holder: Any, parts: ModelParts, side: Side) -> list[Any]:
        keras = self._keras
        if isinstance(holder, keras.Layer):
            held = _structure.sublayers(keras, holder, recursive=False)
        else:
            held = list(parts.layers.values())
        if side == "output":
            # A layer is listed before its sublayers, and it must be the last one, not they.
            nested = [child for layer in held for child in _structure.sublayers(keras, layer, recursive=True)]
            held = [layer for layer in held if not _is_among(layer, nested)]
        return [layer for layer in held if layer.weights]

    def _refuse_if_shared(self, dense: Any, parts: ModelParts) -> None:
        keras, layers = self._keras, parts.layers.values()
        names = {name for name, weight in parts.weights().items() if _is_among(weight, dense.weights)}
        nodes = [
            node for graph in filter(self._is_graph, layers) for node in _structure.graph_nodes(keras, graph)
        ]
        uses = sum(node.operation is dense for node in nodes)
        holders = sum(_is_among(dense.kernel, own_weights(keras, layer)) for layer in layers)
        # A second name matters only outside a graph. A subclass may name a layer that its graph uses once.
        has_second_name = not names.isdisjoint(parts.aliases.values())
        if uses > 1 or holders > 1 or (not uses and has_second_name):
            raise NotSupportedError(f"the weights {sorted(names)} are used in more than one place")
