"""What happens when TensorFlow or Keras drops or renames something private."""

import pickle
import pkgutil
import sys
from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from keras.src.backend.common import global_state
from numpy.testing import assert_allclose, assert_array_equal
from support.processes import run_code

import crossgrad as cg
from crossgrad import keras_support
from crossgrad_tensorflow._compat import graphs, randomness, variables
from crossgrad_tensorflow._handle import hooks
from crossgrad_tensorflow._random import reseed
from crossgrad_tensorflow._resize import get_widths

pytestmark = pytest.mark.filterwarnings("error::crossgrad.CrossgradWarning")

X = np.arange(6, dtype="f").reshape(2, 3)


@pytest.fixture(autouse=True)
def forget_probes():
    probes = [keras_support.scope_names, randomness.recognizes_draws, variables.check_tracking_attributes]
    for probe in probes:
        probe.cache_clear()
    yield
    for probe in probes:
        probe.cache_clear()


def summing(**options):
    dense = layers.Dense(2, kernel_initializer="ones")
    return cg.wrap(keras.Sequential([keras.Input((3,)), dense]), **options)


def assert_trains(model):
    Y, backprop = model.begin_update(X)
    assert_array_equal(Y, [[3, 3], [12, 12]])
    backprop(np.ones_like(Y))
    model.finish_update(cg.SGD(0.5))
    assert_array_equal(model.predict(X), [[-7.5, -7.5], [-21, -21]])


def remove(monkeypatch, path):
    """Delete a dotted name from its module, or from whichever base class defines it."""
    owner_path, _, name = path.rpartition(".")
    owner = pkgutil.resolve_name(owner_path)
    for each in getattr(owner, "__mro__", [owner]):
        if name in vars(each):
            monkeypatch.delattr(each, name)
    assert not hasattr(owner, name)


def redirect_keras_scopes(monkeypatch, get, set):
    """Make Keras's own modules reach their thread-local state through these two functions."""
    stand_in = SimpleNamespace(get_global_attribute=get, set_global_attribute=set)
    for name, module in list(sys.modules.items()):
        if name.startswith("keras.src.") and vars(module).get("global_state") is global_state:
            monkeypatch.setattr(module, "global_state", stand_in)


def test_the_probe_finds_keras_scopes_and_nothing_else():
    assert sorted(keras_support.scope_names(keras)) == [
        "autocast_scope",
        "current_call_ctx",
        "stateless_scope",
    ]


def test_a_model_stays_apart_from_its_caller_when_keras_renames_its_scopes(monkeypatch):
    new_names = {"current_call_ctx": "call", "autocast_scope": "casts", "stateless_scope": "no_state"}
    get, set = global_state.get_global_attribute, global_state.set_global_attribute
    redirect_keras_scopes(
        monkeypatch,
        get=lambda name, *args, **kwargs: get(new_names.get(name, name), *args, **kwargs),
        set=lambda name, value: set(new_names.get(name, name), value),
    )
    dropout, weight, seen = layers.Dropout(0.5), keras.Variable(1 + 2**-20), {}
    count = keras.Variable(0.0, trainable=False)

    def inner(x):
        count.assign_add(1)
        return dropout(x) * weight.value

    model = cg.wrap(inner, framework="tensorflow", compile=False)

    class Caller(keras.Layer):
        def call(self, x, training=False):
            seen["output"] = model.predict(np.ones(64, "f"))
            return x

    with keras.StatelessScope():
        Caller(dtype="mixed_float16")(X, training=True)
    assert_array_equal(seen["output"], np.full(64, 1 + 2**-20, "f"))  # neither dropped nor rounded
    assert count.numpy() == 1


def test_scopes_that_keras_keeps_elsewhere_give_an_error(monkeypatch):
    elsewhere = {}

    def get(name, default=None, set_to_default=False):
        return elsewhere.setdefault(name, default) if set_to_default else elsewhere.get(name, default)

    redirect_keras_scopes(monkeypatch, get=get, set=elsewhere.__setitem__)
    with pytest.raises(cg.NotSupportedError, match="stateless scopes"):
        summing().predict(X)


def masks_after_seeding(model):
    cg.seed(1)
    return model.begin_update(np.ones(64, "f"))[0]


def test_seeding_works_when_keras_renames_a_generators_seed(monkeypatch):
    native = layers.Dropout(0.5)
    native.seed_generator._renamed = vars(native.seed_generator).pop("_initial_seed")
    monkeypatch.setattr(keras.random.SeedGenerator, "get_config", lambda self: {"seed": self._renamed})
    model = cg.wrap(native, compile=False)
    assert_array_equal(masks_after_seeding(model), masks_after_seeding(model))


def test_seeding_fails_each_time_if_a_generators_seed_is_gone():
    native = layers.Dropout(0.5)
    del native.seed_generator._initial_seed
    model = cg.wrap(native, compile=False)
    assert_array_equal(model.predict(X), X)
    cg.seed(1)
    for _ in range(2):
        with pytest.raises(cg.NotSupportedError, match=r"SeedGenerator.*cg\.seed"):
            model.predict(X)


def test_renamed_random_operations_are_still_seeded_and_are_not_taken_as_repeatable(monkeypatch):
    def normal(shape):  # a real operation with hidden state, whose name has none of the known prefixes
        seed, seed2 = tf.compat.v1.get_seed(None)
        return tf.raw_ops.ParameterizedTruncatedNormal(
            shape=shape, means=0.0, stdevs=1.0, minvals=-9.0, maxvals=9.0, seed=seed, seed2=seed2
        )

    assert randomness.recognizes_draws()
    randomness.recognizes_draws.cache_clear()
    monkeypatch.setattr(tf.random, "normal", normal)
    handles, register = [], hooks.seeding.register
    monkeypatch.setattr(hooks.seeding, "register", lambda handle: (handles.append(handle), register(handle)))
    model = cg.wrap(lambda x: x * tf.random.normal([64]), framework="tensorflow", compile=True)
    assert_array_equal(masks_after_seeding(model), masks_after_seeding(model))
    with pytest.raises(cg.NotSupportedError, match="random operations whose names"):
        reseed(handles[0], 1)


def test_draws_in_a_nested_function_are_found_through_the_public_api_too():
    nested = tf.function(lambda: tf.random.uniform([2]))
    graph = tf.function(lambda: nested() + 1).get_concrete_function().graph
    public_only = SimpleNamespace(get_operations=graph.get_operations, as_graph_def=graph.as_graph_def)
    assert "RandomUniform" in graphs.operation_types(graph)
    assert graphs.operation_types(public_only) == graphs.operation_types(graph)


def test_without_the_direct_call_a_model_runs_eagerly(monkeypatch):
    remove(monkeypatch, "tensorflow.python.eager.core._status_to_exception")
    with pytest.warns(cg.CrossgradWarning, match="eagerly.*_status_to_exception"):
        assert_trains(summing())
    with pytest.raises(cg.NotSupportedError, match="_status_to_exception"):
        summing(compile=True).predict(X)


def test_a_missing_function_to_intercept_is_named_with_its_purpose(monkeypatch):
    remove(monkeypatch, "tensorflow.python.ops.custom_gradient._graph_mode_decorator")
    with pytest.raises(cg.NotSupportedError, match=r"custom_gradient._graph_mode_decorator.*recomputed"):
        summing(compile=False).predict(X)


FEATURES = {
    "copy": lambda model, path: model.copy(),
    "save": lambda model, path: model.to_disk(path / "a.weights.h5", format="native"),
    "embed": lambda model, path: cg.embed(model, "tensorflow"),
    "resize": lambda model, path: model.resize_input(5),
}


@pytest.mark.parametrize(
    ("feature", "path"),
    [
        ("copy", "keras.src.ops.function.make_node_key"),
        ("copy", "keras.src.saving.keras_saveable.KerasSaveable"),
        ("save", "keras.src.saving.saving_lib._save_state"),
        ("save", "keras.src.saving.saving_lib.H5IOStore.make"),
        ("embed", "keras.Variable._direct_assign"),
        ("embed", "keras.Variable._export_to_saved_model_graph"),
        ("embed", "keras.Layer._trackable_children"),
        ("embed", "keras.Layer._track_trackable"),
    ],
)
def test_a_missing_name_fails_only_its_feature(feature, path, monkeypatch, tmp_path):
    model = summing(compile=False)
    with monkeypatch.context() as patch:
        remove(patch, path)
        with pytest.raises(cg.NotSupportedError, match=f"lacks .*{path.rpartition('.')[2]}"):
            FEATURES[feature](model, tmp_path)
        assert_array_equal(model.predict(X), [[3, 3], [12, 12]])
    assert_trains(model)


@pytest.mark.parametrize("name", ["_build_shapes_dict", "_inbound_nodes"])
def test_resizing_checks_before_it_changes_anything(name):
    model = summing()
    del vars(model.native.layers[0])[name]
    with pytest.raises(cg.NotSupportedError, match=name):
        model.resize_input(5)
    assert model.get_params()["layers.0.kernel"].shape == (3, 2)


def test_widths_are_unknown_if_the_graph_cannot_be_read():
    inputs = keras.Input((3,))
    handle = hooks.adapt(keras.Model(inputs, layers.Dense(2)(inputs)), None, "auto")
    assert get_widths(handle)[:2] == (3, 2)
    del vars(handle.native)["_nodes_by_depth"]
    assert get_widths(handle)[:2] == (None, None)


def test_a_layer_without_its_list_of_weights_is_refused():
    native = layers.Dense(2)
    del vars(native)["_non_trainable_variables"]
    with pytest.raises(cg.NotSupportedError, match="_non_trainable_variables"):
        cg.wrap(native)


def test_a_variable_without_its_storage_is_refused():
    variable = keras.Variable([1.0])
    del vars(variable)["_value"]
    with pytest.raises(cg.NotSupportedError, match=r"Variable\._value"):
        variables.storage_of(variable)


def test_a_module_with_unknown_bookkeeping_is_refused(monkeypatch):
    class Identity(tf.Module):
        def __call__(self, x):
            return x

    native = Identity()
    monkeypatch.setattr(
        tf.Module, "__setattr__", lambda self, key, value: vars(self).update({f"_{key}": value})
    )
    with pytest.raises(cg.NotSupportedError, match="_self_"):
        cg.wrap(native)


def test_an_optimizer_that_hides_its_rate_is_not_traced():
    rate = [0.0]

    class Renamed(keras.optimizers.SGD):
        def _get_current_learning_rate(self):
            return rate[0]

    def make(native):
        optimizer = Renamed()
        del vars(optimizer)["_learning_rate"]
        return optimizer

    model = summing(optimizer=make)
    for rate[0] in (0.25, 0.5):
        model.begin_update(X[:1])[1](np.ones((1, 2)))
        model.finish_update()
    assert_allclose(model.get_params()["layers.0.bias"], -0.75)


def test_names_that_are_bound_on_import_fall_back_or_fail_only_their_feature():
    run_code("""
        import keras, numpy as np, pytest, tensorflow as tf
        from keras.src.backend.common import masking
        from tensorflow.python import pywrap_tfe
        from tensorflow.python.eager import forwardprop_util
        from tensorflow.python.framework import ops

        import crossgrad as cg

        # TensorFlow and Keras need these themselves, so they are gone only while the plugin loads.
        with pytest.MonkeyPatch.context() as patch:
            patch.delattr(masking, "get_keras_mask")
            patch.delattr(forwardprop_util, "pack_tangents")
            patch.delattr(pywrap_tfe, "TFE_Py_FastPathExecute")
            patch.setattr(ops, "EagerTensor", None)
            patch.setattr(tf, "constant", lambda *args: object())  # its class has none of the shortcuts
            from crossgrad_tensorflow._compat import tensors
            patch.setattr(tf, "constant", tf.compat.v2.constant)
            tensors.EagerTensor = tf.__internal__.EagerTensor
            from crossgrad_tensorflow import _ops
            from crossgrad_tensorflow._compat import hosting, layers

        assert tensors.static_shape is tensors._public_shape
        X = np.float32([[1, 2, 3]])
        model = cg.wrap(keras.layers.Dense(1, kernel_initializer="ones"), compile=True)
        with pytest.warns(cg.CrossgradWarning, match="get_keras_mask"):
            model.initialize(X)
        Y, backprop = model.begin_update(X)
        backprop(np.ones_like(Y))
        model.finish_update(cg.SGD(0.5))
        assert (Y, model.predict(X)) == (6, -1.5)
        assert cg.get_ops("tensorflow").square(tf.constant(3.0)) == 9
        with pytest.raises(cg.NotSupportedError, match="pack_tangents"):
            cg.embed(model, "tensorflow")(X)
    """)


def test_a_released_pickle_finds_the_class_of_an_embedded_weight():
    weight = cg.embed(cg.Linear(2, n_in=3), "tensorflow").weights[0]
    assert pickle.loads(b"ccrossgrad_tensorflow._embed\n_Weight\n.") is type(weight)


def test_the_framework_the_host_and_the_ops_load_only_on_use():
    run_code("""
        import sys
        import crossgrad as cg, crossgrad_tensorflow

        assert not {"tensorflow", "keras"} & sys.modules.keys()
        assert cg.wrap(lambda x: x, framework="tensorflow").native(1) == 1
        assert not {"crossgrad_tensorflow._host", "crossgrad_tensorflow._ops"} & sys.modules.keys()
    """)
