"""The core's own behaviour, on the built-in layers."""

import collections
import dataclasses
import gc
import pickle
import types
import weakref

import numpy as np
import pytest

import crossgrad as cg
from crossgrad.testing import Conformance

X = np.random.default_rng(0).normal(size=(6, 4)).astype("f")
Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Batch:
    values: object
    note: str = "text"


def tanh_outputs(model, pair, is_train):
    y = np.tanh(pair[1])
    return y, lambda dy: dy * (1 - y * y)


def shapes(model):
    return {name: value.shape for name, value in model.get_params().items() if "weight" in name}


def in_eighths(array):
    """Round so that float32 sums are exact, in whichever order a processor's kernel adds them."""
    return np.round(array * 8) / 8


def with_exact_weights(model):
    model.set_params({name: in_eighths(value) for name, value in model.get_params().items()})
    return model


class TestBuiltInLayers(Conformance):
    framework = "numpy"
    lacks = (
        "functions", "batch_norm", "embedding", "freezing", "native_optimizer", "native_files",
        "mixed_precision", "submodule_modes", "own_losses", "constraints",
    )  # fmt: skip
    skips = (
        "test_a_derivative_sees_the_mask_of_its_pass",
        "test_a_mapped_backward_pass_equals_a_loop",
        "test_a_mapped_pass_moves_the_random_state_as_forward_does",
        "test_a_mapped_pass_raises_if_its_examples_move_state_apart",
        "test_an_immutable_array_cannot_be_written_through_a_view",
        "test_an_interrupt_leaks_no_mode",
        "test_fixed_arrays_keep_their_values",
        "test_forward_derivatives_are_right",
        "test_full_precision_is_a_context_that_ends",
        "test_loading_runs_no_code",
        "test_no_call_leaks_a_mode",
        "test_only_a_training_pass_keeps_a_functions_new_state",
        "test_reusable_residuals_serve_twice",
        "test_second_derivatives_are_right_in_both_modes",
        "test_the_declaration_imports_no_framework",
        "test_the_demo_stage_has_the_widths_asked_for",
        "test_third_derivatives_are_right",
    )

    def wrap(self, native, **options):
        return super().wrap(native, convert_outputs=tanh_outputs if native.params else None, **options)

    def dense(self, weight, bias):
        model = cg.Linear(weight.shape[1], n_in=weight.shape[0])
        model.set_params({"weight": weight.T, "bias": bias})
        return model.native

    def dropout(self):
        return cg.Dropout(0.5).native

    def lazy_dense(self, n_out):
        return cg.Linear(n_out).native

    def unconvertible_arrays(self):
        return [np.array(["text"]), np.ma.masked_array([1.0, 2.0], [True, False])]


@pytest.mark.parametrize(
    "labels",
    [np.array([0, 2, 1, 0, 0, 1]), np.eye(3)[[0, 2, 1, 0, 0, 1]], np.eye(3, dtype=int)[[0, 1, 1, 0, 0, 1]]],
)
def test_widths_come_from_the_sample_the_neighbours_and_the_labels(labels):
    model = cg.chain(cg.Linear(), cg.Relu(), cg.Dropout(0.1), cg.chain(cg.Linear(n_in=5), cg.Relu()))
    assert model.initialize(X, labels) is model
    assert shapes(model) == {"0.weight": (5, 4), "3.0.weight": (3, 5)}


def test_widths_need_no_sample_and_existing_weights_stay():
    model = cg.chain(cg.Linear(5, n_in=4), cg.Relu(), cg.Linear(2)).initialize()
    before = model.get_params()
    assert shapes(model) == {"0.weight": (5, 4), "2.weight": (2, 5)}
    np.testing.assert_equal(model.initialize(X, np.arange(6)).get_params(), before)


def test_a_width_that_cannot_be_inferred_names_its_layer():
    with pytest.raises(cg.ShapeError, match=r"layer 1 .*n_out"):
        cg.chain(cg.Linear(3), cg.Linear(), cg.Linear(2)).initialize(X)


def test_a_seed_repeats_weights_and_masks():
    def run(seed):
        cg.seed(seed)
        return cg.chain(cg.Linear(8), cg.Dropout(0.5)).begin_update(X)[0]

    np.testing.assert_equal(run(1), run(1))
    assert (run(1) != run(2)).any()


@pytest.mark.parametrize(
    "pack",
    [
        lambda x: (x,),
        lambda x: [x],
        lambda x: {"x": x},
        lambda x: collections.UserDict(x=x),
        lambda x: types.MappingProxyType({"x": x}),
        lambda x: cg.ArgsKwargs((), {"x": x}),
    ],
)
def test_containers_are_unpacked_into_arguments(pack):
    np.testing.assert_equal(cg.wrap(lambda x: x * 2, framework="numpy").predict(pack(X)), X * 2)


def test_nested_values_keep_their_types_and_order():
    tree = {"z": Pair(X, 3), "a": [Batch(X), None], "d": collections.defaultdict(list, k=X)}
    result = cg.convert(tree, "numpy", copy=True)
    assert list(result) == ["z", "a", "d"]
    assert (type(result["z"]), result["z"].right, result["a"][0].note) == (Pair, 3, "text")
    assert result["d"].default_factory is list
    assert result["a"][0].values is not X
    np.testing.assert_equal(result["a"][0].values, X)


def test_cycles_and_deep_nesting_are_refused():
    cyclic, deep = [X], X
    cyclic += [cyclic, cyclic]
    for _ in range(64):
        deep = [deep]
    cg.convert(deep, "numpy")
    for tree in (cyclic, [deep]):
        with pytest.raises(cg.ArgumentError, match="64 levels"):
            cg.Relu().predict(tree)


def test_sparse_and_masked_arrays_are_refused_by_position():
    import scipy.sparse

    for array in (scipy.sparse.csr_array(X), scipy.sparse.csr_matrix(X), np.ma.masked_less(X, 0)):
        with pytest.raises(cg.ConversionError, match=r"tree\['a'\]: .* no dense array"):
            cg.convert({"a": array}, "numpy")


@pytest.mark.needs("pandas")
def test_a_pandas_frame_is_an_array():
    import pandas as pd

    model = with_exact_weights(cg.Linear(2, n_in=3))
    frame = pd.DataFrame({"a": [0.5, 1.5], "b": [True, False], "c": pd.array([1, 2], "Int64")})
    Y, backprop = model.begin_update(frame)
    np.testing.assert_allclose(Y, model.predict(np.array([[0.5, 1, 1], [1.5, 0, 2]])))
    assert backprop(Y).dtype == np.float64


def test_converters_reshape_inputs_outputs_and_their_gradients():
    def join(model, parts, is_train):
        arguments = cg.ArgsKwargs((np.hstack([parts["a"], parts["b"]]),))
        return arguments, lambda grads: {"a": grads.args[0][:, :1], "b": grads.args[0][:, 1:]}

    def name(model, pair, is_train):
        return {"scores": pair[1], "training": is_train}, lambda dY: dY["scores"]

    plain = cg.Linear(2, n_in=4)
    model = cg.wrap(plain.native, convert_inputs=join, convert_outputs=name)
    Y, backprop = model.begin_update({"a": X[:, :1], "b": X[:, 1:], "flag": True})
    np.testing.assert_equal(Y, {"scores": plain.predict(X), "training": True})
    expected = Y["scores"] @ plain.get_params()["weight"]
    np.testing.assert_equal(backprop(Y), {"a": expected[:, :1], "b": expected[:, 1:], "flag": None})


def test_a_converter_may_take_text_and_build_on_the_default():
    plain = cg.Linear(2, n_in=1)

    def lengths(model, texts, is_train):
        arguments, _ = plain.convert_inputs(model, np.array([[len(text)] for text in texts]), is_train)
        return arguments, lambda grads: None

    model = cg.wrap(plain.native, convert_inputs=lengths)
    for texts in (["a", "bcd"], np.array(["a", "bcd"])):
        model.clear_grads()
        assert model.begin_update(texts)[1](np.ones((2, 2))) is None
        np.testing.assert_equal(model.get_grads()["weight"], [[4], [4]])


def test_a_subclass_is_run_through_its_own_methods_in_a_chain():
    class Doubling(cg.Model):
        def begin_update(self, X, train=True):
            Y, backprop = super().begin_update(X, train)
            return 2 * Y, lambda dY: backprop(2 * dY)

    model = cg.chain(Doubling.wrap(cg.Linear(2, n_in=4).native))
    Y, backprop = model.begin_update(X)
    np.testing.assert_allclose(Y, 2 * model.predict(X))
    backprop(np.ones((6, 2)))
    np.testing.assert_equal(model.get_grads()["0.bias"], [12, 12])


def test_a_subclass_is_constructed_and_decides_the_next_layers_width():
    class Repeating(cg.Model):
        def __init__(self):
            self.times = 2

        def predict(self, X):
            return np.tile(super().predict(X), self.times)

    model = cg.chain(Repeating.wrap(cg.Relu().native), cg.Linear()).initialize(X, [0, 1, 2, 0, 1, 2])
    assert shapes(model) == {"1.weight": (3, 8)}


def test_a_backprop_that_fails_half_way_adds_no_gradient():
    model = cg.chain(cg.wrap(np.sin, framework="numpy"), cg.Linear(2))
    with pytest.raises(cg.NotSupportedError, match=r"layer 0 .*cannot differentiate"):
        model.begin_update(X)[1](np.ones((6, 2)))
    assert not any(grad.any() for grad in model.get_grads().values())


def test_a_failed_schedule_changes_nothing():
    model, optimizer = cg.Linear(2, n_in=4), cg.SGD(lambda t: 1 / t)
    model.begin_update(X)[1](np.ones((6, 2)))
    before = model.get_params(), model.get_grads()
    with pytest.raises(ZeroDivisionError, match="schedule failed at step 0"):
        model.finish_update(optimizer)
    np.testing.assert_equal((model.get_params(), model.get_grads()), before)


def test_neither_a_model_nor_an_optimizer_keeps_the_other_alive():
    models, optimizers = [cg.Linear(2) for _ in range(2)], [cg.Adam(averages=True) for _ in range(2)]
    for index in range(2):
        models[index].begin_update(X)[1](np.ones((6, 2)))
        models[index].finish_update(optimizers[index])
    gone = [weakref.ref(models.pop().native), weakref.ref(optimizers.pop(0))]
    gc.collect()
    assert [reference() for reference in gone] == [None, None]


def test_pickling_a_used_optimizer_warns_that_its_state_stays_behind():
    model, optimizer = cg.Linear(2, n_in=4), cg.Adam()
    model.finish_update(optimizer)
    with pytest.warns(cg.CrossgradWarning, match="to_bytes"):
        pickle.dumps(optimizer)


def test_a_chain_is_resized_through_its_activations():
    model = cg.chain(cg.Dropout(0.1), cg.Linear(3), cg.Linear(2), cg.Relu()).initialize(X)
    inputs = in_eighths(X)
    before = with_exact_weights(model).predict(inputs)
    np.testing.assert_array_equal(model.resize_output(5).predict(inputs)[:, :2], before)
    assert shapes(model.resize_input(7)) == {"1.weight": (3, 7), "2.weight": (5, 3)}


def test_repr_shows_each_layers_framework_device_and_size():
    assert repr(cg.chain(cg.Linear(300, n_in=4), cg.Linear())).splitlines()[1:3] == [
        "  0: Linear (numpy, cpu, 1,500 weights)",
        "  1: Linear (numpy, cpu, not built)",
    ]


def test_a_native_error_keeps_its_kind_and_message_through_pickle():
    with pytest.raises(KeyError) as caught:
        cg.wrap(lambda x: {}["missing"], framework="numpy").predict(X)
    clone = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(clone, cg.CrossgradError)
    assert "layer ('<lambda>', numpy) failed on float32 (6, 4): KeyError: 'missing'" in str(clone)


@pytest.mark.parametrize(
    ("call", "builtin", "message"),
    [
        (lambda: cg.wrap(object()), TypeError, "no plugin owns a object"),
        (lambda: cg.wrap(np.sin), TypeError, "framework="),
        (lambda: cg.wrap(dict), TypeError, "instance"),
        (lambda: cg.wrap(cg.Relu()), TypeError, "already"),
        (lambda: cg.wrap(np.sin, framework="numpy", compile="yes"), ValueError, "compile"),
        (lambda: cg.chain(cg.Relu(), 3), TypeError, "layer 1"),
        (lambda: cg.chain(), ValueError, "at least one"),
        (lambda: cg.chain(cg.Relu()).native, AttributeError, "layers"),
        (lambda: setattr(cg.chain(cg.Relu()), "convert_inputs", print), AttributeError, "layers"),
        (lambda: cg.Linear(0), ValueError, "n_out"),
        (lambda: cg.Dropout(1), ValueError, "below 1"),
        (lambda: cg.Adam(-1), ValueError, "lr"),
        (lambda: cg.Adam("0.1"), TypeError, "lr"),
        (lambda: cg.seed(-1), ValueError, "seed"),
        (lambda: cg.Relu().to_device("cuda"), ValueError, "'gpu:N'"),
        (lambda: cg.Relu().predict({1: X}), TypeError, "must be strings"),
        (lambda: cg.Relu().finish_update("adam"), TypeError, "cg.Adam"),
        (lambda: cg.Relu().begin_update(X)[1]((X, X)), ValueError, "must be an array"),
        (lambda: cg.Relu().set_params(cg.Adam().averages), ValueError, "averages=True"),
        (lambda: cg.Linear(1, n_in=1).set_params({"wieght": 1}), ValueError, "Did you mean 'weight'"),
        (lambda: cg.Linear(1).set_params({"weight": 1}), RuntimeError, "initialize"),
    ],
)
def test_bad_input_gets_an_error_with_the_way_out(call, builtin, message):
    with pytest.raises(cg.CrossgradError, match=message) as caught:
        call()
    assert isinstance(caught.value, builtin)


def test_a_layer_built_by_its_first_pass_keeps_that_passes_gradients():
    model = cg.Linear(2)
    model.begin_update(X)[1](np.ones((6, 2)))
    np.testing.assert_equal(model.get_grads()["bias"], [6, 6])
