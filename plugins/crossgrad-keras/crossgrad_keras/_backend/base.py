"""What each back end supplies."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import keras

from crossgrad.plugin import Handle, NDArray


class Backend(Protocol):
    def constant(self, storage: Any) -> Any:
        """Return a variable's array as an input of a pass, which no gradient reaches."""

    def snapshot(self, storage: Any) -> Any:
        """Return a variable's array as an input that later assignments leave alone."""

    def swap(self, variable: keras.Variable, value: Any) -> Any:
        """Make a variable use this array without copying it, and return the one that it used."""

    def make_storage(self, variable: keras.Variable, values: NDArray) -> Any:
        """Return what a variable would keep these values in."""

    def lend(self, function: Handle, variables: Mapping[str, keras.Variable]) -> None:
        """Make the weights of a function, which was adapted on these variables, equal to them again."""

    def take_back(self, function: Handle, variables: Mapping[str, keras.Variable]) -> None:
        """Give the variables what has been written to that function's weights."""

    def eagerly(self) -> AbstractContextManager[Any]:
        """Return a block that computes real values without gradients, even if the caller is being traced."""

    def on_device(self, device: str) -> AbstractContextManager[Any]:
        """Return a block in which Keras computes on a device."""

    def rematerializing(
        self, scope: keras.StatelessScope, layers: Sequence[keras.Layer]
    ) -> AbstractContextManager[Any]:
        """Return a block in which `keras.remat` changes no result of the layers, which run in `scope`."""

    def drawing_natively(
        self, generators: Sequence[keras.random.SeedGenerator], alike: Sequence[int], key: Any
    ) -> AbstractContextManager[Any]:
        """Return a block in which the generators' draws are made in the way that the back end's plugin knows.

        Args:
            generators: They do not move.
            alike: For each, the position of the first with the same state.
            key: What that plugin has passed to the function as `key`.
        """
