"""Losses that return their own gradient. They compute on the device of their input."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from .._kernel.arithmetic import computing_beside
from .._kernel.arrays import DType, NDArray, Portable, device_of, is_float, on_cpu
from .._kernel.convert import admit, export, framework_of, to_numpy
from .._kernel.discovery import get_framework
from .._kernel.errors import ArgumentError, ArgumentTypeError, ConversionError, ShapeError, type_name
from .._kernel.loading import hooks_of
from .._kernel.tree import is_array
from . import loss_formulas as formulas
from .interrupts import delays_interrupts
from .settings import checked_array

if TYPE_CHECKING:
    from ..ops import Primitives

# Up to this many elements on a CPU, NumPy has finished before a framework has dispatched or compiled.
_SMALL = 2**16


class _Prediction:
    """A model's output, and where its loss is computed.

    Attributes:
        shape: Its shape.
        dtype: What to compute in: its own dtype, and at least float32.
    """

    def __init__(self, array: Any, name: str) -> None:
        if not is_array(array):
            raise ArgumentTypeError(f"{name} must be one array, not a {type_name(array)}")
        (self._exported,) = export([array])
        self.shape, own_dtype = self._exported.shape, self._exported.dtype
        if not is_float(own_dtype):
            raise ArgumentTypeError(f"{name} must be floating point, not {own_dtype}")
        if 0 in self.shape:
            raise ShapeError(f"{name} has shape {self.shape}, and an empty batch has no mean loss")
        self.dtype = own_dtype if own_dtype.itemsize >= 4 else np.dtype("float32")
        self._owner = framework_of(array)
        self._device = device_of(self._exported)
        is_small = isinstance(self._exported, np.ndarray) and self._exported.size <= _SMALL
        self._in_numpy = (
            is_small or self._owner.name == "numpy" or "array_ops" not in hooks_of(self._owner).implemented
        )

    def loss(
        self, formula: formulas.Formula, targets: Portable, targets_dtype: DType, count: int
    ) -> tuple[float, Any]:
        """Return the formula's sum and its gradient, both divided by `count`."""
        divisor = np.full((1, 1), max(count, 1), self.dtype)
        operands, dtypes = [self._exported, targets, divisor], [self.dtype, targets_dtype, self.dtype]
        compute = self._computed_in_numpy if self._in_numpy else self._computed_in_framework
        try:
            partial_sums, grad = compute(formula, operands, dtypes)
        except ConversionError:  # the caller is tracing, so its framework gives no values
            partial_sums, grad = self._computed_in_numpy(formula, operands, dtypes)
        # Not every device has float64, in which a long sum keeps its digits.
        total = float(partial_sums.sum(dtype=np.float64))
        return total / count if count else math.nan, grad

    def _computed_in_numpy(
        self, formula: formulas.Formula, operands: list[Portable], dtypes: list[DType]
    ) -> tuple[NDArray, Any]:
        # NumPy keeps the digits of a long sum only if its terms lie next to each other.
        arrays = [np.asarray(on_cpu(x), dtype, order="C") for x, dtype in zip(operands, dtypes, strict=True)]
        partial_sums, grad = formula(_primitives("numpy"), *arrays)
        return partial_sums, self._as_given(np.asarray(grad))

    def _computed_in_framework(
        self, formula: formulas.Formula, operands: list[Portable], dtypes: list[DType]
    ) -> tuple[NDArray, Any]:
        primitives = _primitives(self._owner.name)
        arrays = admit(operands, self._owner, self._device, private=False, dtypes=dtypes)
        run = _runner(primitives, formula, self.shape, self.dtype, self._device)
        with computing_beside(arrays[0]):
            partial_sums, grad = run([primitives.stop_gradient(array) for array in arrays])
        if self._exported.dtype != self.dtype or not self.shape:
            grad = self._as_given(*export([grad]))
        return to_numpy(partial_sums), grad

    def _as_given(self, grad: Portable) -> Any:
        return admit([grad], self._owner, self._device, private=False, dtypes=[self._exported.dtype])[0]


def _primitives(framework: str) -> Primitives:
    from ..ops._select import primitives_of  # `import crossgrad` leaves the operations unloaded

    return primitives_of(get_framework(framework))


@functools.lru_cache(64)
def _runner(
    primitives: Primitives, formula: formulas.Formula, shape: tuple[int, ...], dtype: DType, device: str
) -> Callable[[list[Any]], list[Any]]:
    """Return a formula as one compiled function, where the framework compiles, for one kind of input."""
    return primitives.compile(lambda operands: formula(primitives, *operands))


def _real_targets(name: str, value: Any) -> Portable:
    (targets,) = export([checked_array(name, value)])
    if targets.dtype.kind == "c":
        raise ArgumentTypeError(f"{name} must be real, not {targets.dtype}")
    return targets


@delays_interrupts
def cross_entropy(logits: Any, labels: Any, ignore_index: int | None = None) -> tuple[float, Any]:
    """Return the mean softmax cross-entropy, and its gradient in the kind of array that `logits` is.

    Args:
        logits: Scores, with classes on the last axis.
        labels: Class numbers, shaped like `logits` without that axis, or probabilities shaped like it.
        ignore_index: A label that marks padding. Its positions get no gradient and do not count for the mean.
            If all have it, the loss is NaN and the gradient is zero, as in torch.

    Examples:
        >>> loss, d_logits = cg.cross_entropy(np.zeros((2, 2)), [1, -100], ignore_index=-100)
        >>> round(loss, 3), d_logits.tolist()
        (0.693, [[0.5, -0.5], [0.0, 0.0]])
    """
    if isinstance(ignore_index, bool) or not isinstance(ignore_index, numbers.Integral | None):
        raise ArgumentTypeError(f"ignore_index must be a whole number or None, not {ignore_index!r}")
    prediction, targets = _Prediction(logits, "logits"), _real_targets("labels", labels)
    shape = prediction.shape
    if not shape or targets.shape not in (shape, shape[:-1]):
        raise ShapeError(
            f"logits of shape {shape} need class numbers of shape {shape[:-1]} or "
            f"probabilities of shape {shape}, not labels of shape {targets.shape}"
        )
    if shape[-1] == 1:
        raise ShapeError(
            f"logits of shape {shape} have one class, whose loss is always 0. For yes or no, use two."
        )
    if targets.shape == shape:
        if ignore_index is not None and ignore_index >= 0:
            raise ArgumentError(
                f"ignore_index={ignore_index} needs class numbers, and the labels are probabilities"
            )
        return prediction.loss(formulas.of_probabilities, targets, prediction.dtype, math.prod(shape[:-1]))
    classes = _class_numbers(on_cpu(targets).reshape(-1, 1), shape[-1], ignore_index)
    count = np.count_nonzero(classes != formulas.IGNORED)
    formula = formulas.of_classes if count == len(classes) else formulas.of_padded_classes
    return prediction.loss(formula, classes, classes.dtype, int(count))


def _class_numbers(labels: NDArray, classes: int, ignore_index: int | None) -> NDArray:
    """Return checked labels, with the formulas' own mark in place of `ignore_index`."""
    # Narrow dtypes would round or refuse the numbers that they are compared with.
    exact = labels.astype(np.float64)
    ignored = exact == (math.nan if ignore_index is None else ignore_index)
    valid = ignored | ((exact >= 0) & (exact < classes) & (exact == np.floor(exact)))
    if not valid.all():
        found = labels[~valid][0]
        advice = f". If it marks padding, pass ignore_index={found}" if labels.dtype.kind == "i" else ""
        raise ArgumentError(
            f"the logits have {classes} classes, so labels are whole numbers from 0 to {classes - 1}; "
            f"found {found}{advice if ignore_index is None else ''}"
        )
    return np.where(ignored, formulas.IGNORED, exact).astype(np.int32)


@delays_interrupts
def mean_squared_error(Yh: Any, Y: Any) -> tuple[float, Any]:
    """Return the mean over all elements of `(Yh - Y) ** 2`, and its gradient in `Yh`'s kind of array.

    Examples:
        >>> loss, d_Yh = cg.mean_squared_error(np.array([1.0, 5.0]), [1.0, 2.0])
        >>> loss, d_Yh.tolist()
        (4.5, [0.0, 3.0])
    """
    prediction, targets = _Prediction(Yh, "Yh"), _real_targets("Y", Y)
    if targets.shape != prediction.shape:
        raise ShapeError(
            f"Yh has shape {prediction.shape} and Y has shape {targets.shape}. "
            "Reshape Y to match; broadcasting would give another loss."
        )
    return prediction.loss(formulas.of_values, targets, prediction.dtype, math.prod(prediction.shape))
