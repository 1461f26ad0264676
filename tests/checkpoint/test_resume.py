"""Training state: what `optimizer=` saves and restores."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from support import resuming
from support.checkpoints import X, small, step, values
from support.networks import needing
from support.processes import xla_flags
from support.resuming import build, outcome, train

import crossgrad as cg

JAX = needing("jax", "optax", values=["jax"])
MIXES = [
    *(needing(name, values=[name]) for name in ("numpy", "torch", "tensorflow", "mxnet", "thinc")),
    JAX,
    needing("torch", "tensorflow", "mxnet", values=["torch+tensorflow+mxnet"]),
    needing("torch", "flax", values=["torch+flax"]),
]


@pytest.mark.parametrize("mix", MIXES)
def test_ten_steps_a_new_process_and_ten_more_equal_twenty(mix, tmp_path):
    expected = {}
    for name, native in (("shared", None), ("native", "adam")):
        model, optimizer = build(mix.split("+"), 1, native)
        start = model.to_bytes(optimizer=optimizer)
        train(model, optimizer, range(10))
        model.to_disk(tmp_path / name, optimizer=optimizer)
        train(model, optimizer, range(10, 20))
        expected[name] = outcome(model, optimizer)

        # Back to before the first step, which must clear all later state, waiting gradients included.
        model.begin_update(resuming.batch(0)[0])[1](resuming.batch(0)[1])
        model.from_bytes(start, optimizer=optimizer)
        train(model, optimizer, range(10))
        if "mxnet" in mix:  # it hides its generators, so saving restarts them, as the docs say
            model.to_bytes(optimizer=optimizer)
        train(model, optimizer, range(10, 20))
        assert outcome(model, optimizer) == expected[name]

    command = [
        sys.executable,
        "-P",
        resuming.__file__,
        mix,
        *(os.fspath(tmp_path / name) for name in expected),
    ]
    flags = {} if "tensorflow" in mix else xla_flags()  # another code generator would round differently
    subprocess.run(command, check=True, timeout=300, env=os.environ | flags)
    for name in expected:
        assert json.loads((tmp_path / f"{name}.json").read_text()) == expected[name]


@pytest.mark.parametrize("mix", [needing("torch"), needing("tensorflow"), needing("mxnet"), JAX])
def test_another_kind_of_native_optimizer_is_refused(mix):
    model, optimizer = build([mix], 1, "adam")
    train(model, optimizer, range(1))
    data = model.to_bytes(optimizer=optimizer)
    model, optimizer = build([mix], 2, "sgd")
    before = model.to_bytes(optimizer=optimizer)
    with pytest.raises(cg.CheckpointError, match="optimizer of layer 0"):
        model.from_bytes(data, optimizer=optimizer)
    assert model.to_bytes(optimizer=optimizer) == before


@pytest.mark.needs("torch")
@pytest.mark.parametrize(("saved", "given"), [("adam", None), (None, "adam")])
def test_a_native_optimizer_on_one_side_only_is_refused(saved, given):
    model, optimizer = build(["torch"], 1, saved)
    train(model, optimizer, range(1))
    other, fresh = build(["torch"], 2, given)
    with pytest.raises(cg.CheckpointError, match="native optimizer"):
        other.from_bytes(model.to_bytes(optimizer=optimizer), optimizer=fresh)


@pytest.mark.parametrize(
    ("saved", "given", "message"),
    [
        (cg.Adam(), cg.SGD(0.1), "was 'Adam'.* is 'SGD'"),
        (cg.SGD(0.1, 0.9), cg.SGD(0.1), "keeping 'momentum'.* keeping nothing"),
        (cg.Adam(averages=True), cg.Adam(), "averages=True"),
        (cg.Adam(), cg.Adam(averages=True), "averages=False"),
    ],
)
def test_another_kind_of_optimizer_is_refused(saved, given, message):
    source, model = step(small(1), saved), step(small(2), given)
    data, before = source.to_bytes(optimizer=saved), model.to_bytes(optimizer=given)
    with pytest.raises(cg.CheckpointError, match=message):
        model.from_bytes(data, optimizer=given)
    assert model.to_bytes(optimizer=given) == before
    with pytest.warns(cg.CrossgradWarning, match=message):
        model.from_bytes(data, optimizer=given, strict=False)
    assert values(model) == values(source)


def test_a_file_without_optimizer_state_is_refused_or_starts_afresh():
    def adam():
        return cg.Adam(lambda t: 0.1 / (1 + t), averages=True)

    optimizer, data = adam(), small(1).to_bytes()
    model = step(small(2), optimizer, 3)
    with pytest.raises(cg.CheckpointError, match="no optimizer state"):
        model.from_bytes(data, optimizer=optimizer)
    with pytest.warns(cg.CrossgradWarning, match="no optimizer state"):
        model.from_bytes(data, optimizer=optimizer, strict=False)
    fresh = small(1)
    cg.seed(5)
    step(model, optimizer, 2)
    cg.seed(5)
    assert values(step(fresh, adam(), 2)) == values(model)


def test_without_optimizer_the_random_state_is_left_alone():
    data = small(1).to_bytes(optimizer=cg.Adam())
    expected = small(1)
    model = small(2)
    cg.seed(7)
    mask = expected.begin_update(X)[0]
    cg.seed(7)
    np.testing.assert_array_equal(model.from_bytes(data).begin_update(X)[0], mask)


def test_one_optimizer_keeps_what_it_has_for_another_model():
    optimizer, alone = cg.Adam(0.1), cg.Adam(0.1)
    first, second = (cg.Linear(2, n_in=3).initialize() for _ in range(2))
    twin = second.copy()
    data = first.to_bytes(optimizer=optimizer)
    step(first, optimizer, 2)
    step(second, optimizer, 2)
    first.from_bytes(data, optimizer=optimizer)
    assert values(step(second, optimizer)) == values(step(twin, alone, 3))


@pytest.mark.needs("torch")
def test_weights_that_have_had_different_numbers_of_updates():
    import torch

    def make():
        return cg.chain(torch.nn.Linear(3, 3), torch.nn.Linear(3, 2)), cg.Adam(0.1, averages=True)

    model, optimizer = make()
    model.layers[0].native.requires_grad_(False)
    step(model, optimizer, 3)
    model.layers[0].native.requires_grad_(True)
    step(model, optimizer)
    other, fresh = make()
    other.from_bytes(model.to_bytes(optimizer=optimizer), optimizer=fresh)
    assert values(step(other, fresh, 2)) == values(step(model, optimizer, 2))


@pytest.mark.needs("torch")
def test_state_moves_to_another_framework_with_the_same_names():
    import torch

    optimizer, fresh = cg.Adam(0.1), cg.Adam(0.1)
    model = step(cg.wrap(torch.nn.Linear(3, 2)), optimizer, 3)
    other = cg.Linear(2, n_in=3).initialize().from_bytes(model.to_bytes(optimizer=optimizer), optimizer=fresh)
    expected, found = step(model, optimizer).get_params(), step(other, fresh).get_params()
    np.testing.assert_allclose(found["weight"], expected["weight"], atol=1e-6)


def test_a_native_optimizer_is_no_argument():
    with pytest.raises(cg.ArgumentTypeError, match=r"cg\.SGD or cg\.Adam"):
        small(1).to_bytes(optimizer=object())
