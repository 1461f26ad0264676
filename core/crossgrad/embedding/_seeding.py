"""Making a guest's random draws a function of one seed."""

from __future__ import annotations

import contextlib
import contextvars
import random
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from .._kernel.errors import NotSupportedError, StateError
from .._training.layer import WrappedLayer
from .._training.snapshots import RandomSnapshot

Result = TypeVar("Result")

# Guests share their framework's global generators, and a host may call two guests at once.
_GENERATOR_LOCKS: dict[str, threading.RLock] = {}
MAX_WAIT_SECONDS = 10.0


class Seeding:
    """Decides some layers' draws for the length of a pass, and then puts their generators back.

    Args:
        layers: The layers to seed.
        seed: The seed.
        observe: Whether to find out what the pass does, instead of insisting that it can be repeated.

    Attributes:
        drew: With `observe`, whether the layers drew anything.
        hid_draws: With `observe`, whether one of them draws in a way that no seed decides.
    """

    def __init__(self, layers: Sequence[WrappedLayer], seed: int, *, observe: bool) -> None:
        self._layers = layers
        self._observe = observe
        self._seeds = random.Random(seed)
        self.drew = self.hid_draws = False

    def run(self, function: Callable[[], Result]) -> Result:
        """Call a function that runs the layers."""
        held = []
        token = _ACTIVE.set(self)
        try:
            for framework in sorted({layer.framework.name for layer in self._layers}):
                held.append(_lock_generators_of(framework))
            return self._run_seeded(function)
        finally:
            _ACTIVE.reset(token)
            for lock in held:
                lock.release()

    def _run_seeded(self, function: Callable[[], Result]) -> Result:
        before = RandomSnapshot(self._layers)
        try:
            for layer in self._layers:
                self._reseed(layer)
            start = RandomSnapshot(self._layers if self._observe else ())
            result = function()
            self.drew = self.drew or start.has_moved()
            return result
        finally:
            before.restore()

    def _reseed(self, layer: WrappedLayer) -> None:
        try:
            layer.hooks.reseed(layer.handle, self._seeds.getrandbits(31))
        except NotSupportedError:
            if not self._observe:
                raise
            self.hid_draws = True

    def next_seed(self) -> int:
        self.drew = True
        return self._seeds.getrandbits(31)


_ACTIVE: contextvars.ContextVar[Seeding | None] = contextvars.ContextVar("seeding", default=None)


def seed_from_enclosing_pass() -> int | None:
    """Return a new seed if this call is part of another guest's seeded pass, and None otherwise."""
    enclosing = _ACTIVE.get()
    return None if enclosing is None else enclosing.next_seed()


@contextlib.contextmanager
def holding_generators(layers: Iterable[WrappedLayer]) -> Iterator[None]:
    """Keep other threads' seeded passes waiting. Enter it before taking a layer's lock, as they do."""
    with contextlib.ExitStack() as locks:
        for framework in sorted({layer.framework.name for layer in layers}):
            locks.callback(_lock_generators_of(framework).release)
        yield


@contextlib.contextmanager
def refusing_draws(layers: Sequence[WrappedLayer], message: str, *, hidden_too: bool) -> Iterator[None]:
    """Raise after a block in which any of the layers has drawn random numbers."""
    with holding_generators(layers):
        before = RandomSnapshot(layers)
        yield
        has_drawn = before.has_moved()
        # Draws that move no generator show only when a layer refuses a seed.
        trial = Seeding(layers if hidden_too else (), 0, observe=True)
        trial.run(lambda: None)
    if has_drawn or trial.hid_draws:
        raise NotSupportedError(message)


def _lock_generators_of(framework: str) -> threading.RLock:
    lock = _GENERATOR_LOCKS.setdefault(framework, threading.RLock())
    # The wait is bounded because the holder may be waiting for this thread, through a layer embedded in it.
    if not lock.acquire(timeout=MAX_WAIT_SECONDS):
        raise StateError(
            f"another embedded model has held the random generators of {framework} for "
            f"{MAX_WAIT_SECONDS:g} s, and sharing them would give wrong random draws. Run the two training "
            "passes one after the other. If that model has this one embedded in it, wrap it with "
            "compile=False."
        )
    return lock
