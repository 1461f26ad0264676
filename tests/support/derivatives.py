"""Every kind of derivative in each host, as a function of `f(params, x)`, so that twins can share it."""

import functools

import numpy as np

KINDS = {"torch": {}, "jax": {}, "tensorflow": {}}


def kind(host):
    def register(function):
        KINDS[host][function.__name__.removeprefix(f"{host}_").replace("_", " ")] = function
        return function

    return register


def direction(array):
    """Return fixed values that differ from element to element."""
    return np.cos(1 + np.arange(np.prod(array.shape, dtype=int))).reshape(tuple(array.shape))


# torch


def _torch_like(x):
    import torch

    return torch.tensor(direction(x), dtype=x.dtype)


def _torch_total(f):
    return lambda params, x: f(params, x).sin().sum()


def _torch_grad(y, sources, **options):
    import torch

    return torch.autograd.grad(y, sources, materialize_grads=True, **options)


@kind("torch")
def torch_gradient_penalty(f, params, x):
    y = f(params, x.requires_grad_())
    (slope,) = _torch_grad(y.sum(), [x], create_graph=True)
    return _torch_grad(slope.square().sum() + y.square().sum(), [x, *params.values()])


@kind("torch")
def torch_third_order_in_weights_and_inputs(f, params, x):
    sources = [x.requires_grad_(), *params.values()]
    value = _torch_total(f)(params, x)
    for _ in range(3):
        grads = _torch_grad(value, sources, create_graph=True)
        value = sum((grad * _torch_like(grad)).sum() for grad in grads)
    return grads


@kind("torch")
def torch_meta_learning(f, params, x):
    grads = _torch_grad(_torch_total(f)(params, x), list(params.values()), create_graph=True)
    adapted = {name: weight - 0.1 * grad for (name, weight), grad in zip(params.items(), grads, strict=True)}
    return _torch_grad(f(adapted, x.flip(0)).square().sum(), list(params.values()))


@kind("torch")
def torch_dual_numbers(f, params, x):
    from torch.autograd import forward_ad

    with forward_ad.dual_level():
        duals = {name: forward_ad.make_dual(w, _torch_like(w)) for name, w in params.items()}
        return [forward_ad.unpack_dual(f(duals, forward_ad.make_dual(x, _torch_like(x)))).tangent]


@kind("torch")
def torch_dual_numbers_through_backward(f, params, x):
    from torch.autograd import forward_ad

    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x.requires_grad_(), _torch_like(x))
        y = f(params, dual)
        pushed = forward_ad.unpack_dual(y).tangent
        (slope,) = _torch_grad(y.sin().sum(), [dual], retain_graph=True)
        return [
            forward_ad.unpack_dual(slope).tangent,
            *_torch_grad(pushed.square().sum(), list(params.values())),
        ]


@kind("torch")
def torch_vectorized_jacobian_and_hessian(f, params, x):
    from torch.autograd.functional import hessian, jacobian

    return [
        jacobian(functools.partial(f, params), x, vectorize=True),
        jacobian(functools.partial(f, params), x, vectorize=True, strategy="forward-mode"),
        hessian(functools.partial(_torch_total(f), params), x, vectorize=True),
    ]


@kind("torch")
def torch_func_jacobians(f, params, x):
    from torch import func

    return [func.jacrev(f, (0, 1))(params, x), func.jacfwd(f, (0, 1))(params, x)]


@kind("torch")
def torch_func_hessians(f, params, x):
    from torch import func

    total = _torch_total(f)
    return [func.hessian(total, (0, 1))(params, x), func.jacfwd(func.jacfwd(total, 1), 1)(params, x)]


@kind("torch")
def torch_func_gradient_for_each_example(f, params, x):
    from torch import func

    return func.vmap(func.grad(_torch_total(f), (0, 1)), (None, 1))(params, x[None])


@kind("torch")
def torch_func_gradient_of_an_ensemble(f, params, x):
    import torch

    members = {name: torch.stack([weight, -0.5 * weight], -1) for name, weight in params.items()}
    return torch.func.grad(_torch_total(torch.vmap(f, (-1, None))), (0, 1))(members, x)


# JAX


def _jax_total(f):
    import jax.numpy as jnp

    return lambda params, x: jnp.sin(f(params, x)).sum()


def _jax_like(tree):
    import jax

    return jax.tree.map(lambda x: direction(x).astype(x.dtype), tree)


@kind("jax")
def jax_jvp(f, params, x):
    import jax

    return jax.jvp(f, (params, x), _jax_like((params, x)))


@kind("jax")
def jax_gradient_penalty(f, params, x):
    import jax

    def penalty(params, x):
        return (jax.grad(_jax_total(f), 1)(params, x) ** 2).sum()

    return jax.jit(jax.grad(penalty, (0, 1)))(params, x)


@kind("jax")
def jax_third_order_in_weights_and_inputs(f, params, x):
    import jax

    def along(function):
        def projected(*primals):
            grads = jax.tree.leaves(jax.grad(function, (0, 1))(*primals))
            return sum((grad * _jax_like(grad)).sum() for grad in grads)

        return projected

    return jax.grad(along(along(_jax_total(f))), (0, 1))(params, x)


@kind("jax")
def jax_jacobians_and_hessian(f, params, x):
    import jax

    functions = jax.jacfwd(f, (0, 1)), jax.jacrev(f, (0, 1)), jax.hessian(_jax_total(f), (0, 1))
    return jax.jit(lambda *primals: [function(*primals) for function in functions])(params, x)


@kind("jax")
def jax_gradient_of_a_laplacian_at_each_point(f, params, x):
    import jax

    def laplacian(params, point):
        return jax.hessian(lambda point: _jax_total(f)(params, point[None]))(point).trace()

    return jax.jit(jax.grad(lambda params: (jax.vmap(laplacian, (None, 0))(params, x) ** 2).sum()))(params)


@kind("jax")
def jax_gradient_for_each_example(f, params, x):
    import jax

    return jax.vmap(jax.grad(_jax_total(f), (0, 1)), (None, 1))(params, x[None])


@kind("jax")
def jax_gradient_of_an_ensemble(f, params, x):
    import jax

    members = jax.tree.map(lambda weight: jax.numpy.stack([weight, -0.5 * weight], -1), params)
    return jax.jit(jax.grad(_jax_total(jax.vmap(f, (-1, None))), (0, 1)))(members, x)


# TensorFlow


def _tf_like(x):
    import tensorflow as tf

    return tf.constant(direction(x), x.dtype)


def _tf_gradient(function, sources):
    import tensorflow as tf

    with tf.GradientTape() as tape:
        tape.watch(sources)
        value = function()
    return tape.gradient(value, sources, unconnected_gradients="zero")


def _tf_push(function, primals):
    import tensorflow as tf

    with tf.autodiff.ForwardAccumulator(primals, list(map(_tf_like, primals))) as accumulator:
        values = function()
    return accumulator.jvp(values, unconnected_gradients="zero")


def _tf_total(f, params, x):
    import tensorflow as tf

    return lambda: tf.reduce_sum(tf.sin(f(params, x)))


def tensorflow_third_order_in_weights_and_inputs(f, params, x):
    import tensorflow as tf

    sources = [x, *params.values()]

    def along(function):
        return lambda: sum(tf.reduce_sum(grad * _tf_like(grad)) for grad in _tf_gradient(function, sources))

    return _tf_gradient(along(along(_tf_total(f, params, x))), sources)


def tensorflow_forward_mode_with_tapes(f, params, x):
    import tensorflow as tf

    sources = [x, *params.values()]
    return [
        _tf_push(lambda: f(params, x), sources),
        _tf_push(lambda: _tf_gradient(_tf_total(f, params, x), sources), sources),
        _tf_gradient(lambda: tf.reduce_sum(_tf_push(lambda: f(params, x), [x]) ** 2), sources),
        _tf_push(lambda: _tf_push(_tf_total(f, params, x), [x]), sources),
    ]


def _traced(derivative):
    def run(f, params, x):
        import tensorflow as tf

        return tf.function(functools.partial(derivative, f, params), autograph=False)(x)

    return run


for _each in (tensorflow_third_order_in_weights_and_inputs, tensorflow_forward_mode_with_tapes):
    kind("tensorflow")(_each)
KINDS["tensorflow"] |= {f"{name}, traced": _traced(each) for name, each in KINDS["tensorflow"].items()}


@kind("tensorflow")
def tensorflow_hessian_around_a_function(f, params, x):
    import tensorflow as tf

    traced = tf.function(functools.partial(f, params), autograph=False)
    with tf.GradientTape() as tape:
        tape.watch(x)
        (slope,) = _tf_gradient(_tf_total(lambda _, x: traced(x), params, x), [x])
    return tape.jacobian(slope, x)
