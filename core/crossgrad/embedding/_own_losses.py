"""A guest's own losses, such as regularizers: added to its gradients, or handed to the host as an output."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from .._kernel.arrays import NDArray
from .._kernel.contract import Spec
from .._kernel.convert import to_numpy
from .._kernel.errors import CrossgradWarning, NotSupportedError
from .._kernel.tree import Structure, flatten
from .._models.model import Internals

_STAND_IN = np.zeros(())


class OwnLosses:
    """What happens to a guest's own losses.

    With `add`, a training pass adds them to the weights' gradients. Otherwise the guest's output is the pair
    `(Y, losses)`. That list holds their sum, or nothing if none of the guest's frameworks has such losses.
    The sum's gradient then weighs them in the backward pass.
    """

    def __init__(self, model: Internals, name: str, *, add: bool) -> None:
        self.add = add
        self._name = name
        self._layers = model.layers
        self._may_exist = any("own_loss" in layer.hooks.implemented for _, layer in model.layers)
        self._has_warned = False

    def must_collect(self, *, train: bool, record: bool) -> bool:
        """Return whether a pass must find the losses' values: to return them, or to warn that they exist."""
        return self._may_exist and (not self.add or (train and record and not self._has_warned))

    def in_derivative(self, *, train: bool, is_backward: bool) -> Literal["ignore", "return", "refuse"]:
        """Return what a `Derivative` must do with the losses. Only a plain backward pass can add them."""
        if self._may_exist and not self.add:
            return "return"
        return "refuse" if train and is_backward else "ignore"

    def specs(self) -> list[Spec]:
        """Return the specs of the outputs that the losses add."""
        if self.add or not self._may_exist:
            return []
        dtypes = {
            dtype for _, layer in self._layers for dtype in layer.hooks.get_placement(layer.handle).dtypes
        }
        return [Spec((), np.dtype(np.float64 if np.dtype(np.float64) in dtypes else np.float32))]

    def outputs(self, losses: Sequence[Any]) -> list[NDArray]:
        """Return the outputs that stand for the losses that a pass has collected."""
        if self.add and losses and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"The embedded {self._name!r} has losses of its own, such as regularizers. Each training "
                "pass adds them to the gradients in full, which is wrong under loss scaling or gradient "
                "accumulation. Pass add_losses=False to cg.embed, and add layer.losses to your loss.",
                CrossgradWarning,
                stacklevel=2,
            )
        return [np.array(sum(float(to_numpy(loss)) for loss in losses), spec.dtype) for spec in self.specs()]

    def structure(self, of_output: Structure) -> Structure:
        """Return the structure of the output together with the losses."""
        if self.add:
            return of_output
        Y = of_output.unflatten([_STAND_IN] * len(of_output.paths()))
        return flatten((Y, [_STAND_IN] if self._may_exist else []))[1]

    def split_grads(self, grads: Sequence[Any], *, train: bool) -> tuple[Sequence[Any], float]:
        """Return the gradients of the guest's real outputs, and the factor of its own losses."""
        if self.add:
            return grads, 1.0 if train else 0.0
        if not self._may_exist:
            return grads, 0.0
        return grads[:-1], 0.0 if grads[-1] is None else to_numpy(grads[-1]).item()


def require_reachable_losses(model: Internals) -> None:
    """Raise if `add_losses=False` would miss a layer's losses, or still add them."""
    for leaf in model.leaves:
        if reason := leaf.why_losses_are_hidden():
            raise NotSupportedError(
                f"add_losses=False cannot reach the losses of {leaf.label}: {reason}. Keep add_losses=True."
            )
