"""Checks of a host's second derivatives."""

from __future__ import annotations

from ... import Linear
from .._base import expect_close
from . import guests
from .kit import HostKit
from .trial import Trial, X


class HostDerivativeChecks(HostKit):
    def test_a_second_derivative_is_right_or_refused(self) -> None:
        self.require("nested_gradients")
        trial = Trial(self, guests.Dense())
        weight, gain = trial.twin.params["weight"], trial.twin.params["gain"]
        hidden = trial.twin(False, X)[0] / gain
        slope = gain * (1 - hidden**2)
        expected = (slope - 2 * hidden * slope * (X @ weight)) @ weight.T
        try:
            # With a linear loss, the second derivative comes through the guest's inputs alone.
            found = self.second_derivative(trial.layer, self.array(X), lambda y: y)
        except self.refusals:
            return
        advice = (
            "the host took the guest's gradient for a constant, and so gave a wrong second derivative. "
            "Raise `NotSupportedError` when the backward pass is differentiated, or use a `GuestFunction`."
        )
        expect_close(found, expected, advice)

    def test_a_second_derivative_through_the_loss_is_right(self) -> None:
        self.require("nested_gradients", "higher_derivatives")
        model, params = Linear(guests.WIDTH, n_in=guests.WIDTH), guests.Dense().params
        weight, bias = params["weight"], params["bias"]
        model.set_params({"weight": weight.T, "bias": bias})
        found = self.second_derivative(self.embed(model), self.array(X), lambda y: y * y)
        advice = (
            "differentiate the backward pass with a `GuestFunction`, or list 'higher_derivatives' in `lacks`"
        )
        expect_close(found, (4 * X @ weight + 2 * bias) @ weight.T, advice)
