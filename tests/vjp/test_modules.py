"""Module classes under `VjpHooks`: names, modes, state, and frozen and tied weights."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.vjp_plugins import Module, Parameter, installed

import crossgrad as cg
from crossgrad.plugin import to_numpy

X = np.array([[0.5, -1.0, 2.0], [1.5, 0.25, -0.75], [-2.0, 1.0, 0.5]], "f")
A, B = np.array([1.0, 2.0, 3.0], "f"), np.array([-0.5, 0.75, 1.25], "f")
ONES = np.ones_like(X)


class Scale(Module):
    weights = ("weight",)

    def __call__(self, x):
        return x * (self.weight.value if isinstance(self.weight, Parameter) else self.weight)


class Centre(Module):
    state = ("mean",)

    def __call__(self, x):
        if not self.training:
            return x - self.mean
        self.mean = 0.9 * self.mean + 0.1 * x.mean(0)
        return x - x.mean(0)


class Sequence(Module):
    """Returns the output of each of its children."""

    def __call__(self, x):
        outputs = []
        for child in vars(self).values():
            if isinstance(child, Module):
                outputs.append(child(outputs[-1] if outputs else x))
        return outputs


@pytest.mark.needs("torch")
@pytest.mark.parametrize("last_given", [1, 3])
def test_a_network_trains_like_its_torch_twin(plugin, last_given):
    import torch

    shared = Scale(weight=plugin.array(A))
    frozen = Scale(weight=plugin.array(B), frozen=("weight",))
    net = Sequence(first=shared, norm=Centre(mean=plugin.array(B)), frozen_part=frozen, again=shared)
    model, optimizer = cg.wrap(net), cg.SGD(0.05, momentum=0.9)
    weight, mean = torch.tensor(A, requires_grad=True), B
    twin_optimizer = torch.optim.SGD([weight], 0.05, momentum=0.9)
    for _ in range(3):
        Y, backprop = model.begin_update(X)
        backprop([X if index == last_given else None for index in range(4)])
        model.finish_update(optimizer)
        scaled = torch.tensor(X) * weight
        centred = scaled - scaled.mean(0)
        output = centred if last_given == 1 else centred * torch.tensor(B) * weight
        assert_allclose(Y[last_given], output.detach(), atol=1e-5)
        twin_optimizer.zero_grad()
        output.backward(torch.tensor(X))
        twin_optimizer.step()
        mean = 0.9 * mean + 0.1 * scaled.detach().numpy().mean(0)
    assert list(model.get_params()) == ["first.weight", "frozen_part.weight"]
    assert_allclose(to_numpy(shared.weight), weight.detach(), atol=1e-5)
    assert_allclose(to_numpy(net.norm.mean), mean, atol=1e-5)
    assert_array_equal(to_numpy(frozen.weight), B)


def test_weights_are_tied_by_their_object_and_not_by_their_array(plugin):
    tied, array = Parameter(plugin.array(A)), plugin.array(B)
    net = Sequence(a=Scale(weight=tied), b=Scale(weight=tied), c=Scale(weight=array), d=Scale(weight=array))
    model = cg.wrap(net)
    model.begin_update(X)[1]([None, None, ONES, None])
    model.finish_update(cg.SGD(0.1, weight_decay=1.0))
    assert_allclose(to_numpy(tied.value), 0.9 * A - 0.1 * 2 * A * B * X.sum(0), rtol=1e-6)
    assert_allclose(to_numpy(net.c.weight), 0.9 * B - 0.1 * A * A * X.sum(0), rtol=1e-6)
    assert_array_equal(to_numpy(net.d.weight), B)


def test_a_module_in_two_layers_takes_one_step(plugin):
    scale = Scale(weight=plugin.array(A))
    model = cg.chain(cg.wrap(scale), cg.wrap(scale))
    model.begin_update(X)[1](ONES)
    model.finish_update(cg.SGD(0.1, weight_decay=1.0))
    assert_allclose(to_numpy(scale.weight), 0.9 * A - 0.1 * 2 * A * X.sum(0), rtol=1e-6)


@pytest.mark.parametrize("root_trains", [True, False])
def test_each_mode_is_put_back_and_a_replay_has_the_modes_of_its_pass(plugin, root_trains):
    off, on = Centre(mean=plugin.array(B), training=False), Centre(mean=plugin.array(A))
    net = Sequence(off=off, on=on, training=root_trains)
    model = cg.wrap(net)
    assert_allclose(model.predict(X)[1], X - B - A)
    Y, backprop = model.begin_update(X)
    with pytest.raises(cg.CrossgradError):
        model.begin_update(X[:, :2])
    assert [each.training for each in (net, off, on)] == [root_trains, False, True]
    off.training = root_trains
    assert_allclose(Y[0], X - (B if root_trains else X.mean(0)), atol=1e-6)
    assert_allclose(backprop([X, None]), X - (0 if root_trains else X.mean(0)), atol=1e-6)
    assert_allclose(to_numpy(off.mean), B if root_trains else 0.9 * B + 0.1 * X.mean(0), atol=1e-6)
    assert off.training == root_trains


def test_what_a_module_writes_to_its_variables_is_kept_once(plugin_with_writes):
    class Writer(Module):
        weights, state = ("weight",), ("in_place", "replaced")

        def __call__(self, x):
            self.in_place += 1
            self.replaced = Parameter(self.replaced.value + x.sum(0))
            self.weight = self.weight / 2
            return x * self.weight, x

    array = plugin_with_writes.array
    net = Writer(weight=array(A), in_place=array(B), replaced=Parameter(array(B)))
    model = cg.wrap(net)
    assert_array_equal(model.begin_update(X)[1]((ONES, None)), ONES * A / 2)
    assert_array_equal(to_numpy(net.weight), A / 2)
    assert_array_equal(to_numpy(net.in_place), B + 1)
    assert_array_equal(to_numpy(net.replaced.value), B + X.sum(0))


@pytest.mark.needs("autograd")
@pytest.mark.parametrize("kind", ["trained", "frozen", "state"])
def test_writing_to_a_variable_after_the_forward_pass_changes_no_gradient(kind):
    declared = {
        "trained": {},
        "frozen": {"frozen": ("weight",)},
        "state": {"weights": (), "state": ("weight",)},
    }
    with installed("autograd", "pullback"):
        net = Scale(weight=A.copy(), **declared[kind])
        backprop = cg.wrap(net).begin_update(X)[1]
        net.weight *= 2
        assert_array_equal(backprop(ONES), ONES * A)


@pytest.mark.needs("autograd")
def test_a_write_into_a_frozen_weight_is_kept_and_leaves_waiting_passes_alone():
    class Doubling(Scale):
        frozen = ("weight",)

        def __call__(self, x):
            self.weight *= 2
            return x * self.weight

    with installed("autograd", "pullback"):
        model = cg.wrap(Doubling(weight=A.copy()))
        first, second = (model.begin_update(X)[1] for _ in range(2))
        model.predict(X)
        assert_array_equal(first(ONES), ONES * A * 2)
        assert_array_equal(second(ONES), ONES * A * 4)
        assert_array_equal(model.native.weight, A * 8)


def test_a_lazy_module_must_be_initialized_before_it_trains(plugin):
    class Lazy(Scale):
        weight = None

        def __call__(self, x):
            if self.weight is None:
                self.weight = x.sum(0)
            return x * self.weight

    refused = cg.wrap(Lazy())
    with pytest.raises(cg.StateError, match=r"\['weight'\].*initialize"):
        refused.begin_update(X)
    for model in (refused, cg.wrap(Lazy()).initialize(X)):
        model.begin_update(X)[1](X)
        assert_allclose(model.get_grads()["weight"], (X * X).sum(0))


@pytest.mark.needs("autograd")
def test_threads_may_run_one_module_through_several_layers():
    with installed("autograd", "replay"):
        scale = Scale(weight=A)

        def gradient(factor):
            model = cg.wrap(scale)
            for _ in range(20):
                model.begin_update(factor * ONES)[1](ONES)
            return model.get_grads()["weight"]

        with ThreadPoolExecutor(4) as pool:
            assert_array_equal(list(pool.map(gradient, range(8))), 60 * np.arange(8)[:, None] * ONES[0])
        assert scale.weight is A


@pytest.mark.needs("autograd")
def test_a_module_that_cannot_be_read_is_refused_when_it_is_wrapped():
    with installed("autograd", "pullback"):
        with pytest.raises(cg.ArgumentTypeError, match=r"'part.weight' is a list"):
            cg.wrap(Sequence(part=Scale(weight=[A])))
        with pytest.raises(cg.ArgumentTypeError, match="with params"):
            cg.wrap(Scale(weight=A), params={"a": A})
        with pytest.raises(cg.ArgumentTypeError, match="holds its own state"):
            cg.wrap(Scale(weight=A), state={"a": A})
        parent = Sequence()
        parent.child = Scale(weight=A, parent=parent)
        assert list(cg.wrap(parent).get_params()) == ["child.weight"]
