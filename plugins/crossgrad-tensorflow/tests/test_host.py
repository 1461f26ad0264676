"""Keras as a host, with TensorFlow and built-in guests."""

import dataclasses
import os
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

import crossgrad as cg

X = np.sin(np.arange(32, dtype="f")).reshape(8, 4)
both_modes = pytest.mark.parametrize("run", [lambda f: f, tf.function], ids=["eager", "traced"])


def network(seed=0, rate=0.0):
    dense = keras.layers.Dense(4, "tanh", kernel_initializer=keras.initializers.GlorotUniform(seed))
    norm = keras.layers.BatchNormalization(momentum=0.5)
    return keras.Sequential([keras.Input((4,)), dense, norm, keras.layers.Dropout(rate, seed=1)])


def hosting(layer):
    net = keras.Sequential([keras.Input((4,)), layer, keras.layers.Dense(1, kernel_initializer="ones")])
    net.compile(keras.optimizers.Adam(0.05), "mse")
    return net


def fit(net):
    net.fit(X, X[:, :1], batch_size=5, epochs=2, shuffle=False, verbose=0)
    return net


def close(actual, expected):
    for a, b in zip(tf.nest.flatten(actual), tf.nest.flatten(expected), strict=True):
        assert_allclose(a, b, rtol=1e-3, atol=1e-4)


def function(fn, **params):
    model = cg.wrap(fn, framework="tensorflow", params=params or None, compile=False)
    return cg.embed(model, "tensorflow")


def test_fit_predict_and_weight_files_equal_native(tmp_path):
    native, twin = network(rate=0.3), network(rate=0.3)
    net, twin_net = fit(hosting(cg.embed(native, "tensorflow"))), fit(hosting(twin))
    close(native.get_weights(), twin.get_weights())
    close(net.predict(X, verbose=0), twin_net(X))
    net.save_weights(tmp_path / "a.weights.h5")
    other = network(1)
    loaded = hosting(cg.embed(other, "tensorflow"))
    loaded.optimizer.build(loaded.trainable_variables)
    loaded.load_weights(tmp_path / "a.weights.h5")
    close(other.trainable_weights, twin.trainable_weights)
    close(loaded(X), twin_net(X))


def test_a_frozen_layer_keeps_its_weights_and_statistics():
    native = network()
    native.layers[0].bias.trainable = False
    layer, before = cg.embed(native, "tensorflow"), native.get_weights()
    layer.trainable = False
    net = fit(hosting(layer))
    assert_array_equal(np.concatenate(layer.model.native.get_weights(), None), np.concatenate(before, None))
    assert not np.allclose(net.layers[1].kernel, 1)
    layer.trainable = True
    assert len(layer.trainable_weights) == 3


@both_modes
def test_several_inputs_and_outputs_with_integers(run):
    table = np.cos(np.arange(20, dtype="f")).reshape(5, 4)

    def lookup(params, ids, extra, gain):
        hidden = tf.gather(params["table"], ids) * extra * gain
        return {"hidden": hidden, "best": tf.argmax(hidden, -1), "aside": hidden * 2}

    def step(call, weight):
        extra = tf.constant(X)
        with tf.GradientTape() as tape:
            tape.watch(extra)
            output = call(tf.range(8) % 5, extra, gain=3.0)
            loss = tf.reduce_sum(tf.sin(tf.gather(output["hidden"], [0, 2, 2])))
        return output, list(map(tf.convert_to_tensor, tape.gradient(loss, [extra, weight])))

    layer, twin = function(lookup, table=table), tf.Variable(table)
    expected = step(lambda *args, gain: lookup({"table": twin}, *args, gain), twin)
    close(run(lambda: step(layer, layer.weights[0]))(), expected)


def test_batches_of_any_length_are_probed_once():
    shapes = []

    def pool(x):
        shapes.append(tuple(x.shape))
        return x[:, ::2, :3]

    inputs = keras.Input((None, 4))
    net = keras.Model(inputs, function(pool)(inputs))
    assert net.output_shape == (None, None, 3)
    call = tf.function(net, input_signature=[tf.TensorSpec((None, None, 4))])
    shapes.clear()
    for length in (1, 4, 7):
        assert_array_equal(call(X[None, :length]), X[None, :length:2, :3])
    assert shapes == [(1, 1, 4), (1, 4, 4), (1, 7, 4)]


def test_a_dataclass_becomes_a_dict_in_a_functional_model():
    output = dataclasses.make_dataclass("Output", ["hidden", "absent", "rest"])
    layer = function(lambda x: output(x * 2, None, (x + 1,)))
    assert isinstance(layer(X), output)
    inputs = keras.Input((4,))
    symbolic = layer(inputs)
    net = keras.Model(inputs, symbolic["hidden"] + symbolic["rest"][0])
    assert list(symbolic) == ["hidden", "rest"]
    close(net(X), 3 * X + 1)


def test_a_shape_that_depends_on_values_is_refused_when_traced():
    layer = function(lambda x: x[x > 0])
    assert_array_equal(layer(X), X[X > 0])
    with pytest.raises(tf.errors.OpError, match="must not depend on the input's values"):
        tf.function(layer)(X)


@both_modes
def test_a_persistent_tape_and_a_loop_replay_the_masks(run):
    def step(module):
        hidden = x = tf.constant(X)
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(x)
            for _ in tf.range(4):
                hidden = module(hidden, training=True) + x
            losses = [tf.reduce_sum(tf.sin(hidden)), tf.reduce_mean(hidden**2)]
        return [tape.gradient(loss, [x, *module.trainable_weights]) for loss in losses]

    layer, twin = cg.embed(network(rate=0.3), "tensorflow"), network(rate=0.3)
    close(run(step)(layer), step(twin))
    close(layer.model.native.get_weights(), twin.get_weights())


def test_a_tape_around_a_traced_call():
    layer, twin = cg.embed(network(), "tensorflow"), network()
    grads = []
    for module in (layer, twin):
        call = tf.function(module)
        call(X)
        with tf.GradientTape(persistent=True) as tape:
            loss = tf.reduce_sum(call(call(tf.constant(X))) ** 2)
        grads.append(tape.gradient(loss, module.trainable_weights))
    close(*grads)


@both_modes
def test_a_second_derivative_through_a_converter_is_refused(run):
    layer = function(tf.sin)
    layer.model.convert_outputs = lambda model, pair, is_train: (pair[1], lambda dY: dY)

    def second(x):
        with tf.GradientTape() as outer:
            outer.watch(x)
            with tf.GradientTape() as inner:
                inner.watch(x)
                y = layer(x)
            first = inner.gradient(y, x)
        return outer.gradient(first, x)

    with pytest.raises((cg.NotSupportedError, tf.errors.OpError), match="second derivative"):
        run(second)(tf.constant(X))


def test_xla_and_export_say_what_to_do(tmp_path):
    net = hosting(cg.embed(cg.Linear(4, n_in=4), "tensorflow"))
    net(X)
    with pytest.raises(cg.NotSupportedError, match="jit_compile=False"):
        tf.function(net, jit_compile=True, autograph=False)(X)
    with pytest.warns(UserWarning, match="jit_compile"):
        net.compile("sgd", "mse", jit_compile=True)
    with pytest.raises(cg.NotSupportedError, match=r"cg\.translate.*save_weights"):
        net.export(tmp_path / "exported", verbose=False)


def test_a_guest_in_a_traced_host_needs_no_second_thread():
    script = """
import threading, keras, numpy as np, tensorflow as tf, crossgrad as cg
guest = keras.Sequential([keras.Input((4,)), keras.layers.Dense(300), keras.layers.Dense(1)])
net = keras.Sequential([keras.Input((4,)), cg.embed(guest, "tensorflow")])
net.compile("sgd", "mse")
losses = net.fit(np.ones((64, 4)), np.ones((64, 1)), epochs=3, verbose=0).history["loss"]
assert losses[-1] < losses[0]

x, traced = tf.ones((2, 4)), tf.function(net)
traced(x)
thread = threading.Thread(target=lambda: [traced(x) for _ in range(300)])
thread.start()
while thread.is_alive():
    net(x)

built_in = cg.embed(cg.Linear(3).initialize(x), "tensorflow")

@tf.function
def penalty_gradient():
    y = built_in(x, training=True)
    slope = tf.gradients(y, x)[0]
    return tf.gradients(tf.nn.l2_loss(slope), built_in.named_variables["weight"].value)[0]

for _ in range(3):
    np.testing.assert_allclose(penalty_gradient(), [2 * built_in.get_weights()[0].sum(0)] * 3, atol=1e-5)
"""
    environment = os.environ | {"TF_NUM_INTEROP_THREADS": "1", "TF_NUM_INTRAOP_THREADS": "1"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True, timeout=240)


def test_a_tf_checkpoint_keeps_weights_and_state(tmp_path):
    saved, loaded = cg.wrap(network(0)), cg.wrap(network(1))
    layer = cg.embed(saved, "tensorflow")
    layer(X, training=True)
    path = tf.train.Checkpoint(net=keras.Sequential([keras.Input((4,)), layer])).save(str(tmp_path / "net"))
    host = keras.Sequential([keras.Input((4,)), cg.embed(loaded, "tensorflow")])
    tf.train.Checkpoint(net=host).restore(path).assert_consumed()
    np.testing.assert_equal(loaded.get_params() | loaded.get_state(), saved.get_params() | saved.get_state())


def test_the_jacobian_of_an_eager_call():
    model = cg.Linear(3, n_in=4)
    layer, x = cg.embed(model, "tensorflow"), tf.constant(X[:1])
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = layer(x)
    of_x, of_bias = tape.jacobian(y, [x, layer.embedded["bias"].value])
    assert_allclose(np.squeeze(of_x), model.get_params()["weight"])
    assert_array_equal(of_bias[0], np.eye(3))


def test_a_tangent_on_a_frozen_weight_is_refused():
    layer = cg.embed(cg.Linear(4, n_in=4), "tensorflow")
    layer.trainable = False
    bias = layer.named_variables["bias"].value
    with (
        tf.autodiff.ForwardAccumulator(bias, tf.ones(4)),
        pytest.raises(cg.NotSupportedError, match="frozen"),
    ):
        layer(tf.constant(X))


def test_each_derivative_of_several_outputs_sees_those_that_it_uses():
    def waves(x):
        return tf.sin(x), x * x * x

    def derivatives(call):
        x = tf.constant(X[0])
        with tf.GradientTape(persistent=True) as outer:
            outer.watch(x)
            with tf.GradientTape(persistent=True) as inner:
                inner.watch(x)
                a, b = call(x)
            firsts = [inner.gradient(y, x) for y in (a, b, [a, b], a)]
            mixed = firsts[0] * b
        return firsts, [outer.gradient(y, x) for y in (*firsts, mixed)], inner.jacobian(b, x)

    close(derivatives(function(waves)), derivatives(waves))
