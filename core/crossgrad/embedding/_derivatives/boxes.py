"""Transforms over several layers, each of which only its own framework can transform.

An array that a transform follows is put in a box. A layer that is called on boxes is called on their
contents with one more step, so that the chain rule is all that happens here. Boxes nest as transforms do.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..._kernel.arrays import DType, NDArray, is_differentiable
from ..._training.derivative import Forward, Function, Mapped, Pullback, Reverse, Step, Transforms

_DEPTHS = itertools.count()


class Node(NamedTuple):
    """A function that one framework computes, and the steps that it has been given so far."""

    evaluate: Callable[[tuple[Step, ...], Sequence[NDArray]], list[NDArray | None]]
    steps: tuple[Step, ...] = ()

    def then(self, step: Step) -> Node:
        return Node(self.evaluate, (*self.steps, step))

    def __call__(self, arrays: Sequence[Any]) -> list[Any]:
        levels = [array.level for array in arrays if isinstance(array, Box)]
        if not levels:
            return self.evaluate(self.steps, arrays)
        level = max(levels, key=lambda level: level.depth)
        sources = tuple(position for position, array in enumerate(arrays) if level.holds(array))
        return level.call(self, [arrays[position] for position in sources], sources, level.contents(arrays))


class Box:
    """An array, or another box, as one transform sees it."""

    def __init__(self, level: _Level, value: Any, tangent: Any = None) -> None:
        self.level = level
        self.value = value
        self.tangent = tangent
        self.dtype: DType = value.dtype
        self.shape: tuple[int, ...] = value.shape[1:] if isinstance(level, _MappedLevel) else value.shape


def first_example(array: Any) -> NDArray:
    """Return the values behind any boxes, for the first example of each mapped axis."""
    rank = len(array.shape)
    while isinstance(array, Box):
        array = array.value
    return first_along(array, array.ndim - rank)


def first_along(array: NDArray, count: int) -> NDArray:
    """Return the first entry along the first `count` axes, as an array even if no axis is left."""
    for _ in range(count):
        array = array[0, ...]
    return array


def _differentiable(results: Sequence[Any]) -> tuple[int, ...]:
    return tuple(i for i, y in enumerate(results) if y is not None and is_differentiable(y.dtype))


class _Level:
    """One transform that is running. A later one is nested deeper, and sees each call first."""

    def __init__(self) -> None:
        self.depth = next(_DEPTHS)

    def holds(self, array: Any) -> bool:
        return isinstance(array, Box) and array.level is self

    def contents(self, arrays: Sequence[Any]) -> list[Any]:
        return [array.value if self.holds(array) else array for array in arrays]

    def call(self, node: Node, boxes: list[Box], sources: tuple[int, ...], operands: list[Any]) -> list[Any]:
        """Return a node's results. `boxes` were at the positions `sources`, and are opened in `operands`."""
        raise NotImplementedError


class _MappedLevel(_Level):
    def call(self, node: Node, boxes: list[Box], sources: tuple[int, ...], operands: list[Any]) -> list[Any]:
        return [None if y is None else Box(self, y) for y in node.then(Mapped(sources))(operands)]


class _ForwardLevel(_Level):
    def call(self, node: Node, boxes: list[Box], sources: tuple[int, ...], operands: list[Any]) -> list[Any]:
        results = list(node(operands))
        if targets := _differentiable(results):
            tangents = node.then(Forward(sources, targets))([*operands, *(box.tangent for box in boxes)])
            for target, tangent in zip(targets, tangents, strict=True):
                if tangent is not None:
                    results[target] = Box(self, results[target], tangent)
        return results


class _Entry(NamedTuple):
    node: Node
    boxes: list[Box]
    sources: tuple[int, ...]
    operands: list[Any]
    results: tuple[Any, ...]


class _Tape(_Level):
    def __init__(self) -> None:
        super().__init__()
        self.entries: list[_Entry] = []

    def call(self, node: Node, boxes: list[Box], sources: tuple[int, ...], operands: list[Any]) -> list[Any]:
        results = list(node(operands))
        for target in _differentiable(results):
            results[target] = Box(self, results[target])
        self.entries.append(_Entry(node, boxes, sources, operands, tuple(results)))
        return results


class BoxTransforms(Transforms):
    """The transforms of a function that computes only by calling nodes.

    Args:
        add: Returns the sum of two arrays or boxes.
        first: A node that returns the first of its two operands.
    """

    def __init__(self, add: Callable[[Any, Any], Any], first: Node) -> None:
        self._add = add
        self._first = first

    def vjp(self, function: Function, primals: Sequence[Any]) -> tuple[list[Any], Pullback, list[Any]]:
        tape = _Tape()
        leaves = [Box(tape, primal) for primal in primals]
        results, extras = function(leaves)

        def pull_back(result_grads: Sequence[Any]) -> list[Any]:
            grads: dict[Box, Any] = {}

            def add_to(boxes: Sequence[Any], found: Sequence[Any]) -> None:
                for box, grad in zip(boxes, found, strict=True):
                    if grad is not None and tape.holds(box):
                        grads[box] = self._add(grads[box], grad) if box in grads else grad

            add_to(results, result_grads)
            for entry in reversed(tape.entries):
                reached = {
                    i: grads.pop(y) for i, y in enumerate(entry.results) if tape.holds(y) and y in grads
                }
                if reached:
                    backward = entry.node.then(Reverse(entry.sources, tuple(reached)))
                    add_to(entry.boxes, backward([*entry.operands, *reached.values()]))
            return [grads.get(leaf) for leaf in leaves]

        return tape.contents(results), pull_back, extras

    def jvp(
        self, function: Function, primals: Sequence[Any], tangents: Sequence[Any]
    ) -> tuple[list[Any], list[Any]]:
        level = _ForwardLevel()
        results, extras = function([Box(level, *pair) for pair in zip(primals, tangents, strict=True)])
        return [y.tangent if level.holds(y) else None for y in results], extras

    def vmap(self, function: Function, arrays: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        level = _MappedLevel()
        boxes = [Box(level, array) for array in arrays]
        results, extras = function(boxes)
        # A result that the examples share gets their axis from a node that also takes a mapped operand.
        return level.contents(
            [y if level.holds(y) else self._first([y, boxes[0]])[0] for y in results]
        ), extras
