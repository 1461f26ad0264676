"""Functions with state. test_kinds.py trains, embeds and translates one."""

import pickle

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_equal

import crossgrad as cg

X = np.arange(6, dtype="f").reshape(2, 3)
both_modes = pytest.mark.parametrize("compile", [False, True], ids=["eager", "traced"])


def counting(params, state, x, train):
    assert params is None
    state["total"] += tf.cast(tf.reduce_sum(x, 0), tf.float32)  # writing to the container must not stick
    return tf.cast(x, tf.float32) * state["total"] + train, {**state, "calls": state["calls"] + 1}


def counter(**options):
    state = {"calls": 0, "total": np.zeros(3, "f")}
    return cg.wrap(counting, framework="tensorflow", state=state, **options)


@both_modes
def test_only_a_training_pass_keeps_the_new_state(compile):
    model = counter(compile=compile)
    assert_equal(model.predict(X), X * X.sum(0))
    model.begin_update(X, train=False)
    assert_equal(model.get_state(), {"calls": 0, "total": np.zeros(3)})
    model.begin_update(X)
    Y, backprop = model.begin_update(X)
    assert_equal(Y, X * 2 * X.sum(0) + 1)
    assert_equal(backprop(np.ones_like(Y)), np.tile(3 * X.sum(0), (2, 1)))  # none through the old state
    assert_equal(pickle.loads(pickle.dumps(model)).get_state(), {"calls": 2, "total": 2 * X.sum(0)})


def test_mixed_precision_does_not_round_the_state():
    model = counter(mixed_precision="bfloat16")
    model.set_params({"total": np.full(3, 1 + 2**-12, "f")})
    model.begin_update(X)
    assert_equal(model.get_state()["total"], X.sum(0) + 1 + 2**-12)


@both_modes
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda params, state, x: x, "must return"),
        (lambda params, state, x: (x, {"mean": x[0], "more": x}), "adds"),
        (lambda params, state, x: (x, {"mean": x}), "changes the shape"),
    ],
)
def test_a_wrong_result_is_refused(function, message, compile):
    model = cg.wrap(function, framework="tensorflow", state={"mean": X[1]}, compile=compile)
    with pytest.raises(cg.CrossgradError, match=message):
        model.begin_update(X)
    assert_equal(model.get_state(), {"mean": X[1]})


def test_a_model_takes_no_state():
    with pytest.raises(cg.ArgumentTypeError, match="holds its own state"):
        cg.wrap(tf.Module(), state={"mean": X})
