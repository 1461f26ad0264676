"""Losses that return their own gradient. They compute on NumPy, for arrays of any framework."""

from typing import Any

import numpy as np

from .._kernel.arrays import NDArray, device_of, is_float, on_cpu
from .._kernel.convert import admit, export, framework_of, to_numpy
from .._kernel.errors import ArgumentError, ArgumentTypeError, ShapeError, type_name
from .._kernel.tree import is_array
from .settings import checked_array


class _Prediction:
    """A model's output, in at least float32, and the way back to its kind of array."""

    def __init__(self, array: Any, name: str) -> None:
        if not is_array(array):
            raise ArgumentTypeError(f"{name} must be one array, not a {type_name(array)}")
        (self._exported,) = export([array])
        self._framework = framework_of(array)
        values = on_cpu(self._exported)
        if not is_float(values.dtype):
            raise ArgumentTypeError(f"{name} must be floating point, not {values.dtype}")
        if values.size == 0:
            raise ShapeError(f"{name} has shape {values.shape}, and an empty batch has no mean loss")
        self.values = values if values.dtype.itemsize >= 4 else values.astype(np.float32)

    def gradient(self, grad: NDArray) -> Any:
        device, dtype = device_of(self._exported), self._exported.dtype
        return admit([np.asarray(grad)], self._framework, device, private=False, dtypes=[dtype])[0]


def _targets(value: Any) -> NDArray:
    return to_numpy(checked_array("the targets", value))


def cross_entropy(logits: Any, labels: Any) -> tuple[float, Any]:
    """Return the mean softmax cross-entropy, and its gradient in the kind of array that `logits` is.

    Args:
        logits: Scores, with classes on the last axis.
        labels: Class numbers, shaped like `logits` without that axis, or probabilities shaped like it.

    Examples:
        >>> loss, d_logits = cg.cross_entropy(np.zeros((1, 2)), [1])
        >>> round(loss, 3), d_logits.tolist()
        (0.693, [[0.5, -0.5]])
    """
    prediction = _Prediction(logits, "logits")
    scores, targets = prediction.values, _targets(labels)
    if scores.ndim == 0 or targets.shape not in (scores.shape, scores.shape[:-1]):
        raise ShapeError(
            f"logits of shape {scores.shape} need class numbers of shape {scores.shape[:-1]} or "
            f"probabilities of shape {scores.shape}, not labels of shape {targets.shape}"
        )
    classes = scores.shape[-1]
    if classes == 1:
        raise ShapeError(
            f"logits of shape {scores.shape} have one class, whose loss is always 0. For yes or no, use two."
        )
    rows = scores.reshape(-1, classes)
    shifted = rows - rows.max(axis=1, keepdims=True)
    grad = np.exp(shifted)
    totals = grad.sum(axis=1, keepdims=True)
    grad /= totals
    log_probabilities = shifted - np.log(totals)
    if targets.shape == scores.shape:
        weights = targets.reshape(rows.shape).astype(rows.dtype)
        # A masked class has a logit of -inf and a weight of 0, whose product must be 0.
        loss = -(np.where(weights == 0, 0, log_probabilities) * weights).sum(dtype=np.float64)
        grad = grad * weights.sum(axis=1, keepdims=True) - weights
    else:
        picked = np.arange(len(rows)), _class_numbers(targets.reshape(-1), classes)
        loss = -log_probabilities[picked].sum(dtype=np.float64)
        grad[picked] -= 1
    return float(loss) / len(rows), prediction.gradient((grad / len(rows)).reshape(scores.shape))


def _class_numbers(labels: NDArray, classes: int) -> NDArray:
    valid = (labels >= 0) & (labels < classes) & (labels == np.floor(labels))
    if not valid.all():
        raise ArgumentError(
            f"the logits have {classes} classes, so labels are whole numbers from 0 to {classes - 1}; "
            f"found {labels[~valid][0]}"
        )
    return labels.astype(np.intp)


def mean_squared_error(Yh: Any, Y: Any) -> tuple[float, Any]:
    """Return the mean over all elements of `(Yh - Y) ** 2`, and its gradient in `Yh`'s kind of array.

    Examples:
        >>> loss, d_Yh = cg.mean_squared_error(np.array([1.0, 5.0]), [1.0, 2.0])
        >>> loss, d_Yh.tolist()
        (4.5, [0.0, 3.0])
    """
    prediction = _Prediction(Yh, "Yh")
    targets = _targets(Y)
    if targets.shape != prediction.values.shape:
        raise ShapeError(
            f"Yh has shape {prediction.values.shape} and Y has shape {targets.shape}. "
            "Reshape Y to match; broadcasting would give another loss."
        )
    if targets.dtype.kind == "c":
        raise ArgumentTypeError(f"Y must be real, not {targets.dtype}")
    difference = prediction.values - targets.astype(prediction.values.dtype, copy=False)
    loss = float(np.mean(np.square(difference), dtype=np.float64))
    return loss, prediction.gradient(difference * (2 / difference.size))
