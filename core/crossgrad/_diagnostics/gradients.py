"""Gradients against finite differences, along a few directions instead of weight by weight."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np

from .._kernel.arithmetic import sum_by_name
from .._kernel.arrays import NDArray, is_differentiable
from .._kernel.convert import numpy_copies
from .._kernel.errors import ArgumentError
from .._kernel.tree import flatten, show_path
from .._models.leaf import Leaf
from .._models.model import Internals, as_model
from .._models.nested_flow import NestedFlow
from .._training.caller import detached_copy
from .._training.model_pass import Pass
from .._training.snapshots import RandomSnapshot, Snapshot
from .probing import noise_like, numpy_arrays, random_gradients, undisturbed, wide
from .report import Finding, Report

MAX_GROUPS = 16
# Steps, relative to the values' size. Large ones suffer from curvature and kinks, small ones from rounding.
STEPS = tuple(0.03 / 5**power for power in range(6))

Key = int | str  # an input's position, or a weight's name
Point = dict[Key, NDArray]


def check_gradients(model: Any, X: Any, *, tolerance: float = 0.03) -> Report:
    """Check each layer's input and weight gradients against finite differences.

    Layers run in training mode with their random draws repeated, or in inference mode where the
    draws cannot be. Each takes at most about 800 forward passes, however many weights it has:
    beyond 16 tensors, several are checked together. The model is left as it was.

    Args:
        model: A `Model`, or anything that `wrap` takes.
        X: A small sample of the input.
        tolerance: The relative error to allow, beyond the finite differences' own uncertainty.

    Examples:
        >>> cg.check_gradients(torch.nn.Linear(3, 2), np.eye(3))
        Gradients agree with finite differences (3 checked).
    """
    internals = Internals(as_model(model))
    internals.layers.require_built("check gradients")
    findings: list[Finding] = []
    wrong_layers = []

    def check_and_run(leaf: Leaf, X: Any) -> Any:
        own = _LayerCheck(leaf, X).run(tolerance)
        findings.extend(own)
        if not all(finding.ok for finding in own):
            wrong_layers.append(leaf.label)
        Y, _ = leaf.run(X, Pass(train=False, record=False))
        return detached_copy(Y)

    with undisturbed(internals.layers):
        NestedFlow(check_and_run).walk(internals.wiring, X)
    if not findings:
        raise ArgumentError("there is no gradient to check: no floating-point input or trainable weight")
    if wrong_layers:
        return Report(f"Wrong gradients in {' and '.join(wrong_layers)}:", tuple(findings))
    return Report(f"Gradients agree with finite differences ({len(findings)} checked).", tuple(findings))


def _size(array: NDArray) -> float:
    """Return the root mean square of the finite entries, or 0.1 if that gives no scale."""
    values = wide(array)
    finite = np.abs(values[np.isfinite(values)])
    if finite.size == 0:
        return 0.1
    return float(np.sqrt(np.mean(finite**2))) or 0.1


def _dot(a: NDArray, b: NDArray) -> float:
    return float(np.vdot(a, b).real)


def _norm(array: NDArray) -> float:
    return float(np.linalg.norm(wide(array).ravel()))


def _groups(keys: list[Key]) -> list[list[Key]]:
    """Split the keys, in order, into at most `MAX_GROUPS` groups of nearly equal length."""
    count = min(len(keys), MAX_GROUPS)
    return [keys[index * len(keys) // count : (index + 1) * len(keys) // count] for index in range(count)]


class _LayerCheck:
    """One layer on its own, as a function from its inputs and weights to a random sum of its outputs.

    Attributes:
        point: Where that function, the objective, is checked: near the given inputs and the weights.
        mix: The random factors by which the objective multiplies each output. None for integers.
        centre: The objective's value at the point.
        magnitude: The norm of the outputs there.
        rounding: How much of the objective rounding may explain.
        grads: The objective's gradients there, according to the backward pass.
    """

    def __init__(self, leaf: Leaf, X: Any) -> None:
        self.leaf, self.layer = leaf, leaf.layer
        self.rng = np.random.default_rng(0)
        self.inputs, self.structure = numpy_arrays(X)
        variables = self.layer.variables()
        trainable = {name: array for name, array in variables.params.items() if name not in variables.frozen}
        self.weights = numpy_copies(trainable)
        self.point: Point = {}
        for key, array in itertools.chain[tuple[Key, NDArray]](enumerate(self.inputs), self.weights.items()):
            if is_differentiable(array.dtype) and array.size:
                self.point[key] = self._jitter(array)
        self.state, self.random_state = Snapshot.of_state(self.layer), RandomSnapshot([self.layer])
        self.train = True

    def _jitter(self, array: NDArray) -> NDArray:
        """Move off exact zeros and ties, where a ReLU or a maximum has no derivative. Signs are kept."""
        shift = self.rng.uniform(0.01, 0.03, array.shape)
        return np.where(array == 0, shift * _size(array), wide(array) * (0.98 + shift)).astype(array.dtype)

    def _set_weights(self, values: Point) -> None:
        self.layer.write({key: value for key, value in values.items() if isinstance(key, str)})

    def _rewind(self) -> None:
        self.state.restore()
        self.random_state.restore()

    def _forward(self, moved: Point) -> tuple[Any, Any, Pass]:
        """Run the layer with some of the point replaced. Return the output, `backward` and the pass."""
        self._set_weights(moved)
        self._rewind()
        values = self.point | moved
        X = self.structure.unflatten([values.get(index, array) for index, array in enumerate(self.inputs)])
        # Every pass records, because `begin_update` is the only way to run a subclass in training mode.
        run = Pass(train=self.train, record=True, use_scalers=False)
        Y, backward = self.leaf.run(X, run)
        return Y, backward, run

    def _mixed(self, outputs: list[Any]) -> float:
        pairs = zip(self.mix, outputs, strict=True)
        return sum(_dot(factors, wide(y)) for factors, y in pairs if factors is not None)

    def _objective(self, moved: Point) -> float:
        Y, _, _ = self._forward(moved)
        return self._mixed(flatten(Y)[0])

    def run(self, tolerance: float) -> list[Finding]:
        try:
            with self.layer.in_full_precision():  # half precision is too coarse for finite differences
                self.train = self._repeats_itself()
                self._differentiate()
                inputs: list[Key] = [key for key in self.point if isinstance(key, int)]
                weights: list[Key] = [key for key in self.point if isinstance(key, str)]
                return [self._check(group, tolerance) for group in _groups(inputs) + _groups(weights)]
        finally:
            self.layer.write(self.weights)
            self._rewind()

    def _repeats_itself(self) -> bool:
        """Return whether two passes from the same random state give the same output."""
        first, _ = numpy_arrays(self._forward(self.point)[0])
        second, _ = numpy_arrays(self._forward(self.point)[0])
        return all(np.allclose(wide(a), wide(b), equal_nan=True) for a, b in zip(first, second, strict=True))

    def _differentiate(self) -> None:
        """Choose the objective, and find its value and its gradients at the point."""
        Y, backward, run = self._forward({})
        outputs, structure = numpy_arrays(Y)
        self.mix = random_gradients(outputs, self.rng)
        self.centre = self._mixed(outputs)
        floats = [y for y in outputs if is_differentiable(y.dtype)]
        self.magnitude = math.hypot(*map(_norm, floats))
        narrowest = min((array.real.dtype.itemsize for array in (*floats, *self.point.values())), default=4)
        epsilon = {8: 2.0**-52, 4: 2.0**-23}.get(narrowest, 2.0**-8)
        self.rounding = 4 * epsilon * self.magnitude
        total = self._gradients(backward, run, structure.mirror(self.mix))

        # A loss of the layer's own, such as a regularizer, adds to the gradients and is not in the outputs.
        # A backward pass of zeros gives that part alone.
        _, backward, run = self._forward({})
        zeros = [None if factors is None else 0 * factors for factors in self.mix]
        of_own_loss = self._gradients(backward, run, structure.mirror(zeros))
        self.grads = {key: total[key] - of_own_loss[key] for key in self.point}

    def _gradients(self, backward: Any, run: Pass, dY: Any) -> Point:
        """Return the gradient of each entry of the point, with zeros for one that has none."""
        found: dict[Any, Any] = dict(enumerate(self.structure.match(backward(dY), "dX")))
        for _, weight_grads in run.grads:
            found = sum_by_name(found, weight_grads)
        return {
            key: 0 * wide(value) + (0 if found.get(key) is None else wide(found[key]))
            for key, value in self.point.items()
        }

    def _describe(self, keys: list[Key]) -> str:
        paths = self.structure.paths()
        names = [show_path("X", paths[k]) if isinstance(k, int) else repr(self.leaf.prefix + k) for k in keys]
        shown = names[0] if len(names) == 1 else f"{names[0]} to {names[-1]}"
        return f"{self.leaf.label}, gradient of {shown}"

    def _along_gradient(self, sizes: dict[Key, float]) -> Point:
        """Return the gradient's direction, scaled so that no tensor's slope drowns out the others'."""
        direction = {key: self.grads[key] * (size / _size(self.grads[key])) for key, size in sizes.items()}
        slopes = {key: _dot(self.grads[key], direction[key]) for key in sizes}
        typical = float(np.median(list(slopes.values())))
        for key, slope in slopes.items():
            if slope:
                direction[key] = direction[key] * min(1.0, typical / slope)
        return direction

    def _check(self, keys: list[Key], tolerance: float) -> Finding:
        sizes = {key: _size(self.point[key]) for key in keys}
        at_random = {key: noise_like(self.point[key], self.rng) * sizes[key] for key in keys}
        usual_random_slope = math.hypot(*(sizes[key] * _norm(self.grads[key]) for key in keys))
        # A gradient of the wrong size shows most along itself, and one that lacks a part along a random
        # direction. A random slope may be near zero by chance, so its error is set against its usual size.
        trials = [
            (self._along_gradient(sizes), tolerance * len(keys) ** -0.5, 0.0),
            (at_random, tolerance, 2 * usual_random_slope),
        ]
        details = []
        for direction, relative_error, least_slope in trials:
            claimed = sum(_dot(self.grads[key], direction[key]) for key in keys)
            measured, doubt = self._slope(direction)
            allowed = relative_error * max(abs(measured), least_slope) + 2 * doubt + 1e-5 * self.magnitude
            details.append(
                f"backprop gives a slope of {claimed:.4g}, finite differences {measured:.4g} ± {doubt:.1g}"
            )
            if not abs(claimed - measured) <= allowed:  # written this way round so that NaN fails
                return Finding(self._describe(keys), False, details[-1])
        return Finding(self._describe(keys), True, details[0])

    def _slope(self, direction: Point) -> tuple[float, float]:
        """Return the central difference at the step where it is steadiest, and its uncertainty."""

        def at(step: float) -> float:
            moved = {}
            for key, change in direction.items():
                moved[key] = np.asarray(self.point[key] + step * change, self.point[key].dtype)
            return self._objective(moved)

        with np.errstate(all="ignore"):
            ends = [(at(step), at(-step)) for step in STEPS]
        self._set_weights({key: self.point[key] for key in direction})
        slopes = [(up - down) / (2 * step) for (up, down), step in zip(ends, STEPS, strict=True)]
        # At the smallest step the objective is nearly straight, so any bend there is noise.
        rounding = max(self.rounding, abs(sum(ends[-1]) - 2 * self.centre))
        # The two sides' slopes differ by a bend. Curvature's shrinks with the step, and a kink's does not.
        bends = [(sum(pair) - 2 * self.centre) / (2 * step) for pair, step in zip(ends, STEPS, strict=True)]
        candidates = []
        for coarse, fine in itertools.pairwise(range(len(STEPS))):
            unsteadiness = abs(slopes[coarse] - slopes[fine])
            kink = abs(bends[fine] - bends[coarse] * STEPS[fine] / STEPS[coarse])
            candidates.append((unsteadiness + kink + rounding / STEPS[fine], slopes[fine]))
        doubt, slope = min((each for each in candidates if math.isfinite(each[0])), default=(0.0, math.nan))
        return slope, doubt
