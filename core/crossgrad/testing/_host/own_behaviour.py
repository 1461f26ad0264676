"""Checks of what a guest does by itself: random draws, losses, constraints and writes to its weights."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
import pytest

from ... import CrossgradWarning
from ...plugin import NDArray, to_numpy
from .._base import expect, expect_close
from . import guests
from .guest_frameworks import COPYING
from .kit import HostKit
from .trial import DY, OTHER_X, Trial, X, expect_array

# Two independent masks of this size are never equal by chance.
ONES = np.ones((64, guests.WIDTH), np.float32)


class HostOwnBehaviourChecks(HostKit):
    def test_dropout_has_one_mask_for_both_passes_and_none_in_inference(self) -> None:
        trial = Trial(self, guests.Dropout())
        mask, backprop = self.begin_update(trial.layer, self.array(ONES), True)
        expect(set(to_numpy(mask).flat) == {0, 2}, "a training call must run the guest with `train=True`")
        advice = "a gradient must see the mask of its own forward pass: use that pass's call, and its seed"
        for _ in range(1 if "second_backward" in self.lacks else 2):
            expect_close(backprop(self.array(ONES))[0], to_numpy(mask), advice)
        trial.predict(ONES, "an inference call must run the guest with `train=False`")

    def test_the_hosts_seed_alone_decides_the_masks(self) -> None:
        first, second = self._masks(seed=0, guests_own_key=1)
        expect((first != second).any(), "two training calls drew one mask: take a new seed for each")
        advice = "the masks must follow the host's seed: give each training call a seed from its generator"
        expect_close(self._masks(seed=0, guests_own_key=2), np.array([first, second]), advice)
        expect((first != self._masks(seed=1, guests_own_key=1)[0]).any(), advice)

    def _masks(self, *, seed: int, guests_own_key: int) -> NDArray:
        native = guests.Dropout()
        native.key = guests_own_key
        self.seed(seed)
        layer = Trial(self, native).layer
        return np.array([to_numpy(self.begin_update(layer, self.array(ONES), True)[0]) for _ in range(2)])

    def test_a_guest_that_draws_nothing_leaves_the_hosts_generator_alone(self) -> None:
        self.require("generator")
        self.seed(0)
        expected = np.array(to_numpy(self.draw()))
        self.seed(0)
        Trial(self, guests.Dense()).step()
        advice = "move the host's generator only if the call's `drew_foreign_numbers()` is true"
        expect_close(self.draw(), expected, advice)

    def test_own_losses_are_added_in_full_with_one_warning(self) -> None:
        trial = Trial(self, guests.Regularized())
        expected = trial.twin(True, X)[1]([DY])[1]["weight"] + trial.twin.params["weight"]
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            for _ in range(2):
                _, grads = self.begin_update(trial.layer, self.array(X), True)[1](self.array(DY))
                advice = "by default a training pass adds the guest's own losses: leave `add_losses` as it is"
                expect_close(grads.get("weight"), expected, advice)
        count = sum(each.category is CrossgradWarning for each in warned)
        expect(
            count == 1, f"the layer warned {count} times of its own losses, not once: keep its one `Guest`"
        )

    @pytest.mark.filterwarnings("ignore::crossgrad.CrossgradWarning")
    def test_own_losses_count_once_for_several_outputs(self) -> None:
        trial = Trial(self, guests.Forked())
        expected = trial.twin(True, X)[1]([DY, X])[1]["weight"] + trial.twin.params["weight"]
        _, grads = self.begin_update(trial.layer, self.array(X), True)[1](trial.in_host((DY, X)))
        advice = "each `backward` adds the guest's own losses: call it once, with every output's gradient"
        expect_close(grads.get("weight"), expected, advice)

    def test_own_losses_count_as_much_as_the_user_says(self) -> None:
        self.add_losses = False
        trial = Trial(self, guests.Regularized(), add_losses=False)
        weight, (expected, pullback) = trial.twin.params["weight"], trial.twin(True, X)
        advice = "with `add_losses=False` the guest returns `(Y, losses)`: give the user both, with gradients"
        for factor in (0.0, 64.0):
            (output, losses), backprop = self.begin_update(trial.layer, self.array(X), True)
            expect_close(output, expected, advice)
            expect(len(losses) == 1, f"{advice}\nGot {len(losses)} losses, expected their sum alone.")
            expect_array(losses[0], np.asarray((weight**2).sum() / 2), advice)
            factors: list[Any] = [self.array(np.full_like(to_numpy(losses[0]), factor))]
            _, grads = backprop((self.array(DY), factors))
            expect_close(grads.get("weight"), pullback([DY])[1]["weight"] + factor * weight, advice)

    def test_a_constraint_follows_each_step(self) -> None:
        trial = Trial(self, guests.Constrained(), COPYING)
        advice = (
            "after each step of the host's optimizer, call `guest.sync()` and then `guest.constrain(names)`"
        )
        for batch in (X, OTHER_X):
            trial.step(batch)
            trial.expect_native(advice)
        trial.expect_host(advice)

    def test_what_a_guest_writes_to_its_weight_reaches_the_host(self) -> None:
        trial = Trial(self, guests.Clipping(), COPYING)
        for batch in (X, OTHER_X):
            trial.step(batch)
        trial.expect_host(
            "the guest wrote to its weight while it ran, and the step did not start from there. Let the "
            "store `write` to the variable, or in a pure host carry the write in the new state."
        )
