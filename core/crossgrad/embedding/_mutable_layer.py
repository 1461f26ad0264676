"""A ready-made layer for an eager host whose variables are written in place."""

from __future__ import annotations

import abc
from collections.abc import Collection, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from .._models.model import Model
from ._eager_call import EagerCall, HostGenerator
from ._guest import Guest
from ._store import Store


class MutableLayer(abc.ABC):
    """A guest whose weights and state are variables of the host. Supply `make_variable` and `apply`.

    The framework's own module holds one, lists its `weights` and `state`, and passes each call on to `call`.
    A copy or a pickle has its own model and variables.

    Args:
        guest: What the `embed` hook was given.
        store: How the variables are read and written.
        generator: The host's generator, which decides the guest's draws.

    Attributes:
        losses: With `add_losses=False`, the guest's own losses in the last call, to add to the loss.
    """

    def __init__(self, guest: Guest, store: Store, generator: HostGenerator) -> None:
        self.guest = guest
        self.losses: list[Any] = []
        self._store = store
        self._generator = generator
        weights, state = guest.variables()
        variables, trained = guest.held(state=True), weights.keys() - guest.frozen
        for name, value in (weights | state).items():
            if name not in variables:
                variables[name] = self.make_variable(value, trainable=name in trained)
        self._weights = {name: variables[name] for name in weights}
        self._state = {name: variables[name] for name in state}
        guest.link(self, store, self._weights | self._state)

    @abc.abstractmethod
    def make_variable(self, value: Any, *, trainable: bool) -> Any:
        """Return a variable that holds this private array of the host's."""

    @abc.abstractmethod
    def apply(self, call: EagerCall) -> Sequence[Any]:
        """Return the results of `call.forward` on `call.operands`, with `call.backward` as their gradient."""

    @property
    def model(self) -> Model:
        """The embedded model."""
        return self.guest.model

    @property
    def weights(self) -> Mapping[str, Any]:
        """The host's variable for each weight, named as in `get_params()`.

        The guest is linked to these objects, so they may be written to but not replaced.
        """
        return MappingProxyType(self._weights)

    @property
    def state(self) -> Mapping[str, Any]:
        """The same for `get_state()`."""
        return MappingProxyType(self._state)

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any], *, train: bool) -> Any:
        """Return the guest's output."""
        call = EagerCall(self.guest, args, kwargs, self.weights, train=train, generator=self._generator)
        output = call.nest(self.apply(call))
        if not self.guest.add_losses:
            output, self.losses = output
        return output

    def after_step(self, names: Collection[str]) -> None:
        """Bring the optimizer's step of these weights to the native model, and apply their constraints."""
        self.guest.sync()
        self.guest.constrain(names)

    def sync(self) -> None:
        """Make both sides equal now. Call it before the host saves or loads, and after it has loaded."""
        self.guest.sync()

    def __getstate__(self) -> dict[str, Any]:
        self.sync()  # the copy's link starts from two sides that agree
        return vars(self) | {"losses": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.guest.link(self, self._store, self._weights | self._state)
