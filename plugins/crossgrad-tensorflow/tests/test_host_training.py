"""Keras as a host: randomness, losses, constraints and a guest's own writes, against one-framework twins."""

import random
import subprocess
import sys
import threading

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

import crossgrad as cg
from crossgrad.embedding import Guest, Spec

X = np.sin(np.arange(32, dtype="f")).reshape(8, 4)
both_modes = pytest.mark.parametrize("run", [lambda f: f, tf.function], ids=["eager", "traced"])
both_fits = pytest.mark.parametrize("eagerly", [True, False], ids=["eager", "traced"])
needs_torch = pytest.mark.needs("torch")


def sequential(*layers):
    return keras.Sequential([keras.Input((4,)), *layers])


def dense(**options):
    return keras.layers.Dense(4, kernel_initializer=keras.initializers.GlorotUniform(0), **options)


def fit(layer, optimizer=None, **options):
    net = sequential(layer)
    net.compile(optimizer or keras.optimizers.SGD(0.1), "mse", **options)
    return net.fit(X, -X, batch_size=4, epochs=2, shuffle=False, verbose=0).history["loss"]


def close(actual, expected):
    for a, b in zip(tf.nest.flatten(actual), tf.nest.flatten(expected), strict=True):
        assert_allclose(a, b, rtol=1e-4, atol=1e-5)


def torch_function(function, **options):
    return cg.embed(cg.wrap(function, framework="torch"), "tensorflow", **options)


def dropout():
    import torch

    return cg.embed(torch.nn.Dropout(0.5), "tensorflow")


# Randomness


@needs_torch
def test_the_seed_decides_the_masks_of_each_layer_and_call():
    import torch

    def masks(seed, run):
        keras.utils.set_random_seed(seed)
        first, second = dropout(), dropout()
        both = run(lambda: [first(X + 2, training=True), second(X + 2, training=True)])
        before = torch.get_rng_state()
        found = np.array([*both(), *both()])
        assert torch.equal(torch.get_rng_state(), before)
        return found

    expected = masks(0, tf.function)
    assert len({mask.tobytes() for mask in expected}) == 4
    assert_array_equal(masks(0, lambda f: f), expected)
    assert not np.array_equal(masks(1, tf.function), expected)


@needs_torch
def test_cg_seed_reaches_a_layer_that_exists():
    layer = dropout()
    masks = []
    for seed in (0, 1, 0):
        cg.seed(seed)
        masks.append(layer(X + 2, training=True).numpy())
    assert_array_equal(masks[0], masks[2])
    assert not np.array_equal(masks[0], masks[1])


@both_modes
def test_a_guest_that_draws_nothing_moves_no_generator(run):
    def next_draws():
        return random.random(), np.random.rand(), float(keras.random.normal(())), float(tf.random.normal(()))

    model = cg.Linear(4, n_in=4).initialize()
    keras.utils.set_random_seed(0)
    expected = next_draws()
    keras.utils.set_random_seed(0)
    layer = cg.embed(model, "tensorflow")
    before = layer.seed_generator.state.numpy()
    run(layer)(X, training=True)
    assert next_draws() == expected
    assert_array_equal(layer.seed_generator.state, before)


@both_modes
def test_a_checkpoint_resumes_the_masks(run, tmp_path):
    layer, other = (cg.embed(cg.Dropout(0.5), "tensorflow") for _ in range(2))
    call = run(layer)
    call(X, training=True)
    path = tf.train.Checkpoint(net=sequential(layer)).save(str(tmp_path / "net"))
    expected = call(X, training=True)
    tf.train.Checkpoint(net=sequential(other)).restore(path).assert_consumed()
    assert_array_equal(run(other)(X, training=True), expected)
    assert not np.array_equal(call(X, training=True), expected)


@both_modes
def test_replays_in_a_loop_repeat_the_masks(run):
    layer = cg.embed(cg.Dropout(0.25), "tensorflow")

    def step():
        y = x = tf.ones((8, 4))
        with tf.GradientTape() as tape:
            tape.watch(x)
            for _ in tf.range(4):
                y = layer(y, training=True)
        return y, tape.gradient(y, x)

    y, grad = run(step)()
    assert 0 < np.count_nonzero(y) < 32
    close(grad, y)


def test_replicas_get_masks_of_their_own():
    script = """
import numpy as np, tensorflow as tf, crossgrad as cg
(cpu,) = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
with strategy.scope():
    layer = cg.embed(cg.Dropout(0.5), "tensorflow")
step = tf.function(lambda: strategy.run(lambda: layer(tf.ones((8, 8)), training=True)).values)
assert len({mask.numpy().tobytes() for mask in (*step(), *step())}) == 4
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=240)


def recomputed_gradients(run, layer, recompute):
    def block(x):
        return layer(x, training=True)

    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = tf.reduce_sum(tf.sin(recompute(block)(x)))
        return tape.gradient(loss, [x, *layer.trainable_weights])

    return run(step)(tf.constant(X))


@both_modes
def test_recompute_grad_is_right_without_draws(run):
    layer = cg.embed(sequential(dense()), "tensorflow")
    close(
        recomputed_gradients(run, layer, tf.recompute_grad), recomputed_gradients(run, dense(), lambda f: f)
    )


@both_modes
@pytest.mark.parametrize("make", [cg.Dropout, keras.layers.Dropout])
def test_recompute_grad_is_refused_with_draws(run, make):
    with pytest.raises((cg.NotSupportedError, tf.errors.OpError), match="recompute_grad does not restore"):
        recomputed_gradients(run, cg.embed(make(0.5), "tensorflow"), tf.recompute_grad)


# Losses, constraints and writes


@both_fits
def test_own_losses_go_through_add_loss(eagerly):
    native, twin = (sequential(dense(kernel_regularizer="l2", activity_regularizer="l1")) for _ in range(2))
    layer = cg.embed(native, "tensorflow", add_losses=False)
    histories = []
    for module in (layer, twin):
        scaling = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1))
        histories.append(fit(module, scaling, run_eagerly=eagerly))
    close(*histories)
    close(native.get_weights(), twin.get_weights())
    close(layer(X), twin(X))
    close(sum(layer.losses), sum(twin.losses))


@both_fits
@pytest.mark.parametrize("kind", ["constraint", "spectral"])
def test_constraints_and_writes_equal_keras(eagerly, kind):
    def network():
        keras.utils.set_random_seed(0)
        if kind == "spectral":
            return sequential(keras.layers.SpectralNormalization(dense()))
        constrained = dense(kernel_constraint="non_neg", bias_constraint=keras.constraints.MaxNorm(0.01))
        return sequential(constrained, keras.layers.BatchNormalization(), dense())

    def optimizer():
        return keras.optimizers.SGD(0.1, weight_decay=0.5)

    native, twin = network(), network()
    layer = cg.embed(native, "tensorflow")
    options = {"run_eagerly": eagerly, "steps_per_execution": 2}
    close(fit(layer, optimizer(), **options), fit(twin, optimizer(), **options))
    close(native.get_weights(), twin.get_weights())
    expected = cg.wrap(twin).get_params() | cg.wrap(twin).get_state()
    close([layer.named_variables[name].numpy() for name in expected], list(expected.values()))


def test_a_constraint_is_not_applied_to_what_is_loaded(tmp_path):
    free = sequential(cg.embed(sequential(dense()), "tensorflow"))
    free.save_weights(tmp_path / "net.weights.h5")
    native = sequential(keras.layers.Dense(4, kernel_constraint="non_neg"))
    net = sequential(cg.embed(native, "tensorflow"))
    net.load_weights(tmp_path / "net.weights.h5")
    assert native.get_weights()[0].min() < 0
    np.testing.assert_equal(native.get_weights(), free.get_weights())


@needs_torch
@both_modes
def test_a_maximum_norm_reaches_the_host_between_two_calls(run):
    import torch

    native, twin = (
        torch.nn.Embedding.from_pretrained(torch.tensor(X), freeze=False, max_norm=0.5) for _ in "ab"
    )
    layer = cg.embed(native, "tensorflow")
    (weight,), optimizer = layer.weights, keras.optimizers.SGD(0.1)
    twin_optimizer = torch.optim.SGD(twin.parameters(), 0.1)

    @run
    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(layer(tf.constant([0, 1]))) + tf.reduce_sum(layer(tf.constant([1, 5])) ** 2)
        optimizer.apply([tape.gradient(loss, weight)], [weight])

    for _ in range(3):
        step()
        twin_optimizer.zero_grad()
        (twin(torch.tensor([0, 1])).sum() + (twin(torch.tensor([1, 5])) ** 2).sum()).backward()
        twin_optimizer.step()
    close(weight.numpy(), twin.weight.detach().numpy())
    close(native.weight.detach().numpy(), weight.numpy())


@both_modes
def test_a_step_is_written_through_in_one_batch_whichever_weights_it_moves(run, monkeypatch):
    native = sequential(dense(), dense(), dense())
    layer, syncs, sync = cg.embed(native, "tensorflow"), [], Guest.sync
    monkeypatch.setattr(Guest, "sync", lambda *args: syncs.append(sync(*args)))
    groups = [(keras.optimizers.SGD(1.0), layer.weights[:4]), (keras.optimizers.SGD(2.0), layer.weights[4:])]
    for optimizer, weights in groups:
        optimizer.build(weights)

    @run
    def step():
        for optimizer, weights in groups:
            optimizer.apply([tf.ones_like(weight) for weight in weights], weights)

    step()
    assert len(syncs) == 2
    np.testing.assert_equal(native.get_weights(), layer.get_weights())
    assert_array_equal(native.get_weights()[-1], [-2] * 4)


def test_a_replay_sees_a_write_to_the_native_model():
    native = sequential(dense())
    layer, x = cg.embed(native, "tensorflow"), tf.constant(X)
    native.weights[0].assign(X[:4])
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        y = layer(x)
    for _ in range(2):
        close(tape.gradient(y, x)[0], X[:4].sum(1))


@both_fits
@pytest.mark.parametrize("framework", ["tensorflow", pytest.param("torch", marks=needs_torch)])
def test_weights_in_a_closure_get_a_warning_in_the_first_layer(eagerly, framework):
    if framework == "torch":
        import torch

        net = torch.nn.Linear(4, 4)
    else:
        net = sequential(dense())
    layer = cg.embed(cg.wrap(lambda x: net(x), framework=framework), "tensorflow")
    with pytest.warns(cg.CrossgradWarning, match="not its own"):
        fit(sequential(layer, dense()), run_eagerly=eagerly)


@needs_torch
def test_a_first_layer_need_not_be_differentiable():
    layer = torch_function(lambda x: np.sort(x.numpy()))
    assert_array_equal(layer(X, training=True), np.sort(X))


def test_one_thread_predicts_while_another_trains():
    layer, twin = cg.embed(sequential(dense()), "tensorflow"), sequential(dense())
    predict, errors, done = tf.function(layer), [], threading.Event()
    predict(X)

    def keep_predicting():
        try:
            while not done.is_set():
                predict(X)
                layer(X)
        except Exception as error:
            errors.append(error)

    def train(module):
        net = sequential(module)
        net.compile(keras.optimizers.SGD(0.1), "mse")
        return [net.train_on_batch(X, -X) for _ in range(60)]

    thread = threading.Thread(target=keep_predicting)
    thread.start()
    try:
        losses = train(layer)
    finally:
        done.set()
        thread.join()
    assert not errors
    close(losses, train(twin))
    close(layer.get_weights(), twin.get_weights())


def test_a_gradient_through_a_branch():
    def step(module, x):
        with tf.GradientTape() as tape:
            y = tf.cond(x[0, 1] > 0, lambda: module(x, training=True), lambda: x)
        return tape.gradient(y, module.trainable_weights)

    layer, twin = cg.embed(sequential(dense()), "tensorflow"), sequential(dense())
    close(tf.function(step)(layer, tf.constant(X)), step(twin, tf.constant(X)))


def test_a_second_derivative_through_a_branch():
    def step(module, x):
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                inner.watch(x)
                y = tf.cond(x[0, 1] > 0, lambda: module(x, training=True), lambda: x) ** 2
            slope = inner.gradient(y, x)
        return outer.gradient(slope, module.trainable_weights)

    layer, twin = cg.embed(sequential(dense()), "tensorflow"), sequential(dense())
    close(tf.function(step)(layer, tf.constant(X)), step(twin, tf.constant(X)))


# Shapes


@needs_torch
def test_a_float_in_the_output_is_never_that_of_a_dummy_batch():
    layer = torch_function(lambda x: {"y": 2 * x, "largest": float(x.max())})
    sevens = tf.fill((2, 4), 7.0)
    assert layer(sevens)["largest"] == 7
    with pytest.raises(tf.errors.OpError, match="Return it as an array"):
        tf.function(layer)(sevens)


@pytest.mark.parametrize("framework", ["tensorflow", pytest.param("torch", marks=needs_torch)])
def test_cholesky_is_traced(framework):
    if framework == "torch":
        import torch

        cholesky = torch.linalg.cholesky
    else:
        cholesky = tf.linalg.cholesky
    inputs = keras.Input((4, 4))
    net = keras.Model(
        inputs, cg.embed(cg.wrap(lambda x: cholesky(x), framework=framework), "tensorflow")(inputs)
    )
    matrices = (X.T @ X + np.eye(4, dtype="f"))[None]
    close(net.predict(matrices, verbose=0), np.linalg.cholesky(matrices))


@needs_torch
def test_a_wide_kernel_and_a_slice_on_an_axis_of_unknown_length():
    import torch

    conv = torch.nn.Conv1d(1, 2, 400)
    signal = np.sin(np.arange(900, dtype="f")).reshape(2, 1, 450)
    convolve = tf.function(cg.embed(conv, "tensorflow"), input_signature=[tf.TensorSpec((None, 1, None))])
    close(convolve(signal), conv(torch.tensor(signal)).detach().numpy())
    cut = tf.function(torch_function(lambda x: x[:, :16]), input_signature=[tf.TensorSpec((None, None))])
    for length in (5, 40):
        assert_array_equal(cut(signal[:, 0, :length]), signal[:, 0, :length][:, :16])


@needs_torch
def test_only_real_calls_move_a_buffer_that_is_not_persistent():
    import torch

    class Counts(torch.nn.Linear):
        def forward(self, x):
            self.calls += 1
            return super().forward(x)

    native = Counts(4, 4)
    native.register_buffer("calls", torch.zeros(()), persistent=False)
    fit(cg.embed(native, "tensorflow"))
    assert native.calls == 4


@needs_torch
def test_output_shapes_allow_a_length_that_depends_on_values():
    layer = torch_function(lambda x: x[x > 0], output_shapes=lambda x: Spec((None,), x.dtype))
    assert_array_equal(tf.function(layer)(X), X[X > 0])


def test_compute_output_shape():
    layer = cg.embed(cg.Linear(3, n_in=4), "tensorflow")
    assert layer.compute_output_shape((None, 7, 4)) == (None, 7, 3)
    assert layer.compute_output_shape(tf.TensorShape((2, 4))) == (2, 3)
    close(keras.layers.TimeDistributed(layer)(X.reshape(2, 4, 4)), layer(X.reshape(2, 4, 4)))
    lookup = cg.wrap(lambda ids: {"rows": tf.gather(X, ids)}, framework="tensorflow")
    assert cg.embed(lookup, "tensorflow").compute_output_shape((None, 5)) == {"rows": (None, 5, 4)}


def test_a_weight_named_training():
    model = cg.wrap(lambda p, x: x * p["training"], framework="tensorflow", params={"training": X[1]})
    layer = cg.embed(model, "tensorflow")
    assert layer.named_variables is layer.embedded
    fit(layer)
    expected = X[1]
    for batch in [X[:4], X[4:]] * 2:
        expected = expected - 0.1 * (2 * (batch * expected + batch) * batch).sum(0) / batch.size
    close(layer.named_variables["training"].numpy(), expected)


def test_forward_mode_through_a_numpy_function_is_refused_while_tracing():
    layer = cg.embed(cg.wrap(np.sin, framework="numpy"), "tensorflow")

    @tf.function(autograph=False)
    def tangent(x):
        with tf.autodiff.ForwardAccumulator(x, tf.ones_like(x)) as accumulator:
            return accumulator.jvp(x + layer(x))

    with pytest.raises(cg.NotSupportedError, match="forward-mode"):
        tangent(tf.constant(X))
