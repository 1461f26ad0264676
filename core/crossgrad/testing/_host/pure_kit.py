"""Most of `HostKit` for a layer that is used as a `PureLayer` is."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .kit import HostKit


class PureHostKit(HostKit):
    """A `HostKit` for a `PureLayer`. Supply `begin_update`, around `call`, and `second_derivative`.

    Attributes:
        new_state: What the last training call gave.
    """

    new_state: Mapping[str, Any]
    _last_seed = 0

    def call(self, layer: Any, params: Mapping[str, Any], X: Any, train: bool) -> Any:
        """Return the layer's output for these weights, and keep the new state."""
        if not train:
            return layer(params, X)
        output, self.new_state = layer.train(params, layer.state, self.next_seed(), X)
        layer.state = self.new_state
        return output

    def next_seed(self) -> Any:
        """Return the seed of a training call."""
        self._last_seed += 1
        return self._last_seed

    def seed(self, value: int) -> None:
        self._last_seed = 1000 * value

    def predict(self, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        return layer(layer.params, *args, **kwargs)

    def train_on(self, layer: Any, params: Mapping[str, Any], state: Mapping[str, Any], X: Any) -> Any:
        return layer.train(params, state, self.next_seed(), X)[0]

    def variables(self, layer: Any) -> Mapping[str, Any]:
        return layer.params | layer.state

    def assign(self, layer: Any, name: str, value: Any) -> None:
        layer.params = {name: value}

    def step(self, layer: Any, X: Any, dY: Any, lr: float) -> None:
        params = layer.params
        _, grads = self.begin_update(layer, X, True)[1](dY)
        stepped = {name: params[name] - lr * grad for name, grad in grads.items() if grad is not None}
        layer.params, layer.state = params | stepped, self.new_state
