"""Keras 3 on its JAX and torch back ends, for crossgrad. Importing this module does not import Keras."""

from crossgrad.plugin import Plugin, wrapper_for

KerasWrapper = wrapper_for("keras")


def _backend_name() -> str:
    import keras

    return keras.backend.backend()


def _is_not_on_tensorflow(value: object) -> bool:
    """There a Keras model may hold TensorFlow's own parts, and the plugin for TensorFlow runs it."""
    return _backend_name() != "tensorflow"


plugin = Plugin(
    module="keras",
    hooks=(
        "crossgrad_keras._arrays",
        "crossgrad_keras._handle",
        "crossgrad_keras._passes.hooks",
        "crossgrad_keras._passes.derivatives",
        "crossgrad_keras._optimizers",
        "crossgrad_keras._random",
        "crossgrad_keras._files",
        "crossgrad_keras._resize",
        "crossgrad_keras._host",
    ),
    array_types=("keras.Variable",),
    model_types=("keras.Layer",),
    claims=_is_not_on_tensorflow,
    backend=_backend_name,
    unpacks_inputs=False,
    # The strictest of the back ends' needs, which hold until the plugin has loaded.
    alignment=64,
    strided=False,
    mixed_precision=True,
    layers={"KerasWrapper.v1": KerasWrapper},
    bookkeeping=("_loss_ids", "_tracker", "training"),
)
