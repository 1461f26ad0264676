"""Seeding, saving and restoring a model's keys: those it is handed, and a module's own streams."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from crossgrad import NotSupportedError
from crossgrad.plugin import NDArray, hookimpl

from ._arrays import is_key
from ._compat.jax import outside_traces
from ._handle.base import JaxHandle
from ._handle.keys import seed_source


# Keeping the unused arguments keeps the results on the streams' device.
@functools.partial(jax.jit, keep_unused=True, static_argnums=2)
def _restarted(streams: list[Any], seed: Any, positions: tuple[int, ...]) -> list[Any]:
    """Return a module's keys and counts anew, as a function of the seed alone."""

    def restart(index: int, old: Any) -> Any:
        if not is_key(old):
            return jnp.zeros_like(old)
        key = jax.random.fold_in(jax.random.key(seed, impl=jax.random.key_impl(old)), index)
        return jax.random.split(key, old.shape)

    return [restart(index, old) for index, old in zip(positions, streams, strict=True)]


def _first_alike(handle: JaxHandle) -> tuple[int, ...]:
    """Return for each stream the first that would draw alike, as for an image and its mask."""
    data = {name: handle.stream_data.to_numpy(name, old).tobytes() for name, old in handle.streams.items()}
    with_counts = [(own, data.get(name.removesuffix("key") + "count")) for name, own in data.items()]
    return tuple(map(with_counts.index, with_counts))


@hookimpl
def seed(value: int) -> bool:
    seed_source(value)
    return True


@hookimpl
def reseed(handle: JaxHandle, value: int) -> bool:
    handle.refresh()
    handle.keys.restore(np.array([value, 0]))
    if handle.streams:
        with outside_traces():
            fresh = _restarted(list(handle.streams.values()), np.uint32(value), _first_alike(handle))
        handle.restart_streams(dict(zip(handle.streams, fresh, strict=True)))
    # This comes last, since a host may go on after the error, and must then get new masks from the rest.
    if handle.hides_draws:
        raise NotSupportedError(
            "it draws from cg.get_ops without a seed inside jax.jit, jax.lax.scan or the like, where its key "
            "does not reach, so its draws cannot be repeated. Use ops.function and ops.scan, or take a `key`."
        )
    return True


@hookimpl
def get_random_state(handle: JaxHandle) -> dict[str, NDArray]:
    handle.refresh()
    read = handle.stream_data.to_numpy
    state = {f"streams.{name}": read(name, array) for name, array in handle.streams.items()}
    return state | {"key": handle.keys.peek().copy()}


@hookimpl
def set_random_state(handle: JaxHandle, state: Mapping[str, NDArray]) -> bool:
    handle.refresh()
    streams = {}
    for name, old in handle.streams.items():
        if (data := state.get(f"streams.{name}")) is not None:
            device = handle.placement().device
            streams[name] = handle.stream_data.from_numpy(name, data, like=old, device=device)
    if streams:
        handle.write(streams)
    if "key" in state:
        handle.keys.restore(state["key"])
    return True
