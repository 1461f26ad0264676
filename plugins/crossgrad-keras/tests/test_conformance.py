import keras
import pytest
from keras import ops

from crossgrad.testing import Conformance


class MaskedEmbedding(keras.Layer):
    def __init__(self, table):
        super().__init__()
        self.table = keras.Variable(table)
        self.built = True

    def call(self, inputs):
        ids, mask = inputs
        return ops.take(self.table, ids, axis=0) * ops.cast(mask, "float32")[..., None]


class Formula(keras.Layer):
    """One of the kit's plain functions as a layer, so that this plugin runs it and not the back end's."""

    def __init__(self, function, **values):
        super().__init__()
        self.function = function
        self.params = {name: keras.Variable(value) for name, value in values.items()}

    def call(self, inputs):
        args = inputs if isinstance(inputs, tuple | list) else [inputs]
        values = {name: variable.value for name, variable in self.params.items()}
        return self.function(values, *args) if values else self.function(*args)


class Scale(keras.Layer):
    def __init__(self, weight):
        super().__init__()
        self.weight = weight

    def call(self, x):
        return x * self.weight


class TestKeras(Conformance):
    framework = "keras"
    memory_steps = 500
    lacks_dtypes = ("float64", "int64", "uint64", "complex128") if keras.backend.backend() == "jax" else ()

    def _function(self, function, **params):
        return Formula(function, **params)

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

    def modes(self, model):
        layers = model.native._flatten_layers()
        return [
            (layer.dtype_policy.name, layer.trainable) for layer in layers
        ], keras.config.dtype_policy().name


@pytest.mark.gpu
class TestKerasOnGpu(TestKeras):
    device = "gpu"
