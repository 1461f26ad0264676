"""`residual`, `branch`, `concatenate` and `parallel` in crossgrad's own loop."""

import copy
import pickle

import numpy as np
import pytest
from support.networks import dense, dense_weights, needing

import crossgrad as cg
from crossgrad._kernel.discovery import get_framework
from crossgrad._kernel.loading import hooks_of
from crossgrad.driver import Driver
from crossgrad.plugin import Wanted, Widths, numpy_dtype

X = np.random.default_rng(0).normal(size=(6, 4)).astype("f")
LABELS = [0, 1, 2, 0, 1, 2]
L = cg.Linear


def shapes(model):
    return [value.shape for value in model.get_params().values() if value.ndim == 2]


def function(apply, framework="numpy", **options):
    return cg.wrap(apply, framework=framework, **options)


def all_four(seed=0):
    """Return a model from one array of width 4 to two, which uses a layer twice."""
    cg.seed(seed)
    shared = L(4, n_in=4)
    block = cg.residual(cg.chain(shared, cg.Relu()))
    towers = cg.parallel(cg.concatenate(L(2), L(1), axis=1), L(2))
    return cg.chain(cg.branch(block, shared), towers).initialize(X)


def step(model, optimizer):
    Y, backprop = model.begin_update(X)
    backprop(Y)
    model.finish_update(optimizer)


@pytest.mark.parametrize(
    ("make", "sample", "labels", "expected"),
    [
        (lambda: cg.residual(L()), X, None, [(4, 4)]),
        (lambda: cg.residual(cg.chain(L(2), cg.Relu(), L())), X, LABELS, [(2, 4), (4, 2)]),
        (lambda: cg.residual(cg.chain(L(2, n_in=7), L())), None, None, [(2, 7), (7, 2)]),
        (lambda: cg.chain(L(), cg.residual(L())), X, LABELS, [(3, 4), (3, 3)]),
        (lambda: cg.chain(L(), cg.residual(L(5))), X, None, [(5, 4), (5, 5)]),
        (lambda: cg.chain(L(), cg.branch(L(2), L(1, n_in=5))), X, None, [(5, 4), (2, 5), (1, 5)]),
        (lambda: cg.branch(L(), L()), X, (LABELS, np.zeros((6, 7))), [(3, 4), (7, 4)]),
        (lambda: cg.parallel(L(2), L()), (X, X[:, :1]), (None, LABELS), [(2, 4), (3, 1)]),
        (lambda: cg.residual(cg.parallel(L(), L())), (X, X[:, :1]), None, [(4, 4), (1, 1)]),
        (lambda: cg.chain(cg.concatenate(L(2, n_in=4), cg.Relu()), L(1)), None, None, [(2, 4), (1, 6)]),
        (lambda: cg.concatenate(L(), L(1)), X, LABELS, [(2, 4), (1, 4)]),
        (lambda: cg.concatenate(L(), L(), axis=-2), X, LABELS, [(3, 4), (3, 4)]),
        (lambda: cg.chain(cg.concatenate(L(2), L(2), axis=0), L(1)), X, None, [(2, 4), (2, 4), (1, 2)]),
        (
            lambda: cg.chain(cg.branch(L(2, n_in=4), L(3)), cg.parallel(L(1), L(1))),
            None,
            None,
            [(2, 4), (3, 4), (1, 2), (1, 3)],
        ),
    ],
)
def test_widths_are_inferred_through_branches(make, sample, labels, expected):
    assert shapes(make().initialize(sample, labels)) == expected


@pytest.mark.parametrize("make", [cg.concatenate, cg.branch])
def test_a_width_that_two_layers_could_share_is_not_guessed(make):
    with pytest.raises(cg.ShapeError, match=r"layer 0 .*n_out cannot be inferred"):
        make(L(), L()).initialize(X, LABELS)


def test_a_driver_reports_the_widths_of_the_whole():
    assert Driver(cg.concatenate(L(2, n_in=4), L(3))).get_widths() == Widths(4, 5)
    assert Driver(cg.branch(L(2, n_in=4), L(3))).get_widths() == Widths(4, None)
    assert Driver(cg.parallel(L(2, n_in=4), L(3))).get_widths() == Widths()
    assert Driver(cg.residual(L())).get_widths() == Widths(preserved=True)


def test_resizing_reaches_a_layer_outside_the_branches():
    model = cg.chain(L(3), cg.concatenate(L(1), L(1)), L(2), cg.residual(cg.Relu())).initialize(X)
    assert shapes(model.resize_input(7).resize_output(5)) == [(3, 7), (1, 3), (1, 3), (5, 2)]


@pytest.mark.parametrize("side", ["input", "output"])
@pytest.mark.parametrize(
    "make",
    [
        lambda: cg.residual(L()),
        lambda: cg.branch(L(2), L(2)),
        lambda: cg.chain(cg.concatenate(cg.Relu(), cg.Relu()), L(2), cg.concatenate(cg.Relu(), cg.Relu())),
    ],
)
def test_resizing_through_branches_is_refused(make, side):
    model = make().initialize(X)
    before = model.get_params()
    with pytest.raises(cg.NotSupportedError, match=f"cannot resize the {side} of"):
        getattr(model, f"resize_{side}")(9)
    np.testing.assert_equal(model.get_params(), before)


def test_repr_shows_the_tree():
    assert repr(cg.residual(cg.concatenate(cg.Relu(), L(), axis=0))).splitlines() == [
        "residual(",
        "  0: concatenate(",
        "    0: Relu (numpy, cpu, 0 weights)",
        "    1: Linear (numpy, cpu, not built)",
        "    axis=0",
        "  )",
        ")",
    ]


@pytest.mark.parametrize("clone", [cg.Model.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_independent_and_keeps_its_ties(clone):
    model = all_four()
    before = model.predict(X)
    other = clone(model)
    step(other, cg.SGD(0.01))
    np.testing.assert_equal(model.predict(X), before)
    step(model, cg.SGD(0.01))
    assert repr(other) == repr(model)
    np.testing.assert_equal(other.get_params(), model.get_params())


def test_a_checkpoint_resumes_exactly_and_can_be_inspected(tmp_path, capsys):
    from crossgrad._cli import main

    model, optimizer, resumed, other = all_four(), cg.Adam(0.1), all_four(seed=1), cg.Adam(0.1)
    step(model, optimizer)
    model.to_disk(tmp_path / "model", optimizer=optimizer)
    resumed.from_disk(tmp_path / "model", optimizer=other)
    step(model, optimizer)
    step(resumed, other)
    np.testing.assert_equal(resumed.get_params(), model.get_params())
    assert main(["inspect", str(tmp_path / "model")]) == 0
    rows = [line.split()[:2] for line in capsys.readouterr().out.splitlines()]
    assert ["0.0.0.0", "Linear"] in rows
    assert ["1.0.1.weight", "float32"] in rows


def test_a_config_builds_them():
    def block(name, **arguments):
        return {"@layers": f"{name}.v1", **arguments}

    relu = block("Relu")
    towers = block("parallel", layers=[block("residual", layer=relu), relu])
    tree = block("chain", layers=[block("branch", layers=[relu, relu]), towers])
    Y = cg.resolve({"model": block("concatenate", layers=[tree, tree], axis=0)})["model"].predict(X)
    np.testing.assert_equal(Y, (np.vstack([2 * X.clip(0)] * 2), np.vstack([X.clip(0)] * 2)))


def test_an_output_without_a_gradient_leaves_its_layer_alone():
    model = cg.branch(L(2, n_in=4), cg.concatenate(cg.residual(L(4, n_in=4)), cg.Relu()))
    dX = model.begin_update(X)[1]([np.ones((6, 2)), None])
    np.testing.assert_allclose(dX, np.ones((6, 2)) @ model.get_params()["0.weight"], rtol=1e-6)
    assert [grad.any() for grad in model.get_grads().values()] == [True, True, False, False]


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (lambda Y: (X, Y[1]), r"dY\[0\] has shape \(6, 4\)"),
        (lambda Y: (Y[0] * 1j, Y[1]), r"dY\[0\] is complex"),
        (lambda Y: Y[0], "tuple or list of 2"),
        (lambda Y: Y[:1], "not one of 1"),
    ],
)
def test_a_wrong_gradient_can_be_corrected(wrong, message):
    model, twin = all_four(), all_four()
    Y, backprop = model.begin_update(X)
    with pytest.raises(cg.ShapeError, match=message):
        backprop(wrong(Y))
    np.testing.assert_equal(backprop(Y), twin.begin_update(X)[1](Y))
    np.testing.assert_equal(model.get_grads(), twin.get_grads())


def test_no_branch_is_asked_for_an_input_gradient_that_nobody_wants():
    model = cg.concatenate(L(2, n_in=4), cg.chain(function(np.sin), L(1, n_in=4)))
    Y, backward = Driver(model).forward(X, True, Wanted((False,), weights=True))
    _, grads = backward([np.ones_like(Y)], 1.0)
    np.testing.assert_allclose(grads["1.1.weight"][0], np.sin(X).sum(0), rtol=1e-5)


@pytest.mark.parametrize("method", ["predict", "begin_update"])
def test_a_layer_that_reuses_its_output_buffer_spoils_no_value_that_waits(method):
    buffer = np.empty_like(X)
    double = function(lambda x: np.multiply(x, 2, out=buffer))
    pair = function(lambda x: (x, np.multiply(x, 3, out=buffer)))
    for model, given, expected in (
        (cg.parallel(double, double), (X, -X), (2 * X, -2 * X)),
        (cg.chain(double, cg.residual(double)), X, 6 * X),
        (cg.chain(pair, cg.parallel(double, double)), X, (2 * X, 6 * X)),
    ):
        result = getattr(model, method)(given)
        np.testing.assert_equal(result if method == "predict" else result[0], expected)


@pytest.mark.needs("torch")
def test_nested_values_are_added_by_key():
    swap = function(lambda a, b: {"b": 2 * a, "a": 3 * b}, "torch")
    Y, backprop = cg.residual(swap).begin_update({"a": X, "b": X**2})
    np.testing.assert_equal(Y, {"a": X + 3 * X**2, "b": X**2 + 2 * X})
    np.testing.assert_equal(backprop({"a": X}), {"a": X, "b": 3 * X})


def test_branches_may_take_text():
    def reader(measure):
        def convert(model, texts, is_train):
            return cg.ArgsKwargs((np.array([[measure(text)] for text in texts]),)), lambda grads: None

        return cg.wrap(L(1, n_in=1).native, convert_inputs=convert)

    model = cg.concatenate(reader(len), reader(lambda text: text.count("a")))
    assert model.begin_update(["a", "bad"])[1](np.ones((2, 2))) is None
    assert [model.get_grads()[f"{index}.weight"].item() for index in range(2)] == [4, 2]


def test_gradients_that_cannot_be_added_are_not_dropped():
    def to_lists(model, pair, is_train):
        return pair[1].tolist(), np.array

    def from_lists(model, rows, is_train):
        return cg.ArgsKwargs((np.array(rows),)), lambda grads: grads.args[0].tolist()

    head = cg.wrap(cg.Relu().native, convert_inputs=from_lists)
    model = cg.chain(cg.wrap(L(2, n_in=4).native, convert_outputs=to_lists), cg.branch(head, head))
    Y, backprop = model.begin_update(X)
    with pytest.raises(cg.NotSupportedError, match="holds no arrays"):
        backprop(Y)


@pytest.mark.parametrize("framework", ["numpy", *map(needing, ("torch", "tensorflow", "jax", "mxnet"))])
class TestInEachFramework:
    def identity(self, framework):
        return cg.Dropout(0) if framework == "numpy" else function(lambda x: x * 1, framework, compile=False)

    def test_the_next_layer_gets_that_frameworks_array(self, framework):
        seen = []

        def look(model, x, is_train):
            seen.append(type(x))
            return cg.ArgsKwargs((x,)), None

        own, last = self.identity(framework), cg.wrap(cg.Relu().native, convert_inputs=look)
        for merged in (cg.residual(own), cg.concatenate(own, cg.Relu())):
            cg.chain(merged, last).predict(X)
        assert seen == [type(cg.convert(X, framework))] * 2

    @pytest.mark.parametrize(("shape", "axis"), [((2, 3, 4), 1), ((2, 3, 4), -3), ((3,), 0), ((0, 3), -1)])
    def test_any_axis_is_joined_and_cut(self, framework, shape, axis):
        x = np.random.default_rng(0).normal(size=shape).astype("f")
        own = self.identity(framework)
        Y, backprop = cg.concatenate(own, cg.residual(own), axis=axis).begin_update(x)
        np.testing.assert_equal(Y, np.concatenate([x, 2 * x], axis))
        np.testing.assert_allclose(backprop(Y), 5 * x, rtol=1e-6)

    def test_arrays_without_axes_are_added(self, framework):
        Y, backprop = cg.residual(self.identity(framework)).begin_update(np.array(3, "f"))
        np.testing.assert_array_equal(Y, np.array(6, "f"), strict=True)
        np.testing.assert_array_equal(backprop(Y), np.array(12, "f"), strict=True)

    def test_the_wider_dtype_wins(self, framework):
        layer = dense(framework, *dense_weights(4, 4, seed=0))
        for x, dtype in ((X.astype("d") + 1e-12, "d"), (X.astype("e"), "f"), (X.astype("i"), "f")):
            if x.dtype.kind == "i":  # a dense layer takes no integers
                layer = cg.chain(function(lambda x: X), layer)
            alone = cg.chain(layer).predict(x)
            np.testing.assert_array_equal(cg.residual(layer).predict(x), x.astype(dtype) + alone, strict=True)


@pytest.mark.needs("torch")
def test_arrays_of_a_plugin_without_portable_operations_are_joined_too(monkeypatch):
    monkeypatch.delitem(hooks_of(get_framework("torch")).implemented, "array_ops")
    model = cg.concatenate(function(lambda x: 2 * x, "torch"), function(lambda x: x[:, :1], "torch"))
    Y, backprop = model.begin_update(X)
    np.testing.assert_equal(Y, np.hstack([2 * X, X[:, :1]]))
    np.testing.assert_equal(backprop(np.ones_like(Y))[0], [3, 2, 2, 2])


def test_two_kinds_of_half_precision_are_joined_in_float32():
    half, brain = (function(lambda x, name=name: x.astype(numpy_dtype(name))) for name in ("e", "bfloat16"))
    expected = np.hstack([each.predict(X).astype("f") for each in (half, brain)])
    np.testing.assert_array_equal(cg.concatenate(half, brain).predict(X), expected, strict=True)


@pytest.mark.needs("torch")
def test_an_overflow_in_one_branch_skips_the_whole_step():
    import torch

    def make(**options):
        cg.seed(0)
        return cg.residual(cg.concatenate(cg.wrap(torch.nn.Linear(4, 2), **options), L(2, n_in=4)))

    scaler = cg.GradScaler(2.0**20)
    model, twin = make(mixed_precision="float16", grad_scaler=scaler), make()
    before, dY = model.get_params(), np.full((6, 4), 0.05, "f")
    skipped = 0
    while skipped < 9 and all(np.array_equal(model.get_params()[name], before[name]) for name in before):
        dX = model.begin_update(X)[1](dY)
        model.finish_update(cg.SGD(1.0))
        skipped += 1
    assert 1 < skipped < 9
    np.testing.assert_allclose(dX, twin.begin_update(X)[1](dY), atol=1e-3)
    twin.finish_update(cg.SGD(1.0))
    for name, value in twin.get_params().items():
        np.testing.assert_allclose(model.get_params()[name], value, atol=1e-3)


@pytest.mark.needs("torch")
def test_a_weight_that_two_towers_share_takes_one_step():
    import torch

    first, second = torch.nn.Linear(4, 2, bias=False), torch.nn.Linear(4, 2, bias=False)
    second.weight, before = first.weight, first.weight.detach().numpy().copy()
    model = cg.parallel(first, second)
    model.begin_update((X, X**2))[1]((np.ones((6, 2)),) * 2)
    model.finish_update(cg.SGD(1.0))
    assert list(model.get_params()) == ["0.weight"]
    np.testing.assert_allclose(second.weight.detach(), before - (X + X**2).sum(0), rtol=1e-5)


def too_deep():
    model = cg.Relu()
    for _ in range(64):
        model = cg.residual(cg.chain(model))
    np.testing.assert_equal(model.begin_update(-np.ones(1))[1](np.ones(1)), [64])
    cg.branch(model)


@pytest.mark.parametrize(
    ("call", "builtin", "message"),
    [
        (lambda: cg.branch(), ValueError, "at least one"),
        (lambda: cg.parallel(cg.Relu(), 3), TypeError, "layer 1 of parallel"),
        (lambda: cg.concatenate(cg.Relu(), axis=None), TypeError, "axis must be an integer"),
        (lambda: cg.residual(cg.Relu()).native, AttributeError, "a residual has no single"),
        (too_deep, ValueError, "64 levels"),
        (lambda: cg.chain(cg.residual(L(1))).predict(X), ValueError, r"layer 0 \(residual\).*\(6, 1\)"),
        (lambda: cg.residual(cg.branch(cg.Relu())).begin_update(X), ValueError, "nested alike"),
        (lambda: cg.residual(function(np.invert)).predict(X > 0), TypeError, "booleans"),
        (lambda: cg.residual(function(np.fft.fft)).predict(X), TypeError, "real and complex"),
        (lambda: cg.concatenate(function(lambda x: "text")).predict(X), ValueError, "needs arrays"),
        (lambda: cg.concatenate(L(1), L(2), axis=0).predict(X), ValueError, "differ only in axis 0"),
        (lambda: cg.concatenate(L(1), axis=2).predict(X), ValueError, "an axis 2"),
        (lambda: cg.concatenate(L(1), function(lambda x: x[:, 0])).predict(X), ValueError, "differ only"),
        (lambda: cg.parallel(L(1), L(1)).predict(X[:2]), ValueError, "not one array.*cg.branch"),
        (lambda: cg.parallel(L(1), L(1)).begin_update([X] * 3), ValueError, "not one of 3"),
        (lambda: cg.parallel(L(1)).initialize({"x": X}), ValueError, "not a dict"),
    ],
)
def test_bad_input_gets_an_error_with_the_way_out(call, builtin, message):
    with pytest.raises(cg.CrossgradError, match=message) as caught:
        call()
    assert isinstance(caught.value, builtin)
