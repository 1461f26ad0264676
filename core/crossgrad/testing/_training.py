"""Checks of weights and optimizers."""

from __future__ import annotations

from typing import Any

import numpy as np
import pytest

from .. import SGD, Adam, CrossgradError, Linear, NotSupportedError, chain
from ._base import Dense, ModelKit, expect, expect_close, expect_same, sample, step
from ._direct import Direct


def _schedule(t: int) -> float:
    return 0.1 / (1 + t)


# A large epsilon, so that one in the wrong place shows.
OPTIMIZERS: dict[str, dict[str, Any]] = {
    "sgd": {},
    "momentum": {"momentum": 0.9, "weight_decay": 0.1, "max_grad_norm": 0.5},
    "adam": {"beta1": 0.8, "beta2": 0.9, "eps": 0.05},
    "adamw": {"beta1": 0.9, "beta2": 0.999, "eps": 1e-3, "weight_decay": 0.1, "max_grad_norm": 0.5},
}


class Reference:
    """The optimizers as the manual states them, apart from the code under test."""

    def __init__(self, dense: Dense, **settings: Any) -> None:
        self.dense = dense
        self.settings = settings
        self.moments = [[0.0, 0.0], [0.0, 0.0]]
        self.averages = [dense.weight, dense.bias]
        self.t = 0

    def step(self, X: Any, lr: float) -> None:
        dense, get = self.dense, self.settings.get
        grads = dense.gradients(X, dense.output(X))[1:]
        norm = np.sqrt(sum((grad**2).sum() for grad in grads))
        clip = min(1.0, get("max_grad_norm", np.inf) / (norm + 1e-6))
        updated = []
        for weight, grad, moments in zip((dense.weight, dense.bias), grads, self.moments, strict=True):
            if "eps" in self.settings:
                beta1, beta2 = self.settings["beta1"], self.settings["beta2"]
                moments[0] = beta1 * moments[0] + (1 - beta1) * clip * grad
                moments[1] = beta2 * moments[1] + (1 - beta2) * (clip * grad) ** 2
                root = np.sqrt(moments[1] / (1 - beta2 ** (self.t + 1)))
                direction = moments[0] / (1 - beta1 ** (self.t + 1)) / (root + self.settings["eps"])
            else:
                direction = moments[0] = get("momentum", 0.0) * moments[0] + clip * grad
            updated.append(weight * (1 - lr * get("weight_decay", 0.0)) - lr * direction)
        dense.weight, dense.bias = updated
        decay = min(0.9999, (1 + self.t) / (10 + self.t))
        self.averages = [
            decay * old + (1 - decay) * new for old, new in zip(self.averages, updated, strict=True)
        ]
        self.t += 1


class TrainingChecks(ModelKit):
    def test_names_follow_the_structure(self) -> None:
        names = [list(self._dense().model.get_params()) for _ in range(2)]
        expect(names[0] == names[1], f"get_variables must not name weights by the order of creation: {names}")

    def test_weights_are_read_and_set_as_copies(self) -> None:
        dense, X = self._dense(), sample(5, 4)
        dense.model.predict(X)
        dense.model.get_params()[dense.bias_name][...] = 9
        dense.expect_params("get_params returned a view of a weight")
        dense.bias = sample(3, seed=7)
        given = dense.bias.copy()
        dense.model.set_params({dense.bias_name: given})
        given[...] = 9
        dense.expect_params("set_variables must set the weights it is given, and only those")
        expect_close(dense.model.predict(X), dense.output(X), "forward does not see what set_variables set")
        with pytest.raises(CrossgradError, match="shape"):
            dense.model.set_params(dense.named(sample(4, 3), sample(9)))
        dense.expect_params("a refused set_params changed a weight")

    @pytest.mark.parametrize("name", OPTIMIZERS)
    def test_the_optimizer_follows_the_shared_rule(self, name: str) -> None:
        settings = OPTIMIZERS[name]
        dense, optimizer = self._dense(), (Adam if "eps" in settings else SGD)(_schedule, **settings)
        reference = Reference(dense, **settings)
        advice = (
            f"create_optimizer departs from rule.apply for {name}. Check that epsilon is added "
            "after the bias correction, that the learning rate is applied after momentum, and that each "
            "`step` is read anew"
        )
        for t in range(6):
            step(dense.model, optimizer, sample(5, 4, seed=t))
            reference.step(sample(5, 4, seed=t), _schedule(t))
            dense.expect_params(advice)
        dense.expect_grads(np.zeros((4, 3)), np.zeros(3), "finish_update must clear the gradients")

    def test_averages_are_used_and_restored(self) -> None:
        dense, optimizer, X = self._dense(), SGD(0.3, averages=True), sample(5, 4)
        reference = Reference(dense)
        for _ in range(4):
            step(dense.model, optimizer, X)
            reference.step(X, 0.3)
        with pytest.raises(KeyError), dense.model.use_params(optimizer.averages):
            averaged = np.tanh(X @ reference.averages[0] + reference.averages[1])
            expect_close(dense.model.predict(X), averaged, "create_optimizer gets AverageRule wrong")
            raise KeyError
        expect_close(dense.model.predict(X), dense.output(X), "use_params did not restore the weights")

    @pytest.mark.parametrize("steps_before", [0, 2])
    def test_a_frozen_weight_never_moves_again(self, steps_before: int) -> None:
        self.require("freezing")
        model, optimizer = self._dense().model, Adam(0.1, weight_decay=0.1)
        whole = chain(Linear(4, n_in=2), model)
        for _ in range(steps_before):
            step(whole, optimizer, sample(5, 2))
        self.freeze(model)
        before, upstream = model.get_params(), whole.get_params()["0.weight"]
        expect(
            len(before) == 2, "get_variables must keep frozen weights in `params`, and name them in `frozen`"
        )
        for _ in range(2):
            step(whole, optimizer, sample(5, 2))
        expect_same(
            model.get_params(), before, "a frozen weight moved: get_variables must name it in `frozen`"
        )
        expect(
            (whole.get_params()["0.weight"] != upstream).all(), "backward must pass through a frozen layer"
        )

    @pytest.mark.parametrize("scalar", [False, True])
    def test_an_unused_weight_does_not_move(self, scalar: bool) -> None:
        self.require(*["scalar_weights"] * scalar)
        scale, X = np.full(() if scalar else (2, 3), 2, np.float32), sample(2, 3)
        model = self.wrap(self.partly_used(scale.copy(), sample(7)))
        step(model, Adam(0.1, weight_decay=0.5, averages=True), X)
        params = {value.shape: value for value in model.get_params().values()}
        expect_close(params[7,], sample(7), "backward must leave out a weight that forward did not use")
        expect_close(params.get(scale.shape), scale * 0.95 - 0.1, "the used weight took a wrong step")

    def test_a_tied_weight_gets_one_update_from_the_summed_gradient(self) -> None:
        weight, X = sample(2, 3), sample(2, 3, seed=1)
        model = self.wrap(self.tied(weight.copy()))
        model.begin_update(X)[1](np.ones((2, 3)))
        model.finish_update(SGD(0.1, weight_decay=1.0))
        params = list(model.get_params().values())
        expect(len(params) == 1, "get_variables must list a tied weight once")
        expect_close(
            params[0], weight * 0.9 - 0.2 * X * weight, "backward must sum a tied weight's gradients"
        )

    @pytest.mark.parametrize("wrapped_twice", [False, True])
    def test_a_layer_used_twice_gets_one_update(self, wrapped_twice: bool) -> None:
        self.require(*["shared_natives"] * wrapped_twice)
        first, X = self._dense(4, 3), sample(5, 4)
        again = self.wrap(first.model.native) if wrapped_twice else first.model
        middle = Linear(4, n_in=3)
        back = middle.get_params()["weight"].T
        model = chain(first.model, middle, again)
        model.begin_update(X)[1](sample(5, 3))
        model.finish_update(SGD(0.1, weight_decay=1.0))
        d_middle, *late = first.gradients(first.output(X) @ back, sample(5, 3))
        _, *early = first.gradients(X, d_middle @ back.T)
        first.weight = 0.9 * first.weight - 0.1 * (early[0] + late[0])
        first.bias = 0.9 * first.bias - 0.1 * (early[1] + late[1])
        first.expect_params("a shared weight took a wrong step: get_variables must give its `owners`")

    def test_a_copy_trains_independently_under_one_optimizer(self) -> None:
        self.require("copy")
        dense, optimizer = self._dense(), SGD(_schedule, momentum=0.9)
        twin = Dense(dense.model.copy(), dense.weight, dense.bias)
        references = [Reference(each, momentum=0.9) for each in (dense, twin)]
        for index in (0, 0, 1, 0, 1):
            reference, X = references[index], sample(5, 4, seed=index)
            step(reference.dense.model, optimizer, X)
            reference.step(X, _schedule(reference.t))
        for each in (dense, twin):
            each.expect_params("copy must share no weight and no optimizer state with the original")

    def test_a_native_optimizer_steps_its_layer(self) -> None:
        self.require("native_optimizer")
        dense, shared = self._dense(optimizer=self.native_optimizer), Adam(5.0, max_grad_norm=0.5)
        reference = Reference(dense, momentum=0.9, max_grad_norm=0.5)
        for t in range(3):
            step(dense.model, shared, sample(5, 4, seed=t))
            reference.step(sample(5, 4, seed=t), 0.1)
        dense.expect_params("adapt_optimizer's step must apply the native optimizer to the given gradients")

    @pytest.mark.parametrize(("side", "width"), [("output", 5), ("output", 2), ("input", 6), ("input", 2)])
    def test_resizing_keeps_weights_and_optimizer_state(self, side: str, width: int) -> None:
        dense, optimizer, X = self._dense(), SGD(0.1, momentum=0.9), sample(5, 4)
        resize = getattr(dense.model, f"resize_{side}")
        if "resize" in self.lacks:
            with pytest.raises(NotSupportedError):
                resize(width)
            return
        reference = Reference(dense, momentum=0.9)
        step(dense.model, optimizer, X)
        reference.step(X, 0.1)
        resize(width)
        n_in, n_out = (width, 3) if side == "input" else (4, width)
        params = dense.model.get_params()
        expect(params.keys() == {dense.weight_name, dense.bias_name}, "resize must keep the weights' names")
        expect(all(each.dtype == np.float32 for each in params.values()), "resize must keep the dtype")
        direct = Direct(dense.model)
        widths = direct.hooks.get_widths(direct.handle)
        is_current = widths.n_in in (None, n_in) and widths.n_out in (None, n_out)
        expect(is_current, f"get_widths must follow resize, and gives {widths}")
        weight, bias = params[dense.weight_name], params[dense.bias_name]
        weight = weight.T if dense.transposed else weight
        expect(weight.shape == (n_in, n_out), f"resize gave a weight of shape {weight.shape}")
        expect_close(weight[:4, :3], dense.weight[:n_in, :n_out], "resize must keep the trained weights")
        expect_close(bias[:3], dense.bias[:n_out], "resize must keep the trained bias")
        momenta: Any = [np.zeros((n_in, n_out)), np.zeros(n_out)]
        old: Any = [moments[0] for moments in reference.moments]
        momenta[0][:4, :3], momenta[1][:3] = old[0][:n_in, :n_out], old[1][:n_out]
        reference.moments, dense.weight, dense.bias = [[each, 0.0] for each in momenta], weight, bias
        reference.averages = [weight, bias]
        step(dense.model, optimizer, sample(5, n_in))
        reference.step(sample(5, n_in), 0.1)
        dense.expect_params("after resize, the layer must run and train at its new width")
