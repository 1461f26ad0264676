"""Gives each handle its seeds, and applies a `cg.seed` that comes after a model was wrapped."""

import itertools
import random
import weakref
from collections.abc import Iterable
from typing import Any

import keras

from crossgrad.keras_support import seed_at, was_made_without_seed

from .._compat import keras2
from .._compat.randomness import recognizes_draws, restart_generator
from .handle import TensorFlowHandle

_handles: weakref.WeakSet[TensorFlowHandle] = weakref.WeakSet()
_seeds = random.Random()
# The generators of the Keras layers that host models, oldest first.
_host_generators: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()


def register(handle: TensorFlowHandle) -> None:
    _handles.add(handle)


def register_host_generator(generator: Any) -> None:
    _host_generators[generator] = None


def next_seed() -> int:
    return _seeds.randrange(2**31)


def seed_all(value: int) -> None:
    """Restart the sequence of seeds. Each existing handle takes its seed when it is next used."""
    _seeds.seed(f"crossgrad-tensorflow {value}")  # the prefix sets it apart from Keras's own sequence
    for handle in list(_handles):
        handle.awaits_seed = True
    # A graph reads these without asking, so they cannot wait. The newest come first, so that their seeds
    # do not depend on which older layers are still alive.
    restart(reversed(list(_host_generators)), value)


def apply_pending_seed(handle: TensorFlowHandle) -> None:
    """Reseed the generators that the user gave no seed, if `cg.seed` has been called since the last use.

    Keras fixes a layer's seed when the layer is made. Doing this on use, and not in `seed_all`, makes the
    result depend on the order in which models run, and not on which others happen to be alive.
    """
    if not handle.awaits_seed:
        return
    parts = handle.parts()
    unseeded = [each for each in parts.generators.values() if was_made_without_seed(keras, each)]
    unseeded += [keras2.generator_of(drawer) for drawer in parts.drawers if not keras2.has_seed(drawer)]
    restart([handle.generator, *unseeded], next_seed())
    # TensorFlow's own random operations take their seeds when they are traced.
    if handle.hides_draws or (handle.traces and not recognizes_draws()):
        handle.forget_traces()
    handle.awaits_seed = False


def restart(generators: Iterable[Any], value: int, positions: Iterable[int] | None = None) -> None:
    """Give each generator a seed that depends only on `value` and its position, here or in `positions`."""
    for index, generator in zip(positions or itertools.count(), generators, strict=False):
        restart_generator(generator, seed_at(value, index))
