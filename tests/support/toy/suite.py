"""The conformance suite of the toy plugin, and a way to install that plugin with its text edited."""

import sys
import types
from pathlib import Path

import numpy as np

from crossgrad._kernel import discovery, loading
from crossgrad._kernel.framework import Framework
from crossgrad.testing import Conformance

from . import nn
from .autodiff import SparseTensor

SOURCE = Path(__file__).with_name("plugin.py").read_text()
# One record serves every edit, since the core remembers which record each type of array belongs to.
_RECORD = Framework("toy", "toy", "1", plugin=None)


def install(monkeypatch, *edits):
    """Make the toy plugin the framework "toy" for one test, with each `(old, new)` replaced in its text."""
    source = SOURCE
    for old, new in edits:
        assert source.count(old) == 1, f"{old!r} is {source.count(old)} times in the toy plugin"
        source = source.replace(old, new)
    module = types.ModuleType("edited_toy_plugin")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setattr(nn, "settings", nn.Settings())
    module.kept = []  # where a fault may keep what it should not
    exec(compile(source, module.__name__, "exec"), vars(module))
    _RECORD.plugin = module.plugin
    loading._loaded.pop(_RECORD, None)
    installed = discovery._discover()
    monkeypatch.setitem(installed.by_name, "toy", _RECORD)
    monkeypatch.setattr(discovery, "all_frameworks", lambda: [installed.by_name["numpy"], _RECORD])
    return module


class ToySuite(Conformance):
    framework = "toy"
    lacks_dtypes = ("int8",)
    memory_steps = 250

    dense = staticmethod(nn.Dense)
    dropout = staticmethod(nn.Dropout)
    batch_norm = staticmethod(nn.BatchNorm)
    embedding = staticmethod(nn.Embedding)

    def tied(self, weight):
        shared = nn.Variable(weight)
        return nn.Sequence(nn.Scale(shared), nn.Scale(shared))

    def lazy_dense(self, n_out):
        return nn.Dense(None, np.zeros(n_out, "f"))

    def regularized(self, weight):
        return nn.Scale(nn.Variable(weight, has_penalty=True))

    def constrained(self, weight):
        return nn.Scale(nn.Variable(weight, is_non_negative=True))

    def mixed_modes(self):
        model = nn.Sequence(nn.Dropout(), nn.Dropout())
        model.second.training = False
        return model

    def modes(self, model):
        return nn.settings.precision, [part.training for part in model.native.modules()]

    def freeze(self, model):
        model.native.weight.trainable = model.native.bias.trainable = False

    def freeze_bias(self, model):
        model.native.bias.trainable = False

    def native_optimizer(self, native):
        return nn.SGD()

    def native_adam(self, native):
        return nn.Adam()

    def unconvertible_arrays(self):
        return [SparseTensor(np.eye(2))]
