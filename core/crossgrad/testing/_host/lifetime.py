"""Checks of what a host's layer keeps, frees and copies."""

from __future__ import annotations

import copy
import gc

from .._base import expect, expect_close
from . import guests
from .guest_frameworks import COPYING
from .kit import HostKit
from .trial import DY, Trial, X

# A traced host cannot know that a backward pass will never come, so it keeps the latest few passes.
MAY_KEEP = 2


class HostLifetimeChecks(HostKit):
    def test_residuals_do_not_pile_up(self) -> None:
        trial = Trial(self, guests.Dense())
        for _ in range(2 * MAY_KEEP):
            self.begin_update(trial.layer, self.array(X), True)[1](self.array(DY))
        for _ in range(2 * MAY_KEEP):
            self.begin_update(trial.layer, self.array(X), True)
        self.wait()
        if (kept := _count_residuals(trial.native)) > MAY_KEEP:
            gc.collect()  # it is slow beside a large framework, and seldom needed
            kept = _count_residuals(trial.native)
        expect(
            kept <= MAY_KEEP,
            f"the residuals of {kept} passes that were dropped are still alive. Only the host's graph may "
            "refer to a call, and the call must not refer to the outputs.",
        )

    def test_the_last_write_outlives_the_layer(self) -> None:
        trial = Trial(self, guests.Dense(), COPYING)
        trial.twin.params["bias"] = guests.Dense(seed=1).params["bias"]
        self.assign(trial.layer, "bias", self.array(trial.twin.params["bias"]))
        del trial.layer
        trial.expect_model(
            "the store must still read the variables after the layer has gone, so not through it"
        )

    def test_a_copy_trains_alone(self) -> None:
        self.require("copy")
        trial = Trial(self, guests.Dense(), COPYING)
        before, copied = trial.twin(False, X)[0], copy.deepcopy(trial.layer)
        trial.step(layer=copied)
        advice = (
            "a deep copy of the layer must have a copy of the `Guest`, linked to the copy's own variables"
        )
        expect_close(copied.model.predict(X), trial.twin(False, X)[0], advice)
        expect_close(self.predict(trial.layer, self.array(X)), before, advice)


def _count_residuals(native: guests.Layer) -> int:
    return sum(pullback() is not None for pullback in native.pullbacks)
