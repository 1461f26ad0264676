"""Thinc as a host, with built-in guests and one torch guest for state."""

import pickle

import numpy as np
import pytest
import thinc.api as th
from numpy.testing import assert_allclose
from support.networks import as_model, dense, dense_weights, needing

import crossgrad as cg
from crossgrad.plugin import Driver

X = np.sin(np.arange(24, dtype="f")).reshape(6, 4)


def close(actual, expected):
    for a, b in zip(actual, expected, strict=True):
        assert_allclose(a, b, rtol=1e-4, atol=1e-5)


def pair():
    """Return an embedded linear layer and its Thinc twin."""
    model, twin = cg.Linear(3, n_in=4), th.Linear(3, 4).initialize()
    twin.set_param("W", model.get_params()["weight"])
    return cg.embed(model, "thinc"), twin


def step(net, optimizer):
    Y, backprop = net.begin_update(X)
    backprop(np.cos(Y))
    net.finish_update(optimizer)


def test_adam_and_its_averages_equal_native():
    results = []
    layer, twin = pair()
    for net in (layer, twin):
        optimizer = th.Adam(0.1, use_averages=True)
        for _ in range(3):
            step(net, optimizer)
        with net.use_params(optimizer.averages):
            averaged = net.predict(X)
        results.append([averaged, net.predict(X)])
    close(*results)
    assert not np.allclose(*results[0])
    close(layer.model.get_params().values(), [twin.get_param("W"), twin.get_param("b")])


def test_lists_of_arrays_and_backprop_after_inference():
    results = []
    for inner in pair():
        Ys, backprop = th.with_array(inner)([X[:2], X[2:]], is_train=False)
        results.append([*Ys, *backprop(Ys), *map(inner.get_grad, inner.param_names)])
    close(*results)


def test_ragged_data_keeps_its_lengths_in_the_gradient():
    def inputs(model, ragged, is_train):
        return cg.ArgsKwargs((ragged.data,)), lambda grads: th.Ragged(grads.args[0], ragged.lengths)

    model = cg.Relu()
    model.convert_inputs = inputs
    Y, backprop = cg.embed(model, "thinc").begin_update(th.Ragged(X, np.array([2, 4], "i")))
    dX = backprop(np.ones_like(Y))
    close([Y, dX.dataXd, dX.lengths], [np.maximum(X, 0), X > 0, [2, 4]])


def lazy_network():
    return th.chain(th.Relu(5), cg.embed(cg.Linear(3), "thinc"), th.Linear())


def test_initialize_infers_widths_and_bytes_load_before_it():
    net = lazy_network().initialize(X, np.zeros((6, 2), "f"))
    assert [net.layers[1].get_dim(name) for name in ("nI", "nO")] == [5, 3]
    step(net, th.SGD(0.1))
    close([lazy_network().from_bytes(net.to_bytes()).predict(X)], [net.predict(X)])


@pytest.mark.parametrize("duplicate", [th.Model.copy, lambda net: pickle.loads(pickle.dumps(net))])
def test_a_copy_trains_alone(duplicate):
    layer, twin = pair()
    net = th.chain(layer, th.noop())
    before, copied = net.predict(X), duplicate(net)
    for each in (copied, twin):
        step(each, th.SGD(0.1))
    close([copied.layers[0].model.predict(X), net.predict(X)], [twin.predict(X), before])


def test_bytes_of_another_shape_are_refused():
    layer = pair()[0]
    other = cg.embed(cg.chain(cg.Linear(3, n_in=4)), "thinc")
    with pytest.raises(cg.ShapeError, match=r"no weight '0.weight'"):
        layer.from_bytes(other.to_bytes())


@pytest.mark.needs("torch")
def test_bytes_carry_the_state_and_integers_get_a_zero_gradient():
    import torch

    def network():
        module = torch.nn.Sequential(torch.nn.Embedding(6, 4), torch.nn.BatchNorm1d(4))
        return th.with_array(cg.embed(module, "thinc"))

    net, ids = network(), [np.array([0, 1], "i"), np.array([5, 2, 2], "i")]
    Ys, backprop = net.begin_update(ids)
    close(backprop(Ys), [np.zeros(2), np.zeros(3)])
    close(network().from_bytes(net.to_bytes()).predict(ids), net.predict(ids))


def test_backprop_through_a_guest_that_has_nothing_to_differentiate():
    node = cg.embed(cg.wrap(lambda ids: np.eye(3, dtype="f")[ids], framework="numpy"), "thinc")
    Y, backprop = node.begin_update(np.array([2, 0]))
    assert Y.tolist() == [[0, 0, 1], [1, 0, 0]]
    assert backprop(Y).tolist() == [0, 0]


def test_a_gradient_of_the_wrong_shape_for_a_scalar_is_named():
    node = cg.embed(cg.wrap(np.sum, framework="numpy"), "thinc")
    with pytest.raises(cg.ShapeError, match=r"\(2,\)"):
        node.begin_update(np.ones(3, "f"))[1](np.ones(2, "f"))


def test_loading_undoes_a_write_to_the_native_model():
    native = th.Linear(2, 4).initialize()
    host = th.chain(cg.embed(native, "thinc"), th.Linear(2, 2).initialize())
    saved, expected = host.to_bytes(), host.predict(X)
    native.set_param("b", np.ones(2, "f"))
    assert_allclose(host.from_bytes(saved).predict(X), expected)


@pytest.mark.parametrize("guest", [needing("numpy"), needing("thinc"), needing("torch")])
def test_the_node_and_its_guest_hold_one_array_through_steps_and_averages(guest):
    model = as_model(dense(guest, *dense_weights(4, 3, 0)))
    layer, optimizer = cg.embed(model, "thinc"), th.Adam(0.1, use_averages=True)

    def is_shared():
        arrays = cg.convert(dict(Driver(model).get_variables().params), "numpy")
        return all(np.shares_memory(layer.get_param(name), array) for name, array in arrays.items())

    for _ in range(2):
        step(layer, optimizer)
        assert is_shared()
    with layer.use_params(optimizer.averages):
        assert is_shared()
    assert is_shared()


def test_a_backward_pass_after_the_step_is_refused():
    layer = pair()[0]
    Y, backprop = layer.begin_update(X)
    step(layer, th.SGD(0.1))
    with pytest.raises(cg.StateError, match="changed between its forward and backward"):
        backprop(Y)


@pytest.mark.needs("torch")
def test_a_parameter_follows_a_torch_guest_into_shared_memory():
    native = dense("torch", *dense_weights(4, 3, 0))
    layer = cg.embed(native, "thinc")
    native.share_memory()
    assert layer.get_param("0.weight").ctypes.data == native[0].weight.data_ptr()


def test_a_pickle_holds_a_write_to_the_native_model():
    layer = pair()[0]
    layer.model.native.params["bias"] = np.ones(3, "f")
    assert_allclose(pickle.loads(pickle.dumps(layer)).predict(0 * X), 1)


@pytest.mark.needs("torch")
def test_state_that_a_thinc_guest_gives_as_a_copy_still_loads_through_a_torch_host():
    import torch

    native = torch.nn.BatchNorm1d(4)
    layer = cg.embed(cg.embed(native, "thinc"), "torch")
    layer.load_state_dict({"running_mean": torch.full((4,), 3.0)}, strict=False)
    assert_allclose(native.running_mean, 3)
