import os
import re
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

from crossgrad.graph import OPERATIONS
from crossgrad.testing.tables import CASES, TableConformance
from crossgrad_tensorflow import _table


class TestTable(TableConformance):
    framework = "tensorflow"


def each_of(cases):
    return pytest.mark.parametrize("case", cases, ids=[case.name for case in cases])


def pull_back(trial, operands):
    inputs = [operands[index] for index in trial.inputs]
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        outputs = trial(*operands)
    if not inputs:
        return outputs, []
    pairs = [pair for pair in zip(outputs, trial.cotangents, strict=True) if pair[1] is not None]
    gradients = tape.gradient([y for y, _ in pairs], inputs, [tf.constant(weights) for _, weights in pairs])
    return outputs, gradients


def known_lengths(value):
    return [n if isinstance(n, int) else None for n in value.shape]


# Most operations on each element are one call of the framework's own function, so their edges are enough.
EDGES_AND_ARRAYS = [
    case for case in CASES if case.name != case.operation or not OPERATIONS[case.operation].is_elementwise
]
DIFFERENTIABLE = [case for case in CASES if TestTable().trial(case).inputs]


def curvatures(trial, operands):
    inputs = [operands[index] for index in trial.inputs]
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        _, gradients = pull_back(trial, operands)
        pairs = zip(gradients, trial.directions, strict=True)
        slope = sum((tf.reduce_sum(grad * u) for grad, u in pairs if grad is not None), tf.zeros(()))
    return tape.gradient(slope, inputs)


def tangents(trial, operands):
    inputs = [operands[index] for index in trial.inputs]
    with tf.autodiff.ForwardAccumulator(inputs, list(map(tf.constant, trial.directions))) as accumulator:
        outputs = trial(*operands)
    return accumulator.jvp(outputs)


def trial_named(name):
    return TestTable().trial(next(case for case in CASES if case.name == name))


@each_of(DIFFERENTIABLE)
@pytest.mark.slow
def test_second_derivatives(case):
    trial = TestTable().trial(case)
    trial.check_curvatures(curvatures(trial, list(map(tf.constant, trial.operands))))


@each_of([case for case in DIFFERENTIABLE if case in EDGES_AND_ARRAYS])
@pytest.mark.slow
def test_forward_mode(case):
    trial = TestTable().trial(case)
    trial.check_tangents(tangents(trial, list(map(tf.constant, trial.operands))))


@pytest.mark.parametrize("name", ["scan", "custom_gradient", "custom_gradient-loop"])
def test_second_derivatives_of_blocks_in_a_graph(name):
    trial = trial_named(name)
    traced = tf.function(lambda *operands: curvatures(trial, operands), autograph=False)
    trial.check_curvatures(traced(*trial.operands))


@pytest.mark.parametrize("name", ["custom_gradient", "custom_gradient-identity"])
def test_forward_mode_follows_a_custom_gradient_in_a_graph(name):
    trial = trial_named(name)
    traced = tf.function(lambda *operands: tangents(trial, operands), autograph=False)
    trial.check_tangents(traced(*trial.operands))


def check_with_open_shapes(case, *, jit_compile):
    """Check the outputs and gradients from a graph that does not know the free lengths."""
    trial = TestTable().trial(case)

    def run(*operands):
        outputs, gradients = pull_back(trial, operands)
        for y, value in zip(outputs, trial.graph.outputs, strict=True):
            assert y.shape.is_subtype_of(tf.TensorShape(known_lengths(value)))
        return outputs, gradients

    signature = [tf.TensorSpec(known_lengths(x), x.dtype) for x in trial.graph.body.inputs]
    outputs, gradients = tf.function(run, signature, autograph=False, jit_compile=jit_compile)(
        *trial.operands
    )
    trial.check_outputs(outputs)
    trial.check_gradients(gradients)


WITHOUT_INTEGERS = [case for case in EDGES_AND_ARRAYS if not case.name.endswith("-integers")]


@each_of([case for case in WITHOUT_INTEGERS if not OPERATIONS[case.operation].is_elementwise])
@pytest.mark.slow
def test_open_shapes(case):
    check_with_open_shapes(case, jit_compile=False)


# Of the operations on integers, these are the ones that need care under XLA.
@each_of(
    WITHOUT_INTEGERS + [case for case in CASES if re.fullmatch("(cumsum|argsort.*|take)-integers", case.name)]
)
@pytest.mark.slow
def test_open_shapes_under_xla(case):
    check_with_open_shapes(case, jit_compile=True)


@pytest.mark.parametrize("index", [3, -1])
def test_xla_gives_no_number_for_an_index_out_of_range(index):
    @tf.function(jit_compile=True, autograph=False)
    def run(x, indices):
        scattered = [_table.scatter(x, indices, x[:2], mode=mode) for mode in ("add", "max", "set")]
        return _table.take(x, indices, axis=0), *scattered, _table.take(tf.range(3), indices, axis=0)

    *floats, integers = run(tf.ones((3, 2)), tf.constant([0, index]))
    assert all(np.isnan(y).all() for y in floats)
    assert (integers.numpy() == tf.int32.min).all()


def test_xla_draws_anew_in_each_step_of_a_loop():
    @tf.function(input_signature=[tf.TensorSpec((None,), tf.int32)], jit_compile=True, autograph=False)
    def run(steps):
        def step(number):
            key = _table.fold_key(_table.new_key(0), number)
            return [_table.normal(shape=(*_table.shape_of(steps), 1000), dtype=tf.float32, key=key)]

        (draws,) = _table.scan(steps, step=step, carried=0)
        assert draws.shape.as_list() == [None, None, 1000]
        return draws

    rows = run(tf.range(3)).numpy().reshape(3, -1)
    assert np.abs(np.corrcoef(rows) - np.eye(3)).max() < 6 / np.sqrt(3000)


@pytest.mark.parametrize("name", ["take", "conv-2d-depthwise", "max_pool-2d-ties", "custom_gradient"])
def test_vectorized_map(name):
    trial = trial_named(name)
    # The other member of each batch has its elements in reverse order.
    batches = [tf.stack([np.flip(x), x]) for x in trial.operands]
    outputs, gradients = tf.vectorized_map(lambda operands: pull_back(trial, operands), batches, warn=False)
    trial.check_outputs([y[1] for y in outputs])
    trial.check_gradients([gradient[1] for gradient in gradients])


@pytest.mark.slow
def test_convolutions_need_no_onednn():
    """Its kernels have gradients that TensorFlow's own lack, and only a new process can do without it."""
    tests = f"{__file__}::TestTable::test_values_and_gradients"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", tests, "-k", "conv or pool"]
    environment = os.environ | {"TF_ENABLE_ONEDNN_OPTS": "0"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout
