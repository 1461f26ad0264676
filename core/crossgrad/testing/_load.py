"""Checks under load: threads, and memory over many steps."""

from __future__ import annotations

import gc
import itertools
import mmap
import sys
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from .. import Adam, Model, chain
from ..plugin import NDArray
from ._base import ModelKit, expect, expect_close, sample, step
from ._direct import Direct
from ._modes import snapshot

THREADS = 8
_ROUND = 30  # steps between two counts of objects
_MIN_ROUNDS = 5
_KEEP_NOTHING = (
    "forward must keep a pass's arrays in the residuals that it returns, never on the handle or in a cache"
)


def _resident_bytes() -> int:
    statm = Path("/proc/self/statm")
    if statm.exists():
        return int(statm.read_text().split()[1]) * mmap.PAGESIZE
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    pytest.skip(f"the kit cannot read a process's memory on {sys.platform}")


def _python_blocks() -> int:
    """Count what Python has allocated. Every array takes a block, wherever its data lies."""
    # The cache of attribute lookups takes thousands of steps to fill with the names that C code asks for.
    if sys.version_info >= (3, 13):
        sys._clear_internal_caches()
    else:
        sys._clear_type_cache()
    return sys.getallocatedblocks()


def _steady_growth(
    measure: Callable[[], int], run_round: Callable[[], None], rounds: int, allowed: float
) -> int | None:
    """Return the least that any round adds to the measure, or None as soon as one adds no more than allowed.

    A leak adds to it in every round, while caches and memory pools stop once they are full.
    """
    readings = []
    for _ in range(rounds + 1):
        run_round()
        gc.collect()
        readings.append(measure())
        if len(readings) > 1 and readings[-1] - readings[-2] <= allowed:
            return None
    return min(after - before for before, after in itertools.pairwise(readings))


def _every_kind_of_pass(model: Model, optimizer: Adam, X: NDArray) -> None:
    model.predict(X)
    model.begin_update(X)  # a dropped backprop
    step(model, optimizer, X)


class LoadChecks(ModelKit):
    memory_steps = 2000  # how long to wait for the count of objects to level off

    def test_threads_may_share_a_model_to_predict(self) -> None:
        self.require("threads")
        dense = self._dense()
        model = dense.model if "dropout" in self.lacks else chain(dense.model, self._dropout())
        batches = [sample(5, 4, seed=seed) for seed in range(25 * THREADS)]
        before = snapshot(self.modes(dense.model))
        with ThreadPoolExecutor(THREADS) as pool:
            for X, Y in zip(batches, pool.map(model.predict, batches), strict=True):
                expect_close(Y, dense.output(X), "threads disturb each other in forward")
        expect(
            self.modes(dense.model) == before,
            "threads left a mode changed: forward must keep it for each thread",
        )

    def test_threads_may_each_train_a_model(self) -> None:
        self.require("threads")

        def train(model: Model) -> Model:
            optimizer = Adam(0.05)
            for t in range(10):
                step(model, optimizer, sample(5, 4, seed=t))
            return model

        alone = [train(self._dense(seed=seed).model).get_params() for seed in range(2)]
        models = [self._dense(seed=index % 2).model for index in range(THREADS)]
        with ThreadPoolExecutor(THREADS) as pool:
            for index, model in enumerate(pool.map(train, models)):
                for name, value in model.get_params().items():
                    expect_close(
                        value, alone[index % 2][name], "forward or backward shares state between threads"
                    )

    def test_a_dropped_pass_is_freed(self) -> None:
        direct = Direct(self._dense().model)
        for runs_backward in (False, True):
            (output,), residuals = direct.forward(sample(5, 4))
            if runs_backward:
                direct.backward(residuals, sample(5, 3))
            try:
                watched = weakref.ref(output)
            except TypeError:
                pytest.skip(f"the arrays of {self.framework} take no weak references")
            del output, residuals
            if watched() is not None:
                gc.collect()
            expect(watched() is None, f"an output outlives its pass: {_KEEP_NOTHING}")

    def test_memory_stays_flat(self) -> None:
        model = self._dense().model
        if "batch_norm" not in self.lacks:  # state that stays on the tape holds on to every pass
            model = chain(model, self._batch_norm(3))
        # New inputs and learning rates show a cache that is keyed by their values.
        optimizer, seeds = Adam(lambda t: 1 / (1000 + t)), itertools.count()

        def run_round() -> None:
            for _ in range(_ROUND):
                _every_kind_of_pass(model, optimizer, sample(5, 4, seed=next(seeds)))

        rounds = max(self.memory_steps // _ROUND, _MIN_ROUNDS)
        leaked = _steady_growth(_python_blocks, run_round, rounds, allowed=_ROUND / 2)
        expect(leaked is None, f"{leaked} objects pile up in every {_ROUND} steps: {_KEEP_NOTHING}")

    def test_memory_outside_python_stays_flat(self) -> None:
        model, optimizer, X = self._dense(8, 64).model, Adam(), sample(4096, 8)
        steps, output_bytes = 8, model.predict(X).nbytes

        def run_round() -> None:
            for _ in range(steps):
                _every_kind_of_pass(model, optimizer, X)

        leaked = _steady_growth(_resident_bytes, run_round, rounds=12, allowed=steps * output_bytes / 2)
        expect(leaked is None, f"memory grows by {leaked} bytes in every {steps} steps: {_KEEP_NOTHING}")
