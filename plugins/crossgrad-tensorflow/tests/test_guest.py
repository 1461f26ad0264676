"""What a TensorFlow model offers to a host."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

import crossgrad as cg
from crossgrad.embedding import Guest
from crossgrad.plugin import Spec, Wanted
from crossgrad_tensorflow._handle.hooks import constrain, swap_variables
from crossgrad_tensorflow._passes import hooks as passes
from crossgrad_tensorflow._random import get_random_state, reseed

X = np.sin(np.arange(32, dtype="f")).reshape(8, 4)
FLOAT = np.dtype("f")
ONE_ARGUMENT = Guest.flatten([X], {})[1].as_call(False)
both_modes = pytest.mark.parametrize("compile", [False, True], ids=["eager", "traced"])


def handle_of(native, **options):
    (handle,) = Guest(cg.wrap(native, framework="tensorflow", **options), "tensorflow").handles
    return handle


def forward(handle, *, train=False):
    wanted = Wanted((True,), weights=True)
    (y,), _, residuals = passes.forward(handle, [tf.constant(X)], ONE_ARGUMENT, train, wanted, None)
    return y, residuals


def shapes_of(handle, shape, *, train=False):
    return passes.trace_shapes(handle, [Spec(shape, FLOAT)], ONE_ARGUMENT, train, None)


def sequential(*layers):
    return keras.Sequential([keras.Input((4,)), *layers])


class AddsLoss(keras.Layer):
    def call(self, x):
        self.add_loss(tf.reduce_mean(x**4))
        return x


@both_modes
@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize("scale", [0.0, 2.5])
def test_the_own_loss_and_its_gradient_equal_keras(compile, train, scale):
    native = sequential(keras.layers.Dense(3, kernel_regularizer="l2", activity_regularizer="l1"), AddsLoss())
    x = tf.constant(X)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = native(x, training=train)
        loss = sum(native.losses)
        total = tf.reduce_sum(y) + scale * loss
    expected = tape.gradient(total, [x, native.weights[0]])

    handle = handle_of(native, compile=compile)
    y, residuals = forward(handle, train=train)
    assert_allclose(passes.own_loss(residuals), loss, rtol=1e-5)
    (of_x,), of_weights = passes.backward(handle, residuals, [tf.ones_like(y)], scale, False)
    assert_allclose(of_x, expected[0], atol=1e-5)
    assert_allclose(of_weights["layers.0.kernel"], expected[1], atol=1e-5)
    assert passes.own_loss(forward(handle_of(tf.sin, compile=compile))[1]) is None


@both_modes
def test_a_loss_that_does_not_count_cannot_spoil_a_gradient(compile):
    dense = keras.layers.Dense(1, bias_regularizer=lambda bias: tf.reduce_sum(tf.sqrt(bias)))
    handle = handle_of(sequential(dense), compile=compile)
    y, residuals = forward(handle)
    assert_array_equal(
        passes.backward(handle, residuals, [tf.ones_like(y)], 0.0, False)[1]["layers.0.bias"], [8]
    )


def test_constraints_are_computed_and_not_written():
    native = sequential(keras.layers.Dense(8, kernel_constraint="non_neg"))
    native.weights[0].assign(X.T)
    found = constrain(handle_of(native), ["layers.0.kernel", "layers.0.bias"])
    assert list(found) == ["layers.0.kernel"]
    assert_array_equal(found["layers.0.kernel"], np.maximum(X.T, 0))
    assert_array_equal(native.weights[0], X.T)


@both_modes
def test_a_pass_on_swapped_variables_writes_what_keras_writes(compile):
    def spectral():
        return sequential(keras.layers.SpectralNormalization(keras.layers.Dense(3)))

    native, twin = spectral(), spectral()
    handle, own = handle_of(native, compile=compile), native.get_weights()
    theirs = handle_of(twin).variables()
    values = {name: tf.constant(each.numpy()) for name, each in (theirs.params | theirs.state).items()}
    before = swap_variables(handle, values)
    assert_allclose(forward(handle, train=True)[0], twin(X, training=True), atol=1e-5)
    after = swap_variables(handle, before)
    for name, variable in (theirs.params | theirs.state).items():
        assert_allclose(after[name], variable, atol=1e-5)
        assert (after[name] is values[name]) == name.endswith("bias")
    np.testing.assert_equal(native.get_weights(), own)
    (written,) = shapes_of(handle, (None, 4), train=True).written
    assert written.endswith("kernel") and written in theirs.params
    assert not shapes_of(handle, (None, 4)).written


def test_a_normalization_follows_swapped_statistics_and_keeps_its_trace():
    norm = keras.layers.Normalization()
    norm.adapt(X)
    handle = handle_of(norm, compile=True)
    expected = forward(handle)[0]
    mean = tf.constant(norm.adapt_mean.numpy())
    swap_variables(handle, {"adapt_mean": mean})
    forward(handle)
    assert len(handle.traces) == 1
    swap_variables(handle, {"adapt_mean": mean + 1})
    assert_allclose(forward(handle)[0], expected - 1 / X.std(0), atol=1e-5)


def test_finding_shapes_changes_nothing():
    class Remembers(keras.Layer):
        def build(self, shape):
            self.seen = []

        def call(self, x):
            self.seen.append(x.shape[0])
            return x + keras.random.normal(())

    native = sequential(keras.layers.BatchNormalization(), keras.layers.Dropout(0.5), Remembers())
    handle = handle_of(native)

    def everything():
        return native.get_weights(), get_random_state(handle), list(native.layers[2].seen), len(handle.traces)

    before = everything()
    assert shapes_of(handle, (None, 4), train=True).outputs == [Spec((None, 4), FLOAT)]
    np.testing.assert_equal(everything(), before)


def test_shapes_need_no_values_and_lose_no_fixed_length():
    assert shapes_of(handle_of(tf.linalg.cholesky), (None, 3, 3)).outputs == [Spec((None, 3, 3), FLOAT)]
    flat = cg.embed(
        cg.wrap(lambda x: tf.reshape(x, [tf.shape(x)[0], -1]), framework="tensorflow"), "tensorflow"
    )
    assert flat(keras.Input((3, 5))).shape == (None, 15)


def test_a_model_that_hides_some_draws_still_takes_a_seed_for_the_rest():
    handle = handle_of(lambda x: keras.random.normal(tf.shape(x)) + 0 * tf.random.normal(()))
    forward(handle)
    outputs = []
    for seed in (1, 2, 1):
        with pytest.raises(cg.NotSupportedError, match="cannot be repeated"):
            reseed(handle, seed)
        outputs.append(forward(handle)[0])
    assert_array_equal(outputs[0], outputs[2])
    assert not np.allclose(outputs[0], outputs[1])


def test_kerass_other_objects_need_no_further_plugin():
    loss = cg.wrap(keras.losses.MeanSquaredError(), framework="tensorflow")
    assert loss.predict((np.zeros((2, 3), "f"), np.full((2, 3), 2, "f"))) == 4
    assert not cg.plugin.is_array(keras.Input((3,)))
