import keras
import pytest
import tensorflow as tf

from crossgrad.testing import Conformance


class MaskedEmbedding(tf.Module):
    def __init__(self, table):
        self.table = tf.Variable(table)

    def __call__(self, ids, mask):
        return tf.gather(self.table, ids) * tf.cast(mask, tf.float32)[..., None]


class Scale(keras.Layer):
    def __init__(self, weight, regularizer=None, constraint=None):
        super().__init__()
        self.weight = weight
        weight.regularizer, weight.constraint = regularizer, constraint

    def call(self, x):
        return x * self.weight


class TestTensorFlow(Conformance):
    framework = "tensorflow"
    lacks = ("submodule_modes",)
    skips = (
        "test_a_mapped_pass_moves_the_random_state_as_forward_does",
        "test_fixed_arrays_keep_their_values",
    )

    def dense(self, weight, bias):
        layer = keras.layers.Dense(len(bias))
        model = keras.Sequential([keras.Input((len(weight),)), layer, keras.layers.Activation("tanh")])
        layer.set_weights([weight, bias])
        return model

    def dropout(self):
        return keras.layers.Dropout(0.5)

    def batch_norm(self, width):
        return keras.layers.BatchNormalization(momentum=0.9, epsilon=1e-5)

    def embedding(self, table):
        return MaskedEmbedding(table)

    def tied(self, weight):
        shared = keras.Variable(weight)
        return keras.Sequential([Scale(shared), Scale(shared)])

    def freeze(self, model):
        model.native.trainable = False

    def native_optimizer(self, native):
        return keras.optimizers.SGD(0.1, momentum=0.9)

    def freeze_bias(self, model):
        model.native.layers[0].bias.trainable = False

    def native_adam(self, native):
        return keras.optimizers.Adam(0.1)

    def lazy_dense(self, n_out):
        return keras.layers.Dense(n_out)

    def regularized(self, weight):
        return Scale(keras.Variable(weight), regularizer=keras.regularizers.L2(1.0))

    def constrained(self, weight):
        return Scale(keras.Variable(weight), constraint=keras.constraints.NonNeg())

    def unconvertible_arrays(self):
        return [tf.constant(["text"]), tf.ragged.constant([[1], [2, 3]]), tf.sparse.eye(2)]

    def modes(self, model):
        layers = model.native._flatten_layers() if isinstance(model.native, keras.Layer) else []
        return (
            [(layer.dtype_policy.name, layer.trainable, len(layer.losses)) for layer in layers],
            keras.config.dtype_policy().name,
            tf.executing_eagerly(),
            tf.config.functions_run_eagerly(),
        )


@pytest.mark.gpu
class TestTensorFlowOnGpu(TestTensorFlow):
    device = "gpu"
