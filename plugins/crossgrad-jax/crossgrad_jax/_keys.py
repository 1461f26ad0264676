"""Random keys for functions and modules that ask for one."""

import functools
import threading
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from crossgrad.plugin import NDArray

from ._arrays import is_key

_lock = threading.Lock()
_source = np.random.default_rng()


def reseed(value: int) -> None:
    global _source
    _source = np.random.default_rng(value)


def new_generator() -> np.random.Generator:
    with _lock:
        return _source.spawn(1)[0]


@functools.partial(jax.jit, keep_unused=True)  # which keeps the results on the streams' device
def restarted(streams: list[Any], seed: Any) -> list[Any]:
    """Return a module's keys and counts anew, as a function of the seed alone."""

    def restart(index: int, old: Any) -> Any:
        if not is_key(old):
            return jnp.zeros_like(old)
        key = jax.random.fold_in(jax.random.key(seed, impl=jax.random.key_impl(old)), index)
        return jax.random.split(key, old.shape)

    return [restart(index, old) for index, old in enumerate(streams)]


class KeyStream:
    """One model's keys, as Threefry key data: the stream's number and a count of training passes.

    Each model has its own, so that threads do not disturb each other. `cg.seed` restarts them all.
    """

    def __init__(self) -> None:
        self._source: np.random.Generator | None = None
        self._data = np.zeros(2, np.uint32)

    def peek(self) -> NDArray:
        if self._source is not _source:
            self.restore(np.array([new_generator().integers(2**32), 0]))
        return self._data

    def advance(self) -> None:
        self._data = self._data + np.array([0, 1], np.uint32)

    def restore(self, data: NDArray) -> None:
        self._source, self._data = _source, data.astype(np.uint32)
