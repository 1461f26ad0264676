"""A model that recomputes a function in its backward pass has the gradients of one that does not."""

import contextlib
import importlib

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose
from support.tensorflow_guests import normal, reloaded

import crossgrad as cg

X, DY = normal(16, 8), normal(16, 8, seed=1)
both_modes = pytest.mark.parametrize("compile", [False, True], ids=["eager", "traced"])


def dense(module=keras):
    return module.layers.Dense(
        8, "tanh", kernel_initializer=module.initializers.Constant(normal(8, 8).tolist())
    )


def plainly(function):
    return function


class Block(keras.Layer):
    """Its layers are told the mode by Keras, and not by an argument. One dropout layer draws three times."""

    def __init__(self, recompute, **options):
        super().__init__(**options)
        self.recompute = recompute
        self.dense, self.dropout = dense(), keras.layers.Dropout(0.5, seed=1)
        self.norm = keras.layers.BatchNormalization()

    def build(self, shape):
        self.dense.build(shape)
        self.norm.build(shape)

    def inner(self, x):
        return self.dropout(self.norm(self.dense(x)))

    def outer(self, x):
        return self.dropout(self.recompute(self.inner)(x)) + keras.random.dropout(x, 0.5)

    def call(self, x):
        return self.dropout(self.recompute(self.outer)(x))


def passes(native, **options):
    """Return the outputs and gradients of two passes, both of which start before either has ended."""
    model = cg.wrap(native, **options).initialize(X)
    cg.seed(0)
    started = [model.begin_update(X) for _ in range(2)]
    d_inputs = [backprop(DY) for _, backprop in started]
    later, _ = model.begin_update(X)
    return [*(Y for Y, _ in started), later, *d_inputs, *model.get_grads().values()]


def assert_same(found, expected, tolerance=1e-4):
    assert not np.allclose(expected[0], expected[1])
    for one, other in zip(found, expected, strict=True):
        assert_allclose(one, other, atol=tolerance * np.abs(other).max())


@both_modes
@pytest.mark.parametrize("recompute", [keras.remat, tf.recompute_grad])
def test_nested_functions_keep_their_masks_and_mode(recompute, compile):
    assert_same(passes(Block(recompute), compile=compile), passes(Block(plainly), compile=compile))


@both_modes
def test_a_function_is_recomputed_in_the_same_precision(compile):
    options = {"compile": compile, "mixed_precision": "bfloat16"}
    assert_same(passes(Block(keras.remat), **options), passes(Block(plainly), **options), tolerance=5e-2)


def test_a_model_made_in_a_remat_scope():
    def network(scope):
        with scope:
            return keras.Sequential([keras.Input((8,)), dense(), keras.layers.Dropout(0.5, seed=1)])

    found = passes(network(keras.RematScope("full")), compile=False)
    assert_same(found, passes(network(contextlib.nullcontext()), compile=False))


@pytest.mark.needs("tf_keras")
@both_modes
def test_a_tf_keras_layer_keeps_its_masks(compile):
    tf_keras = importlib.import_module("tf_keras")

    class Old(tf_keras.layers.Layer):
        def __init__(self, recompute):
            super().__init__()
            self.recompute, self.dense, self.dropout = (
                recompute,
                dense(tf_keras),
                tf_keras.layers.Dropout(0.5),
            )

        def build(self, shape):
            self.dense.build(shape)

        def call(self, x, training=None):
            return self.recompute(lambda x: self.dropout(self.dense(x), training=training))(x)

    assert_same(passes(Old(tf.recompute_grad), compile=compile), passes(Old(plainly), compile=compile))


class Traced(tf.Module):
    def __init__(self, recompute):
        self.recompute = recompute
        self.weight, self.generator = tf.Variable(normal(8, 8)), tf.random.Generator.from_seed(1)

    @tf.function
    def __call__(self, x):
        return self.recompute(lambda x: tf.sin(x @ self.weight))(x + self.generator.normal(tf.shape(x)))


@both_modes
def test_a_modules_own_traced_function_trains_and_can_still_be_exported(compile):
    native = Traced(tf.recompute_grad)
    assert_same(passes(native, compile=compile), passes(Traced(plainly), compile=compile))
    native(X)  # only a function that has been traced is exported
    assert_allclose(reloaded(native)(X), native(X), atol=1e-5)


def faint_noise(x):
    return tf.sin(x + tf.random.normal(tf.shape(x), stddev=0.01))


def assert_refused(function, compile):
    model = cg.wrap(lambda x: function(x), framework="tensorflow", compile=compile)
    model.begin_update(X)  # once seeded, a forward and a backward graph draw alike while they stay in step
    _, backprop = model.begin_update(X)
    with pytest.raises(cg.CrossgradError, match="gave another result"):
        backprop(DY)


@both_modes
@pytest.mark.parametrize("draw", [lambda x: tf.nn.dropout(x, 0.5), faint_noise], ids=["dropout", "noise"])
def test_draws_with_hidden_state_are_refused(draw, compile):
    assert_refused(tf.recompute_grad(draw), compile)


def recomputed_dropout(x):
    return tf.recompute_grad(lambda x: keras.random.dropout(x, 0.5))(x)


@both_modes
def test_draws_in_the_models_own_graph_are_refused(compile):
    assert_refused(tf.function(recomputed_dropout), compile)


def test_draws_under_xla_give_nan():
    compiled = tf.function(recomputed_dropout, jit_compile=True)
    model = cg.wrap(lambda x: compiled(x), framework="tensorflow")
    assert np.isnan(model.begin_update(X)[1](DY)).any()


@both_modes
def test_results_that_are_not_finite_are_no_difference(compile):
    def masked(x):
        return tf.where(x > 0, 2 * x, -np.inf)

    model = cg.wrap(lambda x: tf.recompute_grad(masked)(x), framework="tensorflow", compile=compile)
    assert_allclose(model.begin_update(X)[1](DY), 2 * DY * (X > 0))


@pytest.mark.needs("torch")
def test_a_host_gets_the_same_gradient_twice():
    import torch

    def gradients(recompute):
        layer = cg.embed(cg.wrap(Block(recompute)).initialize(X), "torch")
        torch.manual_seed(0)
        x = torch.tensor(X, requires_grad=True)
        loss = (layer(x) * torch.tensor(DY)).sum()
        return [torch.autograd.grad(loss, x, retain_graph=True)[0] for _ in range(2)]

    assert_allclose(gradients(keras.remat), gradients(plainly), atol=1e-3)
