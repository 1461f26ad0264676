"""Ctrl-C, as a real signal, at lines all through a call."""

import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import resuming
from support.checkpoints import X, small, step, values
from support.networks import needing

import crossgrad as cg
from crossgrad._training import interrupts

BATCH = resuming.batch(0)[0]
WITH_MODES = [needing(name) for name in ("torch", "tensorflow", "mxnet")]


@pytest.fixture(autouse=True)
def ctrl_c_raises(monkeypatch):
    monkeypatch.setattr(interrupts, "_PASS_SECONDS", 100.0)  # a busy machine must not end the wait
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    yield
    signal.signal(signal.SIGINT, before)


def run_interrupted(call, at):
    """Send Ctrl-C at that line of the call, counted from 0. Return how many lines have run."""
    lines = 0

    def trace(frame, event, argument):
        nonlocal lines
        if event == "line":
            lines += 1
            if lines - 1 == at:
                signal.raise_signal(signal.SIGINT)
        return trace

    before, raised = sys.gettrace(), False
    sys.settrace(trace)
    try:
        # A trace function that raises inside an `except` block leaves that exception current for good.
        # A generator has a current exception of its own, so later tests do not see it.
        next(call() for _ in range(1))
    except KeyboardInterrupt:
        raised = True
    finally:
        sys.settrace(before)
    assert raised == (0 <= at < lines)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    return lines


def some_lines(call, count):
    """Return lines spread over a call, with its first and last ones."""
    total = run_interrupted(call, at=-1)
    return sorted({*range(6), *range(0, total, max(1, total // count)), *range(total - 6, total)})


def modes(framework, native):
    if framework == "torch":
        import torch

        flags = [module.training for module in native.modules()]
        return flags, torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")
    if framework == "tensorflow":
        import tensorflow as tf
        from tensorflow.python.eager import record

        return record.could_possibly_record(), tf.executing_eagerly()
    if framework == "mxnet":
        from mxnet import autograd

        return autograd.is_recording(), autograd.is_training()
    import jax

    return type(jax.numpy.ones(1) + 1)  # a tracer, if a trace were left open


@pytest.mark.parametrize("native", [None, "adam"], ids=["shared", "native"])
@pytest.mark.parametrize(
    "framework", [*WITH_MODES, needing("numpy"), needing("thinc"), needing("jax", "optax", values=["jax"])]
)
def test_a_step_is_all_or_nothing(framework, native):
    model, optimizer = resuming.build([framework], seed=0, native=native)
    resuming.train(model, optimizer, range(2))

    def make_gradients():
        output, backprop = model.begin_update(BATCH)
        backprop(output - 1)

    make_gradients()
    outcomes = set()
    for line in some_lines(lambda: model.finish_update(optimizer), count=15):
        model.clear_grads()
        make_gradients()
        before, steps = model.get_params(), model._layer_set.step_counts[optimizer]
        run_interrupted(lambda: model.finish_update(optimizer), line)
        moved = {
            (array != before[name]).any() for name, array in model.get_params().items() if array.ndim == 2
        }
        cleared = not any(grad.any() for grad in model.get_grads().values())
        assert moved == {cleared} == {model._layer_set.step_counts[optimizer] == steps + 1}, line
        outcomes.add(cleared)
    assert outcomes == {False, True}


@pytest.mark.parametrize("framework", [*WITH_MODES, needing("jax")])
def test_no_interrupt_of_a_pass_leaves_a_mode_on(framework):
    options = {"mixed_precision": True} if framework == "torch" else {"compile": False}
    model = getattr(resuming, f"_{framework}")(None, **options).initialize(BATCH)
    expected = modes(framework, model.native)

    def both_passes():
        output, backprop = model.begin_update(BATCH)
        backprop(output)

    both_passes()
    for call in (lambda: model.predict(BATCH), both_passes):
        for line in some_lines(call, count=100 if framework == "torch" else 20):
            run_interrupted(call, line)
            assert modes(framework, model.native) == expected, line


def test_a_load_is_all_or_nothing():
    old, new, model = small(1).to_bytes(), small(2).to_bytes(), small(3)
    for line in some_lines(lambda: model.from_bytes(new), count=60):
        model.from_bytes(old)
        run_interrupted(lambda: model.from_bytes(new), line)
        assert model.to_bytes() in (old, new), line


def running(action):
    """Return a model that calls `action` in its forward pass."""

    def convert_outputs(model, pair, is_train):
        action()
        return pair[1], lambda dY: dY

    model = cg.Relu()
    model.convert_outputs = convert_outputs
    return model


def press_and_hang():
    signal.raise_signal(signal.SIGINT)
    time.sleep(60)
    raise AssertionError("the interrupt never came")


def test_use_params_always_gives_the_weights_back():
    model = cg.Linear(1, n_in=1)

    def visit():
        with model.use_params({"bias": [7.0]}):
            pass

    visit()
    for line in range(run_interrupted(visit, at=-1)):
        run_interrupted(visit, at=line)
        assert model.get_params()["bias"] == 0


def test_one_ctrl_c_stops_a_pass_that_hangs(monkeypatch):
    monkeypatch.setattr(interrupts, "_PASS_SECONDS", 0.05)
    with pytest.raises(KeyboardInterrupt) as raised:
        running(press_and_hang).predict(X)
    assert any(entry.name == "press_and_hang" for entry in raised.traceback)
    assert raised.value.__context__ is None


@pytest.mark.parametrize(("patience", "stepped"), [(100.0, True), (0.0, False)])
def test_a_second_ctrl_c_stops_a_step_only_after_a_while(patience, stepped, monkeypatch):
    def schedule(t):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        return 0.1

    monkeypatch.setattr(interrupts, "_STEP_SECONDS", patience)
    model = small(0)
    with pytest.raises(KeyboardInterrupt):
        step(model, cg.SGD(schedule))
    assert (values(model) != values(small(0))) == stepped


def test_a_step_inside_a_pass_is_waited_for_too(monkeypatch):
    def schedule(t):
        signal.raise_signal(signal.SIGINT)
        time.sleep(0.05)
        return 0.1

    monkeypatch.setattr(interrupts, "_PASS_SECONDS", 0.0)
    inner = small(0)
    with pytest.raises(KeyboardInterrupt):
        running(lambda: step(inner, cg.SGD(schedule))).predict(X)
    assert values(inner) != values(small(0))


def test_the_programs_own_handler_is_called_once_and_stays():
    events = []

    def handler(number, frame):
        events.append("handled")

    signal.signal(signal.SIGINT, handler)
    running(lambda: (signal.raise_signal(signal.SIGINT), events.append("ran"))).predict(X)
    assert events == ["ran", "handled"]
    assert signal.getsignal(signal.SIGINT) is handler
    for timer in threading.enumerate():
        if isinstance(timer, threading.Timer):
            assert timer.finished.is_set()


def test_a_handler_that_a_model_installs_stays_and_may_call_the_one_before():
    earlier = []

    def install():
        earlier.append(signal.signal(signal.SIGINT, lambda *args: earlier[0](*args)))

    running(install).predict(X)
    assert signal.getsignal(signal.SIGINT) is not signal.default_int_handler
    with pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)


def test_an_ignored_signal_stays_ignored_and_other_threads_work():
    with ThreadPoolExecutor(1) as pool:
        assert values(pool.submit(step, small(0), cg.SGD(0.1)).result()) != values(small(0))
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    np.testing.assert_array_equal(running(lambda: signal.raise_signal(signal.SIGINT)).predict(abs(X)), abs(X))
    assert signal.getsignal(signal.SIGINT) is signal.SIG_IGN
