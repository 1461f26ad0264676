"""Runs a combination of layers on real arrays, and records the way back for its gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from .._kernel.convert import export
from .._kernel.errors import NotSupportedError, ShapeError, type_name
from .._kernel.tree import ArgsKwargs, Structure, flatten
from .._training.caller import Caller, detached_copy
from .._training.model_pass import Backward, Pass
from .leaf import Leaf
from .merging import add_gradients, cut_array
from .nested_flow import NestedFlow, aligned, entries_of
from .wiring import Flow, Wiring

# A nested value, and the number under which the backward pass keeps its gradient.
_Numbered = tuple[Any, int]
# Takes the gradients of what a step has made, and returns those of what it has used.
_Reverse = Callable[..., Sequence[Any]]


def run_wiring(wiring: Wiring, X: Any, run: Pass) -> tuple[Any, Backward | None]:
    """Return the output, not yet copied, and its backward function if the pass records."""
    if not run.record:
        return _Running(run).walk(wiring, X), None
    recording = _Recording(run)
    Y, number = recording.walk(wiring, (X, 0))
    return Y, lambda dY: recording.backward(number, dY)


class _Running(NestedFlow):
    """Copies each value that waits, since a layer's next call may write to the array that it has returned."""

    def __init__(self, run: Pass) -> None:
        super().__init__(lambda leaf, X: leaf.run(X, run)[0])

    def fork(self, X: Any, count: int) -> Sequence[Any]:
        return [detached_copy(X)] * count

    def keep(self, Y: Any) -> Any:
        return detached_copy(Y)

    def unpack(self, X: Any, count: int) -> Sequence[Any]:
        first, *waiting = entries_of(X, count)
        return [first, *map(detached_copy, waiting)]


class _Recording(Flow[_Numbered]):
    """Computes as `_Running` does, and lists the steps. They hold no values, so that those can be freed."""

    def __init__(self, run: Pass) -> None:
        self._run = run
        self._arrays = _Running(run)
        self._wants_input_grads = run.input_grads
        self._is_from_a_layer = [False]  # for each number
        self._steps: list[tuple[Sequence[int], Sequence[int], _Reverse]] = []

    def backward(self, output_number: int, dY: Any) -> Any:
        grads = {output_number: dY}
        for used, made, reverse in reversed(self._steps):
            grads.update(zip(used, reverse(*map(grads.pop, made)), strict=True))
        return grads[0]

    def _record(self, used: Sequence[_Numbered], made: Sequence[Any], reverse: _Reverse) -> list[_Numbered]:
        used_numbers = [number for _, number in used]
        first = len(self._is_from_a_layer)
        made_numbers = range(first, first + len(made))
        is_from_a_layer = any(self._is_from_a_layer[number] for number in used_numbers)
        self._is_from_a_layer += [is_from_a_layer] * len(made)
        self._steps.append((used_numbers, made_numbers, reverse))
        return list(zip(made, made_numbers, strict=True))

    def run(self, leaf: Leaf, X: _Numbered) -> _Numbered:
        value, used = X
        # An earlier layer needs this one's input gradient even if the caller needs none.
        self._run.input_grads = self._wants_input_grads or self._is_from_a_layer[used]
        backward: Any
        Y, backward = leaf.run(value, self._run)
        made = len(self._is_from_a_layer)
        self._is_from_a_layer.append(True)
        self._steps.append(((used,), (made,), lambda dY: (backward(dY),)))
        return Y, made

    def fork(self, X: _Numbered, count: int) -> Sequence[_Numbered]:
        value, number = X
        structure, is_from_a_layer = flatten(value)[1], self._is_from_a_layer[number]

        def reverse(*grads: Any) -> Sequence[Any]:
            return [_sum_of_gradients(structure, grads, is_from_a_layer)]

        return self._record([X], self._arrays.fork(value, count), reverse)

    def keep(self, Y: _Numbered) -> _Numbered:
        value, number = Y
        return self._arrays.keep(value), number

    def unpack(self, X: _Numbered, count: int) -> Sequence[_Numbered]:
        value, _ = X
        pack = ArgsKwargs if isinstance(value, ArgsKwargs) else tuple
        return self._record([X], self._arrays.unpack(value, count), lambda *grads: [pack(grads)])

    def pack(self, outputs: Sequence[_Numbered]) -> _Numbered:
        values = tuple(value for value, _ in outputs)
        like_values = [Caller(value) for value in values]

        # Every gradient is checked before any layer's backward pass, so that a wrong one can be corrected.
        def reverse(dY: Any) -> Sequence[Any]:
            pairs = enumerate(zip(like_values, _gradient_entries(dY, len(like_values)), strict=True))
            return [like.gradients(grad, f"dY[{i}]", zeros_for_none=False) for i, (like, grad) in pairs]

        return self._record(outputs, [values], reverse)[0]

    def add(self, Y: _Numbered, X: _Numbered) -> _Numbered:
        total = self._arrays.add(Y[0], X[0])
        like_total, structures = Caller(total), [flatten(value)[1] for value, _ in (Y, X)]

        def reverse(dY: Any) -> Sequence[Any]:
            return _spread(like_total, dY, structures, lambda grad, _: [grad, grad])

        return self._record([Y, X], [total], reverse)[0]

    def join(self, outputs: Sequence[_Numbered], axis: int) -> _Numbered:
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
