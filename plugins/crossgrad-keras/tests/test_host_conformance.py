import random

import keras
import numpy as np
from support.host_kits import JaxAutodiff, KerasKit, TorchAutodiff

import crossgrad as cg
from crossgrad.testing import HostConformance

BACKEND = keras.backend.backend()
# Keras gives no layer an argument that holds both tensors and other values.
LACKS = ("plain_values", "pure_calls")


class OnTorch(TorchAutodiff):
    lacks = LACKS

    def call(self, layer, X, train):
        return layer(X, training=train)

    def weights(self, layer):
        return {name: variable.value for name, variable in layer.named_variables.items()}


class OnJax(JaxAutodiff):
    """The layer is called as `fit` calls it."""

    lacks = (*LACKS, "absent_gradients", "float64")

    def weights_and_state(self, layer):
        trained = {name: each.value for name, each in layer.named_variables.items() if each.trainable}
        return trained, [each.value for each in layer.non_trainable_variables]

    def pure_call(self, layer, weights, state, X, train):
        by_path = {layer.named_variables[name].path: value for name, value in weights.items()}
        values = [by_path[each.path] for each in layer.trainable_variables]
        Y, new_state, losses = layer.stateless_call(values, state, X, training=train, return_losses=True)
        return (Y if self.add_losses else (Y, losses)), new_state

    def keep_state(self, layer, state):
        for variable, value in zip(layer.non_trainable_variables, state, strict=True):
            variable.assign(value)

    def step(self, layer, X, dY, lr):
        layer(keras.Input(X.shape[1:]))  # which shows the layer what the guest writes to its weights
        super().step(layer, X, dY, lr)

    def draw(self):
        return np.array([random.random(), float(keras.random.uniform(()))])


class TestKerasHost(OnJax if BACKEND == "jax" else OnTorch, KerasKit, HostConformance):
    framework = "keras"

    def array(self, values):
        return cg.convert(values, BACKEND, copy=True)
