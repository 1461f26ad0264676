"""Saves memory as `tf.recompute_grad` would, by repeating a function's traced operations and not its Python.

An operation without state gives the same result again. The result of any other, such as a draw, is kept.
"""

import contextlib
from collections.abc import Iterator, Sequence

import tensorflow as tf

from .lookup import private_attribute

_PURPOSE = "recompute part of a model"

Block = Sequence[tf.Operation]


def _can_repeat(operation: tf.Operation) -> bool:
    definition = operation.op_def
    # Fractional pooling draws numbers, though TensorFlow does not call it stateful.
    has_state = definition.is_stateful or any(attribute.name == "seed" for attribute in definition.attr)
    # A function that it calls would have to be copied too, and so would the shapes that go with a handle.
    calls_function = any("func" in attribute.type for attribute in definition.attr)
    has_handle = any(x.dtype in (tf.resource, tf.variant) for x in (*operation.inputs, *operation.outputs))
    is_outside = operation.type in ("Placeholder", "PyFuncStateless")
    return not (has_state or calls_function or has_handle or is_outside)


class Blocks:
    """The parts of a forward graph that its backward graphs compute again."""

    def __init__(self) -> None:
        self._block_of: dict[tf.Operation, Block] = {}

    @contextlib.contextmanager
    def marking(self) -> Iterator[None]:
        """Make one block of what is traced meanwhile. It takes in the blocks inside it."""
        graph = tf.compat.v1.get_default_graph()
        start = len(graph.get_operations())
        yield
        block = tuple(filter(_can_repeat, graph.get_operations()[start:]))
        self._block_of |= dict.fromkeys(block, block)

    def repeat(self, results: Sequence[tf.Tensor | None]) -> Sequence[tf.Tensor | None]:
        """Have the backward graph being traced compute the blocks' inner tensors, and return its results.

        It is rewired once it is complete, so that gradient functions see the tensors that they expect.
        """
        if not self._block_of:
            return results
        graph = tf.compat.v1.get_default_graph()
        results = [None if y is None else tf.identity(y) for y in results]  # one may be a captured tensor
        captures = private_attribute(tf, graph, "captures", _PURPOSE)
        original_of = {placeholder.op: original for original, placeholder in captures}
        copies: dict[tf.Operation, tf.Operation] = {}
        since_last_block: list[tf.Operation] = []
        for operation in graph.get_operations():
            original = original_of.get(operation)
            block = None if original is None else self._block_around(original)
            if original is None or block is None:
                since_last_block.append(operation)
                continue
            if original.op not in copies:
                # Without the wait, all blocks would run at the start and hold their memory together.
                with tf.control_dependencies([tf.group(since_last_block)]):
                    copies |= _copy(block, graph)
                since_last_block = []
            _reroute(operation.outputs[0], copies[original.op].outputs[original.value_index])
            private_attribute(tf, graph, "function_captures", _PURPOSE).pop(id(original))
        return results

    def _block_around(self, tensor: tf.Tensor) -> Block | None:
        """Return the block that makes a tensor, unless the tensor leaves it and so is better kept."""
        block = self._block_of.get(tensor.op) if tf.is_symbolic_tensor(tensor) else None
        if block is None or any(self._block_of.get(each) is not block for each in tensor.consumers()):
            return None
        return block


def _copy(block: Block, graph: tf.Graph) -> dict[tf.Operation, tf.Operation]:
    """Return a copy in the graph of each operation. The graph captures what the block takes from outside."""
    create = private_attribute(tf, graph, "_create_op_internal", _PURPOSE)
    copies: dict[tf.Operation, tf.Operation] = {}
    for operation in block:
        inputs = [copies[x.op].outputs[x.value_index] if x.op in copies else x for x in operation.inputs]
        # Those with an underscore refer to the forward graph.
        attributes = {key: value for key, value in operation.node_def.attr.items() if key[0] != "_"}
        with tf.device(operation.device):
            copies[operation] = create(operation.type, inputs, attrs=attributes)
        for output, original in zip(copies[operation].outputs, operation.outputs, strict=True):
            output.set_shape(original.shape)
    return copies


def _reroute(placeholder: tf.Tensor, copy: tf.Tensor) -> None:
    for consumer in placeholder.consumers():
        for position, x in enumerate(consumer.inputs):
            if x is placeholder:
                private_attribute(tf, consumer, "_update_input", _PURPOSE)(position, copy)
