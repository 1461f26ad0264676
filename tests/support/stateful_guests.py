"""`dense -> batch norm -> tanh -> dropout` as each kind of guest whose state is passed in and out.

`train_natively` trains the same network in its own framework. It takes the dropout masks as data.
"""

import functools

import numpy as np
import pytest

import crossgrad as cg

WIDTH = 6
KINDS = [
    pytest.param("torch", marks=pytest.mark.needs("torch")),
    pytest.param("jax", marks=pytest.mark.needs("jax")),
    pytest.param("linen", marks=pytest.mark.needs("jax", "flax")),
    pytest.param("haiku", marks=pytest.mark.needs("jax", "haiku")),
]


def _torch_function(params, state, x, training, rate):
    import torch.nn.functional as F

    norm = state["norm"]
    x = F.batch_norm(x @ params["w"], norm["mean"], norm["var"], params["scale"], training=training)
    return F.dropout(x.tanh(), rate, training), {"norm": norm, "steps": state["steps"] + 1}


def _jax_function(params, state, x, key, train, rate):
    import jax
    import jax.numpy as jnp

    x = x @ params["w"]
    norm = {"mean": x.mean(0), "var": x.var(0)} if train else state["norm"]
    y = jnp.tanh((x - norm["mean"]) / jnp.sqrt(norm["var"] + 1e-5) * params["scale"])
    if train and rate:
        y = y * jax.random.bernoulli(key, 1 - rate, y.shape) / (1 - rate)
    moved = jax.tree.map(lambda old, new: 0.9 * old + 0.1 * new, state["norm"], norm)
    return y, {"norm": moved, "steps": state["steps"] + 1}


def _linen_module(rate):
    from flax import linen

    class Net(linen.Module):
        @linen.compact
        def __call__(self, x, train=False):
            x = linen.Dense(WIDTH, use_bias=False)(x)
            x = linen.BatchNorm(use_running_average=not train, momentum=0.9)(x)
            return linen.Dropout(rate, deterministic=not train)(linen.tanh(x))

    return Net()


def _haiku_transformed(rate):
    import haiku as hk
    import jax.numpy as jnp

    def net(x, is_training):
        x = jnp.tanh(hk.BatchNorm(True, True, 0.9)(hk.Linear(WIDTH, with_bias=False)(x), is_training))
        return hk.dropout(hk.next_rng_key(), rate, x) if is_training else x

    return hk.transform_with_state(net)


def _ingredients(kind, seed, rate):
    """Return the native object, its params and its state."""
    if kind in ("torch", "jax"):
        rng = np.random.default_rng(seed)
        params = {"w": rng.normal(size=(4, WIDTH)).astype("f"), "scale": rng.uniform(1, 2, WIDTH).astype("f")}
        state = {"norm": {"mean": np.zeros(WIDTH, "f"), "var": np.ones(WIDTH, "f")}, "steps": 0}
        return functools.partial(globals()[f"_{kind}_function"], rate=rate), params, state
    import jax

    key, sample = jax.random.key(seed), np.ones((2, 4), "f")
    if kind == "haiku":
        transformed = _haiku_transformed(rate)
        return transformed, *transformed.init(key, sample, True)
    module = _linen_module(rate)
    return module, module.init(key, sample), None


def stateful_guest(kind, seed=0, rate=0.5, **options):
    native, params, state = _ingredients(kind, seed, rate)
    framework = kind if kind in ("torch", "jax") else None
    return cg.wrap(native, framework=framework, params=params, state=state, **options)


def _by_path(tree, prefix=""):
    if not isinstance(tree, dict):
        return {prefix[:-1]: cg.convert(tree, "numpy")}
    return {name: x for key, part in tree.items() for name, x in _by_path(part, f"{prefix}{key}.").items()}


def train_natively(kind, batches, masks, head, lr):
    """Take SGD steps on `sum((net(X) * mask @ head) ** 2) / 2`, where `net` has no dropout.

    Return the weights and state by name, and the inference output for the last batch.
    """
    train = _train_torch if kind == "torch" else functools.partial(_train_jax, kind)
    params, state, output = train(*_ingredients(kind, seed=0, rate=0.0), batches, masks, head, lr)
    return _by_path(params) | _by_path(state), cg.convert(output, "numpy")


def _train_torch(function, params, state, batches, masks, head, lr):
    import torch

    params, state, batches, masks, head = cg.convert(
        (params, state, batches, masks, head), "torch", copy=True
    )
    optimizer = torch.optim.SGD([weight.requires_grad_() for weight in params.values()], lr)
    for X, mask in zip(batches, masks, strict=True):
        Y, state = function(params, state, X, training=True)
        optimizer.zero_grad()
        ((Y * mask @ head) ** 2 / 2).sum().backward()
        optimizer.step()
    return params, state, function(params, state, X, training=False)[0]


def _train_jax(kind, native, params, state, batches, masks, head, lr):
    import jax

    key = jax.random.key(0)
    if kind == "linen":
        params, state = {"params": params["params"]}, {"batch_stats": params["batch_stats"]}

    def apply(params, state, X, train):
        if kind == "linen":
            return native.apply(params | state, X, train=train, mutable=["batch_stats"])
        return (
            native.apply(params, state, key, X, train)
            if kind == "haiku"
            else native(params, state, X, key, train)
        )

    def loss(params, state, X, mask):
        Y, state = apply(params, state, X, True)
        return ((Y * mask @ head) ** 2 / 2).sum(), state

    gradient = jax.jit(jax.grad(loss, has_aux=True))
    for X, mask in zip(batches, masks, strict=True):
        grads, state = gradient(params, state, X, mask)
        params = jax.tree.map(lambda weight, grad: weight - lr * grad, params, grads)
    return params, state, jax.jit(apply, static_argnums=3)(params, state, X, False)[0]
