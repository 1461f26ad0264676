"""The framework that Keras computes with: its plugin's hooks, and the little that differs beside them."""

import functools

import keras

from crossgrad import NotSupportedError
from crossgrad.plugin import hooks_named

from .base import Backend

NAME: str = keras.backend.backend()
if NAME not in ("jax", "torch", "tensorflow"):
    raise NotSupportedError(
        f"Keras is running on {NAME}, which has no gradients. Set KERAS_BACKEND to jax, torch or tensorflow "
        "before importing Keras."
    )
HOOKS = hooks_named(NAME)


@functools.cache
def backend() -> Backend:
    """On TensorFlow, this plugin has no models and only passes calls on."""
    if NAME == "jax":
        from .jax import JaxBackend

        return JaxBackend()
    from .torch import TorchBackend

    return TorchBackend()
