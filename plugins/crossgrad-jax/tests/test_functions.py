import contextlib
import subprocess
import sys
import warnings
from unittest.mock import Mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import crossgrad as cg
from crossgrad_jax import _joined


def sample(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def wrap(function, params=None, **options):
    return cg.wrap(function, framework="jax", params=params, **options)


def step(model, optimizer, X):
    Y, backprop = model.begin_update(X)
    backprop(Y)
    model.finish_update(optimizer)


def dense(params, x):
    return jnp.tanh(x @ params["w"] + params["b"])


def dense_params(seed=0):
    return {"w": sample(4, 3, seed=seed), "b": sample(3, seed=seed)}


@contextlib.contextmanager
def x64():
    jax.config.update("jax_enable_x64", True)
    try:
        yield
    finally:
        jax.config.update("jax_enable_x64", False)


@pytest.mark.parametrize("native", [False, pytest.param(True, marks=pytest.mark.needs("optax"))])
def test_nothing_is_traced_or_compiled_after_the_first_step(native, caplog):
    traced = Mock()

    def counted(params, x, key):
        traced()
        return dense(params, x) * jax.random.uniform(key)

    def make_optax(_):
        import optax

        return optax.adam(optax.linear_schedule(0.1, 0.01, 5))

    model = wrap(counted, dense_params(), optimizer=make_optax if native else None)
    optimizer = cg.Adam(lambda t: 0.1 / (1 + t), weight_decay=0.1, max_grad_norm=1e-3, averages=True)
    with jax.log_compiles():
        step(model, optimizer, sample(5, 4))
        assert "Compiling" in caplog.text
        caplog.clear()
        for seed in range(3):
            model.set_params(dense_params(seed))
            step(model, optimizer, sample(5, 4, seed=seed))
    assert (traced.call_count, caplog.text) == (1, "")


@pytest.mark.parametrize("compile", [True, False])
def test_the_forward_pass_runs_once(compile):
    runs = []

    def watched(params, x):
        jax.debug.callback(lambda: runs.append(1))
        return dense(params, x)

    model = wrap(watched, dense_params(), compile=compile)
    for _ in range(2):
        step(model, cg.SGD(0.1), sample(5, 4))
    jax.effects_barrier()
    assert len(runs) == 2


def branching(params, x):
    return dense(params, x) * (2 if x.sum() > 0 else 3)


def masking(params, x):
    return dense(params, x[x[:, 0] > 0]) * 2


@pytest.mark.parametrize("function", [branching, masking])
def test_what_cannot_be_traced_runs_eagerly_with_one_warning(function):
    model, X = wrap(function, dense_params()), abs(sample(5, 4))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.predict(X)
        Y, backprop = model.begin_update(X)
    assert [each.category for each in caught] == [cg.CrossgradWarning]
    assert_allclose(
        backprop(np.ones_like(Y)), jax.grad(lambda x: 2 * dense(dense_params(), x).sum())(X), 1e-5
    )
    with pytest.raises(cg.CrossgradError, match=r"Tracer|concrete"):
        wrap(function, dense_params(), compile=True).predict(X)


def test_an_ordinary_error_does_not_switch_compiling_off():
    traced = Mock()
    model = wrap(lambda params, x: traced() and dense(params, x), dense_params())
    with pytest.raises(cg.CrossgradError, match="dot_general"):
        model.predict(sample(5, 7))
    model.predict(sample(5, 4))
    model.predict(sample(5, 4))
    assert traced.call_count == 2


def test_other_values_are_part_of_the_trace():
    model, X = wrap(lambda x, factor: x * (factor if np.isscalar(factor) else len(factor))), sample(3)
    assert_allclose(model.predict((X, 2)), X * 2)
    assert_allclose(model.predict((X, 3)), X * 3)
    with pytest.warns(cg.CrossgradWarning, match="unhashable"):
        assert_allclose(model.predict((X, {1, 2, 3, 4})), X * 4)


@jax.tree_util.register_pytree_node_class
class Pair:
    def __init__(self, first, second):
        self.first, self.second = first, second

    def tree_flatten(self):
        return (self.first, self.second), None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


def test_params_may_be_any_pytree():
    params, X = [Pair(sample(3), {"power": 2, "shift": sample(3, seed=1)})], sample(3, seed=2)
    model = wrap(lambda p, x: p[0].first * x ** p[0].second["power"] + p[0].second["shift"], params)
    model.begin_update(X)[1](np.ones(3))
    grads = model.copy().get_grads() | model.get_grads()
    assert list(grads) == ["0.0", "0.1.shift"]
    assert_allclose(grads["0.0"], X**2, 1e-6)


def test_a_dict_of_params_keeps_its_order():
    params = {"z": np.float32([1]), "a": np.float32([2])}
    assert wrap(lambda p, x: jnp.concatenate(list(p.values())), params).predict(sample(1)).tolist() == [1, 2]


def test_arrays_in_an_unknown_output_node_are_refused():
    with pytest.raises(cg.NotSupportedError, match="custom pytree"):
        wrap(lambda x: Pair(x, x)).predict(sample(3))


def test_an_output_without_a_gradient_trains_nothing_and_poisons_nothing():
    def two_heads(params, x):
        return x * params["used"], jnp.sqrt(0 * x * params["idle"] * params["used"])

    model, X = wrap(two_heads, {"used": sample(3), "idle": sample(3, seed=1)}), sample(3, seed=2)
    dX = model.begin_update(X)[1]((np.ones(3), None))
    assert_allclose(dX, sample(3))
    model.finish_update(cg.SGD(0.1, weight_decay=1.0))
    assert_array_equal(model.get_params()["idle"], sample(3, seed=1))
    assert_allclose(model.get_params()["used"], sample(3) * 0.9 - 0.1 * X, 1e-5)


def test_gradients_pass_through_jax_s_own_transformations():
    @jax.custom_vjp
    def reversed_gradient(x):
        return x

    reversed_gradient.defvjp(lambda x: (x, None), lambda _, dy: (-dy,))

    def function(params, x):
        def cell(h, row):
            h = jax.checkpoint(lambda h: jnp.tanh(h * params["b"] + row @ params["w"]))(h)
            return reversed_gradient(h), h.argmax()

        h, best = jax.lax.scan(cell, jnp.ones(3), x)
        return jax.lax.cond(best[0] > 0, jnp.sin, jax.jit(jnp.cos), h), best

    model, X = wrap(function, dense_params()), sample(5, 4) / 4
    dX = model.begin_update(X)[1]((np.ones(3), None))
    grads, expected = jax.grad(lambda *args: function(*args)[0].sum(), (0, 1))(dense_params(), X)
    assert_allclose(dX, expected, 1e-4, 1e-7)
    assert_allclose(model.get_grads()["w"], grads["w"], 1e-4, 1e-7)


def test_complex_gradients_follow_the_core_s_convention():
    w, x, dy = (sample(3, seed=seed) + 1j * sample(3, seed=seed + 3) for seed in range(3))
    model = wrap(lambda params, x: params["w"] * x, {"w": w})
    assert_allclose(model.begin_update(x)[1](dy), dy * w.conj(), 1e-5)
    assert_allclose(model.get_grads()["w"], dy * x.conj(), 1e-5)


def test_keys_follow_the_seed_and_predict_does_not_move_them():
    model, X = wrap(lambda x, *, rng: jax.random.normal(rng, x.shape)), sample(3)
    cg.seed(1)
    first = [model.begin_update(X)[0] for _ in range(2)]
    cg.seed(1)
    model.predict(X)
    assert_array_equal([model.begin_update(X)[0] for _ in range(2)], first)
    assert (first[0] != first[1]).all()
    assert (model.copy().begin_update(X)[0] != first[0]).all()


def test_the_caller_s_own_argument_beats_the_mode():
    model, X = wrap(lambda x, train: x * (2 if train else 1)), sample(3)
    assert_allclose(
        [model.predict(X), model.predict((X, True)), model.predict({"x": X, "train": True})],
        [X, 2 * X, 2 * X],
    )


def test_64_bits_are_never_narrowed_silently():
    with pytest.raises(cg.ConversionError, match="jax_enable_x64"):
        cg.convert(np.arange(3), "jax")
    with pytest.raises(cg.ConversionError, match="jax_enable_x64"):
        wrap(dense, {"w": np.ones((4, 3))})
    model = wrap(lambda ids: ids + 1)
    assert model.predict(np.arange(3)).tolist() == [1, 2, 3]
    with pytest.raises(cg.ConversionError, match="do not fit int32"):
        model.predict(np.array([2**40]))


def test_float64_trains_in_full_with_x64():
    with x64():
        model = wrap(lambda params, x: params["w"] * x, {"w": np.array([1 + 1e-12])})
        model.begin_update(np.array([1 / 3]))[1](np.ones(1))
        model.finish_update(cg.SGD(0.1))
        assert_allclose(model.get_params()["w"], [1 + 1e-12 - 0.1 / 3], 1e-15)


def test_what_is_no_plain_array_is_refused_with_a_way_out():
    from jax.experimental import sparse

    with pytest.raises(cg.ConversionError, match="key_data"):
        cg.convert(jax.random.key(0), "numpy")
    with pytest.raises(cg.ConversionError, match="todense"):
        cg.convert(sparse.BCOO((jnp.ones(1), jnp.zeros((1, 1), int)), shape=(2,)), "numpy")
    with pytest.raises(cg.ConversionError, match=r"cg\.embed"):
        jax.jit(wrap(dense, dense_params()).predict)(sample(5, 4))


def test_a_model_trains_on_values_while_the_thread_is_tracing():
    model, twin, X = wrap(dense, dense_params()), wrap(dense, dense_params()), sample(5, 4)
    jax.jit(lambda: step(model, cg.Adam(0.1), X))()
    step(twin, cg.Adam(0.1), X)
    assert_array_equal(model.predict(X), twin.predict(X))


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_mixed_precision_really_rounds(precision):
    model = wrap(lambda params, x: x * params["w"] - 1, {"w": np.ones(1, "f")}, mixed_precision=precision)
    assert model.predict(np.float32([1 + 2**-13])).tolist() == [0]


def test_state_survives_steps_that_use_different_weights():
    """Small weights' moments are joined, and must be handed from one update to another."""
    sizes = {"a": 2, "b": 3, "c": 4, "large": _joined.SMALL + 1}
    params = {name: sample(size) for name, size in sizes.items()}
    model = wrap(lambda p, x, names: x * sum((p[name] ** 2).sum() / 2 for name in names), params)
    optimizer, momenta = cg.SGD(0.1, momentum=0.5), dict.fromkeys(sizes, 0.0)
    for names in (tuple(sizes), ("a", "b"), ("b", "c", "large"), tuple(sizes), ("a", "b"), ("c",)):
        model.begin_update((np.ones((), "f"), names))[1](1.0)
        model.finish_update(optimizer)
        for name in names:
            momenta[name] = 0.5 * momenta[name] + params[name]
            params[name] = params[name] - 0.1 * momenta[name]
    for name, weight in model.get_params().items():
        assert_allclose(weight, params[name], 1e-4, 1e-6)


def test_joined_gradients_add_up_clip_and_step_like_separate_ones():
    sizes = {"a": 2, "large": _joined.SMALL + 1, "b": 3, "half": 2, "other half": 4, "c": 1}
    params = {name: sample(size).astype("e" if "half" in name else "f") for name, size in sizes.items()}
    found = []
    for compile in (True, False):
        model = wrap(lambda p, x: x * sum((w * w).mean() for w in p.values()), params, compile=compile)
        optimizer = cg.Adam(0.1, eps=0.1, max_grad_norm=0.5)
        grads = []
        for passes in (1, 3):
            for x in sample(passes, 1):
                model.begin_update(x)[1](np.ones(1))
            grads.append(model.get_grads())
            model.finish_update(optimizer)
        found.append([*grads, model.get_params()])
    for joined, separate in zip(*found, strict=True):
        for name, dtype in ((name, weight.dtype) for name, weight in params.items()):
            assert_allclose(joined[name], separate[name], 1e-2 if dtype == "e" else 1e-3, 1e-7)
            assert (joined[name].shape, joined[name].dtype) == (params[name].shape, dtype)


@pytest.mark.needs("optax")
def test_optax_sees_the_user_s_nesting_and_leaves_unused_weights_alone():
    import optax

    params, X = {"layer": dense_params(), "unused": sample(2)}, sample(5, 4)
    transformation = optax.adamw(
        0.1, weight_decay=0.5, mask={"layer": {"w": True, "b": False}, "unused": True}
    )
    model = wrap(lambda p, x: dense(p["layer"], x), params, optimizer=lambda _: transformation)
    state = transformation.init(params)

    @jax.jit
    def native_step(params, state):
        grads = jax.grad(lambda p: (dense(p["layer"], X) ** 2).sum() / 2)(params)
        changes, state = transformation.update(grads, state, params)
        return optax.apply_updates(params, changes), state

    for _ in range(3):
        step(model, None, X)
        params, state = native_step(params, state)
    for name in ("w", "b"):
        assert_allclose(model.get_params()[f"layer.{name}"], params["layer"][name], 1e-4)
    assert_array_equal(model.get_params()["unused"], sample(2))

    other = wrap(model.native, params, optimizer=lambda _: optax.sgd(0.1, 0.9))
    with pytest.raises(cg.CheckpointError, match="optimizer"):
        other.from_bytes(model.to_bytes(optimizer=cg.SGD(0.1)), optimizer=cg.SGD(0.1))


def test_a_function_imports_neither_flax_nor_equinox():
    program = """
import sys, numpy, crossgrad as cg, crossgrad_jax
assert "jax" not in sys.modules
crossgrad_jax.JaxWrapper(lambda x: x * 2).predict(numpy.ones(2, "f"))
assert not {"flax", "equinox", "optax", "crossgrad_jax._host", "crossgrad_jax._ops"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)
