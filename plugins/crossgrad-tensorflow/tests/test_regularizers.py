"""A weight's regularizer counts once in a pass, and an activity loss counts for each call, as in Keras."""

import importlib

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose
from support.tensorflow_guests import normal, reloaded

import crossgrad as cg

X = normal(5, 3)
needs_tf_keras = pytest.mark.needs("tf_keras")


def regularized(package="keras"):
    module = importlib.import_module(package)
    return module.layers.Dense(
        3,
        "tanh",
        use_bias=False,
        kernel_initializer=module.initializers.Constant(normal(3, 3).tolist()),
        kernel_regularizer=module.regularizers.L2(0.5),
        activity_regularizer=module.regularizers.L2(0.25),
    )


def used_twice_natively(package="keras"):
    """Return the own loss of a model that runs the layer twice, and the gradient of that plus its output."""
    module, layer = importlib.import_module(package), regularized(package)
    x = module.Input((3,))
    network = module.Model(x, layer(layer(x)))
    with tf.GradientTape() as tape:
        total = tf.reduce_sum(network(X, training=True))
        loss = sum(network.losses)
        total += loss
    return loss, tape.gradient(total, network.trainable_weights)[0]


def assert_gradient(model, expected):
    for _ in range(2):  # the first pass builds the layer, and the second is traced
        model.clear_grads()
        model.begin_update(X)[1](np.ones_like(X))
        (found,) = model.get_grads().values()
        assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("package", ["keras", pytest.param("tf_keras", marks=needs_tf_keras)])
@pytest.mark.parametrize("sharing", ["one wrapper", "two wrappers", "two models"])
def test_a_layer_twice_in_a_chain(package, sharing):
    layer = regularized(package)
    first = second = cg.wrap(layer)
    if sharing != "one wrapper":
        in_model = importlib.import_module(package).Sequential([layer])
        second = cg.wrap(in_model if sharing == "two models" else layer)
    assert_gradient(cg.chain(first, second), used_twice_natively(package)[1])


@needs_tf_keras
def test_a_saved_model_twice_in_a_chain():
    import tf_keras

    model = cg.wrap(reloaded(tf_keras.Sequential([tf_keras.Input((3,)), regularized("tf_keras")])))
    assert_gradient(cg.chain(model, model), used_twice_natively("tf_keras")[1])


@pytest.mark.needs("crossgrad_isolate")
@pytest.mark.slow
def test_an_isolated_layer_twice_in_a_chain(tmp_path, monkeypatch):
    from crossgrad_isolate import isolate

    monkeypatch.chdir(tmp_path)
    keras.Sequential([keras.Input((3,)), regularized()]).save("net.keras")
    with isolate("keras.saving:load_model", kwargs={"filepath": "net.keras"}) as model:
        assert_gradient(cg.chain(model, model), used_twice_natively()[1])


@pytest.mark.needs("torch", "crossgrad_torch")
@pytest.mark.filterwarnings("ignore:The embedded .* has losses of its own")
@pytest.mark.parametrize("add_losses", [True, False])
def test_an_embedded_chain_with_a_layer_twice(add_losses):
    import torch

    guest = cg.wrap(regularized()).initialize(X)
    layer = cg.embed(cg.chain(guest, guest), "torch", add_losses=add_losses)
    loss, gradient = used_twice_natively()
    total = layer(torch.tensor(X)).sum()
    if not add_losses:
        assert_allclose(sum(layer.losses).item(), loss, rtol=1e-5)
        total = total + sum(layer.losses)
    total.backward()
    (weight,) = layer.parameters()
    assert_allclose(weight.grad, gradient, atol=1e-5)
