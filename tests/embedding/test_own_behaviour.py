"""What real guests do by themselves: constraints, writes to their weights, losses and random draws.

`HostConformance` checks each host's part in these, so one host of each kind stands for the others here.
"""

import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import hosts
from support.host_users import USERS
from support.networks import dense, dense_weights, needing

import crossgrad as cg

WEIGHTS = dense_weights(4, 4, 0)
X, DY = np.random.default_rng(1).normal(size=(2, 6, 4)).astype("f")
every_host = pytest.mark.parametrize("host", [needing(host) for host in hosts.HOSTS])
linked_and_pure = pytest.mark.parametrize("host", [needing("torch"), needing("jax")])


def keras_dense(**options):
    import keras

    layer = keras.layers.Dense(4, "tanh", **options)
    layer.build((None, 4))
    layer.set_weights(WEIGHTS)
    return layer


def constrained():
    return keras_dense(kernel_constraint="non_neg")


def spectrally_normalized():
    import keras

    layer = keras.layers.SpectralNormalization(keras_dense())
    layer.build((None, 4))
    layer.vector_u.assign([[1.0, 0.5, -1.0, 2.0]])
    return layer


def regularized():
    import keras

    return keras_dense(kernel_regularizer=keras.regularizers.L2(0.5), activity_regularizer="l1")


@pytest.mark.needs("tensorflow")
@linked_and_pure
@pytest.mark.parametrize("make", [constrained, spectrally_normalized])
def test_constraints_and_writes_of_a_keras_guest_equal_keras(host, make):
    native, twin = make(), make()
    users = USERS[host](cg.embed(native, host)), USERS["tensorflow"](twin)
    for _ in range(3):
        for user in users:
            user.step(X, DY, 0.2, train=True)
        for found, expected in zip(native.get_weights(), twin.get_weights(), strict=True):
            assert_allclose(found, expected, atol=1e-5)
    assert_allclose(users[0].predict(X), users[1].predict(X), atol=1e-5)


@pytest.mark.needs("tensorflow")
@every_host
def test_loading_applies_no_constraint(host, tmp_path):
    user = USERS[host](cg.embed(constrained(), host))
    user.save(tmp_path, 0)
    user.step(X, DY, 0.2, train=True)
    user.load(tmp_path, 0)
    assert_array_equal(user.layer.model.get_params()["kernel"], WEIGHTS[0])


@pytest.mark.needs("torch")
@linked_and_pure
def test_a_maximum_norm_equals_torch(host):
    import torch

    class Lookup(torch.nn.Embedding):
        def forward(self, x):
            return x * super().forward(torch.tensor([0, 1, 1, 2, 4, 0]))

    native = Lookup(5, 4, max_norm=0.5)
    twin = copy.deepcopy(native)
    users = USERS[host](cg.embed(native, host)), USERS["torch"](twin)
    for _ in range(3):
        for user in users:
            user.step(X, DY, 0.2, train=True)
    assert_allclose(native.weight.detach(), twin.weight.detach(), atol=1e-5)


def losses_and_gradient_in_keras(factor):
    import tensorflow as tf

    twin = regularized()
    with tf.GradientTape() as tape:
        total = tf.reduce_sum(twin(tf.constant(X), training=True) * DY) + factor * sum(twin.losses)
    return float(sum(twin.losses)), tape.gradient(total, twin.kernel).numpy()


def losses_and_gradient(host, layer, factor):
    """Return `sum(losses)`, and the kernel's gradient of `sum(output * DY) + factor * sum(losses)`."""
    if host == "jax":
        import jax

        def total(params):
            (Y, losses), _ = layer.train(params, layer.state, jax.random.key(0), X)
            return (Y * DY).sum() + factor * sum(losses), sum(losses)

        grads, loss = jax.jit(jax.grad(total, has_aux=True))(layer.params)
        return loss, grads["kernel"]
    x, dY = cg.convert([X, DY], host, copy=True)
    ((layer(x) * dY).sum() + factor * sum(layer.losses)).backward()
    return sum(layer.losses).detach(), layer.kernel.grad


@pytest.mark.needs("tensorflow")
@linked_and_pure
@pytest.mark.parametrize("factor", [0.0, 0.25, 1024.0])
def test_losses_that_the_user_adds_count_as_much_as_they_are_told_to(host, factor):
    found = losses_and_gradient(host, cg.embed(regularized(), host, add_losses=False), factor)
    for value, expected in zip(cg.convert(found, "numpy"), losses_and_gradient_in_keras(factor), strict=True):
        assert_allclose(value, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.needs("tensorflow")
# A Keras host could also find a Keras guest's regularizers by itself, and count them twice.
@pytest.mark.parametrize("host", [needing("torch"), needing("jax"), needing("tensorflow")])
def test_by_default_losses_are_added_in_full_with_one_warning(host):
    user = USERS[host](cg.embed(regularized(), host))
    with pytest.warns(cg.CrossgradWarning, match="add_losses=False") as warned:
        user.step(X, DY, 1.0, train=True)
        stepped = user.layer.model.get_params()["kernel"]
        user.step(X, DY, 1.0, train=True)
    assert sum(each.category is cg.CrossgradWarning for each in warned) == 1
    assert_allclose(WEIGHTS[0] - stepped, losses_and_gradient_in_keras(1.0)[1], atol=1e-5)


@pytest.mark.needs("tensorflow", "torch")
def test_a_gradient_in_inference_mode_leaves_the_losses_out():
    import torch

    gradients = []
    for module in (cg.embed(regularized(), "torch").eval(), dense("torch", *WEIGHTS)):
        x = torch.tensor(X, requires_grad=True)
        gradients += torch.autograd.grad(module(x), x, torch.tensor(DY))
    assert_allclose(*gradients, atol=1e-5)


@pytest.mark.needs("tensorflow", "torch")
def test_losses_that_cannot_be_reached_are_refused():
    class Doubled(cg.Model):
        def predict(self, X):
            return 2 * super().predict(X)

    with pytest.raises(cg.NotSupportedError, match="overrides predict"):
        cg.embed(Doubled.wrap(regularized()), "torch", add_losses=False)


ROWS = np.arange(1, 65, dtype="f").reshape(16, 4)


@pytest.mark.needs("torch")
@pytest.mark.parametrize("guest", [needing("numpy"), needing("tensorflow")])
def test_the_hosts_generator_alone_decides_the_masks(guest):
    import torch

    def new_layer():
        if guest == "numpy":
            return cg.embed(cg.Dropout(0.5), "torch")
        import keras

        return cg.embed(keras.layers.Dropout(0.5), "torch")

    def masks(layer, seed):
        torch.manual_seed(seed)
        return torch.stack([layer(torch.tensor(ROWS)) for _ in range(2)]), torch.rand(3)

    used = new_layer()
    (first, second), after = masks(used, 0)
    assert (first != second).any() and (first != masks(used, 1)[0][0]).any()
    for layer in (used, new_layer()):
        again, after_again = masks(layer, 0)
        assert_array_equal(again, [first, second])
        assert_array_equal(after_again, after)


@pytest.mark.needs("torch")
@pytest.mark.parametrize("guest", [needing("numpy"), needing("tensorflow"), needing("jax"), needing("torch")])
def test_a_guest_that_draws_nothing_leaves_the_hosts_generator_alone(guest):
    import torch

    layer, before = cg.embed(dense(guest, *WEIGHTS), "torch"), torch.get_rng_state()
    layer(torch.tensor(ROWS))
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.needs("mxnet", "torch")
def test_the_pass_that_shows_gluon_that_a_guest_draws_is_undone():
    import torch

    native = torch.nn.Sequential(torch.nn.BatchNorm1d(4), torch.nn.Dropout(0.5))
    USERS["mxnet"](cg.embed(native, "mxnet")).step(ROWS, ROWS, 0.1, train=True)
    assert native[0].num_batches_tracked == 1
    assert_allclose(native[0].running_mean, 0.1 * np.arange(31, 35), rtol=1e-5)


@pytest.mark.needs("jax")
@pytest.mark.parametrize("inner_host", [needing("torch"), needing("thinc"), needing("tensorflow")])
def test_a_jax_call_leaves_a_model_that_is_embedded_in_its_guest_alone(inner_host):
    import jax

    inner = cg.Linear(4, n_in=4)
    kernel, before = inner.native, inner.get_params()["weight"]
    f = cg.embed(cg.embed(inner, inner_host), "jax")
    params = jax.tree.map(lambda weight: 3 * weight, f.params)
    dX = jax.grad(lambda x: (f(params, x) * DY).sum())(X)
    assert_allclose(dX, DY @ (3 * before), atol=1e-5)
    assert_array_equal(kernel.params["weight"], before)


@pytest.mark.needs("torch", "tensorflow")
def test_a_regularizer_counts_once_under_loss_scaling_and_accumulation():
    import keras
    import torch

    native = keras_dense(kernel_regularizer=keras.regularizers.L2(0.5))
    layer, scaler = cg.embed(native, "torch", add_losses=False), torch.amp.GradScaler("cpu")
    for _ in range(4):
        loss = layer(torch.zeros(2, 4)).sum() + sum(layer.losses)
        scaler.scale(loss / 4).backward()
    scaler.step(torch.optim.SGD(layer.parameters(), 0.25))
    assert_allclose(native.kernel.numpy(), 0.75 * WEIGHTS[0], rtol=1e-6)
