"""The flow of nested values, whatever stands for the arrays in them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from .._kernel.errors import ShapeError, type_name
from .._kernel.tree import ArgsKwargs, Structure, flatten, show_path
from .leaf import Leaf
from .merging import add_arrays, join_arrays
from .wiring import Flow


@dataclass
class NestedFlow(Flow[Any]):
    """A flow whose data are arrays in tuples, lists, mappings and dataclasses.

    Attributes:
        run_leaf: Returns a leaf's nested output for its nested input. It must not change that input, nor
            an output that it has returned.
        add_arrays: Returns the sum of an array in a layer's output and the same array in its input.
        join_arrays: Returns arrays joined along an axis, which may be negative.
        array_type: A named tuple or a dataclass whose instances count as arrays.
    """

    run_leaf: Callable[[Leaf, Any], Any]
    add_arrays: Callable[[Any, Any], Any] = add_arrays
    join_arrays: Callable[[Sequence[Any], int], Any] = join_arrays
    array_type: type | None = None

    def run(self, leaf: Leaf, X: Any) -> Any:
        return self.run_leaf(leaf, X)

    def unpack(self, X: Any, count: int) -> Sequence[Any]:
        return entries_of(X, count, self.array_type)

    def pack(self, outputs: Sequence[Any]) -> Any:
        return tuple(outputs)

    def add(self, Y: Any, X: Any) -> Any:
        return merge_nested([Y, X], lambda pair: self.add_arrays(*pair), self.array_type)

    def join(self, outputs: Sequence[Any], axis: int) -> Any:
        return merge_nested(outputs, lambda arrays: self.join_arrays(arrays, axis), self.array_type)


def merge_nested(
    values: Sequence[Any], merge: Callable[[Sequence[Any]], Any], array_type: type | None = None
) -> Any:
    """Return a value that is nested like the first, with the merged arrays of all of them at each place."""
    groups, structures = aligned(values, array_type)
    return structures[0].unflatten([merge(group) for group in groups])


def entries_of(X: Any, count: int, array_type: type | None = None) -> Sequence[Any]:
    """Return the inputs of the layers of a `parallel`."""
    entries = X.args if isinstance(X, ArgsKwargs) and not X.kwargs else X
    if isinstance(entries, tuple | list) and type(entries) is not array_type:
        if len(entries) == count:
            return entries
        found = f"one of {len(entries)}"
    else:
        found = "one array" if flatten(X, array_type)[1].paths() == [()] else f"a {type_name(X)}"
    raise ShapeError(
        f"it takes a tuple or list of {count} inputs, one for each layer, not {found}. "
        "To give every layer the same input, use cg.branch."
    )


def aligned(values: Sequence[Any], array_type: type | None = None) -> tuple[list[list[Any]], list[Structure]]:
    """Return the arrays that nested values have at each place, in the first's order, and their nesting."""
    flattened = [flatten(value, array_type) for value in values]
    by_path = [dict(zip(structure.paths(), arrays, strict=True)) for arrays, structure in flattened]
    first = by_path[0]
    if not first:
        raise ShapeError(f"it needs arrays, and its layer gives a {type_name(values[0])} that holds none")
    for other in by_path[1:]:
        if other.keys() != first.keys():
            ours, theirs = ([show_path("value", path) for path in each] for each in (first, other))
            raise ShapeError(
                f"its values must be nested alike, but one has arrays at {ours} and another at {theirs}. "
                "Pick arrays out with a layer's converters."
            )
    return [[each[path] for each in by_path] for path in first], [structure for _, structure in flattened]
