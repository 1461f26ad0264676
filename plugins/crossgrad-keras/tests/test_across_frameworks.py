"""Keras beside the framework that is not its back end."""

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.keras_networks import RATE, TARGET, X, assert_same_weights, body, fitted, head

import crossgrad as cg

pytestmark = [
    pytest.mark.needs("jax", "torch", "optax"),
    pytest.mark.filterwarnings("error::crossgrad.CrossgradWarning"),
]
FOREIGN = {"jax": "torch", "torch": "jax"}[keras.backend.backend()]


def train_in_torch(model):
    import torch

    layer = cg.embed(model, "torch", add_losses=False)
    optimizer = torch.optim.SGD(layer.parameters(), RATE)
    for _ in range(4):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(layer(torch.tensor(X)), torch.tensor(TARGET))
        (loss + sum(layer.losses)).backward()
        optimizer.step()


def train_in_jax(model):
    import jax

    f = cg.embed(model, "jax", add_losses=False)

    def loss(params, state):
        (Y, losses), state = f.train(params, state, jax.random.key(0), X)
        return ((Y - TARGET) ** 2).mean() + sum(losses), state

    params, state, gradient = f.params, f.state, jax.jit(jax.grad(loss, has_aux=True))
    for _ in range(4):
        grads, state = gradient(params, state)
        params = {name: value - RATE * grads[name] for name, value in params.items()}
    f.params, f.state = params, state


@pytest.mark.parametrize("train", [train_in_torch, train_in_jax])
def test_a_host_trains_it_as_fit_does(train):
    expected, first, second = fitted(body(dropout=0), head()), body(dropout=0), head()
    train(cg.chain(first, second))
    assert_same_weights(keras.Sequential([first, second]), expected)


def outputs_while_training_in(host, model):
    """Take three steps on the first output of a model that gives two. Return the second of each step."""
    layer, seconds = cg.embed(model, host), []
    if host == "torch":
        import torch

        optimizer = torch.optim.SGD(layer.parameters(), RATE)
        for _ in range(3):
            optimizer.zero_grad()
            Y, second = layer(torch.tensor(X))
            torch.nn.functional.mse_loss(Y, torch.tensor(TARGET)).backward()
            optimizer.step()
            seconds.append(second.detach().numpy())
        return seconds
    import jax

    def loss(params, state, key):
        (Y, second), state = layer.train(params, state, key, X)
        return ((Y - TARGET) ** 2).mean(), (second, state)

    params, state, gradient = layer.params, layer.state, jax.jit(jax.grad(loss, has_aux=True))
    for key in jax.random.split(jax.random.key(0), 3):
        grads, (second, state) = gradient(params, state, key)
        params = {name: value - RATE * grads[name] for name, value in params.items()}
        seconds.append(np.asarray(second))
    layer.params, layer.state = params, state
    return seconds


def test_a_foreign_host_trains_it_with_dropout_as_keras_does_on_the_same_masks():
    (first, last), (twins_first, twins_last) = [(body(dropout=0, penalties=False), head()) for _ in range(2)]
    inputs, given = keras.Input((4,)), keras.Input((3,))
    hidden = first(inputs)
    drawn = keras.layers.Dropout(0.5)(hidden * 0 + 1)
    masks = outputs_while_training_in(FOREIGN, keras.Model(inputs, [last(hidden * drawn), drawn]))
    assert set(np.unique(masks)) == {0, 2}
    assert len(np.unique(masks, axis=0)) == 3

    twin = keras.Model([inputs, given], twins_last(twins_first(inputs) * given))
    twin.compile(keras.optimizers.SGD(RATE), "mse")
    for mask in masks:
        twin.train_on_batch([X, mask], TARGET)
    assert_same_weights(keras.Sequential([first, last]), keras.Sequential([twins_first, twins_last]))


def test_dropout_in_a_torch_host_follows_the_hosts_generator_and_is_differentiated():
    import torch

    layer, x = cg.embed(keras.layers.Dropout(0.5), "torch"), torch.ones(1, 64, requires_grad=True)
    torch.manual_seed(0)
    first, second = layer(x), layer(x)
    torch.manual_seed(0)
    assert torch.equal(layer(x), first)
    assert not torch.equal(first, second)
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], first)


def test_fit_trains_a_torch_guest_like_kerass_own_layers():
    import torch

    twin = keras.Sequential(
        [
            keras.Input((4,)),
            keras.layers.Dense(3, use_bias=False),
            keras.layers.BatchNormalization(momentum=0.9, epsilon=1e-5),
        ]
    )
    native = torch.nn.Sequential(torch.nn.Linear(4, 3, bias=False), torch.nn.BatchNorm1d(3))
    native[0].weight.data = torch.tensor(twin.get_weights()[0].T.copy())
    fitted(twin, head())
    fitted(cg.embed(native, "keras"), head())
    kernel, gamma, beta, mean, _ = twin.get_weights()
    found = native[0].weight.T, native[1].weight, native[1].bias, native[1].running_mean
    for one, other in zip(found, [kernel, gamma, beta, mean], strict=True):
        assert_allclose(one.detach(), other, atol=1e-5)
    assert native[1].num_batches_tracked == 4


def test_fit_trains_a_jax_guest_like_kerass_own_layer():
    twin = head()
    kernel, bias = twin.get_weights()
    guest = cg.wrap(
        lambda params, x: x @ params["w"] + params["b"], framework="jax", params={"w": kernel, "b": bias}
    )
    fitted(body(), twin)
    fitted(body(), cg.embed(guest, "keras"))
    assert_allclose(guest.get_params()["w"], twin.get_weights()[0], atol=1e-5)


def test_it_translates_into_the_other_framework():
    model = cg.wrap(body(penalties=False))
    translated = cg.translate(model, FOREIGN, X)
    if FOREIGN == "jax":
        found = translated(translated.params, X[:3])
    else:
        found = translated.eval()(cg.convert(X[:3], "torch")).detach()
    assert_allclose(np.asarray(found), model.predict(X[:3]), atol=1e-5)


def test_the_back_ends_own_optimizer_steps_it():
    import optax
    import torch

    def make(native):
        return optax.sgd(RATE) if FOREIGN == "torch" else torch.optim.SGD(native.parameters(), RATE)

    expected, native = fitted(body(), head(), steps=2), keras.Sequential([body(), head()])
    model = cg.wrap(native, optimizer=make)
    for _ in range(2):
        Y, backprop = model.begin_update(X)
        backprop(2 * (Y - TARGET) / Y.size)
        model.finish_update()
    assert_same_weights(native, expected)


def test_a_gradient_penalty_reaches_the_weights_past_a_frozen_layer_and_statistics():
    import torch

    native = body(dropout=0, penalties=False)
    first, bias, second, gamma, _, _, variance, last, _ = map(torch.tensor, native.get_weights())
    second.requires_grad_()
    layer = cg.embed(native, "torch").eval()

    def twin(x):
        return (torch.tanh(x @ first + bias) @ second * gamma / (variance + 1e-3).sqrt()) @ last

    for function in (layer, twin):
        x = torch.tensor(X, requires_grad=True)
        (slope,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
        slope.square().sum().backward()
    assert_allclose(layer.get_parameter("layers.1.kernel").grad, second.grad, rtol=1e-4, atol=1e-5)
