"""What stands for Python values in the key of a trace."""

from __future__ import annotations

import zlib
from collections.abc import Hashable
from typing import Any

import numpy as np

_EXACT = frozenset({type(None), bool, int, str, bytes})
# The standard library's modules whose objects cannot change, and compare by value.
_VALUE_MODULES = ("datetime", "decimal", "fractions", "pathlib")


class Description:
    """Equal for two readings that found the same values. It is quick to hash.

    Attributes:
        summaries: What stands for each value, by its path.
        opaque: The objects that count by identity. Holding them keeps their ids from being used again.
    """

    def __init__(self, summaries: dict[str, Hashable], opaque: dict[int, Any]) -> None:
        self.summaries, self.opaque = summaries, opaque
        self._hash = hash(frozenset(summaries.items()))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Description) and self.summaries == other.summaries

    def differences(self, other: Description) -> list[str]:
        """Return the paths at which the two differ."""
        paths = self.summaries | other.summaries
        return [path for path in paths if self.summaries.get(path) != other.summaries.get(path)]


def plain_summary(value: Any) -> tuple[Any, Any] | None:
    """Return what stands for a value that has no parts and cannot change, or None for any other."""
    kind = type(value)
    if kind in _EXACT:
        return kind, value
    if issubclass(kind, np.generic):
        return kind, value.tobytes()
    if kind in (float, complex, range) or issubclass(kind, np.dtype):
        return kind, repr(value)  # which tells 0.0 from -0.0, and makes NaN equal to itself
    if str(kind.__module__).partition(".")[0] in _VALUE_MODULES:
        return kind, repr(value)
    for base in (int, float, str):
        if issubclass(kind, base):
            return kind, base.__repr__(value)
    return None


def is_read_only(array: Any) -> bool:
    if not isinstance(array, np.ndarray):
        return True
    return not array.flags.writeable and is_read_only(array.base)


def checksum(array: np.ndarray[Any, Any]) -> Hashable:
    is_buffer = array.flags.c_contiguous and array.dtype.kind in "biufc"
    return array.shape, array.dtype, zlib.crc32(array.data if is_buffer else array.tobytes())
