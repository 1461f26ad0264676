"""`f.trainable`, `f.to_nnx()` and `f.to_equinox()`, against the guest's own framework."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import crossgrad as cg

pytestmark = pytest.mark.needs("optax")
BATCHES = np.random.default_rng(0).normal(size=(4, 16, 4)).astype("f")
X = BATCHES[0]


class NnxLoop:
    def __init__(self, f, transformation):
        from flax import nnx

        self.module = f.to_nnx()
        self.optimizer = nnx.Optimizer(self.module, transformation, wrt=nnx.Param)

        @nnx.jit
        def step(module, optimizer, batch):
            def loss(module):
                Y = module(batch)
                return ((Y - 1) ** 2).mean(), Y

            grads, Y = nnx.grad(loss, has_aux=True)(module)
            optimizer.update(module, grads)
            return Y

        self.step = lambda batch: step(self.module, self.optimizer, batch)

    def predict(self, batch):
        self.module.eval()
        Y = self.module(batch)
        self.module.train()
        return Y

    def saved(self):
        from flax import nnx

        return {"module": nnx.state(self.module), "optimizer": nnx.state(self.optimizer)}

    def load(self, saved):
        from flax import nnx

        nnx.update(self.module, saved["module"])
        nnx.update(self.optimizer, saved["optimizer"])


class EquinoxLoop:
    def __init__(self, f, transformation):
        import equinox as eqx

        self.module, self.count = f.to_equinox(), jnp.zeros((), int)
        self.moments = transformation.init(eqx.filter(self.module, eqx.is_inexact_array))

        @eqx.filter_jit
        def step(module, moments, count, batch):
            def loss(module):
                Y, module = module.train(jax.random.key(count), batch)
                return ((Y - 1) ** 2).mean(), (Y, module)

            grads, (Y, module) = eqx.filter_grad(loss, has_aux=True)(module)
            updates, moments = transformation.update(grads, moments, eqx.filter(module, eqx.is_inexact_array))
            return Y, eqx.apply_updates(module, updates), moments, count + 1

        self._step = step

    def step(self, batch):
        Y, self.module, self.moments, self.count = self._step(self.module, self.moments, self.count, batch)
        return Y

    def predict(self, batch):
        return self.module(batch)

    def saved(self):
        return {"module": self.module, "moments": self.moments, "count": self.count}

    def load(self, saved):
        vars(self).update(saved)


LOOPS = [
    pytest.param(NnxLoop, marks=pytest.mark.needs("flax")),
    pytest.param(EquinoxLoop, marks=pytest.mark.needs("equinox")),
]


def torch_net(seed):
    import torch
    from torch import nn

    torch.manual_seed(seed)
    net = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 3), nn.Dropout(0.5))
    net[0].bias.requires_grad_(False)
    return net


def in_jax(way, net):
    return cg.embed(net, "jax") if way == "embed" else cg.translate(net, "jax", X)


@pytest.mark.needs("torch")
@pytest.mark.parametrize("way", ["embed", "translate"])
@pytest.mark.parametrize("Loop", LOOPS)
def test_it_trains_as_torch_does_and_decays_only_trained_weights(Loop, way):
    import optax
    import torch

    net = torch_net(0)
    twin, f = copy.deepcopy(net), in_jax(way, net)
    assert f.trainable == {name: name != "0.bias" for name in f.params}
    loop = Loop(f, optax.adamw(0.01, weight_decay=0.5))
    optimizer = torch.optim.AdamW(twin.parameters(), 0.01, weight_decay=0.5)
    masks = set()
    for batch in BATCHES:
        mask = torch.tensor(np.asarray(loop.step(batch)) != 0)
        masks.add(mask.numpy().tobytes())
        optimizer.zero_grad()
        ((twin[:-1](torch.tensor(batch)) * mask * 2 - 1) ** 2).mean().backward()
        optimizer.step()
    assert len(masks) == len(BATCHES)
    assert_allclose(loop.predict(X), twin.eval()(torch.tensor(X)).detach(), atol=1e-5)
    assert net[1].num_batches_tracked == 0
    f.params, f.state = loop.module.params, loop.module.state
    for name, expected in twin.state_dict().items():
        assert_allclose((f.params | f.state)[name], expected, atol=1e-5, err_msg=name)


@pytest.mark.needs("orbax", "haiku")
@pytest.mark.parametrize("Loop", LOOPS)
def test_orbax_resumes_it_exactly(Loop, tmp_path):
    import optax
    import orbax.checkpoint as ocp
    from support.stateful_guests import stateful_guest

    def new_loop(seed):  # Haiku's names hold dots and slashes.
        return Loop(cg.embed(stateful_guest("haiku", seed), "jax"), optax.adam(0.01))

    loop, resumed = new_loop(0), new_loop(1)
    loop.step(X)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", loop.saved())
        checkpointer.wait_until_finished()
        resumed.load(checkpointer.restore(tmp_path / "saved", resumed.saved()))
    for batch in BATCHES:
        assert_array_equal(resumed.step(batch), loop.step(batch))
    assert_array_equal(resumed.predict(X), loop.predict(X))


@pytest.mark.needs("torch")
@pytest.mark.parametrize("Loop", LOOPS)
def test_what_a_guest_writes_to_a_weight_is_kept(Loop):
    import optax
    import torch

    torch.manual_seed(0)
    table = torch.nn.Embedding(5, 3, max_norm=0.5)
    loop = Loop(cg.embed(copy.deepcopy(table), "jax"), optax.sgd(0.5))
    optimizer = torch.optim.SGD(table.parameters(), 0.5)
    for ids in np.array([[0, 1], [1, 2], [0, 3]]):
        loop.step(ids)
        optimizer.zero_grad()
        ((table(torch.tensor(ids)) - 1) ** 2).mean().backward()
        optimizer.step()
    assert_allclose(loop.module.params["weight"], table.weight.detach(), atol=1e-6)


@pytest.mark.needs("tensorflow")
@pytest.mark.parametrize("Loop", LOOPS)
def test_a_constraint_follows_each_step_as_in_keras(Loop):
    import keras
    import optax

    def build():
        first = keras.initializers.RandomNormal(seed=0)
        layer = keras.layers.Dense(3, kernel_initializer=first, kernel_constraint="non_neg")
        return keras.Sequential([keras.Input((4,)), layer])

    net, twin = build(), build()
    twin.compile(keras.optimizers.SGD(0.5), "mse", run_eagerly=True)
    f = cg.embed(net, "jax")
    loop = Loop(f, optax.sgd(0.5))
    for batch in BATCHES:
        assert_allclose(loop.step(batch), twin(batch), atol=1e-5)
        twin.train_on_batch(batch, np.ones((16, 3)))
    assert_allclose(loop.predict(X), twin(X), atol=1e-5)
    f.params, f.state = loop.module.params, loop.module.state
    assert_allclose(net.get_weights()[0], twin.get_weights()[0], atol=1e-5)


def noisy_counter(params, state, x, key, train):
    return x * jax.random.bernoulli(key, 0.5, x.shape) if train else x, state + 1


@pytest.mark.needs("flax")
def test_an_nnx_module_takes_its_mode_and_draws_as_other_modules_do():
    from flax import nnx

    f = cg.embed(cg.wrap(noisy_counter, framework="jax", state=0), "jax")
    assert (f.to_nnx()(X) != f.to_nnx()(X)).any()
    assert_array_equal(f.to_nnx(nnx.Rngs(3))(X), f.to_nnx(nnx.Rngs(3))(X))
    outer = nnx.Sequential(f.to_nnx(), nnx.Dropout(0.5, rngs=nnx.Rngs(0)))
    assert_array_equal(nnx.view(outer, deterministic=True, use_running_average=True)(X), X)
    outer(X)
    outer.eval()
    assert_array_equal(outer(X), X)
    assert outer.layers[0].state == {"state": 1}
    outer.set_attributes(deterministic=False)
    with pytest.raises(cg.NotSupportedError, match="must be equal"):
        outer(X)
    with pytest.raises(cg.ArgumentTypeError, match=r"nnx\.Rngs\(0\)"):
        f.to_nnx(0)


@pytest.mark.needs("equinox")
def test_an_equinox_module_holds_state_of_any_dtype_out_of_an_optimizers_reach():
    import equinox as eqx

    def doubling(params, state, x):
        return x, jax.tree.map(lambda value: value + value, state)

    state = {
        "a": jnp.array(1 + 2j),
        "b": jnp.array([0.5], jnp.bfloat16),
        "c": jnp.array(3),
        "d": jnp.array(0.25),
    }
    module = cg.embed(cg.wrap(doubling, framework="jax", state=state), "jax").to_equinox()
    _, moved = module.train(jax.random.key(0), X)
    assert not jax.tree.leaves(eqx.filter(moved, eqx.is_inexact_array))
    for name, value in state.items():
        assert_array_equal(module.state[name], value, strict=True)
        assert_array_equal(moved.state[name], value + value, strict=True)
    with pytest.raises(cg.ArgumentTypeError, match=r"module.train\(key, \*args\) needs a key"):
        module.train(X)


@pytest.mark.needs("equinox")
def test_wrapping_the_equinox_module_again_does_not_train_it_in_inference_mode():
    source, inputs = cg.Linear(2, n_in=3), np.ones((2, 3), "f")
    model = cg.wrap(cg.embed(source, "jax").to_equinox())
    assert np.allclose(model.predict(inputs), source.predict(inputs), atol=1e-5)
    with pytest.raises(cg.NotSupportedError, match="is inference"):
        model.begin_update(inputs)
