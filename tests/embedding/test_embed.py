"""Every guest in every host, trained by the host's own optimizer, against a one-framework twin."""

import gc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import hosts
from support.networks import as_model, dense, dense_values, dense_weights

import crossgrad as cg

GUESTS = ["numpy", *hosts.HOSTS]
LR = 0.3
BEFORE, MIDDLE, AFTER = dense_weights(3, 4, 0), dense_weights(4, 4, 1), dense_weights(4, 2, 2)
_rng = np.random.default_rng(3)
BATCHES = [(_rng.normal(size=(6, 3)).astype("f"), _rng.normal(size=(6, 2)).astype("f")) for _ in range(3)]
HIDDEN = _rng.normal(size=(5, 4)).astype("f")


def case(host, *guests):
    modules = {host, *guests, *(["optax"] if host == "jax" else [])} - {"numpy"}
    name = f"{'+'.join(guests)}-in-{host}" if guests else host
    return pytest.param(host, *guests, marks=pytest.mark.needs(*modules), id=name)


def cases(guests, hosts=hosts.HOSTS):
    # No NumPy suits both MXNet and Thinc.
    return [case(h, g) for h in hosts for g in guests if {h, g} != {"mxnet", "thinc"}]


every_host = pytest.mark.parametrize("host", [case(host) for host in hosts.HOSTS])
stateful_hosts = pytest.mark.parametrize("host", [case(host) for host in hosts.HOSTS if host != "jax"])


def twin(middles, order):
    """Train the whole network in NumPy, by hand. `order` says which of `middles` runs when."""
    layers = [[each.astype("d") for each in pair] for pair in (BEFORE, *middles, AFTER)]
    path = [layers[0], *(layers[1 + index] for index in order), layers[-1]]
    losses = []
    for X, Y in BATCHES:
        values = [X]
        for weight, bias in path:
            values.append(np.tanh(values[-1] @ weight + bias))
        losses.append(np.mean((values[-1] - Y) ** 2))
        grad, steps = 2 * (values[-1] - Y) / Y.size, []
        for (weight, bias), x, y in reversed(list(zip(path, values, values[1:], strict=False))):
            grad = grad * (1 - y * y)
            steps += [(weight, x.T @ grad), (bias, grad.sum(0))]
            grad = grad @ weight.T
        for array, step in steps:
            array -= LR * step
    return losses, layers[0] + layers[-1], layers[1:-1]


def close(actual, expected):
    for a, b in zip(actual, expected, strict=True):
        assert_allclose(a, b, rtol=1e-4, atol=1e-5)


def train(host, model, calls=1):
    return hosts.train(host, model, BEFORE, AFTER, BATCHES, LR, calls)


@pytest.mark.parametrize(("host", "guest"), cases(GUESTS))
def test_a_guest_called_twice_trains_as_its_twin(host, guest):
    model = as_model(dense(guest, *MIDDLE))
    losses, outer, layer = train(host, model, calls=2)
    twin_losses, twin_outer, (middle,) = twin([MIDDLE], [0, 0])
    close([losses, *outer], [twin_losses, *twin_outer])
    close(dense_values(guest, model.get_params()), middle)
    assert layer.model is model
    close([hosts.predict(host, layer, HIDDEN)], [np.tanh(HIDDEN @ middle[0] + middle[1])])


@every_host
@pytest.mark.needs("torch", "jax")
def test_a_mixed_chain_with_a_repeated_layer_trains_as_its_twin(host):
    middles = [MIDDLE, dense_weights(4, 4, 5), dense_weights(4, 4, 6)]
    names = ["torch", "jax", "numpy"]
    parts = [as_model(dense(name, *pair)) for name, pair in zip(names, middles, strict=True)]
    losses, outer, _ = train(host, cg.chain(*parts, parts[0]))
    twin_losses, twin_outer, trained = twin(middles, [0, 1, 2, 0])
    close([losses, *outer], [twin_losses, *twin_outer])
    for name, part, expected in zip(names, parts, trained, strict=True):
        close(dense_values(name, part.get_params()), expected)


@pytest.mark.parametrize(("host", "middle"), cases(["torch", "tensorflow", "mxnet", "thinc"]))
def test_an_embedded_layer_is_a_guest_of_another_host(host, middle):
    inner = dense("numpy", *MIDDLE)
    losses, outer, _ = train(host, cg.embed(inner, middle))
    twin_losses, twin_outer, (expected,) = twin([MIDDLE], [0])
    close([losses, *outer], [twin_losses, *twin_outer])
    close(dense_values("numpy", inner.get_params()), expected)


@stateful_hosts
@pytest.mark.needs("jax")
def test_the_last_step_outlives_the_host_layer(host, tmp_path):
    model = dense("jax", *MIDDLE)
    layer = weakref.ref(train(host, model)[2])
    if host == "mxnet":
        import mxnet

        mxnet.nd.waitall()
    gc.collect()
    assert layer() is None or host == "tensorflow"  # which keeps its traced callbacks
    model.to_disk(tmp_path / "model")
    loaded = dense("jax", *dense_weights(4, 4, 9)).from_disk(tmp_path / "model")
    close(dense_values("jax", loaded.get_params()), twin([MIDDLE], [0])[2][0])


@pytest.mark.parametrize("host", [case("tensorflow"), case("mxnet"), case("thinc")])
@pytest.mark.needs("torch")
def test_two_hosts_share_one_model(host):
    model = dense("numpy", *MIDDLE)
    in_torch = cg.embed(model, "torch")
    other = train(host, model)[2]
    close([hosts.predict("torch", in_torch, HIDDEN)], [hosts.predict(host, other, HIDDEN)])
    close([in_torch.weight.detach().T], twin([MIDDLE], [0])[2][0][:1])
    in_torch.bias.data += 1
    close([hosts.predict(host, other, HIDDEN)], [hosts.predict("torch", in_torch, HIDDEN)])


@every_host
@pytest.mark.needs("torch")
def test_ties_frozen_and_scalar_weights_train_as_in_torch(host):
    import torch

    class Odd(torch.nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.a, self.b = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
            self.b.weight = self.a.weight
            self.a.bias.requires_grad_(False)
            self.scale = torch.nn.Parameter(torch.tensor(0.7))
            self.unused = torch.nn.Parameter(torch.ones(2))

        def forward(self, x):
            return self.b(self.a(x).tanh()) * self.scale

    native, expected = Odd(), Odd()
    twin_losses, _ = hosts._train_torch(expected, BEFORE, AFTER, BATCHES, LR, 1)
    close([train(host, native)[0]], [twin_losses])
    close(native.state_dict().values(), expected.state_dict().values())


def normalizer(framework):
    if framework == "torch":
        import torch

        return torch.nn.BatchNorm1d(4, momentum=0.1)
    if framework == "tensorflow":
        import keras

        return keras.Sequential([keras.Input((4,)), keras.layers.BatchNormalization(momentum=0.9)])
    if framework == "jax":
        from flax import nnx

        return nnx.BatchNorm(4, momentum=0.9, rngs=nnx.Rngs(0))
    from crossgrad_mxnet import import_mxnet

    block = import_mxnet().gluon.nn.BatchNorm(in_channels=4)
    block.initialize()
    return block


@pytest.mark.parametrize(
    ("host", "guest"),
    [
        # MXNet moves its statistics in the backward pass, which every host must allow for.
        *cases(["mxnet"]),
        *cases(["torch", "tensorflow"], ["torch", "tensorflow", "jax"]),
        *(pytest.param(*c.values, marks=[*c.marks, pytest.mark.needs("flax")], id=c.id)
          for c in cases(["jax"], ["torch", "tensorflow", "jax"])),
    ],
)  # fmt: skip
def test_statistics_move_once_a_step(host, guest):
    model, alone = cg.wrap(normalizer(guest)), cg.wrap(normalizer(guest))
    layer = train(host, model)[2]
    whole, optimizer = cg.chain(dense("numpy", *BEFORE), alone, dense("numpy", *AFTER)), cg.SGD(LR)
    for X, Y in BATCHES:
        output, backprop = whole.begin_update(X)
        backprop(2 * (output - Y) / Y.size)
        whole.finish_update(optimizer)
    close([hosts.predict(host, layer, HIDDEN)], [alone.predict(HIDDEN)])
    close(model.get_state().values(), alone.get_state().values())
    close(model.get_params().values(), alone.get_params().values())


@pytest.mark.parametrize("host", [case("tensorflow"), case("jax")])
@pytest.mark.needs("torch")
def test_a_guest_called_twice_in_one_graph_is_not_replayed(host):
    import torch

    modes = []

    class Counted(torch.nn.Linear):
        def forward(self, x):
            if x.std() > 0:  # not a dummy batch
                modes.append(self.training)
            return super().forward(x)

    layer = train(host, Counted(4, 4), calls=2)[2]
    hosts.predict(host, layer, HIDDEN)
    assert modes == [True] * 2 * len(BATCHES) + [False]


def test_a_host_must_be_a_framework_that_can_embed():
    with pytest.raises(cg.NotSupportedError, match="numpy plugin cannot host"):
        cg.embed(cg.Relu(), "numpy")
    with pytest.raises(cg.ArgumentTypeError, match="framework's name"):
        cg.embed(cg.Relu(), np)
    with pytest.raises(cg.CrossgradError, match="torch"):
        cg.embed(cg.Relu(), "troch")


def dropout(framework):
    if framework == "torch":
        import torch

        return torch.nn.Dropout(0.5)
    if framework == "tensorflow":
        import keras

        return keras.layers.Dropout(0.5)
    if framework == "thinc":
        import thinc.api

        return thinc.api.Dropout(0.5)
    from crossgrad_mxnet import import_mxnet

    return import_mxnet().gluon.nn.Dropout(0.5)


@pytest.mark.parametrize(("host", "guest"), cases(["torch", "tensorflow", "mxnet", "thinc"], ["jax"]))
def test_a_key_decides_the_mask_of_both_passes_and_of_a_replay(host, guest):
    import jax

    ones = np.ones((5, 40), "f")
    f = cg.embed(cg.wrap(dropout(guest)).initialize(ones), host)

    @jax.jit
    def masks(key):
        output, pull = jax.vjp(lambda x: f.train(f.params, f.state, key, x)[0], ones)
        return output, pull(ones)[0], pull(2 * ones)[0] / 2

    first, other, again = (masks(jax.random.key(seed)) for seed in (1, 2, 1))
    for mask in (*first, *again):
        assert_array_equal(mask, first[0])
    assert 0.3 < np.mean(first[0] != other[0]) < 0.7
