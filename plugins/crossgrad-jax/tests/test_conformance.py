import jax
import jax.numpy as jnp
import pytest

from crossgrad.testing import ArrayConformance, Conformance

WIDE = ("float64", "int64", "uint64", "complex128")
ALWAYS_LACKING = ("submodule_modes", "lazy_layers", "own_losses", "constraints")


def tanh(x):  # jnp.tanh itself cannot be pickled
    return jnp.tanh(x)


def dense(params, x):
    return jnp.tanh(x @ params["weight"] + params["bias"])


def dropout(x, key, train):
    return x * jax.random.bernoulli(key, 0.5, x.shape) * 2 if train else x


def embedding(params, ids, mask):
    return params["table"][ids] * mask[..., None]


def batch_norm(params, state, x, train):
    mean, var = (x.mean(0), x.var(0)) if train else state
    new_state = 0.9 * state[0] + 0.1 * mean, 0.9 * state[1] + 0.1 * var
    return (x - mean) / jnp.sqrt(var + 1e-5) * params["scale"], new_state


class TestFunctions(Conformance):
    framework = "jax"
    lacks = ("freezing", "shared_natives", "native_files", "resize", *ALWAYS_LACKING)
    lacks_dtypes = WIDE
    skips = ("test_a_model_is_found_by_its_type",)

    def dense(self, weight, bias):
        return dense, {"weight": weight, "bias": bias}

    def dropout(self):
        return dropout

    def batch_norm(self, width):
        return batch_norm, {"scale": jnp.ones(width)}, (jnp.zeros(width), jnp.ones(width))

    def embedding(self, table):
        return embedding, {"table": table}

    def native_optimizer(self, native):
        import optax

        return optax.sgd(0.1, momentum=0.9)

    def native_adam(self, native):
        import optax

        return optax.adam(0.1)

    def unconvertible_arrays(self):
        from jax.experimental import sparse

        return [sparse.empty((2, 2))]

    @pytest.mark.parametrize("native", [False, pytest.param(True, marks=pytest.mark.needs("optax"))])
    def test_training_resumes_exactly(self, native):
        super().test_training_resumes_exactly(native)

    def modes(self, model):
        return jax.config.jax_enable_x64, jax.config.jax_default_device, jax.config.jax_disable_jit


def needing_optax(check):
    @pytest.mark.needs("optax")
    def marked(self):
        check(self)

    return marked


for name in dir(Conformance):
    if name.startswith("test_") and "native_optimizer" in name:
        setattr(TestFunctions, name, needing_optax(getattr(Conformance, name)))


@pytest.mark.gpu
class TestFunctionsOnGpu(TestFunctions):
    device = "gpu"


class ModuleConformance(TestFunctions):
    """Modules convert arrays and keep residuals with the very code that functions do."""


for name in dir(ArrayConformance):
    if name.startswith("test_"):
        setattr(ModuleConformance, name, None)


@pytest.mark.needs("flax")
class TestFlax(ModuleConformance):
    lacks = ("freezing", "native_files", "lazy_layers", "own_losses", "constraints")
    skips = ("test_a_seed_decides_the_masks",)

    def dense(self, weight, bias):
        from flax import nnx

        linear = nnx.Linear(*weight.shape, rngs=nnx.Rngs(0), kernel_init=lambda *_: jnp.array(weight))
        linear.bias[...] = jnp.array(bias)
        return nnx.Sequential(linear, tanh)

    def dropout(self):
        from flax import nnx

        return nnx.Dropout(0.5, rngs=nnx.Rngs(0))

    def batch_norm(self, width):
        from flax import nnx

        return nnx.BatchNorm(width, momentum=0.9, rngs=nnx.Rngs(0))

    def mixed_modes(self):
        from flax import nnx

        return nnx.Sequential(nnx.Dropout(0.5, deterministic=True), self.dropout())

    def modes(self, model):
        return super().modes(model), [getattr(layer, "deterministic", None) for layer in model.native.layers]


@pytest.mark.needs("equinox")
class TestEquinox(ModuleConformance):
    # Its batch norm has another rule: see test_equinox.
    lacks = ("freezing", "shared_natives", "batch_norm", *ALWAYS_LACKING)
    skips = ()

    def dense(self, weight, bias):
        import equinox as eqx

        linear = eqx.nn.Linear(*weight.shape, key=jax.random.key(0))
        linear = eqx.tree_at(lambda m: (m.weight, m.bias), linear, (jnp.array(weight.T), jnp.array(bias)))
        return eqx.nn.Sequential([linear, eqx.nn.Lambda(tanh)])

    def dropout(self):
        import equinox as eqx

        return eqx.nn.Dropout(0.5)


@pytest.mark.needs("flax")
class TestLinen(ModuleConformance):
    def dense(self, weight, bias):
        from flax import linen

        variables = {"params": {"layers_0": {"kernel": weight, "bias": bias}}}
        layer = linen.Dense(len(bias), kernel_init=linen.initializers.zeros)  # the default cannot be pickled
        return linen.Sequential([layer, tanh]), variables

    def dropout(self):
        from flax import linen

        return linen.Dropout(0.5), {}

    def batch_norm(self, width):
        from flax import linen

        norm = linen.BatchNorm(momentum=0.9)
        return norm, norm.init(jax.random.key(0), jnp.ones((1, width)), use_running_average=True)


@pytest.mark.needs("haiku")
class TestHaiku(ModuleConformance):
    lacks = (*TestFunctions.lacks, "pickle")  # a transformed function is made of closures

    def dense(self, weight, bias):
        import haiku as hk

        return hk.transform(lambda x: tanh(hk.Linear(len(bias))(x))), {"linear": {"w": weight, "b": bias}}

    def dropout(self):
        import haiku as hk

        return hk.transform(lambda x, is_training: hk.dropout(hk.next_rng_key(), 0.5 * is_training, x)), {}

    def batch_norm(self, width):
        import haiku as hk

        norm = hk.transform_with_state(lambda x, is_training: hk.BatchNorm(True, True, 0.9)(x, is_training))
        return norm, *norm.init(jax.random.key(0), jnp.ones((1, width)), is_training=True)
