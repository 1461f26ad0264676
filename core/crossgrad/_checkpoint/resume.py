"""What `optimizer=` adds to a checkpoint: all else that decides the next steps."""

from __future__ import annotations

import functools
from collections.abc import Mapping, MutableMapping
from typing import Any, NamedTuple

from .._kernel.arrays import NDArray
from .._kernel.convert import numpy_copies
from .._kernel.errors import with_context
from .._kernel.rules import AdamRule, Slots
from .._training.layer import WrappedLayer
from .._training.layer_set import Entry, LayerSet
from .._training.optimizers import Optimizer
from .._training.weight_records import WeightRecord
from .manifest import AVERAGES, NATIVE_OPTIMIZER, RANDOM, RESERVED, SLOTS
from .match import names
from .reader import Source
from .save import framework_name
from .undo import Readers, Undo, adopt
from .upgrade import Upgrade

_SCALER_FIELDS = ("scale", "good_steps", "skipped")


def _kind(optimizer: Optimizer) -> str:
    return "Adam" if isinstance(optimizer.rule, AdamRule) else "SGD"


def _describe(kind: str, slot_names: list[str]) -> str:
    return f"{kind!r}, keeping {names(slot_names) or 'nothing'}"


def _prefixed(prefix: str, arrays: Mapping[str, Any]) -> dict[str, Any]:
    return {prefix + name: array for name, array in arrays.items()}


def _overlap(prefix: str, other: str) -> bool:
    """Return whether two layers hold the same names. An isolated chain is one layer that spans several."""
    return prefix.startswith(other) or other.startswith(prefix)


def _steps_natively(layer: WrappedLayer) -> bool:
    # Frameworks refuse to make an optimizer for no weights, and training never asks them to.
    variables = layer.variables()
    trainable = variables.built and any(name not in variables.frozen for name in variables.params)
    return layer.native_optimizer is not None or (layer.options.optimizer is not None and trainable)


def gather_training(layers: LayerSet, optimizer: Optimizer) -> tuple[dict[str, Any], Any]:
    """Return the live arrays of the training state, and the manifest's `training` entry."""
    arrays: dict[str, Any] = {}
    updates, native_optimizers, scalers = {}, [], {}
    slot_names = optimizer.rule.slot_names
    for name, entry in layers.index().params.items():
        slots, average = entry.record.slots.get(optimizer), entry.record.averages.get(optimizer)
        if slots and slots.updates:
            updates[name] = slots.updates
            arrays |= {f"{SLOTS}{name}/{slot}": slots.arrays[slot] for slot in slot_names}
        if average and average.arrays:
            arrays[AVERAGES + name] = average.arrays["average"]
    for prefix, layer in layers:
        if _steps_natively(layer):
            native_optimizers.append(prefix)
            arrays |= _prefixed(NATIVE_OPTIMIZER + prefix, layer.ensure_native_optimizer().get_state())
        arrays |= _prefixed(RANDOM + prefix, layer.hooks.get_random_state(layer.handle))
        if scaler := layer.scaler:
            scalers[prefix] = {field: getattr(scaler, field) for field in _SCALER_FIELDS}
    return arrays, {
        "optimizer": _kind(optimizer),
        "slots": list(slot_names),
        "averages": optimizer.keeps_averages,
        "step": layers.step_counts.get(optimizer, 0),
        "updates": updates,
        "native_optimizers": native_optimizers,
        "scalers": scalers,
    }


class _SlotsToLoad(NamedTuple):
    """One weight's slots or average: where they go, and the file's name for each array."""

    layer: WrappedLayer
    table: MutableMapping[Optimizer, Slots]
    stored: dict[str, str]
    updates: int


class Resume:
    """A checked plan to restore the training state.

    Attributes:
        problems: What does not fit, and would be left out.
    """

    def __init__(
        self,
        layers: LayerSet,
        optimizer: Optimizer,
        source: Source,
        loaded: Mapping[WeightRecord, str],
        upgrade: Upgrade,
    ) -> None:
        """`loaded` has the file's name for each weight that is being loaded. The others keep their state."""
        self.layers, self.optimizer, self.source = layers, optimizer, source
        self.upgrade = upgrade
        self.problems: list[str] = []
        self.saved: Mapping[str, Any] = (source.manifest or {}).get("training", {})
        self.slots_to_load: list[_SlotsToLoad] = []
        self.natives: list[tuple[str, WrappedLayer, bool]] = []

        removed = [name for name in source.removed if name.startswith(RESERVED)]
        if not self.saved:
            self.problems.append("it holds no optimizer state. Load it without `optimizer=`")
        elif removed:
            self.problems.append(f"removed from the file after it was saved: {names(removed)}")
            self.saved = {}
        same_rule, same_averages = self._compare_settings()
        for entry in layers.index().params.values():
            if (name := loaded.get(entry.record)) is not None:
                self._plan_slots(entry, name, self.saved["updates"].get(name, 0) if same_rule else 0)
                self._plan_average(entry, name, same_averages)
        for prefix, layer in layers:
            unstored = upgrade.never_stored(layer)
            records = [record for name, record in layer.records.items() if name not in unstored]
            self._plan_native(prefix, layer, [record in loaded for record in records])

    def _plan_slots(self, entry: Entry, name: str, updates: int) -> None:
        """Plan to load a weight's slots, or to reset them if the file has none that fit."""
        stored = {slot: f"{SLOTS}{name}/{slot}" for slot in self.optimizer.rule.slot_names}
        if not updates or not self._fit(entry, stored):
            stored, updates = {}, 0
        self.slots_to_load.append(_SlotsToLoad(entry.layer, entry.record.slots, stored, updates))

    def _plan_average(self, entry: Entry, name: str, wanted: bool) -> None:
        stored = {"average": AVERAGES + name}
        if not (wanted and AVERAGES + name in self.source.types and self._fit(entry, stored)):
            stored = {}
        self.slots_to_load.append(_SlotsToLoad(entry.layer, entry.record.averages, stored, updates=0))

    def _compare_settings(self) -> tuple[bool, bool]:
        """Return whether the saved optimizer has this one's rule, and whether both keep averages."""
        saved, optimizer = self.saved, self.optimizer
        if not saved:
            return False, False
        theirs = saved["optimizer"], saved["slots"]
        ours = _kind(optimizer), list(optimizer.rule.slot_names)
        same_rule = theirs == ours
        if not same_rule:
            self.problems.append(
                f"its optimizer was {_describe(*theirs)}, and the one given is {_describe(*ours)}"
            )
        if saved["averages"] != optimizer.keeps_averages:
            self.problems.append(
                f"its optimizer had averages={saved['averages']}, and the one given has "
                f"averages={optimizer.keeps_averages}"
            )
        return same_rule, saved["averages"] and optimizer.keeps_averages

    def _fit(self, entry: Entry, stored: Mapping[str, str]) -> bool:
        shape = tuple(entry.array.shape)
        for name in stored.values():
            if name not in self.source.types or self.source.types[name].shape != shape:
                self.problems.append(f"it has no {name!r} of shape {shape}")
                return False
        return True

    def _plan_native(self, prefix: str, layer: WrappedLayer, loaded: list[bool]) -> None:
        listed = self.saved.get("native_optimizers", ())
        in_file = prefix in listed or bool(listed and self.source.under(NATIVE_OPTIMIZER + prefix))
        if layer.options.optimizer is None:
            if in_file:
                self.problems.append(
                    f"it holds a native optimizer's state, and {layer.label(prefix)} has none"
                )
        elif any(loaded):
            if in_file and not all(loaded):
                self.problems.append(f"the native optimizer of {layer.label(prefix)} needs all its weights")
            elif self.saved and not in_file and _steps_natively(layer):
                self.problems.append(f"it holds no state for the native optimizer of {layer.label(prefix)}")
            self.natives.append((prefix, layer, in_file and all(loaded)))

    def _read_under(self, prefix: str) -> dict[str, NDArray]:
        return {name.removeprefix(prefix): self.source.read(name) for name in self.source.under(prefix)}

    def apply(self, undo: Undo) -> None:
        optimizer = self.optimizer
        devices = {layer: layer.device for _, layer in self.layers}

        def put(kept: _SlotsToLoad, readers: Readers, updates: int) -> None:
            kept.table.pop(optimizer, None)
            if readers or updates:
                arrays = {slot: read() for slot, read in readers.items()}
                kept.table[optimizer] = Slots(adopt(kept.layer, arrays, devices[kept.layer]), updates)

        for _, layer in self.layers:
            layer.forget_steppers()
        for kept in self.slots_to_load:
            old = kept.table.get(optimizer) or Slots()
            undo.add(put, kept, undo.keep(old.arrays), old.updates)
            del old
            readers = {slot: functools.partial(self.source.read, name) for slot, name in kept.stored.items()}
            put(kept, readers, kept.updates)
        step_counts = self.layers.step_counts
        undo.add(step_counts.__setitem__, optimizer, step_counts.get(optimizer, 0))
        step_counts[optimizer] = self.saved.get("step", 0)
        undo.set(optimizer, "has_state", optimizer.has_state or bool(self.saved.get("step")))
        for prefix, layer, in_file in self.natives:
            self._restore_native(prefix, layer, in_file, undo)
        if self.saved:
            self._restore_layers(undo)

    def _restore_native(self, prefix: str, layer: WrappedLayer, in_file: bool, undo: Undo) -> None:
        undo.add(layer.save_point())
        if not in_file:
            layer.forget_native_optimizer()
            return
        # An optimizer that exists is kept, since a user's scheduler may hold it.
        native = layer.ensure_native_optimizer()
        before = undo.keep(native.get_state())
        undo.add(lambda: native.set_state({name: read() for name, read in before.items()}))
        try:
            stored = self._read_under(NATIVE_OPTIMIZER + prefix)
            native.set_state(self.upgrade.native_state(layer, stored, native.get_state()))
        except Exception as error:
            failure = f"cannot restore the optimizer of {layer.label(prefix)}"
            advice = "Give the layer the kind of native optimizer that it was saved with."
            raise with_context(error, failure, advice) from error

    def _restore_layers(self, undo: Undo) -> None:
        assert self.source.manifest is not None
        for prefix, layer in self.layers:
            scalers = [each for other, each in self.saved["scalers"].items() if _overlap(prefix, other)]
            if scalers and (scaler := layer.scaler):
                for field in _SCALER_FIELDS:
                    undo.set(scaler, field, scalers[0][field])
            # One framework's random state means nothing to another.
            saved_by = {
                framework
                for each in self.source.manifest["layers"]
                if _overlap(prefix, each["prefix"])
                for framework in each["framework"].split("+")
            }
            state = self.upgrade.random_state(layer, self._read_under(RANDOM + prefix))
            if state and not saved_by.isdisjoint(framework_name(layer).split("+")):
                before = numpy_copies(layer.hooks.get_random_state(layer.handle))
                undo.add(layer.hooks.set_random_state, layer.handle, before)
                layer.hooks.set_random_state(layer.handle, before | state)
