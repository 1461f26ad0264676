"""The generator from which a layer on JAX takes the keys of its guest's draws."""

import itertools
import random
import weakref
from collections.abc import Iterator

import keras

from crossgrad.keras_support import global_seed_generator, seed_at

from .._compat import set_global_seed_generator
from .._random import HOST_GENERATORS

# `keras.utils.set_random_seed` drops Keras's global generator, which so starts the count again.
_COUNTS: weakref.WeakKeyDictionary[keras.random.SeedGenerator, Iterator[int]] = weakref.WeakKeyDictionary()


def make_generator() -> keras.random.SeedGenerator:
    """Return a generator whose seed depends on Python's generator, without moving that.

    Keras seeds its initializers and dropout layers from there. Moving it for a guest that may never draw
    would change all the layers that are made afterwards.
    """
    preview = random.Random(0)
    preview.setstate(random.getstate())
    if global_seed_generator(keras) is None:
        set_global_seed_generator(keras.random.SeedGenerator(preview.getrandbits(31)))
    count = next(_COUNTS.setdefault(global_seed_generator(keras), itertools.count()))
    generator = keras.random.SeedGenerator(seed_at(preview.getrandbits(64), count), name="seed_generator")
    HOST_GENERATORS[generator] = None
    return generator
