"""What is particular to Linen and Haiku. tests/models/test_state.py trains them against their own loops."""

import dataclasses
import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

import crossgrad as cg

X = np.random.default_rng(0).normal(1, 1, size=(64, 4)).astype("f")
KEY = jax.random.key(0)
needs_flax = pytest.mark.needs("flax")
needs_haiku = pytest.mark.needs("haiku")


@pytest.fixture
def nn():
    from flax import linen

    return linen


def assert_follows_the_mode(model):
    """The model is batch norm with momentum 0.9, and then dropout."""
    assert_allclose(model.predict(X), X, 1e-4)
    assert 0.3 < (model.begin_update(X)[0] == 0).mean() < 0.7
    mean, var = model.get_state().values()
    assert_allclose(mean, 0.1 * X.mean(0), 1e-4)
    assert_allclose(model.predict(X), (X - mean) / np.sqrt(var + 1e-5), atol=1e-4)


@needs_flax
@pytest.mark.parametrize("first", [False, True])
def test_a_flag_in_a_field_follows_the_mode(nn, first):
    class Net(nn.Module):
        training: bool

        @nn.compact
        def __call__(self, x):
            x = nn.BatchNorm(not self.training, momentum=0.9)(x)
            return nn.Dropout(0.5, deterministic=not self.training)(x)

    module = Net(first)
    model = cg.wrap(module, params=module.init(KEY, X))
    assert_follows_the_mode(model)
    assert model.native is module


@needs_flax
@pytest.mark.parametrize("first", [False, True])
def test_a_flag_in_a_dataclass_of_settings_follows_the_mode(nn, first):
    @dataclasses.dataclass(frozen=True)
    class Settings:
        deterministic: bool

    class Net(nn.Module):
        settings: Settings

        @nn.compact
        def __call__(self, x):
            x = nn.BatchNorm(self.settings.deterministic, momentum=0.9)(x)
            return nn.Dropout(0.5, deterministic=self.settings.deterministic)(x)

    assert_follows_the_mode(cg.wrap(Net(Settings(first)), params=Net(Settings(True)).init(KEY, X)))


@needs_flax
@pytest.mark.parametrize("flag", [None, False])
def test_the_layers_of_a_sequential_follow_the_mode(nn, flag):
    def sequential(flag):
        return nn.Sequential([nn.BatchNorm(flag, momentum=0.9), nn.Dropout(0.5, deterministic=flag)])

    assert_follows_the_mode(cg.wrap(sequential(flag), params=sequential(True).init(KEY, X)))


@needs_flax
def test_a_frozen_part_stays_frozen_and_a_shared_one_shared(nn):
    shared = nn.BatchNorm(False, momentum=0.5)
    module = nn.Sequential([nn.BatchNorm(True), shared, shared])
    variables = module.init(KEY, X)
    model = cg.wrap(module, params=variables)
    expected, state = module.apply(variables, X, mutable=["batch_stats"])
    assert_allclose(model.begin_update(X)[0], expected, atol=1e-5)
    stats = state["batch_stats"]
    assert_array_equal(model.get_state()["batch_stats.layers_0.mean"], 0)
    assert_allclose(model.get_state()["batch_stats.layers_1.mean"], stats["layers_1"]["mean"], 1e-5)
    frozen = nn.BatchNorm(True)
    expected = nn.Sequential([nn.BatchNorm(True), frozen, frozen]).apply(variables | state, X)
    assert_allclose(model.predict(X), expected, atol=1e-5)


@needs_flax
def test_a_module_may_read_its_mode_from_what_it_is_given(nn):
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.BatchNorm(not self.is_mutable_collection("batch_stats"), momentum=0.9)(x)
            return nn.Dropout(0.5, deterministic=not self.has_rng("dropout"))(x)

    assert_follows_the_mode(cg.wrap(Net(), params=Net().init(KEY, X)))


@needs_flax
def test_what_inference_writes_is_dropped(nn):
    class Counter(nn.Module):
        @nn.compact
        def __call__(self, x):
            count = self.variable("counts", "calls", lambda: 0)
            count.value += 1
            return x * count.value

    model = cg.wrap(Counter(), params=Counter().init(KEY, X))
    assert_array_equal([model.predict(X), model.begin_update(X)[0], model.predict(X)], [2 * X, 2 * X, 3 * X])


@needs_flax
def test_a_stream_of_any_name_is_split_as_the_module_asks(nn):
    class Noise(nn.Module):
        @nn.compact
        def __call__(self, carry, x):
            return carry, jax.random.normal(self.make_rng("noise"), x.shape) * self.param("s", lambda _: 1.0)

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            scan = nn.scan(Noise, variable_broadcast="params", split_rngs={"params": False, "noise": True})
            return scan()(None, x)[1], jax.random.normal(self.make_rng("other"), x.shape)

    variables = jax.tree.map(jnp.asarray, Net().init({"params": KEY, "noise": KEY}, X))
    model = cg.wrap(Net(), params=variables)
    draws = np.array([model.begin_update(X)[0], model.begin_update(X)[0], model.predict(X)])
    assert len(np.unique(draws.reshape(-1, 4), axis=0)) == draws.size // 4


@needs_flax
@pytest.mark.parametrize("collection", ["counts", "batch_stats"])
def test_writing_in_inference_does_not_turn_training_on(nn, collection):
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            self.variable(collection, "calls", lambda: 0).value += 1
            return nn.BatchNorm(not self.is_mutable_collection("batch_stats"))(x)

    model = cg.wrap(Net(), params=Net().init(KEY, X))
    assert_allclose(model.predict(X), X, 1e-4)
    assert_allclose(model.begin_update(X)[0].mean(0), 0, atol=1e-5)


@needs_flax
def test_has_rng_follows_the_mode_for_any_stream_and_after_any_call(nn):
    class Net(nn.Module):
        def __call__(self, x, sample=False):
            if sample or self.has_rng("noise"):
                return x + jax.random.normal(self.make_rng("noise"), x.shape)
            return x

    model = cg.wrap(Net(), params={})
    assert (model.begin_update(X)[0] != X).all()
    assert (model.predict({"x": X, "sample": True}) != X).all()
    assert_array_equal(model.predict(X), X)


@needs_flax
@pytest.mark.parametrize("lift", ["scan", "vmap"])
def test_drawing_from_params_leaves_other_streams_their_own(nn, lift):
    class Noise(nn.Module):
        def __call__(self, carry, x):
            return carry, jax.random.normal(self.make_rng("noise"), x.shape)

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            shift = jax.random.normal(self.make_rng())
            lifted = getattr(nn, lift)(Noise, variable_axes={}, split_rngs={"params": False, "noise": True})
            return lifted()(None, x)[1] + shift

    model = cg.wrap(Net(), params={})
    for draws in (model.predict(X), model.begin_update(X)[0]):
        assert len(np.unique(draws, axis=0)) == len(X)


@needs_flax
def test_variables_may_be_frozen_boxed_or_given_apart(nn):
    from flax.core import freeze

    boxed = nn.with_partitioning(nn.initializers.normal(), (None, "model"))
    module = nn.Sequential([nn.Dense(2, kernel_init=boxed), nn.BatchNorm(True)])
    variables = module.init(KEY, X)
    apart = {"params": {"params": variables["params"]}, "state": {"batch_stats": variables["batch_stats"]}}
    for given in ({"params": freeze(variables)}, apart):
        assert_allclose(cg.wrap(module, **given).copy().predict(X), module.apply(variables, X), atol=1e-6)


@needs_flax
def test_missing_variables_get_advice(nn):
    module = nn.Dense(2)
    advice = r"cg.wrap\(module, params=module.init\(key, X\)\)"
    with pytest.raises(cg.ArgumentTypeError, match=advice):
        cg.wrap(module)
    with pytest.raises(cg.ArgumentError, match=advice):
        cg.wrap(nn.Sequential([module]), params=nn.Sequential([module]).init(KEY, X)["params"]).predict(X)


@needs_flax
def test_a_sown_collection_must_be_left_out(nn):
    class Sowing(nn.Module):
        @nn.compact
        def __call__(self, x):
            self.sow("losses", "size", x.sum())
            return 2 * x

    with pytest.raises(cg.NotSupportedError, match=r"'losses'.*Leave that collection out"):
        cg.wrap(Sowing(), params=Sowing().init(KEY, X)).begin_update(X)
    assert_array_equal(cg.wrap(Sowing(), params={}).begin_update(X)[0], 2 * X)


@needs_flax
def test_wrapping_apply_warns_if_it_would_train_wrongly(nn):
    norm = nn.BatchNorm(True)
    variables = norm.init(KEY, X)
    for function in (norm.apply, functools.partial(norm.apply), lambda given, x: norm.apply(given, x)):
        with pytest.warns(cg.CrossgradWarning, match="'batch_stats' will be trained.*Wrap the module itself"):
            cg.wrap(function, framework="jax", params=variables)
    with pytest.warns(cg.CrossgradWarning, match="dropout may be off"):
        cg.wrap(nn.Dropout(0.5).apply, framework="jax", params={"params": variables["params"]})

    dense = nn.Dense(2)
    variables = dense.init(KEY, X)
    with warnings.catch_warnings(action="error"):
        model = cg.wrap(dense.apply, framework="jax", params=variables)
    assert_allclose(model.predict(X), dense.apply(variables, X), 1e-5)
    assert model.get_params().keys() == cg.wrap(dense, params=variables).get_params().keys()


@needs_haiku
@pytest.mark.parametrize("with_state", [False, True])
@pytest.mark.parametrize("with_rng", [False, True])
def test_each_haiku_transform_gets_its_arguments(with_state, with_rng):
    import haiku as hk

    def net(x, key, is_training=False):
        x = hk.Bias(b_init=jnp.ones)(x)
        if with_rng and is_training:
            x = hk.dropout(hk.next_rng_key(), 0.5, x)
        return hk.dropout(key, 0.5, x) if is_training else x

    transformed = hk.transform_with_state(net) if with_state else hk.transform(net)
    params = transformed.init(KEY, X, KEY)
    transformed = transformed if with_rng else hk.without_apply_rng(transformed)
    model = cg.wrap(transformed, params=params[0] if with_state else params)
    assert_allclose(model.predict(X), X + 1)
    kept = (model.begin_update(np.tile(X, (16, 1)))[0] != 0).mean()
    assert kept == pytest.approx(0.25 if with_rng else 0.5, abs=0.06)


@needs_flax
def test_float8_scales_are_not_left_behind_in_training(nn):
    module = nn.Dense(2, dot_general_cls=nn.Fp8DotGeneralOp)
    with pytest.raises(cg.NotSupportedError, match="float8"):
        cg.wrap(module, params=module.init(KEY, X)).begin_update(X)


@needs_haiku
@pytest.mark.parametrize("decorator", ["haiku", "checkpoint"])
def test_a_bound_mode_stays_bound_inside_a_decorator(decorator):
    import haiku as hk

    frozen = functools.partial(lambda x, is_training: 2 * x if is_training else x, is_training=False)
    if decorator == "haiku":
        model = cg.wrap(hk.transform(frozen), params={})
    else:
        model = cg.wrap(jax.checkpoint(frozen), framework="jax")
    assert_array_equal(model.begin_update(X)[0], X)


@needs_haiku
def test_haiku_variables_must_fit_the_transform():
    import haiku as hk

    def net(x):
        return x + hk.get_state("shift", (), init=jnp.ones)

    with pytest.raises(cg.ArgumentTypeError, match="params=params, state=state"):
        cg.wrap(hk.transform_with_state(net), params=hk.transform_with_state(net).init(KEY, X))
    with pytest.raises(cg.ArgumentTypeError, match="transform_with_state"):
        cg.wrap(hk.transform(net), params={}, state={"~": {"shift": X}})
    with pytest.raises(cg.ShapeError, match=r"adds state\['~'\]\['shift'\]"):
        cg.wrap(hk.transform_with_state(net), params={}).predict(X)


@jax.tree_util.register_pytree_node_class
class Walk:
    def __init__(self, key, position):
        self.key, self.position = key, position

    def tree_flatten(self):
        return (self.key, self.position), None

    @classmethod
    def tree_unflatten(cls, _, leaves):
        return cls(*leaves)


@dataclasses.dataclass
class PlainWalk:
    key: jax.Array
    position: float


@pytest.mark.parametrize("kind", [Walk, PlainWalk])
def test_a_functions_state_may_hold_keys_in_any_node(kind):
    def walk(_, state, x):
        key, drawn = jax.random.split(state.key)
        return x + state.position, kind(key, state.position + jax.random.normal(drawn))

    model, state = cg.wrap(walk, framework="jax", state=kind(KEY, 0.0)), kind(KEY, 0.0)
    for _ in range(3):
        expected, state = walk(None, state, X)
        assert_allclose(model.begin_update(X)[0], expected, atol=1e-6)
    fresh = cg.wrap(walk, framework="jax", state=kind(KEY, 0.0)).from_bytes(model.to_bytes())
    assert_equal(fresh.get_state(), model.copy().get_state())
