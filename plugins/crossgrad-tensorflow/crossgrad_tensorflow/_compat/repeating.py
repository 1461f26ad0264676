"""Saves memory as `tf.recompute_grad` would, by repeating a function's traced operations and not its Python.

An operation without state gives the same result again. The result of any other, such as a draw, is kept.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from .lookup import private_attribute

_PURPOSE = "recompute part of a model"


def _can_repeat(operation: tf.Operation) -> bool:
    definition = operation.op_def
    # A function that it calls would have to be copied too, and so would the shapes that go with a handle.
    calls_function = any("func" in attribute.type for attribute in definition.attr)
    has_handle = any(x.dtype in (tf.resource, tf.variant) for x in (*operation.inputs, *operation.outputs))
    return not (definition.is_stateful or calls_function or has_handle or operation.type == "Placeholder")


class Blocks:
    """The parts of a forward graph that its backward graphs compute again."""

    def __init__(self) -> None:
        self._block_of: dict[tf.Operation, Sequence[tf.Operation]] = {}

    @contextlib.contextmanager
    def marking(self) -> Iterator[None]:
        """Make one block of what is traced meanwhile. It takes in the blocks inside it."""
        graph = tf.compat.v1.get_default_graph()
        start = len(graph.get_operations())
        yield
        block = list(filter(_can_repeat, graph.get_operations()[start:]))
        self._block_of |= dict.fromkeys(block, block)

    @contextlib.contextmanager
    def repeating(self) -> Iterator[None]:
        """Have the graph being traced compute a block's inner tensors itself, where it would capture them."""
        if not self._block_of:
            yield
            return
        graph = tf.compat.v1.get_default_graph()
        copier = _Copier(graph)

        def capture(tensor: tf.Tensor, *args: Any, **kwargs: Any) -> tf.Tensor:
            block = self._block_around(tensor)
            return copier.capture(tensor, *args, **kwargs) if block is None else copier.copy_of(tensor, block)

        graph.capture = capture
        try:
            yield
        finally:
            del graph.capture

    def _block_around(self, tensor: tf.Tensor) -> Sequence[tf.Operation] | None:
        """Return the block that makes a tensor, unless the tensor leaves it and so is better kept."""
        block = self._block_of.get(tensor.op) if tf.is_symbolic_tensor(tensor) else None
        if block is None or any(self._block_of.get(each) is not block for each in tensor.consumers()):
            return None
        return block


class _Copier:
    """Copies each block into a backward graph once, at the point where that first needs it."""

    def __init__(self, graph: tf.Graph) -> None:
        self.capture = private_attribute(tf, graph, "capture", _PURPOSE)
        self._create = private_attribute(tf, graph, "_create_op_internal", _PURPOSE)
        self._graph = graph
        self._copies: dict[tf.Operation, tf.Operation] = {}
        self._size_at_last_block = 0

    def copy_of(self, tensor: tf.Tensor, block: Sequence[tf.Operation]) -> tf.Tensor:
        if tensor.op not in self._copies:
            with self._graph.as_default(), tf.control_dependencies([self._progress()]):
                self._copy(block)
            self._size_at_last_block = len(self._graph.get_operations())
        return self._copies[tensor.op].outputs[tensor.value_index]

    def _progress(self) -> tf.Operation:
        """Return an operation that waits for the backward pass so far, so that blocks run one by one."""
        recent = self._graph.get_operations()[self._size_at_last_block :]
        return tf.group([each for each in recent if not any(y.consumers() for y in each.outputs)])

    def _copy(self, block: Sequence[tf.Operation]) -> None:
        copies: dict[tf.Operation, tf.Operation] = {}
        for operation in block:
            inputs = [
                copies[x.op].outputs[x.value_index] if x.op in copies else self.capture(x)
                for x in operation.inputs
            ]
            # Those with an underscore refer to the forward graph.
            attributes = {key: value for key, value in operation.node_def.attr.items() if key[0] != "_"}
            with tf.device(operation.device):
                copy = self._create(operation.type, inputs, attrs=attributes)
            for output, original in zip(copy.outputs, operation.outputs, strict=True):
                output.set_shape(original.shape)
            copies[operation] = copy
        self._copies |= copies
