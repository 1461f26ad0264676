"""Keras networks that are the same on every back end, and Keras's own training of them."""

import keras
import numpy as np
from keras import layers, ops

RATE = 0.1
_rng = np.random.default_rng(0)
X = _rng.normal(size=(8, 4)).astype("f")
TARGET = _rng.normal(size=(8, 2)).astype("f")


def randomized(model, seed):
    """Give the trainable weights values that do not depend on the back end."""
    rng = np.random.default_rng(seed)
    for weight in model.weights:
        if "moving" not in weight.name:
            weight.assign(rng.normal(scale=0.5, size=weight.shape).astype("f"))
    return model


def body(seed=0, *, dropout=0.3, penalties=True):
    """Return a network with a frozen layer, batch norm, seeded dropout, regularizers and a constraint."""
    extras = {"kernel_regularizer": keras.regularizers.L2(0.05), "kernel_constraint": "non_neg"}
    activity = {"activity_regularizer": keras.regularizers.L1(0.02)}
    model = keras.Sequential(
        [
            keras.Input((4,)),
            layers.Dense(5, activation="tanh"),
            layers.Dense(6, use_bias=False, **extras if penalties else {}),
            layers.BatchNormalization(momentum=0.8),
            layers.Dropout(dropout, seed=7),
            layers.Dense(3, **activity if penalties else {}),
        ]
    )
    model.layers[0].trainable = False
    return randomized(model, seed)


def head(seed=1):
    return randomized(keras.Sequential([keras.Input((3,)), layers.Dense(2)]), seed)


def fitted(*parts, steps=4):
    """Train the parts in sequence with Keras's own `fit`, one whole batch in each step."""
    model = keras.Sequential([keras.Input((4,)), *parts])
    model.compile(keras.optimizers.SGD(RATE), "mse")
    model.fit(X, TARGET, batch_size=len(X), epochs=steps, shuffle=False, verbose=0)
    return model


def assert_same_weights(found, expected):
    for one, other in zip(found.weights, expected.weights, strict=True):
        np.testing.assert_allclose(one.numpy(), other.numpy(), rtol=1e-4, atol=1e-5, err_msg=one.path)


class Block(keras.Layer):
    def __init__(self, shared):
        super().__init__()
        self.shared = shared
        self.norm = layers.BatchNormalization()

    def call(self, x):
        return self.norm(ops.tanh(self.shared(x)))


class Nested(keras.Model):
    """It holds layers in attributes, a list and a dict, and shares two of them under several names."""

    def __init__(self):
        super().__init__()
        self._first = layers.Dense(4)
        late = layers.Dense(4)
        self.blocks = [Block(self._first), Block(late)]
        self.late = late
        self.heads = {"main": layers.Dense(2)}
        self.scale = self.add_weight(shape=(), initializer="ones")
        self.dropout = layers.Dropout(0.0)

    def call(self, x):
        for block in self.blocks:
            x = block(x)
        return self.heads["main"](self.dropout(x)) * self.scale
