"""One run of a whole model, and what its layers leave behind for the end of it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .._kernel.errors import StateError
from .layer import WrappedLayer
from .penalties import Counted
from .snapshots import Snapshot
from .weight_records import tick

# Takes the gradient of an output, nested like it, and returns the gradient of the input.
Backward = Callable[[Any], Any]


class Pass:
    """The settings of one forward and backward pass, and what the layers report during it.

    Args:
        train: Training mode.
        record: Whether a backward pass may follow.
        weight_grads: Whether it must give the weights' gradients. A backward pass may turn that off.
        input_grads: Whether it must give those of the model's input. A combinator then sets it for each of
            its layers in turn.
        use_scalers: Whether gradient scalers apply. Under `embed` the host does the scaling.

    Attributes:
        loss_scale: The factor of the layers' own losses in the backward pass, where no scaler applies.
        is_repeatable: Whether every layer so far can take a further backward pass from the same residuals.
        keeps_residuals: Whether the backward pass that is running must leave them for that.
        losses: Set it to a list to collect the values of those losses.
        counted: The weights' own losses that it has added so far. None if another pass adds them all.
        visited: Each layer that has run in training mode or been recorded, with its prefix.
        state_before: The state that each layer had before it ran in training mode.
        grads: The weights' gradients from each layer that the backward pass has reached.
        scaled_layers: Those of them that have a gradient scaler.
        overflowed_layers: Those whose scaled gradients have overflowed.
    """

    __slots__ = (
        "counted", "grads", "input_grads", "is_repeatable", "keeps_residuals", "loss_scale", "losses",
        "overflowed_layers", "record", "scaled_layers", "started_at", "state_before", "train", "use_scalers",
        "visited", "weight_grads",
    )  # fmt: skip

    def __init__(
        self,
        *,
        train: bool,
        record: bool,
        weight_grads: bool = True,
        input_grads: bool = True,
        use_scalers: bool = True,
    ) -> None:
        self.train = train
        self.record = record
        self.weight_grads = weight_grads
        self.input_grads = input_grads
        self.use_scalers = use_scalers
        self.loss_scale = 1.0
        self.is_repeatable = True
        self.keeps_residuals = False
        self.losses: list[Any] | None = None
        self.counted: Counted | None = {}
        self.started_at = tick()
        self.visited: list[tuple[str, WrappedLayer]] = []
        self.state_before: list[Snapshot] = []
        self.grads: list[tuple[WrappedLayer, dict[str, Any]]] = []
        self.scaled_layers: list[WrappedLayer] = []
        self.overflowed_layers: list[WrappedLayer] = []

    def add_loss(self, loss: Any) -> None:
        if self.losses is not None and loss is not None:
            self.losses.append(loss)

    def restore_state(self) -> None:
        """Put back the running statistics that the forward pass has moved."""
        for snapshot in reversed(self.state_before):
            snapshot.restore_what_fits()

    def start_backward(self) -> None:
        """Raise if the weights have changed, and forget what an earlier, failed attempt has left."""
        for prefix, layer in self.visited:
            if layer.changed_since(self.started_at):
                raise StateError(
                    f"the weights of {layer.label(prefix)} were updated after begin_update, so this "
                    "backprop is stale. Call backprop before finish_update or set_params, or run "
                    "begin_update again."
                )
        self.grads, self.overflowed_layers = [], []

    def check_overflow(self) -> None:
        """Notice an overflow in a scaled layer's output, which may show only in other layers' gradients."""
        if self.scaled_layers and not self.overflowed_layers:
            for layer, grads in self.grads:
                if layer not in self.scaled_layers and not all_finite(layer, list(grads.values())):
                    self.overflowed_layers = list(self.scaled_layers)
                    return

    def commit(self) -> None:
        """Add this pass's gradients to the layers', now that nothing can fail."""
        for layer in self.overflowed_layers:
            layer.note_overflow()
        if not self.overflowed_layers:
            for layer, grads in self.grads:
                layer.add_grads(grads)
        self.grads = []


def all_finite(layer: WrappedLayer, grads: list[Any]) -> bool:
    with np.errstate(invalid="ignore", over="ignore"):
        return not grads or math.isfinite(layer.hooks.gradient_norm(grads))
