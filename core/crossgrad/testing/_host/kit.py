"""What a host's author supplies."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import pytest

from ... import CrossgradError, Model, convert, embed
from ...plugin import NDArray
from .._base import Kit
from . import guest_frameworks

Backprop = Callable[[Any], tuple[Any, Mapping[str, Any]]]

HOST_CAPABILITIES = {
    "several_arguments": "a call with more than one argument",
    "keyword_arguments": "a call with keyword arguments",
    "plain_values": "an argument that holds both arrays and other values",
    "float64": "float64 arrays",
    "complex": "complex arrays",
    "absent_gradients": "None, and not zeros, as the gradient of what a pass does not use",
    "second_backward": "a second backward pass from one call",
    "backward_errors": "raising an exception of the backward pass to its caller",
    "nested_gradients": "any way to ask for a second derivative, which the host must give or refuse",
    "higher_derivatives": "giving second derivatives",
    "pure_calls": "being given the weights in each call, in place of holding variables",
    "files": "saving and loading the variables",
    "generator": "a global random generator; a pure host is given a key in each call",
    "copy": "copying the layer",
}


class HostKit(Kit):
    """How the checks use a host's layer: as its users do, in the host's own words.

    The checks pass the host's arrays to these methods, which may return arrays of any framework.
    A pure host's methods take `layer.params` and `layer.state` before each call, and assign the new ones
    after it. A host without 0-d arrays may give them the shape `(1,)`.

    Attributes:
        framework: The host's name.
        lacks: The keys of `HOST_CAPABILITIES` that the host lacks. Their checks are skipped.
        skips: The names of any other checks that skip. A check fails if it skips and is not listed.
        refusals: The exceptions that count as a clear refusal. Add those in which the host wraps ours.
        add_losses: What the running check gave `cg.embed`.
    """

    skips: Collection[str] | None = ()
    _capabilities = HOST_CAPABILITIES
    refusals: tuple[type[BaseException], ...] = (CrossgradError,)
    add_losses = True

    def predict(self, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Return the output of a call in inference mode, with no gradient."""
        raise self._missing("predict")

    def begin_update(self, layer: Any, X: Any, train: bool) -> tuple[Any, Backprop]:
        """Call the layer on `X` under the host's autodiff. Return the output and `backprop`.

        `backprop(dY)` returns the gradient of `X`, nested like it, and the weights' by name. `dY` is nested
        like the output, with None for what the loss does not use. Complex gradients follow torch's
        convention. If `self.add_losses` is False, the output is the pair `(Y, losses)`.
        """
        raise self._missing("begin_update")

    def variables(self, layer: Any) -> Mapping[str, Any]:
        """Return the values of the weights and state that the host lists, by their names in the model."""
        raise self._missing("variables")

    def assign(self, layer: Any, name: str, value: Any) -> None:
        """Overwrite one of those."""
        raise self._missing("assign")

    def step(self, layer: Any, X: Any, dY: Any, lr: float) -> None:
        """Run both passes in training mode, and then a step of the host's plain SGD."""
        raise self._missing("step")

    def seed(self, value: int) -> None:
        """Seed the host's generator, or choose the keys of the calls that follow."""
        raise self._missing("seed")

    def second_derivative(self, layer: Any, x: Any, loss: Callable[[Any], Any]) -> Any:
        """With `g` the gradient of `sum(loss(layer(x)))`, return that of `sum(g * x)`, both by `x`.

        The layer is in inference mode. Needed for `nested_gradients`.
        """
        raise self._missing("second_derivative")

    def draw(self) -> Any:
        """Return a few numbers from the host's generator. Needed for `generator`."""
        raise self._missing("draw")

    def save_and_load(self, source: Any, target: Any, folder: Path) -> None:
        """Save one layer's variables in the host's own way, and load them into another. For `files`."""
        raise self._missing("save_and_load")

    def train_on(self, layer: Any, params: Mapping[str, Any], state: Mapping[str, Any], X: Any) -> Any:
        """Return the output in training mode for these values, and assign nothing. For `pure_calls`."""
        raise self._missing("train_on")

    def embed(self, model: Model, **options: Any) -> Any:
        """Return the host's layer for a model."""
        return embed(model, self.framework, **options)

    def array(self, values: NDArray) -> Any:
        """Return a copy of a NumPy array as the host's."""
        return convert(values, self.framework, copy=True)

    def wait(self) -> None:
        """Wait for what the host does in the background, if anything."""

    @pytest.fixture(autouse=True)
    def _install_the_guests(self) -> Iterator[None]:
        with guest_frameworks.installed():
            yield

    def _missing(self, method: str) -> NotImplementedError:
        return NotImplementedError(
            f"{type(self).__name__} must define `{method}`, as `HostKit` describes, or list in `lacks` the "
            "capability that needs it"
        )
