"""TensorFlow vectorises by copying operations, and the copies must keep their derivatives."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import crossgrad as cg

pytestmark = pytest.mark.needs("tensorflow", "torch")

X, WEIGHT = (np.random.default_rng(0).normal(size=(rows, 2)).astype("f") for rows in (6, 2))


def jacobian(function, x):
    import tensorflow as tf

    with tf.GradientTape() as tape:
        tape.watch(x)
        y = function(x)
    return tape.batch_jacobian(y, x)


def jacobian_of_a_function(function, x):
    import tensorflow as tf

    return jacobian(tf.function(function, autograph=False), x)


def hessian(function, x):
    import tensorflow as tf

    def slope(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = function(x)
        return tape.gradient(y, x)

    return jacobian(slope, x)


def mapped(function, x):
    import tensorflow as tf

    return tf.vectorized_map(function, x[:, None], warn=False)


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("term", [jacobian, jacobian_of_a_function, hessian, mapped])
def test_the_gradient_of_a_vectorised_term(term, traced):
    import tensorflow as tf

    def gradients(function, weight):
        def step(x):
            with tf.GradientTape() as tape:
                tape.watch(x)
                loss = term(function, x) ** 2
            return tape.gradient(loss, [x, weight])

        return (tf.function(step, autograph=False) if traced else step)(tf.constant(X))

    model = cg.wrap(
        lambda p, x: (x @ p["weight"]).tanh(), framework="torch", params={"weight": WEIGHT.copy()}
    )
    layer, weight = cg.embed(model, "tensorflow"), tf.Variable(WEIGHT)
    found = gradients(layer, layer.embedded["weight"].value)
    for ours, twins in zip(found, gradients(lambda x: tf.tanh(x @ weight), weight), strict=True):
        assert_allclose(ours, twins, rtol=1e-4, atol=1e-6)
