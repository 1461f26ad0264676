"""Checks of the forward and backward passes, of state, and of the guarantees about them."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import pytest

from .. import SGD, CrossgradError, Linear, Model, ShapeError, StateError, chain, convert
from ..plugin import NDArray, to_numpy
from ._arrays import LAYOUTS
from ._base import ModelKit, expect, expect_close, expect_same, sample
from ._direct import Direct


def _running_mean(model: Model, expected: NDArray, advice: str) -> None:
    state = model.get_state()
    expect(state, "get_variables must list running statistics as `state`, or checkpoints lose them")
    vectors = map(np.squeeze, state.values())  # A mean may keep the axes that it was taken over.
    found = any(v.shape == expected.shape and np.allclose(v, expected, atol=1e-5) for v in vectors)
    expect(
        found, f"{advice}\nExpected a running mean of {expected} in get_variables' `state`, which is {state}"
    )


class PassChecks(ModelKit):
    @pytest.mark.parametrize("layout", LAYOUTS)
    def test_outputs_and_gradients_are_right_for_any_layout(self, layout: str) -> None:
        dense, X, dY = self._dense(4, 5), LAYOUTS[layout](), LAYOUTS[layout]()
        dY = np.broadcast_to(dY[:, :1], (len(X), 5))
        expect_close(dense.model.predict(X), dense.output(X), "forward gives wrong outputs")
        Y, backprop = dense.model.begin_update(X)
        expect_close(Y, dense.output(X), "forward gives wrong outputs when gradients are wanted")
        dX, d_weight, d_bias = dense.gradients(X, dY)
        expect_close(backprop(dY), dX, "backward gives a wrong input gradient")
        dense.expect_grads(d_weight, d_bias, "backward gives wrong weight gradients")

    def test_batch_sizes_may_vary(self) -> None:
        dense = self._dense()
        for size in (5, 1, 7, 5):
            X, dY = sample(size, 4), sample(size, 3)
            expect_close(
                dense.model.begin_update(X)[1](dY),
                dense.gradients(X, dY)[0],
                "forward reuses a trace for another shape",
            )

    def test_float64_is_cast_and_its_gradient_cast_back(self) -> None:
        dense, X = self._dense(), sample(5, 4).astype(np.float64)
        Y, backprop = dense.model.begin_update(X)
        dX = backprop(np.ones((5, 3)))
        expect(
            Y.dtype == np.float32 and dX.dtype == np.float64, "get_placement must give the weights' dtypes"
        )
        expect_close(dX, dense.gradients(X, np.ones((5, 3)))[0], "backward gives a wrong input gradient")

    def test_results_come_in_the_kind_of_array_that_went_in(self) -> None:
        dense, X = self._dense(), convert(sample(5, 4), self.framework)
        Y, backprop = dense.model.begin_update(X)
        dX = backprop(Y)
        expect(type(Y) is type(X) is type(dX), f"{type(X)} went in; {type(Y)} and {type(dX)} came out")
        expect_close(dX, dense.gradients(sample(5, 4), dense.output(sample(5, 4)))[0], "backward is wrong")

    def test_changing_arrays_after_the_forward_pass_changes_no_gradient(self) -> None:
        dense, X, dY = self._dense(), LAYOUTS["aligned"](), sample(6, 3)
        dX, d_weight, d_bias = dense.gradients(X.copy(), dY.copy())
        Y, backprop = dense.model.begin_update(X)
        X[...] = 7
        Y -= 3
        advice = (
            "the residuals share memory with the caller's arrays. Check the Plugin's `borrows` and `mutable`"
        )
        result = backprop(dY)
        expect_close(dY, sample(6, 3), "backward wrote into the caller's gradient")
        dY[...] = 0
        expect_close(result, dX, advice)
        result[...] = 0
        dense.expect_grads(d_weight, d_bias, advice)

    @pytest.mark.parametrize("order", [(0, 1), (1, 0)])
    def test_two_passes_keep_their_own_residuals(self, order: tuple[int, int]) -> None:
        dense, dY = self._dense(), sample(5, 3)
        batches = [sample(5, 4, seed=1), sample(5, 4, seed=2)]
        backprops = [dense.model.begin_update(X)[1] for X in batches]
        dense.model.predict(sample(5, 4, seed=3))
        expected = [dense.gradients(X, dY) for X in batches]
        advice = (
            "a later forward pass overwrote an earlier one's outputs or residuals. Return new arrays from "
            "each call, never an alias of a buffer on the handle"
        )
        for index in order:
            expect_close(backprops[index](dY), expected[index][0], advice)
        dense.expect_grads(expected[0][1] + expected[1][1], expected[0][2] + expected[1][2], advice)

    @pytest.mark.parametrize("train", [False, True])
    def test_a_model_that_writes_to_its_input_leaves_the_callers_alone(
        self, train: bool, tmp_path: Path
    ) -> None:
        self.require("in_place")
        model = self.wrap(self.in_place())
        np.save(tmp_path / "X.npy", sample(6, 4))
        for X in (LAYOUTS["aligned"](), LAYOUTS["read-only"](), np.load(tmp_path / "X.npy", mmap_mode="r")):
            Y, backprop = model.begin_update(X) if train else (model.predict(X), None)
            expect_close(
                X, sample(6, 4), "the model wrote into its caller's array. Declare the Plugin `mutable`"
            )
            expect_close(Y, 4 * sample(6, 4) ** 2, "wrong output after an in-place operation")
            if backprop:
                expect_close(
                    backprop(np.ones((6, 4))), 8 * sample(6, 4), "wrong gradient of an in-place model"
                )

    def test_an_output_is_no_alias_of_an_input_or_a_weight(self) -> None:
        X = LAYOUTS["aligned"]()
        self.wrap(self.identity()).predict(X)[...] = 0
        expect_close(X, sample(6, 4), "an output is an alias of the input")
        model = self.wrap(self.own_weight(sample(6, 4)))
        model.predict(X)[...] = 0
        Y, backprop = model.begin_update(X)
        expect_close(backprop(Y), np.zeros((6, 4)), "an unused input has a gradient of zero")
        model.finish_update(SGD(0.5))
        expect_close(Y, sample(6, 4), "an output is an alias of a weight")
        expect_close(
            model.predict(X), sample(6, 4) / 2, "backward must reach a weight that is returned as it is"
        )

    def test_a_layer_without_weights_passes_gradients_on(self) -> None:
        model = self.wrap(self.identity())
        expect_close(
            model.begin_update(sample(2, 3))[1](sample(2, 3, seed=1)),
            sample(2, 3, seed=1),
            "backward must give input gradients although there are no weights",
        )
        model.finish_update(SGD(0.1, max_grad_norm=1.0, averages=True))
        expect(model.get_params() == {}, "get_variables lists weights for a layer that has none")

    def test_token_ids_train_an_embedding(self) -> None:
        self.require("embedding")
        table, ids = sample(5, 3), np.array([[0, 2, 2], [4, 1, 0]])
        mask, dY = np.array([[1, 1, 1], [1, 0, 0]], bool), sample(2, 3, 3)
        model = self.wrap(self.embedding(table.copy()))
        Y, backprop = model.begin_update((ids, mask))
        expect_close(Y, table[ids] * mask[..., None], "forward is wrong for integer and boolean inputs")
        expect(backprop(dY) == (None, None), "backward must give None for integers and booleans")
        model.finish_update(SGD(1.0))
        np.subtract.at(table, ids, dY * mask[..., None])
        (trained,) = model.get_params().values()
        expect_close(trained, table, "backward must give an embedding's gradient dense and summed")

    def test_nested_state_is_carried_and_differentiated(self) -> None:
        gate, x, h, c, dY = (sample(2, 3, seed=seed) for seed in range(5))
        model = self.wrap(self.recurrent(gate.copy()))
        (_, state), first = model.begin_update((x, (h, c)))
        (output, _), second = model.begin_update((x, state))
        c1 = c * gate + x
        h1, c2 = c1 * h, c1 * gate + x
        expect_close(output, c2 * h1 * gate, "forward is wrong for nested inputs", 1e-4)
        dx2, d_state = second((dY, None))
        dx1, (dh, dc) = first((None, d_state))
        advice = "backward must treat a None gradient as zero, and give one gradient for each input, in order"
        dc2, dh1 = dY * gate * h1, dY * gate * c2
        dc1 = dc2 * gate + dh1 * h
        for found, expected in ((dx2, dc2), (dx1, dc1), (dh, dh1 * c1), (dc, dc1 * gate)):
            expect_close(found, expected, advice, 1e-4)
        (d_gate,) = model.get_grads().values()
        expect_close(d_gate, dY * c2 * h1 + dc2 * c1 + dc1 * c, advice, 1e-4)

    def test_dropout_backward_uses_the_forward_mask(self) -> None:
        model, X = self._dropout(), np.ones((16, 32), np.float32)
        (Y1, backprop1), (Y2, backprop2) = model.begin_update(X), model.begin_update(X)
        expect(0.3 < (Y1 == 0).mean() < 0.7, "forward leaves dropout off although `train` is set")
        expect((Y1 != Y2).any(), "each forward pass must draw a new mask")
        advice = "backward used another mask: it must use forward's residuals, not run a second forward pass"
        expect_close(backprop1(X), Y1, advice)
        expect_close(backprop2(X), Y2, advice)

    def test_inference_mode_is_separate_from_wanting_gradients(self) -> None:
        model, X = self._dropout(), sample(16, 32)
        model.begin_update(X)
        expect_close(model.predict(X), X, "dropout is on in predict: forward must set the mode from `train`")
        Y, backprop = model.begin_update(X, train=False)
        expect_close(Y, X, "forward must take its mode from `train`, not from `wanted`")
        expect_close(backprop(X), X, "backward must also work in inference mode")
        (Y,) = Direct(model).forward_without_gradients(X)
        expect((to_numpy(Y) == 0).any(), "forward must follow `train` also when `wanted` is None")

    def test_statistics_move_once_in_training_and_never_otherwise(self) -> None:
        model, X = self._batch_norm(), sample(8, 4) + 3
        _running_mean(model, np.zeros(4), "initialize moved the running statistics")
        before = model.get_state()
        model.initialize(X).predict(X)
        model.begin_update(X, train=False)[1](X)
        expect_same(model.get_state(), before, "forward moved statistics although `train` was False")
        Y, backprop = model.begin_update(X)
        expect_close(Y, (X - X.mean(0)) / X.std(0), "training must use the batch's statistics", 5e-3)
        backprop(Y)
        advice = (
            "statistics must move exactly once in a step: keep forward's new state, and run no second pass"
        )
        _running_mean(model, 0.1 * X.mean(0), advice)
        model.finish_update(SGD(0.1, weight_decay=0.5))
        _running_mean(model, 0.1 * X.mean(0), "the optimizer changed state: list it as `state`, not `params`")

    def test_statistics_move_in_training_although_no_gradient_is_wanted(self) -> None:
        model, X = self._batch_norm(), sample(8, 4) + 3
        Direct(model).forward_without_gradients(X)
        _running_mean(model, 0.1 * X.mean(0), "forward must keep its new state also when `wanted` is None")

    def test_an_inference_mode_gradient_uses_the_statistics_of_its_own_pass(self) -> None:
        model, X, dY = self._batch_norm(), sample(8, 4), sample(8, 4, seed=1)
        expected = model.begin_update(X, train=False)[1](dY)
        waiting = model.begin_update(X, train=False)[1]
        model.begin_update(X * 9 + 3)[1](dY)
        moved = model.get_state()
        expect_close(waiting(dY), expected, "backward must see the state that set_variables has put back")
        expect_same(model.get_state(), moved, "a backward pass in inference mode changed the statistics")

    def test_a_failed_chain_leaves_statistics_and_gradients_alone(self) -> None:
        norm = self._batch_norm()
        before = norm.get_state()
        with pytest.raises(CrossgradError, match="layer 1"):
            chain(norm, Linear(2, n_in=9)).begin_update(sample(8, 4) + 3)
        expect_same(norm.get_state(), before, "set_variables must be able to restore state")

    def test_a_wrong_input_names_the_layer_and_the_model_carries_on(self) -> None:
        dense = self._dense(name="culprit")
        with pytest.raises(CrossgradError, match=r"(?s)layer 1 .*culprit.*\(5, 9\)"):
            chain(Linear(9), dense.model).begin_update(sample(5, 2))
        expect_close(
            dense.model.predict(sample(5, 4)),
            dense.output(sample(5, 4)),
            "a forward pass that raised left the handle broken",
        )

    def test_a_misused_backprop_raises_and_changes_no_gradient(self) -> None:
        dense, X, dY = self._dense(), sample(5, 4), sample(5, 3)
        backprop, late = dense.model.begin_update(X)[1], dense.model.begin_update(X)[1]
        with pytest.raises(ShapeError, match=r"\(1, 3\)"):
            backprop(dY[:1])
        backprop(dY)
        with pytest.raises(StateError, match="twice"):
            backprop(dY)
        dense.expect_grads(*dense.gradients(X, dY)[1:], "a refused backprop changed the gradients")
        dense.model.finish_update(SGD(0.1))
        with pytest.raises(StateError, match="updated"):
            late(dY)
        dense.expect_grads(np.zeros((4, 3)), np.zeros(3), "a stale backprop changed the gradients")
