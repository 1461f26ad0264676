"""What a model's wiring and its layers' own widths imply for the widths that are not yet known.

These are only hints for lazy layers. A converter may change any width, so a contradiction is no error: the
first answer stays, until a sample shows another.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from .._kernel.contract import Widths
from .leaf import Leaf
from .wiring import Flow, Wiring

# The length of an array's last axis, None if that is unknown, or the same for each entry of a tuple.
NestedWidth = int | None | tuple["NestedWidth", ...]


class _Width:
    """The width of the data at one place in a model. Places that must be equally wide have one root."""

    def __init__(self, entries: Sequence[_Width] = ()) -> None:
        self.length: int | None = None
        self.entries = entries
        self._parent: _Width | None = None

    @property
    def root(self) -> _Width:
        width = self
        while width._parent is not None:
            width = width._parent
        return width

    def unpacked(self, count: int) -> Sequence[_Width]:
        fresh = [_Width() for _ in range(count)]
        self.equate(_Width(fresh))
        return fresh

    def equate(self, other: _Width) -> None:
        kept, merged = self.root, other.root
        if kept is merged:
            return
        merged._parent = kept
        kept.length = kept.length or merged.length
        if len(kept.entries) == len(merged.entries):
            for ours, theirs in zip(kept.entries, merged.entries, strict=True):
                ours.equate(theirs)
        kept.entries = kept.entries or merged.entries

    def suggest(self, width: NestedWidth) -> None:
        if isinstance(width, tuple):
            for entry, own in zip(self.unpacked(len(width)), width, strict=True):
                entry.suggest(own)
        else:
            self.root.length = self.root.length or width


class Use(NamedTuple):
    """A leaf, with the widths before and after it."""

    leaf: Leaf
    before: _Width
    after: _Width


class WidthInference(Flow[_Width]):
    """The widths throughout one model.

    Attributes:
        uses: One for each leaf, in the order in which they run.
    """

    def __init__(self, wiring: Wiring, n_in: NestedWidth = None, n_out: NestedWidth = None) -> None:
        self.uses: list[Use] = []
        self._sums: list[tuple[_Width, Sequence[_Width]]] = []
        self._input = _Width()
        self._output = self.walk(wiring, self._input)
        self._input.suggest(n_in)
        self._output.suggest(n_out)

    def run(self, leaf: Leaf, X: _Width) -> _Width:
        use = Use(leaf, X, _Width())
        self.uses.append(use)
        self.ask_layer(use)
        return use.after

    def unpack(self, X: _Width, count: int) -> Sequence[_Width]:
        return X.unpacked(count)

    def pack(self, outputs: Sequence[_Width]) -> _Width:
        return _Width(outputs)

    def add(self, Y: _Width, X: _Width) -> _Width:
        X.equate(Y)
        return X

    def join(self, outputs: Sequence[_Width], axis: int) -> _Width:
        joined = _Width()
        if axis == -1:
            self._sums.append((joined, outputs))
        elif axis < 0:  # an axis that is counted from the front may or may not be the last
            for output in outputs:
                joined.equate(output)
        return joined

    def ask_layer(self, use: Use) -> None:
        """Take in the widths that a layer is sure of. It may know more once it is built."""
        widths = use.leaf.widths
        if widths.preserved:
            use.before.equate(use.after)
        use.before.suggest(widths.n_in)
        use.after.suggest(widths.n_out)

    def observe_input(self, use: Use, length: int) -> None:
        """Take in the width that a sample has on reaching a layer."""
        use.before.root.length = length

    def around(self, use: Use) -> Widths:
        """Return the widths that a layer should have."""
        known = self._solve()
        return Widths(known(use.before), known(use.after))

    def outer(self) -> Widths:
        """Return the widths of the whole model."""
        known = self._solve()
        return Widths(known(self._input), known(self._output), self._input.root is self._output.root)

    def _solve(self) -> Callable[[_Width], int | None]:
        """Return a function that gives each length, with those that follow from joins."""
        derived: dict[_Width, int] = {}

        def known(width: _Width) -> int | None:
            return width.root.length or derived.get(width.root)

        while True:
            count = len(derived)
            for total, parts in self._sums:
                missing = [part for part in parts if not known(part)]
                subtotal = sum(known(part) or 0 for part in parts)
                if not missing and not known(total):
                    derived[total.root] = subtotal
                elif len(missing) == 1 and (rest := (known(total) or 0) - subtotal) > 0:
                    derived[missing[0].root] = rest
            if len(derived) == count:
                return known


def outer_widths(wiring: Wiring) -> Widths:
    """Return the widths that a model takes and gives."""
    return wiring.widths if isinstance(wiring, Leaf) else WidthInference(wiring).outer()
