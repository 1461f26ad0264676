"""Resizing a model's first or last linear layer, with its gradients and optimizer state."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._kernel.arrays import Portable, on_cpu, overlay
from .._kernel.contract import Side
from .._kernel.convert import export_named, to_numpy
from .._kernel.errors import NotSupportedError, StateError, with_context
from .layer import WrappedLayer
from .layer_set import LayerSet
from .rebuilding import carry_slots, change_weights, native_optimizer_state, rebuild_native_optimizer
from .weight_records import WeightRecord


def resize_model(uses: Sequence[tuple[str, WrappedLayer]], side: Side, width: int) -> None:
    """Resize the outermost layer with weights. `uses` has a layer, and its prefix, each time that it runs."""
    for prefix, layer in reversed(uses) if side == "output" else uses:
        variables = layer.variables()
        if variables.built and not variables.params:
            continue
        LayerSet([(prefix, layer)]).require_built(f"resize the {side}")
        action = f"resize the {side} of {layer.label(prefix)}"
        others = [other for _, other in uses if other is not layer]
        if layer.links:
            raise StateError(f"cannot {action}: a host holds its weights. Resize a copy, and embed that.")
        if len(others) < len(uses) - 1:
            raise NotSupportedError(f"cannot {action}: it is used more than once in the model")
        try:
            _require_untied(layer, others)
            _resize(layer, side, width)
        except Exception as error:
            raise with_context(error, f"cannot {action}") from error
        return
    raise NotSupportedError(f"cannot resize the {side}: the model has no linear layer")


def _require_untied(layer: WrappedLayer, others: list[WrappedLayer]) -> None:
    layer.track_weights()
    own_records = set(layer.records.values())
    for other in others:
        other.track_weights()
        if not own_records.isdisjoint(other.records.values()):
            raise NotSupportedError("it shares weights with another layer of the model")


def _resize(layer: WrappedLayer, side: Side, width: int) -> None:
    old_shapes = {name: array.shape for name, array in export_named(layer.variables().params).items()}
    native_state = native_optimizer_state(layer)
    old_records = change_weights(layer, lambda: layer.hooks.resize(layer.handle, side, width))
    weights = export_named(layer.variables().params)
    for name, weight in weights.items():
        if weight.shape != old_shapes[name] or layer.records[name] is not old_records[name]:
            _fit_slots_and_gradient(layer, name, weight, old_records[name])
    if native_state is not None:
        for key, array in native_state.items():
            name, _, _ = key.rpartition("/")  # a key is "<weight's name>/<slot>"
            if array.shape == old_shapes.get(name):
                native_state[key] = overlay(array, np.zeros(weights[name].shape, array.dtype))
        rebuild_native_optimizer(layer, native_state)


def _fit_slots_and_gradient(
    layer: WrappedLayer, name: str, weight: Portable, old_record: WeightRecord
) -> None:
    def fitted(array: Any, slot: str) -> Any:
        # New entries start at zero, except that a new entry of the weight is its own average.
        fresh = on_cpu(weight) if slot == "average" else np.zeros(weight.shape, weight.dtype)
        return layer.admit({name: overlay(to_numpy(array), fresh)})[name]

    carry_slots(old_record, layer.records[name], fitted)
    if name in layer.grads:
        layer.replace_grads(layer.grads | {name: fitted(layer.grads[name], "gradient")})
