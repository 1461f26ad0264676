"""The conformance kit on SavedModels, tf_keras models and functions with state."""

import functools
import tempfile

import keras
import numpy as np
import pytest
import tensorflow as tf

from crossgrad.testing import ArrayConformance, Conformance

ALWAYS_LACKING = ("resize", "native_files", "submodule_modes")
ONLY_IN_KERAS = ("lazy_layers", "own_losses", "constraints")


@pytest.mark.slow
class Kind(Conformance):
    framework = "tensorflow"
    skips = (
        "test_a_mapped_pass_moves_the_random_state_as_forward_does",
        "test_fixed_arrays_keep_their_values",
    )

    def native_optimizer(self, native):
        return keras.optimizers.SGD(0.1, momentum=0.9)

    def native_adam(self, native):
        return keras.optimizers.Adam(0.1)

    def modes(self, model):
        return tf.executing_eagerly(), tf.config.functions_run_eagerly()


# These run no model of the kind, and test_conformance.py has them.
for _name in vars(ArrayConformance):
    if _name.startswith("test_"):
        setattr(Kind, _name, None)


@pytest.mark.needs("tf_keras")
class TestTfKeras(Kind):
    lacks = (*ALWAYS_LACKING, "mixed_precision")
    skips = (*Kind.skips, "test_one_weight_may_be_frozen_alone")  # it freezes only whole layers

    @property
    def k2(self):
        import tf_keras

        return tf_keras

    def dense(self, weight, bias):
        layer = self.k2.layers.Dense(len(bias), "tanh")
        model = self.k2.Sequential([self.k2.Input((len(weight),)), layer])
        layer.set_weights([weight, bias])
        return model

    def dropout(self):
        return self.k2.layers.Dropout(0.5)

    def batch_norm(self, width):
        return self.k2.layers.BatchNormalization(momentum=0.9, epsilon=1e-5)

    def embedding(self, table):
        class Masked(self.k2.layers.Embedding):
            def call(self, inputs):
                return super().call(inputs[0]) * tf.cast(inputs[1], tf.float32)[..., None]

        layer = Masked(*table.shape)
        layer.build(None)
        layer.set_weights([table])
        return layer

    def freeze(self, model):
        model.native.trainable = False

    def native_optimizer(self, native):
        return self.k2.optimizers.SGD(0.1, momentum=0.9)

    def native_adam(self, native):
        return self.k2.optimizers.Adam(0.1)

    def lazy_dense(self, n_out):
        return self.k2.layers.Dense(n_out)

    def _scale(self, weight, **options):
        class Scale(self.k2.layers.Layer):
            def call(self, x):
                return x * self.weight

        layer = Scale()
        layer.weight = layer.add_weight("weight", weight.shape, **options)
        layer.weight.assign(weight)
        return layer

    def regularized(self, weight):
        return self._scale(weight, regularizer=self.k2.regularizers.L2(1.0))

    def constrained(self, weight):
        return self._scale(weight, constraint=self.k2.constraints.NonNeg())


def _dense(module, x, training):
    return tf.tanh(x @ module.weight + module.bias)


def _dropout(module, x, training):
    return tf.nn.dropout(x, 0.5) if training else x


def _normalize(params, state, x, training):
    mean, variance = tf.nn.moments(x, 0) if training else (state["mean"], state["variance"])
    new_state = {
        "mean": 0.9 * state["mean"] + 0.1 * mean,
        "variance": 0.9 * state["variance"] + 0.1 * variance,
    }
    return (x - mean) * tf.math.rsqrt(variance + 1e-5) * params["scale"], new_state


def _batch_norm(module, x, training):
    y, state = _normalize(vars(module), vars(module), x, training)
    for name in state if training else ():
        getattr(module, name).assign(state[name])
    return y


def _embedding(module, ids, mask, training):
    return tf.gather(module.table, ids) * tf.cast(mask, tf.float32)[..., None]


@functools.cache
def _saved(function, specs, shapes):
    module, folder = tf.Module(), tempfile.TemporaryDirectory()
    for name, shape in shapes:
        setattr(module, name, tf.Variable(tf.zeros(shape), trainable=name not in ("mean", "variance")))
    module.__call__ = tf.function(lambda *args, training: function(module, *args, training), autograph=False)
    for training in (False, True):
        module.__call__.get_concrete_function(*specs, training=training)
    tf.saved_model.save(module, folder.name)
    return folder


def _loaded(function, *specs, **values):
    shapes = tuple((name, value.shape) for name, value in values.items())
    loaded = tf.saved_model.load(_saved(function, specs, shapes).name)
    for name, value in values.items():
        getattr(loaded, name).assign(value)
    return loaded


class TestSavedModel(Kind):
    lacks = (*ALWAYS_LACKING, *ONLY_IN_KERAS, "mixed_precision")

    def dense(self, weight, bias):
        return _loaded(_dense, tf.TensorSpec((None, len(weight))), weight=weight, bias=bias)

    def dropout(self):
        return _loaded(_dropout, tf.TensorSpec((None, None)))

    def batch_norm(self, width):
        ones = np.ones(width, "f")
        return _loaded(_batch_norm, tf.TensorSpec((None, width)), scale=ones, mean=0 * ones, variance=ones)

    def embedding(self, table):
        specs = tf.TensorSpec((None, None), tf.int64), tf.TensorSpec((None, None), tf.bool)
        return _loaded(_embedding, *specs, table=table)

    def freeze(self, model):
        model.native.trainable_variables = []

    def freeze_bias(self, model):
        model.native.trainable_variables = [model.native.weight]


def _counted_dense(params, state, x):
    return tf.tanh(x @ params["weight"] + params["bias"]), {"calls": state["calls"] + 1}


class TestFunctionWithState(Kind):
    lacks = (*ALWAYS_LACKING, *ONLY_IN_KERAS, "freezing", "shared_natives")
    skips = (
        *Kind.skips,
        "test_a_mapped_backward_pass_equals_a_loop",  # it writes its state, so the core loops
        "test_a_model_is_found_by_its_type",
    )

    def wrap(self, native, **options):
        if isinstance(native, dict):
            native, options = (
                native["function"],
                {**options, "params": native["params"], "state": native["state"]},
            )
        return super().wrap(native, **options)

    def dense(self, weight, bias):
        return {"function": _counted_dense, "params": {"weight": weight, "bias": bias}, "state": {"calls": 0}}

    def dropout(self):
        def drop(params, state, x, training):
            return keras.random.dropout(x, 0.5) if training else x, state

        return {"function": drop, "params": None, "state": {}}

    def batch_norm(self, width):
        ones = np.ones(width, "f")
        return {
            "function": _normalize,
            "params": {"scale": ones},
            "state": {"mean": 0 * ones, "variance": ones},
        }

    def embedding(self, table):
        def embed(params, state, ids, mask):
            return tf.gather(params["table"], ids) * tf.cast(mask, tf.float32)[..., None], state

        return {"function": embed, "params": {"table": table}, "state": {}}
