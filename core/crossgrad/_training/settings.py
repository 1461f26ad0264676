"""Checks on the numbers and flags that users give."""

import math
import numbers
import reprlib
from typing import Any

import numpy as np

from .._kernel.errors import (
    ArgumentError,
    ArgumentTypeError,
    ConversionError,
    ShapeError,
    type_name,
    with_context,
)
from .._kernel.tree import is_array


def checked_number(name: str, value: Any, *, below: float = math.inf, positive: bool = False) -> float:
    """Return a setting as a float, having checked that it is at least zero and in range."""
    if isinstance(value, bool) or not (isinstance(value, numbers.Real) or hasattr(value, "__float__")):
        raise ArgumentTypeError(f"{name} must be a number, not a {type_name(value)}")
    try:
        number = float(value)
    except OverflowError:
        number = math.inf
    except Exception as error:  # each framework has its own for an array of several numbers
        shape = f" of shape {tuple(value.shape)}" if hasattr(value, "shape") else ""
        raise ArgumentTypeError(f"{name} must be one real number, not a {type_name(value)}{shape}") from error
    if not 0 <= number < below or (positive and number == 0):
        limit = "finite" if below == math.inf else f"below {below:g}"
        raise ArgumentError(
            f"{name} must be {'above' if positive else 'at least'} 0 and {limit}, not {number}"
        )
    return number


def checked_count(name: str, value: Any) -> int:
    """Return a setting as an int, having checked that it is a whole number above zero."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise ArgumentTypeError(f"{name} must be a whole number, not {value!r}")
    if int(value) < 1:
        raise ArgumentError(f"{name} must be at least 1, not {value}")
    return int(value)


def checked_flag(name: str, value: Any) -> bool:
    """Return a setting as a bool. Text is refused, since Python would take `"false"` for true."""
    if value is True or value is False:
        return value
    if isinstance(value, str | bytes | list | dict) or getattr(value, "shape", ()) != ():
        raise ArgumentTypeError(
            f"{name} must be True or False, not {reprlib.repr(value)}. In a config, write it without quotes."
        )
    return bool(value)


def checked_array(name: str, value: Any) -> Any:
    """Return any framework's array as it is, and a number or nested lists of numbers as NumPy's."""
    if is_array(value):
        return value
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ShapeError(f"the rows of {name} differ in length. Pad them to one length.") from error
    except Exception as error:  # such as a list of tensors that have gradients or are on a GPU
        raise with_context(error, f"cannot read {name}", "Pass one array, or lists of numbers.") from error
    if array.dtype.kind in "OSU":
        raise ConversionError(f"{name} must hold numbers, not {reprlib.repr(value)}")
    return array
