"""torch as a host: shared storage, casts, checkpointing, forward mode and the optimizer's hooks."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support.networks import dense, dense_weights, needing
from support.processes import run_code
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import crossgrad as cg

X = torch.linspace(-1, 2, 24).reshape(6, 4).sin()
WEIGHTS = dense_weights(4, 4, 0)


def train(module, x=X, steps=3, optimizer=torch.optim.SGD):
    optimizer = optimizer(module.parameters(), 0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        module(x).sin().sum().backward()
        optimizer.step()
    return module


def test_a_torch_guest_and_a_built_in_one_are_not_copied():
    native, built_in = nn.Linear(4, 4), cg.Linear(4, n_in=4)
    layer = train(cg.embed(cg.chain(native, built_in), "torch"))
    assert layer.get_parameter("0.weight").data_ptr() == native.weight.data_ptr()
    assert layer.get_parameter("1.weight").data_ptr() == built_in.native.params["weight"].ctypes.data


def test_sharing_survives_new_storage_on_either_side():
    native = nn.Linear(4, 4)
    layer, twin = cg.embed(native, "torch"), copy.deepcopy(native)
    for side in (native, layer):
        for module in (side, twin):
            module.weight.data = module.weight.data * 2
            module.share_memory()
        train(layer), train(twin)
        assert_close(native.state_dict(), twin.state_dict())
        assert layer.weight.data_ptr() == native.weight.data_ptr()


@pytest.mark.needs("tensorflow")
@pytest.mark.slow
def test_optimizers_have_a_hook_only_while_a_layer_needs_one():
    # The hooks belong to the process, so layers of other tests would count too.
    run_code(
        """
        import gc, keras, torch, crossgrad as cg
        from torch.optim import optimizer

        def count_hooks():
            gc.collect()
            return len(optimizer._global_optimizer_post_hooks)

        def train(layer):
            layer(torch.ones(6, 4)).sum().backward()
            torch.optim.SGD(layer.parameters(), 0.1).step()
            return layer

        shared = train(cg.embed(torch.nn.Linear(4, 4), "torch"))
        assert count_hooks() == 0
        copied = train(cg.embed(keras.Sequential([keras.Input((4,)), keras.layers.Dense(4)]), "torch"))
        assert count_hooks() == 1
        del copied
        train(shared)
        assert count_hooks() == 0
        """
    )


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_cast_reaches_a_guest_that_shares_its_storage(dtype):
    native = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    twin = copy.deepcopy(native).to(dtype)
    net = nn.Sequential(cg.embed(native, "torch")).to(dtype)
    train(net, X.to(dtype)), train(twin, X.to(dtype))
    assert_close(native.state_dict(), twin.state_dict())
    assert_close(net(X.to(dtype)), twin(X.to(dtype)))


@pytest.mark.parametrize("guest", [needing("jax"), needing("tensorflow")])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_other_guests_keep_their_dtype_and_follow_the_cast_weights(guest, dtype):
    layer, twin = cg.embed(dense(guest, *WEIGHTS), "torch").to(dtype), dense("torch", *WEIGHTS).to(dtype)
    train(layer, X.to(dtype)), train(twin, X.to(dtype))
    tolerance = 1e-5 if dtype is torch.float64 else 0.05
    assert_close(layer(X.to(dtype)), twin(X.to(dtype)), atol=tolerance, rtol=0)
    for name, value in layer.model.get_params().items():
        assert layer.get_parameter(name).dtype is dtype
        assert_close(torch.tensor(value), layer.get_parameter(name).detach().float())


def dropout(framework):
    if framework == "tensorflow":
        import keras

        return keras.layers.Dropout(0.5)
    return nn.Dropout(0.5) if framework == "torch" else cg.Dropout(0.5)


@pytest.mark.parametrize("guest", [needing("torch"), needing("numpy"), needing("tensorflow")])
@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_around_dropout_equals_the_plain_call(guest, reentrant):
    layer = cg.embed(dropout(guest), "torch")

    def block(x):
        return layer(layer(x).exp()).square()

    results = []
    for run in (block, lambda x: checkpoint(block, x, use_reentrant=reentrant)):
        torch.manual_seed(0)
        x = X.clone().requires_grad_()
        y = run(x)
        y.sum().backward()
        results.append((y, x.grad, torch.rand(3)))
    assert_close(*results)
    assert 0 < (y == 0).sum() < y.numel()


@pytest.mark.needs("tensorflow")
def test_checkpointing_is_refused_around_draws_that_no_seed_decides():
    import tensorflow as tf

    layer = cg.embed(cg.wrap(lambda x: tf.nn.dropout(x, 0.5), framework="tensorflow"), "torch")
    y = checkpoint(lambda x: layer(x).square(), X.clone().requires_grad_(), use_reentrant=False)
    with pytest.raises(cg.NotSupportedError, match="outside the checkpointed block"):
        y.sum().backward()


@pytest.mark.parametrize("guest", [needing("torch"), needing("jax")])
def test_a_forward_derivative_counts_the_layer_with_or_without_a_graph(guest):
    triple = cg.embed(cg.wrap(lambda x: 3 * x, framework=guest), "torch")
    layer, twin = cg.embed(dense(guest, *WEIGHTS), "torch"), dense("torch", *WEIGHTS)
    for grad_mode in (torch.no_grad, torch.enable_grad):
        with grad_mode(), forward_ad.dual_level():
            x = forward_ad.make_dual(X, X.cos())
            assert_close(forward_ad.unpack_dual(x + triple(x)).tangent, 4 * X.cos())
            assert_close(*(forward_ad.unpack_dual(x + module(x)).tangent for module in (layer, twin)))


@pytest.mark.parametrize("optimizer", [torch.optim.SparseAdam, torch.optim.SGD])
def test_a_sparse_embedding_trains_as_native(optimizer):
    native = nn.Embedding(7, 3, sparse=True)
    twin = copy.deepcopy(native)
    for module in (cg.embed(native, "torch"), twin):
        steps = optimizer(module.parameters(), 0.1)
        for ids in ([0, 2, 2], [5, 1], [2, 6]):
            steps.zero_grad()
            module(torch.tensor(ids)).sin().sum().backward()
            steps.step()
    assert_close(native.weight, twin.weight)


@pytest.mark.parametrize("with_output", [False, True])
def test_a_sparse_embedding_trains_as_native_under_a_gradient_penalty(with_output):
    class Scaled(nn.Embedding):
        def forward(self, ids, x):
            return (super().forward(ids) * x).sin()

    native = Scaled(7, 3, sparse=True)
    twin = copy.deepcopy(native)
    for module in (cg.embed(native, "torch"), twin):
        steps = torch.optim.SparseAdam(module.parameters(), 0.1)
        for ids in ([0, 2, 2], [5, 1], [2, 6]):
            steps.zero_grad()
            x = torch.full((len(ids), 3), 0.5, requires_grad=True)
            total = module(torch.tensor(ids), x).sum()
            penalty = torch.autograd.grad(total, x, create_graph=True)[0].square().sum()
            (penalty + total if with_output else penalty).backward()
            steps.step()
    assert_close(native.weight, twin.weight, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["training", "losses", "model"])
def test_a_weight_may_have_the_name_of_an_attribute(name):
    guest = cg.wrap(lambda params, x: x * params[name], framework="torch", params={name: torch.ones(4)})
    layer = cg.embed(guest, "torch").eval().train()
    layer(X).sum().backward()
    assert_close(dict(layer.named_parameters())[name].grad, X.sum(0))


@pytest.mark.parametrize("guest", [needing("torch"), needing("jax"), needing("tensorflow")])
def test_one_thread_predicts_while_another_trains(guest):
    layer = cg.embed(dense(guest, *WEIGHTS), "torch")
    with ThreadPoolExecutor(1) as thread:
        training = thread.submit(train, layer, 0.1 * X, steps=300)
        while not training.done():
            with torch.no_grad():
                layer(X)
    assert_close(training.result()(X), train(dense("torch", *WEIGHTS), 0.1 * X, 300)(X), atol=1e-3, rtol=0)


@pytest.mark.parametrize("guest", [needing("torch"), needing("jax")])
def test_reset_to_guest_fills_parameters_that_were_only_allocated(guest):
    layer = cg.embed(dense(guest, *WEIGHTS), "torch").to("meta")
    with pytest.raises(cg.StateError, match="reset_to_guest"):
        layer(X)
    layer.to_empty(device="cpu")
    for weight in layer.parameters():
        weight.data.fill_(np.nan)
    layer.reset_to_guest()
    assert_close(train(layer)(X), train(dense("torch", *WEIGHTS))(X))
