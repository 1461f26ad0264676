"""Steps, edits and replays that come between the two halves of something else."""

import copy
import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import hosts
from support.host_users import USERS
from support.networks import needing

import crossgrad as cg

X, DY = np.random.default_rng(1).normal(size=(2, 6, 4)).astype("f")
ONE = np.ones((1, 1), "f")
LINKED_HOSTS = [host for host in hosts.HOSTS if host != "jax"]


def prepare_step(host, layer, *, momentum=0.0):
    """Return a function that takes the gradient of the layer's sum at `ONE`, and one that steps by 1/4."""
    if host == "torch":
        import torch

        optimizer = torch.optim.SGD(layer.parameters(), 0.25, momentum)

        def backward():
            optimizer.zero_grad()
            layer(torch.tensor(ONE)).sum().backward()

        return backward, optimizer.step
    if host == "tensorflow":
        import keras
        import tensorflow as tf

        optimizer, grads = keras.optimizers.SGD(0.25, momentum), []

        def gradient():
            with tf.GradientTape() as tape:
                Y = layer(tf.constant(ONE), training=True)
            return tape.gradient(Y, layer.trainable_weights)

        return (
            lambda: grads.append(tf.function(gradient)()),
            lambda: optimizer.apply(grads.pop(), layer.trainable_weights),
        )
    if host == "mxnet":
        import mxnet as mx

        options = {"learning_rate": 0.25, "momentum": momentum}
        trainer = mx.gluon.Trainer(layer.collect_params(), "sgd", options)

        def backward():
            with mx.autograd.record():
                Y = layer(mx.nd.array(ONE))
            Y.backward()
            mx.nd.waitall()

        return backward, lambda: trainer.step(1)
    import thinc.api

    optimizer = thinc.api.Adam(0.25) if momentum else thinc.api.SGD(0.25, L2=0.0, grad_clip=0.0)
    return lambda: layer.begin_update(ONE)[1](ONE), lambda: layer.finish_update(optimizer)


def pairs_of_hosts():
    for pair in itertools.permutations(LINKED_HOSTS, 2):
        if set(pair) != {"mxnet", "thinc"}:  # no NumPy suits them together
            yield pytest.param(*pair, marks=pytest.mark.needs(*pair))


@pytest.mark.needs("torch")
@pytest.mark.parametrize(("first", "second"), list(pairs_of_hosts()))
@pytest.mark.parametrize("kind", ["function", "native module"])
def test_steps_of_two_hosts_both_count_with_no_call_between(first, second, kind):
    import torch

    if kind == "function":
        guest = cg.wrap(lambda p, x: x * p["weight"], framework="torch", params={"weight": ONE})
    else:
        guest = torch.nn.Linear(1, 1, bias=False)
        guest.weight.data.fill_(1)
    layers = [cg.embed(guest, host) for host in (first, second)]
    backwards, steps = zip(*map(prepare_step, (first, second), layers), strict=True)
    for action in (*backwards, *steps):
        action()
    for layer in layers:
        assert_allclose(layer.model.get_params()["weight"], 0.5)


@pytest.mark.needs("torch")
@pytest.mark.parametrize("host", [needing(host) for host in LINKED_HOSTS])
def test_momentum_does_not_move_a_weight_that_is_frozen_after_embedding(host):
    import torch

    native = torch.nn.Linear(1, 1)
    backward, step = prepare_step(host, layer := cg.embed(native, host), momentum=0.9)
    backward(), step()
    native.weight.requires_grad_(False)
    before = layer.model.get_params()
    backward(), step()
    after = layer.model.get_params()
    assert after["weight"] == before["weight"]
    assert after["bias"] < before["bias"]


@pytest.mark.needs("torch", "tensorflow")
def test_a_graph_refuses_a_weight_that_has_thawed_since_it_was_traced():
    import tensorflow as tf
    import torch

    native = torch.nn.Linear(4, 4)
    layer = cg.embed(native, "tensorflow")
    native.weight.requires_grad_(False)
    run = tf.function(lambda: layer(X, training=True))
    run()
    native.weight.requires_grad_(True)
    with pytest.raises(tf.errors.OpError, match=r"'weight' .* was frozen when this graph was traced"):
        run()


@pytest.mark.needs("torch", "tensorflow")
def test_a_weight_that_thaws_gets_its_constraint():
    import keras

    native = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros", kernel_constraint="non_neg")
    native.build((None, 1))
    native.trainable = False
    layer = cg.embed(native, "torch").requires_grad_(True)
    native.trainable = True
    for action in prepare_step("torch", layer):
        action()
    assert native.kernel.numpy() == 0


@pytest.mark.needs("torch")
def test_two_guests_that_share_a_weight_train_as_in_torch():
    import torch

    twin = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    twin[1].weight = twin[0].weight
    net = torch.nn.Sequential(*(cg.embed(part, "torch") for part in copy.deepcopy(twin)))
    for each, _ in itertools.product((net, twin), range(3)):
        USERS["torch"](each).step(X, DY, 0.1, train=True)
    assert_allclose(net[1].weight.detach(), twin[1].weight.detach(), atol=1e-6)


@pytest.mark.needs("torch", "tensorflow")
@pytest.mark.parametrize("wraps_once", [True, False])
def test_statistics_of_a_module_that_is_twice_in_one_graph_equal_torch(wraps_once):
    import keras
    import tensorflow as tf
    import torch

    native, twin = torch.nn.BatchNorm1d(4), torch.nn.BatchNorm1d(4)
    guest = cg.wrap(native) if wraps_once else native
    first, second = cg.embed(guest, "tensorflow"), cg.embed(guest, "tensorflow")
    optimizer, weights = keras.optimizers.SGD(0.1), first.trainable_weights
    optimizer.build(weights)

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            Y = second(first(X, training=True), training=True)
        optimizer.apply(tape.gradient(Y, weights, tf.constant(DY)), weights)

    for _ in range(3):
        step()
        USERS["torch"](torch.nn.Sequential(twin, twin)).step(X, DY, 0.1, train=True)
    for name, expected in twin.state_dict().items():
        assert_allclose(native.state_dict()[name], expected, atol=1e-5)


@pytest.mark.needs("torch", "tensorflow")
def test_keras_gets_and_sets_weights_over_a_write_to_the_native_model():
    import torch

    native = torch.nn.BatchNorm1d(4)
    layer = cg.embed(native, "tensorflow")
    saved, expected = layer.get_weights(), copy.deepcopy(native.state_dict())

    def write_natively():
        native(torch.tensor(X))
        native.weight.data += 1

    write_natively()
    layer.set_weights(saved)
    for name, value in native.state_dict().items():
        assert_array_equal(value, expected[name])
    write_natively()
    for found, value in zip(layer.get_weights(), native.state_dict().values(), strict=True):
        assert_array_equal(found, value)


@pytest.mark.needs("torch", "mxnet")
def test_gluons_set_data_replaces_a_write_to_the_native_model():
    import torch

    native = torch.nn.LayerNorm(4)
    layer = cg.embed(native, "mxnet")
    weight = layer.collect_params()[layer.prefix + "weight"]
    native.weight.data += 1
    weight.set_data(weight.data().copy())
    assert_array_equal(layer.model.get_params()["weight"], 1)


@pytest.mark.needs("torch", "tensorflow")
def test_weights_of_two_layers_that_come_to_overlap_are_refused():
    import torch

    first, second = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
    user = USERS["tensorflow"](cg.embed(cg.chain(first, second), "tensorflow"))
    user.step(X, DY, 0.1, train=True)
    second.weight.data = first.weight.data
    with pytest.raises(cg.NotSupportedError, match="separate objects in the same memory"):
        user.step(X, DY, 0.1, train=True)


@pytest.mark.needs("torch")
def test_the_mode_of_a_part_of_a_torch_host_is_not_ignored_in_silence():
    import torch

    layer = cg.embed(torch.nn.Sequential(torch.nn.BatchNorm1d(4)), "torch")
    layer.get_submodule("0").eval()
    with pytest.warns(cg.CrossgradWarning, match="on the part '0' .* has no effect"):
        layer(torch.tensor(X))


# Replays


@pytest.mark.needs("torch")
def test_a_replay_does_not_repeat_a_write_to_a_shared_weight():
    import torch

    class WithTeacher(torch.nn.LayerNorm):
        def forward(self, x):
            self.bias.data.lerp_(self.weight.data, 0.5)
            return x * self.weight

    native = WithTeacher(4)
    loss = cg.embed(native, "torch")(torch.tensor(X)).sum()
    loss.backward(retain_graph=True)
    loss.backward()
    assert_array_equal(native.bias.detach(), 0.5)


@pytest.mark.needs("torch", "tensorflow")
def test_a_replay_starts_from_a_weight_as_it_was_before_the_pass_wrote_to_it():
    import keras
    import torch

    class Doubling(keras.layers.Dense):
        def call(self, x):
            self.kernel.assign(2 * self.kernel)
            return super().call(x)

    native = Doubling(1, kernel_initializer="ones")
    native.build((None, 1))
    x = torch.tensor(ONE, requires_grad=True)
    y = cg.embed(native, "torch")(x)
    assert [torch.autograd.grad(y, x, retain_graph=True)[0].item() for _ in range(3)] == [2, 2, 2]
    assert native.kernel.numpy() == 2


@pytest.mark.needs("torch", "tensorflow")
@pytest.mark.parametrize("is_used_between", [False, True])
def test_a_replay_is_refused_after_a_native_edit_that_changes_one_output(is_used_between):
    import keras
    import torch

    native = keras.layers.Dense(2000)
    native.build((None, 1))
    layer = cg.embed(cg.wrap(native, compile=False), "torch")  # a compiled guest needs no replay
    loss = layer(torch.tensor(ONE)).sum()
    loss.backward(retain_graph=True)
    native.kernel.value.scatter_nd_add([[0, 1]], [5.0])
    if is_used_between:
        layer(torch.tensor(ONE))
    with pytest.raises(cg.StateError, match="changed between its forward and backward pass"):
        loss.backward()


@pytest.mark.needs("torch", "tensorflow")
def test_a_replay_in_a_graph_sees_a_native_edit_that_changes_one_output():
    import tensorflow as tf
    import torch

    native = torch.nn.Linear(1, 2000)
    layer = cg.embed(native, "tensorflow")

    @tf.function
    def gradient_twice(x):
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(x)
            Y = layer(x)
        return tape.gradient(Y, x), tape.gradient(Y, x)

    gradient_twice(tf.constant(ONE))
    native.weight.data[1] += 5
    assert_allclose(gradient_twice(tf.constant(ONE)), native.weight.sum().item(), atol=1e-3)


def recomputed_exponential(host, layer):
    """Return `exp(layer(X))` in inference mode and the gradient of its sum, under checkpointing."""
    if host == "torch":
        import torch.utils.checkpoint

        x = torch.tensor(X, requires_grad=True)
        layer.eval()
        y = torch.utils.checkpoint.checkpoint(lambda x: layer(x).exp(), x, use_reentrant=False)
        return y.detach(), *torch.autograd.grad(y.sum(), x)
    if host == "tensorflow":
        import tensorflow as tf

        with tf.GradientTape() as tape:
            tape.watch(x := tf.constant(X))
            y = tf.recompute_grad(lambda x: tf.exp(layer(x)))(x)
        return y, tape.gradient(y, x)
    import jax

    y, pull = jax.vjp(jax.checkpoint(lambda x: jax.numpy.exp(layer({}, x))), X)
    return y, *pull(np.ones_like(X))


@pytest.mark.needs("tensorflow")
@pytest.mark.parametrize("host", [needing(host) for host in ("torch", "tensorflow", "jax")])
def test_checkpointing_refuses_draws_in_inference_mode_and_nothing_else(host):
    import keras

    assert_allclose(*recomputed_exponential(host, cg.embed(keras.layers.Dropout(0.5), host)), rtol=1e-6)
    noisy = cg.wrap(lambda x: x + keras.random.normal(X.shape), framework="tensorflow")
    with pytest.raises(Exception, match="draws random numbers"):
        recomputed_exponential(host, cg.embed(noisy, host))
