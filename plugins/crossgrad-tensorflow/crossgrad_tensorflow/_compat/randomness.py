"""The state of Keras's seed generators, and the TensorFlow operations whose state is hidden."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from crossgrad.plugin import missing_api

from .graphs import operation_types
from .lookup import optional_api, private_attribute
from .storage import assign_all
from .tensors import cpu_tensor
from .variables import storage_of

# Nothing public marks an operation as random, so these are known by the start of their type's name.
_RANDOM_PREFIXES = ("Random", "TruncatedNormal", "Multinomial")

_SAMPLE_DRAWS: tuple[Callable[[], tf.Tensor], ...] = (
    lambda: tf.random.uniform([2]),
    lambda: tf.random.uniform([2], 0, 2, tf.int32),
    lambda: tf.random.normal([2]),
    lambda: tf.random.truncated_normal([2]),
    lambda: tf.random.categorical([[0.0, 0.0]], 1),
    lambda: tf.random.gamma([2], 1.0),
    lambda: tf.random.poisson([2], 1.0),
    lambda: tf.random.shuffle([0, 1]),
    lambda: tf.nn.dropout([1.0, 1.0], 0.5),
)


def hides_draws(graph: tf.Graph) -> bool:
    """Return whether a graph has random operations whose state cannot be read or set."""
    return any(kind.startswith(_RANDOM_PREFIXES) for kind in operation_types(graph))


@functools.cache
def recognizes_draws() -> bool:
    """Return whether `hides_draws` notices each of TensorFlow's usual ways to draw."""
    for draw in _SAMPLE_DRAWS:
        with tf.Graph().as_default() as graph:
            draw()
        if not hides_draws(graph):
            return False
    return True


def require_recognized_draws() -> None:
    if not recognizes_draws():
        name = f"random operations whose names start with one of {_RANDOM_PREFIXES}"
        raise missing_api(tf, name, "tell whether a traced model's draws can be repeated")


def seeding_epoch() -> object | None:
    """Return an object that each `keras.utils.set_random_seed` replaces, or None if there is no such thing.

    Nothing public tells that the same seed has been set again.
    """
    get_context = optional_api(tf, "tensorflow.python.eager.context.context")
    if get_context is None:
        return None
    context = get_context()
    return context if getattr(context, "_seed", 0) is None else getattr(context, "_rng", None)


def state_of(generator: Any) -> tf.Variable:
    """Return the variable that holds a Keras or TensorFlow generator's state. Keras does not document it."""
    return storage_of(private_attribute(keras, generator, "state", "save and restore random state"))


def restart_generator(generator: Any, seed: int) -> None:
    """Put a generator in the state that a new one with this seed has. Keras has no method for that."""
    if isinstance(generator, tf.random.Generator):
        with tf.init_scope():
            generator.reset_from_seed(seed)
        return
    state = state_of(generator)
    if state.shape != (2,) or not state.dtype.is_integer:
        raise missing_api(keras, "a SeedGenerator.state of two integers", "seed a model")
    assign_all([state], [cpu_tensor(np.array([seed, 0], state.dtype.as_numpy_dtype), state.dtype)])
