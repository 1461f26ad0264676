"""Factories that need no framework."""

import ctypes
import os
import subprocess
import sys
import time
import weakref
from pathlib import Path

import numpy as np

import crossgrad as cg


class TrayEmpty(KeyError):
    pass


def _function(function):
    return cg.wrap(function, framework="numpy")


def _jam(message):
    raise TrayEmpty(message)


def _act(x, action=None, argument=None):
    if action is not None:
        print(f"about to {action}")
    if action == "raise":
        _jam(argument)
    elif action == "segfault":
        ctypes.string_at(0)
    elif action == "exit":
        sys.exit(argument)
    elif action == "exit with a child":
        if os.fork() == 0:
            time.sleep(60)  # with the worker's pipes open
        os._exit(argument)
    elif action == "sleep":
        time.sleep(argument)
    elif action == "sleep holding the lock":
        ctypes.PyDLL(None).sleep(argument)
    elif action == "start a child":
        return subprocess.Popen(["sleep", "60"]).pid
    elif action == "print":
        print(argument)
        os.write(2, b"\xff raw bytes\n")
        assert sys.stdin.read() == ""
    elif action == "return an object":
        return {"fine": x, "parts": [1, Path()]}
    elif action == "getenv":
        return os.environ[argument]
    return x * 2


def actor():
    """Doubles `x`, having first done as its second argument says."""
    return _function(_act)


def echo():
    return _function(lambda *args, **kwargs: (args, kwargs))


def describe():
    return _function(lambda value: (type(value).__name__, value.mask.sum()))


def private_output():
    import collections
    import dataclasses

    pair = collections.namedtuple("Pair", "first second")
    record = dataclasses.make_dataclass("Record", ["pair", "label"])
    return _function(lambda x: x.pair.second if isinstance(x, record) else record(pair(x, -x), "text"))


def mlp(width=5, n_out=3, rate=0.0):
    return cg.chain(cg.Linear(width), cg.Relu(), cg.Dropout(rate), cg.Linear(n_out))


def branching():
    towers = cg.parallel(cg.concatenate(cg.Linear(2), cg.Linear(1)), cg.Linear(3))
    return cg.chain(cg.branch(cg.residual(cg.Linear()), cg.Relu()), towers)


def linear(n_out=None, n_in=None):
    return cg.Linear(n_out, n_in=n_in)


def watched(marker):
    """A linear layer that creates the file `marker` when the residuals of a pass are freed."""

    def convert_outputs(model, pair, is_train):
        def reverse(dY):
            return dY

        weakref.finalize(reverse, Path(marker).touch)
        return pair[1], reverse

    return cg.wrap(cg.Linear(2, n_in=2).native, convert_outputs=convert_outputs)


def text_reader():
    def count_vowels(model, texts, is_train):
        counts = np.array([[text.count(vowel) for vowel in "aeiou"] for text in texts], np.float32)
        return cg.ArgsKwargs((counts,)), lambda grads: None

    return cg.wrap(cg.Linear(2, n_in=5).native, convert_inputs=count_vowels)


class _AddsSquares(cg.Model):
    """Its backprop reads `X`, which by then must not have been overwritten."""

    def predict(self, X):
        return super().predict(X) + X[:, :3] ** 2

    def begin_update(self, X, train=True):
        Y, backprop = super().begin_update(X, train)
        return Y + X[:, :3] ** 2, lambda dY: backprop(dY) + np.pad(2 * X[:, :3] * dY, [(0, 0), (0, 1)])


def subclassed():
    return _AddsSquares.wrap(cg.Linear(3, n_in=4).native)


def own_format():
    def serialize(native):
        return cg.default_serialize(native)[::-1]

    def deserialize(native, data, device):
        return cg.default_deserialize(cg.Linear(3, n_in=4).native, data[::-1], device)

    return cg.wrap(cg.Linear(3, n_in=4).native, serialize=serialize, deserialize=deserialize)


def own_format_in_a_chain():
    return cg.chain(own_format(), cg.Relu())


def tidy(marker):
    import atexit

    atexit.register(Path(marker).touch)
    return cg.Relu()


def nothing():
    pass


def not_a_model():
    return object()


def failing():
    _jam("no paper")


def hanging():
    time.sleep(60)


class _Swapping(cg.Model):
    def predict(self, X):
        return X[::-1]


def swap():
    return _Swapping.wrap(cg.Relu().native)


def dense_with_dropout(rate):
    return cg.chain(cg.Linear(5), cg.Relu(), cg.Dropout(rate))


def untraceable():
    return cg.chain(_function(np.tanh), cg.Relu(), _function(np.sin))


def on_a_core_that_cannot_trace():
    sys.modules["crossgrad_isolate._worker.models"]._CORE_TRACES = False
    return cg.Relu()
