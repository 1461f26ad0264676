"""Steppers, the functions that apply an update rule to some of a layer's weights, and their slots."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._builtin.defaults import numpy_stepper
from .._kernel.arrays import Portable, device_of, is_float
from .._kernel.contract import Placement
from .._kernel.convert import admit, export
from .._kernel.rules import AverageRule, Rule, Slots, Stepper
from .layer import WrappedLayer
from .optimizers import Optimizer
from .snapshots import read_variables


class _Cached(NamedTuple):
    """A stepper, and what it was made for."""

    stepper: Stepper
    slots: list[Slots]
    placement: Placement


def create_stepper(layer: WrappedLayer, rule: Rule, names: Sequence[str], slots: Sequence[Slots]) -> Stepper:
    """Return the plugin's stepper. Plugins need not handle complex or integer weights: NumPy does."""
    if all(is_float(weight.dtype) for weight in read_variables(layer, names).values()):
        return layer.hooks.create_optimizer(layer.handle, rule, names, slots)
    return numpy_stepper(layer.framework, layer.handle, rule, names, slots)


def cached_stepper(
    layer: WrappedLayer, optimizer: Optimizer, rule: Rule, names: list[str], slots: list[Slots]
) -> Stepper:
    """Return a stepper, the same one for as long as the slots and the layer's placement stay the same."""
    cache = layer.stepper_cache(optimizer)
    key = (type(rule), *names)
    placement = layer.hooks.get_placement(layer.handle)
    cached: _Cached | None = cache.get(key)
    if cached is not None and cached.slots == slots and cached.placement == placement:
        return cached.stepper
    for own_slots, weight in zip(slots, read_variables(layer, names).values(), strict=True):
        _fit_slots(layer, own_slots, rule, weight, placement.device)
    stepper = create_stepper(layer, rule, names, slots)
    # Each group has a stepper of its own. If they did not all fit, every step would trace them anew.
    cache.limit = max(cache.limit, 4 * len(optimizer.groups))
    cache[key] = _Cached(stepper, slots, placement)
    return stepper


def _fit_slots(layer: WrappedLayer, slots: Slots, rule: Rule, weight: Portable, device: str) -> None:
    """Give the slots an array like the weight for each of the rule's names, keeping what still fits."""
    framework = layer.framework
    for name in rule.slot_names:
        old = export([slots.arrays[name]])[0] if name in slots.arrays else None
        if old is not None and old.shape == weight.shape:
            if old.dtype != weight.dtype or device_of(old) != device:
                (slots.arrays[name],) = admit([old], framework, device, private=True, dtypes=[weight.dtype])
        elif isinstance(rule, AverageRule):
            (slots.arrays[name],) = admit([weight], framework, device, private=True)
        else:
            zeros = np.zeros(weight.shape, weight.dtype)
            (slots.arrays[name],) = admit([zeros], framework, device, private=False)
