"""Networks with everything that a resume must restore. As a script, it is the new process that resumes."""

import sys
from pathlib import Path

import numpy as np

import crossgrad as cg

WIDTH = 4


def _numpy(native, **options):
    return cg.chain(cg.Linear(WIDTH), cg.Dropout(0.3), cg.Relu(), cg.Linear(WIDTH))


def _torch(native, **options):
    import torch
    from torch import nn

    module = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Dropout(0.3))
    kind = {"adam": torch.optim.Adam, "sgd": torch.optim.SGD}.get(native)
    return cg.wrap(module, optimizer=kind and (lambda m: kind(m.parameters(), lr=0.01)), **options)


def _tensorflow(native, **options):
    import keras
    from keras import layers

    network = keras.Sequential([layers.Dense(WIDTH), layers.BatchNormalization(), layers.Dropout(0.3)])
    kind = {"adam": keras.optimizers.Adam, "sgd": keras.optimizers.SGD}.get(native)
    rate = keras.optimizers.schedules.ExponentialDecay(0.01, 3, 0.5)
    return cg.wrap(network, optimizer=kind and (lambda _: kind(rate)), **options)


def _mxnet(native, **options):
    from crossgrad_mxnet import import_mxnet

    gluon = import_mxnet().gluon
    block = gluon.nn.Sequential()
    block.add(gluon.nn.Dense(WIDTH), gluon.nn.BatchNorm(), gluon.nn.Dropout(0.3))
    block.initialize()
    return cg.wrap(
        block, optimizer=native and (lambda b: gluon.Trainer(b.collect_params(), native)), **options
    )


def _jax(native, **options):
    import jax

    def apply(params, x, key, train):
        y = x @ params["w"]
        return y * jax.random.bernoulli(key, 0.7, y.shape) if train else y

    def own(_):
        import optax

        return getattr(optax, native)(optax.exponential_decay(0.01, 3, 0.5))

    params = {"w": np.random.normal(size=(WIDTH, WIDTH)).astype("f")}
    return cg.wrap(apply, framework="jax", params=params, optimizer=native and own, **options)


def _flax(native, **options):
    from flax import nnx

    rngs = nnx.Rngs(int(np.random.randint(1000)))
    parts = nnx.Linear(WIDTH, WIDTH, rngs=rngs), nnx.BatchNorm(WIDTH, rngs=rngs), nnx.Dropout(0.3, rngs=rngs)
    return cg.wrap(nnx.Sequential(*parts), **options)


def _thinc(native, **options):
    from thinc.api import Adam, Linear, Relu, chain

    network = chain(Relu(WIDTH, WIDTH, dropout=0.3), Linear(WIDTH, WIDTH))
    network.initialize(batch(0)[0], batch(0)[1])
    return cg.wrap(network, optimizer=native and (lambda _: Adam(0.01)), **options)


def batch(step):
    return np.random.default_rng(step).normal(size=(2, 8, WIDTH)).astype("f")


def build(kinds, seed, native=None):
    """Return a chain with a block of each kind, and its optimizer. `native` names the blocks' own."""
    blocks = [globals()[f"_{kind}"] for kind in kinds]
    for block in blocks:  # imports each framework, which seeding needs
        block(None)
    cg.seed(seed)
    scaler = cg.GradScaler(4.0, growth_interval=3)
    model = cg.chain(*(block(native, grad_scaler=scaler) for block in blocks), cg.Linear(WIDTH))
    model.initialize(*batch(0))
    settings = {"weight_decay": 0.1, "max_grad_norm": 1.0, "averages": True}
    groups = {"*bias": {"lr": lambda t: 0.02 / (2 + t), "weight_decay": 0.0}}
    return model, cg.Adam(lambda t: 0.05 / (1 + t), groups=groups, **settings)


def train(model, optimizer, steps):
    for step in steps:
        X, Y = batch(step)
        output, backprop = model.begin_update(X)
        backprop(cg.mean_squared_error(output, Y)[1])
        model.finish_update(optimizer)


def outcome(model, optimizer):
    """Return, as bytes, all that training leaves behind."""
    found = {**model.get_params(), **model.get_state(), "output": model.predict(batch(99)[0])}
    with model.use_params(optimizer.averages):
        found |= {f"average of {name}": value for name, value in model.get_params().items()}
    if scaler := model.grad_scaler:
        found["scaler"] = np.array([scaler.scale, scaler.good_steps])
    return {name: value.tobytes().hex() for name, value in found.items()}


if __name__ == "__main__":
    import json

    kinds, *paths = sys.argv[1:]
    for path in map(Path, paths):
        model, optimizer = build(kinds.split("+"), seed=2, native=None if path.stem == "shared" else "adam")
        model.from_disk(path, optimizer=optimizer)
        train(model, optimizer, range(10, 20))
        path.with_suffix(".json").write_text(json.dumps(outcome(model, optimizer)))
