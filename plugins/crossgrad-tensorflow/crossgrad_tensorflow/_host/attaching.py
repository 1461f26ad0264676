"""Gives finished results their rules of differentiation, on TensorFlow's tapes and in its graphs."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from .._compat.hosting import record_operation, stop_recording
from .callbacks import Tensors

# Backwards, it takes each result's gradient and returns each operand's. Forwards, the same for tangents.
Rule = Callable[..., list[Any]]


def with_rules(results: Tensors, operands: Tensors, backward: Rule, forward: Rule | None) -> Tensors:
    """Return the results as those of one operation on the operands.

    They are computed beforehand, or TensorFlow would ask for gradients of the guest's own variables.
    """
    is_eager = tf.executing_eagerly()
    if not is_eager and forward is None:
        return _in_graph(results, operands, backward)
    # `tf.custom_gradient` takes no forward rule, and is too slow to run in each eager call.
    with stop_recording():
        recorded = list(map(tf.identity, results)) if is_eager else _in_graph(results, operands, backward)
    record_operation("crossgrad", recorded, operands, backward, forward)
    return recorded


def _in_graph(results: Tensors, operands: Tensors, backward: Rule) -> Tensors:
    return tf.custom_gradient(lambda *_: (results, backward))(*operands)


def with_rules_for_those_used(
    results: Tensors, operands: Tensors, backward: Rule, forward: Rule | None
) -> Tensors:
    """Like `with_rules`, but `backward` gets None for a result that the loss does not use.

    A tape gives zeros for it. Weight decay would then move the weights that only it depends on, and an
    infinite derivative of it would turn the others into NaN.
    """
    used: set[int] = set()

    def note_use(position: int, grad: Any) -> list[Any]:
        used.add(position)
        return [grad]

    def backward_from_used(*grads: Any) -> list[Any]:
        given = [grad if position in used else None for position, grad in enumerate(grads)]
        used.clear()
        return backward(*given)

    recorded = with_rules(results, operands, backward_from_used, forward)
    pass_on = None if forward is None else _same_tangent
    return [
        with_rules([y], [y], functools.partial(note_use, position), pass_on)[0]
        for position, y in enumerate(recorded)
    ]


def _same_tangent(tangent: Any) -> list[Any]:
    return [tangent]
