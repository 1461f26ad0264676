"""Tracing never changes an answer: what the guard notices, and both tracing plugins against eager calls."""

import array
import collections
import contextlib
import dataclasses
import functools
import itertools
import random
import types
import warnings
from unittest.mock import Mock

import numpy as np
import pytest
from numpy.testing import assert_allclose

import crossgrad as cg
from crossgrad._models import watched_values
from crossgrad.plugin import ONE_ARRAY, PythonParts, Reach, TraceGuard, Untraceable, flatten

CALL = ONE_ARRAY.as_call(unpack=True)
SCALE = 1


class Watched:
    """What a plugin's handle does with a guard."""

    def __init__(self, native):
        self.native = native
        self.guard = TraceGuard(Reach(libraries=()), self.parts, insists=False)

    def parts(self):
        return PythonParts({"self": self.native})

    def key(self, structure=CALL):
        return self.guard.key(None, structure)


@dataclasses.dataclass(slots=True)
class Slotted:
    value: float = 0.0


class Numbers(array.array):
    """It has attributes, and its numbers are not among them."""


def make_holder():
    hidden = {}

    class Holder:
        shared = 1

        def __init__(self):
            self.number, self.zero, self.array = 1, 0.0, np.arange(4.0)
            self.table, self.ordered = {"a": 1, "b": [2]}, collections.OrderedDict(a=1, b=1)
            self.lists, self.names, self.queue = ([1], [1]), {"a"}, collections.deque([1])
            self.slotted, self.nested = Slotted(), types.SimpleNamespace(inner=types.SimpleNamespace(on=True))
            self.partial, self.lookup = functools.partial(max, key=abs), {"a": 1}.get
            self.numbers, self.view = Numbers("i", [1]), types.MappingProxyType(hidden)
            self.itself, captured = self, 1

            def read(extra=[]):  # noqa: B006
                return captured + SCALE + len(extra)

            def write():
                nonlocal captured
                captured += 1

            self.read, self.write = read, write

    holder = Holder()
    holder.hide = Mock(side_effect=hidden.update)
    return holder


CHANGES = {
    "attribute": lambda h: setattr(h, "number", 2),
    "equal value of another type": lambda h: setattr(h, "number", True),
    "sign of zero": lambda h: setattr(h, "zero", -0.0),
    "new attribute": lambda h: setattr(h, "new", None),
    "deleted attribute": lambda h: delattr(h, "number"),
    "class attribute": lambda h: setattr(type(h), "shared", 2),
    "array's order": lambda h: np.copyto(h.array, h.array[::-1]),
    "nested list": lambda h: h.table["b"].append(3),
    "renamed key": lambda h: h.table.update(c=h.table.pop("b")),
    "order of keys": lambda h: h.ordered.move_to_end("a"),
    "item that moves between lists": lambda h: h.lists[1].append(h.lists[0].pop()),
    "extension type": lambda h: setattr(h, "numbers", Numbers("i", [2])),
    "behind a view": lambda h: h.hide(a=1),
    "set": lambda h: h.names.add("b"),
    "deque": lambda h: h.queue.appendleft(0),
    "slot": lambda h: setattr(h.slotted, "value", 1.0),
    "namespace": lambda h: setattr(h.nested.inner, "on", False),
    "partial": lambda h: h.partial.keywords.update(key=None),
    "bound method": lambda h: h.lookup.__self__.clear(),
    "closure": lambda h: h.write(),
    "default": lambda h: h.read.__defaults__[0].append(1),
    "global": lambda h: globals().update(SCALE=SCALE + 1),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_is_noticed_and_a_failed_trace_undoes_it(change):
    watched = Watched(make_holder())
    before = watched.key()
    assert watched.key() == before
    with contextlib.suppress(ZeroDivisionError), watched.guard.tracing(CALL):
        change(watched.native)
        raise ZeroDivisionError
    assert watched.key() == before
    change(watched.native)
    assert watched.key() != before


def test_an_equal_value_keeps_the_key():
    watched = Watched(make_holder())
    before = watched.key()
    watched.native.table, watched.native.array = {"a": 1, "b": [2]}, np.arange(4.0)
    assert watched.key() == before


def test_arguments_are_watched():
    watched, holder = Watched(None), make_holder()

    def key(*arguments):
        return watched.key(flatten(arguments)[1].as_call(unpack=True))

    before = key(holder, 0.0)
    assert key(holder, 0.0) == before != key(holder, -0.0)
    holder.table["a"] = 2
    assert key(holder, 0.0) != before


@pytest.mark.parametrize(
    ("source", "use"),
    [
        (np.random.default_rng(), lambda source: source.normal()),
        (random.Random(), lambda source: source.random()),
        (itertools.count(), next),
        (iter([1, 2]), next),
    ],
)
def test_a_generator_counts_only_if_a_trace_uses_it(source, use):
    watched = Watched([source])
    before = watched.key()
    use(source)
    assert watched.key() == before
    with watched.guard.tracing(CALL) as idle:
        pass
    with watched.guard.tracing(CALL) as drawing:
        use(source)
    assert (idle.is_reusable, drawing.is_reusable) == (True, False)


@pytest.mark.parametrize("source", [np.random.default_rng(0), np.random.RandomState(0), random.Random(0)])
def test_a_failed_trace_gives_its_draws_back(source, monkeypatch):
    monkeypatch.setattr("threading.active_count", lambda: 1)  # earlier tests may have left threads behind
    watched = Watched(source)
    watched.key()
    with contextlib.suppress(ZeroDivisionError), watched.guard.tracing(CALL):
        drawn = source.random()
        raise ZeroDivisionError
    assert source.random() == drawn


def test_an_object_that_cannot_be_looked_at_means_eager_calls():
    class Proxy:
        def __getattribute__(self, name):
            raise RuntimeError("not connected")

    with pytest.raises(Untraceable, match=r"self\[0\].*not connected"):
        Watched([Proxy()]).key()


def test_too_much_to_check_means_eager_calls():
    deep = functools.reduce(lambda inner, _: [inner], range(watched_values.MAX_DEPTH + 1), [])
    for native in (deep, [0] * (watched_values.MAX_VALUES + 1)):
        with pytest.raises(Untraceable, match="too much to check"):
            Watched(native).key()


class Options:
    def __init__(self):
        self.shift = 0.0


def make_model(framework, compile):
    """Return a model, the object that its calls take, and the ways to change what it does."""
    closure, options = {"factors": [1.0], "uses_size": False}, Options()
    settings = types.SimpleNamespace(mask=np.ones(3, "f"), rate=0.0)

    def compute(weight, table, x, options):
        ops = cg.get_ops(x)
        # Eager JAX compiles each operation for each shape, so most of them work on the weight.
        factor = ops.tanh(weight * table["scale"] + options.shift) * ops.asarray(settings.mask)
        y = x * (ops.dropout(factor, settings.rate) * sum(closure["factors"]) + cg.get_ops().epsilon)
        if closure["uses_size"]:
            both = ops.concat([y, 3 * y])
            y = (both[: x.shape[0]] - both[x.shape[0] :]) * (x.shape[1] or 1)
        return y

    if framework == "jax":
        table = {"scale": 1.0}
        native, params = lambda p, x, options: compute(p["w"], table, x, options), {"w": np.ones(3, "f")}
    else:
        import tensorflow as tf

        class Module(tf.Module):
            def __init__(self):
                self.w, self.table = tf.Variable(tf.ones(3)), {"scale": 1.0}

            def __call__(self, x, options):
                return compute(self.w, self.table, x, options)

        native, params = Module(), None
        table = native.table
    changes = [
        lambda value: table.update(scale=value),
        lambda value: closure["factors"].append(value),
        lambda value: closure.update(uses_size=not closure["uses_size"]),
        lambda value: setattr(options, "shift", options.shift + value),
        lambda value: np.put(settings.mask, 1, value),
        lambda value: setattr(settings, "rate", value / 4),
    ]
    return cg.wrap(native, framework=framework, params=params, compile=compile), options, changes


def history(framework, compile, seed):
    """Return all that a model gives over a random sequence of shapes, modes and settings."""
    rng, optimizer, found = np.random.default_rng(seed), cg.SGD(0.05), []
    cg.seed(seed)
    model, options, changes = make_model(framework, compile)
    scope = {"epsilon": 1e-7}
    shapes = [(2, 1, 3), (3, 1, 3), (3, 2, 3), (4, 2, 3)]
    changes.append(lambda value: scope.update(epsilon=value))
    for change in rng.permutation(len(changes)):
        is_training = rng.random() < 0.5
        first, second = rng.choice(shapes, 2)
        # The last call differs from the one before in a single setting, so a stale trace would fit it.
        for is_changed, shape in ((False, first), (False, second), (True, second)):
            if is_changed:
                changes[change](float(rng.uniform(0.5, 2)))
            with cg.use_ops("numpy", **scope):
                found += results_of(model, (rng.normal(size=shape).astype("f"), options), is_training)
        if is_training:
            model.finish_update(optimizer)
    return [*found, *model.get_params().values()]


def results_of(model, X, is_training):
    if not is_training:
        return [model.predict(X)]
    Y, backprop = model.begin_update(X)
    return [Y, backprop(Y)[0]]


@pytest.mark.parametrize(
    ("framework", "seed"),
    [
        pytest.param(framework, seed, marks=pytest.mark.needs(framework))
        for framework, seeds in (("jax", 1), ("tensorflow", 3))
        for seed in range(seeds)
    ],
)
@pytest.mark.slow
def test_auto_equals_eager_over_random_shapes_and_settings(framework, seed):
    with warnings.catch_warnings(action="error", category=cg.CrossgradWarning):  # it never gives up tracing
        traced = history(framework, "auto", seed)
    for found, expected in zip(traced, history(framework, False, seed), strict=True):
        assert_allclose(found, expected, rtol=1e-3, atol=1e-4)
