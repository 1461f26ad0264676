"""How a model's layers are connected, and the one walk that follows its data from input to output."""

from __future__ import annotations

import abc
from collections.abc import Iterator, Sequence
from typing import Generic, Literal, NamedTuple, TypeVar

from .._kernel.errors import with_context
from .leaf import Leaf

Kind = Literal["chain", "residual", "branch", "concatenate", "parallel"]
Data = TypeVar("Data")


class Combination(NamedTuple):
    """One use of a combinator.

    Attributes:
        kind: The combinator's name.
        prefix: Its place in the whole model, such as `"1."`.
        parts: What it combines.
        axis: The axis along which `concatenate` joins.
    """

    kind: Kind
    prefix: str
    parts: Sequence[Wiring]
    axis: int = -1

    @property
    def label(self) -> str:
        return f"layer {self.prefix[:-1]} ({self.kind})" if self.prefix else self.kind


Wiring = Leaf | Combination


def leaves_of(wiring: Wiring) -> Iterator[Leaf]:
    """Yield each use of a wrapped layer, in the order in which a walk runs them."""
    if isinstance(wiring, Leaf):
        yield wiring
    else:
        for part in wiring.parts:
            yield from leaves_of(part)


def stages_of(wiring: Wiring) -> Iterator[Wiring]:
    """Yield what runs one after another: nested chains are opened, and other combinations are not."""
    if isinstance(wiring, Combination) and wiring.kind == "chain":
        for part in wiring.parts:
            yield from stages_of(part)
    else:
        yield wiring


class Flow(abc.ABC, Generic[Data]):
    """Follows data through a model. `walk` says what each combinator does, and a subclass what data is.

    Data stands for all that goes into or comes out of a layer: real arrays, their widths, or values in a
    graph. Whatever one method returns is given to one other method, once.
    """

    def walk(self, wiring: Wiring, X: Data) -> Data:
        """Return the output for `X`."""
        if isinstance(wiring, Leaf):
            return self.run(wiring, X)
        if wiring.kind == "chain":
            for part in wiring.parts:
                X = self.run(part, X) if type(part) is Leaf else self.walk(part, X)  # saves a call
            return X
        if wiring.kind == "residual":
            X, skipped = self.fork(X, 2)
            return self._merge(wiring, [self.walk(wiring.parts[0], X), skipped])
        outputs: list[Data] = []
        for part, own_input in zip(wiring.parts, self._distribute(wiring, X), strict=True):
            if outputs:
                outputs[-1] = self.keep(outputs[-1])
            outputs.append(self.walk(part, own_input))
        return self._merge(wiring, outputs)

    def _distribute(self, combination: Combination, X: Data) -> Sequence[Data]:
        distribute = self.unpack if combination.kind == "parallel" else self.fork
        try:
            return distribute(X, len(combination.parts))
        except Exception as error:
            raise with_context(error, f"{combination.label} failed") from error

    def _merge(self, combination: Combination, outputs: list[Data]) -> Data:
        try:
            if combination.kind == "residual":
                return self.add(*outputs)
            if combination.kind == "concatenate":
                return self.join(outputs, combination.axis)
            return self.pack(outputs)
        except Exception as error:
            raise with_context(error, f"{combination.label} failed") from error

    @abc.abstractmethod
    def run(self, leaf: Leaf, X: Data) -> Data:
        """Return a layer's output."""

    def fork(self, X: Data, count: int) -> Sequence[Data]:
        """Return `X` once for each of its uses."""
        return [X] * count

    def keep(self, Y: Data) -> Data:
        """Return an output that must last while other layers run."""
        return Y

    @abc.abstractmethod
    def unpack(self, X: Data, count: int) -> Sequence[Data]:
        """Return the entries of a tuple, which should have `count` of them."""

    @abc.abstractmethod
    def pack(self, outputs: Sequence[Data]) -> Data:
        """Return a tuple."""

    @abc.abstractmethod
    def add(self, Y: Data, X: Data) -> Data:
        """Return the sum of a layer's output and its input."""

    @abc.abstractmethod
    def join(self, outputs: Sequence[Data], axis: int) -> Data:
        """Return outputs joined along an axis, which may be negative."""
