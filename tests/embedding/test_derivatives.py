"""Each kind of derivative, in each host and through each guest, against the network in the host alone."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.derivatives import KINDS

import crossgrad as cg

WIDTHS = [(2, 3), (3, 2)]
# Each guest's two layers, by their frameworks.
GUESTS = {
    "torch": ["torch"],
    "jax": ["jax"],
    "tensorflow": ["tensorflow"],
    "built-in": ["numpy"],
    "chain": ["jax", "tensorflow", "torch"],
}


def jax_network(params, x):
    import jax.numpy as jnp

    for index in range(len(params) // 2):
        x = jnp.tanh(x @ params[f"w{index}"] + params[f"b{index}"])
    return x


def network(framework, widths, dtype):
    if framework == "torch":
        import torch

        layers = [(torch.nn.Linear(*pair, dtype=getattr(torch, dtype)), torch.nn.Tanh()) for pair in widths]
        return torch.nn.Sequential(*(layer for pair in layers for layer in pair))
    if framework == "tensorflow":
        import keras

        layers = [keras.layers.Dense(n_out, "tanh", dtype=dtype) for _, n_out in widths]
        return keras.Sequential([keras.Input(widths[0][:1], dtype=dtype), *layers])
    if framework == "numpy":
        with cg.use_ops("numpy", floatx=dtype):
            first, second = (cg.Linear(n_out, n_in=n_in) for n_in, n_out in widths)
        return cg.chain(first, cg.Relu(), second)
    params = {}
    for index, pair in enumerate(widths):
        params |= {f"w{index}": np.zeros(pair, dtype), f"b{index}": np.zeros(pair[1], dtype)}
    return cg.wrap(jax_network, framework="jax", params=params)


def guest_of(name, dtype):
    if name == "chain":
        parts = zip(GUESTS[name], [*WIDTHS, (2, 2)], strict=True)
        model = cg.chain(*(network(framework, [pair], dtype) for framework, pair in parts))
    else:
        model = network(GUESTS[name][0], WIDTHS, dtype)
        model = model if isinstance(model, cg.Model) else cg.wrap(model)
    rng = np.random.default_rng(0)
    model.set_params({key: rng.normal(size=w.shape).astype(dtype) for key, w in model.get_params().items()})
    return model


def twin_of(guest, names):
    """Return the same network as a function in portable operations, which are the host's own."""

    def twin(params, x):
        ops = cg.get_ops(x)
        for index, (weight, bias) in enumerate(zip(names[::2], names[1::2], strict=True)):
            matrix = ops.matrix_transpose(params[weight]) if weight.endswith("weight") else params[weight]
            x = ops.matmul(x, matrix) + params[bias]
            x = ops.tanh(x) if guest != "built-in" else ops.relu(x) if index == 0 else x
        return x

    return twin


def in_host(host, model):
    """Return the embedded model as a function of its weights and its input, and those weights."""
    layer = cg.embed(model, host)
    if host == "jax":
        return layer, layer.params
    if host == "tensorflow":
        return lambda _, x: layer(x), {name: each.value for name, each in layer.named_variables.items()}
    import torch

    return lambda params, x: torch.func.functional_call(layer, params, (x,)), dict(layer.named_parameters())


def leaves(tree):
    if isinstance(tree, dict):
        return leaves([tree[key] for key in sorted(tree)])
    if isinstance(tree, list | tuple):
        return [leaf for part in tree for leaf in leaves(part)]
    return [cg.convert(tree, "numpy")]


@pytest.fixture
def dtype(request):
    if request.param == "float64":
        request.getfixturevalue("jax_in_float64")
    return request.param


def marks_of(host, guest):
    needs = pytest.mark.needs(*({host, *GUESTS[guest]} - {"numpy"}))
    return [needs, pytest.mark.slow] if guest == "chain" else [needs]


CASES = [
    pytest.param(host, guest, kind, marks=marks_of(host, guest))
    for host, kinds in KINDS.items()
    for guest in GUESTS
    for kind in kinds
]


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.slow)], indirect=True)
@pytest.mark.parametrize(("host", "guest", "kind"), CASES)
def test_a_derivative_equals_that_of_the_twin(host, guest, kind, dtype):
    model = guest_of(guest, dtype)
    embedded, params = in_host(host, model)
    X = np.random.default_rng(1).normal(size=(3, 2)).astype(dtype)
    found, expected = (
        leaves(KINDS[host][kind](f, params, cg.convert(X, host, copy=True)))
        for f in (embedded, twin_of(guest, list(model.get_params())))
    )
    tolerance = 1e-4 if dtype == "float32" else 1e-11
    assert any(array.any() for array in expected)
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, dtype)
        assert_allclose(ours, theirs, rtol=0, atol=tolerance * max(1, np.abs(theirs).max()))
