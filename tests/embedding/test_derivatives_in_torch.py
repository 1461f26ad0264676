"""Ways of taking a derivative that only the torch host has."""

import pytest
from numpy.testing import assert_allclose

import crossgrad as cg

pytestmark = pytest.mark.needs("torch")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_transforms_that_record_operations_are_refused():
    import torch
    from torch.fx.experimental.proxy_tensor import make_fx

    layer, x = cg.embed(cg.Linear(2, n_in=2), "torch"), torch.ones(1, 2, requires_grad=True)
    y, pull_back = layer(x), torch.func.vjp(layer, x)[1]
    for record in (
        lambda: torch.func.linearize(layer, x),
        lambda: make_fx(layer)(x),
        lambda: make_fx(lambda dy: pull_back(dy))(x),
        lambda: make_fx(lambda dy: torch.autograd.grad(y, x, dy))(x),
        lambda: torch.func.functionalize(layer)(x),
    ):
        with pytest.raises(cg.NotSupportedError, match=r"cg\.translate"):
            record()


def test_a_derivative_in_eval_mode_keeps_the_statistics_that_a_later_call_moves():
    import torch

    def penalty_gradient(layer, between):
        x = torch.linspace(-1, 2, 6).reshape(3, 2).requires_grad_()
        (slope,) = torch.autograd.grad(layer.eval()(x).sum(), x, create_graph=True)
        for batch in between:
            layer.train()(batch)
        return torch.autograd.grad(slope.square().sum(), x)[0]

    def network():
        return torch.nn.Sequential(torch.nn.BatchNorm1d(2), torch.nn.Tanh())

    batches = [torch.arange(6.0).reshape(3, 2)] * 2
    found = penalty_gradient(cg.embed(network(), "torch"), batches)
    assert_allclose(found, penalty_gradient(network(), []), rtol=1e-5)
