"""Keras's own optimizers, as given to `cg.wrap(optimizer=...)`."""

from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from crossgrad import ArgumentError
from crossgrad.keras_support import build_optimizer, loss_scaler_refusal, restore_optimizer
from crossgrad.plugin import NativeOptimizer, NDArray, hookimpl

from .._compat import keras2
from .._compat.devices import tf_device
from .._compat.layers import may_call_python_for_rate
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
        with tf.init_scope(), tf.device(tf_device(handle.placement().device)):
            variables = build_optimizer(optimizer, self.weights, is_built=is_built)
        self.state = {label: storage_of(variable) for label, variable in variables.items()}
        self.updates: dict[tuple[str, ...], Update] = {}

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
        restore_optimizer(self.optimizer, self.state, state)


@hookimpl
def adapt_optimizer(handle: TensorFlowHandle, optimizer: Any) -> NativeOptimizer | None:
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer) or keras2.is_loss_scaler(optimizer):
        raise loss_scaler_refusal()
    if keras2.is_legacy_optimizer(optimizer):
        name = type(optimizer).__name__
        raise ArgumentError(
            f"the state of a legacy optimizer cannot be saved. Use tf_keras.optimizers.{name}."
        )
    is_keras = isinstance(optimizer, keras.Optimizer) or keras2.is_optimizer(optimizer)
    return _KerasOptimizer(handle, optimizer) if is_keras else None
