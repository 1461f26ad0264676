"""MXNet on NumPy 1 in the worker, and torch and JAX on NumPy 2 here."""

import numpy as np
import pytest

import crossgrad as cg
from crossgrad.testing._base import sample, step

pytestmark = pytest.mark.needs("mxnet_worker")


@pytest.mark.needs("torch", "jax")
def test_gluon_trains_in_one_chain_with_torch_and_jax(start, mxnet_python, capsys):
    import jax.numpy as jnp
    import torch

    torch.manual_seed(0)
    twin = [torch.nn.Linear(4, 6), torch.nn.Linear(6, 5), torch.nn.Linear(5, 3)]
    weights = [
        {name: value.detach().numpy().copy() for name, value in each.named_parameters()} for each in twin
    ]
    X, labels = sample(16, 4), np.arange(16) % 3

    old = start("mxnet_guests:block", python=mxnet_python, kwargs={"width": 5})
    assert "NumPy 1.26" in capsys.readouterr().out and np.__version__.startswith("2.")
    head = cg.wrap(lambda p, x: jnp.dot(x, p["weight"].T) + p["bias"], framework="jax", params=weights[2])
    model = cg.chain(torch.nn.Linear(4, 6), old, head).initialize(X)
    model.layers[0].set_params(weights[0])
    old.set_params({f"0.{name}": value for name, value in weights[1].items()})

    def schedule(t):
        return 0.05 / (1 + t)

    optimizer = cg.Adam(schedule, weight_decay=0.1, max_grad_norm=0.05)
    network = torch.nn.Sequential(twin[0], twin[1], torch.nn.Tanh(), twin[2])
    twin_optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.1)
    for t in range(10):
        logits, backprop = model.begin_update(X)
        dX = backprop(cg.cross_entropy(logits, labels)[1])
        model.finish_update(optimizer)

        inputs = torch.tensor(X, requires_grad=True)
        expected = network(inputs)
        twin_optimizer.zero_grad()
        torch.nn.functional.cross_entropy(expected, torch.tensor(labels)).backward()
        assert torch.nn.utils.clip_grad_norm_(network.parameters(), 0.05) > 0.05
        twin_optimizer.param_groups[0]["lr"] = schedule(t)
        twin_optimizer.step()
        np.testing.assert_allclose(logits, expected.detach(), atol=1e-5)
        np.testing.assert_allclose(dX, inputs.grad, atol=1e-6)

    for layer, expected in zip(model.layers, twin, strict=True):
        for name, value in layer.get_params().items():
            np.testing.assert_allclose(value, getattr(expected, name.split(".")[-1]).detach(), atol=1e-5)


def test_training_resumes_exactly_in_a_new_worker(start, mxnet_python, tmp_path):
    def begin():
        old = start("mxnet_guests:block", python=mxnet_python, kwargs={"width": 5, "rate": 0.3})
        return cg.chain(old, cg.Linear(2)).initialize(sample(8, 4)), cg.Adam(0.05)

    def train(model, optimizer):
        for t in range(4):
            step(model, optimizer, sample(8, 4, seed=t))
        return model.get_params()

    model, optimizer = begin()
    train(model, optimizer)
    model.to_disk(tmp_path / "model", optimizer=optimizer)
    expected = train(model, optimizer)
    model, optimizer = begin()
    model.from_disk(tmp_path / "model", optimizer=optimizer)
    np.testing.assert_equal(train(model, optimizer), expected)
