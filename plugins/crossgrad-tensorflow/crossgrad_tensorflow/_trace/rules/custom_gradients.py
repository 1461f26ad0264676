"""`tf.custom_gradient`, which shows as an `IdentityN` of a function's results, arguments and variables."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from crossgrad.graph import Block, Node, Tracer, Value, lower, op
from crossgrad.plugin import is_float

from ..._compat.graphs import operation_types, tapes_running
from ..._compat.reading import CustomGradient, captures_of, custom_gradient_of, gradient_name
from ..call import Call, rule
from ..fixed_draws import draws_in
from ..items import Item, Untranslatable


@rule("IdentityN", folds=False)
def _identities(call: Call) -> list[Item]:
    if (name := gradient_name(call.operation)) is None:
        return call.items
    gradient = custom_gradient_of(call.operation)
    if gradient is None:
        raise Untranslatable(f"it has the gradient {name}, which is loaded or overridden, and cannot be read")
    count = gradient.result_count
    results, arguments = call.items[:count], call.items[count:]
    if gradient.kind == "silu":
        return [op.silu(call.value(1)), *arguments] if call.number(2) == 1 else call.items
    if gradient.kind == "recomputed":
        raise Untranslatable(
            "it calls a concrete function that has tf.recompute_grad in it. Call the tf.function itself"
        )
    backward = _trace_backward(call, gradient)
    is_impure = any(
        kind.startswith(("Assign", "ResourceScatter")) for kind in operation_types(backward.graph)
    )
    if is_impure or draws_in(backward.graph):
        raise Untranslatable("a custom gradient draws numbers or writes to variables")
    values = list(map(call.context.value, results))
    return [*_with_gradient(call, backward, values, arguments), *arguments]


def _trace_backward(call: Call, gradient: CustomGradient) -> Any:
    """Return a function from the results' gradients to the arguments'. It captures forward tensors."""
    count = gradient.result_count

    def backward(*grads: tf.Tensor) -> list[tf.Tensor | None]:
        found = gradient.backward(*grads)[count:]
        return [None if grad is None else tf.convert_to_tensor(grad) for grad in found]

    specs = [tf.TensorSpec(y.shape, y.dtype) for y in call.operation.outputs[:count]]
    with call.operation.graph.as_default(), tapes_running():
        return tf.function(backward, autograph=False).get_concrete_function(*specs)


def _with_gradient(call: Call, backward: Any, results: list[Value], arguments: list[Item]) -> list[Value]:
    """Both passes start from the arguments, so that second derivatives see what depends on those."""
    tracer, context = call.tracer, call.context
    captured = list(map(call.frame.get, captures_of(backward)))
    arrays = [item for item in arguments if isinstance(item, Value)]
    nodes = tracer.nodes

    def forward(*given: Value) -> list[Value]:
        return _again(tracer, nodes, results, dict(zip(arrays, given, strict=True)))

    def pull_back(given: list[Value], grads: list[Value]) -> list[Value | None]:
        kept = [item for item in captured if isinstance(item, Value)]
        variables = {key: item for key, item in context.contents.items() if isinstance(item, Value)}
        replacements = dict(zip(arrays, given, strict=True))
        anew = dict(zip(kept, _again(tracer, nodes, kept, replacements), strict=True))
        items = [anew[item] if isinstance(item, Value) else item for item in captured]
        context.contents |= {key: replacements.get(item, item) for key, item in variables.items()}
        try:
            found = iter(call.frame.enter(backward.graph, [*grads, *items]).run(backward.outputs))
        finally:
            context.contents |= variables
        by_argument = [None if y is None else context.value(next(found)) for y in backward.structured_outputs]
        return [grad for grad, item in zip(by_argument, arguments, strict=True) if isinstance(item, Value)]

    return lower.custom_gradient(forward, pull_back, arrays)


def _again(
    tracer: Tracer, nodes: Sequence[Node], targets: Sequence[Value], given: dict[Value, Value]
) -> list[Value]:
    """Compute `targets` again with other arguments. Whatever else they use gets no gradient."""
    needed, path = set(targets) - given.keys(), []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(x for x in node.reads() if x not in given)
            path.append(node)
    new, constants = dict(given), dict[Value, Value]()

    def detached(x: Value) -> Value:
        if is_float(x.dtype) and x not in tracer.constants and x not in constants:
            constants[x] = op.stop_gradient(x)
        return constants.get(x, x)

    for node in reversed(path):
        if not new.keys().isdisjoint(node.reads()):
            inputs = {x: new[x] if x in new else detached(x) for x in node.reads()}
            copy = _copy(node, inputs)
            tracer.nodes.append(copy)
            new = dict(zip(node.outputs, copy.outputs, strict=True)) | new
    return [new[y] if y in new else detached(y) for y in targets]


def _copy(node: Node, new: dict[Value, Value]) -> Node:
    """Return a node that reads `new[x]` in place of `x`, and defines values of its own, which `new` gains."""

    def define(values: Sequence[Value]) -> tuple[Value, ...]:
        new.update((x, Value(x.shape, x.dtype)) for x in values)
        return tuple(new[x] for x in values)

    def copy_block(block: Block) -> Block:
        inputs, nodes = define(block.inputs), [_copy(inner, new) for inner in block.nodes]
        return Block(inputs, nodes, [new.get(y, y) for y in block.outputs])

    inputs = tuple(x if x is None else new.get(x, x) for x in node.inputs)
    attrs = {key: copy_block(attr) if isinstance(attr, Block) else attr for key, attr in node.attrs.items()}
    return Node(node.op, inputs, attrs, define(node.outputs), node.place)
