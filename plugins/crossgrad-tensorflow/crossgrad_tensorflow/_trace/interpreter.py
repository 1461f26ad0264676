"""Goes through one of TensorFlow's graphs, and applies each operation's rule."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from crossgrad import ShapeError
from crossgrad.graph import Value

from .._arrays import to_numpy_dtype
from .._compat.reading import gradient_name, saves_for_backward
from . import folding
from .call import RULES, Call
from .context import Context
from .fixed_draws import is_random
from .items import Item, Known, Missing, TensorList, Untranslatable
from .places import place_of

# A result that is larger than this and than its inputs, such as a block of zeros, is left to the host.
_MAX_FOLDED_ELEMENTS = 4096
# Their rules look at the gradient themselves, or it is that of the function that they call.
_OWN_GRADIENTS = ("IdentityN", "PartitionedCall", "StatefulPartitionedCall")
# These split a seed into others.
_SEED_MAKERS = ("StatelessRandomUniformFullInt", "StatelessRandomUniformFullIntV2")

_EXPLANATIONS = {
    **dict.fromkeys(
        ("EagerPyFunc", "PyFunc", "PyFuncStateless"),
        "it calls Python through tf.py_function or tf.numpy_function",
    ),
    **dict.fromkeys(
        ("CheckNumerics", "CheckNumericsV2"), "it checks values with check_numerics, which would be lost"
    ),
    "Where": "it uses the operation Where, as tf.boolean_mask does, whose shape depends on values",
}


class GraphFrame:
    """One run through a graph. Operations whose results and effects do not matter are left out.

    Args:
        context: The translation.
        graph: A function's graph.
        arguments: What stands for its inputs.
        caller: The frame of the graph around it.
    """

    def __init__(
        self, context: Context, graph: Any, arguments: Sequence[Item], caller: "GraphFrame | None" = None
    ) -> None:
        self._context, self._graph, self._caller = context, graph, caller
        self._place = context.tracer.place
        self._items = {tensor.name: item for tensor, item in zip(graph.inputs, arguments, strict=True)}
        self._operations = {operation.name: operation for operation in graph.get_operations()}
        self._done: set[str] = set()

    def enter(self, graph: Any, arguments: Sequence[Item]) -> "GraphFrame":
        """Return a frame for a function that this graph calls."""
        return GraphFrame(self._context, graph, arguments, self)

    def give(self, tensor: tf.Tensor, item: Item) -> None:
        """Use an item for a tensor, and not its operation."""
        self._items[tensor.name] = item

    def run(self, tensors: Sequence[tf.Tensor]) -> list[Item]:
        """Translate the graph's effects, and what these tensors need."""
        self._translate([*filter(_has_effect, self._operations.values()), *self._makers(tensors)])
        return [self._items[tensor.name] for tensor in tensors]

    def get(self, tensor: tf.Tensor) -> Item:
        """Return what stands for an eager tensor, or for one of this graph or of a graph around it."""
        if not tf.is_symbolic_tensor(tensor):
            return self._context.captured(tensor)
        if tensor.graph is not self._graph:
            if self._caller is None:
                raise Untranslatable(f"it uses the tensor {tensor.name}, which belongs to another graph")
            return self._caller.get(tensor)
        self._translate(self._makers([tensor]))
        return self._items[tensor.name]

    def _makers(self, tensors: Iterable[tf.Tensor]) -> list[tf.Operation]:
        return [tensor.op for tensor in tensors if tensor.name not in self._items]

    def _translate(self, waiting: list[tf.Operation]) -> None:
        needed = set()
        while waiting:
            operation = waiting.pop()
            if operation.name not in needed and operation.name not in self._done:
                needed.add(operation.name)
                waiting += self._makers(_inputs(operation))
        # The order in which they were made is the one in which variables are read and written.
        for name, operation in self._operations.items() if needed else ():
            if name in needed and name not in self._done:
                self._done.add(name)
                with self._context.tracer.at(place_of(operation, self._place, self._context.layer_kinds)):
                    outputs = self._outputs_or_stand_ins(operation)
                self._items.update(zip((y.name for y in operation.outputs), outputs, strict=True))

    def _outputs_or_stand_ins(self, operation: tf.Operation) -> Sequence[Item]:
        items = [self._items[tensor.name] for tensor in _inputs(operation)]
        try:
            return _outputs(Call(operation, items, self._context, self))
        except Untranslatable as error:
            if str(error):
                self._context.tracer.refuse(str(error))
        except ShapeError as error:
            self._context.tracer.refuse(f"this use of {operation.type} has no translation: {error}")
        return list(map(_stand_in, operation.outputs))


def _inputs(operation: tf.Operation) -> Sequence[tf.Tensor]:
    if saves_for_backward(operation):
        return ()
    # The rest of an assertion's inputs only make its message.
    return operation.inputs[:1] if operation.type == "Assert" else operation.inputs


def _has_effect(operation: tf.Operation) -> bool:
    found = RULES.get(operation.type)
    return found.has_effect if found else operation.op_def.is_stateful


def _stand_in(tensor: tf.Tensor) -> Item:
    """Floats of a known shape let the search for other causes go on."""
    if tensor.dtype.is_floating and tensor.shape.is_fully_defined():
        return Value(tuple(tensor.shape), to_numpy_dtype(tensor.dtype))
    return Missing()


def _outputs(call: Call) -> Sequence[Item]:
    operation, found = call.operation, RULES.get(call.type)
    if saves_for_backward(operation):
        return [TensorList(0, rows=None)]
    if call.type not in _OWN_GRADIENTS and (name := gradient_name(operation)):
        raise Untranslatable(f"it overrides the gradient of {call.type} with {name}. Use tf.custom_gradient")
    is_pure = found.folds if found else not (operation.op_def.is_stateful or call.type in _EXPLANATIONS)
    if is_pure and (outputs := _computed(call, has_rule=found is not None)) is not None:
        return outputs
    if found is None:
        unknown = f"it uses the operation {call.type}, which has no translation"
        raise Untranslatable(_EXPLANATIONS.get(call.type, unknown))
    result = found.translate(call)
    results = result if isinstance(result, Sequence) else [result]
    if is_pure and all(map(call.context.is_knowable, call.items)):
        for position, item in enumerate(results):
            if isinstance(item, Value):
                finder = functools.cache(functools.partial(_decided, call, position))
                call.context.from_sizes.setdefault(item, finder)
    return results


def _computed(call: Call, *, has_rule: bool) -> Sequence[Item] | None:
    """Return the outputs if they can be known now."""
    if any(y.dtype in (tf.variant, tf.resource) for y in call.operation.outputs):
        return None
    if not has_rule and all(map(call.context.is_knowable, call.items)):
        return folding.decide(call.operation, list(map(call.context.known, call.items)), call.tracer)
    inputs = [item for item in call.items if isinstance(item, Known)]
    if len(inputs) < len(call.items):
        return None
    if any(each.generators for each in inputs) and is_random(call.type) and call.type not in _SEED_MAKERS:
        return None
    if any(each.has_sizes for each in inputs):
        return folding.compute_sizes(call.operation, inputs)
    outputs = folding.fold(call.operation, inputs)
    limit = max(_MAX_FOLDED_ELEMENTS, sum(each.array.size for each in inputs))
    return None if has_rule and any(y.array.size > limit for y in outputs) else outputs


def _decided(call: Call, position: int) -> Known:
    return folding.decide(call.operation, list(map(call.context.known, call.items)), call.tracer)[position]
