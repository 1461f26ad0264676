"""Checks of the losses that a layer adds itself."""

from __future__ import annotations

import numpy as np
import pytest

from .. import chain
from ._base import ModelKit, expect, expect_close, sample
from ._direct import Direct


class OwnLossChecks(ModelKit):
    def test_an_own_loss_follows_the_loss_scale(self) -> None:
        self.require("own_losses")
        weight, X, dY = (sample(2, 3, seed=seed) for seed in range(3))
        direct = Direct(self.wrap(self.regularized(weight.copy())))
        advice = "backward must add the gradient of the layer's own loss, times `loss_scale`, which may be 0"
        for scale in (1.0, 8.0, 0.0):
            (grad,) = direct.gradients(X, dY, loss_scale=scale)[1].values()
            expect_close(grad, X * dY + 2 * scale * weight, advice)
        grads = list(direct.gradients(X, None)[1].values()) or [None]
        expect_close(grads[0], 2 * weight, "backward must add an own loss also when all `grads` are None")
        _, residuals = direct.forward(X)
        for _ in range(2 if getattr(residuals, "is_reusable", False) else 1):
            (grad,) = direct.backward(residuals, dY)[1].values()
            advice = "backward must add an own loss in each call on residuals that say `is_reusable`"
            expect_close(grad, X * dY + 2 * weight, advice)

    def test_an_own_loss_is_reported(self) -> None:
        self.require("own_losses")
        weight = sample(2, 3)
        direct, plain = Direct(self.wrap(self.regularized(weight.copy()))), Direct(self._dense().model)
        if direct.handle.hides_losses:
            pytest.skip("the handle says that it `hides_losses`")
        loss = direct.hooks.own_loss(direct.handle, direct.forward(sample(2, 3, seed=1))[1])
        expect_close(
            loss, np.sum(weight**2), "own_loss must give the sum of what backward adds, as a 0-d array"
        )
        no_loss = plain.hooks.own_loss(plain.handle, plain.forward(sample(5, 4))[1])
        expect(no_loss is None, "own_loss must decline for a layer that adds none")

    def test_a_regularizer_counts_once_in_a_pass(self) -> None:
        self.require("own_losses")
        weight = sample(2, 3)
        layer = self.wrap(self.regularized(weight.copy()))
        chain(layer, layer).begin_update(sample(2, 3, seed=1))[1](np.zeros((2, 3)))
        (grad,) = layer.get_grads().values()
        expect_close(grad, 2 * weight, "forward must ask `counts_now` before it adds a loss on weights alone")
