"""Seeding, and the random state behind a model's draws."""

import weakref
from collections.abc import Iterable, Mapping

import keras
import numpy as np

from crossgrad import ShapeError
from crossgrad.keras_support import first_alike, seed_at, was_made_without_seed
from crossgrad.plugin import Handle, NDArray, hookimpl, to_numpy

from ._arrays import on_device
from ._backend import HOOKS, NAME, backend
from ._compat import state_of
from ._handle import KerasHandle
from ._seeds import current_seeds, restart_seeds

# On torch, Keras's unseeded dropout draws from torch's own generator. These names in a checkpoint are its.
_BACKENDS_OWN = f"{NAME}:"

# The generators of the Keras layers that host models, oldest first.
HOST_GENERATORS: weakref.WeakKeyDictionary[keras.random.SeedGenerator, None] = weakref.WeakKeyDictionary()


def _set_state(generator: keras.random.SeedGenerator, values: NDArray, device: str | None) -> None:
    state = state_of(generator)
    backend().swap(state, on_device(values.astype(state.dtype), device))


def _restart(
    generators: Iterable[keras.random.SeedGenerator], positions: Iterable[int], value: int, device: str | None
) -> None:
    for generator, position in zip(generators, positions, strict=True):
        _set_state(generator, np.array([seed_at(value, position), 0]), device)


def alike_generators(handle: KerasHandle) -> list[int]:
    """Return for each of the handle's generators the position of the first with the same state."""
    return first_alike([to_numpy(state_of(each)).tobytes() for each in handle.generators().values()])


def apply_pending_seed(handle: KerasHandle) -> None:
    """Reseed the generators that the user gave no seed, if `cg.seed` has been called since the last use.

    Doing this on use makes the result depend on the order in which models run, and not on which others
    happen to be alive.
    """
    if handle.seeds is not current_seeds():
        unseeded = [each for each in handle.parts().generators.values() if was_made_without_seed(keras, each)]
        generators, handle.seeds = [handle.generator, *unseeded], current_seeds()
        _restart(generators, range(len(generators)), handle.seeds.randrange(2**31), handle.device())


def _backends_generator(handle: KerasHandle) -> Handle:
    """Return a handle through which the back end's plugin reaches its generator for the model's device."""
    if handle.stand_in is None:  # JAX gives each new handle another key, which would look like a draw
        handle.stand_in = HOOKS.adapt(lambda: None, None, False)
    assert handle.stand_in is not None
    HOOKS.to_device(handle.stand_in, handle.device())
    return handle.stand_in


@hookimpl
def seed(value: int) -> bool:
    if NAME != "tensorflow":  # that plugin seeds Keras itself
        keras.utils.set_random_seed(value)
        restart_seeds(value)
        # The newest come first, so that their seeds do not depend on which older layers are still alive.
        hosts = list(HOST_GENERATORS)[::-1]
        _restart(hosts, range(len(hosts)), value, device=None)
    return True


@hookimpl
def reseed(handle: KerasHandle, value: int) -> bool:
    handle.seeds = current_seeds()
    _restart(handle.generators().values(), alike_generators(handle), value, handle.device())
    HOOKS.reseed(_backends_generator(handle), value)
    return True


@hookimpl
def get_random_state(handle: KerasHandle) -> dict[str, NDArray]:
    apply_pending_seed(handle)
    own = {name: np.array(to_numpy(state_of(each))) for name, each in handle.generators().items()}
    backends = HOOKS.get_random_state(_backends_generator(handle))
    return own | {_BACKENDS_OWN + name: value for name, value in backends.items()}


@hookimpl
def set_random_state(handle: KerasHandle, state: Mapping[str, NDArray]) -> bool:
    handle.seeds = current_seeds()
    generators = {name: generator for name, generator in handle.generators().items() if name in state}
    for name in generators:
        if state[name].shape != (2,):
            raise ShapeError(f"the random state {name!r} has shape (2,), and not {state[name].shape}")
    for name, generator in generators.items():
        _set_state(generator, state[name], handle.device())
    backends = {
        name.removeprefix(_BACKENDS_OWN): state[name] for name in state if name.startswith(_BACKENDS_OWN)
    }
    if backends:
        HOOKS.set_random_state(_backends_generator(handle), backends)
    return True
