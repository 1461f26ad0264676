"""SavedModels, tf_keras models and functions with state: what each kind of guest must do."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal
from support.tensorflow_guests import RATE, WIDTH, Reference, normal, wrapped
from support.translation import assert_same, run_in_host

import crossgrad as cg

pytestmark = pytest.mark.filterwarnings("error::crossgrad.CrossgradWarning")

needs_tf_keras = pytest.mark.needs("tf_keras")
KINDS = [
    "function",
    "saved module",
    pytest.param("tf_keras", marks=needs_tf_keras),
    pytest.param("saved tf_keras", marks=needs_tf_keras),
]
every_kind = pytest.mark.parametrize("kind", KINDS)
LR, BATCH = 0.1, 32


def batches(count=3):
    return [(normal(BATCH, WIDTH, seed=t) + 1, normal(BATCH, WIDTH, seed=100 + t) / 8) for t in range(count)]


def assert_new_masks(outputs):
    masks = [np.asarray(Y) == 0 for Y in outputs]
    assert len({mask.tobytes() for mask in masks}) == len(masks)
    assert abs(np.mean(masks) - RATE) < 0.15  # over six standard deviations


@every_kind
@pytest.mark.parametrize("compile", [False, True], ids=["eager", "traced"])
def test_it_trains_in_a_chain_as_in_its_own_framework(kind, compile):
    guest, reference, outputs = wrapped(kind, compile=compile), Reference(kind), []
    model, optimizer = cg.chain(cg.Relu(), guest), cg.SGD(LR)
    for X, dY in batches():
        Y, backprop = model.begin_update(X)
        expected, dX = reference.step(np.maximum(X, 0), Y, dY, LR)
        assert_allclose(Y, expected, atol=2e-5)
        assert_allclose(backprop(dY), dX * (X > 0), atol=2e-5)
        model.finish_update(optimizer)
        outputs.append(Y)
    assert_new_masks(outputs)
    assert_allclose(guest.predict(X), reference.network(X), atol=2e-5)
    reference.assert_equals(guest)


@every_kind
@pytest.mark.needs("torch", "crossgrad_torch")
def test_it_trains_in_torch_as_in_its_own_framework(kind):
    import torch

    guest, reference, outputs = wrapped(kind), Reference(kind), []
    layer = cg.embed(guest, "torch")
    optimizer = torch.optim.SGD(layer.parameters(), LR)
    for X, dY in batches():
        x = torch.tensor(X, requires_grad=True)
        y = layer(x)
        optimizer.zero_grad()
        y.backward(torch.tensor(dY))
        optimizer.step()
        outputs.append(y.detach().numpy())
        expected, dX = reference.step(X, outputs[-1], dY, LR)
        assert_allclose(outputs[-1], expected, atol=2e-5)
        assert_allclose(x.grad, dX, atol=2e-5)
    assert_new_masks(outputs)
    reference.assert_equals(guest)


@every_kind
@pytest.mark.needs("jax", "crossgrad_jax")
def test_it_trains_in_jax_where_the_key_decides_the_mask(kind):
    import jax

    guest, reference, outputs = wrapped(kind), Reference(kind), []
    f = cg.embed(guest, "jax")

    @jax.jit
    def step(params, state, key, X, dY):
        Y, pull, state = jax.vjp(lambda p, x: f.train(p, state, key, x), params, X, has_aux=True)
        grads, dX = pull(dY)
        return jax.tree.map(lambda p, grad: p - LR * grad, params, grads), state, Y, dX

    params, state = f.params, f.state
    for t, (X, dY) in enumerate(batches()):
        again = step(params, state, jax.random.key(t), X, dY)[2]
        params, state, Y, dX = step(params, state, jax.random.key(t), X, dY)
        assert_equal(np.asarray(Y), np.asarray(again))
        for found, expected in zip((Y, dX), reference.step(X, np.asarray(Y), dY, LR), strict=True):
            assert_allclose(found, expected, atol=2e-5)
        outputs.append(Y)
    assert_new_masks(outputs)
    f.params, f.state = params, state
    reference.assert_equals(guest)


def train(model, optimizer):
    outputs = []
    for X, dY in batches(2):
        Y, backprop = model.begin_update(X)
        backprop(dY)
        model.finish_update(optimizer)
        outputs.append(Y)
    return outputs, model.get_params(), model.get_state()


@every_kind
def test_it_resumes_exactly_and_its_copy_is_independent(kind):
    model, optimizer = wrapped(kind), cg.Adam(0.1)
    train(model, optimizer)
    data, copy, before = model.to_bytes(optimizer=optimizer), model.copy(), model.get_params()
    expected = train(model, optimizer)
    assert_equal(copy.get_params(), before)

    fresh, optimizer = wrapped(kind, seed=1), cg.Adam(0.1)
    assert_equal(train(fresh.from_bytes(data, optimizer=optimizer), optimizer), expected)

    outputs, params, _ = train(copy, cg.SGD(LR))
    assert_equal(outputs[0], expected[0][0])  # it has the same weights and the same next mask
    assert all((params[name] != before[name]).all() for name in before)
    assert_equal((model.get_params(), model.get_state()), expected[1:])


@every_kind
@pytest.mark.needs("torch", "crossgrad_torch")
def test_it_translates(kind):
    model, reference, (X, dY) = wrapped(kind), Reference(kind), batches()[0]
    translated = cg.translate(model, "torch", X[:5])
    assert_same(translated, "torch", model, X)
    (Y,), _, _, state = run_in_host(translated, "torch", X, train=True)
    assert_allclose(Y, reference.step(X, Y, dY, lr=0.0)[0], atol=2e-5)
    assert 0 < np.mean(Y == 0) < 0.5
    model.set_params({name: state[name] for name in model.get_state()})
    reference.assert_equals(model)
