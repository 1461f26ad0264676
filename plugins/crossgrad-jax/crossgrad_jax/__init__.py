"""JAX, Flax, Haiku and Equinox for crossgrad. Importing this module imports none of them."""

from crossgrad.plugin import Plugin, keep_old_paths, wrapper_for

JaxWrapper = wrapper_for("jax")

plugin = Plugin(
    module="jax",
    hooks=(
        "crossgrad_jax._arrays",
        "crossgrad_jax._handle.hooks",
        "crossgrad_jax._passes.hooks",
        "crossgrad_jax._optimizers",
        "crossgrad_jax._random",
        "crossgrad_jax._files",
        "crossgrad_jax._resize",
        "crossgrad_jax._trace.hooks",
        "crossgrad_jax._translation",
    ),
    # Sparse arrays are claimed so that they are refused by name, not passed through.
    array_types=(
        "jax.Array",
        "jax.experimental.sparse.JAXSparse",
        "crossgrad_jax._arrays.Slice",
        "crossgrad_jax._joined.Part",
    ),
    model_types=(
        "flax.nnx.Module",
        "flax.linen.Module",
        "equinox.Module",
        "haiku.Transformed",
        "haiku.TransformedWithState",
    ),
    mutable=False,
    fixed_arrays=True,
    alignment=64,
    strided=False,
    mixed_precision=True,
    layers={"JaxWrapper.v1": JaxWrapper},
)

keep_old_paths(
    {
        "crossgrad_jax._embed": "crossgrad_jax._host",
        "crossgrad_jax._model": "crossgrad_jax._handle.hooks",
        "crossgrad_jax._ops_state": "crossgrad_jax._ops.variables",
    }
)
