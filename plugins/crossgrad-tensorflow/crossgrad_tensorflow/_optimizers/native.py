"""Keras's own optimizers, as given to `cg.wrap(optimizer=...)`."""

from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from crossgrad import ArgumentError, CheckpointError
from crossgrad.plugin import NativeOptimizer, NDArray, hookimpl, overlay, to_numpy

from .._compat import keras2
from .._compat.devices import tf_device
from .._compat.layers import may_call_python_for_rate, recording_slots
from .._compat.variables import storage_of
from .._handle.handle import TensorFlowHandle
from .update import Update


class _KerasOptimizer:
    """A Keras optimizer, with its state under names that do not depend on the order of creation."""

    def __init__(self, handle: TensorFlowHandle, optimizer: keras.Optimizer) -> None:
        self.handle = handle
        self.optimizer = optimizer
        # Frozen weights are included, because a Keras optimizer cannot take on a weight once it is built.
        params = handle.variables().params
        self.weights = {
            name: weight for name, weight in params.items() if storage_of(weight).dtype.is_floating
        }
        is_built = keras2.is_built(optimizer) if keras2.is_optimizer(optimizer) else optimizer.built
        labels = {} if is_built else self._build()
        self.state = {
            labels.get(id(variable), f"variables.{index}"): storage_of(variable)
            for index, variable in enumerate(optimizer.variables)
        }
        self.updates: dict[tuple[str, ...], Update] = {}

    def _build(self) -> dict[int, str]:
        """Build the optimizer, and return `"<weight>/<slot>"` by id for what it keeps for each weight."""
        names = {id(weight): name for name, weight in self.weights.items()}
        device = tf_device(self.handle.placement().device)
        with recording_slots(self.optimizer) as slots, tf.init_scope(), tf.device(device):
            self.optimizer.build(list(self.weights.values()))
        by_label: dict[str, keras.Variable] = {}
        for weight, slot_name, variable in slots:
            if id(weight) in names:
                by_label.setdefault(f"{names[id(weight)]}/{slot_name}", variable)
        return {id(variable): label for label, variable in by_label.items()}

    def step(self, grads: Mapping[str, tf.Tensor]) -> None:
        names = tuple(grads)
        if names not in self.updates:
            weights = [self.weights[name] for name in names]

            def apply(*tensors: tf.Tensor) -> None:
                self.optimizer.apply_gradients(list(zip(tensors, weights, strict=True)))

            # A trace would call a plain function for the learning rate only once.
            traceable = not may_call_python_for_rate(self.optimizer)
            self.updates[names] = Update(self.handle, apply, traceable=traceable)
        self.updates[names](list(grads.values()))

    def get_state(self) -> dict[str, tf.Variable]:
        return self.state

    def set_state(self, state: Mapping[str, NDArray]) -> None:
        if state.keys() != self.state.keys():
            raise CheckpointError(
                f"the saved optimizer state is not that of this {type(self.optimizer).__name__}; they differ "
                f"in {sorted(state.keys() ^ self.state.keys())[:5]}. Use the optimizer that saved it."
            )
        # After resizing, state that is shaped unlike its weight (Adafactor's) arrives at its old size.
        fitted = {key: overlay(state[key], to_numpy(variable)) for key, variable in self.state.items()}
        for key, value in fitted.items():
            self.state[key].assign(value)


@hookimpl
def adapt_optimizer(handle: TensorFlowHandle, optimizer: Any) -> NativeOptimizer | None:
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer) or keras2.is_loss_scaler(optimizer):
        raise ArgumentError(
            "a LossScaleOptimizer would unscale gradients that are not scaled. Return its inner optimizer, "
            "and pass grad_scaler=cg.GradScaler() to cg.wrap."
        )
    is_keras = isinstance(optimizer, keras.Optimizer) or keras2.is_optimizer(optimizer)
    return _KerasOptimizer(handle, optimizer) if is_keras else None
