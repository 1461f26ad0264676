"""One optimizer step over every layer of a model."""

from __future__ import annotations

import math
import warnings
import weakref
from collections.abc import Mapping
from typing import Any

from .._kernel.arithmetic import scaled
from .._kernel.contract import Variables
from .._kernel.errors import (
    ArgumentError,
    ArgumentTypeError,
    CrossgradWarning,
    StateError,
    type_name,
    with_context,
)
from .._kernel.rules import AdamRule, AverageRule, Slots, Step, Stepper
from .groups import Groups
from .layer import WrappedLayer
from .layer_set import ByLayer, LayerSet
from .optimizers import Optimizer, Rates, rates_at
from .scaler import GradScaler
from .steppers import cached_stepper
from .weight_records import WeightRecord, mark_changed

# The groups whose patterns have been compared with each model's names, which is too slow for every step.
_CHECKED_GROUPS: weakref.WeakKeyDictionary[LayerSet, weakref.WeakKeyDictionary[Optimizer, Groups]] = (
    weakref.WeakKeyDictionary()
)


def finish_update(layers: LayerSet, optimizer: Optimizer | None) -> None:
    """Apply the waiting gradients, unless one has overflowed. Then clear them and adjust the scalers."""
    if not isinstance(optimizer, Optimizer):
        _require_native_optimizers(layers, optimizer)
    elif optimizer.groups:
        _check_groups_once(layers, optimizer)
    step_count = layers.step_counts.get(optimizer, 0) if optimizer else 0
    overflowed = any(layer.overflowed for layer in layers.prefixes)
    scalers = _scalers_to_update(layers, overflowed)
    if not overflowed:
        _step(layers, optimizer, step_count)
    layers.clear_grads()
    for scaler, backs_off in scalers.items():
        scaler.update(backs_off)
    if optimizer:
        layers.step_counts[optimizer] = step_count + 1


def _require_native_optimizers(layers: LayerSet, given: object) -> None:
    """Without one of our optimizers, each layer that has gradients must have its own."""
    if given is not None or any(layer.grads and not layer.options.optimizer for layer in layers.prefixes):
        raise ArgumentTypeError(
            f"finish_update takes cg.SGD or cg.Adam, not a {type_name(given)}. For a framework's own "
            "optimizer, use cg.wrap(native, optimizer=lambda native: ...)."
        )


def _check_groups_once(layers: LayerSet, optimizer: Optimizer) -> None:
    groups = optimizer.groups
    if layers in _CHECKED_GROUPS and _CHECKED_GROUPS[layers].get(optimizer) is groups:
        return
    weights = layers.index().params
    if unmatched := groups.matching_none_of(list(weights)):
        layers.require_built(f"find the weights of group {unmatched[0]!r}")
        examples = ", ".join(map(repr, list(weights)[:4])) or "none"
        raise ArgumentError(
            f"the pattern {unmatched[0]!r} in `groups` matches no weight of this model. A pattern must match "
            f"a whole name in get_params(), where * stands for any text. The first names are: {examples}."
        )
    stepped_here = [name for name, entry in weights.items() if entry.layer.options.optimizer is None]
    if idle := groups.matching_none_of(stepped_here):
        warnings.warn(
            f"The group {idle[0]!r} has no effect, since a native optimizer steps all of its weights. "
            "Give those settings to that optimizer.",
            CrossgradWarning,
            stacklevel=5,
        )
    if hidden := groups.hidden_by_earlier_ones(list(weights)):
        warnings.warn(
            f"The group {hidden[0]!r} has no effect, since an earlier pattern matches each of its weights. "
            "Only the first match counts, so put the narrower pattern first.",
            CrossgradWarning,
            stacklevel=5,
        )
    _CHECKED_GROUPS.setdefault(layers, weakref.WeakKeyDictionary())[optimizer] = groups


def _scalers_to_update(layers: LayerSet, overflowed: bool) -> dict[GradScaler, bool]:
    """Return the scalers that this step counts for, each with whether it must back off."""
    scalers = {}
    for layer in layers.prefixes:
        if scaler := layer.scaler:
            # Default scalers back off together, since one overflow hides those of the layers before it.
            is_default = scaler is not layer.options.grad_scaler
            backs_off = layer.overflowed or (overflowed and is_default)
            if backs_off or (layer.grads and not overflowed):
                scalers[scaler] = backs_off
    return scalers


def _step(layers: LayerSet, optimizer: Optimizer | None, step_count: int) -> None:
    variables = layers.track_weights()
    grads = layers.waiting_grads(variables)
    rates: Rates = {}
    clip_factor = 1.0
    if optimizer:
        rates = rates_at(optimizer, step_count)
        if optimizer.max_grad_norm is not None:
            clip_factor = min(optimizer.max_grad_norm / (_total_norm(grads) + 1e-6), 1.0)

    # Whatever may fail comes before the first write: all preparation, and then users' own optimizers.
    averagers = _plan_averages(variables, optimizer) if optimizer and optimizer.keeps_averages else []
    natively_stepped, batches = [], []
    for layer, own in grads.items():
        if own and layer.options.optimizer is not None:
            _prepare_native_optimizer(layers, layer, own)
            natively_stepped.append(layer)
        elif own and optimizer:
            batches += _plan_batches(layer, layers.prefixes[layer], own, optimizer)
    for layer in natively_stepped:
        _step_natively(layers, layer, grads[layer], clip_factor)
    if optimizer is None:
        return
    optimizer.has_state = True
    for batch in batches:
        batch.step(optimizer, rates, clip_factor)
    for averager in averagers:
        decay = min(0.9999, (1 + step_count) / (10 + step_count))
        averager((), Step(lr=1.0 - decay))


def _total_norm(grads: ByLayer[Any]) -> float:
    norms = [layer.hooks.gradient_norm(list(own.values())) for layer, own in grads.items() if own]
    return math.hypot(*norms)


def _prepare_native_optimizer(layers: LayerSet, layer: WrappedLayer, grads: dict[str, Any]) -> None:
    layer.ensure_native_optimizer()
    for name in grads:
        if layer.replaced_since_native_optimizer(name):
            raise StateError(
                f"{name!r} of {layers.label(layer)} has been replaced, and the layer's native optimizer "
                "holds the old weight. Wrap the model again, or use resize_output."
            )


def _step_natively(layers: LayerSet, layer: WrappedLayer, grads: dict[str, Any], clip_factor: float) -> None:
    if clip_factor != 1.0:
        grads = {name: scaled(grad, clip_factor) for name, grad in grads.items()}
    try:
        with layer.lock:
            layer.ensure_native_optimizer().step(grads)
    except Exception as error:
        raise with_context(error, f"the optimizer of {layers.label(layer)} failed") from error
    layer.mark_changed(grads)
    layer.replace_grads({})  # if another layer's optimizer fails, trying again must not step this one twice


class _Batch:
    """Weights of one layer that one fused update can step: they share a group and Adam's bias corrections."""

    __slots__ = ("grads", "layer", "names", "pattern", "records", "slots", "stepper")
    stepper: Stepper

    def __init__(self, layer: WrappedLayer, pattern: str | None) -> None:
        self.layer = layer
        self.pattern = pattern
        self.names: list[str] = []
        self.records: list[WeightRecord] = []
        self.slots: list[Slots] = []
        self.grads: list[Any] = []

    def step(self, optimizer: Optimizer, rates: Rates, clip_factor: float) -> None:
        rule, updates = optimizer.rule, self.slots[0].updates + 1
        lr, weight_decay = rates[self.pattern]
        shrink = 1.0 - lr * weight_decay
        bias1 = bias2 = 1.0
        if isinstance(rule, AdamRule):
            bias1, bias2 = 1.0 - rule.beta1**updates, 1.0 - rule.beta2**updates
        with self.layer.lock:
            self.stepper(self.grads, Step(lr, shrink, clip_factor, updates, bias1, bias2))
        for slots in self.slots:
            slots.updates = updates
        mark_changed(self.records)


def _plan_batches(
    layer: WrappedLayer, prefix: str, grads: dict[str, Any], optimizer: Optimizer
) -> list[_Batch]:
    """Return one batch for each group, and more where some weights have missed steps."""
    pattern_of = optimizer.groups.pattern_of if optimizer.groups else None
    batches: dict[object, _Batch] = {}
    for name, grad in grads.items():
        record = layer.records[name]
        slots = record.slots.get(optimizer)
        if slots is None:
            slots = record.slots[optimizer] = Slots()
        pattern = pattern_of(prefix + name) if pattern_of else None
        key = slots.updates if pattern is None else (slots.updates, pattern)
        batch = batches.get(key)
        if batch is None:
            batch = batches[key] = _Batch(layer, pattern)
        batch.names.append(name)
        batch.records.append(record)
        batch.slots.append(slots)
        batch.grads.append(grad)
    for batch in batches.values():
        batch.stepper = cached_stepper(layer, optimizer, optimizer.rule, batch.names, batch.slots)
    return list(batches.values())


def _plan_averages(variables: Mapping[WrappedLayer, Variables], optimizer: Optimizer) -> list[Stepper]:
    """Return the steppers that move each weight's average once, however many layers hold the weight."""
    steppers = []
    planned: set[WeightRecord] = set()
    for layer, current in variables.items():
        names, slots = [], []
        for name, record in layer.records.items():
            # A weight that has been frozen all along is its own average.
            always_frozen = name in current.frozen and optimizer not in record.averages
            if record not in planned and not always_frozen:
                planned.add(record)
                names.append(name)
                slots.append(record.averages.setdefault(optimizer, Slots()))
        if names:
            steppers.append(cached_stepper(layer, optimizer, AverageRule(), names, slots))
    return steppers
