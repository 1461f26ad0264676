"""A pass for a caller that keeps the gradients itself, as a host does, or the plugin around a `Driver`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .._kernel.arrays import Portable
from .._kernel.contract import Wanted
from .._kernel.convert import export_tree
from .._kernel.tree import flatten
from .._training.interrupts import delays_interrupts
from .._training.layer_set import ByLayer
from .._training.model_pass import Pass
from .model import Internals


class FlatPass:
    """Runs a model forward when it is made. Its backward pass is shaped like the `backward` hook.

    No gradient scaler applies, and no gradient is left in the layers. If the forward pass fails, the
    state that it has moved is put back.

    Args:
        model: The model.
        X: Its input.
        train: Training mode.
        wanted: The gradients that `backward` gives. None if it will not be called.
        losses: Whether to collect the layers' own losses, in `run.losses`.
        repeated: Whether an earlier pass has counted the losses that depend on weights alone.

    Attributes:
        run: What the layers have reported.
        output_structure: What the output's arrays are nested in.
    """

    @delays_interrupts
    def __init__(
        self,
        model: Internals,
        X: Any,
        *,
        train: bool,
        wanted: Wanted | None,
        losses: bool = False,
        repeated: bool = False,
    ) -> None:
        self._layers = model.layers
        self._wanted_inputs = wanted.inputs if wanted else ()
        self._wants_weights = wanted is not None and wanted.weights
        self._input_structure = flatten(X)[1] if any(self._wanted_inputs) else None
        self.run = Pass(
            train=train,
            record=wanted is not None,
            weight_grads=self._wants_weights,
            input_grads=any(self._wanted_inputs),
            use_scalers=False,
        )
        if losses:
            self.run.losses = []
        if repeated:
            self.run.counted = None
        try:
            self._output, self._backward = model.run(X, self.run)
            _, self.output_structure = flatten(self._output)
        except BaseException:
            self.run.restore_state()
            raise

    def take_output(self) -> Any:
        """Return the output, not yet copied. The pass lets go of it, so that it can be freed."""
        output, self._output = self._output, None
        return output

    def take_portable_outputs(self) -> list[Portable]:
        """Like `take_output`, but return its arrays."""
        try:
            return export_tree(*flatten(self.take_output()), "Y")
        except BaseException:
            self.run.restore_state()
            raise

    @delays_interrupts
    def backward(
        self,
        grads: Sequence[Any],
        loss_scale: float = 1.0,
        *,
        keep_residuals: bool = False,
        inputs_only: bool = False,
    ) -> tuple[list[Any], ByLayer[Any]]:
        """Take a gradient or None for each output. Return the same for each input, and the weights'.

        With `keep_residuals`, which needs `run.is_repeatable`, it may be called again. With `inputs_only`,
        any of the weights' gradients may be missing.
        """
        assert self._backward is not None
        self.run.loss_scale, self.run.keeps_residuals = loss_scale, keep_residuals
        self.run.weight_grads = self._wants_weights and not inputs_only
        dX = self._backward(self.output_structure.mirror(grads))
        input_grads = [None] * len(self._wanted_inputs)
        if self._input_structure is not None:
            found = zip(self._input_structure.match(dX, "dX"), self._wanted_inputs, strict=True)
            input_grads = [grad if is_wanted else None for grad, is_wanted in found]
        weight_grads, self.run.grads = self.run.grads, []
        if self._layers.unchained is None:
            self._layers.track_weights()  # the pass may have built a weight that two layers share
        return input_grads, self._layers.sum_grads(weight_grads)
