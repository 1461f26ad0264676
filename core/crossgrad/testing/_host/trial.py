"""An embedded guest beside a twin that runs without any host, and so gives the right answers."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ... import wrap
from ...plugin import NDArray, flatten, map_arrays, to_numpy
from .._base import expect, expect_close, sample
from .guest_frameworks import COPYING, SHARING
from .guests import WIDTH, Layer
from .kit import HostKit

X, OTHER_X, DY = (sample(5, WIDTH, seed=seed) for seed in (1, 2, 3))
# One row is looked up twice.
IDS = np.array([0, 3, 3, 5, 1], np.int32)
LR = 0.125
# The frameworks of guests that can share memory with a host, and of those that cannot.
STORAGES = (SHARING, COPYING)


def expect_array(found: Any, expected: NDArray, advice: str, tolerance: float = 1e-5) -> None:
    if found is not None and not expected.shape:  # a host without 0-d arrays gives it an axis
        expected = expected.reshape((1,) * min(to_numpy(found).ndim, 1))
    expect_close(found, expected, advice, tolerance)


def expect_gradient(found: Any, expected: NDArray | None, advice: str, tolerance: float = 1e-5) -> None:
    """Where there is no gradient, None and zeros are both right."""
    if expected is not None:
        expect_array(found, expected, advice, tolerance)
    elif found is not None:
        expect(not to_numpy(found).any(), f"{advice}\nGot {found}, expected None or zeros.")


def expect_variables(found: Mapping[str, Any], expected: Mapping[str, NDArray], advice: str) -> None:
    expect(found.keys() == expected.keys(), f"{advice}\nGot {sorted(found)}, expected {sorted(expected)}.")
    for name, value in expected.items():
        expect_array(found[name], value, f"{advice}\n{name!r} differs.")


class Trial:
    """Runs the same passes in the host's layer and in the twin, and compares them.

    Attributes:
        native: The guest.
        twin: A copy of it that no host touches.
        model: The wrapped guest.
        layer: The host's layer.
        tolerance: For outputs and gradients.
    """

    tolerance = 1e-5

    def __init__(self, kit: HostKit, native: Layer, storage: str = SHARING, **options: Any) -> None:
        self.kit = kit
        self.native, self.twin = native, copy.deepcopy(native)
        self.model = wrap(native, framework=storage)
        self.layer = kit.embed(self.model, **options)

    def in_host(self, tree: Any) -> Any:
        return map_arrays(self.kit.array, tree)

    def expect_output(self, found: Any, expected: Any, advice: str) -> None:
        (arrays, structure), (answers, right_structure) = flatten(found), flatten(expected)
        paths, right_paths = structure.paths(), right_structure.paths()
        expect(
            set(paths) == set(right_paths),
            f"the output must be nested as the guest's is, in `call.output_structure`. Its arrays are at "
            f"{paths}, expected {right_paths}.",
        )
        by_path = dict(zip(paths, arrays, strict=True))
        for path, answer in zip(right_paths, answers, strict=True):
            expect_array(by_path[path], answer, advice, self.tolerance)

    def predict(self, X: NDArray, advice: str) -> Any:
        """Compare an inference call, and return the host's output."""
        output = self.kit.predict(self.layer, self.in_host(X))
        self.expect_output(output, self.twin(False, X)[0], advice)
        return output

    def begin_update(self, X: Any, advice: str, *, train: bool = True) -> Callable[..., Any]:
        """Compare a forward pass. Return a function of `dY` and advice that compares its backward pass."""
        output, backprop = self.kit.begin_update(self.layer, self.in_host(X), train)
        expected, pullback = self.twin(train, *(X if isinstance(X, tuple) else (X,)))
        self.expect_output(output, expected, advice)

        def backward(dY: Any, advice: str) -> tuple[list[Any], Mapping[str, Any]]:
            dX, grads = backprop(self.in_host(dY))
            of_inputs, of_weights = pullback(flatten(expected)[1].match(dY, "dY"))
            found = flatten(X)[1].match(dX, "the gradient of X")
            for position, (grad, answer) in enumerate(zip(found, of_inputs, strict=True)):
                where = f"{advice}\nThe gradient of input {position} is wrong."
                expect_gradient(grad, answer, where, self.tolerance)
            for name in self.twin.params:
                answer = None if name in self.twin.frozen else of_weights.get(name)
                where = f"{advice}\nThe gradient of {name!r} is wrong."
                expect_gradient(grads.get(name), answer, where, self.tolerance)
            return found, grads

        return backward

    def step(self, X: NDArray = X, *, layer: Any = None) -> None:
        """Take a step on both sides, in the host through its own layer or another."""
        self.kit.step(self.layer if layer is None else layer, self.in_host(X), self.in_host(DY), LR)
        self.twin.step(self.twin(True, X)[1]([DY])[1], LR)

    def expect_native(self, advice: str) -> None:
        """Compare the native object's variables directly. Asking the model would bring them up to date."""
        expect_variables(self.native.params | self.native.state, self.twin.params | self.twin.state, advice)

    def expect_model(self, advice: str) -> None:
        found = self.model.get_params() | self.model.get_state()
        expect_variables(found, self.twin.params | self.twin.state, advice)

    def expect_host(self, advice: str) -> None:
        expect_variables(self.kit.variables(self.layer), self.twin.params | self.twin.state, advice)


def lookup_input() -> tuple[Any, ...]:
    """Return an `X` for the `Lookup` guest."""
    return (X, OTHER_X), IDS
