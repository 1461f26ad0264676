"""`embed` and `translate` on a GPU, in each host's own training step, against the same steps in NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.devices import on_device, place, sizes_copied_to_the_cpu, where
from support.networks import dense, dense_values, dense_weights, needing

import crossgrad as cg
from crossgrad.plugin import to_numpy

LR, STEPS = 0.1, 2
WEIGHT, BIAS = dense_weights(48, 40, seed=0)
X, DY = (np.random.default_rng(width).normal(size=(5, width)).astype("f") for width in WEIGHT.shape)


def steps_in_numpy():
    """Return the output and the input's gradient in the last step of SGD, and the weights after it."""
    weight, bias = WEIGHT, BIAS
    for _ in range(STEPS):
        Y = np.tanh(X @ weight + bias)
        inner = DY * (1 - Y**2)
        dX = inner @ weight.T
        weight, bias = weight - LR * X.T @ inner, bias - LR * inner.sum(0)
    return Y, dX, weight, bias


# Each host's steps return the last output, the input's gradient and the host's own weights.


def steps_in_torch(layer, x, dy):
    import torch

    optimizer = torch.optim.SGD(layer.to(x.device).parameters(), LR)
    for _ in range(STEPS):
        optimizer.zero_grad()
        x = x.detach().requires_grad_()
        y = layer(x)
        y.backward(dy)
        optimizer.step()
    return y, x.grad, dict(layer.named_parameters())


def steps_in_jax(layer, x, dy):
    import jax

    def step(params, x, dy):
        y, pull_back = jax.vjp(lambda p, x: layer.train(p, {}, jax.random.key(0), x)[0], params, x)
        grads, dx = pull_back(dy)
        return y, dx, {name: params[name] - LR * grads[name] for name in params}

    run, params = jax.jit(step), layer.params
    for _ in range(STEPS):
        y, dx, params = run(params, x, dy)
    return y, dx, params


def steps_in_tensorflow(layer, x, dy):
    import keras
    import tensorflow as tf

    optimizer = keras.optimizers.SGD(LR)
    for _ in range(STEPS):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = layer(x, training=True)
        dx, grads = tape.gradient(y, (x, layer.trainable_variables), dy)
        optimizer.apply(grads, layer.trainable_variables)
    return y, dx, {name: variable.value for name, variable in layer.named_variables.items()}


def steps_in_thinc(layer, x, dy):
    import thinc.api

    if where(x) != "cpu":
        layer.to_gpu(0)
    optimizer = thinc.api.SGD(LR, L2=0.0, grad_clip=0.0, use_averages=False)
    for _ in range(STEPS):
        y, backprop = layer.begin_update(x)
        dx = backprop(dy)
        layer.finish_update(optimizer)
    return y, dx, {name: layer.get_param(name) for name in layer.param_names}


def steps_in_mxnet(layer, x, dy):
    from crossgrad_mxnet import import_mxnet

    mx, params = import_mxnet(), layer.collect_params()
    params.reset_ctx(x.ctx)
    trainer = mx.gluon.Trainer(params, "sgd", {"learning_rate": LR})
    x.attach_grad()
    for _ in range(STEPS):
        with mx.autograd.record():
            y = layer(x)
        y.backward(dy)
        trainer.step(1)
    return y, x.grad, {name: param.data() for name, param in params.items()}


def run_steps(host, layer, device):
    arrays = "numpy" if host == "thinc" else host
    x, dy = (place(each, arrays, device) for each in (X, DY))
    return globals()[f"steps_in_{host}"](layer, x, dy)


def assert_right_and_on(device, guest, y, dx, weights):
    assert {where(array) for array in (y, dx, *weights.values())} == {device}
    trained = dense_values(guest, {name: to_numpy(array) for name, array in weights.items()})
    for found, expected in zip((to_numpy(y), to_numpy(dx), *trained), steps_in_numpy(), strict=True):
        assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("host", "guest"),
    [
        *(needing(host, "torch") for host in ("torch", "jax", "tensorflow", "thinc", "mxnet")),
        *(needing(host, "jax") for host in ("torch", "jax")),
        *(needing(host, "tensorflow") for host in ("torch", "jax")),
        *(needing(host, "cupy", values=(host, "numpy")) for host in ("torch", "jax")),
    ],
)
def test_a_host_trains_an_embedded_guest(gpu, host, guest):
    model = on_device(dense(guest, WEIGHT, BIAS), gpu)
    layer = cg.embed(model, host)
    y, dx, weights = run_steps(host, layer, gpu)
    assert_right_and_on(gpu, guest, y, dx, weights)
    if host == "jax":
        layer.params = weights
    assert model.device == gpu
    for found, expected in zip(dense_values(guest, model.get_params()), steps_in_numpy()[2:], strict=True):
        assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("host", "source"),
    [
        needing("torch", "jax"),
        needing("jax", "torch"),
        needing("tensorflow", "torch"),
        needing("torch", "tensorflow"),
    ],
)
def test_a_host_trains_a_translation(gpu, host, source):
    layer = cg.translate(on_device(dense(source, WEIGHT, BIAS), gpu), host, place(X, source, gpu))
    assert_right_and_on(gpu, source, *run_steps(host, layer, gpu))


@pytest.mark.needs("jax", "torch")
class TestJaxHost:
    @pytest.mark.parametrize("compiles", [True, False])
    def test_no_input_weight_or_gradient_goes_through_the_cpu(self, gpu, monkeypatch, compiles):
        import jax

        layer = cg.embed(on_device(dense("torch", WEIGHT, BIAS), gpu), "jax")
        params, x, dy = layer.params, place(X, "jax", gpu), place(DY, "jax", gpu)

        def gradients(params, x):
            return jax.vjp(layer, params, x)[1](dy)

        run = jax.jit(gradients) if compiles else gradients
        with sizes_copied_to_the_cpu(monkeypatch) as sizes:
            _, dx = jax.block_until_ready(run(params, x))
        # The note that ties the backward pass to its forward pass is read there, and is smaller than any.
        assert sizes and max(sizes) < BIAS.size
        assert_allclose(dx, (DY * (1 - np.tanh(X @ WEIGHT + BIAS) ** 2)) @ WEIGHT.T, atol=1e-4)

    def test_a_guest_that_stays_on_the_cpu_trains_too(self, gpu):
        layer = cg.embed(dense("torch", WEIGHT, BIAS), "jax")
        assert_right_and_on(gpu, "torch", *run_steps("jax", layer, gpu))

    @pytest.mark.parametrize("compiles", [True, False])
    def test_state_and_narrowed_integers_come_back(self, gpu, compiles):
        import jax
        import torch

        layer = cg.embed(on_device(torch.nn.BatchNorm1d(48), gpu), "jax")
        train, state = jax.jit(layer.train) if compiles else layer.train, layer.state
        for _ in range(2):
            _, state = train(layer.params, state, jax.random.key(0), place(X, "jax", gpu))
        assert state["num_batches_tracked"] == 2
        assert_allclose(state["running_mean"], 0.19 * X.mean(0), atol=1e-5)

    @pytest.mark.parametrize("dtype", ["bfloat16", "bool", "int32", "complex64"])
    def test_transposed_empty_and_0d_arrays_of_each_kind_come_back(self, gpu, dtype):
        import jax

        guest = cg.wrap(lambda x, empty: (x.T, x[1, 2], empty), framework="torch", device=gpu)
        x = jax.numpy.asarray(np.arange(6).reshape(2, 3) % 4, dtype)
        for found, expected in zip(
            jax.jit(cg.embed(guest, "jax"))({}, x, x[:0]), (x.T, x[1, 2], x[:0]), strict=True
        ):
            np.testing.assert_array_equal(found, expected, strict=True)

    def test_a_mapped_gradient_and_a_second_derivative_are_right(self, gpu):
        import jax

        def derivatives(function):
            slope = jax.grad(lambda x: function(x).sum())
            return jax.jit(lambda x: (jax.vmap(slope)(x), jax.grad(lambda x: slope(x).sum())(x)))(X)

        layer = cg.embed(on_device(dense("torch", WEIGHT, BIAS), gpu), "jax")
        params = layer.params
        expected = derivatives(lambda x: jax.numpy.tanh(x @ WEIGHT + BIAS))
        assert_allclose(derivatives(lambda x: layer(params, x)), expected, atol=1e-4)

    def test_each_side_waits_for_the_others_long_work(self, gpu):
        import jax

        rounds, size = 100, 2**10 if gpu == "cpu" else 2**26

        def count_up(x):
            for _ in range(rounds):
                x = x + 1
            return x

        layer = cg.embed(cg.wrap(count_up, framework="torch", device=gpu), "jax")

        @jax.jit
        def run(x):
            for _ in range(3):
                for _ in range(rounds):
                    x = jax.lax.optimization_barrier(x + 1)  # XLA would fuse the sums into one.
                x = layer({}, x)
            return x.min(), x.max()

        assert run(jax.numpy.zeros(size)) == (6 * rounds, 6 * rounds)


@pytest.mark.needs("jax")
@pytest.mark.parametrize(
    ("platform", "callback"), [("cpu", "xla_buffer_python_cpu"), ("cuda", "xla_buffer_python_gpu")]
)
def test_jax_compiles_the_callback_that_shares_each_platforms_memory(platform, callback):
    import jax

    layer = cg.embed(dense("numpy", WEIGHT, BIAS), "jax")
    lowered = jax.jit(layer).trace(layer.params, X).lower(lowering_platforms=(platform,))
    assert callback in lowered.as_text()


@pytest.mark.needs("jax")
def test_the_callback_for_other_accelerators_trains_too(request):
    from crossgrad_jax._host import callback, primitive

    primitive._lower_to(callback.call_through_cpu, "cpu")
    request.addfinalizer(lambda: primitive._lower_to(callback.call_from_cpu, "cpu"))
    layer = cg.embed(dense("numpy", WEIGHT, BIAS), "jax")
    assert_right_and_on("cpu", "numpy", *run_steps("jax", layer, "cpu"))
