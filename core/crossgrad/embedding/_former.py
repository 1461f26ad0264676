"""What a host's own files hold if the first release wrote them, for a model that has other names now."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .._kernel.contract import Variables
from .._kernel.convert import to_numpy
from .._kernel.errors import ShapeError
from .._training.former_names import FormerNames, warn_of_unstored
from .._training.layer_set import LayerSet


class FormerVariables:
    """A model's variables as the first release listed them for a host.

    Attributes:
        names: Today's name for each of its names, weights first. None for those in `unlisted`.
        state: Those of its names that were not weights.
        aliases: Its further names of tied weights, each mapped to the first.
        unlisted: The live arrays that it listed and that are neither weights nor state now.
        arrays: The live array for each of its names.
    """

    def __init__(self, layers: LayerSet, found: Mapping[str, FormerNames]) -> None:
        """`found` has what the layers whose names have changed say, by prefix."""
        index = layers.index()
        today = index.params | index.state
        weights: dict[str, str | None] = {}
        self.state: dict[str, str | None] = {}
        self.aliases: dict[str, str] = {}
        self.unlisted: dict[str, Any] = {}
        self._found = found
        first_names: dict[str, str] = {}
        for prefix, layer in layers:
            former = found.get(prefix) or _unchanged(layer.variables())
            for old, name in former.variables.items():
                group = weights if old in former.weights else self.state
                if name is None:
                    group[prefix + old], self.unlisted[prefix + old] = None, former.unlisted[old]
                    continue
                full = index.aliases.get(prefix + name, prefix + name)
                if first_names.setdefault(full, prefix + old) == prefix + old:
                    group[prefix + old] = full
                else:
                    self.aliases[prefix + old] = first_names[full]
            for alias, first in former.aliases.items():
                self.aliases[prefix + alias] = self.aliases.get(prefix + first, prefix + first)
        self.names = weights | self.state
        self.arrays = {old: today[name].array for old, name in self.names.items() if name} | self.unlisted
        self._unstored = [name for name in today if name not in first_names]

    def upgrade(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """Check stored arrays, write the unlisted ones, and return the others under today's names."""
        for old, value in stored.items():
            shape, found = tuple(self.arrays[old].shape), tuple(value.shape)
            if found != shape:
                raise ShapeError(f"{old!r} has shape {shape} in the model, and {found} in the file")
        for prefix, former in self._found.items():
            own = [old for old in former.unlisted if prefix + old in stored]
            former.write_unlisted({old: to_numpy(stored[prefix + old]) for old in own})
        return {name: value for old, value in stored.items() if (name := self.names[old]) is not None}

    def warn_of_unstored(self) -> None:
        warn_of_unstored("this file", self._unstored, stacklevel=2)


def _unchanged(variables: Variables) -> FormerNames:
    names = {name: name for name in (*variables.params, *variables.state)}
    return FormerNames(names, variables.params, variables.aliases, {}, {}, lambda values: None)


def former_variables(layers: LayerSet) -> FormerVariables | None:
    answers = {prefix: layer.hooks.former_names(layer.handle) for prefix, layer in layers}
    found = {prefix: answer for prefix, answer in answers.items() if answer is not None}
    return FormerVariables(layers, found) if found else None
