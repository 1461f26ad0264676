import jax
import jax.numpy as jnp
import pytest

from crossgrad.testing import ArrayConformance, Conformance

WIDE = ("float64", "int64", "uint64", "complex128")


def tanh(x):  # jnp.tanh itself cannot be pickled
    return jnp.tanh(x)


def dense(params, x):
    return jnp.tanh(x @ params["weight"] + params["bias"])


def dropout(x, key, train):
    return x * jax.random.bernoulli(key, 0.5, x.shape) * 2 if train else x


def embedding(params, ids, mask):
    return params["table"][ids] * mask[..., None]


class TestFunctions(Conformance):
    framework = "jax"
    lacks = ("batch_norm", "freezing", "shared_natives", "native_files", "resize")
    lacks_dtypes = WIDE

    def dense(self, weight, bias):
        return dense, {"weight": weight, "bias": bias}

    def dropout(self):
        return dropout

    def embedding(self, table):
        return embedding, {"table": table}

    def native_optimizer(self, native):
        import optax

        return optax.sgd(0.1, momentum=0.9)

    @pytest.mark.needs("optax")
    def test_a_native_optimizer_steps_its_layer(self):
        super().test_a_native_optimizer_steps_its_layer()

    @pytest.mark.parametrize("native", [False, pytest.param(True, marks=pytest.mark.needs("optax"))])
    def test_training_resumes_exactly(self, native):
        super().test_training_resumes_exactly(native)

    def modes(self, model):
        return jax.config.jax_enable_x64, jax.config.jax_default_device, jax.config.jax_disable_jit


@pytest.mark.gpu
class TestFunctionsOnGpu(TestFunctions):
    device = "gpu"


class ModuleConformance(TestFunctions):
    """Modules convert arrays and keep residuals with the very code that functions do."""

    memory_steps = 500


for name in dir(ArrayConformance):
    if name.startswith("test_"):
        setattr(ModuleConformance, name, None)


@pytest.mark.needs("flax")
class TestFlax(ModuleConformance):
    lacks = ("freezing", "native_files")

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


@pytest.mark.needs("equinox")
class TestEquinox(ModuleConformance):
    lacks = ("freezing", "shared_natives", "batch_norm")  # its batch norm has another rule: see test_equinox

    def dense(self, weight, bias):
        import equinox as eqx

        linear = eqx.nn.Linear(*weight.shape, key=jax.random.key(0))
        linear = eqx.tree_at(lambda m: (m.weight, m.bias), linear, (jnp.array(weight.T), jnp.array(bias)))
        return eqx.nn.Sequential([linear, eqx.nn.Lambda(tanh)])

    def dropout(self):
        import equinox as eqx

        return eqx.nn.Dropout(0.5)
