import pickle

import keras
import numpy as np
import pytest
from keras import layers, ops
from numpy.testing import assert_allclose, assert_array_equal
from support.keras_networks import TARGET, X, assert_same_weights, body, fitted, head, randomized

import crossgrad as cg

pytestmark = pytest.mark.filterwarnings("error::crossgrad.CrossgradWarning")


def linear(seed=0):
    """Return a NumPy guest, and the same layer in Keras."""
    twin = randomized(keras.Sequential([keras.Input((4,)), layers.Dense(3)]), seed)
    guest = cg.Linear(3, n_in=4)
    kernel, bias = twin.get_weights()
    guest.set_params({"weight": kernel.T, "bias": bias})
    return guest, twin


def test_fit_trains_a_numpy_guest_like_kerass_own_layer():
    guest, twin = linear()
    expected, net = fitted(twin, head()), fitted(cg.embed(guest, "keras"), head())
    assert_allclose(net.predict(X, verbose=0), expected.predict(X, verbose=0), atol=1e-5)
    assert_allclose(guest.predict(X), twin.predict(X, verbose=0), atol=1e-5)


def test_fit_trains_statistics_losses_constraints_and_frozen_weights_like_keras():
    expected, native, last = fitted(body(dropout=0), head()), body(dropout=0), head()
    layer = cg.embed(native, "keras", add_losses=False)
    net = fitted(layer, last)
    assert_same_weights(keras.Sequential([native, last]), expected)
    assert_allclose(net.history.history["loss"], expected.history.history["loss"], rtol=1e-4)
    assert layer.named_variables is layer.embedded
    assert_array_equal(layer.named_variables["layers.1.kernel"].numpy(), native.layers[1].kernel.numpy())


def test_either_side_may_write_a_weight():
    native = head()
    net = keras.Sequential([keras.Input((3,)), cg.embed(native, "keras")])
    inputs = X[:, :3]
    net.predict(inputs, verbose=0)
    randomized(native, 5)
    assert_allclose(net.predict(inputs, verbose=0), ops.convert_to_numpy(head(5)(inputs)), atol=1e-6)
    net.set_weights(head(6).get_weights())
    assert_same_weights(native, head(6))


def test_a_guests_write_to_its_weight_reaches_the_host():
    native = keras.Sequential([keras.Input((4,)), layers.SpectralNormalization(layers.Dense(3), 30)])
    kernel = native.layers[0].layer.kernel
    kernel.assign(kernel * 5)
    net = keras.Sequential([keras.Input((4,)), cg.embed(native, "keras"), head()])
    net.compile(keras.optimizers.SGD(1e-4), "mse")
    net.fit(X, TARGET, batch_size=4, epochs=2, verbose=0)
    assert_allclose(np.linalg.norm(kernel.numpy(), 2), 1, rtol=0.02)


def test_masks_follow_kerass_seed_and_differ_between_calls_and_layers():
    def masks():
        keras.utils.set_random_seed(0)
        first, second = (cg.embed(layers.Dropout(0.5), "keras") for _ in range(2))
        return [
            ops.convert_to_numpy(each(np.ones((1, 64), "f"), training=True))
            for each in (first, first, second)
        ]

    found = masks()
    assert_array_equal(found, masks())
    assert len({mask.tobytes() for mask in found}) == 3


def test_embedding_leaves_later_initial_weights_alone():
    def kernel(*before):
        keras.utils.set_random_seed(0)
        for guest in before:
            cg.embed(guest, "keras")
        return keras.Sequential([keras.Input((3,)), layers.Dense(2)]).get_weights()[0]

    assert_array_equal(kernel(cg.Linear(2, n_in=2)), kernel())


def test_a_frozen_layer_keeps_weights_and_statistics():
    native = body(penalties=False)
    layer = cg.embed(native, "keras")
    layer.trainable = False
    fitted(layer, head(), steps=1)
    assert_same_weights(native, body(penalties=False))


def test_a_model_that_is_embedded_twice_is_stepped_once():
    def twice(first, second):
        return fitted(
            layers.Dense(3, kernel_initializer="ones"),
            first,
            layers.Dense(3, kernel_initializer="ones"),
            second,
        )

    native, twin = head(), head()
    twice(cg.embed(native, "keras"), cg.embed(native, "keras"))
    twice(twin, keras.Sequential([twin]))
    assert_same_weights(native, twin)


def test_a_file_resumes_with_the_guest_and_asks_for_it(tmp_path):
    def guest(seed):
        return body(seed, dropout=0, penalties=False)

    native, fresh, path = guest(0), guest(9), tmp_path / "net.keras"
    layer = cg.embed(native, "keras")
    net = keras.Sequential([keras.Input((4,)), layer, head()])
    net.compile(keras.optimizers.Adam(0.01), "mse")
    net.train_on_batch(X, TARGET)
    net.save(path)
    with pytest.raises(Exception, match="custom_objects"):
        keras.models.load_model(path)
    loaded = keras.models.load_model(path, custom_objects={layer.name: fresh})
    assert_same_weights(fresh, native)
    for each in (net, loaded):
        each.train_on_batch(X, TARGET)
    assert_same_weights(fresh, native)
    with pytest.raises(cg.NotSupportedError, match="Pickle or copy the embedded layer"):
        pickle.dumps(net)


def test_a_pickle_of_the_layer_has_its_own_guest():
    guest, twin = linear()
    copied = pickle.loads(pickle.dumps(cg.embed(guest, "keras")))
    assert_allclose(ops.convert_to_numpy(copied(X)), guest.predict(X), atol=1e-6)
    copied.named_variables["bias"].assign(np.zeros(3))
    assert not copied.model.get_params()["bias"].any()
    assert_array_equal(guest.get_params()["bias"], twin.get_weights()[1])


def test_a_host_may_itself_be_wrapped_and_copied():
    native, last = body(dropout=0, penalties=False), head()
    model = cg.wrap(keras.Sequential([keras.Input((4,)), cg.embed(native, "keras"), last]))
    copied, before = model.copy(), model.predict(X)
    for _ in range(2):
        Y, backprop = model.begin_update(X)
        backprop(2 * (Y - TARGET) / Y.size)
        model.finish_update(cg.SGD(0.1))
    expected = fitted(body(dropout=0, penalties=False), head(), steps=2)
    assert_allclose(model.predict(X), expected.predict(X, verbose=0), atol=1e-5)
    assert_same_weights(keras.Sequential([native, last]), expected)
    assert_array_equal(copied.predict(X), before)


def test_lengths_may_vary_and_outputs_may_nest():
    class Outer(keras.Layer):
        def __init__(self):
            super().__init__()
            self.inner = cg.embed(cg.Linear(3, n_in=4), "keras")

        def call(self, x):
            return self.inner(x)

    guest = cg.wrap(lambda x: {"twice": 2 * x, "sum": ops.sum(x, axis=1)}, framework="keras")
    inputs = keras.Input((None, 4))
    outputs = cg.embed(guest, "keras")(Outer()(inputs))
    assert {key: y.shape for key, y in outputs.items()} == {"twice": (None, None, 3), "sum": (None, 3)}
    found = keras.Model(inputs, outputs).predict(X[None], verbose=0)
    assert_allclose(found["twice"].sum(axis=1), 2 * found["sum"], atol=1e-5)
    assert cg.embed(cg.Linear(3, n_in=4), "keras").compute_output_shape((None, 4)) == (None, 3)
