"""What joins a Keras layer to the layer that the back end's plugin makes of a guest."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any

import keras

from crossgrad.embedding import Guest, Spec
from crossgrad.plugin import Structure

from .._backend import HOOKS, NAME


class Bridge(abc.ABC):
    """It is no Keras object, so Keras neither tracks nor saves what it holds.

    Attributes:
        guest: The guest, as the back end's plugin has it.
        embedded: What that plugin has made of it.
        weights: A Keras variable for each of the guest's weights.
        state: The same for its state.
    """

    weights: dict[str, keras.Variable]
    state: dict[str, keras.Variable]

    def __init__(self, guest: Guest) -> None:
        self.guest = guest.in_host(NAME)
        self.embedded = HOOKS.embed(self.guest)

    @abc.abstractmethod
    def link(self, layer: keras.Layer) -> None:
        """Keep the variables and the model's equal for as long as the layer lives."""

    @abc.abstractmethod
    def call(
        self, layer: keras.Layer, args: Sequence[Any], kwargs: Mapping[str, Any], *, train: bool
    ) -> tuple[Any, list[Any]]:
        """Return the output and the losses to add, and assign the new state."""

    def expect_calls(self, specs: Sequence[Spec], structure: Structure) -> None:  # noqa: B027
        """Prepare for training on such inputs, before Keras collects the variables."""

    def hidden_variables(self) -> list[keras.Variable]:
        """Return the variables that a stateless call must carry, and that are no part of the model."""
        return []
