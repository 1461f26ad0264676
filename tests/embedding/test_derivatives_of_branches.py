"""Higher derivatives and `vmap` through an embedded tree of every combinator, against the host alone."""

import operator

import numpy as np
import pytest
from support.networks import as_model, dense, dense_weights, needing

import crossgrad as cg

SHARED, WIDE, NARROW = (dense_weights(4, n_out, seed=n_out) for n_out in (4, 3, 1))
EXAMPLES = np.random.default_rng(0).normal(size=(3, 2, 4)).astype("f")

pytestmark = pytest.mark.needs("torch", "jax")


def tree():
    """Return a model in two frameworks, which uses one layer twice and gives two outputs."""
    shared, wide = as_model(dense("jax", *SHARED)), dense("torch", *WIDE)
    towers = cg.parallel(cg.concatenate(wide, dense("jax", *NARROW)), shared)
    heads = cg.branch(cg.wrap(operator.mul, framework="torch"), cg.wrap(operator.sub, framework="jax"))
    return cg.chain(cg.branch(cg.residual(shared), cg.Relu()), towers, heads)


def twin_in(xp):
    def twin(params, x):
        def shared(x):
            return xp.tanh(x @ params["0.0.0.weight"] + params["0.0.0.bias"])

        hidden = x + shared(x)
        wide = hidden @ params["1.0.0.0.weight"].T + params["1.0.0.0.bias"]
        narrow = hidden @ params["1.0.1.weight"] + params["1.0.1.bias"]
        left, right = xp.tanh(xp.concatenate([wide, narrow], -1)), shared(x * (x > 0))
        return left * right, left - right

    return twin


def in_host(host):
    """Return the embedded tree and its twin as functions of `(params, x)`, and the host's transforms."""
    layer = cg.embed(tree(), host)
    if host == "jax":
        import jax

        return layer, twin_in(jax.numpy), layer.params, jax.grad, jax.vmap
    import torch

    def embedded(params, x):
        return torch.func.functional_call(layer, params, (x,))

    params = {name: weight.detach().clone() for name, weight in layer.named_parameters()}
    return embedded, twin_in(torch), params, torch.func.grad, torch.func.vmap


def total_of(f):
    def total(params, x):
        product, difference = f(params, x)
        return (product**2 + product * difference).sum()

    return total


def assert_close(found, expected):
    (found_by_name, found_array), (by_name, array) = cg.convert((found, expected), "numpy")
    assert found_by_name.keys() == by_name.keys()
    for name, value in by_name.items():
        assert np.abs(value).max() > 1e-3, name
        np.testing.assert_allclose(found_by_name[name], value, atol=1e-4 * np.abs(value).max(), err_msg=name)
    np.testing.assert_allclose(found_array, array, atol=1e-4 * np.abs(array).max())


@pytest.mark.parametrize("host", [needing("torch"), needing("jax")])
class TestThroughATree:
    def test_the_gradient_of_a_gradient_penalty(self, host):
        embedded, twin, params, grad, _ = in_host(host)

        def second_derivative(f):
            def penalty(params, x):
                return (grad(total_of(f), 1)(params, x) ** 2).sum()

            return grad(penalty, (0, 1))(params, cg.convert(EXAMPLES[0], host, copy=True))

        assert_close(second_derivative(embedded), second_derivative(twin))

    def test_a_gradient_for_each_example(self, host):
        embedded, twin, params, grad, vmap = in_host(host)

        def gradients(f):
            return vmap(grad(total_of(f), (0, 1)), (None, 0))(params, cg.convert(EXAMPLES, host, copy=True))

        assert_close(gradients(embedded), gradients(twin))
