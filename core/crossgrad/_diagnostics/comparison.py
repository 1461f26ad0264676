"""Two versions of a model, side by side."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from .._kernel.arrays import NDArray, is_differentiable
from .._kernel.tree import Structure, show_path
from .._models.leaf import Leaf
from .._models.model import Internals, as_model
from .._models.nested_flow import entries_of
from .._models.running import run_wiring
from .._models.wiring import Combination, Wiring, stages_of
from .._training.caller import detached_copy
from .._training.model_pass import Pass
from .probing import numpy_arrays, random_gradients, undisturbed, wide
from .report import Finding, Report


class _Value(NamedTuple):
    arrays: list[NDArray]
    structure: Structure


class _Trace:
    """A model's values at the input and after each stage, and then the gradients at the same places."""

    def __init__(self, wiring: Wiring, X: Any) -> None:
        self.stages = list(stages_of(wiring))
        self.backwards, self.inputs = [], []
        self.values = [_Value(*numpy_arrays(X))]
        run = Pass(train=False, record=True, weight_grads=False, use_scalers=False)
        for stage in self.stages:
            self.inputs.append(None if isinstance(stage, Leaf) else detached_copy(X))
            X, backward = run_wiring(stage, X, run)
            assert backward is not None
            self.backwards.append(backward)
            self.values.append(_Value(*numpy_arrays(X)))

    def traces_within(self, position: int) -> Iterator[_Trace]:
        """Yield a trace for each part of a stage. A leaf has none."""
        stage, X = self.stages[position], self.inputs[position]
        if isinstance(stage, Leaf):
            return
        for index, part in enumerate(stage.parts):
            yield _Trace(part, entries_of(X, len(stage.parts))[index] if stage.kind == "parallel" else X)

    def gradients(self, dY: list[Any]) -> list[_Value]:
        grads = self.values[-1].structure.mirror(dY)
        found = []
        for backward, (arrays, structure) in zip(self.backwards[::-1], self.values[-2::-1], strict=True):
            grads = backward(grads)
            matched = zip(structure.match(grads, "dX"), arrays, strict=True)
            found.append(_Value([np.zeros(a.shape) if g is None else wide(g) for g, a in matched], structure))
        return found[::-1]


def _difference(a: _Value, b: _Value, root: str, rtol: float, atol: float) -> str | None:
    """Describe the first entry in which two values differ, or return None."""
    paths, other_paths = a.structure.paths(), b.structure.paths()
    if len(paths) != len(other_paths):
        return f"a has {len(paths)} arrays and b has {len(other_paths)}"
    for path, x, y in zip(paths, a.arrays, _in_order(b, paths), strict=True):
        name = show_path(root, path)
        if x.shape != y.shape:
            return f"{name} has shape {x.shape} in a and {y.shape} in b"
        if is_differentiable(x.dtype):
            x, y = wide(x), wide(y)
            # Rounding errors follow the size of the whole array, not of each entry.
            allowed = atol + rtol * np.abs(x[np.isfinite(x)]).max(initial=0)
            apart = ~np.isclose(x, y, rtol=0, atol=allowed)
        else:
            apart = x != y
        if apart.any():
            index = tuple(map(int, np.argwhere(apart)[0]))
            return (
                f"{name}{list(index) or ''} is {x[index]:.6g} in a and {y[index]:.6g} in b; "
                f"{apart.sum()} of {apart.size} entries differ"
            )
    return None


def _in_order(value: _Value, paths: list[Any]) -> list[NDArray]:
    """Match arrays by key if both values have the same keys, and otherwise by position."""
    by_path = dict(zip(value.structure.paths(), value.arrays, strict=True))
    return [by_path[path] for path in paths] if by_path.keys() == set(paths) else value.arrays


def compare(a: Any, b: Any, X: Any, *, rtol: float = 1e-4, atol: float = 1e-7) -> Report:
    """Check that two versions of a model agree in outputs and input gradients, in inference mode.

    The report names the layers where they first part. The models are left as they were.

    Args:
        a: A `Model`, or anything that `wrap` takes.
        b: The other version, in any framework.
        X: A sample of the input.
        rtol: The difference to allow, relative to the largest entry of each array.
        atol: The absolute difference to allow besides.

    Examples:
        >>> original = torch.nn.Linear(3, 2)
        >>> port = cg.Linear(2, n_in=3)
        >>> port.set_params(original.state_dict())
        >>> cg.compare(original, port, np.eye(3))
        The models agree in outputs and input gradients.
    """
    first, second = Internals(as_model(a)), Internals(as_model(b))
    with undisturbed(first.layers), undisturbed(second.layers):
        return _Comparison(_Trace(first.wiring, X), _Trace(second.wiring, X), rtol, atol).report()


class _Comparison:
    """Two traces. A place is a position in each of them: 0 is the input, and 1 follows the first stage."""

    def __init__(self, a: _Trace, b: _Trace, rtol: float, atol: float) -> None:
        self.a, self.b, self.tolerances = a, b, (rtol, atol)
        self.parting: str | None = None  # the layers where they first part, once `report` has found them
        self.difference = functools.partial(_difference, rtol=rtol, atol=atol)

    def report(self) -> Report:
        a, b = self.a, self.b
        meetings = self._places_with_equal_values()
        if detail := self.difference(a.values[-1], b.values[-1], "Y"):
            self.parting = self._layers_after(meetings[-1], "outputs")
            summary = f"The outputs differ. The models first part at {self.parting}."
            return Report(summary, (Finding("outputs", False, detail),))

        outputs = a.values[-1]
        noise: list[Any] = random_gradients(outputs.arrays, np.random.default_rng(0))
        grads_a = a.gradients(noise)
        grads_b = b.gradients(_in_order(_Value(noise, outputs.structure), b.values[-1].structure.paths()))
        details = {(i, j): self.difference(grads_a[i], grads_b[j], "dX") for i, j in meetings}
        at_input = details[0, 0]
        findings = (
            Finding("outputs", True, "agree"),
            Finding("input gradients", not at_input, at_input or "agree"),
        )
        if not at_input:
            return Report("The models agree in outputs and input gradients.", findings)
        # Gradients flow backwards, so they first part at the last place where they differ.
        last_place = [place for place, detail in details.items() if detail][-1]
        self.parting = self._layers_after(last_place, "input gradients")
        return Report(
            f"The outputs agree, and the input gradients differ. They first part at {self.parting}.", findings
        )

    def _places_with_equal_values(self) -> list[tuple[int, int]]:
        """Return the input's place, and those between layers where both models hold the same values."""
        length_a, length_b = len(self.a.stages), len(self.b.stages)
        places = [(0, 0)]
        for i in range(1, length_a):
            _, last_matched = places[-1]
            candidates = [i] if length_a == length_b else range(last_matched + 1, length_b)
            for j in candidates:
                if not self.difference(self.a.values[i], self.b.values[j], "Y"):
                    places.append((i, j))
                    break
        return places

    def _layers_after(self, place: tuple[int, int], what_differs: str) -> str:
        """Name the stages after a place or, if they combine their parts alike, the parts that differ."""
        ours, theirs = self.a.stages[place[0]], self.b.stages[place[1]]
        if _combine_alike(ours, theirs):
            for traces in zip(self.a.traces_within(place[0]), self.b.traces_within(place[1]), strict=True):
                inner = _Comparison(*traces, *self.tolerances)
                wrong = [finding.where for finding in inner.report().findings if not finding.ok]
                if inner.parting and what_differs in wrong:
                    return inner.parting
        return f"a's {ours.label} and b's {theirs.label}"


def _combine_alike(a: Wiring, b: Wiring) -> bool:
    if isinstance(a, Combination) and isinstance(b, Combination):
        return (a.kind, len(a.parts)) == (b.kind, len(b.parts))
    return False
