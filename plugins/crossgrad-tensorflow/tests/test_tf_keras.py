"""Keras 2, as the package tf_keras: as a guest, and refused as a host."""

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_equal
from support.processes import run_code
from support.tensorflow_guests import normal
from support.translation import assert_same

import crossgrad as cg

pytestmark = [pytest.mark.needs("tf_keras"), pytest.mark.filterwarnings("error::crossgrad.CrossgradWarning")]

X, TARGET = normal(8, 3, 4), normal(8, 2)


@pytest.fixture
def k2():
    import tf_keras

    tf_keras.utils.set_random_seed(0)
    return tf_keras


def functional(k2):
    layers, x = k2.layers, k2.Input((3, 4))
    frozen = layers.Dense(4, kernel_regularizer="l1", trainable=False)
    hidden = layers.Dense(4, kernel_constraint="non_neg", activity_regularizer="l2")(x) + frozen(x)
    cell = layers.SimpleRNNCell(3, dropout=0.25, recurrent_dropout=0.25, seed=1)
    hidden = layers.RNN(cell)(layers.BatchNormalization()(hidden))
    network = k2.Model(x, layers.Dense(2, kernel_regularizer="l2")(layers.Dropout(0.25, seed=2)(hidden)))
    network.add_loss(tf.reduce_mean(hidden**2))
    return network


def subclassed(k2):
    class Network(k2.Model):
        def __init__(self):
            super().__init__()
            self.blocks = [k2.layers.Dense(4, bias_regularizer="l2"), k2.layers.BatchNormalization()]
            self.noise, self.head = k2.layers.GaussianNoise(0.5, seed=1), k2.Sequential([k2.layers.Dense(2)])
            self.scale = tf.Variable(1.5, constraint=lambda scale: tf.minimum(scale, 1.0))
            self.blocks[1].trainable = False

        def call(self, x):
            for block in self.blocks:
                x = block(x)
            self.add_loss(tf.reduce_mean(x**2))
            return self.head(self.noise(x[:, 0])) * self.scale

    network = Network()
    network(X)
    return network


def step(model, optimizer):
    Y, backprop = model.begin_update(X)
    backprop(cg.mean_squared_error(Y, TARGET)[1])
    model.finish_update(optimizer)
    return Y


@pytest.mark.parametrize(("build", "optimizer"), [(functional, "shared"), (subclassed, "own")])
def test_training_equals_fit(k2, build, optimizer):
    """The twin draws from generators, as tf_keras can be told to, so both have the same masks."""
    network = build(k2)
    k2.backend.experimental.enable_tf_random_generator()
    try:
        twin = build(k2)
    finally:
        k2.backend.experimental.disable_tf_random_generator()
    twin.set_weights(network.get_weights())
    twin.compile(k2.optimizers.SGD(0.1, momentum=0.5), "mse", metrics=["mae"])
    twin.fit(X, TARGET, epochs=3, shuffle=False, verbose=0)

    own = (lambda _: k2.optimizers.SGD(0.1, momentum=0.5)) if optimizer == "own" else None
    model, shared = cg.wrap(network, optimizer=own, compile=True), cg.SGD(0.1, momentum=0.5)
    for _ in range(3):
        step(model, shared)
    for found, expected in zip(network.weights, twin.weights, strict=True):
        assert_allclose(found, expected, atol=1e-5, err_msg=found.name)

    # A model that has been fitted also holds an optimizer, metrics and counters, which are none of ours.
    fitted = cg.wrap(twin).copy()
    assert len(fitted.get_params()) + len(fitted.get_state()) == len(network.weights)
    assert_allclose(step(fitted, cg.SGD(0.1)), step(model, shared), atol=1e-5)


def test_names_are_those_of_keras_3(k2):
    import keras

    def names(package):
        inner = package.Sequential([package.layers.Dense(2), package.layers.BatchNormalization()])
        x = package.Input((4,))
        model = cg.wrap(package.Model(x, inner(x)))
        return list(model.get_params()), list(model.get_state())

    assert names(k2) == names(keras)


def test_freezing_follows_trainable_weights(k2):
    inner = k2.Sequential([k2.layers.Dense(3), k2.layers.Dense(3)])
    network = k2.Sequential([k2.layers.Flatten(), inner, k2.layers.Dense(2)])
    model = cg.wrap(network).initialize(X)
    first = inner.layers[0]
    for layer, trainable in [(first, False), (inner, False), (first, True), (inner, True)]:
        layer.trainable = trainable
        before = [(weight, weight.numpy()) for weight in network.weights]
        step(model, cg.SGD(0.1))
        moved = [weight.name for weight, old in before if (weight.numpy() != old).any()]
        assert moved == [weight.name for weight in network.trainable_weights]


def test_a_stateful_rnn_keeps_state_that_is_no_weight(k2):
    network = k2.Sequential([k2.Input((3, 4), batch_size=8), k2.layers.SimpleRNN(2, stateful=True)])
    model = cg.wrap(network)
    Y = step(model, cg.SGD(0.1, weight_decay=0.5))
    assert_equal(model.get_state(), {"layers.0.states.0": Y})


def test_a_normalization_follows_the_statistics_that_are_loaded(k2):
    saved, other = k2.layers.Normalization(), k2.layers.Normalization()
    saved.adapt(3 * X + 1)
    other.adapt(X)
    model = cg.wrap(other)
    model.predict(X)
    assert_allclose(model.from_bytes(cg.wrap(saved).to_bytes()).predict(X), saved(X), atol=1e-6)


def test_resizing_and_legacy_optimizers_are_refused(k2):
    model = cg.wrap(k2.layers.Dense(2), optimizer=lambda _: k2.optimizers.legacy.SGD()).initialize(X)
    with pytest.raises(cg.NotSupportedError, match="tf_keras"):
        model.resize_output(3)
    model.begin_update(X)[1](np.ones((8, 3, 2)))
    with pytest.raises(cg.ArgumentError, match=r"Use tf_keras\.optimizers\.SGD"):
        model.finish_update(cg.SGD(0.1))


def test_seeding_repeats_masks_and_the_model_itself_is_left_as_it_was(k2):
    layer = k2.layers.Dropout(0.5)
    config, model = layer.get_config(), cg.wrap(layer)
    masks = []
    for seed in (1, 2, 1):
        cg.seed(seed)
        masks.append(model.begin_update(X)[0])
    assert (masks[0] == masks[2]).all() and (masks[0] != masks[1]).any()
    assert layer.get_config() == config and not layer.weights


def test_its_own_mixed_policy_trains_and_ours_is_refused(k2):
    dense = k2.layers.Dense(2, use_bias=False, dtype="mixed_bfloat16", kernel_initializer="ones")
    model = cg.wrap(dense).initialize(X[0])
    for each in (model.copy(), model):
        each.begin_update(np.ones((3, 4), "f"))[1](np.ones((3, 2), "f"))
        each.finish_update(cg.SGD(0.25))
        assert_equal(each.get_params(), {"kernel": np.full((4, 2), 0.25, "f")})
    with pytest.raises(cg.NotSupportedError, match="set_global_policy"):
        cg.wrap(dense, mixed_precision=True)


@pytest.mark.needs("torch", "crossgrad_torch")
def test_its_own_mixed_policy_is_allowed_its_rounding_in_a_second_derivative(k2):
    import torch

    # The input, the weights and the output are float32, so only the policy tells of the rounding.
    dense = k2.layers.Dense(4, "tanh", use_bias=False, dtype="mixed_bfloat16")
    network = k2.Sequential([k2.Input((4,)), dense, k2.layers.Activation("linear", dtype="float32")])
    kernel = torch.tensor(dense.kernel.numpy())

    def second_derivative(function):
        x = torch.tensor(normal(8, 4), requires_grad=True)
        (first,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
        return torch.autograd.grad(first.sum(), x)[0].numpy()

    expected = second_derivative(lambda x: torch.tanh(x @ kernel))
    found = second_derivative(cg.embed(network, "torch"))
    assert_allclose(found, expected, atol=5e-2 * np.abs(expected).max())


@pytest.mark.needs("torch", "crossgrad_torch")
def test_convolutions_and_attention_translate(k2):
    layers, x = k2.layers, k2.Input((4, 4, 2))
    hidden = layers.Reshape((4, 3))(layers.BatchNormalization()(layers.Conv2D(3, 3, activation="swish")(x)))
    hidden = layers.LayerNormalization()(layers.MultiHeadAttention(2, 2, dropout=0.1)(hidden, hidden))
    model = cg.wrap(k2.Model(x, hidden))
    assert_same(cg.translate(model, "torch", normal(3, 4, 4, 2)), "torch", model, normal(5, 4, 4, 2))


HOSTING = """
import keras, numpy as np, pytest, tensorflow as tf
import crossgrad as cg

old, X = tf.keras, np.arange(8, dtype="f").reshape(2, 4)
assert old.Model.__module__.startswith("tf_keras")

class Holder(old.layers.Layer):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def call(self, x):
        return self.layer(x)

def under_a_tape(layer):
    with tf.GradientTape():
        Holder(layer)(X)

def fit(layer):
    network = old.Sequential([Holder(layer)])
    network.compile("sgd", "mse")
    network.fit(X, X[:, :1], verbose=0)

guest = cg.wrap(old.Sequential([old.Input((4,)), old.layers.Dense(1)]))
for layer in (cg.translate(guest, "tensorflow", X), cg.embed(guest, "tensorflow")):
    for use in (lambda layer: old.Sequential([layer]), lambda layer: layer(old.Input((4,))), under_a_tape):
        with pytest.raises(cg.NotSupportedError, match="Keras 3 layer, and a tf_keras"):
            use(layer)
    with pytest.raises(Exception, match="Keras 3 layer, and a tf_keras"):  # AutoGraph changes its class
        fit(layer)
    np.testing.assert_allclose(Holder(layer)(X), guest.predict(X), atol=1e-5)

# The way out that the error gives.
network, before = keras.Sequential([keras.Input((4,)), layer]), guest.predict(X)
network.compile("sgd", "mse")
network.fit(X, before + 1, verbose=0)
assert (guest.predict(X) > before).all()
"""


def test_as_a_host_it_gets_one_error():
    run_code(HOSTING, TF_USE_LEGACY_KERAS="1")
