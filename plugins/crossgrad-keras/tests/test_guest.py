import copy
import importlib.util
import unittest.mock

import keras
import numpy as np
import pytest
from keras import layers, ops
from numpy.testing import assert_allclose, assert_array_equal
from support.keras_networks import (
    RATE,
    TARGET,
    Nested,
    X,
    assert_same_weights,
    body,
    fitted,
    head,
    randomized,
)

import crossgrad as cg

BACKEND = keras.backend.backend()
pytestmark = pytest.mark.filterwarnings("error::crossgrad.CrossgradWarning")


def train(model, optimizer, steps=4):
    for _ in range(steps):
        Y, backprop = model.begin_update(X)
        backprop(2 * (Y - TARGET) / Y.size)
        model.finish_update(optimizer)


def test_the_sessions_of_this_plugin_have_no_tensorflow(has):
    assert has("tensorflow") == (importlib.util.find_spec("tensorflow") is not None)


def test_a_chain_trains_as_fit_does():
    expected, first, second = fitted(body(), head()), body(), head()
    train(cg.chain(first, second), cg.SGD(RATE))
    assert_same_weights(keras.Sequential([first, second]), expected)
    assert first.layers[1].kernel.numpy().min() == 0
    assert_array_equal(first.layers[0].kernel.numpy(), body().layers[0].kernel.numpy())


def test_a_keras_optimizer_trains_as_fit_does():
    expected, native = keras.Sequential([body(), head()]), keras.Sequential([body(), head()])
    expected.compile(keras.optimizers.Adam(0.01), "mse")
    expected.fit(X, TARGET, batch_size=len(X), epochs=3, shuffle=False, verbose=0)
    train(cg.wrap(native, optimizer=lambda _: keras.optimizers.Adam(0.01)), None, steps=3)
    assert_same_weights(native, expected)


def test_the_back_ends_name_gives_the_same_model():
    model = cg.wrap(
        keras.Sequential([keras.Input((4,)), layers.Dropout(0.5), layers.Dense(2)]), framework=BACKEND
    )
    assert model.framework == "keras"
    assert list(model.get_params()) == ["layers.1.kernel", "layers.1.bias"]
    assert not np.allclose(model.begin_update(X)[0], model.predict(X))
    other = cg.wrap(
        keras.Sequential([keras.Input((4,)), layers.Dropout(0.5), layers.Dense(2)]), framework=BACKEND
    )
    assert_array_equal(other.from_bytes(model.to_bytes()).predict(X), model.predict(X))


def test_a_function_goes_to_the_back_end():
    model = cg.wrap(lambda params, x: ops.matmul(x, params["w"]), framework="keras", params={"w": X.T})
    assert model.framework == BACKEND
    assert_allclose(model.predict(X), X @ X.T, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("seed", [None, 3])
def test_dropout_resumes_exactly(seed):
    def make(weights):
        native = keras.Sequential(
            [keras.Input((4,)), layers.Dense(8), layers.Dropout(0.5, seed=seed), layers.Dense(2)]
        )
        return cg.wrap(randomized(native, weights)), cg.Adam(0.01)

    (model, optimizer), (resumed, other_optimizer) = make(0), make(1)
    train(model, optimizer, steps=2)
    saved = model.to_bytes(optimizer=optimizer)
    train(model, optimizer, steps=2)
    train(resumed.from_bytes(saved, optimizer=other_optimizer), other_optimizer, steps=2)
    for name, value in model.get_params().items():
        assert_array_equal(resumed.get_params()[name], value)


def test_a_seed_decides_the_masks():
    model = cg.wrap(keras.Sequential([layers.Dropout(0.5), layers.GaussianNoise(1.0)]))

    def draw(seed):
        cg.seed(seed)
        return model.begin_update(X)[0]

    draw(0)
    assert_array_equal(draw(1), draw(1))
    assert not np.array_equal(draw(1), draw(2))


class Accumulator(keras.Layer):
    """`build` gives one variable its first value, and every call moves another."""

    def build(self, shape):
        self.scale = self.add_weight(shape=(), initializer="zeros")
        self.scale.assign(3.0)
        self.calls = self.add_weight(shape=(), initializer="zeros", trainable=False)

    def call(self, x):
        self.calls.assign_add(1.0)
        return x * self.scale + self.calls


def test_building_keeps_first_values_and_counts_as_no_call():
    model = cg.wrap(Accumulator())
    assert_allclose(model.predict(X), 3 * X + 1, rtol=1e-6)
    assert_allclose(model.begin_update(X)[0], 3 * X + 2, atol=1e-6)


def test_a_write_to_a_weight_stays_and_is_not_differentiated():
    native = layers.SpectralNormalization(layers.Dense(2, use_bias=False), power_iterations=30)
    model = cg.wrap(native).initialize(X)
    Y, backprop = model.begin_update(X)
    backprop(TARGET)
    kernel = native.layer.kernel.numpy()
    assert_allclose(np.linalg.norm(kernel, 2), 1, rtol=1e-2)
    assert_allclose(Y, X @ kernel, atol=1e-5)
    (grad,) = model.get_grads().values()
    assert_allclose(grad, X.T @ TARGET, atol=1e-5)


def test_changes_to_the_native_model_are_followed():
    native = keras.Sequential([keras.Input((4,)), layers.Normalization(), layers.Dense(2)])
    model = cg.wrap(native)
    model.predict(X)
    native.layers[0].adapt(3 * X + 1)
    native.layers[1].activation = keras.activations.relu
    native.layers[1].bias.assign([1.0, -1.0])
    assert_allclose(model.predict(X), ops.convert_to_numpy(native(X)), atol=1e-5)
    other = cg.wrap(keras.models.clone_model(native))
    other.predict(X)
    other.native.layers[1].activation = keras.activations.relu
    assert_allclose(other.from_bytes(model.to_bytes()).predict(X), model.predict(X), atol=1e-5)


def test_a_copy_keeps_ties_and_is_independent():
    model = cg.wrap(Nested()).initialize(X)
    copied, before = copy.deepcopy(model), model.predict(X)
    assert copied.native.late is copied.native.blocks[1].shared is not model.native.late
    assert_array_equal(copied.predict(X), before)
    train(copied, cg.SGD(RATE), steps=1)
    assert_array_equal(model.predict(X), before)
    assert not np.allclose(copied.predict(X), before)


def test_kerass_own_files_load(tmp_path):
    source = body(seed=5)
    source.save(tmp_path / "net.keras")
    assert_same_weights(cg.wrap(body()).from_disk(tmp_path / "net.keras").native, source)
    cg.wrap(source).to_disk(tmp_path / "net.weights.h5", format="native")
    loaded = body()
    loaded.load_weights(tmp_path / "net.weights.h5")
    assert_same_weights(loaded, source)


def run_translated(layer, host):
    if host == "jax":
        return np.asarray(layer(layer.params, X[:5]))
    return layer.eval()(cg.convert(X[:5], "torch")).detach().numpy()


@pytest.mark.parametrize("seed", [None, 3])
def test_it_translates(seed):
    steps = [layers.Dense(6), layers.BatchNormalization(), layers.Dropout(0.5, seed=seed), layers.Dense(2)]
    model = cg.wrap(keras.Sequential([keras.Input((4,)), *steps]))
    steps[0].trainable = False
    train(model, cg.SGD(RATE), steps=1)
    translated = cg.translate(model, BACKEND, X)
    assert_allclose(run_translated(translated, BACKEND), model.predict(X[:5]), atol=1e-5)


def test_translation_refuses_what_it_would_lose():
    with pytest.raises(cg.TranslationError, match=r"(?s)regularizer.*constraint"):
        cg.translate(body(), BACKEND, X)


def test_a_variable_of_another_model_is_not_written_silently():
    count = keras.Variable(0.0, trainable=False)
    model = cg.wrap(layers.Lambda(lambda x: x + count.assign_add(1.0)))
    with pytest.raises(cg.NotSupportedError, match="not its own"):
        model.predict(X)


def test_a_mask_is_used_inside_and_warned_of_at_the_output():
    ids = np.array([[1, 2, 0, 0]])
    embedding = layers.Embedding(3, 2, mask_zero=True)
    pooled = cg.wrap(keras.Sequential([embedding, layers.GlobalAveragePooling1D()])).predict(ids)
    assert_allclose(pooled[0], embedding.embeddings.numpy()[1:].mean(axis=0), atol=1e-6)
    with pytest.warns(cg.CrossgradWarning, match="Keras mask"):
        cg.wrap(embedding).predict(ids)


def test_a_layer_that_a_chain_uses_twice_counts_its_regularizer_once():
    dense = layers.Dense(4, use_bias=False, kernel_regularizer=keras.regularizers.L2(0.5))
    layer = cg.wrap(dense).initialize(X)
    Y, backprop = cg.chain(layer, layer).begin_update(X)
    backprop(np.zeros_like(Y))
    assert_allclose(layer.get_grads()["kernel"], dense.kernel.numpy(), atol=1e-6)


class Tabled(keras.Layer):
    def __init__(self):
        super().__init__()
        self.table, self.spy = {"scale": 1.0}, unittest.mock.Mock()
        self.dense = layers.Dense(2, kernel_initializer="ones", kernel_regularizer=keras.regularizers.L2(0.5))

    def call(self, x):
        self.spy()
        return self.dense(x) * self.table["scale"] / x.shape[0]


def test_a_compiled_pass_is_reused_until_a_setting_changes():
    native = Tabled()
    model = cg.wrap(native).initialize(X)
    train(model, cg.SGD(0.0), steps=1)
    calls = native.spy.call_count
    train(model, cg.SGD(0.0), steps=3)
    assert native.spy.call_count - calls == (0 if BACKEND == "jax" else 3)
    native.table["scale"], native.dense.kernel.regularizer.l2 = 2.0, 1.5
    Y, backprop = model.begin_update(X[:2])
    backprop(np.zeros_like(Y))
    assert_allclose(Y[:, 0], X[:2].sum(axis=1), atol=1e-6)
    assert_allclose(model.get_grads()["dense.kernel"], 3)
