"""One step of a model, for code that walks through a model layer by layer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from .._kernel.contract import Widths
from .._training.layer import WrappedLayer
from .._training.model_pass import Backward, Pass


class Leaf(NamedTuple):
    """One use of a wrapped model. A model that is used twice gives two leaves.

    Attributes:
        prefix: Its place in the whole model, such as `"1."`.
        layer: Its layer.
        run: Runs it on an input as part of a pass, with its converters and its overridden methods.
        arguments_for: Returns what its input converter makes of an input.
        has_converters: Whether the user has given it a converter.
        is_overridden: Whether its class overrides `predict` or `begin_update`.
    """

    prefix: str
    layer: WrappedLayer
    run: Callable[[Any, Pass], tuple[Any, Backward | None]]
    arguments_for: Callable[[Any], Any]
    has_converters: bool
    is_overridden: bool

    @property
    def label(self) -> str:
        return self.layer.label(self.prefix)

    @property
    def widths(self) -> Widths:
        return self.layer.hooks.get_widths(self.layer.handle)

    def why_losses_are_hidden(self) -> str | None:
        """Return why a pass cannot collect the losses that this layer adds itself, or None if it can."""
        implemented = self.layer.hooks.implemented
        if "own_loss" not in implemented:
            may_add_losses = "loss_scale" in implemented.get("backward", ())
            return (
                "its plugin's `backward` takes `loss_scale`, and it has no `own_loss` hook"
                if may_add_losses
                else None
            )
        if self.is_overridden:
            return "its class overrides predict or begin_update, where converters would do"
        return "its plugin cannot report all of them" if self.layer.handle.hides_losses else None
