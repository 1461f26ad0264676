"""`compile="auto"` gives what the eager call gives."""

import gc
import types
import warnings
import weakref
from unittest.mock import Mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import crossgrad as cg
from crossgrad._models.trace_guard import MAX_DEBT

pytestmark = pytest.mark.filterwarnings("error::crossgrad.CrossgradWarning")

X = np.float32([[1, 2, 3], [4, 5, 6]])


def wrap(function, params=None, **options):
    return cg.wrap(function, framework="jax", params=params, **options)


def step(model, X):
    Y, backprop = model.begin_update(X)
    return Y, backprop(np.ones_like(Y))


def test_setting_a_value_back_reuses_its_program():
    traced, table = Mock(), {"scale": 1}
    model = wrap(jax.vmap(lambda x: traced() and x * table["scale"]))
    for scale in (2, 3, 2, 3):
        table["scale"] = scale
        assert_array_equal(step(model, X), [X * scale, np.full_like(X, scale)])
    assert traced.call_count == 2


def test_an_object_among_the_params_is_watched():
    settings = types.SimpleNamespace(power=1)
    model = wrap(lambda p, x: (p["w"] * x) ** p["settings"].power, {"w": X, "settings": settings})
    model.predict(X)
    settings.power = 2
    assert_allclose(model.predict(X), X**4)


@pytest.mark.needs("flax")
def test_a_flax_module_s_settings_and_a_module_in_a_closure_are_watched():
    from flax import nnx

    class Scaled(nnx.Module):
        def __init__(self):
            self.w, self.settings = nnx.Param(jnp.ones(3)), types.SimpleNamespace(scales=[1])

        def __call__(self, x):
            return x * self.w[...] * self.settings.scales[0]

    module = Scaled()
    for model in (cg.wrap(module), wrap(lambda x: module(x))):
        for scale, weight in ((2, 1.0), (3, 1.0), (3, 5.0)):
            module.settings.scales[0], module.w[...] = scale, jnp.full(3, weight)
            assert_array_equal(model.predict(X), X * scale * weight)


@pytest.mark.needs("flax")
def test_a_flax_variable_that_holds_no_array_is_a_setting():
    from flax import nnx

    class Switched(nnx.Module):
        def __init__(self):
            self.sign = nnx.Variable("plus")

        def __call__(self, x):
            return x if self.sign.get_value() == "plus" else -x

    model = cg.wrap(Switched())
    assert_array_equal(model.predict(X), X)
    model.native.sign.set_value("minus")
    assert_array_equal(model.predict(X), -X)


@pytest.mark.needs("equinox")
def test_an_equinox_module_s_settings_are_watched_and_its_old_weights_are_freed():
    import equinox as eqx

    class Scaled(eqx.Module):
        w: jax.Array
        settings: types.SimpleNamespace

        def __call__(self, x):
            return x * self.w * self.settings.scale

    settings = types.SimpleNamespace(scale=1)
    model = cg.wrap(Scaled(jnp.ones(3), settings))
    model.predict(X)
    settings.scale = 2
    assert_array_equal(model.predict(X), X * 2)
    old = weakref.ref(model.native.w)
    model.set_params({"w": np.zeros(3, "f")})
    gc.collect()
    assert old() is None


@pytest.mark.needs("flax", "haiku")
def test_linen_haiku_and_stateful_functions_are_watched():
    import haiku as hk
    from flax import linen

    table = {"scale": 1}

    class Scaled(linen.Module):
        @linen.compact
        def __call__(self, x):
            return x * table["scale"] * self.param("w", linen.initializers.ones, ())

    transformed = hk.transform(lambda x: x * table["scale"] * hk.get_parameter("w", (), init=jnp.ones))
    for model in (
        cg.wrap(Scaled(), params={"params": {"w": jnp.ones(())}}),
        cg.wrap(transformed, params=transformed.init(None, X)),
        wrap(lambda _, state, x: (x * table["scale"], state), state={"count": jnp.zeros(())}),
    ):
        for table["scale"] in (2, 3):
            assert_array_equal(model.predict(X), X * table["scale"])


def test_a_variable_of_the_portable_operations_is_read_in_each_call():
    ops = cg.get_ops("jax")
    scale = ops.variable(2.0)
    model = wrap(lambda x: x * scale)
    model.predict(X)
    ops.assign(scale, 3.0)
    assert_array_equal(model.predict(X), X * 3)


@pytest.mark.parametrize("start", [0, np.zeros((), "f"), jnp.zeros(())], ids=["number", "numpy", "jax"])
def test_state_that_is_kept_in_python_moves_once_in_each_call(start):
    kept = {"calls": start + 0}

    def warming_up(x):
        kept["calls"] += 1
        return x * kept["calls"]

    model = wrap(warming_up)
    with pytest.warns(cg.CrossgradWarning, match=r"kept>\['calls'\]") as caught:
        assert [step(model, X)[0][0, 0] for _ in range(6)] == [1, 2, 3, 4, 5, 6]
    assert len(caught) == 1


def test_compile_true_keeps_what_the_model_changes_itself():
    calls, table = [], {"scale": 1}
    model = wrap(lambda x: calls.append(1) or x * table["scale"], compile=True)
    for _ in range(3):
        step(model, X), model.predict(X)
    assert len(calls) == 2
    table["scale"] = 2
    assert_array_equal(model.predict(X), X * 2)


def test_a_cache_that_the_first_call_fills_holds_no_tracer_and_compiling_goes_on():
    traced, cache = Mock(), {}

    def shifted(x):
        traced()
        if "first" not in cache:
            cache["first"] = x
        return x - cache["first"]

    model = wrap(shifted)
    for factor in range(1, 7):
        assert_array_equal(model.predict(X * factor), X * (factor - 1))
    assert traced.call_count == 3  # a trace that is undone, the eager call, and the trace that stays


def test_numpy_s_draws_are_new_in_each_call():
    found = []
    for compile in ("auto", False):
        model = wrap(lambda x: x * np.random.rand(), compile=compile)
        np.random.seed(0)
        with warnings.catch_warnings(action="ignore"):
            found.append([model.predict(X) for _ in range(5)])
    assert_allclose(*found, rtol=1e-6)


def test_a_setting_that_keeps_changing_ends_in_eager_mode():
    table = {}
    model = wrap(lambda x: x * table["scale"])
    with pytest.warns(cg.CrossgradWarning, match=r"table>\['scale'\], keeps changing") as caught:
        for table["scale"] in range(MAX_DEBT + 3):
            assert_array_equal(model.predict(X), X * table["scale"])
    assert len(caught) == 1


def drop(x):
    return cg.get_ops(x).dropout(x, 0.5)


def in_scan(x):
    return cg.get_ops(x).map(drop, x)


def in_loop(x):
    def body(state):
        row, y = state
        return row + 1, jnp.where(jnp.arange(2)[:, None] == row, drop(x[0]), y)

    return cg.get_ops(x).while_loop(lambda state: state[0] < 2, body, (0, x))[1]


def in_branch(x):
    first = cg.get_ops(x).cond(x[0, 0] < 0, lambda: drop(drop(x[0])), lambda: drop(x[0]))
    return jnp.stack([first, drop(x[1])])


def in_function(x):
    compiled = cg.get_ops(x).function(drop)
    return jnp.stack([compiled(x[0]), compiled(x[1])])


def in_vmap(x):
    return jnp.concatenate([jax.vmap(drop)(x[:1]), drop(x[1:])])


@pytest.mark.parametrize("function", [drop, in_scan, in_loop, in_branch, in_function, in_vmap])
def test_an_unseeded_draw_follows_the_model_s_key(function):
    ones, masks = np.ones((2, 64), "f"), {}
    for compile in ("auto", False):
        model = wrap(function, compile=compile)
        cg.seed(0)
        masks[compile] = [model.predict(ones), model.predict(ones)]
    assert_array_equal(masks["auto"], masks[False])
    assert len({row.tobytes() for row in np.concatenate(masks["auto"])}) == 4


def test_a_host_s_key_and_a_checkpoint_repeat_an_unseeded_draw():
    model, ones = wrap(lambda p, x: drop(x * p["w"]), {"w": np.ones(64, "f")}), jnp.ones(64)
    saved = model.to_bytes(optimizer=cg.SGD(0.1))
    first = step(model, ones)[0]
    model.from_bytes(saved, optimizer=cg.SGD(0.1))
    assert_array_equal(step(model, ones)[0], first)

    f = cg.embed(model, "jax")
    masks = [f.train(f.params, f.state, jax.random.key(seed), ones)[0] for seed in (1, 2, 1)]
    assert_array_equal(masks[0], masks[2])
    assert (masks[0] != masks[1]).any()
    grad = jax.grad(lambda x: f.train(f.params, f.state, jax.random.key(1), x)[0].sum())(ones)
    assert_array_equal(grad, masks[0])


def test_a_draw_that_the_key_cannot_reach_is_fresh_and_is_not_replayed():
    model, ones = wrap(jax.jit(drop)), jnp.ones(64)
    assert (step(model, ones)[0] != step(model, ones)[0]).any()
    f = cg.embed(model, "jax")
    with pytest.raises(cg.CrossgradError, match="cannot be repeated"):
        jax.grad(lambda x: f.train(f.params, f.state, jax.random.key(1), x)[0].sum())(ones)


@pytest.mark.parametrize("rule", ["vjp", "jvp"])
def test_a_setting_that_only_a_custom_gradient_reads_is_watched(rule):
    settings = {}
    if rule == "vjp":
        reverse = jax.custom_vjp(lambda x: x)
        reverse.defvjp(lambda x: (x, None), lambda _, grad: (-settings["strength"] * grad,))
    else:
        reverse = jax.custom_jvp(lambda x: x)
        reverse.defjvp(lambda xs, tangents: (xs[0], -settings["strength"] * tangents[0]))
    model = wrap(lambda x: reverse(x))
    for settings["strength"] in (1.0, 2.0):
        assert_array_equal(step(model, X)[1], np.full_like(X, -settings["strength"]))


def test_an_embedded_model_in_a_closure_is_followed():
    inner = cg.Linear(2, n_in=3)
    f = cg.embed(inner, "jax")
    model = wrap(lambda x: f(f.params, x))
    with pytest.warns(cg.CrossgradWarning, match="runs eagerly"):
        for _ in range(5):
            inner.set_params({name: value + 1 for name, value in inner.get_params().items()})
            assert_allclose(model.predict(X), inner.predict(X), 1e-5)


def test_a_translated_model_in_a_closure_is_followed():
    f = cg.translate(cg.Linear(2, n_in=3), "jax", X)
    model = wrap(lambda x: f(f.params, x))
    for _ in range(2):
        f.params = {name: value + 1 for name, value in f.params.items()}
        assert_allclose(model.predict(X), f(f.params, X), 1e-5)
