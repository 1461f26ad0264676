import pickle
import tomllib

import numpy as np
import pytest
from support.checkpoints import small, step, values
from support.networks import as_model, dense, dense_values, dense_weights, needing

import crossgrad as cg

X = np.random.default_rng(0).normal(size=(5, 3)).astype("f")
LAYERS = [dense_weights(3, 4, seed=1), dense_weights(4, 2, seed=2)]


def falling(t):
    return 0.02 / (1 + t)


def train(model, optimizer):
    for _ in range(5):
        output, backprop = model.begin_update(X)
        backprop(2 * (output - 1))
        model.finish_update(optimizer)


def trained_in_torch(kind):
    """Return the weights that torch's parameter groups give, for the groups of the test below."""
    import torch

    w0, b0, w1, b1 = (torch.tensor(array, requires_grad=True) for layer in LAYERS for array in layer)
    groups = [
        {"params": [w0]},
        {"params": [b0], "weight_decay": 0.0},
        {"params": [w1, b1], "weight_decay": 0.1},
    ]
    if kind == "Adam":
        optimizer = torch.optim.AdamW(groups, lr=0.1, weight_decay=0.5)
    else:
        optimizer = torch.optim.SGD(groups, lr=0.1, momentum=0.9, weight_decay=0.5)
    # torch's SGD adds decay to the gradient, so the decoupled kind is applied by hand.
    decays = [group["weight_decay"] if kind == "SGD" else 0.0 for group in optimizer.param_groups]
    for t in range(5):
        optimizer.zero_grad()
        ((torch.tanh(torch.tanh(torch.tensor(X) @ w0 + b0) @ w1 + b1) - 1) ** 2).sum().backward()
        torch.nn.utils.clip_grad_norm_([w0, b0, w1, b1], 2.0)
        optimizer.param_groups[2]["lr"] = falling(t)
        for group, decay in zip(optimizer.param_groups, decays, strict=True):
            if decay:
                group["weight_decay"] = 0.0
                for weight in group["params"]:
                    weight.data *= 1 - group["lr"] * decay
        optimizer.step()
    return [[weight.detach().numpy() for weight in layer] for layer in ((w0, b0), (w1, b1))]


@pytest.mark.needs("torch")
@pytest.mark.parametrize("kind", ["Adam", "SGD"])
@pytest.mark.parametrize(
    "framework", [needing(name) for name in ("numpy", "torch", "tensorflow", "jax", "mxnet", "thinc")]
)
def test_groups_step_as_those_of_torch_do(framework, kind):
    model = cg.chain(*(as_model(dense(framework, *layer)) for layer in LAYERS))
    groups = {"1.*": {"lr": falling, "weight_decay": 0.1}, "*.b*": {"weight_decay": 0}}
    settings = {"weight_decay": 0.5, "max_grad_norm": 2.0, "groups": groups}
    train(model, cg.Adam(0.1, **settings) if kind == "Adam" else cg.SGD(0.1, 0.9, **settings))
    for layer, expected in zip(model.layers, trained_in_torch(kind), strict=True):
        for found, wanted in zip(dense_values(framework, layer.get_params()), expected, strict=True):
            np.testing.assert_allclose(found, wanted, atol=2e-5)


def test_a_pattern_that_matches_nothing_raises_until_it_is_mended_and_changes_nothing():
    model, optimizer = small(0), cg.Adam(groups={"0.*": {"lr": 0.5}, "bias": {"lr": 0.0}})
    output, backprop = model.begin_update(X)
    backprop(output)
    before, grads = model.to_bytes(optimizer=optimizer), model.get_grads()
    for _ in range(2):
        with pytest.raises(cg.ArgumentError, match=r"'bias' in `groups` matches no weight.*'0\.bias'"):
            model.finish_update(optimizer)
    assert model.to_bytes(optimizer=optimizer) == before
    np.testing.assert_equal(model.get_grads(), grads)
    optimizer.groups = {"0.*": {"lr": 0.5}}
    model.finish_update(optimizer)
    np.testing.assert_allclose(abs(model.get_params()["0.bias"]), 0.5, rtol=1e-4)
    with pytest.raises(cg.ArgumentError, match="matches no weight"):
        step(cg.Linear(2), optimizer)


def test_a_schedule_that_fails_in_the_last_group_changes_nothing():
    model = small(0)
    before = values(model)
    with pytest.raises(cg.ArgumentError, match=r"rate of group '2\.\*' at step 0"):
        step(model, cg.SGD(0.1, groups={"2.*": {"lr": lambda t: -1.0}}))
    assert values(model) == before


def test_settings_can_be_edited_between_steps_and_are_pickled():
    given = {"0.*": {"lr": 0.0}}
    model, optimizer = small(0), pickle.loads(pickle.dumps(cg.SGD(0.1, groups=given)))
    before = values(model)
    assert values(step(model, optimizer))["0.weight"] == before["0.weight"]
    optimizer.groups["0.*"]["lr"] = 0.1
    assert values(step(model, optimizer))["0.weight"] != before["0.weight"]
    assert repr(optimizer).endswith("groups={'0.*': {'lr': 0.1}})")


def test_a_checkpoint_from_a_run_without_groups_resumes_with_them():
    model, optimizer = small(0), cg.Adam(0.1)
    data = step(model, optimizer, 3).to_bytes(optimizer=optimizer)
    expected = values(step(model, optimizer, 3))
    grouped = cg.Adam(7.0, groups={"0.*": {"lr": 0.1}, "*": {"lr": 0.1}})
    assert values(step(small(1).from_bytes(data, optimizer=grouped), grouped, 3)) == expected


@pytest.mark.needs("torch")
def test_many_groups_in_one_layer_make_their_steppers_once(monkeypatch):
    weights = {f"w{index}": np.ones(1, "f") for index in range(40)}
    model = cg.wrap(lambda p, x: x * sum(p.values()), framework="torch", params=weights)
    optimizer = cg.SGD(0.0, groups={name: {"lr": 1e-6 * (1 + index)} for index, name in enumerate(weights)})
    step(model, optimizer)
    monkeypatch.setattr("crossgrad._training.steppers.create_stepper", None)
    moved = 1 - np.concatenate(list(step(model, optimizer).get_params().values()))
    np.testing.assert_allclose(moved / moved[0], np.arange(1, 41), rtol=1e-2)


@pytest.mark.needs("torch")
def test_a_group_whose_weights_all_have_a_native_optimizer_warns():
    import torch

    native = cg.wrap(torch.nn.Linear(3, 2), optimizer=lambda module: torch.optim.SGD(module.parameters()))
    with pytest.warns(cg.CrossgradWarning, match=r"'0\.\*' has no effect") as caught:
        step(cg.chain(native, cg.Linear(2)), cg.SGD(0.1, groups={"0.*": {"lr": 0.0}}))
    assert caught[0].filename.endswith("checkpoints.py")


def test_a_group_whose_weights_all_match_an_earlier_pattern_warns():
    with pytest.warns(cg.CrossgradWarning, match="narrower pattern first"):
        step(small(0), cg.SGD(0.1, groups={"*": {"lr": 0.5}, "*bias": {"weight_decay": 0.0}}))


def test_a_config_gives_groups_and_their_schedules():
    cg.registry.schedules.register("falling.v1", func=lambda: falling)
    text = """
        "@optimizers" = "SGD.v1"
        lr = 0.1
        [groups."0.*"]
        lr = { "@schedules" = "falling.v1" }
        [groups."*"]
        weight_decay = 1
    """
    by_hand = cg.SGD(0.1, groups={"0.*": {"lr": falling}, "*": {"weight_decay": 1.0}})
    assert values(step(small(0), cg.resolve(tomllib.loads(text)), 2)) == values(step(small(0), by_hand, 2))


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ([{"params": [], "lr": 0.1}], "a dict from patterns to settings"),
        ({0: {"lr": 0.1}}, "must be a str"),
        ({"*": 0.1}, "must be a dict"),
        ({"*": {"weightdecay": 0.1}}, "Did you mean 'weight_decay'"),
        ({"0": {"bias": {"lr": 0.1}}}, "put quotes around"),
        ({"*": {"lr": "0.1"}}, r"lr of group '\*' must be a number"),
        ({"*": {"weight_decay": -1}}, "at least 0"),
        ({"*": {"weight_decay": falling}}, "must be a number"),
    ],
)
def test_malformed_groups_are_refused(groups, message):
    with pytest.raises(cg.CrossgradError, match=message):
        cg.Adam(groups=groups)
