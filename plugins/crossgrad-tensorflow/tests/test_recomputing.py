"""A model that asks for a function to be recomputed has the gradients of one that does not."""

import contextlib
import importlib

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose
from support.processes import run_code
from support.tensorflow_guests import normal, reloaded

import crossgrad as cg

pytestmark = pytest.mark.filterwarnings("ignore:.*no memory is saved", "error:.*cannot be traced")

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
def test_mixed_precision(compile):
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


def input_gradient(function, compile):
    """Return the output and the input's gradient in the second pass, which may be the first traced one."""
    model = cg.wrap(lambda x: function(x), framework="tensorflow", compile=compile)
    model.begin_update(X)
    Y, backprop = model.begin_update(X)
    return Y, backprop(DY)


def closing_over(x):
    tripled = 3 * x
    return tf.recompute_grad(lambda y: y * tripled)(x)


def by_keyword(x):
    return keras.remat(lambda y, factor: y * factor)(x, factor=3 * x)


class Decorated:
    @tf.recompute_grad
    def times(self, x, factor):
        return x * factor


def as_method(x):
    return Decorated().times(x, factor=3 * x)


@both_modes
@pytest.mark.parametrize("function", [closing_over, by_keyword, as_method])
def test_every_tensor_that_the_function_uses_gets_its_gradient(function, compile):
    assert_allclose(input_gradient(function, compile)[1], 6 * X * DY, rtol=1e-5)


@both_modes
@pytest.mark.parametrize("nesting", [plainly, tf.function], ids=["alone", "nested"])
def test_a_function_that_was_traced_and_differentiated_before(nesting, compile):
    inner, x = tf.function(closing_over), tf.constant(X)
    function = nesting(lambda x: inner(x))
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = function(x)
    tape.gradient(y, x)
    assert_allclose(input_gradient(function, compile)[1], 6 * X * DY, rtol=1e-5)


@both_modes
def test_attention_with_a_keyword_in_a_remat_scope(compile):
    class Attending(keras.Layer):
        def __init__(self, scope):
            super().__init__()
            initializer = keras.initializers.GlorotUniform(seed=1)
            with scope:
                self.attention = keras.layers.MultiHeadAttention(2, 4, kernel_initializer=initializer)
            self.attention.build((1, *X.shape), (1, *X.shape))

        def call(self, x):
            return self.attention(x[None], value=x[None])[0]

    def gradient(scope):
        return cg.wrap(Attending(scope), compile=compile).begin_update(X)[1](DY)

    assert_allclose(gradient(keras.RematScope("full")), gradient(contextlib.nullcontext()), atol=1e-5)


@both_modes
def test_losses_in_the_function_have_gradients(compile):
    class Penalized(keras.Layer):
        def __init__(self):
            super().__init__()
            self.penalty = keras.layers.Identity(activity_regularizer=lambda y: tf.reduce_sum(y) * len(X))

        def inner(self, x):
            self.add_loss(tf.reduce_sum(x * x))
            return 2 * self.penalty(x)

        def call(self, x):
            return keras.remat(self.inner)(x)

    found = cg.wrap(Penalized(), compile=compile).initialize(X).begin_update(X)[1](DY)
    assert_allclose(found, 2 * DY + 2 * X + 1, atol=1e-5)


@both_modes
@pytest.mark.parametrize(
    ("dropout", "nesting"),
    [
        (tf.nn.dropout, plainly),
        (keras.random.dropout, tf.function),
        (keras.random.dropout, tf.function(jit_compile=True)),
    ],
    ids=["hidden state", "own graph", "xla"],
)
def test_any_dropout_keeps_its_mask_beside_large_values(dropout, nesting, compile):
    is_kept = np.arange(8) < 7
    masked = tf.recompute_grad(lambda x: tf.where(is_kept, dropout(x, 0.5), -1e9))
    Y, dX = input_gradient(nesting(lambda x: masked(x)), compile)
    assert_allclose(dX, 2 * DY * (is_kept & (Y != 0)))


@both_modes
def test_statistics_move_once(compile):
    def moved(recompute):
        native = Block(recompute)
        cg.wrap(native, compile=compile).initialize(X).begin_update(X)[1](DY)
        return native.norm.moving_mean.numpy()

    assert_allclose(moved(keras.remat), moved(plainly), atol=1e-6)


@pytest.mark.filterwarnings("error::crossgrad.CrossgradWarning")
def test_an_eager_pass_warns_that_no_memory_is_saved_and_native_calls_still_recompute():
    runs = []
    function = tf.recompute_grad(lambda x: runs.append(None) or tf.sin(x))
    model = cg.wrap(lambda x: function(x), framework="tensorflow", compile=False)
    model.predict(X)
    with pytest.warns(cg.CrossgradWarning, match="no memory is saved"):
        model.begin_update(X)
    runs.clear()
    x = tf.constant(X)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = function(x)
    tape.gradient(y, x)
    assert len(runs) == 2


@pytest.mark.filterwarnings("error::crossgrad.CrossgradWarning")
def test_a_traced_pass_repeats_no_python_and_no_draw():
    factors = iter([2.0, 3.0])
    masked = tf.recompute_grad(lambda x: tf.exp(tf.nn.dropout(x, 0.5) * next(factors)) + 1)
    Y, backprop = cg.wrap(lambda x: masked(x), framework="tensorflow", compile=True).begin_update(X)
    assert_allclose(backprop(DY), 4 * DY * (Y - 1) * (Y != 2), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("uses_tape", [True, False])
def test_a_custom_gradient_may_differentiate_a_tensor_of_the_function(uses_tape):
    @tf.custom_gradient
    def sine(x):
        def gradient(dy):
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = tf.sin(x)
            return tape.gradient(y, x, dy) if uses_tape else tf.gradients(y, x, dy)[0]

        return tf.sin(x), gradient

    _, dX = input_gradient(tf.recompute_grad(lambda x: x + sine(2 * x)), compile=True)
    assert_allclose(dX, DY * (1 + 2 * np.cos(2 * X)), atol=1e-5)


def test_fractional_pooling_keeps_its_regions():
    @tf.recompute_grad
    def pooled(x):
        return 2 * tf.nn.fractional_max_pool(3 * x[None, :, :, None], [1, 1.4, 1.4, 1])[0][0, :, :, 0]

    model = cg.wrap(lambda x: pooled(x), framework="tensorflow", compile=True)
    for _ in range(5):
        Y, backprop = model.begin_update(X)
        assert_allclose((backprop(Y) * X).sum(), (Y * Y).sum(), rtol=1e-4)  # as for any linear map


def test_a_traced_pass_needs_less_memory():
    run_code("""
        import os, resource, sys
        if child := os.fork():  # this process has inherited the test run's peak, and its child has not
            sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        import keras, numpy as np, crossgrad as cg

        class Network(keras.Layer):
            def __init__(self, recompute):
                super().__init__()
                self.recompute = recompute
                dense = [keras.layers.Dense(32, "tanh") for _ in range(8)]
                self.block = keras.Sequential([keras.Input((32,)), *dense])

            def call(self, x):
                for _ in range(12):
                    x = self.recompute(self.block)(x)
                return x

        def peak_after(recompute, rows):
            X = np.ones((rows, 32), "f")
            cg.wrap(Network(recompute)).initialize(X[:1]).begin_update(X)[1](X)
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

        start = peak_after(keras.remat, 1)
        with_remat = peak_after(keras.remat, 2**15) - start
        without = peak_after(lambda function: function, 2**15) - start
        assert with_remat < without / 2, (with_remat, without)
    """)


@pytest.mark.needs("torch")
def test_a_host_gets_a_second_derivative():
    import torch

    layer = cg.embed(cg.wrap(closing_over, framework="tensorflow"), "torch")
    x = torch.tensor(X, requires_grad=True)
    (first,) = torch.autograd.grad(layer(x).sum(), x, create_graph=True)
    assert_allclose(torch.autograd.grad(first, x, torch.tensor(DY))[0], 6 * DY, rtol=1e-5)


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
