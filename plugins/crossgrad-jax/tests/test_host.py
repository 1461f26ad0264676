"""JAX as a host, with JAX and built-in guests."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import crossgrad as cg

X = np.sin(np.arange(24, dtype="f")).reshape(6, 4)
PARAMS = {"w": np.cos(np.arange(16, dtype="f")).reshape(4, 4), "b": np.arange(4, dtype="f") / 4}
both_modes = pytest.mark.parametrize("run", [lambda f: f, jax.jit], ids=["eager", "jit"])


def dense(params, x):
    return jnp.tanh(x @ params["w"] + params["b"])


def embedded(fn=dense, params=PARAMS):
    return cg.embed(cg.wrap(fn, framework="jax", params=params), "jax")


def close(actual, expected):
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-4, atol=1e-5), actual, expected)


def total(f):
    return lambda *args: jnp.sin(f(*args)).sum()


def scanned(f):
    return lambda p, x: jax.lax.scan(lambda h, _: (f(p, h), None), x, length=7)[0]


def two_sets_of_weights(f):
    return lambda p, x: f(jax.tree.map(jnp.sin, p), f(p, x))


TRANSFORMS = {
    "grad": lambda f: jax.value_and_grad(total(f), (0, 1)),
    "grad of jit": lambda f: jax.grad(total(jax.jit(f)), (0, 1)),
    "per example": lambda f: jax.vmap(jax.grad(total(f)), (None, 0)),
    "grad of vmap": lambda f: jax.grad(total(jax.vmap(f, (None, 0)))),
    "ensemble": lambda f: (
        lambda p, x: jax.vmap(jax.grad(total(f)), (0, None))({k: jnp.stack([v, -v]) for k, v in p.items()}, x)
    ),
    "jacobian": lambda f: jax.jacrev(f, 1),
    "scan": lambda f: jax.grad(total(scanned(f))),
    "checkpoint": lambda f: jax.grad(total(jax.checkpoint(f))),
    "two sets of weights": lambda f: jax.grad(total(two_sets_of_weights(f))),
}


@both_modes
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_equal_native(name, run):
    f = embedded()
    close(run(TRANSFORMS[name](f))(f.params, X), jax.jit(TRANSFORMS[name](dense))(PARAMS, X))


def test_a_large_jax_guest_under_jit_does_not_wait_for_its_caller():
    params = {"w": np.eye(256, dtype="f"), "b": np.zeros(256, "f")}
    f, x, results = embedded(params=params), jnp.ones((256, 256)), []
    step = jax.jit(jax.grad(lambda p, x: (f(p, x @ x / 256) + f(p, x * 2)).sum()))
    thread = threading.Thread(target=lambda: results.extend([step(params, x) for _ in range(4)]), daemon=True)
    thread.start()
    thread.join(60)
    close(results[-1]["b"], np.full(256, 256 * (2 - np.tanh(1) ** 2 - np.tanh(2) ** 2)))


class Uncopyable(cg.Model):
    def __deepcopy__(self, memo):
        raise TypeError("no copies")


@pytest.mark.parametrize("kind", [cg.Model, Uncopyable])
def test_calls_leave_the_model_alone_and_assignment_changes_it(kind):
    f = cg.embed(kind.wrap(dense, framework="jax", params=PARAMS), "jax")
    other = jax.tree.map(jnp.sin, f.params)
    close(jax.jit(jax.grad(total(f)))(other, X), jax.grad(total(dense))(other, X))
    close(f.model.get_params(), PARAMS)
    f.params = other
    close(f.model.predict(X), dense(other, X))


@both_modes
def test_the_key_alone_decides_the_mask_of_both_passes(run):
    dropout = cg.Dropout(0.5)
    f, ones = cg.embed(dropout, "jax"), jnp.ones((5, 40))

    @run
    def masks(key):
        output, pull = jax.vjp(lambda x: f.train({}, {}, key, x)[0], ones)
        return output, pull(ones)[0], pull(ones)[0]

    cg.seed(0)
    first, again, other = masks(jax.random.key(1)), masks(jax.random.PRNGKey(1)), masks(jax.random.key(2))
    for mask in (*first, *again):
        assert_array_equal(mask, first[0])
    assert 0.3 < np.mean(first[0] != other[0]) < 0.7
    assert_array_equal(f({}, ones), ones)
    drawn = dropout.begin_update(ones)[0]
    cg.seed(0)
    assert_array_equal(drawn, dropout.begin_update(ones)[0])


@both_modes
def test_structures_integers_bfloat16_and_complex_numbers(run):
    def lookup(params, ids, phase, half, *, gain):
        hidden = params["w"][ids] * gain
        return {"wave": jnp.exp(hidden * phase), "best": hidden.argmax(-1), "half": half * 2}

    def loss(f):
        def compute(params, phase, half):
            output = f(params, jnp.array([0, 3, 3]), phase, half, gain=0.5)
            return (output["wave"] * (1 + 2j)).imag.sum() + output["half"].sum(), output["best"]

        return jax.grad(compute, (0, 1, 2), has_aux=True)

    params = {**PARAMS, "b": PARAMS["b"].astype(jnp.bfloat16)}
    arguments = params, jnp.array(0.3 + 1j), jnp.ones(2, jnp.bfloat16)
    found, expected = run(loss(embedded(lookup, params)))(*arguments), loss(lookup)(*arguments)
    close(*jax.tree.map(lambda a: np.asarray(a).astype(complex), (found, expected)))


def test_bad_arguments_are_named():
    f = embedded()
    with pytest.raises(cg.ArgumentTypeError, match=r"f\(f.params, X\)"):
        f(X)
    with pytest.raises(cg.ArgumentError, match=r"no weight called 'W'.*'w'"):
        f({"W": PARAMS["w"]}, X)
    with pytest.raises(cg.ShapeError, match=r"'b' has shape \(4,\)"):
        f({"b": X}, X)
    with pytest.raises(cg.ArgumentTypeError, match=r"jax.random.key"):
        f.train(f.params, f.state, 0, X)
    with pytest.raises(cg.ArgumentError, match="is in both `params` and `state`"):
        jax.grad(lambda params: f.train(params, f.params | f.state, jax.random.key(0), X)[0].sum())(f.params)
    train = jax.jit(lambda params, state: f.train(params, state, jax.random.key(0), X)[0].sum())
    close(train(f.params, f.params | f.state), train(f.params, f.state))
    with pytest.raises(cg.ArgumentError, match="is in both `params` and `state`"):
        jax.grad(train)(f.params, f.params | f.state)
    given_twice = jax.grad(lambda params: train(params, params | f.state))(f.params)
    jax.tree.map(close, given_twice, jax.grad(train)(f.params, f.state))


def test_wide_outputs_are_never_narrowed_in_silence():
    def of(fn):
        return cg.embed(cg.wrap(fn, framework="numpy"), "jax")({}, X)

    assert_array_equal(of(lambda x: x.argmax(1)), X.argmax(1))
    with pytest.raises(cg.ConversionError, match="do not fit"):
        of(lambda x: x.argmax(1) + 2**40)
    with pytest.raises(cg.ConversionError, match="jax_enable_x64"):
        of(lambda x: x.astype("d"))


def test_wide_integers_are_not_narrowed():
    f = cg.embed(cg.wrap(lambda ids: ids, framework="numpy"), "jax")
    assert_array_equal(f({}, np.array([-7, 2**31 - 1])), [-7, 2**31 - 1])
    with pytest.raises(cg.ConversionError, match="jax_enable_x64"):
        f({}, np.array([2**40 + 1]))
