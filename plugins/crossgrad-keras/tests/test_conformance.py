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
    def __init__(self, weight, regularizer=None, constraint=None):
        super().__init__()
        self.weight = weight
        weight.regularizer, weight.constraint = regularizer, constraint

    def call(self, x):
        return x * self.weight


class TestKeras(Conformance):
    framework = "keras"
    lacks = ("submodule_modes", "unconvertible_arrays")
    lacks_dtypes = ("float64", "int64", "uint64", "complex128") if keras.backend.backend() == "jax" else ()
    skips = (
        "test_a_0d_output_stays_0d",
        "test_a_changed_python_value_is_seen",
        "test_a_copy_of_a_function_has_params_of_its_own",
        "test_a_functions_params_and_outputs_keep_their_nesting",
        "test_an_integer_among_the_params_is_frozen",
        "test_an_interrupt_leaks_no_mode",
        "test_keywords_and_constants_reach_a_function",
        "test_only_a_training_pass_keeps_a_functions_new_state",
        "test_the_callers_params_are_not_trained",
        "test_the_demo_stage_has_the_widths_asked_for",
    )
    if keras.backend.backend() == "torch":
        skips += (
            "test_a_mapped_pass_moves_the_random_state_as_forward_does",
            "test_an_immutable_array_cannot_be_written_through_a_view",
            "test_fixed_arrays_keep_their_values",
            "test_float64_weights_keep_their_digits",
            "test_reusable_residuals_serve_twice",
        )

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

    def modes(self, model):
        layers = model.native._flatten_layers()
        return [
            (layer.dtype_policy.name, layer.trainable) for layer in layers
        ], keras.config.dtype_policy().name


@pytest.mark.gpu
class TestKerasOnGpu(TestKeras):
    device = "gpu"
