"""The shared rules on Thinc's own arrays, so that a GPU's stay there, and Thinc's own optimizers."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from thinc.api import Optimizer

from crossgrad import CheckpointError
from crossgrad.plugin import NDArray, Rule, Slots, Step, Stepper, hookimpl

from ._handle import ThincHandle, on_gpu


@hookimpl
def create_optimizer(
    handle: ThincHandle, rule: Rule, names: Sequence[str], slots: Sequence[Slots]
) -> Stepper | None:
    params = handle.variables().params
    if any(params[name].dtype.itemsize < 4 for name in names):
        return None  # the default computes in float32, where Adam's epsilon does not round to zero

    def stepper(grads: Sequence[Any], step: Step) -> None:
        xp = handle.native.ops.xp
        with on_gpu(handle.gpu_index()):
            for index, (name, kept) in enumerate(zip(names, slots, strict=True)):
                node, key = handle.places[name]
                weight = node.get_param(key)
                grad: Any = grads[index] if grads else None
                new, arrays = rule.apply(weight, grad, [kept.arrays[slot] for slot in rule.slot_names], step)
                new, *arrays = (xp.asarray(array, weight.dtype, "C") for array in (new, *arrays))
                node.set_param(key, new)
                kept.arrays.update(zip(rule.slot_names, arrays, strict=True))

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
        return tuple(getattr(self.optimizer, name) for name in self.optimizer.schedules)

    def _go_to(self, steps: int) -> None:
        self.steps = steps
        if self.optimizer.schedules:
            while len(self.rates) <= steps:
                self._set_rates(self.rates[-1])  # a schedule that has run out keeps its last value
                self.optimizer.step_schedules()
                self.rates.append(self._current_rates())
            self._set_rates(self.rates[steps])

    def _set_rates(self, rates: tuple[float, ...]) -> None:
        for name, rate in zip(self.optimizer.schedules, rates, strict=True):
            setattr(self.optimizer, name, rate)

    def _tables(self) -> dict[str, dict[Any, Any]]:
        optimizer = self.optimizer
        tables = {"mom1": optimizer.mom1, "mom2": optimizer.mom2, "nr_update": optimizer.nr_update}
        return tables if optimizer.averages is None else tables | {"averages": optimizer.averages}

    def step(self, grads: Mapping[str, Any]) -> None:
        for name, grad in grads.items():
            node, key = self.handle.places[name]
            # Copies, since Thinc writes to both, and at least 1-D, since it takes their length.
            weight = node.get_param(key)
            shape = weight.shape or (1,)
            with on_gpu(self.handle.gpu_index()):
                moved, _ = self.optimizer(
                    (node.id, key), weight.copy().reshape(shape), grad.copy().reshape(shape)
                )
            node.set_param(key, moved.reshape(weight.shape))
        self._go_to(self.steps + 1)

    def get_state(self) -> dict[str, Any]:
        state = {"steps": np.array(self.steps, np.int64)}
        for name, (node, key) in self.handle.places.items():
            for slot, table in self._tables().items():
                if (node.id, key) in table:
                    value = table[node.id, key]
                    is_count = slot == "nr_update"
                    shape = node.get_param(key).shape  # Thinc keeps its moments flat
                    with on_gpu(self.handle.gpu_index()):
                        state[f"{name}/{slot}"] = (
                            np.array(value, np.int64) if is_count else value.reshape(shape).copy()
                        )
        return state

    def set_state(self, state: Mapping[str, NDArray]) -> None:
        tables = self._tables()
        known = {f"{name}/{slot}" for name in self.handle.places for slot in tables}
        if strays := sorted((state.keys() - known) ^ {"steps"}):
            raise CheckpointError(
                f"the saved optimizer state does not fit this Thinc optimizer, at {strays[:5]}. "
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
                    shape = value.shape if slot == "averages" and value.ndim else (-1,)
                    with on_gpu(self.handle.gpu_index()):
                        table[node.id, key] = node.ops.asarray(value.reshape(shape).copy())
        self._go_to(int(state["steps"]))


@hookimpl
def adapt_optimizer(handle: ThincHandle, optimizer: Any) -> _NativeOptimizer | None:
    return _NativeOptimizer(handle, optimizer) if isinstance(optimizer, Optimizer) else None
