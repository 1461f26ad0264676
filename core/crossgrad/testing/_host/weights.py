"""Checks that a host trains the guest's weights, and that both sides stay equal."""

from __future__ import annotations

import tempfile
from pathlib import Path

from ... import SGD, Linear, StateError
from .._base import expect, expect_close, sample
from . import guests
from .guest_frameworks import COPYING
from .kit import HostKit
from .passes import OUTPUT
from .trial import DY, LR, OTHER_X, STORAGES, Trial, X

STEPS = "steps of the host's optimizer must give what plain SGD gives on the guest alone"
LINK = "keep the host's variables and the guest's equal with `guest.link`"


class HostWeightChecks(HostKit):
    def test_variables_are_named_as_in_the_model(self) -> None:
        advice = (
            "the host must list each weight and the state, with the names and values of `guest.variables()`"
        )
        Trial(self, guests.Centering()).expect_host(advice)

    def test_a_tied_weight_is_one_variable(self) -> None:
        trial = Trial(self, guests.Tied())
        trial.expect_host("list a tied weight once, and not under `guest.aliases` too")
        trial.step()
        trial.expect_native(f"{STEPS}, also where a weight is tied or unused")

    def test_steps_equal_plain_sgd_and_reach_the_native_object_at_once(self) -> None:
        for storage in STORAGES:
            trial = Trial(self, guests.Dense(), storage)
            for batch in (X, OTHER_X, X):
                trial.step(batch)
                trial.expect_native("users read the native object directly: call `guest.sync()` after a step")
            trial.expect_host(STEPS)

    def test_a_frozen_weight_stays(self) -> None:
        advice = "the weights in `guest.frozen` must get no gradient, and no step may move them"
        native = guests.Dense()
        native.frozen = {"bias"}
        trial = Trial(self, native)
        trial.begin_update(X, OUTPUT)(DY, advice)
        trial.step()
        trial.expect_host(advice)

    def test_a_write_to_the_native_object_reaches_the_host(self) -> None:
        for storage in STORAGES:
            trial = Trial(self, guests.Dense(), storage)
            trial.predict(X, OUTPUT)
            # Two swapped rows leave every sum and norm as it was.
            for each in (trial.native, trial.twin):
                each.params["weight"][[0, 1]] = each.params["weight"][[1, 0]]
            trial.predict(X, f"a write to the native object was lost: {LINK}")
            trial.expect_host(f"a write to the native object did not reach the host's variable: {LINK}")

    def test_the_models_own_calls_reach_the_host(self) -> None:
        trial = Trial(self, guests.Dense())
        trial.step()
        trial.twin = guests.Dense(seed=1)
        trial.model.set_params(trial.twin.params)
        trial.step()
        trial.expect_host(f"the step after `model.set_params` did not start from its values: {LINK}")
        advice = f"the layer must follow the model's own `use_params`, `from_bytes` and steps: {LINK}"
        before, trial.twin = trial.twin, guests.Dense(seed=2)
        with trial.model.use_params(trial.twin.params):
            trial.predict(X, advice)
            saved = trial.model.to_bytes()
        trial.twin, loaded = before, trial.twin
        trial.predict(X, advice)
        trial.twin = loaded
        trial.model.from_bytes(saved).begin_update(X)[1](DY)
        trial.model.finish_update(SGD(LR))
        trial.twin.step(trial.twin(True, X)[1]([DY])[1], LR)
        trial.predict(X, advice)

    def test_a_write_to_the_hosts_variable_reaches_the_model(self) -> None:
        for storage in STORAGES:
            trial, other = Trial(self, guests.Centering(), storage), guests.Centering(seed=4)
            trial.twin.params["scale"], trial.twin.state["mean"] = other.params["scale"], other.state["mean"]
            self.assign(trial.layer, "scale", self.array(other.params["scale"]))
            self.assign(trial.layer, "mean", self.array(other.state["mean"]))
            trial.expect_model(
                f"the model must see what is assigned to weights and state in the host: {LINK}"
            )

    def test_the_steps_of_a_model_that_is_embedded_twice_all_count(self) -> None:
        for storage in STORAGES:
            trial = Trial(self, guests.Dense(), storage)
            second = self.embed(trial.model)
            trial.step()
            trial.step(OTHER_X, layer=second)
            trial.predict(X, "two layers of one model must stay equal: tie them to `guest.held()`")

    def test_loading_replaces_weights_and_state_in_the_native_object(self) -> None:
        self.require("files")
        for storage in STORAGES:
            source = Trial(self, guests.Centering(), storage)
            target = Trial(self, guests.Centering(seed=4), storage)
            # Neither host has seen these writes yet. The first must be saved, and the second undone.
            for native in (source.native, source.twin, target.native):
                native.params["scale"] += 1
            with tempfile.TemporaryDirectory() as folder:
                self.save_and_load(source.layer, target.layer, Path(folder))
            target.twin = source.twin
            advice = "call `guest.sync()` before the host saves, and both before and after it loads"
            target.expect_native(advice)
            target.expect_model(advice)

    def test_loading_what_the_host_already_holds_undoes_a_native_write(self) -> None:
        self.require("files")
        source, target = (Trial(self, guests.Centering(), COPYING) for _ in range(2))
        target.predict(X, OUTPUT)
        target.native.params["scale"] += 1
        with tempfile.TemporaryDirectory() as folder:
            self.save_and_load(source.layer, target.layer, Path(folder))
        target.expect_model("the load looked like no change, and was lost: call `guest.sync()` before it too")

    def test_a_lazy_guest_is_built_or_told_how_to_be(self) -> None:
        model, x = Linear(3), sample(5, 2)
        try:
            layer = self.embed(model)
        except StateError as error:
            expect("initialize(X)" in str(error), "let the error of `guest.variables()` reach the user")
            layer = self.embed(model.initialize(x))
        output = self.predict(layer, self.array(x))
        advice = (
            "a lazy guest has no weights to list: call `guest.variables()`, which says so, when embedding"
        )
        expect(self.variables(layer).keys() == {"weight", "bias"}, advice)
        expect_close(output, model.predict(x), OUTPUT)
