"""Checks of seeds and random state."""

from __future__ import annotations

import pickle
import random

import numpy as np
import pytest

from .. import seed
from .._kernel.convert import numpy_copies
from ._base import ModelKit, expect, expect_close, expect_same
from ._direct import Direct


class RandomChecks(ModelKit):
    def test_a_seed_decides_the_masks(self) -> None:
        self.require("dropout")
        self._require_hook("seed")
        if np.array_equal(Direct(self._dropout()).mask(), Direct(self._dropout()).mask()):
            pytest.skip("`dropout` brings a seed of its own")
        masks = []
        for value in (1, 1, 2):
            seed(value)
            masks.append(Direct(self._dropout()).mask())
        expect(np.array_equal(masks[0], masks[1]), "seed must seed every generator that dropout draws from")
        expect(not np.array_equal(masks[0], masks[2]), "seed must use its `value`")

    def test_random_state_repeats_the_next_draws(self) -> None:
        self.require("random_state")
        direct, other = Direct(self._dropout()), Direct(self._dropout())
        direct.mask()
        state = direct.hooks.get_random_state(direct.handle)
        expect(state, 'get_random_state gives nothing for dropout. Or add "random_state" to `lacks`')
        kept = numpy_copies(state)
        masks = [direct.mask(), direct.mask()]
        expect_same(state, kept, "get_random_state must return a copy")
        for each in (direct, direct, other):
            expect(
                each.hooks.set_random_state(each.handle, state) is True, "set_random_state must return True"
            )
            advice = "get_random_state and set_random_state must cover all that decides the next draws"
            expect(np.array_equal([each.mask(), each.mask()], masks), advice)

    def test_a_backward_pass_draws_nothing(self) -> None:
        self.require("random_state")
        direct, ones = Direct(self._dropout()), np.ones((8, 32), np.float32)
        _, waiting = direct.forward(ones)
        direct.mask()
        state = direct.hooks.get_random_state(direct.handle)
        direct.backward(waiting, ones)
        mask = direct.mask()
        direct.hooks.set_random_state(direct.handle, state)
        expect(np.array_equal(mask, direct.mask()), "backward must leave the random state as it found it")

    def test_random_state_is_no_variable(self) -> None:
        model = self._dropout().initialize(np.ones((8, 32), np.float32))
        before = model.get_state()
        Direct(model).mask()
        expect_same(model.get_state(), before, "get_variables must leave random state out of `state`")

    def test_reseeding_decides_the_masks_and_can_be_undone(self) -> None:
        self.require("random_state")
        direct = Direct(self._dropout())
        hooks, handle = direct.hooks, direct.handle
        if not {"seed", "reseed"} & hooks.implemented.keys():
            pytest.skip(f"{self.framework} has no `reseed` hook and no `seed` hook")
        direct.mask()
        state = hooks.get_random_state(handle)
        expected = direct.mask()
        hooks.set_random_state(handle, state)
        bystanders = pickle.dumps((random.getstate(), np.random.get_state()))
        masks = []
        for value in (1, 1, 2**31 - 1):
            hooks.reseed(handle, value)
            masks.append(direct.mask())
        advice = "reseed must make the next draws a function of `value` alone"
        expect(np.array_equal(masks[0], masks[1]) and not np.array_equal(masks[0], masks[2]), advice)
        hooks.set_random_state(handle, state)
        advice = "reseed must touch only what set_random_state puts back"
        if "reseed" in hooks.implemented:  # `seed` may well seed Python and NumPy too
            expect(pickle.dumps((random.getstate(), np.random.get_state())) == bystanders, advice)
        expect(np.array_equal(direct.mask(), expected), advice)

    def test_fixed_draws_keep_everything_and_are_counted(self) -> None:
        self._require_hook("fix_draws")
        direct, ones = Direct(self._dropout()), np.ones((8, 32), np.float32)
        direct.mask()
        context = direct.hooks.fix_draws(direct.handle)
        assert context is not None, "fix_draws must not decline a model with dropout"
        with context as drawn:
            (output,), _ = direct.forward(ones)
            expect_close(output, 2 * ones, "under fix_draws, dropout must keep every element and scale it")
            expect(drawn.count == ones.size, f"fix_draws counts {drawn.count} of {ones.size} draws")
        expect(not direct.mask().all(), "fix_draws must end with its context")
