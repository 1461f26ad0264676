"""What higher derivatives and `vmap` do with draws, state and losses, and which guests they refuse."""

from unittest.mock import Mock

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.networks import as_model, dense, dense_weights, needing

import crossgrad as cg

X = np.random.default_rng(0).normal(size=(6, 4)).astype("f")
HOSTS = ["torch", "jax", "tensorflow"]


def every_pair(guests, hosts=HOSTS):
    return [needing(host, guest) for host in hosts for guest in guests]


def orders(host, model, X=X, **options):
    """Return a training call's output, the gradient of its sum of squares, and that gradient's own."""
    layer = cg.embed(model, host, **options)
    x = cg.convert(X, host, copy=True)
    if host == "torch":
        import torch

        y = layer(x.requires_grad_())
        (first,) = torch.autograd.grad((y * y).sum(), x, create_graph=True)
        found = y, first, torch.autograd.grad(first.sum(), x)[0]
    elif host == "tensorflow":
        import tensorflow as tf

        with tf.GradientTape() as outer:
            outer.watch(x)
            with tf.GradientTape() as inner:
                inner.watch(x)
                y = layer(x, training=True)
                total = y * y
            first = inner.gradient(total, x)
        found = y, first, outer.gradient(first, x)
    else:
        import jax

        def total(x):
            y, state = layer.train(layer.params, layer.state, jax.random.key(1), x)
            return (y * y).sum(), (y, state)

        def slope(x):
            first, (y, state) = jax.grad(total, has_aux=True)(x)
            return first.sum(), (y, first, state)

        second, (y, first, layer.state) = jax.grad(slope, has_aux=True)(x)
        found = y, first, second
    return cg.convert(found, "numpy")


def dropout(framework):
    if framework == "torch":
        import torch

        return torch.nn.Dropout(0.5)
    if framework == "tensorflow":
        import keras

        return keras.layers.Dropout(0.5)
    if framework == "jax":
        import jax

        return cg.wrap(lambda x, key: x * 2 * jax.random.bernoulli(key, shape=x.shape), framework="jax")
    return cg.Dropout(0.5)


def batch_norm(framework):
    if framework == "torch":
        import torch

        return cg.wrap(torch.nn.BatchNorm1d(4))
    if framework == "tensorflow":
        import keras

        return cg.wrap(keras.layers.BatchNormalization(momentum=0.9)).initialize(X)

    def normalized(params, state, x):
        return (x - x.mean(0)) / (x.std(0) + 1e-3), {"mean": 0.9 * state["mean"] + 0.1 * x.mean(0)}

    return cg.wrap(normalized, framework="jax", params={}, state={"mean": np.zeros(4, "f")})


@pytest.mark.parametrize("uses", [1, 2])
@pytest.mark.parametrize(("host", "guest"), every_pair([*HOSTS, "numpy"]))
def test_every_order_sees_the_same_masks(host, guest, uses):
    layer, big = as_model(dropout(guest)), np.tile(X, (8, 2))
    y, first, second = orders(host, layer if uses == 1 else cg.chain(layer, layer), big)
    mask = y / big
    assert set(np.unique(mask)) == {0, 2**uses}
    assert abs((mask > 0).mean() - 0.5**uses) < 0.12  # five standard deviations
    assert_allclose(first, 2 * mask * y, rtol=1e-5)
    assert_allclose(second, 2 * mask**2, rtol=1e-5)


def always_dropping():
    """Return a guest that draws in inference too. The offset hides other masks from a look at the output."""
    import torch

    return cg.wrap(lambda x: 1e4 + torch.nn.functional.dropout(x, 0.5), framework="torch")


@pytest.mark.parametrize(("host", "guest"), every_pair(["torch"]))
def test_a_derivative_sees_the_masks_of_an_inference_pass(host, guest):
    layer, x = cg.embed(always_dropping(), host), cg.convert(np.ones(64, "f"), host)
    if host == "torch":
        import torch

        y, tangent = torch.func.jvp(layer.eval(), (x,), (x,))
    elif host == "jax":
        import jax

        y, tangent = jax.jvp(lambda x: layer({}, x), [x], [x])
    else:
        import tensorflow as tf

        with tf.autodiff.ForwardAccumulator(x, x) as accumulator:
            y = layer(x)
        tangent = accumulator.jvp(y)
    assert_allclose(tangent, y - 1e4)


@pytest.mark.needs("torch")
def test_masks_in_eval_mode_under_vmap_are_right_or_refused():
    import torch

    layer, ones = cg.embed(always_dropping(), "torch").eval(), torch.ones(8, 64, requires_grad=True)
    for randomness in ("error", "same"):
        with pytest.raises(cg.NotSupportedError, match="in eval mode"):
            torch.vmap(layer, randomness=randomness)(ones)
    y = torch.vmap(layer, randomness="different")(ones)
    assert torch.equal(torch.autograd.grad(y.sum(), ones, retain_graph=True)[0], y - 1e4)
    with pytest.raises(cg.StateError, match="draws random numbers in inference"):
        y.sum().backward()  # only the last few examples' random states are left


@pytest.mark.parametrize(("host", "guest"), every_pair(HOSTS))
def test_running_statistics_move_once(host, guest):
    model = batch_norm(guest)
    orders(host, model)
    (mean,) = [value for name, value in model.get_state().items() if name.endswith("mean")]
    assert_allclose(mean, 0.1 * X.mean(0), rtol=1e-5)


@pytest.mark.parametrize(("host", "guest"), every_pair(["torch"]))
def test_each_use_of_a_layer_starts_from_the_state_that_it_had(host, guest):
    def scale_and_count(params, state, x):
        return x * x * state["factor"], {"factor": state["factor"] + 1}

    layer = cg.wrap(scale_and_count, framework=guest, params={}, state={"factor": np.array(2, "f")})
    y, _, second = orders(host, cg.chain(layer, layer))
    assert_allclose(y, 12 * X**4, rtol=1e-5)
    assert_allclose(second, 144 * 56 * X**6, rtol=1e-4)
    assert layer.get_state()["factor"] == 4


@pytest.mark.needs("torch", "jax", "tensorflow")
@pytest.mark.parametrize("guest", ["jax", "tensorflow"])
def test_torchs_own_gradient_checks(guest, jax_in_float64):
    import keras
    import torch

    if guest == "jax":
        params = {"weight": np.random.default_rng(0).normal(size=(4, 2))}
        model = cg.wrap(lambda p, x: cg.get_ops(x).tanh(x @ p["weight"]), framework="jax", params=params)
    else:
        model = cg.wrap(keras.layers.Dense(2, "tanh", dtype="float64")).initialize(X.astype(float))
    layer = cg.embed(model, "torch")
    names, weights = zip(*layer.named_parameters(), strict=True)

    def function(x, *weights):
        return torch.func.functional_call(layer, dict(zip(names, weights, strict=True)), x)

    arguments = torch.tensor(X[:2], dtype=torch.float64, requires_grad=True), *weights
    assert torch.autograd.gradcheck(
        function, arguments, check_forward_ad=True, check_batched_grad=True, check_batched_forward_grad=True
    )
    assert torch.autograd.gradgradcheck(function, arguments, check_fwd_over_rev=True, check_batched_grad=True)


@pytest.mark.parametrize(("host", "guest"), every_pair(["torch", "jax"], ["torch"]))
def test_complex_derivatives(host, guest, jax_in_float64):
    import torch

    layer = cg.embed(cg.wrap(lambda z: z * z * z.conj() + abs(z), framework=guest), host)
    z = torch.tensor([1 + 2j, -0.5 + 1j], dtype=torch.complex128, requires_grad=True)
    assert torch.autograd.gradcheck(layer, z, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(layer, z)


@pytest.mark.needs("torch", "jax")
def test_complex_derivatives_in_jax():
    import jax

    def cubic(z):
        return z * z * z.conj()

    f, z = cg.embed(cg.wrap(cubic, framework="torch"), "jax"), jax.numpy.array([1 + 2j, -0.5 + 1j])
    for transform in (
        lambda g: jax.jvp(g, [z], [1j * z + 1])[1],
        lambda g: jax.grad(lambda z: (jax.grad(lambda z: g(z).imag.sum())(z) * (1 + 2j)).real.sum())(z),
    ):
        assert_allclose(transform(lambda z: f({}, z)), transform(cubic), rtol=1e-5)


@pytest.mark.parametrize(("host", "guest"), every_pair(HOSTS, ["torch"]))
def test_a_weight_that_has_changed_must_be_back_exactly(host, guest):
    import torch

    layer = cg.embed(dense(guest, *dense_weights(4, 3, 0)), host)
    x, bias = torch.tensor(X, requires_grad=True), list(layer.parameters())[-1]
    y, before = layer(x), bias.detach().clone()
    for value in (before + 1, before.nextafter(before + 1)):
        with torch.no_grad():
            bias.copy_(value)
            layer(x)
    with pytest.raises(cg.StateError, match="changed between"):
        y.sum().backward()


# vmap


def vmap(host, model, batch):
    layer = cg.embed(model, host)
    if host == "jax":
        import jax

        return np.asarray(jax.vmap(lambda x: layer(layer.params, x))(batch))
    import torch

    return torch.vmap(layer)(torch.tensor(batch)).detach().numpy()


@pytest.mark.parametrize(("host", "guest"), every_pair(HOSTS, ["torch", "jax"]))
def test_vmap_makes_one_call_that_sees_one_example(host, guest):
    calls = Mock()

    def centered(x):
        calls(tuple(x.shape))
        return x - cg.get_ops(x).mean(x, axis=0)

    batch = np.stack([X * scale + scale for scale in range(12)])
    found = vmap(host, cg.wrap(centered, framework=guest), batch)
    assert_allclose(found, batch - batch.mean(1, keepdims=True), atol=1e-5)
    assert {call.args for call in calls.call_args_list} == {(X.shape,)}
    assert calls.call_count <= 2  # a host that traces asks for shapes first


@pytest.mark.parametrize(("host", "guest"), every_pair(["torch"], ["torch", "jax"]))
def test_vmap_loops_over_a_guest_that_branches_on_values(host, guest):
    model = cg.wrap(lambda x: x * 2 if x.sum().item() > 0 else -x, framework=guest)
    assert_allclose(vmap(host, model, X), np.where(X.sum(1, keepdims=True) > 0, X * 2, -X))


@pytest.mark.parametrize(("host", "guest"), every_pair(["mxnet", "thinc", "numpy"], ["torch", "jax"]))
def test_gradients_for_each_example_of_a_guest_with_first_gradients_only(host, guest):
    weight, bias = dense_weights(4, 3, 0)
    layer = cg.embed(dense(guest, weight, bias), host)
    if host == "jax":
        import jax

        found = jax.vmap(jax.grad(lambda x: layer(layer.params, x).sum()))(X[:, None])
    else:
        import torch

        found = torch.vmap(torch.func.grad(lambda x: layer(x).sum()))(torch.tensor(X[:, None])).detach()
    assert_allclose(found[:, 0], (1 - np.tanh(X @ weight + bias) ** 2) @ weight.T, atol=1e-5)


@pytest.mark.needs("torch")
def test_an_ensemble_of_a_guest_that_reaches_its_weight_through_a_closure():
    import torch

    weight = torch.nn.Parameter(torch.tensor(2.0))
    layer = cg.embed(cg.wrap(lambda _, x: weight * x, framework="torch", params={"w": weight}), "torch")
    members = torch.tensor([3.0, 5.0])
    found = torch.vmap(lambda w: torch.func.functional_call(layer, {"w": w}, torch.ones(())))(members)
    assert found.tolist() == [3, 5]
    assert weight.item() == 2


@pytest.mark.parametrize(("host", "guest"), every_pair([*HOSTS, "numpy"], ["torch"]))
def test_torchs_vmap_decides_whether_examples_share_masks(host, guest):
    import torch

    layer, ones = cg.embed(dropout(guest), host), torch.ones(3, 64)

    def output_and_slope(x):
        y, pull_back = torch.func.vjp(layer, x)
        return y, pull_back(torch.ones(64))[0]

    for randomness, distinct in (("same", 1), ("different", 3)):
        (y, slope), (later, _) = (torch.vmap(output_and_slope, randomness=randomness)(ones) for _ in range(2))
        assert len(y.unique(dim=0)) == distinct
        assert torch.equal(y, slope)
        assert not torch.equal(y, later)
    with pytest.raises(cg.NotSupportedError, match="randomness='different'"):
        torch.vmap(layer)(ones)


@pytest.mark.parametrize(("host", "guest"), every_pair([*HOSTS, "numpy"], ["jax"]))
def test_jaxs_vmap_gives_each_example_the_masks_of_its_key(host, guest):
    import jax

    f, ones, keys = (
        cg.embed(dropout(guest), host),
        np.ones((3, 64), "f"),
        jax.random.split(jax.random.key(0), 3),
    )

    def output(key, x):
        return f.train({}, {}, key, x)[0]

    alone = np.stack([output(key, ones[0]) for key in keys])
    assert_allclose(jax.vmap(output)(keys, ones), alone)
    assert_allclose(jax.vmap(output, (None, 0))(keys[0], ones), alone[[0, 0, 0]])
    assert_allclose(jax.vmap(jax.jacfwd(output, 1))(keys, ones).diagonal(0, 1, 2), alone)


@pytest.mark.parametrize(("host", "guest"), every_pair(HOSTS, ["jax"]))
def test_jaxs_vmap_gives_each_example_its_own_new_state(host, guest):
    import jax

    f, batch = cg.embed(batch_norm(guest), host), np.stack([X, 2 * X + 1])
    _, state = jax.vmap(lambda x: f.train(f.params, f.state, jax.random.key(0), x))(batch)
    (mean,) = [value for name, value in state.items() if name.endswith("mean")]
    assert_allclose(mean, 0.1 * batch.mean(1), rtol=1e-5)


@pytest.mark.needs("torch", "jax")
def test_buffers_move_once_under_torch_func():
    import torch

    model = batch_norm("jax")
    layer, x = cg.embed(model, "torch"), torch.tensor(X)
    torch.func.hessian(lambda x: layer(x).sin().sum())(x)
    assert_allclose(model.get_state()["mean"], 0.1 * X.mean(0), rtol=1e-5)
    with pytest.raises(cg.NotSupportedError, match="each example moves the buffer 'mean'"):
        torch.vmap(layer)(torch.stack([x, 2 * x]))
    means = torch.zeros(2, 4)
    torch.vmap(lambda mean, x: torch.func.functional_call(layer, {"mean": mean}, x))(
        means, torch.stack([x, 2 * x])
    )
    assert_allclose(means, [0.1 * X.mean(0), 0.2 * X.mean(0)], rtol=1e-5)
    assert_allclose(model.get_state()["mean"], 0.1 * X.mean(0), rtol=1e-5)


@pytest.mark.needs("torch", "jax")
def test_a_buffer_that_is_replaced_under_vmap_follows_each_example():
    import jax
    import torch

    class Latest(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("seen", torch.zeros(4))

        def forward(self, x):
            self.seen = self.cached = x.detach() + 1
            return x

    module = Latest()
    f = cg.embed(module, "jax")
    _, state = jax.vmap(lambda x: f.train({}, f.state, jax.random.key(0), x))(X)
    assert_allclose(state["seen"], X + 1)
    assert module.seen.tolist() == [0] * 4


@pytest.mark.needs("jax")
def test_vmap_over_no_examples():
    assert vmap("jax", cg.Linear(3, n_in=4), X[:0]).shape == (0, 3)


# Own losses


@pytest.mark.needs("torch", "tensorflow")
def test_own_losses_have_higher_derivatives_if_the_host_adds_them():
    import keras
    import torch

    regularized = keras.layers.Dense(4, kernel_regularizer=keras.regularizers.L2(0.5))
    model = cg.chain(regularized, cg.Relu(), regularized).initialize(X)
    layer = cg.embed(model, "torch", add_losses=False)
    kernel = dict(layer.named_parameters())["0.kernel"]
    layer(torch.tensor(X))
    (slope,) = torch.autograd.grad(sum(layer.losses), kernel, create_graph=True)
    assert_allclose(torch.autograd.grad(slope.sum(), kernel)[0], np.ones((4, 4)))
    with pytest.warns(cg.CrossgradWarning), pytest.raises(cg.NotSupportedError, match="add_losses=False"):
        orders("torch", model)


# Refusals


def once_differentiable(kind):
    """Return `x + x ** 3`, where the cube is a kernel whose backward pass cannot be differentiated."""
    if kind == "jax":
        import jax

        cube = jax.custom_vjp(lambda x: x**3)
        cube.defvjp(
            lambda x: (x**3, x), lambda x, dy: (jax.pure_callback(lambda x, dy: 3 * x * x * dy, x, x, dy),)
        )
        return cg.wrap(lambda x: x + cube(x), framework="jax", name="kernel")
    if kind == "tensorflow":
        import tensorflow as tf

        @tf.custom_gradient
        def cube(x):
            return x**3, lambda dy: tf.numpy_function(lambda x, dy: 3 * x * x * dy, [x, dy], x.dtype)

        return cg.wrap(lambda x: x + cube(x), framework="tensorflow", name="kernel")
    import torch

    def backward(ctx, dy):
        (x,) = ctx.saved_tensors
        return 3 * x * x * dy

    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x**3

    hide = torch.autograd.function.once_differentiable if kind == "torch" else torch.no_grad()
    Cube.backward = staticmethod(backward if kind == "twice" else hide(backward))
    return cg.wrap(lambda x: x + Cube.apply(x), framework="torch", name="kernel")


def forward_derivative(host, model):
    layer, x = cg.embed(model, host), cg.convert(X, host, copy=True)
    if host == "torch":
        import torch

        return torch.func.jvp(layer, (x,), (x,))[1].detach().numpy()
    if host == "jax":
        import jax

        return jax.jvp(lambda x: layer(layer.params, x), [x], [x])[1]
    import tensorflow as tf

    with tf.autodiff.ForwardAccumulator(x, x) as accumulator:
        y = layer(x)
    return accumulator.jvp(y)


@pytest.mark.parametrize("derivative", [orders, forward_derivative])
@pytest.mark.parametrize(
    ("host", "kind"), [*every_pair(HOSTS), needing("torch", values=("torch", "undeclared"))]
)
def test_a_once_differentiable_kernel_is_refused(host, kind, derivative):
    with pytest.raises(cg.NotSupportedError, match="'kernel'"):
        derivative(host, once_differentiable(kind))


@pytest.mark.needs("torch", "jax")
def test_kernels_with_only_a_differentiable_backward_pass_work():
    import jax

    cube = jax.custom_vjp(lambda x: x**3)
    cube.defvjp(lambda x: (x**3, x), lambda x, dy: (3 * x * x * dy,))
    in_jax = cg.wrap(lambda x: x + cube(x), framework="jax")
    for host, model in (("jax", once_differentiable("twice")), ("torch", in_jax)):
        assert_allclose(forward_derivative(host, model), X + 3 * X**3, rtol=1e-5)
        assert_allclose(orders(host, model)[2], 2 + 24 * X**2 + 30 * X**4, rtol=1e-5)


@pytest.mark.parametrize("derivative", [orders, forward_derivative])
@pytest.mark.parametrize(("host", "guest"), every_pair(["mxnet", "thinc", "numpy"]))
def test_a_guest_with_first_gradients_only_is_refused_by_name(host, guest, derivative):
    reason = "converter" if guest == "numpy" else f"the {guest} plugin gives first gradients only"
    with pytest.raises(cg.NotSupportedError, match=rf"layer 1 \(.*{reason}"):
        derivative(host, cg.chain(cg.Relu(), dense(guest, *dense_weights(4, 3, 0))))


@pytest.mark.needs("jax")
def test_the_refusal_is_ours_under_jit_too():
    import jax

    f = cg.embed(dense("numpy", *dense_weights(4, 3, 0)), "jax")
    for transform in (jax.jacfwd, jax.hessian):
        with pytest.raises(cg.NotSupportedError, match="converter"):
            jax.jit(transform(lambda x: f(f.params, x).sum()))(X)


@pytest.mark.parametrize(("host", "guest"), every_pair(["torch"]))
def test_draws_that_cannot_be_replayed_are_refused(host, guest):
    scales = iter(range(1, 100))
    with pytest.raises(cg.StateError, match="gave another output"):
        orders(host, cg.wrap(lambda x: x * x * next(scales), framework=guest))


@pytest.mark.needs("torch", "tensorflow")
def test_tensorflows_hidden_draws_are_refused_even_where_the_output_hides_them():
    import tensorflow as tf

    with pytest.raises(cg.NotSupportedError, match="cannot be repeated"):
        orders("torch", cg.wrap(lambda x: 1e6 + tf.nn.dropout(x * x, 0.5), framework="tensorflow"))


@pytest.mark.needs("torch", "jax")
def test_a_step_between_two_orders_is_refused():
    import torch

    layer = cg.embed(dense("jax", *dense_weights(4, 3, 0)), "torch")
    x = torch.tensor(X, requires_grad=True)
    (slope,) = torch.autograd.grad(layer(x).sum(), x, create_graph=True)
    layer.model.set_params({"bias": np.ones(3, "f")})
    with pytest.raises((cg.StateError, RuntimeError), match=r"changed between|modified by an inplace"):
        slope.square().sum().backward()


@pytest.mark.parametrize("is_traced", [False, True])
@pytest.mark.parametrize(("host", "guest"), every_pair(["torch", "jax"], ["tensorflow"]))
def test_an_infinite_gradient_that_nothing_uses_stays_out_of_the_next_order(host, guest, is_traced):
    import tensorflow as tf

    model = cg.wrap(lambda p, x: x**3 * (1 + p["w"] ** 0.5), framework=guest, params={"w": np.zeros(4, "f")})
    layer = cg.embed(model, host)

    def curvature(x):
        with tf.GradientTape() as outer:
            outer.watch(x)
            with tf.GradientTape() as inner:
                inner.watch(x)
                y = layer(x)
            slope = inner.gradient(y, x)
        return outer.gradient(slope, x)

    def curvature_and_its_tangent(x):
        with tf.autodiff.ForwardAccumulator(x, tf.ones_like(x)) as accumulator:
            found = curvature(x)
        return found, accumulator.jvp(found)

    def run(function):
        return (tf.function(function) if is_traced else function)(tf.constant(X))

    assert_allclose(run(curvature), 6 * X, rtol=1e-5)
    assert_allclose(run(curvature_and_its_tangent), [6 * X, np.full_like(X, 6)], rtol=1e-5)
