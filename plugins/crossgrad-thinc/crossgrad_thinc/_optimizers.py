"""Optimizers: crossgrad's rules, applied on the device where the weights are, and Thinc's own."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from thinc.api import Optimizer

from crossgrad import CheckpointError
from crossgrad.plugin import NDArray, Rule, Slots, Step, Stepper, hookimpl

from . import _compat
from ._handle import ThincHandle, on_gpu


@hookimpl
def create_optimizer(
    handle: ThincHandle, rule: Rule, names: Sequence[str], slots: Sequence[Slots]
) -> Stepper | None:
    params = handle.variables().params
    if any(params[name].dtype.itemsize < 4 for name in names):
        return None  # The default computes in float32, where Adam's epsilon does not round to zero.

    def stepper(grads: Sequence[Any], step: Step) -> None:
        xp = handle.native.ops.xp
        with on_gpu(handle.gpu_index()):
            for index, (name, own_slots) in enumerate(zip(names, slots, strict=True)):
                node, key = handle.places[name]
                weight = node.get_param(key)
                grad: Any = grads[index] if grads else None
                old_slots = [own_slots.arrays[slot] for slot in rule.slot_names]
                new_weight, new_slots = rule.apply(weight, grad, old_slots, step)
                node.set_param(key, xp.asarray(new_weight, weight.dtype, order="C"))
                for slot, array in zip(rule.slot_names, new_slots, strict=True):
                    own_slots.arrays[slot] = xp.asarray(array, weight.dtype, order="C")

    return stepper


@hookimpl
def gradient_norm(arrays: Sequence[Any]) -> float | None:
    if isinstance(arrays[0], np.ndarray | np.generic):
        return None
    with arrays[0].device:
        return math.sqrt(sum(float((abs(array).astype(np.float64) ** 2).sum()) for array in arrays))


class _NativeOptimizer:
    """Steps a Thinc optimizer, and then its schedules, as a Thinc training loop does."""

    def __init__(self, handle: ThincHandle, optimizer: Any) -> None:
        self.handle = handle
        self.optimizer = optimizer
        self.steps = 0
        # Schedules are generators, which cannot go back. Loading an earlier step replays this record.
        self.rates = [self._current_rates()]

    def _current_rates(self) -> tuple[float, ...]:
        return tuple(getattr(self.optimizer, name) for name in _compat.scheduled_settings(self.optimizer))

    def _go_to(self, steps: int) -> None:
        self.steps = steps
        if _compat.scheduled_settings(self.optimizer):
            while len(self.rates) <= steps:
                self._set_rates(self.rates[-1])  # A schedule that has run out keeps its last value.
                self.optimizer.step_schedules()
                self.rates.append(self._current_rates())
            self._set_rates(self.rates[steps])

    def _set_rates(self, rates: tuple[float, ...]) -> None:
        for name, rate in zip(_compat.scheduled_settings(self.optimizer), rates, strict=True):
            setattr(self.optimizer, name, rate)

    def step(self, grads: Mapping[str, Any]) -> None:
        for name, grad in grads.items():
            node, key = self.handle.places[name]
            # Thinc writes to both arrays and takes their length, so it gets copies with at least one axis.
            weight = node.get_param(key)
            shape = weight.shape or (1,)
            with on_gpu(self.handle.gpu_index()):
                moved, _ = self.optimizer(
                    (node.id, key), weight.copy().reshape(shape), grad.copy().reshape(shape)
                )
            node.set_param(key, moved.reshape(weight.shape))
        self._go_to(self.steps + 1)

    def _kind(self) -> NDArray:
        """Tell SGD, Adam and RAdam apart, which in Thinc are one class with the same tables."""
        return np.array([self.optimizer.b2 > 0, self.optimizer.use_radam], np.uint8)

    def get_state(self) -> dict[str, Any]:
        state = {"steps": np.array(self.steps, np.int64), "kind": self._kind()}
        for name, (node, key) in self.handle.places.items():
            for slot, table in _compat.optimizer_tables(self.optimizer).items():
                if (node.id, key) not in table:
                    continue
                value = table[node.id, key]
                if slot == "nr_update":
                    state[f"{name}/{slot}"] = np.array(value, np.int64)
                else:  # Thinc keeps its moments flat, and the core needs the weight's shape to resize them.
                    with on_gpu(self.handle.gpu_index()):
                        state[f"{name}/{slot}"] = value.reshape(node.get_param(key).shape).copy()
        return state

    def set_state(self, state: Mapping[str, NDArray]) -> None:
        tables = _compat.optimizer_tables(self.optimizer)
        known = {f"{name}/{slot}" for name in self.handle.places for slot in tables}
        misfits = state.keys() - known - {"steps", "kind"}
        if "steps" not in state:
            misfits.add("steps")
        if "kind" in state and not np.array_equal(state["kind"], self._kind()):  # older files do not say
            misfits.add("kind")
        if misfits:
            raise CheckpointError(
                f"the saved optimizer state does not fit this Thinc optimizer, at {sorted(misfits)[:5]}. "
                "Use the optimizer that it was saved with, or load without `optimizer=`."
            )
        for name, (node, key) in self.handle.places.items():
            for slot, table in tables.items():
                value = state.get(f"{name}/{slot}")
                if value is None:
                    table.pop((node.id, key), None)
                elif slot == "nr_update":
                    table[node.id, key] = int(value)
                else:
                    # Averages have the weight's shape, and moments are flat.
                    shape = value.shape if slot == "averages" and value.ndim else (-1,)
                    with on_gpu(self.handle.gpu_index()):
                        table[node.id, key] = node.ops.asarray(value.reshape(shape).copy())
        self._go_to(int(state["steps"]))


@hookimpl
def adapt_optimizer(handle: ThincHandle, optimizer: Any) -> _NativeOptimizer | None:
    return _NativeOptimizer(handle, optimizer) if isinstance(optimizer, Optimizer) else None
