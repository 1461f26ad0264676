"""Reads a checkpoint of the first release into layers whose variables have other names now."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .._kernel.arrays import NDArray
from .._kernel.convert import numpy_copies
from .._training.former_names import FormerNames
from .._training.layer import WrappedLayer
from .._training.layer_set import Entry, LayerSet
from .casting import read_as
from .manifest import NAMING
from .match import Pair
from .reader import Source
from .save import Contents, framework_name
from .undo import Undo


def _former_names(prefix: str, layer: WrappedLayer, source: Source) -> FormerNames | None:
    """Return the names that the file uses for a layer, unless they are today's."""
    manifest = source.manifest
    if manifest is None or NAMING in manifest:
        return None
    # A part that was taken out of a checkpoint for a `deserialize` function lists no layers.
    writers = [each["framework"] for each in manifest["layers"] if prefix.startswith(each["prefix"])]
    if manifest["layers"] and not any(framework_name(layer) in each.split("+") for each in writers):
        return None
    variables = layer.variables()
    # A twin of the model, in a library whose names have not changed, may have written it.
    if {prefix + name for name in (*variables.params, *variables.state)} == {*source.variables_under(prefix)}:
        return None
    return layer.hooks.former_names(layer.handle)


class Upgrade:
    """The model as the release that wrote a file saw it. For any other file it changes nothing.

    Attributes:
        unstored: The full names of the variables that the release left out, once `rename` has run.
    """

    def __init__(self, layers: LayerSet, source: Source) -> None:
        self._prefixes, self._source = layers.prefixes, source
        found = {layer: _former_names(prefix, layer, source) for prefix, layer in layers}
        self._former = {layer: former for layer, former in found.items() if former is not None}
        self._unlisted: dict[str, Entry] = {}
        self.unstored: list[str] = []

    def rename(self, contents: Contents, layers: LayerSet) -> Contents:
        """Return the contents of some of the layers under the file's names."""
        renamed = layers.where(self._former.__contains__)
        if not renamed.prefixes:
            return contents
        prefixes = tuple(renamed.prefixes.values())
        entries = {name: entry for name, entry in contents.entries.items() if not name.startswith(prefixes)}
        aliases, reached = {}, set()
        for alias, first in contents.aliases.items():
            if alias.startswith(prefixes):
                continue
            if first.startswith(prefixes):  # the release may have seen the weight only under this name
                entries[alias] = contents.entries[first]
                reached.add(first)
            else:
                aliases[alias] = first
        for prefix, layer in renamed:
            former = self._former[layer]
            aliases |= {prefix + alias: prefix + first for alias, first in former.aliases.items()}
            for old, name in former.variables.items():
                if name is None:
                    entry = self._unlisted[prefix + old] = Entry(layer, old, former.unlisted[old])
                else:
                    first = contents.aliases.get(prefix + name, prefix + name)
                    entry = contents.entries[first]
                    reached.add(first)
                entries[prefix + old] = entry
        self.unstored = [
            name for name in contents.entries if name.startswith(prefixes) and name not in reached
        ]
        return Contents(entries, aliases)

    def split(self, pairs: dict[str, Pair]) -> tuple[dict[str, Pair], dict[str, Pair]]:
        """Return the pairs for today's weights and state, and those for `write_unlisted`."""
        unlisted = {name: pair for name, pair in pairs.items() if name in self._unlisted}
        return {name: pair for name, pair in pairs.items() if name not in unlisted}, unlisted

    def write_unlisted(self, pairs: Mapping[str, Pair], undo: Undo) -> None:
        for name, pair in pairs.items():
            entry = self._unlisted[name]
            write = self._former[entry.layer].write_unlisted
            undo.add(write, numpy_copies({entry.name: entry.array}))
            write({entry.name: read_as(self._source, pair.stored, pair.type)})

    def stored_name(self, entry: Entry) -> str | None:
        """Return the full name that the file has for a weight, if its release stored the weight."""
        prefix, former = self._prefixes[entry.layer], self._former.get(entry.layer)
        if former is None:
            return prefix + entry.name
        return next((prefix + old for old, name in former.variables.items() if name == entry.name), None)

    def never_stored(self, layer: WrappedLayer) -> set[str]:
        """Return the layer's own names for the weights that the release left out."""
        former = self._former.get(layer)
        return set() if former is None else set(layer.records) - set(former.variables.values())

    def random_state(self, layer: WrappedLayer, stored: dict[str, NDArray]) -> dict[str, NDArray]:
        names = self._former[layer].random_state if layer in self._former else {}
        return {names.get(name, name): value for name, value in stored.items()}

    def native_state(
        self, layer: WrappedLayer, stored: dict[str, NDArray], current: Mapping[str, Any]
    ) -> dict[str, NDArray]:
        """Rename what a native optimizer keeps as `<weight>/<slot>`, and add what was never stored."""
        if layer not in self._former:
            return stored
        names, unstored = self._former[layer].variables, self.never_stored(layer)
        state = numpy_copies(
            {key: each for key, each in current.items() if key.rpartition("/")[0] in unstored}
        )
        for key, value in stored.items():
            weight, _, slot = key.rpartition("/")
            state[f"{names[weight]}/{slot}" if names.get(weight) else key] = value
        return state
