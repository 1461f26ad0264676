"""Calling a model's hooks as the core does, to see what the core would otherwise mend or hide."""

from __future__ import annotations

from typing import Any

import numpy as np

from .. import Model
from .._kernel.convert import admit
from .._models.model import Internals
from .._training.layer_pass import admit_inputs
from ..plugin import NDArray, Variables, Wanted, export, flatten, is_differentiable, to_numpy


class Direct:
    """The hooks and the handle of a model that wraps one native object."""

    def __init__(self, model: Model) -> None:
        (self.layer,) = Internals(model).layers.prefixes
        self.hooks, self.handle = self.layer.hooks, self.layer.handle

    def variables(self) -> Variables:
        return self.hooks.get_variables(self.handle)

    def own(self, array: NDArray) -> Any:
        """Return a private copy in the plugin's framework, on the handle's device."""
        return admit([array], self.layer.framework, self.layer.device, private=True)[0]

    def forward(self, X: Any, wanted: Wanted | None = None) -> tuple[list[Any], Any]:
        """Return the outputs and residuals of a training pass. By default every gradient is wanted."""
        wanted = wanted or Wanted(tuple(is_differentiable(x.dtype) for x in flatten(X)[0]), weights=True)
        return self._train(X, wanted)

    def forward_without_gradients(self, X: Any) -> list[Any]:
        """Return the outputs of a training pass that no backward pass will follow."""
        return self._train(X, None)[0]

    def _train(self, X: Any, wanted: Wanted | None) -> tuple[list[Any], Any]:
        arrays, structure = flatten(X)
        placement = self.hooks.get_placement(self.handle)
        inputs, call = admit_inputs(self.layer, export(arrays), structure, placement, private=True)
        outputs, _, residuals = self.hooks.forward(self.handle, inputs, call, True, wanted, None)
        return outputs, residuals

    def backward(
        self, residuals: Any, *grads: NDArray | None, loss_scale: float = 1.0, inputs_only: bool = False
    ) -> tuple[list[Any], dict[str, Any]]:
        own = [None if grad is None else self.own(grad) for grad in grads]
        return self.hooks.backward(self.handle, residuals, own, loss_scale, inputs_only)

    def gradients(
        self, X: Any, *grads: NDArray | None, wanted: Wanted | None = None, loss_scale: float = 1.0
    ) -> tuple[list[Any], dict[str, Any]]:
        """Return what `backward` gives after a training pass."""
        return self.backward(self.forward(X, wanted)[1], *grads, loss_scale=loss_scale)

    def mask(self) -> NDArray:
        """Return the next mask of a dropout layer."""
        (output,), _ = self.forward(np.ones((8, 32), np.float32))
        return to_numpy(output) != 0
