"""Setting weights and state to the values that a user gives."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from .._kernel.arrays import Portable, is_differentiable
from .._kernel.convert import export
from .._kernel.errors import ArgumentError, ArgumentTypeError, ShapeError, suggest, type_name
from .interrupts import uninterrupted
from .layer_set import ByLayer, Entry, Index, LayerSet
from .optimizers import Averages
from .settings import checked_array

Assignment = tuple[Entry, Portable]


def check_assignments(layers: LayerSet, mapping: Any) -> list[Assignment]:
    """Return the variables that `mapping` names, each with its new value, or raise if any does not fit."""
    index = layers.index()
    if isinstance(mapping, Averages):
        return list(_averages(index, mapping))
    if not isinstance(mapping, Mapping):
        raise ArgumentTypeError(f"expected a dict from names to arrays, not a {type_name(mapping)}")
    entries = index.params | index.state
    assignments = []
    for name, value in mapping.items():
        entry = entries.get(index.aliases.get(name) or name)
        if entry is None:
            layers.require_built(f"set {name!r}")
            raise ArgumentError(
                f"the model has no weight called {name!r}.{suggest(name, entries)} "
                "get_params() lists the names."
            )
        new, old = export([checked_array(f"the value for {name!r}", value), entry.array])
        _require_fit(name, new, old)
        assignments.append((entry, new))
    return assignments


def _require_fit(name: str, new: Portable, old: Portable) -> None:
    if new.shape != old.shape:
        raise ShapeError(f"{name!r} has shape {old.shape}, and the value given for it has shape {new.shape}")
    loses_imaginary_part = new.dtype.kind == "c" and old.dtype.kind != "c"
    loses_fraction = is_differentiable(new.dtype) and not is_differentiable(old.dtype)
    if loses_imaginary_part or loses_fraction:
        raise ArgumentError(f"{name!r} is {old.dtype}, which cannot hold the {new.dtype} value given for it")


def _averages(index: Index, averages: Averages) -> Iterator[Assignment]:
    if not averages.optimizer.keeps_averages:
        raise ArgumentError("this optimizer keeps no averages. Create it with averages=True.")
    for entry in index.params.values():
        kept = entry.record.averages.get(averages.optimizer)
        if kept is not None and kept.arrays:
            yield entry, export([kept.arrays["average"]])[0]


@uninterrupted
def assign(assignments: list[Assignment]) -> None:
    """Write checked values, cast to the variables' dtypes. Of two for one tied weight, the last counts."""
    by_layer: ByLayer[Assignment] = {}
    for entry, value in assignments:
        by_layer.setdefault(entry.layer, {})[entry.name] = entry, value
    for layer, own in by_layer.items():
        current = export([entry.array for entry, _ in own.values()])
        values = {name: value for name, (_, value) in own.items()}
        layer.write(values, dtypes=[array.dtype for array in current])


@uninterrupted
def assign_with_hosts(layers: LayerSet, assignments: list[Assignment]) -> None:
    """Write checked values, to the hosts of embedded layers as well."""
    layers.pull_from_hosts()
    assign(assignments)
    layers.push_to_hosts()
