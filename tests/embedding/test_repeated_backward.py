"""Several backward passes through one call, which share its residuals where the guest allows that."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.networks import needing

import crossgrad as cg

rng = np.random.default_rng(0)
W, X = rng.normal(size=(3, 2)).astype("f"), rng.normal(size=(4, 3)).astype("f")
DYS = rng.normal(size=(3, 4, 2)).astype("f")


def counting_guest(framework):
    """Return tanh(x @ W), and a list that grows whenever its compiled forward pass runs."""
    runs = []
    if framework == "jax":
        import jax

        def network(params, x):
            jax.debug.callback(lambda: runs.append(1))
            return jax.numpy.tanh(x @ params["w"])

    else:
        import tensorflow as tf

        def network(params, x):
            tf.numpy_function(lambda: runs.append(1), [], [])
            return tf.tanh(x @ params["w"])

    return cg.wrap(network, framework=framework, params={"w": W}, compile=True), runs


def weight_gradients_in(host, layer):
    """Return a function that calls the layer once, and gives the weight's gradient for each of `DYS`."""
    if host == "torch":
        import torch

        def step():
            y = layer(torch.tensor(X))
            return [torch.autograd.grad(y, layer.w, torch.tensor(dy), retain_graph=True)[0] for dy in DYS]

        return step
    if host == "jax":
        import jax

        @jax.jit
        def gradients(params):
            _, pull_back = jax.vjp(lambda params: layer(params, X), params)
            return [pull_back(dy)[0]["w"] for dy in DYS]

        return lambda: jax.block_until_ready(gradients(layer.params))
    import tensorflow as tf

    @tf.function
    def step():
        y = layer(tf.constant(X))
        return [tf.gradients(y, layer.trainable_weights[0].value, tf.constant(dy))[0] for dy in DYS]

    return step


PAIRS = [("torch", "jax"), ("torch", "tensorflow"), ("jax", "tensorflow"), ("tensorflow", "jax")]


@pytest.mark.parametrize(("host", "guest"), [needing(*pair) for pair in PAIRS])
def test_further_backward_passes_do_not_run_the_guest_again(host, guest):
    model, runs = counting_guest(guest)
    step = weight_gradients_in(host, cg.embed(model, host))
    expected = [X.T @ (dy * (1 - np.tanh(X @ W) ** 2)) for dy in DYS]
    for _ in range(2):  # a graph shows how many it takes only by taking them
        runs.clear()
        assert_allclose(cg.convert(step(), "numpy"), expected, atol=1e-5)
    assert len(runs) == 1


@pytest.mark.needs("torch", "tensorflow")
def test_a_further_backward_pass_has_the_weights_from_before_a_native_edit():
    import keras
    import torch

    native = keras.layers.Dense(2, use_bias=False)
    native.build((None, 3))
    native.set_weights([W])
    x = torch.tensor(X, requires_grad=True)
    total = cg.embed(native, "torch")(x).sum()
    for _ in range(3):
        assert_allclose(torch.autograd.grad(total, x, retain_graph=True)[0], [W.sum(1)] * 4, atol=1e-6)
        native.kernel.value.scatter_nd_add([[0, 1]], [5.0])


@pytest.mark.needs("torch", "tensorflow")
def test_a_py_function_gives_further_gradients():
    import tensorflow as tf

    def network(params, x):
        return tf.ensure_shape(tf.py_function(tf.tanh, [x @ params["w"]], tf.float32), (4, 2))

    model = cg.wrap(network, framework="tensorflow", params={"w": W}, compile=True)
    found = weight_gradients_in("torch", cg.embed(model, "torch"))()
    assert_allclose(found, [X.T @ (dy * (1 - np.tanh(X @ W) ** 2)) for dy in DYS], atol=1e-5)


@pytest.mark.needs("torch", "tensorflow")
def test_further_gradients_through_a_stateful_gradient_use_and_leave_its_state_as_it_was():
    import keras
    import tensorflow as tf
    import torch

    class Stateful(keras.layers.Layer):
        def build(self, shape):
            self.factor = self.add_weight((), "ones", trainable=False)
            self.runs = self.add_weight((), "zeros", trainable=False)

        def call(self, x):
            @tf.custom_gradient
            def block(x):
                def backward(dy):
                    self.runs.assign_add(1)
                    return dy * self.factor * tf.cos(x * self.factor)

                return tf.sin(x * self.factor), backward

            self.factor.assign_add(1)
            return block(x)

    native = Stateful()
    native.build((None, 3))
    layer, x = cg.embed(cg.wrap(native, compile=True), "torch"), torch.tensor(X, requires_grad=True)
    y = layer(x).sum()
    torch.autograd.grad(y, x, retain_graph=True)
    layer(x)
    runs = float(native.runs)
    assert_allclose(torch.autograd.grad(y, x)[0], 2 * np.cos(2 * X), atol=1e-5)
    assert float(native.runs) == runs


@pytest.mark.needs("torch", "jax")
@pytest.mark.parametrize("uses_output", [False, True])
def test_a_gradient_penalty_runs_the_guest_twice_and_its_loss_holds_no_residuals(uses_output):
    import jax
    import torch

    model, runs = counting_guest("jax")
    layer, losses, live = cg.embed(model, "torch"), [], []
    for _ in range(3):
        runs.clear()
        x = torch.tensor(X, requires_grad=True)
        y = layer(x).sum()
        penalty = torch.autograd.grad(y, x, create_graph=True)[0].square().sum()
        losses.append(penalty + y if uses_output else penalty)
        losses[-1].backward()
        live.append(len(jax.live_arrays()))
    assert len(runs) == 2  # the pass, and its second derivative
    assert live[2] <= live[1]


@pytest.mark.needs("torch", "jax")
@pytest.mark.parametrize("compile", [False, True])
def test_a_gradient_that_donates_its_residual_can_be_taken_twice(compile):
    import jax
    import torch

    product = jax.jit(lambda slope, dy: slope * dy, donate_argnums=0)
    square = jax.custom_vjp(lambda x: x * x)
    square.defvjp(lambda x: (x * x, 2 * x), lambda slope, dy: (product(slope, dy),))
    x = torch.tensor(X, requires_grad=True)
    y = cg.embed(cg.wrap(lambda x: square(x), framework="jax", compile=compile), "torch")(x).sum()
    for _ in range(2):
        assert_allclose(torch.autograd.grad(y, x, retain_graph=True)[0], 2 * X, rtol=1e-6)


@pytest.mark.needs("torch", "jax")
def test_a_converters_reverse_is_called_once():
    import torch

    def doubled(model, X, is_train):
        unused = [2]
        return cg.ArgsKwargs((2 * X,)), lambda grads: unused.pop() * grads.args[0]

    model = cg.wrap(lambda x: x * x, framework="jax", convert_inputs=doubled)
    x = torch.tensor(X, requires_grad=True)
    y = cg.embed(model, "torch")(x).sum()
    for _ in range(2):
        assert_allclose(torch.autograd.grad(y, x, retain_graph=True)[0], 8 * X, rtol=1e-6)


@pytest.mark.needs("torch", "jax")
@pytest.mark.parametrize("asked", [[0], [1], [1, 3, 4, 5, 6, 8], list(range(9))])
def test_only_some_gradients_have_a_graph_of_their_own(asked):
    import jax.numpy as jnp
    import torch

    def network(params, x, sin):
        for weight in params.values():
            x = sin(x * weight)
        return x

    values = {f"w{index}": np.float32([1 + index / 8]) for index in range(8)}
    guest = cg.wrap(lambda params, x: network(params, x, jnp.sin), framework="jax", params=values)
    layer = cg.embed(guest, "torch")
    weights, x = dict(layer.named_parameters()), torch.tensor(X, requires_grad=True)
    leaves = [x, *weights.values()]

    def second(y):
        first = torch.autograd.grad(y.sum(), [leaves[index] for index in asked], create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in first), leaves[::2])

    torch.testing.assert_close(second(layer(x)), second(network(weights, x, torch.sin)), rtol=1e-4, atol=1e-4)


@pytest.mark.needs("torch", "tensorflow")
def test_a_replay_does_not_write_a_keras_weight_again():
    import keras
    import torch

    class Shrinking(keras.layers.Layer):
        def build(self, shape):
            self.w = self.add_weight((3,), "ones")

        def call(self, x):
            self.w.assign(self.w / 2)
            return x * x * self.w

    native = Shrinking()
    native.build((None, 3))
    x = torch.tensor(X, requires_grad=True)
    (slope,) = torch.autograd.grad(cg.embed(native, "torch")(x).sum(), x, create_graph=True)
    assert_allclose(torch.autograd.grad(slope.sum(), x)[0], np.ones_like(X))
    assert_allclose(native.w.numpy(), 0.5)


@pytest.mark.needs("torch", "tensorflow")
def test_a_write_that_only_a_replay_makes_is_undone():
    import keras
    import torch

    class WritingLater(keras.layers.Layer):
        has_run = False

        def build(self, shape):
            self.w = self.add_weight((3,), "ones")

        def call(self, x):
            y = x * x * self.w
            if self.has_run:
                self.w.assign(self.w + 1)
            return y

    native = WritingLater()
    native.build((None, 3))
    layer = cg.embed(cg.wrap(native, compile=False), "torch")
    x = torch.tensor(X, requires_grad=True)
    y = layer(x).sum()
    native.has_run = True
    for _ in range(3):
        assert_allclose(torch.autograd.grad(y, x, retain_graph=True)[0], 2 * X)
    assert_allclose(native.w.numpy(), 1)


@pytest.mark.parametrize("guest", [needing("jax"), needing("tensorflow")])
@pytest.mark.needs("torch")
def test_gradients_for_the_input_alone_and_for_the_weights_may_alternate(guest):
    import torch

    model, runs = counting_guest(guest)
    layer, x = cg.embed(model, "torch"), torch.tensor(X, requires_grad=True)
    y = layer(x)
    for dy in DYS:
        inner = dy * (1 - np.tanh(X @ W) ** 2)
        (slope,) = torch.autograd.grad(y, x, torch.tensor(dy), create_graph=True)
        assert_allclose(slope.detach(), inner @ W.T, atol=1e-5)
        (of_weight,) = torch.autograd.grad(y, layer.w, torch.tensor(dy), create_graph=True)
        assert_allclose(of_weight.detach(), X.T @ inner, atol=1e-5)
    assert len(runs) == 1


@pytest.mark.parametrize("host", [needing("torch"), needing("jax")])
@pytest.mark.needs("torch")
def test_the_slope_of_a_penalty_does_not_compute_the_weights_gradients(host):
    import torch

    native, seen = torch.nn.Linear(3, 2), []
    native.weight.register_hook(seen.append)
    layer = cg.embed(native, host)
    if host == "torch":
        x = torch.tensor(X, requires_grad=True)
        slope = torch.autograd.grad(layer(x).sum(), x, create_graph=True)[0].detach()
    else:
        import jax

        def slope_of(params):
            return jax.grad(lambda x: layer(params, x).sum())(X)

        slope, _ = jax.vjp(slope_of, layer.params)
    assert_allclose(slope, [native.weight.detach().sum(0)] * 4, atol=1e-6)
    assert not seen
