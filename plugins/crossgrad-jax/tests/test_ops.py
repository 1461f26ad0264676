import jax
import numpy as np
import pytest

import crossgrad as cg
from crossgrad.testing.ops import OpsConformance


@pytest.fixture(autouse=True, scope="module")
def quick_compilation():
    """These tests compile hundreds of small programs and run each once."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


class TestOps(OpsConformance):
    framework = "jax"
    float64 = False


ops = cg.get_ops("jax")


def test_the_users_own_jit_grad_and_vmap():
    def doubled(x):
        return cg.get_ops(x).while_loop(lambda y: y < 10, lambda y: y * x, x)

    x = ops.asarray([2.0, 3.0])  # which end at x ** 4 and x ** 3
    assert jax.jit(jax.vmap(jax.grad(doubled)))(x).tolist() == [32, 27]
    assert jax.grad(doubled)(2.0) == 32


def test_draws_in_the_users_own_jit_are_fresh():
    draw = jax.jit(lambda: ops.random_normal((4,)))
    assert (draw() != draw()).all()


def test_a_loop_that_is_differentiated_draws_in_every_step():
    def total(x):
        return ops.sum(ops.map(lambda row: ops.dropout(row, 0.5), x))

    value, grad = ops.function(ops.value_and_grad(total))(ops.ones((4, 64)))
    assert len(np.unique(grad, axis=0)) == 4
    assert value == grad.sum()


def test_variables_under_jax_own_transforms():
    w = ops.variable([1.0, 2.0])
    assert ops.value(jax.grad(lambda w: ops.sum(w * w))(w)).tolist() == [2, 4]
    with pytest.raises(cg.StateError, match=r"ops\.function"):
        jax.jit(lambda x: ops.assign(w, x))(ops.zeros(2))
    assert ops.value(w).tolist() == [1, 2]


def test_function_traces_once_for_each_shape():
    shapes = []
    traced = ops.function(lambda x: shapes.append(ops.shape(x)) or ops.exp(x))
    for n in (2, 2, 3, 2):
        traced(ops.ones(n))
    assert shapes == [(2,), (3,)]


def test_64_bits_are_not_narrowed_silently():
    for value in (np.ones(2), np.array([2**40])):
        with pytest.raises(cg.ConversionError, match=r"^asarray: .*x64"):
            ops.asarray(value)
    assert ops.asarray(np.arange(2)).dtype == "int32"


def test_a_wrapped_function_backpropagates_through_its_own_mask():
    model = cg.wrap(
        lambda p, x: ops.dropout(x * p["w"], 0.5), framework="jax", params={"w": np.ones(64, "f")}
    )
    X, masks = np.ones(64, "f"), set()
    for _ in range(4):
        Y, backprop = model.begin_update(X)
        assert (backprop(X) == Y).all()
        masks.add(Y.tobytes())
    assert len(masks) == 4


def test_a_while_loop_that_draws_refuses_a_traced_gradient():
    def noisy(x):
        return ops.while_loop(lambda y: y < 10, lambda y: y * ops.random_uniform((), 2, 3), x)

    assert ops.function(noisy)(1.0) >= 10
    with pytest.raises(NotImplementedError):
        ops.function(ops.grad(noisy))(ops.asarray(1.0))
