import random

import keras
import numpy as np
import tensorflow as tf
from support.host_kits import KerasKit, with_gradients

import crossgrad as cg
from crossgrad.plugin import flatten
from crossgrad.testing import HostConformance


class TestTensorFlowHost(KerasKit, HostConformance):
    framework = "tensorflow"
    # Keras gives no layer an argument that holds both tensors and other values.
    lacks = ("plain_values", "pure_calls")
    refusals = (cg.CrossgradError, tf.errors.OpError)

    def run(self, function):
        return function

    def traced(self, function, layer, *settings):
        """Return one function for all calls of a kind, so that they share a graph as those of a loop do."""
        key = function.__name__, id(layer), *settings
        return vars(self).setdefault("functions", {}).setdefault(key, self.run(function))

    def predict(self, layer, /, *args, **kwargs):
        return self.run(lambda *args: layer(*args, **kwargs))(*args)

    def begin_update(self, layer, X, train):
        def call(X):
            Y = layer(X, training=train)
            return Y if self.add_losses else (Y, layer.losses)

        with tf.GradientTape(persistent=True) as tape:
            tape.watch([x for x in flatten(X)[0] if not x.dtype.is_integer])
            Y = self.traced(call, layer, train)(X)

        def backprop(dY):
            outputs, grads = with_gradients(Y, dY)
            weights = {name: each for name, each in layer.named_variables.items() if each.trainable}
            return tape.gradient(outputs, (X, weights), grads)

        return Y, backprop

    def draw(self):
        return np.array([random.random(), np.random.random(), keras.random.normal(()), tf.random.normal(())])

    def second_derivative(self, layer, x, loss):
        def second(x):
            with tf.GradientTape() as outer:
                outer.watch(x)
                with tf.GradientTape() as inner:
                    inner.watch(x)
                    total = loss(layer(x))
                product = inner.gradient(total, x) * x
            return outer.gradient(product, x)

        return self.run(second)(x)


class TestTracedTensorFlowHost(TestTensorFlowHost):
    lacks = (*TestTensorFlowHost.lacks, "absent_gradients")

    def run(self, function):
        return tf.function(function, autograph=False)

    def step(self, layer, X, dY, lr):
        """The optimizer is in the graph too, as under `fit`."""
        optimizer, weights = keras.optimizers.SGD(lr), layer.trainable_weights

        def step(X, dY):
            with tf.GradientTape() as tape:
                Y = layer(X, training=True)
            optimizer.apply(tape.gradient(Y, weights, dY), weights)

        self.traced(step, layer, lr)(X, dY)
