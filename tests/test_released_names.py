"""Files of the released commit for tf_keras models and SavedModels, whose variables have other names now."""

import contextlib
import pickle

import numpy as np
import pytest
from support import hosts, released
from support.released import X

import crossgrad as cg

pytestmark = pytest.mark.needs("tensorflow")
KERAS_2 = pytest.mark.needs("tf_keras")
FOLDER = released.FOLDER / "former-names"


@pytest.fixture
def old():
    from support import released_names

    return released_names


def recorded(name, key):
    record = np.load(FOLDER / f"{name}.npz")
    return [record[each] for each in record if each.startswith(key)]


def assert_equal(found, expected, atol=0.0):
    for value, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(value, other, rtol=0, atol=atol)


@contextlib.contextmanager
def keeping(variables, named):
    """Expect a warning that names one of these variables, and that they stay as they are."""
    before = [variable.numpy() for variable in variables]
    warning = pytest.warns(cg.CrossgradWarning, match=f"never stored '{named}'.*keep their values")
    with warning if named else contextlib.nullcontext():
        yield
    assert_equal([variable.numpy() for variable in variables], before)


@pytest.mark.parametrize(
    ("name", "unstored"),
    [
        pytest.param("sequential", "1.layers.0.kernel", marks=KERAS_2),
        pytest.param("sequential-native", "1.layers.0.kernel", marks=KERAS_2),
        pytest.param("subclassed", None, marks=KERAS_2),
        pytest.param("subclassed-custom", None, marks=KERAS_2),
        ("loaded", "1.w"),
        ("holder", "1.body.w"),
    ],
)
def test_a_checkpoint_resumes_in_other_weights(old, name, unstored):
    kind, _, variant = name.partition("-")
    options = {"native": {"optimizer": old.keras_adam}, "custom": {"serialize": cg.default_serialize}}
    native, stored = old.NATIVES[kind]()
    model, optimizer = old.chain_around(native, **options.get(variant, {})), cg.Adam(0.1)
    with keeping(old.unstored_of(native), unstored):
        model.from_disk(FOLDER / f"{name}.safetensors", optimizer=optimizer)
    assert_equal(old.values_of(model, stored), recorded(name, "saved"))

    # The next step shows the slots, their counts and the random state.
    for variable, value in zip(old.unstored_of(native), recorded(name, "rest"), strict=True):
        variable.assign(value)
    old.step(model, optimizer)
    assert_equal(old.values_of(model, stored), recorded(name, "stepped"), atol=1e-4)


@KERAS_2
def test_a_deserialize_function_upgrades_its_part(old):
    native, stored = old.sequential()
    model = old.chain_around(native, deserialize=cg.default_deserialize)
    with keeping(old.unstored_of(native), "layers.0.kernel"):
        model.from_bytes((FOLDER / "sequential.safetensors").read_bytes())
    assert_equal(old.values_of(model, stored), recorded("sequential", "saved"))


@KERAS_2
@pytest.mark.parametrize(("name", "width"), [("sequential", 2), ("subclassed", 3), ("loaded", 3)])
def test_a_checkpoint_of_another_model_is_refused(old, name, width):
    native, stored = old.sequential(width)
    model = old.chain_around(native)
    before = old.values_of(model, stored)
    with pytest.raises(cg.CheckpointError, match="does not fit"):
        model.from_disk(FOLDER / f"{name}.safetensors")
    assert_equal(old.values_of(model, stored), before)


def test_a_new_checkpoint_may_not_lack_what_the_release_left_out(old):
    data = old.chain_around(old.Holder(abs)).to_bytes()
    with pytest.raises(cg.CheckpointError, match=r"missing from the file: '1\.body\.w'"):
        old.chain_around(old.holder()[0]).from_bytes(data)


FOR_EACH_HOST = pytest.mark.parametrize(
    "host", [pytest.param(name, marks=pytest.mark.needs(name)) for name in ("torch", "tensorflow", "thinc")]
)


@KERAS_2
@FOR_EACH_HOST
def test_a_hosts_own_file_loads_into_other_weights(old, host):
    native, stored = old.sequential()
    layer = cg.embed(old.chain_around(native), host)
    with keeping(old.unstored_of(native), "1.layers.0.kernel"):
        released.load_weights(host, layer, FOLDER / f"host-{host}.{old.HOST_FILES[host]}")
    assert_equal(old.values_of(layer.model, stored), recorded("host", "saved"))
    np.testing.assert_allclose(hosts.predict(host, layer, X), layer.model.predict(X), atol=1e-4)


@KERAS_2
@FOR_EACH_HOST
def test_a_hosts_file_for_another_model_is_refused(old, host):
    layer = cg.embed(old.chain_around(old.sequential(width=2)[0]), host)
    with pytest.raises(ValueError, match="has shape"):
        released.load_weights(host, layer, FOLDER / f"host-{host}.{old.HOST_FILES[host]}")


@KERAS_2
def test_a_tensorflow_checkpoint_of_a_host_loads_into_other_weights(old):
    import tensorflow as tf

    native, stored = old.sequential()
    layer = cg.embed(old.chain_around(native), "tensorflow")
    tf.train.Checkpoint(layer=layer).read(str(FOLDER / "host-checkpoint")).assert_nontrivial_match()
    assert_equal(old.values_of(layer.model, stored), recorded("host", "saved"))


@KERAS_2
def test_a_pickled_model_is_whole():
    model = pickle.loads((FOLDER / "model.pickle").read_bytes())
    assert_equal([model.predict(X)], recorded("host", "output"), atol=1e-4)


@KERAS_2
@FOR_EACH_HOST
def test_a_pickled_host_layer_runs_and_stays_linked(old, host):
    layer = pickle.loads((FOLDER / f"host-{host}.pickle").read_bytes())
    assert_equal([hosts.predict(host, layer, X)], recorded("host", "output"), atol=1e-4)
    old.step(layer.model, cg.SGD(0.1))
    again = pickle.loads(pickle.dumps(layer))
    for each in (layer, again):
        assert_equal([hosts.predict(host, each, X)], [layer.model.predict(X)], atol=1e-3)


def test_a_loaded_model_is_still_a_function_of_params(tmp_path):
    import tensorflow as tf

    module, params = tf.Module(), released.affine_params()
    specs = [{name: tf.TensorSpec(value.shape) for name, value in params.items()}, tf.TensorSpec([None, 4])]
    module.__call__ = tf.function(released.affine, input_signature=specs)
    tf.saved_model.save(module, tmp_path)
    model = cg.wrap(tf.saved_model.load(tmp_path), framework="tensorflow", params=params)
    found, expected = (
        released.record_of(model),
        released.record_of(cg.wrap(released.affine, framework="tensorflow", params=params)),
    )
    assert_equal(found.values(), expected.values(), atol=1e-4)


@KERAS_2
def test_a_new_tensorflow_checkpoint_of_a_host_holds_every_weight(old, tmp_path):
    import tensorflow as tf

    saved, other = (cg.embed(old.chain_around(old.sequential()[0]), "tensorflow") for _ in range(2))
    path = tf.train.Checkpoint(layer=saved).write(str(tmp_path / "checkpoint"))
    tf.train.Checkpoint(layer=other).read(path).assert_consumed()
    assert_equal(other.model.get_params().values(), saved.model.get_params().values())
