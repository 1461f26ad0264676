"""Checks of a host's forward and backward passes."""

from __future__ import annotations

from typing import Any

import numpy as np

from ... import chain, wrap
from ...plugin import to_numpy
from .._base import expect, expect_close, expecting
from . import guests
from .guest_frameworks import SHARING
from .kit import HostKit
from .trial import DY, IDS, OTHER_X, Trial, X, expect_array, expect_gradient, lookup_input

OUTPUT = "the layer must return the guest's output"
GRADIENTS = "the custom gradient must return what the call's `backward` gives, for inputs and weights alike"
OWN_CALL = "each pass must keep its own call for its own backward pass, and not store it on the layer"


class HostPassChecks(HostKit):
    def test_outputs_are_the_hosts_arrays_at_any_batch_size(self) -> None:
        trial = Trial(self, guests.Dense())
        expect(trial.layer.model is trial.model, "the layer must have `guest.model` as its `model`")
        for batch in (X, OTHER_X[:2]):
            output = trial.predict(batch, OUTPUT)
            kind = type(self.array(batch))
            expect(
                isinstance(output, kind),
                f"the output is a {type(output).__name__}, not a {kind.__name__}: use `guest.adopt`",
            )

    def test_gradients_reach_inputs_and_weights(self) -> None:
        Trial(self, guests.Dense()).begin_update(X, OUTPUT)(DY, GRADIENTS)

    def test_inference_mode_has_gradients_too(self) -> None:
        backward = Trial(self, guests.Centering()).begin_update(X, OUTPUT, train=False)
        backward(DY, "which gradients are wanted depends on what the host records, and not on its mode")

    def test_recording_does_not_switch_to_training_mode(self) -> None:
        trial = Trial(self, guests.Centering())
        trial.begin_update(X, OUTPUT, train=False)(DY, GRADIENTS)
        trial.expect_model(
            "a call in inference mode moved the state. Take `train` from the host's mode, and not from "
            "whether it records gradients."
        )

    def test_weights_get_gradients_when_no_input_has_one(self) -> None:
        advice = "record a call if any operand needs a gradient, also when only the weights do"
        Trial(self, guests.Embedding()).begin_update(IDS, OUTPUT)(DY, advice)

    def test_inputs_get_gradients_when_every_weight_is_frozen(self) -> None:
        native = guests.Dense()
        native.frozen = set(native.params)
        advice = "record a call if any operand needs a gradient, also when only the inputs do"
        Trial(self, native).begin_update(X, OUTPUT)(DY, advice)

    def test_each_mode_nests_its_output_in_its_own_way(self) -> None:
        trial = Trial(self, guests.Auxiliary())
        trial.predict(X, OUTPUT)
        trial.begin_update(X, OUTPUT)((DY, None), GRADIENTS)
        trial.predict(X, OUTPUT)

    def test_several_arguments_arrive_in_order(self) -> None:
        self.require("several_arguments")
        trial = Trial(self, guests.Difference())
        output = self.predict(trial.layer, self.array(X), self.array(DY))
        expect_close(output, X - 2 * DY, "give `guest.flatten` all the arguments of the call, in their order")

    def test_keyword_arguments_arrive(self) -> None:
        self.require("keyword_arguments")
        trial = Trial(self, guests.Difference())
        output = self.predict(trial.layer, self.array(X), b=self.array(DY))
        expect_close(output, X - 2 * DY, "give `guest.flatten` the keyword arguments of the call too")

    def test_a_plain_value_beside_arrays_arrives(self) -> None:
        self.require("plain_values")
        trial = Trial(self, guests.Difference())
        output = self.predict(trial.layer, (self.array(X), self.array(DY), 3.0))
        expect_close(
            output, X - 3 * DY, "pass on the structure that `guest.flatten` gives, with its plain values"
        )

    def test_nested_and_integer_values_keep_their_places(self) -> None:
        advice = "flatten the arguments, and give each array that is no integer its own gradient"
        backward = Trial(self, guests.Lookup()).begin_update(lookup_input(), OUTPUT)
        backward({"next": None, "rows": DY, "scaled": (2 * DY, np.array(0.5, np.float32))}, advice)

    def test_outputs_keep_their_dtypes(self) -> None:
        trial = Trial(self, guests.Lookup())
        output, _ = self.begin_update(trial.layer, trial.in_host(lookup_input()), True)
        found = [to_numpy(output[key]).dtype.name for key in ("next", "rows")]
        expect(
            found == ["int32", "float32"],
            f"an int32 and a float32 output came back as {found}: do not cast them to the host's default",
        )

    def test_an_output_without_a_gradient_adds_nothing(self) -> None:
        backward = Trial(self, guests.Lookup()).begin_update(lookup_input(), OUTPUT)
        advice = "give `backward` None or zeros for an output that the loss does not use"
        backward({"next": None, "rows": None, "scaled": (DY, None)}, advice)

    def test_an_unused_weight_gets_no_gradient_at_all(self) -> None:
        self.require("absent_gradients")
        backward = Trial(self, guests.Lookup()).begin_update(lookup_input(), OUTPUT)
        _, grads = backward({"next": None, "rows": DY, "scaled": (None, None)}, GRADIENTS)
        for name in ("spare", "scale"):
            expect(
                grads.get(name) is None,
                f"the loss does not use {name!r}, and weight decay would move it on a gradient of zeros. "
                "Pass None on, both to `backward` and from it, or list 'absent_gradients' in `lacks`.",
            )

    def test_float64_keeps_its_digits(self) -> None:
        self.require("float64")
        self._check_dtype(np.float64, 1e-12, "outputs and gradients must keep the dtype that the guest gives")

    def test_complex_gradients_follow_the_hosts_convention(self) -> None:
        self.require("complex")
        advice = (
            "crossgrad's complex gradients are torch's. If the host's are their conjugates, convert both ways"
        )
        self._check_dtype(np.complex64, 1e-5, advice)

    def _check_dtype(self, dtype: Any, tolerance: float, advice: str) -> None:
        trial = Trial(self, guests.Dense(dtype))
        trial.tolerance = tolerance
        x, dy = (guests.values(*X.shape, seed=seed, dtype=dtype) for seed in (1, 2))
        trial.begin_update(x, advice)(dy, advice)

    def test_outputs_do_not_share_the_guests_buffers(self) -> None:
        trial = Trial(self, guests.Recycling(X))
        outputs = trial.predict(X, OUTPUT), self.begin_update(trial.layer, self.array(DY), True)[0]
        trial.predict(OTHER_X, OUTPUT)
        for output, x in zip(outputs, (X, DY), strict=True):
            expect_close(output, 2 * x, "a later pass has overwritten an output: copy it with `guest.adopt`")

    def test_gradients_do_not_share_the_guests_buffers(self) -> None:
        layer = Trial(self, guests.Recycling(X)).layer
        first, _ = self.begin_update(layer, self.array(X), True)[1](self.array(DY))
        to_numpy(self.begin_update(layer, self.array(X), True)[1](self.array(X))[0])  # this waits for it
        expect_close(first, 2 * DY, "a later pass has overwritten a gradient: copy it with `guest.adopt`")

    def test_waiting_passes_get_their_own_gradients_in_any_order(self) -> None:
        trial = Trial(self, guests.Dense())
        waiting = [trial.begin_update(factor * X, OUTPUT) for factor in (1, -2, 3, 0.5)]
        for index in (1, 0, 3, 2):
            waiting[index](DY, OWN_CALL)

    def test_a_layer_that_a_model_uses_twice_gets_the_sum_of_its_gradients(self) -> None:
        model, twin = wrap(guests.Dense(), framework=SHARING), guests.Dense()
        hidden, first = twin(True, X)
        (of_hidden,), later = twin(True, hidden)[1]([DY])
        (of_input,), earlier = first([of_hidden])
        layer = self.embed(chain(model, model))
        dX, grads = self.begin_update(layer, self.array(X), True)[1](self.array(DY))
        expect_close(dX, of_input, GRADIENTS)
        for name in earlier:
            advice = (
                "name variables as the guest does, and give each the one gradient that `backward` has for it"
            )
            expect_gradient(grads.get(f"0.{name}"), earlier[name] + later[name], advice)

    def test_the_guest_runs_once_for_each_call_in_the_hosts_mode(self) -> None:
        trial = Trial(self, guests.Dense())
        trial.begin_update(X, OUTPUT)(DY, GRADIENTS)
        trial.predict(X, OUTPUT)
        modes = trial.native.modes
        expect(
            modes == [True, False],
            f"a training call, its gradient and an inference call ran the guest in the modes {modes}. "
            "Pass on the host's mode, and record the pass so that `backward` need not replay it.",
        )

    def test_state_moves_once_for_each_training_call(self) -> None:
        advice = "the state must move once in each training call, in no other, and reach the next call"
        trial = Trial(self, guests.Centering())
        for batch in (X, OTHER_X):
            trial.begin_update(batch, advice)(DY, advice)
            trial.predict(X, advice)
        trial.expect_host(advice)
        trial.expect_model(advice)

    def test_state_moves_without_a_backward_pass(self) -> None:
        advice = "take the new state when a training call returns, since no backward pass may follow"
        trial = Trial(self, guests.Centering())
        for batch in (X, OTHER_X):
            trial.begin_update(batch, advice)
        trial.expect_host(advice)

    def test_a_second_backward_pass_sees_the_first_state_and_moves_nothing(self) -> None:
        self.require("second_backward")
        advice = "a second gradient replays the pass: give `backward` the inputs and values of that pass"
        trial = Trial(self, guests.Centering())
        backward = trial.begin_update(X, OUTPUT)
        backward(DY, GRADIENTS)
        backward(OTHER_X, advice)
        trial.expect_model(advice)

    def test_a_backward_pass_after_a_step_is_right_or_refused(self) -> None:
        trial = Trial(self, guests.Dense())
        backward = trial.begin_update(X, OUTPUT)
        trial.step(OTHER_X)
        try:
            backward(DY, "a gradient must use the weights of its own forward pass, or raise")
        except self.refusals:
            return

    def test_an_error_in_the_forward_pass_keeps_its_message(self) -> None:
        self._check_error("forward")

    def test_an_error_in_the_backward_pass_keeps_its_message(self) -> None:
        self.require("backward_errors")
        self._check_error("backward")

    def _check_error(self, where: str) -> None:
        advice = f"let an exception of the guest's {where} pass reach the caller, with its message"
        native = guests.Failing()
        trial = Trial(self, native)
        native.fails_in = where
        with expecting(Exception, advice) as caught:
            dX, _ = self.begin_update(trial.layer, self.array(X), True)[1](self.array(DY))
            to_numpy(dX)  # a host may compute in the background
        expect(native.message in str(caught[0]), f"{advice}\nGot {caught[0]!r}.")
        native.fails_in = None
        trial.begin_update(X, "the layer must work again after an error")(DY, GRADIENTS)

    def test_a_pure_call_uses_the_given_weights_and_leaves_the_model_alone(self) -> None:
        self.require("pure_calls")
        trial, scale = Trial(self, guests.Centering()), guests.Centering(seed=5).params["scale"]
        output = self.train_on(trial.layer, *trial.in_host(({"scale": scale}, trial.twin.state, X)))
        expected = scale * (X - trial.twin.state["mean"])
        expect_array(output, expected, "a pure host must run the guest on the weights that a call is given")
        trial.expect_native(
            "a pure call must not change the model: use `PureLayer`, or a `Site` that restores"
        )

    def test_a_pure_call_uses_the_given_state(self) -> None:
        self.require("pure_calls")
        trial, other = Trial(self, guests.Centering()), guests.Centering(seed=5)
        output = self.train_on(trial.layer, *trial.in_host((other.params, other.state, X)))
        advice = "a pure host must run the guest on the state that a call is given, and not on the model's"
        expect_array(output, other(True, X)[0], advice)
