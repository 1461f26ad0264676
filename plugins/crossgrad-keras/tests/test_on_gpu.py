"""A Keras host on a GPU, against Keras's own layer."""

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.devices import on_device
from support.networks import dense, dense_values, dense_weights

import crossgrad as cg


@pytest.mark.needs("torch", "jax")
def test_fit_trains_a_guest_on_the_gpu(gpu):
    weights, X = dense_weights(4, 3, seed=0), np.random.default_rng(1).normal(size=(8, 4)).astype("f")
    guest, twin = on_device(dense("torch", *weights), gpu), dense("tensorflow", *weights)
    for layer in (cg.embed(guest, "keras"), twin):
        net = keras.Sequential([keras.Input((4,)), layer])
        net.compile(keras.optimizers.SGD(0.1), "mse")
        net.fit(X, X[:, :3], batch_size=4, shuffle=False, verbose=0)
    assert guest.device == gpu
    for found, expected in zip(dense_values("torch", guest.get_params()), twin.get_weights(), strict=True):
        assert_allclose(found, expected, atol=1e-4)
