from unittest.mock import Mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import crossgrad as cg

pytestmark = pytest.mark.needs("flax")
X = np.random.default_rng(0).normal(size=(6, 4)).astype(np.float32)


@pytest.fixture
def nnx():
    from flax import nnx

    return nnx


@pytest.fixture
def make(nnx):
    class Net(nnx.Module):
        traced = Mock()

        def __init__(self, seed=0):
            rngs = nnx.Rngs(seed)
            self.stem = nnx.Linear(4, 5, rngs=rngs)
            self.norm = nnx.BatchNorm(5, momentum=0.5, rngs=rngs)
            self.drop = nnx.Dropout(0.5, rngs=rngs)
            self.head = nnx.Linear(5, 2, rngs=rngs)
            self.calls = jnp.zeros(())
            self.widths = [4, 5, 2]

        def __call__(self, x):
            Net.traced()
            self.calls += 1
            return self.head(self.drop(self.norm(self.stem(x))))

    return Net


def step(model, optimizer):
    Y, backprop = model.begin_update(X)
    backprop(Y)
    model.finish_update(optimizer)


def test_a_module_trains_in_place_as_it_does_natively(nnx, make):
    import optax

    module, twin = make(), make()
    model, optimizer = cg.wrap(module), cg.SGD(0.01, momentum=0.9)
    for _ in range(3):
        step(model, optimizer)
    assert make.traced.call_count == 1
    twin.widths = (4, 5, 2)
    native = nnx.Optimizer(twin, optax.sgd(0.01, 0.9), wrt=nnx.Param)
    native_step = nnx.jit(lambda m, o: o.update(m, nnx.grad(lambda m: (m(X) ** 2).sum() / 2)(m)))
    for _ in range(3):
        native_step(twin, native)
    assert model.native is module
    assert module.drop.rngs.count[...] == module.calls == 3
    assert_allclose(module.norm.var[...], twin.norm.var[...], 1e-4)
    twin.eval()
    assert_allclose(model.predict(X), twin(X), 1e-4, 1e-5)
    assert not module.drop.deterministic
    assert list(model.get_params())[:3] == ["stem.kernel", "stem.bias", "norm.scale"]
    assert list(model.get_state()) == ["norm.mean", "norm.var", "calls"]


def test_changes_to_the_module_are_noticed(nnx, make):
    module = make()
    model = cg.wrap(module)
    model.begin_update(X)
    module.head.kernel[...] = jnp.zeros((5, 2))
    assert not model.begin_update(X)[0].any()
    assert make.traced.call_count == 1
    module.norm.eval()
    mean = model.get_state()["norm.mean"]
    module.head = nnx.Linear(5, 7, rngs=nnx.Rngs(1))
    assert model.begin_update(X)[0].shape == (6, 7)
    assert_array_equal(model.get_state()["norm.mean"], mean)


def test_a_tied_weight_is_updated_once_within_and_across_layers(nnx):
    linear = nnx.Linear(4, 4, use_bias=False, rngs=nnx.Rngs(0))
    start = linear.kernel[...]
    model = cg.chain(nnx.Sequential(linear, linear), nnx.Sequential(linear))
    step(model, cg.SGD(0.01, weight_decay=1.0))
    grad = jax.grad(lambda w: ((X @ w @ w @ w) ** 2).sum() / 2)(start)
    assert list(model.get_params()) == ["0.layers.0.kernel"]
    assert_allclose(linear.kernel[...], start * 0.99 - 0.01 * grad, 1e-4, 1e-6)


def test_a_layer_with_weights_of_its_own_sees_each_step_of_a_tied_one(nnx):
    first, second = (nnx.Linear(4, 4, rngs=nnx.Rngs(seed)) for seed in range(2))
    second.kernel = first.kernel
    layers, whole = cg.chain(first, second), cg.wrap(nnx.clone(nnx.Sequential(first, second)))
    for model in (layers, whole) * 2:
        step(model, cg.SGD(0.01))
    assert_allclose(layers.predict(X), whole.predict(X), 1e-4, 1e-6)


def test_mixed_precision_keeps_statistics_in_float32(make):
    model, twin = cg.wrap(make(), mixed_precision=True), cg.wrap(make())
    found, expected = model.begin_update(X)[0], twin.begin_update(X)[0]
    assert 0 < abs(found - expected).max() < 0.1
    assert model.get_state()["norm.var"].dtype == np.float32


def test_streams_are_reseeded_and_replayed(make):
    model = cg.wrap(make())
    hooks, handle = model._layer.hooks, model._layer.handle
    before = hooks.get_random_state(handle)
    first = model.begin_update(X)[0]
    outputs = [hooks.reseed(handle, seed) and model.begin_update(X)[0] for seed in (1, 2, 1)]
    assert_array_equal(outputs[0], outputs[2])
    assert (outputs[0] != outputs[1]).any()
    hooks.set_random_state(handle, before)
    assert_array_equal(model.begin_update(X)[0], first)


def test_what_a_pass_would_lose_is_refused(nnx):
    class Lazy(nnx.Module):
        def __call__(self, x):
            self.scale = nnx.Param(jnp.ones(4))
            return x * self.scale

    with pytest.raises(cg.NotSupportedError, match="'scale'"):
        cg.wrap(Lazy()).predict(X)

    class Growing(nnx.Linear):
        def __call__(self, x):
            self.bias.set_raw_value(jnp.zeros((1, 2)))
            return super().__call__(x)

    with pytest.raises(cg.NotSupportedError, match="shape of its weight 'bias'"):
        cg.wrap(Growing(4, 2, rngs=nnx.Rngs(0))).begin_update(X)


def test_a_module_may_use_flax_s_transformations(nnx):
    class Rematerialized(nnx.Linear):
        def __call__(self, x):
            return nnx.remat(nnx.jit(nnx.Linear.__call__))(self, x)

    model = cg.wrap(Rematerialized(4, 2, rngs=nnx.Rngs(0)))
    dY = X[:, :2]
    model.begin_update(X)[1](dY)
    assert_allclose(model.get_grads()["kernel"], X.T @ dY, 1e-5)


def test_widths_reach_the_neighbours_and_the_right_layer_is_resized(nnx, make):
    model = cg.chain(
        cg.Linear(n_in=3), nnx.Sequential(nnx.Linear(4, 5, rngs=nnx.Rngs(0)), nnx.relu), cg.Linear(2)
    )
    shapes = [sorted(weight.shape) for weight in model.initialize().get_params().values() if weight.ndim == 2]
    assert shapes == [[3, 4], [4, 5], [2, 5]]
    model = cg.wrap(make())
    before = model.predict(X)
    assert_allclose(model.resize_output(3).predict(X)[:, :2], before, 1e-5)
    with pytest.raises(cg.NotSupportedError, match="BatchNorm"):
        cg.wrap(nnx.BatchNorm(3, rngs=nnx.Rngs(0))).resize_output(2)


def test_a_write_to_a_numpy_array_in_a_variable_is_noticed(nnx):
    module, bias = nnx.Linear(4, 2, rngs=nnx.Rngs(0)), np.zeros(2, np.float32)
    module.bias.set_value(bias)
    model, zeros = cg.wrap(module), np.zeros((1, 4), np.float32)
    assert model.predict(zeros).tolist() == [[0, 0]]
    bias += [1, 2]
    assert model.predict(zeros).tolist() == [[1, 2]]
    model.set_params({"bias": [5, 6]})
    bias += 1
    assert model.predict(zeros).tolist() == [[5, 6]]
