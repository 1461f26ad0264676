"""One network, dense -> batch norm -> tanh -> dropout, in each form that TensorFlow's users have it.

Dropout comes last, so its mask can be read from the output and given to a reference that draws nothing.
"""

import functools
import importlib
import tempfile

import numpy as np
import tensorflow as tf

import crossgrad as cg

WIDTH, RATE, MOMENTUM, EPSILON = 4, 0.25, 0.9, 1e-3


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype("f")


def reloaded(model, save=tf.saved_model.save, **options):
    with tempfile.TemporaryDirectory() as folder:
        save(model, folder, **options)
        return tf.saved_model.load(folder)


def exported(model):
    return reloaded(model, lambda model, folder: model.export(folder, verbose=False))


def saved_module(module, *specs, modes=(False, True)):
    """Save a module whose `__call__` is a `tf.function` with a `training` argument, and load it."""
    for training in modes:
        module.__call__.get_concrete_function(*specs, training=training)
    return reloaded(module)


def keras_network(package, seed=0, rate=RATE):
    keras = importlib.import_module(package)
    dense = keras.layers.Dense(WIDTH, use_bias=False, name="dense")
    norm = keras.layers.BatchNormalization(momentum=MOMENTUM, epsilon=EPSILON, name="norm")
    layers = [keras.Input((WIDTH,)), dense, norm, keras.layers.Activation("tanh"), keras.layers.Dropout(rate)]
    network = keras.Sequential(layers, name="net")
    dense.set_weights([normal(WIDTH, WIDTH, seed=seed)])
    return network


def apply(params, state, x, training):
    hidden = x @ params["kernel"]
    mean, variance = tf.nn.moments(hidden, 0) if training else (state["mean"], state["variance"])
    y = tf.tanh((hidden - mean) * tf.math.rsqrt(variance + EPSILON) * params["gamma"] + params["beta"])
    batch = {"mean": mean, "variance": variance}
    return y, {name: MOMENTUM * state[name] + (1 - MOMENTUM) * batch[name] for name in batch}


def _initial(seed):
    ones, zeros = np.ones(WIDTH, "f"), np.zeros(WIDTH, "f")
    params = {"kernel": normal(WIDTH, WIDTH, seed=seed), "gamma": ones, "beta": zeros}
    return params, {"mean": zeros, "variance": ones}


class Network(tf.Module):
    def __init__(self):
        params, state = _initial(seed=0)
        self.params = {name: tf.Variable(value) for name, value in params.items()}
        self.state = {name: tf.Variable(value, trainable=False) for name, value in state.items()}

    @tf.function
    def __call__(self, x, training=False):
        y, state = apply(self.params, self.state, x, training)
        if not training:
            return y
        for name, value in state.items():
            self.state[name].assign(value)
        return tf.nn.dropout(y, RATE)


def _function(seed, **options):
    import keras

    def with_dropout(params, state, x, training):
        y, state = apply(params, state, x, training)
        return keras.random.dropout(y, RATE) if training else y, state

    params, state = _initial(seed)
    return cg.wrap(with_dropout, framework="tensorflow", params=params, state=state, **options)


@functools.cache
def _saved_once(kind):
    folder = tempfile.TemporaryDirectory()
    if kind == "saved module":
        network = Network()
        for training in (False, True):
            network.__call__.get_concrete_function(tf.TensorSpec((None, WIDTH)), training=training)
    else:
        network = keras_network("tf_keras")
    tf.saved_model.save(network, folder.name)
    return folder


def wrapped(kind, seed=0, **options):
    if kind == "function":
        return _function(seed, **options)
    if kind == "tf_keras":
        return cg.wrap(keras_network("tf_keras", seed), **options)
    loaded = tf.saved_model.load(_saved_once(kind).name)
    kernel = loaded.params["kernel"] if kind == "saved module" else loaded.variables[0]
    kernel.assign(normal(WIDTH, WIDTH, seed=seed))
    return cg.wrap(loaded, **options)


class Reference:
    """The network trained by a tape and plain SGD, as a model of the package that it comes from."""

    def __init__(self, kind):
        self.network = keras_network("tf_keras" if "tf_keras" in kind else "keras", rate=0.0)

    def step(self, X, dropped, dY, lr):
        """Return the output, with zeros where `dropped` has them, and the input's gradient."""
        x, weights = tf.constant(X), self.network.trainable_weights
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = self.network(x, training=True) * (dropped != 0) / (1 - RATE)
        dx, *grads = tape.gradient(y, [x, *weights], tf.constant(dY))
        for weight, grad in zip(weights, grads, strict=True):
            weight.assign_sub(lr * grad)
        return y.numpy(), dx.numpy()

    def assert_equals(self, model):
        found = model.get_params() | model.get_state()
        assert len(model.get_params()) == 3 and len(found) == 5
        endings = ("kernel", "gamma", "beta", "mean", "variance")
        for ending, expected in zip(endings, self.network.get_weights(), strict=True):
            (value,) = (value for name, value in found.items() if name.endswith(ending))
            np.testing.assert_allclose(value, expected, atol=2e-5, err_msg=ending)
