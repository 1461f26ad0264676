"""A model under `keras.remat` has the outputs, gradients and state of one that recomputes nothing."""

import contextlib

import keras
import numpy as np
import pytest
from keras import layers, ops
from numpy.testing import assert_allclose

import crossgrad as cg

BACKEND = keras.backend.backend()
X, DY = np.random.default_rng(0).normal(size=(2, 16, 8)).astype("float32")

pytestmark = pytest.mark.filterwarnings("ignore:.*no memory is saved")
each_mode = pytest.mark.parametrize("compile", [False, True] if BACKEND == "jax" else [False])


def plainly(function):
    return function


def dense(**options):
    return layers.Dense(8, "tanh", kernel_initializer=keras.initializers.GlorotUniform(seed=1), **options)


class Block(keras.Layer):
    """Its layers are told the mode by Keras, and not by an argument. One dropout layer draws three times."""

    def __init__(self, remat, regularizer="l2"):
        super().__init__()
        self.remat = remat
        self.dense, self.dropout = dense(activity_regularizer=regularizer), layers.Dropout(0.5, seed=1)
        self.norm = layers.BatchNormalization()

    def inner(self, x, shift):
        return self.dropout(self.norm(self.dense(x))) * shift

    def outer(self, x):
        return self.dropout(self.remat(self.inner)(x, shift=ops.sin(x)))

    def call(self, x):
        return self.dropout(self.remat(self.outer)(x)) + sum(self.dense.losses)

    def compute_output_shape(self, shape):
        return shape

    def build(self, shape):
        self.dense.build(shape)
        self.norm.build(shape)


def passes(native, **options):
    """Return all that comes of two passes, both of which start before either has ended, and of an update."""
    model = cg.wrap(native, **options).initialize(X)
    started = [model.begin_update(X) for _ in range(2)]
    found = [*(Y for Y, _ in started), *(backprop(DY) for _, backprop in started)]
    found += [np.array(grad) for grad in model.get_grads().values()]
    model.finish_update(cg.SGD(0.01))
    return [*found, model.predict(X), model.begin_update(X)[0], *model.get_state().values()]


def assert_same(found, expected, tolerance=1e-4):
    for one, other in zip(found, expected, strict=True):
        assert_allclose(one, other, atol=tolerance * np.abs(other).max())


@each_mode
def test_nested_functions_keep_their_masks_mode_state_and_losses(compile):
    assert_same(passes(Block(keras.remat), compile=compile), passes(Block(plainly), compile=compile))


def test_mixed_precision():
    found, expected = (passes(Block(remat), mixed_precision="bfloat16") for remat in (keras.remat, plainly))
    assert_same(found, expected, tolerance=5e-2)


@each_mode
def test_a_model_made_in_a_remat_scope_and_built_by_its_first_call(compile):
    class Network(keras.Layer):
        def __init__(self, scope):
            with scope:
                super().__init__()
                self.dense = dense()
            # Outside the scope, since on JAX Keras 3.15 would trace its argument `training`.
            self.dropout = layers.Dropout(0.5, seed=1)

        def call(self, x):
            return self.dropout(self.dropout(self.dense(x)))

    found = passes(Network(keras.RematScope("full")), compile=compile)
    assert_same(found, passes(Network(contextlib.nullcontext()), compile=compile))


@each_mode
def test_a_function_that_is_kept_sees_the_present_weights(compile):
    class Keeping(keras.Layer):
        def __init__(self, remat):
            super().__init__()
            self.dense = dense()
            self.dense.build(X.shape)
            self.function = remat(self.inner)
            self(X)

        def inner(self, x):
            return self.dense(x)

        def call(self, x):
            return self.function(x)

    assert_same(passes(Keeping(keras.remat), compile=compile), passes(Keeping(plainly), compile=compile))


def test_a_host_gets_a_second_derivative():
    def second_derivative(remat):
        layer = cg.embed(cg.wrap(Block(remat, regularizer=None)).initialize(X), BACKEND)
        if BACKEND == "torch":
            import torch

            torch.manual_seed(0)
            x = torch.tensor(X, requires_grad=True)
            (first,) = torch.autograd.grad(layer(x), x, torch.tensor(DY), create_graph=True)
            return torch.autograd.grad(first.square().sum(), x)[0].numpy()
        import jax

        def loss(x):
            return (layer.train(layer.params, layer.state, jax.random.key(0), x)[0] * DY).sum()

        return jax.grad(lambda x: (jax.grad(loss)(x) ** 2).sum())(X)

    assert_same([second_derivative(keras.remat)], [second_derivative(plainly)])


def test_training_warns_if_no_memory_is_saved(recwarn):
    model = cg.wrap(Block(keras.remat)).initialize(X)
    model.predict(X)
    assert not any("no memory is saved" in str(each.message) for each in recwarn)
    model.begin_update(X)
    assert any("no memory is saved" in str(each.message) for each in recwarn) == (BACKEND == "torch")
