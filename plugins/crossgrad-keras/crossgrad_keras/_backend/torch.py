"""Keras on torch, where a variable keeps one `Parameter` for good, and is written in place."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import torch

from crossgrad import NotSupportedError
from crossgrad.plugin import Handle, NDArray, convert

from .._compat import choosing_torch_generators, storage_of, without_torch_recomputation


class TorchBackend:
    def constant(self, storage: torch.Tensor) -> torch.Tensor:
        return storage.detach()

    def snapshot(self, storage: torch.Tensor) -> torch.Tensor:
        return storage.detach().clone()

    def swap(self, variable: keras.Variable, value: torch.Tensor) -> torch.Tensor:
        parameter = storage_of(variable)
        before, parameter.data = parameter.data, value
        return before

    def make_storage(self, variable: keras.Variable, values: NDArray) -> torch.nn.Parameter:
        tensor = convert(values, "torch", copy=True).to(storage_of(variable).device)
        return torch.nn.Parameter(tensor, requires_grad=variable.trainable)

    def lend(self, function: Handle, variables: Mapping[str, keras.Variable]) -> None:
        """The function holds the very parameters."""

    def take_back(self, function: Handle, variables: Mapping[str, keras.Variable]) -> None:
        """The function holds the very parameters."""

    @contextlib.contextmanager
    def eagerly(self) -> Iterator[None]:
        # A weight that is made in inference mode could never be trained.
        with torch.inference_mode(False), torch.no_grad():
            yield

    def on_device(self, device: str) -> contextlib.AbstractContextManager[Any]:
        return keras.device(device)

    def rematerializing(
        self, scope: keras.StatelessScope, layers: Sequence[keras.Layer]
    ) -> contextlib.AbstractContextManager[None]:
        # A second run would be outside the scopes that hold the call's mode, seeds, state and precision.
        return without_torch_recomputation(torch)

    def drawing_natively(
        self, generators: Sequence[keras.random.SeedGenerator], alike: Sequence[int], key: Any
    ) -> contextlib.AbstractContextManager[None]:
        positions = dict(zip(map(id, generators), alike, strict=True))
        drawers: dict[int, Any] = {}

        def is_replaced(seed: Any) -> bool:
            if id(seed) not in positions:
                return seed is None  # a fixed seed gives the same numbers in every call
            if drawers.setdefault(positions[id(seed)], seed) is not seed:
                raise NotSupportedError(
                    "two of its layers have the same seed, and would no longer draw alike. Give them "
                    "different seeds"
                )
            return True

        return choosing_torch_generators(is_replaced)
