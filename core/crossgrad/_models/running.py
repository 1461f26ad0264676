"""Runs a combination of layers on real arrays, and records the way back for its gradients."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from .._kernel.convert import export
from .._kernel.errors import NotSupportedError, ShapeError, type_name
from .._kernel.tree import ArgsKwargs, Structure, flatten
from .._training.caller import Caller, detached_copy
from .._training.model_pass import Backward, Pass
from .leaf import Leaf
from .merging import add_arrays, add_gradients, cut_array, join_arrays
from .nested_flow import aligned, entries_of, merge_nested
from .wiring import Flow, Wiring

# Takes the gradients of what a junction has made, and returns those of what it has used.
_Reverse = Callable[..., Sequence[Any]]


class _Way:
    """The way back from one value, through the layers since the model's input or the last junction.

    Attributes:
        backwards: Those layers' backward functions, in the order in which they ran.
        is_from_a_layer: Whether any layer comes before the first of them.
    """

    __slots__ = ("backwards", "is_from_a_layer")

    def __init__(self, *, is_from_a_layer: bool) -> None:
        self.backwards: list[Any] = []
        self.is_from_a_layer = is_from_a_layer

    @property
    def has_a_layer(self) -> bool:
        return self.is_from_a_layer or bool(self.backwards)

    def backward(self, grads: Any) -> Any:
        for backward in reversed(self.backwards):
            grads = backward(grads)
        return grads


_Tracked = tuple[Any, _Way]


def run_wiring(wiring: Wiring, X: Any, run: Pass) -> tuple[Any, Backward | None]:
    """Return the output, not yet copied, and its backward function if the pass records."""
    if not run.record:
        return _Running(run).walk(wiring, X), None
    recording, start = _Recording(run), _Way(is_from_a_layer=False)
    Y, end = recording.walk(wiring, (X, start))
    return Y, end.backward if end is start else functools.partial(recording.backward, start, end)


class _Running(Flow[Any]):
    """Copies each value that waits, since a layer's next call may write to the array that it has returned."""

    def __init__(self, run: Pass) -> None:
        self._run = run

    def run(self, leaf: Leaf, X: Any) -> Any:
        return leaf.run(X, self._run)[0]

    def fork(self, X: Any, count: int) -> Sequence[Any]:
        return [detached_copy(X)] * count

    def keep(self, Y: Any) -> Any:
        return detached_copy(Y)

    def unpack(self, X: Any, count: int) -> Sequence[Any]:
        first, *waiting = entries_of(X, count)
        return [first, *map(detached_copy, waiting)]

    def pack(self, outputs: Sequence[Any]) -> Any:
        return tuple(outputs)

    def add(self, Y: Any, X: Any) -> Any:
        return merge_nested([Y, X], lambda pair: add_arrays(*pair))

    def join(self, outputs: Sequence[Any], axis: int) -> Any:
        return merge_nested(outputs, lambda arrays: join_arrays(arrays, axis))


class _Recording(Flow[_Tracked]):
    """Computes as `_Running` does, and records the way back. That holds no values, so they can be freed."""

    def __init__(self, run: Pass) -> None:
        self._run = run
        self._arrays = _Running(run)
        self._wants_input_grads = run.input_grads
        # Each place where ways part or meet: the ways that end there, those that start, and its reverse.
        self._junctions: list[tuple[list[_Way], list[_Way], _Reverse]] = []

    def backward(self, start: _Way, end: _Way, dY: Any) -> Any:
        grads = {end: dY}
        for used, made, reverse in reversed(self._junctions):
            made_grads = [way.backward(grads.pop(way)) for way in reversed(made)]
            grads.update(zip(used, reverse(*reversed(made_grads)), strict=True))
        return start.backward(grads[start])

    def _record(self, used: Sequence[_Tracked], made: Sequence[Any], reverse: _Reverse) -> list[_Tracked]:
        ending = [way for _, way in used]
        is_from_a_layer = any(way.has_a_layer for way in ending)
        starting = [_Way(is_from_a_layer=is_from_a_layer) for _ in made]
        self._junctions.append((ending, starting, reverse))
        return list(zip(made, starting, strict=True))

    def run(self, leaf: Leaf, X: _Tracked) -> _Tracked:
        value, way = X
        # An earlier layer needs this one's input gradient even if the caller needs none.
        self._run.input_grads = self._wants_input_grads or way.has_a_layer
        Y, backward = leaf.run(value, self._run)
        way.backwards.append(backward)
        return Y, way

    def fork(self, X: _Tracked, count: int) -> Sequence[_Tracked]:
        value, way = X
        structure, is_from_a_layer = flatten(value)[1], way.has_a_layer

        def reverse(*grads: Any) -> Sequence[Any]:
            return [_sum_of_gradients(structure, grads, is_from_a_layer)]

        return self._record([X], self._arrays.fork(value, count), reverse)

    def keep(self, Y: _Tracked) -> _Tracked:
        value, way = Y
        return self._arrays.keep(value), way

    def unpack(self, X: _Tracked, count: int) -> Sequence[_Tracked]:
        value, _ = X
        pack = ArgsKwargs if isinstance(value, ArgsKwargs) else tuple
        return self._record([X], self._arrays.unpack(value, count), lambda *grads: [pack(grads)])

    def pack(self, outputs: Sequence[_Tracked]) -> _Tracked:
        values = tuple(value for value, _ in outputs)
        like_values = [Caller(value) for value in values]

        # Every gradient is checked before any layer's backward pass, so that a wrong one can be corrected.
        def reverse(dY: Any) -> Sequence[Any]:
            pairs = enumerate(zip(like_values, _gradient_entries(dY, len(like_values)), strict=True))
            return [like.gradients(grad, f"dY[{i}]", zeros_for_none=False) for i, (like, grad) in pairs]

        return self._record(outputs, [values], reverse)[0]

    def add(self, Y: _Tracked, X: _Tracked) -> _Tracked:
        total = self._arrays.add(Y[0], X[0])
        like_total, structures = Caller(total), [flatten(value)[1] for value, _ in (Y, X)]

        def reverse(dY: Any) -> Sequence[Any]:
            return _spread(like_total, dY, structures, lambda grad, _: [grad, grad])

        return self._record([Y, X], [total], reverse)[0]

    def join(self, outputs: Sequence[_Tracked], axis: int) -> _Tracked:
        values = [value for value, _ in outputs]
        joined = self._arrays.join(values, axis)
        like_joined, (groups, structures) = Caller(joined), aligned(values)
        shapes = [[array.shape for array in export(group)] for group in groups]

        def cut(grad: Any, position: int) -> Sequence[Any]:
            own = shapes[position]
            return cut_array(grad, [shape[axis] for shape in own], axis % len(own[0]))

        return self._record(outputs, [joined], lambda dY: _spread(like_joined, dY, structures, cut))[0]


def _gradient_entries(dY: Any, count: int) -> Sequence[Any]:
    if dY is None:
        return [None] * count
    if isinstance(dY, tuple | list) and len(dY) == count:
        return dY
    found = f"one of {len(dY)}" if isinstance(dY, tuple | list) else f"a {type_name(dY)}"
    raise ShapeError(
        f"dY must be a tuple or list of {count}, not {found}. Give None for an output that has no gradient."
    )


def _spread(
    like_output: Caller, dY: Any, structures: Sequence[Structure], share: Callable[[Any, int], Sequence[Any]]
) -> list[Any]:
    """Return the gradient of each value that was merged. `share` does that for the array at one position."""
    output = like_output.structure
    grads = output.match(like_output.gradients(dY, "dY", zeros_for_none=False), "dY")
    shares = {
        path: [None] * len(structures) if grad is None else share(grad, position)
        for position, (path, grad) in enumerate(zip(output.paths(), grads, strict=True))
    }
    return [
        structure.mirror([shares[path][index] for path in structure.paths()])
        for index, structure in enumerate(structures)
    ]


def _sum_of_gradients(structure: Structure, grads: Sequence[Any], is_from_a_layer: bool) -> Any:
    """Return the gradient of a value from those of its uses."""
    if structure.paths():
        by_array = zip(*[structure.match(grad, "dX") for grad in grads], strict=True)
        given = [[grad for grad in each if grad is not None] for each in by_array]
        return structure.mirror([add_gradients(each) if each else None for each in given])
    # The value was text, say, and its gradients are whatever converters have made of them.
    opaque = [grad for grad in grads if grad is not None]
    if len(opaque) > 1 and is_from_a_layer:
        raise NotSupportedError(
            "several layers give gradients for a value that holds no arrays, and those cannot be added. "
            "Pass arrays between layers, in tuples, lists, dicts or dataclasses."
        )
    return opaque[0] if len(opaque) == 1 else None
