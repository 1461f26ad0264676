"""Models whose variables have other names than in the released commit, and the script that stored them.

Run `python -m support.released_names` in tests/ with that commit installed, as for `released`.
"""

import pickle
import tempfile

import numpy as np
import tensorflow as tf

import crossgrad as cg
from support import released
from support.released import X

FOLDER = released.FOLDER / "former-names"


def random_variable(*shape, trainable=True):
    return tf.Variable(np.random.normal(size=shape).astype("f"), trainable=trainable)


def sequential(width=3):
    import tf_keras

    layers = [tf_keras.Input((4,)), tf_keras.layers.Dense(4), tf_keras.layers.Dense(width)]
    model = tf_keras.Sequential(layers)
    model._train_counter.assign(np.random.randint(1, 2**40))
    return model, [*model.layers[1].weights, model._train_counter]


def subclassed():
    import tf_keras

    class Net(tf_keras.Model):
        def __init__(self):
            super().__init__()
            self.first, self._second = tf_keras.layers.Dense(4), tf_keras.layers.Dense(4)
            self.norm = tf_keras.layers.BatchNormalization()
            self._noise = tf.random.Generator.from_seed(np.random.randint(2**30))

        def call(self, x):
            # Always as in training, since the release did not tell a tf_keras model the mode.
            return self._second(self.norm(tf.sin(self.first(x)), training=True) + self._noise.normal([5, 4]))

    model = Net()
    model(X)
    return model, model.weights[:8]


def loaded():
    module = tf.Module()
    module.w = random_variable(4, 4)
    module.__call__ = tf.function(lambda x: x @ module.w, input_signature=[tf.TensorSpec([None, 4])])
    with tempfile.TemporaryDirectory() as folder:
        tf.saved_model.save(module, folder)
        return tf.saved_model.load(folder), []


class Holder(tf.Module):
    def __init__(self, body):
        self.body, self.scale = body, random_variable(4)

    def __call__(self, x):
        return self.body(x) * self.scale


def holder():
    module = Holder(loaded()[0])
    return module, [module.scale]


# Each gives a native model, and those of its variables that the release stored.
NATIVES = {"sequential": sequential, "subclassed": subclassed, "loaded": loaded, "holder": holder}
HOST_FILES = {"torch": "pt", "tensorflow": "weights.h5", "thinc": "bin"}


def keras_adam(native):
    import keras

    return keras.optimizers.Adam(0.1)


def chain_around(native, **options):
    return cg.chain(cg.Linear(4, n_in=4), cg.wrap(native, framework="tensorflow", compile=False, **options))


def step(model, optimizer):
    Y, backprop = model.begin_update(X)
    backprop(np.cos(np.arange(Y.size, dtype="f")).reshape(Y.shape))
    model.finish_update(optimizer)


def values_of(model, stored):
    return [*model.layers[0].get_params().values(), *(variable.numpy() for variable in stored)]


def write_checkpoint(name, build, **options):
    """Record the values at the time of saving, and after one more step."""
    native, stored = build()
    model, optimizer = chain_around(native, **options), cg.Adam(0.1)
    step(model, optimizer)
    model.to_disk(FOLDER / f"{name}.safetensors", optimizer=optimizer)
    saved = values_of(model, stored)
    # What was not stored, so that a test can put it in place and take the same step.
    rest = [each.numpy() for each in unstored_of(native)]
    step(model, optimizer)
    record = {"saved": saved, "rest": rest, "stepped": values_of(model, stored)}
    np.savez(FOLDER / f"{name}.npz", **{f"{key}{i}": a for key in record for i, a in enumerate(record[key])})


def unstored_of(native):
    if isinstance(native, Holder):
        return [native.body.w]
    if hasattr(native, "w"):
        return [native.w]
    return [] if hasattr(native, "norm") else native.layers[0].weights


def write_host_files():
    native, stored = sequential()
    model = chain_around(native)
    for host, suffix in HOST_FILES.items():
        layer = cg.embed(model, host)
        released.save_weights(host, layer, FOLDER / f"host-{host}.{suffix}")
        (FOLDER / f"host-{host}.pickle").write_bytes(pickle.dumps(layer))
        if host == "tensorflow":
            tf.train.Checkpoint(layer=layer).write(str(FOLDER / "host-checkpoint"))
    (FOLDER / "model.pickle").write_bytes(pickle.dumps(model))
    saved = {f"saved{index}": value for index, value in enumerate(values_of(model, stored))}
    np.savez(FOLDER / "host.npz", output=model.predict(X), **saved)


if __name__ == "__main__":
    for name, build in NATIVES.items():
        write_checkpoint(name, build)
    write_checkpoint("sequential-native", sequential, optimizer=keras_adam)
    write_checkpoint("subclassed-custom", subclassed, serialize=cg.default_serialize)
    write_host_files()
