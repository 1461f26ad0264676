"""Functions under `VjpHooks`, against torch's own gradients, finite differences and closed forms."""

import gc
import pickle
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.vjp_plugins import installed

import crossgrad as cg
from crossgrad.plugin import VjpHooks

X = np.array([[0.5, -1.0, 2.0], [1.5, 0.25, -0.75]], "f")
A, B = np.array([1.0, 2.0, 3.0], "f"), np.array([-0.5, 0.75, 1.25], "f")
ONES = np.ones_like(X)

with_autograd = pytest.mark.needs("autograd")
in_both_styles = pytest.mark.parametrize("style", ["pullback", "replay"])


def two_heads(params, x):
    return x * params["a"], x * params["b"]


def decayed(model, X, dY):
    """Take a step in which any weight that has a gradient, even of zero, is halved."""
    model.begin_update(X)[1](dY)
    model.finish_update(cg.SGD(1.0, weight_decay=0.5))
    return model.get_params()


@pytest.mark.needs("torch")
@pytest.mark.parametrize("given", [(0, 1, 2), (0,), (1, 2), (2,)])
def test_training_equals_torch_whichever_outputs_have_gradients(plugin, given):
    import torch

    def network(xp, params, x):
        hidden = xp.tanh(x * params["a"])
        return hidden, xp.sin(hidden * params["b"]), x * params["c"]

    start = {"a": A, "b": B, "c": A + B, "unused": B}
    model = cg.wrap(lambda params, x: network(plugin.xp, params, x), framework=plugin.name, params=start)
    optimizer = cg.Adam(0.1, weight_decay=0.3)
    twins = {name: torch.tensor(value, requires_grad=True) for name, value in start.items()}
    twin_optimizer = torch.optim.AdamW(twins.values(), 0.1, weight_decay=0.3)
    for _ in range(3):
        Y, backprop = model.begin_update(X)
        dX = backprop([y if index in given else None for index, y in enumerate(Y)])
        model.finish_update(optimizer)
        x = torch.tensor(X, requires_grad=True)
        twin_optimizer.zero_grad()
        sum((network(torch, twins, x)[index] ** 2).sum() / 2 for index in given).backward()
        twin_optimizer.step()
        assert_allclose(dX, x.grad, atol=1e-5)
    for name, value in model.get_params().items():
        assert_allclose(value, twins[name].detach(), atol=1e-5, err_msg=name)


def test_a_weight_behind_an_output_without_a_gradient_does_not_decay(plugin):
    model = cg.wrap(two_heads, framework=plugin.name, params={"a": A, "b": B})
    params = decayed(model, X, (ONES, None))
    assert_allclose(params["a"], A / 2 - X.sum(0))
    assert_array_equal(params["b"], B)


def test_a_weight_whose_gradient_is_zero_decays(plugin):
    model = cg.wrap(two_heads, framework=plugin.name, params={"a": A, "b": B})
    params = decayed(model, X, (0 * ONES, None))
    assert_array_equal(params["a"], A / 2)
    assert_array_equal(params["b"], B)


def test_an_unused_input_passes_no_gradient_to_the_layer_before(plugin):
    heads = cg.wrap(two_heads, framework=plugin.name, params={"a": A, "b": B})
    params = decayed(cg.chain(heads, cg.wrap(lambda a, b: 0 * a, framework=plugin.name)), X, ONES)
    assert_array_equal(params["0.a"], A / 2)
    assert_array_equal(params["0.b"], B)


@pytest.mark.filterwarnings("error")
def test_an_idle_output_with_an_infinite_slope_gives_no_nan(plugin):
    model = cg.wrap(lambda x: (3 * x, plugin.xp.sqrt(x)), framework=plugin.name)
    assert_array_equal(model.begin_update(0 * ONES)[1]((ONES, None)), 3 * ONES)


def test_integer_and_constant_outputs_come_through(plugin):
    constant = plugin.array(B)

    def function(params, x, shift):
        return {"best": x.argmax() + shift, "y": x * params["a"], "constant": constant, "text": "kept"}

    model = cg.wrap(function, framework=plugin.name, params={"a": A})
    Y, backprop = model.begin_update((X, np.array(1, "i")))
    assert (Y["best"], Y["text"]) == (3, "kept")
    assert_array_equal(Y["constant"], B)
    dX, d_shift = backprop({"y": ONES, "constant": B})
    assert_array_equal(dX, ONES * A)
    assert d_shift is None


def test_a_model_with_only_integer_outputs_trains_nothing(plugin):
    model = cg.wrap(lambda params, x: (x * params["a"]).argmax(), framework=plugin.name, params={"a": A})
    assert model.begin_update(X)[0] == 2
    assert_array_equal(decayed(model, X, None)["a"], A)


def test_complex_gradients_match_finite_differences(plugin):
    z, w, dY = (X + 1j * X[::-1]).astype("F"), (A - 1j * B).astype("F"), (X[::-1] - 2j * X).astype("F")
    model = cg.wrap(lambda params, z: z * z * params["w"], framework=plugin.name, params={"w": w})
    dz = model.begin_update(z)[1](dY)

    def slopes(loss, at):
        steps = 1e-4 * np.eye(at.size).reshape(-1, *at.shape)
        real, imaginary = ([loss(at + h) - loss(at - h) for h in unit * steps] for unit in (1, 1j))
        return (np.array(real) + 1j * np.array(imaginary)).reshape(at.shape) / 2e-4

    assert_allclose(dz, slopes(lambda z: np.vdot(dY, z * z * w).real, z), rtol=1e-4)
    assert_allclose(model.get_grads()["w"], slopes(lambda w: np.vdot(dY, z * z * w).real, w), rtol=1e-4)


def test_a_replay_has_the_state_mode_and_draws_of_its_own_pass_and_moves_nothing(plugin):
    def function(params, state, x, train):
        mask = plugin.array(plugin.generator.mask(x.shape)) if train else 1
        y = x * mask * state["scale"] * params["a"]
        return (y, x * params["b"]), {"scale": state["scale"] + y.mean(0), "calls": state["calls"] + 1}

    state = {"scale": B, "calls": 0}
    model = cg.wrap(function, framework=plugin.name, params={"a": A, "b": B}, state=state)
    passes = [model.begin_update(X, train=train) for train in (True, False, True)]
    for (y, _), backprop in passes:
        assert_allclose(backprop((X, None)), y, rtol=1e-6)  # y is linear in x, element by element
    model.predict(X)
    assert plugin.generator.draws == model.get_state()["calls"] == 2
    trained = [passes[index][0][0] for index in (0, 2)]
    assert_allclose(model.get_state()["scale"], B + trained[0].mean(0) + trained[1].mean(0), rtol=1e-6)
    assert_allclose(model.get_grads()["a"], sum((Y[0] * X).sum(0) for Y, _ in passes) / A, rtol=1e-5)


def test_writes_to_inputs_and_state_are_not_repeated(plugin_with_writes):
    def function(params, state, x, factor):
        state["total"] += 1
        factor *= 2
        return (x * state["total"] * factor, x), state

    model = cg.wrap(function, framework=plugin_with_writes.name, state={"total": A})
    backprops = [model.begin_update((X, np.array([3], "i")))[1] for _ in range(2)]
    model.predict((X, np.array([3], "i")))
    for count, backprop in enumerate(backprops, 1):
        assert_array_equal(backprop((ONES, None))[0], ONES * 6 * (A + count))
    assert_array_equal(model.get_state()["total"], A + 2)


def test_the_model_runs_again_only_where_it_must(plugin):
    calls = []
    model = cg.wrap(lambda x: (calls.append(1), 2 * x, 3 * x, x.argmax())[1:], framework=plugin.name)
    counts = []
    for dY in ((ONES, ONES, None), (ONES, None, None), None):
        calls.clear()
        model.begin_update(X)[1](dY)
        counts.append(len(calls))
    assert counts == {"pullback": [1, 2, 1], "replay": [2, 2, 1], "tape": [1, 1, 1]}[plugin.style]


def counting(params, state, x):
    return x * params["a"] + state["calls"], {"calls": state["calls"] + 1}


def test_copies_and_pickles_have_the_present_weights_and_state(plugin):
    model = cg.wrap(counting, framework=plugin.name, params={"a": A}, state={"calls": 0.0})
    a = decayed(model, X, ONES)["a"]
    clones = [model.copy(), pickle.loads(pickle.dumps(model))]
    decayed(model, X, ONES)
    for clone in clones:
        assert_allclose(clone.predict(X), X * a + 1)


@with_autograd
@in_both_styles
def test_gradients_and_state_keep_their_dtypes(style):
    with installed("autograd", style):
        wide = np.array([1.0, 2.0, 3.0])
        model = cg.wrap(
            lambda params, state, x: (x * params["a"] * wide, state * wide),
            framework="autograd",
            params={"a": A},
            state=B,
        )
        model.begin_update(X)[1](ONES)
        assert model.get_grads()["a"].dtype == model.get_state()["state"].dtype == np.float32


@with_autograd
@in_both_styles
def test_dropping_a_backprop_frees_its_pass_without_the_garbage_collector(style):
    class Noted(np.ndarray):
        pass

    seen = []

    def function(x):
        factor = (2 * ONES).view(Noted)
        seen.append(weakref.ref(factor))
        return x * np.asarray(factor), factor

    with installed("autograd", style):
        model = cg.wrap(function, framework="autograd")
        gc.disable()
        try:
            backprop = model.begin_update(X)[1]
            assert seen[0]() is not None
            del backprop
            assert seen[0]() is None
        finally:
            gc.enable()


@with_autograd
@in_both_styles
def test_draws_that_cannot_be_repeated_are_refused(style):
    with installed("autograd", style, knows_draws=False) as plugin:
        model = cg.wrap(lambda x: (x * plugin.generator.mask(x.shape), x), framework="autograd")
        wide = np.ones((8, 8), "f")
        with pytest.raises(cg.NotSupportedError, match=r"another Y\[0\].*get_random_state"):
            model.begin_update(wide)[1]((wide, None))


@with_autograd
@in_both_styles
def test_a_huge_masked_value_does_not_hide_other_draws(style):
    with installed("autograd", style, knows_draws=False) as plugin:
        wide = np.ones((8, 8), "f")
        masked = np.triu(-1e9 * wide, 1)
        model = cg.wrap(lambda x: (x * plugin.generator.mask(x.shape) + masked, x), framework="autograd")
        with pytest.raises(cg.NotSupportedError, match=r"another Y\[0\]"):
            model.begin_update(wide)[1]((wide, None))


@with_autograd
@in_both_styles
def test_a_list_that_the_framework_traces_is_refused(style):
    with installed("autograd", style) as plugin:
        model = cg.wrap(lambda x: (x, plugin.xp.split(x, 2)), framework="autograd")
        with pytest.raises(cg.NotSupportedError, match=r"Y\[1\] is a .*SequenceBox.*plain list"):
            model.begin_update(X)[1]((ONES, None))
        model = cg.wrap(lambda x: list(plugin.xp.split(x, 2)), framework="autograd")
        assert_array_equal(model.begin_update(X)[1]([X[:1], X[1:]]), X)


@with_autograd
def test_a_replay_may_round_differently_but_not_take_another_branch():
    with installed("autograd", "replay"):
        factors = iter([1.0, 1.0 + 1e-6, 1.0, 1.01])
        model = cg.wrap(lambda x: x * next(factors), framework="autograd")
        assert_allclose(model.begin_update(X)[1](ONES), ONES, rtol=1e-5)
        with pytest.raises(cg.NotSupportedError, match="second run"):
            model.begin_update(X)[1](ONES)
        keys = iter("ab")
        model = cg.wrap(lambda x: {next(keys): x}, framework="autograd")
        with pytest.raises(cg.NotSupportedError, match="has other outputs"):
            model.begin_update(X)[1]({"a": ONES})


@with_autograd
@in_both_styles
def test_without_a_way_to_see_what_is_reached_a_zero_gradient_is_refused(style):
    with installed("autograd", style, watch=None):
        model = cg.wrap(two_heads, framework="autograd", params={"a": A, "b": B})
        assert_allclose(model.begin_update(X)[1]((ONES, ONES)), ONES * (A + B))
        with pytest.raises(cg.NotSupportedError, match=r"weight 'b' has a gradient of zero.*`watch`"):
            model.begin_update(X)[1]((ONES, None))


@with_autograd
def test_what_a_plugin_has_not_declared_is_refused():
    with installed("autograd", "pullback", complex_gradients=None):
        with pytest.raises(cg.NotSupportedError, match="complex_gradients"):
            cg.wrap(lambda x: 1j * x, framework="autograd").begin_update(X)[1](1j * X)
        with pytest.raises(cg.NotSupportedError, match="cannot compile"):
            cg.wrap(abs, framework="autograd", compile=True)
    with installed("autograd", "pullback", array_types=()), pytest.raises(cg.PluginError, match="ArrayBox"):
        cg.wrap(abs, framework="autograd").begin_update(X)
    with pytest.raises(cg.ArgumentError, match="'jax'"):
        VjpHooks("autograd", print, complex_gradients="jax")
