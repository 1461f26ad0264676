"""The losses' arithmetic, in any framework's primitives.

Each formula takes the model's output, the targets, and a count of shape (1, 1). It returns partial sums of
the loss, and the gradient of their total divided by the count.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..ops import Primitives

Formula = Callable[["Primitives", Any, Any, Any], list[Any]]

IGNORED = -1
_KEEP_AXIS = True  # primitives take their arguments by position


def _as_rows(p: Primitives, array: Any) -> Any:
    *others, width = p.shape(array)
    return p.reshape(array, (math.prod(others), width))


def _row_sums(p: Primitives, rows: Any) -> Any:
    return p.sum(rows, (1,), _KEEP_AXIS)


def _softmax(p: Primitives, rows: Any) -> tuple[Any, Any, Any]:
    """Return the probabilities, and the two terms whose difference is their logarithm."""
    shifted = rows - p.max(rows, (1,), _KEEP_AXIS)
    exponentials = p.exp(shifted)
    totals = _row_sums(p, exponentials)
    return exponentials / totals, shifted, p.log(totals)


def of_probabilities(p: Primitives, logits: Any, targets: Any, count: Any) -> list[Any]:
    """The cross-entropy against a distribution for each row."""
    weights = _as_rows(p, targets)
    probabilities, shifted, log_totals = _softmax(p, _as_rows(p, logits))
    # A masked class has a logit of -inf and a weight of 0, whose product must be 0.
    zero = p.scalar(0, weights)
    surprises = p.where(p.equal(weights, zero), zero, log_totals - shifted)
    grad = (probabilities * _row_sums(p, weights) - weights) / count
    return [_row_sums(p, surprises * weights), p.reshape(grad, p.shape(logits))]


def of_classes(p: Primitives, logits: Any, labels: Any, count: Any) -> list[Any]:
    """The cross-entropy against a column of class numbers."""
    rows = _as_rows(p, logits)
    probabilities, shifted, log_totals = _softmax(p, rows)
    classes = p.astype(p.arange(p.shape(rows)[1], p.device(rows)), p.dtype(labels))
    is_label = p.equal(labels, p.expand_dims(classes, 0))
    losses = log_totals - _row_sums(p, p.where(is_label, shifted, p.scalar(0, rows)))
    grad = (probabilities - p.astype(is_label, p.dtype(rows))) / count
    return [losses, p.reshape(grad, p.shape(logits))]


def of_padded_classes(p: Primitives, logits: Any, labels: Any, count: Any) -> list[Any]:
    """Like `of_classes`, where some labels are `IGNORED`. Their logits may be anything, even NaN."""
    is_ignored, zero = p.equal(labels, p.scalar(IGNORED, labels)), p.scalar(0, logits)
    losses, grad = of_classes(p, p.where(is_ignored, zero, _as_rows(p, logits)), labels, count)
    return [p.where(is_ignored, zero, losses), p.reshape(p.where(is_ignored, zero, grad), p.shape(logits))]


def of_values(p: Primitives, output: Any, targets: Any, count: Any) -> list[Any]:
    """The squared error."""
    shape = p.shape(output)
    as_table = (shape[0], math.prod(shape[1:])) if len(shape) > 1 else (1, math.prod(shape))
    difference = p.reshape(output, as_table) - p.reshape(targets, as_table)
    return [_row_sums(p, p.square(difference)), p.reshape(difference * (2 / count), shape)]
