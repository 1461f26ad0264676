"""Models that call autograd inside `forward`, as force fields do."""

import copy
import functools

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from support.hosts import HOSTS, predict, train
from support.networks import dense_weights, needing
from torch import nn

import crossgrad as cg

pytestmark = pytest.mark.filterwarnings("error::crossgrad.CrossgradWarning")
X = np.random.default_rng(0).normal(size=(8, 3)).astype("f")
STARTS = {
    "as given": lambda x: x,
    "marked": lambda x: x.requires_grad_(),
    "detached": lambda x: x.detach().requires_grad_(),
    "in place": lambda x: x.mul_(2).requires_grad_(),
}


class ForceField(nn.Module):
    def __init__(self, start="marked", *middle):
        super().__init__()
        torch.manual_seed(0)
        self.energy = nn.Sequential(nn.Linear(3, 5), *middle, nn.Tanh(), nn.Linear(5, 1, bias=False))
        self.start = start

    def forward(self, x, forces=True):
        x = STARTS[self.start](x) if forces else x
        energy = self.energy(x).sum()
        return -torch.autograd.grad(energy, x, create_graph=self.training)[0] if forces else energy


class ByHand(ForceField):
    def forward(self, x):
        first, _, last = self.energy
        return -((1 - first(x).tanh() ** 2) * last.weight) @ first.weight


def natively(module):
    return module(torch.tensor(X, requires_grad=True).clone())


@pytest.mark.parametrize("start", STARTS)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_predicting_gives_the_forces(start, mode):
    module = ForceField(start)
    model, expected = cg.wrap(module), natively(module).detach()
    with mode():
        for _ in range(2):
            found = model.predict(torch.tensor(X))
            assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize("start", STARTS)
def test_training_differentiates_the_forces(start):
    module = ForceField(start)
    model = cg.wrap(copy.deepcopy(module))
    Y, backprop = model.begin_update(X)
    backprop(Y)
    (natively(module) ** 2 / 2).sum().backward()
    for name, weight in module.named_parameters():
        assert_allclose(model.get_grads()[name], weight.grad, atol=1e-6)


@pytest.mark.parametrize("recording", [False, True])
def test_the_attempt_without_a_graph_leaves_no_trace(recording):
    module = ForceField("as given", nn.BatchNorm1d(5), nn.Dropout(0.5))
    model = cg.wrap(copy.deepcopy(module))
    torch.manual_seed(1)
    with torch.set_grad_enabled(recording):
        found = cg.embed(model, "torch")(torch.tensor(X))
    torch.manual_seed(1)
    assert_allclose(found.detach(), natively(module).detach(), atol=1e-6)
    for name, buffer in module.named_buffers():
        assert_allclose(model.get_state()[name], buffer, atol=1e-6)


@pytest.mark.parametrize("start", ["marked", "in place"])
def test_forces_may_first_be_asked_for_in_a_later_call(start):
    module = ForceField(start)
    model = cg.wrap(module)
    model.predict({"x": X, "forces": False})
    assert_allclose(model.predict(X), natively(module).detach(), atol=1e-6)


class Restless(ForceField):
    """Changes a value of every kind before it differentiates."""

    def __init__(self):
        super().__init__()
        self.calls, self.seen, self.plain, self.forces = 0, [], torch.zeros(()), True
        self.register_buffer("ticks", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        self.seen.append(len(x))
        self.plain += 1
        self.ticks += 1
        self.energy[0].weight.data.mul_(0.5)
        return super().forward(x, self.forces) * (self.calls + len(self.seen) + self.plain + self.ticks)


def test_what_the_first_attempt_changes_moves_once():
    assert_allclose(cg.wrap(Restless()).predict(X), natively(Restless()).detach(), atol=1e-6)


def test_a_lazy_force_field_is_built_once():
    module = ForceField("marked", nn.LazyLinear(5))
    assert_allclose(cg.wrap(module).predict(X), natively(module).detach(), atol=1e-6)


@pytest.mark.parametrize("cause", ["a setting", "an array", "a large weight"])
def test_an_attempt_that_cannot_be_undone_is_not_repeated(cause, monkeypatch):
    module = Restless()
    model = cg.wrap(module)
    if cause == "a setting":
        module.forces = False
        model.predict(X)
        module.forces = True
    elif cause == "an array":
        module.calls = np.zeros(())
    else:
        monkeypatch.setattr("crossgrad_torch._inner_gradients._MAX_COPIED_BYTES", 0)
    with pytest.raises(cg.StateError, match="call it again"):
        model.predict(X)
    module.calls = 0
    assert model.predict(X).shape == X.shape


@pytest.mark.parametrize(
    "host", [needing(host, *["optax"] * (host == "jax"), values=[host]) for host in HOSTS]
)
def test_it_trains_and_predicts_in_every_host(host):
    run = functools.partial(
        train, before=dense_weights(3, 3, 1), after=dense_weights(3, 3, 2), batches=[(X, X)] * 3, lr=0.5
    )
    model, by_hand = cg.wrap(ForceField()), cg.wrap(ByHand())
    (losses, weights, _), (expected_losses, expected, _) = run(host, model), run("torch", by_hand)
    assert_allclose(losses, expected_losses, atol=1e-5)
    assert_allclose(weights[0], expected[0], atol=1e-5)
    assert_allclose(model.predict(X), by_hand.predict(X), atol=1e-5)
    assert_allclose(predict(host, cg.embed(ForceField(), host), X), cg.wrap(ByHand()).predict(X), atol=1e-5)


def test_a_tensor_that_outlives_the_pass_is_still_reported():
    scale = torch.ones(3, requires_grad=True)
    with pytest.warns(cg.CrossgradWarning, match="uses 1 parameter"):
        cg.wrap(lambda x: x.detach().requires_grad_() * scale, framework="torch").begin_update(X)


def test_translating_is_refused():
    with pytest.raises(cg.TranslationError):
        cg.translate(ForceField(), "torch", X)
