"""When a model is traced, traced again, or run eagerly."""

from unittest.mock import Mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import crossgrad as cg
from crossgrad._models.trace_guard import MAX_DEBT
from crossgrad_tensorflow._optimizers import rules

pytestmark = pytest.mark.filterwarnings("error::crossgrad.CrossgradWarning")


def sample(*shape, dtype="f"):
    """Return odd multiples of 1/8. Their sums of products are exact, in any order and on any processor."""
    return (np.random.default_rng(shape).integers(-8, 8, shape) / 4 + 1 / 8).astype(dtype)


def exact_dense(units):
    return layers.Dense(units, kernel_initializer=lambda shape, dtype: sample(*shape, dtype=dtype))


class Counted(keras.Layer):
    """Counts in Python how often its code runs, and in a variable how often its operations do."""

    def __init__(self, body=lambda x: x):
        super().__init__()
        self.body, self.called, self.factor = body, Mock(), 1.0
        self.dense = exact_dense(2)
        self.dense.build((None, 3))
        self.runs = self.add_weight(shape=(), initializer="zeros", trainable=False)
        self.built = True

    def call(self, x):
        self.called()
        self.runs.assign_add(1)
        return self.body(self.dense(x)) * self.factor


def step(model, X, optimizer=None):
    Y, backprop = model.begin_update(X)
    dX = backprop(np.ones_like(Y))
    if optimizer is not None:
        model.finish_update(optimizer)
    return Y, dX


def test_batch_sizes_share_one_trace_and_each_step_runs_once():
    model, optimizer = cg.wrap(Counted()), cg.Adam()
    for size in range(1, 9):
        step(model, sample(size, 3), optimizer)
    assert (model.native.called.call_count, model.get_state()["runs"]) == (1, 8)


def test_sequence_lengths_stop_retracing():
    model = cg.wrap(Counted())
    for length in range(2, 12):
        X = sample(length + 1, length, 3)
        Y, _ = step(model, X)
        np.testing.assert_allclose(Y, model.native.dense(X), atol=1e-6)
    assert model.native.called.call_count == 3


def test_a_changing_learning_rate_does_not_retrace(monkeypatch):
    traced, apply = [], rules._RuleStepper._apply
    monkeypatch.setattr(rules._RuleStepper, "_apply", lambda *args: traced.append(apply(*args)))
    model, optimizer = cg.wrap(Counted()), cg.SGD(lambda t: 0.1 * (t + 1))
    for _ in range(4):
        step(model, sample(1, 3), optimizer)
    np.testing.assert_allclose(model.get_params()["dense.bias"], -1, rtol=1e-6)
    assert len(traced) == 1


def test_freezing_and_thawing_in_turn_reuses_both_traces():
    model, optimizer = cg.wrap(Counted()), cg.SGD(1.0)
    for t in range(6):
        model.native.dense.trainable = t % 2 == 0
        step(model, sample(1, 3), optimizer)
    np.testing.assert_array_equal(model.get_params()["dense.bias"], -3)
    assert model.native.called.call_count == 2


@pytest.mark.parametrize("factor", [3.0, np.float32([3, 3])])
def test_a_changed_attribute_is_noticed(factor):
    model, X = cg.wrap(Counted()), sample(2, 3)
    model.native.factor = factor / 3
    before = model.predict(X)
    model.native.factor = factor
    np.testing.assert_allclose(model.predict(X), before * 3, rtol=1e-6)


def test_an_added_layer_is_noticed():
    native = keras.Sequential([keras.Input((3,)), exact_dense(2)])
    model, X = cg.wrap(native), sample(2, 3)
    model.predict(X)
    native.add(exact_dense(5))
    np.testing.assert_allclose(model.predict(X), native(X), atol=1e-6)
    assert "layers.1.kernel" in model.get_params()


def test_code_that_needs_the_batch_size_is_traced_for_each():
    model = cg.wrap(Counted(lambda y: y / y.shape[0]))
    for size in (2, 4, 2, 4):
        X = sample(size, 3)
        np.testing.assert_allclose(model.predict(X), model.native.dense(X) / size, atol=1e-6)
    assert model.native.called.call_count == 3  # one attempt with the size left open


def test_untraceable_code_runs_eagerly_with_one_warning():
    model, X = cg.wrap(Counted(lambda y: y * len(y.numpy()))), sample(2, 3)
    with pytest.warns(cg.CrossgradWarning, match="Counted.*eagerly") as caught:
        results = [step(model, X)[1] for _ in range(3)]
        model.predict(X)
    assert len(caught) == 1 and model.get_state()["runs"] == 4
    np.testing.assert_allclose(results, [2 * np.ones((2, 2)) @ model.native.dense.kernel.numpy().T] * 3, 1e-5)
    with pytest.raises(cg.CrossgradError, match="numpy"):
        cg.wrap(model.native, compile=True).predict(X)


def test_an_argument_that_keeps_changing_ends_in_eager_mode():
    model = cg.wrap(lambda x, n: x * n, framework="tensorflow")
    with pytest.warns(cg.CrossgradWarning, match="keeps changing") as caught:
        found = [model.predict((np.ones(1), n))[0] for n in range(MAX_DEBT + 3)]
    assert len(caught) == 1 and found == list(range(len(found)))


def test_an_unhashable_argument_runs_eagerly():
    model = cg.wrap(lambda x, names: x * len(names), framework="tensorflow")
    with pytest.warns(cg.CrossgradWarning, match="unhashable"):
        assert model.predict((np.ones(1), {"a", "b"})) == 2


def test_a_wrong_shape_is_an_error_and_tracing_goes_on():
    model = cg.wrap(Counted())
    step(model, sample(2, 3))
    with pytest.raises(cg.CrossgradError, match=r"\(2, 5\)"):
        step(model, sample(2, 5))
    calls = model.native.called.call_count
    step(model, sample(4, 3))
    assert (model.native.called.call_count, model.get_state()["runs"]) == (calls, 2)


def test_a_width_that_would_broadcast_is_still_checked():
    native = keras.Sequential([keras.Input((None, 3)), layers.BatchNormalization()])
    model = cg.wrap(native)
    for length in (2, 3, 4):
        model.predict(sample(2, length, 3))
    with pytest.raises(cg.CrossgradError, match="expected"):
        model.predict(sample(2, 5, 1))


def test_an_error_while_a_graph_runs_is_no_reason_to_fall_back():
    model = cg.wrap(lambda x, ids: tf.gather(x, ids), framework="tensorflow")
    for _ in range(2):  # before there is a trace, and after
        with pytest.raises(cg.CrossgradError, match="7"):
            model.predict((np.arange(3.0), np.array([7])))
        assert model.predict((np.arange(3.0), np.array([2]))) == 2


def halves(x):
    n = x.shape[0]
    both = tf.concat([x, 3 * x], 0)
    return both[:n] - both[n:]


def caught(x):
    try:
        return x * float(x.shape[0])
    except Exception:
        return x


def if_known(x, length):
    return x * length if isinstance(length, int) else x


USES_OF_A_SIZE = {
    "slice": halves,
    "caught": caught,
    "is None": lambda x: x if x.shape[0] is None else 2 * x,
    "unpacked": lambda x: if_known(x, next(iter(x.shape))),
    "list": lambda x: if_known(x, x.shape.as_list()[0]),
    "dims": lambda x: if_known(x, x.shape.dims[0].value),
    "elements": lambda x: if_known(x, x.shape.num_elements()),
    "compared": lambda x: x if x.shape != (4, 3) else 2 * x,
    "text": lambda x: x * len(f"{x.shape}"),
    "rank": lambda x: if_known(x, tf.squeeze(x).ndim),
    "keras": lambda x: if_known(x, keras.ops.shape(x)[0]),
    "int_shape": lambda x: if_known(x, tf.keras.backend.int_shape(x)[0]),
    "portable": lambda x: if_known(x, cg.get_ops(x).shape(x)[0]),
    "static": lambda x: x if tf.get_static_value(tf.shape(x)) is None else 2 * x,
    "inner function": tf.function(halves),
}


@pytest.mark.parametrize("function", USES_OF_A_SIZE.values(), ids=USES_OF_A_SIZE)
def test_any_use_of_a_size_sees_the_real_one(function):
    if hasattr(function, "get_concrete_function"):
        function.get_concrete_function(tf.TensorSpec((None, 3)))
    model = cg.wrap(lambda x: function(x), framework="tensorflow")
    for size in (2, 4, 5):
        X = sample(size, 3)
        np.testing.assert_array_equal(model.predict(X), function(tf.constant(X)))


def test_known_lengths_and_tf_shape_leave_the_batch_open():
    model = cg.wrap(
        Counted(lambda y: cg.get_ops(y).softmax(y) * y.shape[-1] / tf.cast(tf.shape(y)[0], "float32"))
    )
    for size in range(2, 6):
        np.testing.assert_allclose(model.predict(sample(size, 3)).sum(), 2, rtol=1e-6)
    assert model.native.called.call_count == 1


def test_a_length_that_depends_on_values_is_read_eagerly():
    model = cg.wrap(lambda x: halves(x[x > 0]), framework="tensorflow")
    with pytest.warns(cg.CrossgradWarning, match=r"test_tracing.py:\d+ reads a length"):
        assert model.predict(np.float32([1, -1, 2])).tolist() == [-2, -4]


def test_a_layer_without_weights_is_built_for_real_sizes_and_keeps_no_traced_tensor():
    class Ramp(layers.Flatten):
        def build(self, shape):
            self.ramp = tf.range(float(shape[-1]))

        def call(self, x):
            return x * self.ramp

    model, X = cg.wrap(Ramp()), sample(2, 3)
    for _ in range(4):
        np.testing.assert_array_equal(step(model, X)[0], X * np.arange(3))
        np.testing.assert_array_equal(model.predict(X), X * np.arange(3))


@pytest.mark.parametrize("start", [0, tf.constant(0.0)], ids=["number", "tensor"])
@pytest.mark.parametrize("base", [keras.Layer, tf.Module])
def test_state_that_is_kept_in_python_moves_once_in_each_call(base, start):
    class WarmingUp(base):
        def __init__(self):
            super().__init__()
            self.w, self.seen = tf.Variable(1.0), {"calls": [start]}

        def __call__(self, x, training=False):
            self.seen["calls"][0] += 1
            return x * self.seen["calls"][0]

    model = cg.wrap(WarmingUp())
    with pytest.warns(cg.CrossgradWarning, match=r"self.seen\['calls'\]") as caught:
        assert [step(model, np.ones(1, "f"))[0][0] for _ in range(6)] == [1, 2, 3, 4, 5, 6]
    assert len(caught) == 1


def test_a_failed_trace_leaves_python_state_as_it_was():
    calls = []
    model = cg.wrap(lambda x: calls.append(1) or x * len(calls) * len(x.numpy()), framework="tensorflow")
    with pytest.warns(cg.CrossgradWarning, match="numpy"):
        assert model.predict(np.ones(1)) == 1


def test_a_regularizer_may_be_replaced_or_changed():
    native = keras.Sequential([keras.Input((3,)), exact_dense(2)])
    model, kernel = cg.wrap(native), native.layers[0].kernel

    def penalty_gradient():
        step(model, np.zeros((1, 3), "f"))
        grad = model.get_grads()["layers.0.kernel"]
        model.finish_update(cg.SGD(0.0))
        return grad

    assert not penalty_gradient().any()
    for strength in (1.0, 2.0):
        kernel.regularizer = keras.regularizers.L2(strength)
        np.testing.assert_allclose(penalty_gradient(), 2 * strength * kernel.numpy())
    kernel.regularizer.l2 = 3.0
    np.testing.assert_allclose(penalty_gradient(), 6 * kernel.numpy())


@pytest.mark.needs("tf_keras")
def test_a_setting_deep_in_a_keras_2_model_is_noticed_and_its_own_attributes_are_not():
    import tf_keras

    table = {"scale": 1}
    inner = [tf_keras.layers.Dropout(0.5), tf_keras.layers.Lambda(lambda x: x * table["scale"])]
    model, X = cg.wrap(tf_keras.Sequential([tf_keras.Input((3,)), *inner])), sample(2, 3)
    for table["scale"] in range(5):
        np.testing.assert_array_equal(model.predict(X), X * table["scale"])


@pytest.mark.needs("tf_keras")
def test_a_keras_2_model_may_build_its_graph_again_in_a_trace():
    import tf_keras

    native = tf_keras.Sequential([tf_keras.layers.Dense(2)])
    model = cg.wrap(native)
    for shape in ((2, 2, 3), (2, 2, 3), (3, 2, 3), (3, 4, 3), (5, 5, 3), (2, 2, 3)):
        X = sample(*shape)
        np.testing.assert_allclose(step(model, X)[0], native(X), atol=1e-5)


def test_keras_s_own_layers_are_not_taken_to_keep_python_state():
    ids = keras.Input((None,), dtype="int32")
    x = layers.Embedding(5, 4, activity_regularizer="l2")(ids)
    x = layers.MultiHeadAttention(1, 2, dropout=0.1)(x, x)
    x = layers.Bidirectional(layers.SimpleRNN(2, dropout=0.1, recurrent_dropout=0.1))(x)
    model = cg.wrap(keras.Model(ids, layers.BatchNormalization()(layers.Dropout(0.1)(x))))
    for size in (2, 3, 4, 5):
        step(model, np.ones((size, 3), "int32"))
    (family,) = model._layer.handle.traces.values()
    assert list(family.traces) == [((None, 3),)]
