"""The generator from which a layer on JAX takes the keys of its guest's draws."""

import random

import keras

from crossgrad.keras_support import seed_at

from .._compat import calls_since_seeding
from .._random import HOST_GENERATORS


def make_generator() -> keras.random.SeedGenerator:
    """Return a generator whose seed depends on Python's generator, without moving that.

    Keras seeds its initializers and dropout layers from there. Moving it for a guest that may never draw
    would change all the layers that are made afterwards.
    """
    preview = random.Random(0)
    preview.setstate(random.getstate())
    # Layers made one after the other see the same state, and must still get different masks.
    seed = seed_at(preview.getrandbits(64), calls_since_seeding())
    generator = keras.random.SeedGenerator(seed, name="seed_generator")
    HOST_GENERATORS[generator] = None
    return generator
