"""What happens when JAX, Flax or Equinox drops something private, and what released pickles name."""

import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import crossgrad as cg
from crossgrad_jax._compat import jax as compat

X = np.sin(np.arange(24, dtype="f")).reshape(6, 4)


def forget_lookups():
    for name, module in list(sys.modules.items()):
        if name.startswith("crossgrad_jax._compat."):
            for value in vars(module).values():
                if hasattr(value, "cache_clear"):
                    value.cache_clear()


@pytest.fixture(autouse=True)
def fresh_lookups():
    forget_lookups()
    yield
    forget_lookups()


@pytest.fixture
def nnx():
    from flax import nnx

    return nnx


def sine():
    return cg.wrap(lambda x: jnp.sin(x), framework="jax")


@pytest.mark.parametrize("private", ["present", "missing", "wrong"])
def test_an_aligned_buffer_is_borrowed_with_or_without_the_private_call(private, monkeypatch):
    from jax._src import lib

    if private != "present":
        # A stand-in for the module, since JAX's own `device_put` needs the real call.
        changed = type(sys)("xla_client")
        if private == "wrong":
            changed.batched_device_put = lambda *args: jnp.zeros((2, 3))
        monkeypatch.setattr(lib, "xla_client", changed)
    borrow = compat.cpu_borrower()
    assert (borrow is compat._borrow_publicly) == (private != "present")
    source = cg.plugin.aligned_empty(X.shape, X.dtype, 64)
    source[:] = X
    array = borrow(source, committed=True)
    assert_array_equal(array, X)
    assert array.committed
    assert array.unsafe_buffer_pointer() == source.ctypes.data


def test_without_eval_context_the_plugin_says_why_it_cannot_load():
    program = "import jax, crossgrad as cg; del jax.core.eval_context; cg.wrap(abs, framework='jax')"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert "PluginError" in done.stderr
    assert "lacks jax.core.eval_context" in done.stderr.splitlines()[-1]


def test_without_dce_jaxpr_only_the_backward_pass_fails(monkeypatch):
    monkeypatch.delattr("jax.interpreters.partial_eval.dce_jaxpr")
    Y, backprop = sine().begin_update(X)
    assert_allclose(Y, np.sin(X), 1e-5)
    with pytest.raises(cg.NotSupportedError, match=r"lacks .*dce_jaxpr"):
        backprop(Y)


def test_without_eval_jaxpr_only_a_traced_loop_fails(monkeypatch):
    monkeypatch.delattr(jax.core, "eval_jaxpr")
    ops = cg.get_ops("jax")

    def doubled(x):
        return ops.while_loop(lambda y: y < 10, lambda y: y * 2, x)

    assert doubled(ops.asarray(3.0)) == 12
    with pytest.raises(cg.NotSupportedError, match=r"lacks .*eval_jaxpr"):
        jax.jit(doubled)(3.0)


def test_without_to_concrete_value_only_a_branch_on_a_tracer_fails(monkeypatch):
    ops = cg.get_ops("jax")

    def magnitude(x):
        positive = x > 0
        with monkeypatch.context() as patch:
            for kind in type(positive).__mro__:
                if issubclass(kind, jax.core.Tracer) and "to_concrete_value" in vars(kind):
                    patch.delattr(kind, "to_concrete_value")
            return ops.cond(positive, lambda: x, lambda: -x)

    assert magnitude(ops.asarray(-3.0)) == 3
    with pytest.raises(cg.NotSupportedError, match=r"lacks Tracer\.to_concrete_value"):
        jax.jit(magnitude)(-3.0)


def test_without_buffer_callback_only_a_traced_guest_fails(monkeypatch):
    monkeypatch.delattr("jax.experimental.buffer_callback.buffer_callback")
    f = cg.embed(sine(), "jax")
    assert_allclose(f({}, X), np.sin(X), 1e-5)
    with pytest.raises(cg.NotSupportedError, match=r"lacks .*buffer_callback"):
        jax.jit(f)({}, X)


def test_a_flag_that_xla_does_not_know_is_named(monkeypatch):
    monkeypatch.setitem(compat.KEEP_ROUNDING, "xla_renamed_flag", False)
    assert_allclose(sine().predict(X), np.sin(X), 1e-5)
    with pytest.raises(cg.CrossgradError, match="xla_renamed_flag"):
        cg.wrap(lambda x: x * 2, framework="jax", mixed_precision=True).predict(X)


@pytest.mark.needs("flax")
def test_flax_trains_if_it_renames_the_slot_of_a_variable_s_value(nnx, monkeypatch):
    monkeypatch.setattr("crossgrad_jax._compat.flax._SLOT", "_former_name")
    linear = nnx.Linear(4, 2, rngs=nnx.Rngs(0))
    model = cg.wrap(linear)
    model.begin_update(X)[1](np.ones((6, 2)))
    model.finish_update(cg.SGD(0.5))
    assert_array_equal(linear.bias[...], [-3, -3])


@pytest.mark.needs("flax")
def test_a_renamed_mode_flag_is_followed(nnx, monkeypatch):
    def set_flag(value):
        return lambda self: self.set_attributes(is_learning=value, raise_if_not_found=False)

    monkeypatch.setattr(nnx.Module, "train", set_flag(True))
    monkeypatch.setattr(nnx.Module, "eval", set_flag(False))
    monkeypatch.setattr(nnx.Module, "is_learning", None, raising=False)

    class Doubling(nnx.Module):
        def __call__(self, x):
            return x * 2 if self.is_learning else x

    model = cg.wrap(Doubling())
    assert_array_equal(model.begin_update(X)[0], X * 2)
    assert_array_equal(model.predict(X), X)


@pytest.mark.needs("flax")
def test_unset_mode_flags_follow_the_pass(nnx):
    rngs = nnx.Rngs(0)
    norm = nnx.BatchNorm(4, use_running_average=None, momentum=0.5, rngs=rngs)
    model = cg.wrap(nnx.Sequential(norm, nnx.Dropout(1.0, deterministic=None, rngs=rngs)))
    assert_allclose(model.predict(X), X, 1e-4)
    assert not model.begin_update(X)[0].any()
    assert_allclose(norm.mean[...], X.mean(0) / 2, atol=1e-6)


@pytest.mark.needs("flax")
@pytest.mark.parametrize("method", ["predict", "begin_update"])
def test_modes_that_no_flag_holds_are_refused(nnx, monkeypatch, method):
    monkeypatch.setattr(nnx.Module, "eval", lambda self: None)
    model = cg.wrap(nnx.Dropout(0.5, rngs=nnx.Rngs(0)))
    with pytest.raises(cg.NotSupportedError, match=r"flax .* lacks the flag .*Dropout"):
        getattr(model, method)(X)


@pytest.mark.needs("equinox")
def test_without_a_field_equinox_refuses_to_resize(monkeypatch):
    import equinox as eqx

    model = cg.wrap(eqx.nn.MLP(4, 2, 5, 1, key=jax.random.key(0)))
    monkeypatch.delitem(eqx.nn.MLP.__dataclass_fields__, "out_size")
    with pytest.raises(cg.NotSupportedError, match=r"lacks the field MLP\.out_size"):
        model.resize_output(3)
    assert model.predict(X).shape == (6, 2)


@pytest.mark.parametrize("old", ["_embed:Embedded", "_model:_dense_relu", "_ops_state:Variable"])
def test_what_a_released_pickle_may_name_is_found(old):
    module, name = old.split(":")
    assert pickle.loads(f"ccrossgrad_jax.{module}\n{name}\n.".encode()).__name__ == name
