"""JAX, Flax NNX and Equinox for crossgrad. Importing this module imports none of them."""

from crossgrad.plugin import Plugin, wrapper_for

JaxWrapper = wrapper_for("jax")

plugin = Plugin(
    module="jax",
    hooks=("crossgrad_jax._arrays", "crossgrad_jax._model", "crossgrad_jax._optimizers"),
    # Sparse arrays are claimed so that they are refused by name, not passed through.
    array_types=("jax.Array", "jax.experimental.sparse.JAXSparse", "crossgrad_jax._arrays.Slice"),
    model_types=("flax.nnx.Module", "flax.linen.Module", "equinox.Module"),
    mutable=False,
    alignment=64,
    strided=False,
    mixed_precision=True,
    layers={"JaxWrapper.v1": JaxWrapper},
)
