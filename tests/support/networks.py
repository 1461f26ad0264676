"""The same dense layer, `tanh(x @ weight + bias)`, in each framework."""

import numpy as np
import pytest

import crossgrad as cg


def needing(*frameworks, values=None):
    """A parameter for `values` (by default the names) that runs where those frameworks are meant to be."""
    modules = [name for name in frameworks if name != "numpy"]
    return pytest.param(*(values or frameworks), marks=pytest.mark.needs(*modules), id="-".join(frameworks))


def dense_weights(n_in, n_out, seed):
    rng = np.random.default_rng(seed)
    weight = rng.normal(scale=n_in**-0.5, size=(n_in, n_out))
    return weight.astype("f"), rng.normal(scale=0.1, size=n_out).astype("f")


def dense(framework, weight, bias):
    """Return a native model, or a `cg.Model` for numpy and jax, where there is no module to wrap."""
    return globals()[f"_{framework}_dense"](weight.copy(), bias.copy())


def as_model(layer):
    return layer if isinstance(layer, cg.Model) else cg.wrap(layer)


def dense_values(framework, named):
    """Return a dense layer's `get_params()` or `get_grads()` as the `(weight, bias)` that `dense` takes."""
    bias, weight = sorted(named.values(), key=np.ndim)
    return (weight if framework in ("tensorflow", "jax") else weight.T), bias


def _torch_dense(weight, bias):
    import torch

    linear = torch.nn.Linear(*weight.shape)
    linear.load_state_dict({"weight": torch.tensor(weight.T), "bias": torch.tensor(bias)})
    return torch.nn.Sequential(linear, torch.nn.Tanh())


def _tensorflow_dense(weight, bias):
    import keras

    layer = keras.layers.Dense(weight.shape[1], activation="tanh")
    layer.build((None, weight.shape[0]))
    layer.set_weights([weight, bias])
    return layer


def _mxnet_dense(weight, bias):
    from crossgrad_mxnet import import_mxnet

    mx = import_mxnet()
    block = mx.gluon.nn.Dense(weight.shape[1], "tanh", flatten=False, in_units=weight.shape[0])
    block.initialize()
    block.weight.set_data(mx.nd.array(weight.T))
    block.bias.set_data(mx.nd.array(bias))
    return block


def _jax_apply(params, x):
    import jax.numpy as jnp

    return jnp.tanh(x @ params["weight"] + params["bias"])


def _jax_dense(weight, bias):
    return cg.wrap(_jax_apply, framework="jax", params={"weight": weight, "bias": bias})


def _thinc_tanh(model, x, is_train):
    y = np.tanh(x)
    return y, lambda dy: dy * (1 - y * y)


def _thinc_dense(weight, bias):
    from thinc.api import Linear, Model, chain

    linear = Linear(weight.shape[1], weight.shape[0]).initialize()
    linear.set_param("W", np.ascontiguousarray(weight.T))
    linear.set_param("b", bias)
    return chain(linear, Model("tanh", _thinc_tanh))


def _tanh_outputs(model, pair, is_train):
    y = np.tanh(pair[1])
    return y, lambda dy: dy * (1 - y * y)


def _numpy_dense(weight, bias):
    model = cg.Linear(weight.shape[1], n_in=weight.shape[0])
    model.set_params({"weight": weight.T, "bias": bias})
    model.convert_outputs = _tanh_outputs
    return model
