"""An isolated model beside the same model in this process."""

import functools
import importlib

import numpy as np
import pytest

import crossgrad as cg
from crossgrad.plugin import flatten
from crossgrad.testing._base import sample, step

with_torch = pytest.mark.needs("torch")


@pytest.fixture
def twins(remote, request):
    """Returns a model in the worker and one here, with the same weights."""
    if request.node.get_closest_marker("needs"):
        import torch

        # As in the worker, since the last bits of a sum depend on it.
        request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
        torch.set_num_threads(1)

    def build(factory, X=None, **kwargs):
        module, _, name = factory.partition(":")
        plain = getattr(importlib.import_module(module), name)(**kwargs)
        plain = (plain if isinstance(plain, cg.Model) else cg.wrap(plain)).initialize(X)
        isolated = remote(factory, **kwargs).initialize(X)
        isolated.set_params(plain.get_params())
        return isolated, plain

    return build


def assert_same(isolated, plain, tolerance=0):
    found, expected = (model.get_params() | model.get_state() for model in (isolated, plain))
    assert list(found) == list(expected)
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, rtol=0, atol=tolerance, err_msg=name)


def train(model, optimizer, steps=3):
    for t in range(steps):
        step(model, optimizer, sample(8, 4, seed=t))


@pytest.mark.parametrize(
    ("factory", "X"),
    [
        ("plain_guests:mlp", sample(8, 4)),
        ("plain_guests:branching", sample(8, 4)),
        ("plain_guests:subclassed", sample(8, 4)),
        ("plain_guests:text_reader", ["some text", "and a little more"]),
        pytest.param("torch_guests:tied_chain", sample(8, 4), marks=with_torch),
        pytest.param("torch_guests:renormalizing", np.array([0, 3, 3]), marks=with_torch),
    ],
    ids=["chain", "branches", "subclass", "converter", "tied weights", "forward changes a weight"],
)
def test_it_trains_as_without_isolation(twins, factory, X):
    isolated, plain = twins(factory, X)
    optimizer = cg.SGD(0.05, momentum=0.9, weight_decay=0.1)
    for _ in range(3):
        (Y, backprop), (expected, plain_backprop) = isolated.begin_update(X), plain.begin_update(X)
        np.testing.assert_allclose(Y, expected, atol=1e-5)
        dX, expected_dX = backprop(Y), plain_backprop(Y)
        for grad, expected in zip(flatten(dX)[0], flatten(expected_dX)[0], strict=True):
            np.testing.assert_allclose(grad, expected, atol=1e-5)
        isolated.finish_update(optimizer)
        plain.finish_update(optimizer)
    assert_same(isolated, plain, 1e-5)
    np.testing.assert_allclose(isolated.predict(X), plain.predict(X), atol=1e-5)


def test_clipping_spans_the_whole_chain(twins):
    isolated, plain = twins("plain_guests:mlp", sample(8, 4))
    head = cg.Linear(2, n_in=3)
    models = cg.chain(isolated, head), cg.chain(plain, head.copy())
    for model in models:
        train(model, cg.SGD(1.0, max_grad_norm=0.01))
    assert_same(*models, 1e-7)


def test_an_isolated_layer_is_a_branch_like_any_other(twins):
    isolated, plain = twins("plain_guests:mlp", sample(8, 4))
    head = cg.Linear(1, n_in=4)
    models = cg.residual(cg.concatenate(isolated, head)), cg.residual(cg.concatenate(plain, head.copy()))
    for model in models:
        train(model, cg.SGD(1.0, max_grad_norm=0.01))
    assert_same(*models, 1e-7)


def test_widths_are_inferred_across_the_boundary(remote):
    model = cg.chain(cg.Linear(n_in=2), remote("plain_guests:linear", n_in=7), cg.Linear(3, n_in=5))
    assert [value.shape for value in model.initialize().get_params().values()][::2] == [
        (7, 2),
        (5, 7),
        (3, 5),
    ]
    lazy = cg.chain(cg.Linear(4, n_in=2), remote("plain_guests:mlp", n_out=None))
    params = lazy.initialize(Y=np.array([0, 5])).get_params()
    assert (params["1.0.weight"].shape, params["1.3.weight"].shape) == ((5, 4), (6, 5))


def test_a_chain_resizes(twins):
    isolated, plain = twins("plain_guests:mlp", sample(8, 4))
    Y = isolated.resize_output(6).predict(sample(8, 4))
    assert Y.shape == (8, 6)
    np.testing.assert_allclose(Y[:, :3], plain.predict(sample(8, 4)), atol=1e-6)


@pytest.mark.parametrize("saver", ["isolated", "plain"])
@pytest.mark.parametrize(
    ("factory", "kwargs"),
    [
        ("plain_guests:mlp", {"rate": 0.3}),
        ("plain_guests:own_format", {}),
        pytest.param("torch_guests:network", {}, marks=with_torch),
        pytest.param("torch_guests:network", {"native_optimizer": True}, marks=with_torch),
        pytest.param("torch_guests:chained", {"native_optimizer": True}, marks=with_torch),
    ],
    ids=["chain", "own format", "torch", "native optimizer", "chain with a native optimizer"],
)
def test_a_checkpoint_resumes_exactly_on_the_other_side(twins, factory, kwargs, saver):
    first, second = twins(factory, sample(8, 4), **kwargs)[:: 1 if saver == "isolated" else -1]
    first, second = (cg.chain(model, cg.Linear(2, n_in=3)) for model in (first, second))
    optimizers = [cg.Adam(lambda t: 0.1 / (1 + t), averages=True) for _ in range(2)]
    train(first, optimizers[0])
    data = first.to_bytes(optimizer=optimizers[0])
    train(first, optimizers[0])
    train(second.from_bytes(data, optimizer=optimizers[1]), optimizers[1])
    assert_same(second, first)
    with first.use_params(optimizers[0].averages), second.use_params(optimizers[1].averages):
        assert_same(second, first)


@with_torch
def test_a_checkpoint_is_the_same_bytes(twins):
    isolated, plain = twins("torch_guests:network", sample(8, 4))
    optimizer = cg.Adam(0.1, averages=True)
    isolated.from_bytes(plain.to_bytes(optimizer=optimizer), optimizer=optimizer)
    train(isolated, optimizer)
    train(plain, optimizer)
    assert isolated.to_bytes(optimizer=optimizer) == plain.to_bytes(optimizer=optimizer)


@with_torch
def test_a_chain_with_some_native_optimizers_is_refused(remote):
    with pytest.raises(cg.NotSupportedError, match=r"layer 1 .* has no native optimizer"):
        remote("torch_guests:half_native")


def test_a_native_optimizer_in_the_parent_says_where_it_belongs(remote):
    model = cg.wrap(remote("plain_guests:linear", n_out=2).native, optimizer=lambda native: object())
    with pytest.raises(cg.ArgumentError, match="Have the factory return"):
        train(model, None)


def test_seed_reaches_new_workers_and_running_ones(start):
    import plain_guests

    options = {"n_out": 64, "n_in": 64}
    cg.seed(5)
    expected = plain_guests.linear(**options).get_params()["weight"]
    first, second = (start("plain_guests:mlp", kwargs={"width": 64, "rate": 0.5}) for _ in range(2))
    X = sample(8, 64)
    np.testing.assert_array_equal(first.initialize(X).get_params()["0.weight"], expected)
    assert (second.initialize(X).get_params()["0.weight"] != expected).any()
    outputs = []
    for seed in (1, 2, 1):
        cg.seed(seed)
        outputs.append(first.begin_update(X)[0])
    assert (outputs[0] == outputs[2]).all() and (outputs[0] != outputs[1]).any()


@with_torch
def test_groups_step_in_the_worker_as_they_do_here(twins):
    isolated, plain = twins("torch_guests:tied_chain")
    start = plain.get_params()
    still, *others = start
    groups = {still: {"lr": 0.0}, "*bias": {"lr": lambda t: 0.3 / (1 + t), "weight_decay": 0.0}}
    for model in (isolated, plain):
        train(model, cg.Adam(0.01, weight_decay=0.5, groups=groups))
    assert_same(isolated, plain)
    assert [name for name, value in isolated.get_params().items() if (value != start[name]).any()] == others


@pytest.mark.needs("torch", "transformers")
def test_a_folder_of_transformers_is_renamed_and_converted_in_the_worker(remote, tmp_path):
    saved = importlib.import_module("torch_guests").mixture_of_experts()
    saved.save_pretrained(tmp_path, max_shard_size="1KB")
    assert_same(remote("torch_guests:mixture_of_experts").from_disk(tmp_path), cg.wrap(saved))
