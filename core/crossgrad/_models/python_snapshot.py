"""Undoes what a model has changed in Python, so that a pass that failed half way can run again."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from typing import Any

from .descriptions import checksum
from .python_places import rewinder
from .python_state import position_of
from .watched_values import Reach, WatchedValues


class PythonSnapshot:
    """The attributes, containers, closures and named globals that some objects lead to, at one moment.

    Args:
        roots: The objects, by name.
        reach: How far to look into the framework's own objects.

    Attributes:
        closed: The objects that were not looked into, such as the framework's arrays.

    Raises:
        Untraceable: There are too many values, or one cannot be read.
    """

    def __init__(self, roots: Mapping[str, Any], reach: Reach) -> None:
        self._values = WatchedValues(roots, reach, (), set())
        self.closed = list(self._values.description.opaque.values())
        self._sources = list(self._values.sources.values())
        self._marks = self._read_marks()
        # Another thread may draw meanwhile, and would get the same numbers again after a rewind.
        self._rewinders = list(map(rewinder, self._sources)) if threading.active_count() == 1 else []

    def restore(self) -> bool:
        """Put the values back. Return False if one stays changed, as a NumPy array or an iterator does."""
        self._values.restore()
        for rewind in filter(None, self._rewinders):
            rewind()
        return self._read_marks() == self._marks

    def _read_marks(self) -> list[object]:
        return [*map(position_of, self._sources), *map(checksum, self._values.arrays)]
