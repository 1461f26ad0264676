"""One back end's part in the test that files and training agree between back ends. It runs as a script."""

import json
import sys
from pathlib import Path

import keras
import numpy as np

import crossgrad as cg

from .keras_networks import TARGET, Nested, X, body, head, randomized


def _train(model, optimizer, steps):
    for _ in range(steps):
        Y, backprop = model.begin_update(X)
        backprop(2 * (Y - TARGET) / Y.size)
        model.finish_update(optimizer)


def _chain(seed):
    """Return layers with both kinds of optimizer, and the shared one."""
    nested = cg.wrap(Nested()).initialize(X)
    rng = np.random.default_rng(seed)
    params = sorted(nested.get_params().items())
    nested.set_params({name: rng.normal(scale=0.5, size=value.shape).astype("f") for name, value in params})
    first = randomized(
        keras.Sequential(
            [body(seed, dropout=0), keras.Sequential([keras.Input((3,)), keras.layers.Dense(4)])]
        ),
        seed,
    )
    own = cg.wrap(first, optimizer=lambda _: keras.optimizers.SGD(0.05, momentum=0.9)).initialize(X)
    return cg.chain(own, nested), cg.SGD(0.05, momentum=0.9)


def _guest(seed):
    guest = cg.Linear(3, n_in=4)
    rng = np.random.default_rng(seed)
    guest.set_params(
        {name: rng.normal(size=value.shape).astype("f") for name, value in guest.get_params().items()}
    )
    return guest


def start(folder):
    """Write the files that the first back end goes on from."""
    model, optimizer = _chain(0)
    _train(model, optimizer, steps=1)
    model.to_disk(folder / "chain", optimizer=optimizer)
    layer = cg.embed(_guest(0), "keras")
    net = keras.Sequential([keras.Input((4,)), layer, head()])
    net.compile(keras.optimizers.SGD(0.05, momentum=0.9), "mse")
    net.train_on_batch(X, TARGET)
    net.save(folder / "net.keras")
    (folder / "name").write_text(layer.name)


def go_on(source, folder):
    """Resume from the files in `source`, take a step, and write them to `folder`. Return what they hold."""
    model, optimizer = _chain(1)
    model.from_disk(source / "chain", optimizer=optimizer)
    _train(model, optimizer, steps=1)
    name = (source / "name").read_text()
    # A file from torch names Keras's optimizer class for that back end.
    classes = {name: cg.embed(_guest(1), "keras"), "SGD": keras.optimizers.SGD}
    net = keras.models.load_model(source / "net.keras", custom_objects=classes)
    net.train_on_batch(X, TARGET)
    folder.mkdir()
    model.to_disk(folder / "chain", optimizer=optimizer)
    net.save(folder / "net.keras")
    (folder / "name").write_text(name)
    values = model.get_params() | model.get_state() | net.layers[0].model.get_params()
    return {name: value.tolist() for name, value in values.items()}


if __name__ == "__main__":
    source, folder = map(Path, sys.argv[1:])
    values = go_on(source, folder)
    (folder / "values.json").write_text(json.dumps(values))
