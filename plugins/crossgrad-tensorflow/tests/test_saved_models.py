"""The forms in which a SavedModel comes."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_equal
from support.tensorflow_guests import Network, exported, keras_network, normal, reloaded, saved_module
from support.translation import assert_same

import crossgrad as cg

pytestmark = pytest.mark.filterwarnings("error::crossgrad.CrossgradWarning")
needs_torch = pytest.mark.needs("torch", "crossgrad_torch")

X, SPEC = normal(16, 4), tf.TensorSpec((None, 4))


def step(model, inputs=X):
    Y, backprop = model.begin_update(inputs)
    backprop(np.ones_like(Y))
    model.finish_update(cg.SGD(0.1))
    return Y


def after_a_native_step(function, weights):
    with tf.GradientTape() as tape:
        total = tf.reduce_sum(function())
    return [weight - 0.1 * grad for weight, grad in zip(weights, tape.gradient(total, weights), strict=True)]


def test_a_keras_export_trains_in_inference_mode_and_keeps_frozen_layers():
    network = keras_network("keras")
    network.get_layer("norm").trainable = False
    model = cg.wrap(exported(network))
    before = model.get_params() | model.get_state()
    assert_allclose(step(model), network(X), atol=1e-6)
    (kernel,) = after_a_native_step(lambda: network(X), [network.weights[0].value])
    after = model.get_params() | model.get_state()
    assert_allclose(after.pop("net.dense.kernel"), kernel, atol=1e-5)
    assert sorted(after) == [
        f"net.norm.{name}" for name in ("beta", "gamma", "moving_mean", "moving_variance")
    ]
    assert_equal(after, {name: before[name] for name in after})


def test_an_export_takes_a_dict_as_its_keras_model_does():
    inputs = {name: keras.Input((4,), name=name) for name in ("left", "right")}
    network = keras.Model(inputs, keras.layers.Dense(4)(inputs["left"]) - 2 * inputs["right"])
    sample = {"right": X, "left": X[::-1] * 2}
    Y, backprop = cg.wrap(exported(network)).begin_update(sample)
    assert_allclose(Y, network(sample), atol=1e-5)
    assert_allclose(backprop(Y)["right"], -2 * Y, atol=1e-5)


def with_signatures(*names):
    module = tf.Module()
    module.scale, module.unused = tf.Variable(X[0]), tf.Variable(0, trainable=False)
    functions = {
        "product": tf.function(lambda x: x * module.scale, input_signature=[SPEC]),
        "two": tf.function(lambda b, a: {"y": a * module.scale, "z": b}, input_signature=[SPEC, SPEC]),
    }
    return reloaded(module, signatures={name: functions[name] for name in names})


def test_a_model_with_only_a_signature():
    loaded = with_signatures("product")
    model = cg.wrap(loaded)
    assert_allclose(step(model), X * X[0])
    assert list(model.get_params()) == ["scale"] and not model.get_state()
    assert_allclose(loaded.scale, X[0] - 0.1 * X.sum(0), atol=1e-6)

    model = cg.wrap(with_signatures("two"))
    assert_equal(model.predict({"a": X, "b": -X}), {"y": X * X[0], "z": -X})
    with pytest.raises(cg.ArgumentError, match="Give a dict"):
        model.predict((X, X))


def test_one_of_several_signatures_is_wrapped_by_itself():
    loaded = with_signatures("product", "two")
    with pytest.raises(cg.ArgumentError, match=r"Wrap one of .*signatures\['product'\]"):
        cg.wrap(loaded)
    model = cg.wrap(loaded.signatures["product"], framework="tensorflow")
    copy = model.copy()
    model.begin_update({"x": X})[1]({"output_0": np.ones_like(X)})
    model.finish_update(cg.SGD(0.1))
    assert_allclose(loaded.scale, X[0] - 0.1 * X.sum(0), atol=1e-6)
    assert_allclose(copy.predict({"x": X})["output_0"], X * X[0])


def test_a_tensorflow_1_model(tmp_path):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        x, scale = v1.placeholder(tf.float32, (None, 4)), v1.get_variable("scale", initializer=X[0])
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, str(tmp_path / "old"), {"x": x}, {"y": x * scale})
    model = cg.wrap(tf.saved_model.load(tmp_path / "old"))
    assert_allclose(step(model), X * X[0])
    assert_allclose(model.get_params()["scale"], X[0] - 0.1 * X.sum(0), atol=1e-6)


def test_the_lists_of_a_reusable_model_decide_what_trains_and_what_is_added():
    network = Network()
    kernel, gamma = network.params["kernel"], network.params["gamma"]
    holder = tf.train.Checkpoint(network=network)
    holder.__call__ = tf.function(lambda x, training=False: network(x) * (2.0 if training else 1.0))
    holder.trainable_variables = [kernel, gamma]
    holder.regularization_losses = [tf.function(lambda: tf.reduce_sum(kernel**2), input_signature=[])]
    loaded = saved_module(holder, SPEC)
    model = cg.wrap(loaded)
    expected = after_a_native_step(
        lambda: tf.reduce_sum(2 * network(X)) + tf.reduce_sum(kernel**2), [kernel, gamma]
    )
    step(model)
    found = model.get_params()
    assert_allclose(found["network.params.kernel"], expected[0], atol=1e-5)
    assert_allclose(found["network.params.gamma"], expected[1], atol=1e-5)
    assert not found["network.params.beta"].any()

    loaded.trainable_variables.pop()
    step(model)
    assert_equal(model.get_params()["network.params.gamma"], found["network.params.gamma"])


def test_what_a_saved_model_cannot_do_is_refused():
    loaded = saved_module(Network(), SPEC, modes=[False])
    model = cg.wrap(loaded)
    with pytest.raises(cg.NotSupportedError, match="saved only for training=False"):
        model.begin_update(X)
    assert_allclose(model.begin_update(cg.ArgsKwargs((X,), {"training": False}))[0], loaded(X), atol=1e-6)
    with pytest.raises(cg.NotSupportedError, match="dtypes that it was saved with"):
        cg.wrap(loaded, mixed_precision=True)
    with pytest.raises(cg.ArgumentTypeError, match="with params"):
        cg.wrap(loaded, params={"w": X})
    with pytest.raises(cg.ArgumentError, match="Save it with"):
        cg.wrap(reloaded(tf.Module()))


@pytest.mark.parametrize("sizes", [[2], [2, 4]])
def test_each_batch_size_gets_the_graph_that_was_saved_for_it(sizes):
    module = tf.Module()
    module.serve = tf.function(lambda x: x / x.shape[0])
    for size in sizes:
        module.serve.get_concrete_function(tf.TensorSpec((size, 4)))
    model = cg.wrap(reloaded(module))
    for size in sizes * 2:
        assert_equal(model.predict(X[:size]), X[:size] / size)
    with pytest.raises(cg.CrossgradError, match=r"matching concrete function|Binding inputs"):
        model.predict(X[:3])


class WithHead(keras.Layer):
    def __init__(self, backbone):
        super().__init__()
        self.backbone, self.head = backbone, keras.layers.Dense(1)

    def call(self, x, training=False):
        return self.head(self.backbone(x, training=training))


def test_a_saved_model_inside_a_layer_trains_resumes_and_freezes_with_it():
    model = cg.wrap(WithHead(saved_module(Network(), SPEC))).initialize(X)
    copy, before = model.copy(), model.get_params()
    assert_equal(step(copy), step(model))
    assert_equal(copy.get_params(), model.get_params())
    assert (model.get_params()["backbone.params.kernel"] != before["backbone.params.kernel"]).all()
    model.native.trainable = False
    step(model)
    assert_equal(copy.get_params(), model.get_params())


def test_keras_own_layer_for_saved_models_steps_each_weight_once(tmp_path):
    network = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2, use_bias=False)])
    network.export(tmp_path, verbose=False)
    model = cg.wrap(keras.layers.TFSMLayer(tmp_path))
    step(model)
    (found,) = model.get_params().values()
    assert_allclose(found, after_a_native_step(lambda: network(X), [network.weights[0].value])[0], atol=1e-5)


class Noisy(tf.Module):
    """Draws in each way. `swish` has a custom gradient, and the loop has functions of its own."""

    def __init__(self):
        self.weight = tf.Variable(X[0])
        self.generator = tf.random.Generator.from_seed(1)
        self.seeds = keras.random.SeedGenerator(2)
        self.seed_state = self.seeds.state.value

    @tf.function
    def __call__(self, x, training=False):
        shape = tf.shape(x)
        hidden = tf.nn.swish(tf.scan(tf.add, x * self.weight))
        if not training:
            return hidden, x
        noise = tf.random.normal(shape) + tf.random.truncated_normal(shape) + self.generator.normal(shape)
        noise += tf.cast(tf.random.uniform(shape, 0, 5, tf.int32), tf.float32)
        noise += keras.random.normal(shape, seed=self.seeds) + tf.random.stateless_normal([4], [1, 2])
        return hidden + noise, noise


@pytest.mark.parametrize("compile", [False, True], ids=["eager", "traced"])
def test_each_way_to_draw_resumes_and_leaves_gradients_right(compile):
    module = Noisy()
    model = cg.wrap(saved_module(module, SPEC), compile=compile)
    assert not model.get_state()
    data = model.to_bytes(optimizer=cg.SGD(0.1))
    (Y, noise), backprop = model.begin_update(X)
    backprop((np.ones_like(Y), None))
    with tf.GradientTape() as tape:
        hidden, _ = module(X)
    assert_allclose(Y - noise, hidden, atol=1e-5)
    assert_allclose(model.get_grads()["weight"], tape.gradient(hidden, module.weight), atol=1e-4)
    assert (model.begin_update(X)[0][1] != noise).all()
    assert_equal(model.from_bytes(data, optimizer=cg.SGD(0.1)).begin_update(X)[0][1], noise)


def with_a_tensor_for_the_mode():
    module = tf.Module()
    module.weight = tf.Variable(X[0])

    def call(x, training):
        y = x * module.weight
        return tf.cond(training, lambda: tf.nn.dropout(y, 0.5), lambda: y)

    module.__call__ = tf.function(call, input_signature=[SPEC, tf.TensorSpec((), tf.bool)])
    return reloaded(module)


@pytest.mark.parametrize("compile", [False, True], ids=["eager", "traced"])
def test_dropout_in_a_branch_resumes(compile):
    loaded = with_a_tensor_for_the_mode()
    after_a_native_step(lambda: loaded(X, True), [loaded.weight])  # this adds to the loaded graphs
    model = cg.wrap(loaded, compile=compile)
    assert_allclose(model.predict(X), X * X[0])
    data, Y = model.to_bytes(optimizer=cg.SGD(0.1)), step(model)
    assert 0 < np.mean(Y == 0) < 1
    assert_allclose(loaded.weight, X[0] - 0.1 * (2 * X * (Y != 0)).sum(0), atol=1e-5)
    assert_equal(step(model.from_bytes(data, optimizer=cg.SGD(0.1))), Y)


@needs_torch
def test_dropout_in_a_branch_translates():
    model = cg.wrap(with_a_tensor_for_the_mode())
    assert_same(cg.translate(model, "torch", X[:5]), "torch", model, X)


def test_draws_that_were_saved_with_one_seed_stay_alike():
    module = tf.Module()
    module.serve = tf.function(
        lambda x: [tf.nn.dropout(x, 0.5, seed=seed) for seed in (1, 1, 2)], input_signature=[SPEC]
    )
    first, second, third = cg.wrap(reloaded(module)).begin_update(X)[0]
    assert (first == second).all() and (first != third).any()


@needs_torch
def test_each_way_to_draw_and_a_saved_custom_gradient_translate():
    model = cg.wrap(saved_module(Noisy(), SPEC))
    assert_same(cg.translate(model, "torch", X[:5]), "torch", model, X)


@needs_torch
def test_an_export_translates():
    model = cg.wrap(exported(keras_network("keras")))
    assert_same(cg.translate(model, "torch", X[:5]), "torch", model, X, train=True)


def test_is_training_takes_the_mode_too(tmp_path):
    class Doubler(tf.Module):
        @tf.function
        def __call__(self, x, is_training=False):
            return 2 * x if is_training else x

    module, ones = Doubler(), np.ones((2, 3), "f")
    for mode in (True, False):
        module.__call__.get_concrete_function(tf.TensorSpec([None, 3]), mode)
    tf.saved_model.save(module, tmp_path)
    for native in (module, tf.saved_model.load(tmp_path)):
        model = cg.wrap(native)
        assert (model.begin_update(ones)[0] == 2).all()
        assert (model.predict(ones) == 1).all()
