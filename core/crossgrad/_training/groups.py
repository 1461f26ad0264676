"""Parameter groups: a learning rate or a weight decay for the weights whose names match a pattern."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterator, Mapping
from typing import Any

from .._kernel.errors import ArgumentError, ArgumentTypeError, suggest, type_name
from .settings import checked_number

_SETTINGS = ("lr", "weight_decay")
_EXAMPLE = 'groups={"*bias": {"weight_decay": 0.0}}'


class Groups(Mapping[str, dict[str, Any]]):
    """Each pattern's settings, in order. The patterns are fixed, and the settings may be edited."""

    def __init__(self, groups: Any) -> None:
        if not isinstance(groups, Mapping):
            raise ArgumentTypeError(
                f"groups must be a dict from patterns to settings, not a {type_name(groups)}. "
                f"Write it as in {_EXAMPLE}."
            )
        self._settings = {pattern: checked_settings(pattern, groups[pattern]) for pattern in groups}
        self._pattern_by_name: dict[str, str | None] = {}

    def __getitem__(self, pattern: str) -> dict[str, Any]:
        return self._settings[pattern]

    def __iter__(self) -> Iterator[str]:
        return iter(self._settings)

    def __len__(self) -> int:
        return len(self._settings)

    def __repr__(self) -> str:
        return repr(self._settings)

    def pattern_of(self, name: str) -> str | None:
        """Return the first pattern that matches a weight's full name, if any does."""
        if name not in self._pattern_by_name:
            matching = (pattern for pattern in self if fnmatch.fnmatchcase(name, pattern))
            self._pattern_by_name[name] = next(matching, None)
        return self._pattern_by_name[name]

    def matching_none_of(self, names: list[str]) -> list[str]:
        return [pattern for pattern in self if not any(fnmatch.fnmatchcase(name, pattern) for name in names)]

    def hidden_by_earlier_ones(self, names: list[str]) -> list[str]:
        """Return the patterns that are the first match for none of the names."""
        in_use = set(map(self.pattern_of, names))
        return [pattern for pattern in self if pattern not in in_use]


def checked_settings(pattern: Any, settings: Any) -> dict[str, Any]:
    """Return a copy of one group's settings, with its numbers as floats."""
    if not isinstance(pattern, str):
        raise ArgumentTypeError(
            f"a group's pattern must be a str, not {pattern!r}. Write it as in {_EXAMPLE}."
        )
    if not isinstance(settings, Mapping):
        raise ArgumentTypeError(
            f"the settings of group {pattern!r} must be a dict, not a {type_name(settings)}. "
            f"Write them as in {_EXAMPLE}."
        )
    checked = {}
    for key, value in settings.items():
        if key not in _SETTINGS:
            # TOML reads a key with a dot as two nested tables.
            hint = " In TOML, put quotes around a pattern." if isinstance(value, Mapping) else ""
            raise ArgumentError(
                f"group {pattern!r} has the setting {key!r}, and a group takes only lr and weight_decay."
                f"{suggest(key, _SETTINGS)}{hint}"
            )
        is_schedule = key == "lr" and callable(value)
        checked[key] = value if is_schedule else checked_number(f"{key} of group {pattern!r}", value)
    return checked
