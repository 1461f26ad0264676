"""Keras's layers and models, `tf.Module`s and functions as sources of `cg.translate`."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from support.translation import assert_same, hosts_but

import crossgrad as cg

pytestmark = pytest.mark.filterwarnings("ignore:You are using a softmax over axis")
other_hosts = pytest.mark.parametrize("host", hosts_but("tensorflow"))
needs_torch = pytest.mark.needs("torch", "crossgrad_torch")


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(0)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype("f")


def pixels(count):
    return np.random.default_rng(count).uniform(0, 255, (count, 32, 32, 3)).astype("f")


def tokens(*shape):
    """Return ids with padding, also in the middle of a row."""
    return np.random.default_rng(shape).choice([0, 0, 1, 2, 3, 4], shape).astype("int32")


def translated_freely(model, host, *samples, **options):
    translated = cg.translate(model, host, *samples, **options)
    assert not translated._program.limits
    return translated


def operations(translated, name):
    """Return how often the last graph has an operation."""
    return sum(node.op == name for node in translated._program.variants[-1].graph.body.walk())


def side_by_side(shape, *branches, dtype="float32"):
    x = keras.Input(shape, dtype=dtype)
    return cg.wrap(keras.Model(x, [branch(x) for branch in branches]), compile=False)


def with_typical_statistics(native, X):
    """Without these, a deep network's signal vanishes in inference mode, and any translation would pass.

    The shift keeps most units away from their bends, where such a network magnifies rounding errors.
    """
    norms = [layer for layer in native.layers if isinstance(layer, layers.BatchNormalization)]
    for layer in norms:
        layer.momentum = 0.0
        layer.gamma.assign(layer.gamma / 2)
        layer.beta.assign(layer.beta + 1)
    native(X, training=True)
    for layer in norms:
        layer.momentum = 0.9
    return native


@pytest.mark.slow
@other_hosts
@pytest.mark.parametrize("name", ["MobileNetV2", "EfficientNetB0"])
def test_an_application(name, host):
    make = getattr(keras.applications, name)
    native = make(weights=None, input_shape=(32, 32, 3), classes=10, classifier_activation=None)
    model = cg.wrap(with_typical_statistics(native, pixels(16)), compile=False)
    # JAX compiles each operation for each size that is checked, so it gets one mode and the fewest sizes.
    is_cheap = host == "torch"
    translated = translated_freely(model, host, pixels(4 if is_cheap else 1), train=is_cheap)
    assert_same(translated, host, model, pixels(3))


@other_hosts
@pytest.mark.slow
def test_a_transformer_block(host):
    ids = keras.Input((None,), dtype="int32")
    x = layers.Embedding(5, 8, mask_zero=True)(ids)
    h = layers.LayerNormalization()(x)
    x = layers.Add()([x, layers.MultiHeadAttention(2, 4, dropout=0.1)(h, h, use_causal_mask=True)])
    h = layers.Dense(8)(layers.Dense(16, activation="gelu")(layers.LayerNormalization()(x)))
    pooled = layers.GlobalMaxPooling1D()(layers.Add()([x, layers.Dropout(0.2)(h)]))
    model = cg.wrap(keras.Model(ids, pooled))
    translated = translated_freely(model, host, tokens(2, 3), tokens(3, 5))
    assert operations(translated, "dropout") == 2
    assert_same(translated, host, model, tokens(5, 9))


@other_hosts
@pytest.mark.slow
def test_an_lstm(host):
    native = keras.Sequential([layers.LSTM(4, return_sequences=True), layers.LSTM(3, dropout=0.2)])
    model = cg.wrap(native, compile=False)
    translated = translated_freely(model, host, normal(2, 3, 5), normal(3, 6, 5))
    assert operations(translated, "scan") == 2
    assert_same(translated, host, model, normal(5, 11, 5))


@other_hosts
@pytest.mark.slow
def test_a_masked_bidirectional_gru(host):
    embedding = layers.Embedding(5, 3, mask_zero=True)
    both_ways = layers.Bidirectional(layers.GRU(2, return_sequences=True))
    model = cg.wrap(keras.Sequential([embedding, both_ways, layers.LSTM(2)]), compile=False)
    # The samples have no padding, so only the translated mask can get it right.
    translated = translated_freely(model, host, tokens(2, 3) % 4 + 1, tokens(3, 5) % 4 + 1, train=False)
    assert operations(translated, "scan") == 3
    assert_same(translated, host, model, tokens(6, 9))


@needs_torch
@pytest.mark.parametrize("kind", [layers.GRU, layers.LSTM])
@pytest.mark.slow
def test_gated_cells_with_dropout(kind):
    model = cg.wrap(kind(2, dropout=0.3, recurrent_dropout=0.2), compile=False)
    translated = translated_freely(model, "torch", normal(2, 3, 4))
    assert_same(translated, "torch", model, normal(4, 3, 4))


@needs_torch
def test_other_layers_for_sequences():
    model = side_by_side(
        (None, 4),
        layers.SimpleRNN(2, go_backwards=True, recurrent_dropout=0.5),
        layers.GRU(2, reset_after=False),
        layers.Conv1D(2, 3, padding="causal", dilation_rate=2),
        layers.SeparableConv1D(2, 3, padding="same"),
        layers.Conv1DTranspose(2, 3, strides=2),
        layers.UpSampling1D(),
        layers.SpatialDropout1D(0.3),
        layers.GaussianNoise(0.1),
        layers.AlphaDropout(0.1),
        layers.PReLU(shared_axes=[1]),
        layers.RMSNormalization(),
        layers.UnitNormalization(),
        lambda x: layers.GlobalAveragePooling1D()(layers.Masking()(x)),
        lambda x: layers.AdditiveAttention()([x, x], use_causal_mask=True),
        lambda x: layers.GroupQueryAttention(2, 4, 2)(x, x),
        lambda x: keras.ops.dot_product_attention(*[keras.ops.expand_dims(x, 2)] * 3, is_causal=True),
    )
    translated = translated_freely(model, "torch", normal(2, 3, 4), normal(3, 5, 4))
    assert_same(translated, "torch", model, normal(4, 8, 4))


@needs_torch
def test_a_loaded_function_that_has_been_differentiated(tmp_path):
    module = tf.Module()
    module.weight = tf.Variable(normal(4, 4))
    spec = tf.TensorSpec((None, 4))
    module.apply = tf.function(lambda x: tf.tanh(tf.sin(x) @ module.weight), input_signature=[spec])
    tf.saved_model.save(module, tmp_path)
    loaded = tf.saved_model.load(tmp_path)
    signature = loaded.signatures["serving_default"]
    params = {"weight": loaded.weight}
    model = cg.wrap(lambda _, x: signature(x=x), framework="tensorflow", params=params, compile=False)
    assert_same(translated_freely(model, "torch", normal(2, 4)), "torch", model, normal(5, 4))


@needs_torch
def test_other_layers_for_images():
    first = {"data_format": "channels_first"}
    model = side_by_side(
        (4, 6, 4),
        layers.Conv2D(4, 3, groups=2, padding="same"),
        layers.Conv2D(2, 2, **first),
        layers.DepthwiseConv2D(2, dilation_rate=2),
        layers.Conv2DTranspose(2, 3, strides=2, padding="same"),
        layers.MaxPooling2D(3, 2, "same", **first),
        layers.AveragePooling2D(3, 2, "same"),
        layers.UpSampling2D(),
        layers.UpSampling2D(interpolation="bilinear"),
        layers.Cropping2D(1),
        layers.GroupNormalization(2),
        layers.BatchNormalization(axis=1),
        layers.Flatten(),
        layers.TimeDistributed(layers.Dense(2)),
        layers.ConvLSTM1D(2, 3),
        layers.Normalization(mean=1.0, variance=4.0),
    )
    translated = translated_freely(model, "torch", normal(3, 4, 6, 4))
    assert_same(translated, "torch", model, normal(5, 4, 6, 4), train=True)


@other_hosts
def test_statistics_move_and_frozen_and_tied_weights_stay_so(host):
    tied, frozen = layers.Dense(3), layers.BatchNormalization(trainable=False)
    x = keras.Input((3,))
    norm = layers.BatchNormalization(momentum=0.5)
    model = cg.wrap(keras.Model(x, norm(tied(frozen(norm(tied(x)))))))
    translated = translated_freely(model, host, normal(4, 3))
    for rows in (6, 7):
        assert_same(translated, host, model, normal(rows, 3), train=True)


@needs_torch
def test_a_module_with_state_that_a_loop_writes():
    class Tracker(tf.Module):
        def __init__(self):
            self.weight = tf.Variable(normal(3))
            self.average = tf.Variable(normal(3), trainable=False)
            self.seen = tf.Variable(np.zeros(3, "int32"), trainable=False)

        @tf.function
        def __call__(self, x, training):
            if training:
                for row in x:
                    self.average.assign(0.9 * self.average + 0.1 * row * self.weight)
                self.seen.scatter_nd_add(tf.argmax(x, 1)[:, None], tf.ones_like(x[:, 0], tf.int32))
            return (x - self.average) * tf.gather(self.weight, [2, 0, 0])

    model = cg.wrap(Tracker())
    translated = translated_freely(model, "torch", normal(4, 3))
    assert_same(translated, "torch", model, normal(7, 3), train=True)


@needs_torch
def test_a_function_with_params_in_a_chain():
    def affine(params, x):
        return tf.nn.silu(x @ params["w"] + tf.constant([1.0, 2.0]))

    function = cg.wrap(affine, framework="tensorflow", params={"w": normal(3, 2)})
    model = cg.chain(layers.Dropout(0.5), function, cg.Linear(4, n_in=2), layers.Dropout(0.25))
    translated = translated_freely(model, "torch", normal(4, 3))
    assert operations(translated, "dropout") == 2
    assert_same(translated, "torch", model, normal(7, 3))


@needs_torch
def test_a_stateful_rnn_keeps_its_state():
    native = keras.Sequential([keras.Input(batch_shape=(2, None, 3)), layers.SimpleRNN(2, stateful=True)])
    model = cg.wrap(native, compile=False)
    translated = cg.translate(model, "torch", normal(2, 3, 3), normal(2, 4, 3))
    for steps in (5, 6):
        assert_same(translated, "torch", model, normal(2, steps, 3), train=True)


@needs_torch
@pytest.mark.parametrize("policy, tolerance", [("float64", 1e-10), ("mixed_float16", 1e-2)])
def test_other_precisions(policy, tolerance):
    kinds = [layers.Dense(4, "silu", dtype=policy), layers.Dropout(0.3, dtype=policy)]
    model = cg.wrap(keras.Sequential([*kinds, layers.LayerNormalization(dtype=policy)]), compile=False)
    translated = translated_freely(model, "torch", normal(3, 5))
    assert_same(translated, "torch", model, normal(6, 5).astype(kinds[0].dtype), tolerance=tolerance)


def test_keras_translates_into_keras():
    model = cg.wrap(keras.Sequential([layers.Conv1D(3, 2, padding="same"), layers.GRU(2)]), compile=False)
    translated = cg.translate(model, "tensorflow", normal(2, 3, 4), normal(3, 4, 4), train=False)
    assert_same(translated, "tensorflow", model, normal(4, 7, 4))
