"""Which tensors reach which weights, and that a load is all or nothing."""

import tracemalloc
import warnings

import numpy as np
import pytest
import safetensors.numpy
from support.checkpoints import X, holding, small, step, values
from support.networks import as_model, dense, dense_weights, needing

import crossgrad as cg


def filled(value, **sizes):
    return holding({name: np.full(size, value, "f") for name, size in sizes.items()})


def test_another_models_file_lists_every_difference():
    data = holding(
        {"a": np.ones(2, "f"), "b": np.ones(3, "f"), "c": np.ones(2), "old": np.ones(1)}
    ).to_bytes()
    model = filled(5, a=2, b=2, c=2, new=2)
    expected = [
        "'b' is float32 of shape (2,) in the model and float32 of shape (3,) in the file",
        "'c' is float32 of shape (2,) in the model and float64 of shape (2,) in the file",
        "missing from the file: 'new'",
        "not in the model: 'old'",
    ]
    with pytest.raises(cg.CheckpointError) as raised:
        model.from_bytes(data)
    assert [line for line in expected if line not in str(raised.value)] == []
    assert values(model) == values(filled(5, a=2, b=2, c=2, new=2))

    with pytest.warns(cg.CrossgradWarning) as caught:
        model.from_bytes(data, strict=False)
    (warning,) = caught
    assert [line for line in expected if line not in str(warning.message)] == []
    assert warning.filename == __file__
    assert {name: array[0] for name, array in model.get_params().items()} == {
        "a": 1,
        "b": 5,
        "c": 5,
        "new": 5,
    }


def test_a_warning_that_is_made_an_error_changes_nothing():
    model = filled(5, a=2)
    with warnings.catch_warnings(), pytest.raises(cg.CrossgradWarning):
        warnings.simplefilter("error")
        model.from_bytes(filled(1, a=2, b=2).to_bytes(), strict=False)
    assert values(model) == values(filled(5, a=2))


def test_names_in_an_error_cannot_drive_a_terminal():
    with pytest.raises(cg.CheckpointError) as raised:
        filled(1, a=1).from_bytes(holding({"\x1b[2J": np.ones(1)}).to_bytes())
    assert "\x1b" not in str(raised.value)


def test_a_lazy_layer_must_be_initialized_first(tmp_path):
    data, lazy = small(1).to_bytes(), cg.chain(cg.Linear(4), cg.Dropout(0.25), cg.Linear(2))
    for call in (lazy.to_bytes, lambda: lazy.to_disk(tmp_path / "model"), lambda: lazy.from_bytes(data)):
        with pytest.raises(cg.StateError, match=r"layer 0 .*initialize"):
            call()
    assert list(tmp_path.iterdir()) == []
    assert values(lazy.initialize(X).from_bytes(data)) == values(small(1))


def test_a_waiting_backprop_is_stale_after_a_load():
    model = small(1)
    output, backprop = model.begin_update(X)
    model.from_bytes(small(2).to_bytes())
    with pytest.raises(cg.StateError):
        backprop(output)


def test_the_model_keeps_no_hold_on_the_data():
    data = bytearray(small(1).to_bytes())
    model = small(2).from_bytes(data)
    data[:] = bytes(len(data))
    assert values(model) == values(small(1))


def test_one_layer_twice_in_a_nested_chain():
    def make(seed):
        cg.seed(seed)
        layer = cg.Linear(3, n_in=3)
        return cg.chain(cg.chain(cg.Relu(), layer), layer).initialize(X)

    assert safetensors.numpy.load(make(1).to_bytes()).keys() == {"0.1.weight", "0.1.bias"}
    assert values(make(2).from_bytes(make(1).to_bytes())) == values(make(1))


@pytest.mark.parametrize("size", [3, 2**21], ids=["in memory", "in a file"])
@pytest.mark.parametrize("failure", [RuntimeError, KeyboardInterrupt])
def test_a_hook_that_fails_half_way_changes_nothing(size, failure, monkeypatch):
    def make(seed):
        rng = np.random.default_rng(seed)
        return cg.chain(*(holding({name: rng.random(size, "f") for name in "ab"}) for _ in range(2)))

    model = make(2)
    hooks, last, failed = model.layers[1]._layer.hooks, model.layers[1]._layer.handle, []
    deserialize = hooks.deserialize

    def failing(handle, arrays):
        deserialize(handle, arrays)
        if handle is last and not failed:
            failed.append(True)
            raise failure("out of memory")

    monkeypatch.setattr(hooks, "deserialize", failing)
    with pytest.raises(failure, match="out of memory"):
        model.from_bytes(make(1).to_bytes())
    assert values(model) == values(make(2))


def test_a_failure_in_the_last_step_of_a_resume_changes_nothing(monkeypatch):
    saved, optimizer = cg.Adam(averages=True), cg.Adam(averages=True)
    data = step(small(1), saved, 2).to_bytes(optimizer=saved)
    model = step(small(2), optimizer, 3)
    before = model.to_bytes(optimizer=optimizer)
    expected = values(step(model, optimizer))
    model.from_bytes(before, optimizer=optimizer)
    hooks = model.layers[1]._layer.hooks
    set_random_state = hooks.set_random_state

    def failing(handle, state):
        set_random_state(handle, state)
        monkeypatch.undo()
        raise RuntimeError("no such generator")

    monkeypatch.setattr(hooks, "set_random_state", failing)
    with pytest.raises(cg.CrossgradError, match="no such generator"):
        model.from_bytes(data, optimizer=optimizer)
    assert model.to_bytes(optimizer=optimizer) == before
    assert values(step(model, optimizer)) == expected


def test_extra_memory_is_under_a_quarter_of_the_model_and_its_largest_tensor(tmp_path):
    tracemalloc.start()
    try:
        model = holding({f"w{index}": np.full(2**20, index, "f") for index in range(24)})
        for action in (model.to_disk, model.from_disk):
            tracemalloc.reset_peak()
            before = tracemalloc.get_traced_memory()[0]
            action(tmp_path / "model")
            assert tracemalloc.get_traced_memory()[1] - before < (24 / 4 + 1) * 2**22
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("in_file", "in_model"), [("", ""), ("module.", ""), ("", "module."), ("module.",) * 2]
)
def test_plain_safetensors_with_or_without_a_module_prefix(in_file, in_model, tmp_path):
    safetensors.numpy.save_file(
        {f"{in_file}w": np.arange(3, dtype="f")}, tmp_path / "any.bin", {"format": "pt"}
    )
    model = holding({f"{in_model}w": np.zeros(3, "f")}).from_disk(tmp_path / "any.bin")
    np.testing.assert_equal(model.get_params(), {f"{in_model}w": [0, 1, 2]})


def tied_pair():
    import torch

    first, second = torch.nn.Linear(3, 3, bias=False), torch.nn.Linear(3, 3, bias=False)
    second.weight = first.weight
    return first, second


@pytest.fixture(params=["within a layer", "across layers"])
def tied(request):
    import torch

    if request.param == "across layers":
        return lambda: cg.chain(*tied_pair())
    return lambda: cg.wrap(torch.nn.Sequential(*tied_pair()))


@pytest.mark.needs("torch")
def test_a_tied_weight_is_stored_once_and_resumes(tied):
    import torch

    optimizer, fresh = cg.Adam(0.1), cg.Adam(0.1)
    model = step(tied(), optimizer)
    assert safetensors.numpy.load(model.to_bytes()).keys() == {"0.weight"}
    untied = cg.chain(*(torch.nn.Linear(3, 3, bias=False) for _ in range(2))).from_bytes(model.to_bytes())
    np.testing.assert_array_equal(untied.predict(X), model.predict(X))
    other = tied().from_bytes(model.to_bytes(optimizer=optimizer), optimizer=fresh)
    assert values(step(other, fresh)) == values(step(model, optimizer))


@pytest.mark.needs("torch")
def test_plain_safetensors_may_have_either_or_both_names_of_a_tied_weight(tied):
    weight = np.arange(9, dtype="f").reshape(3, 3)
    for names in (["0.weight"], ["1.weight"], ["0.weight", "1.weight"]):
        model = tied().from_bytes(safetensors.numpy.save(dict.fromkeys(names, weight)))
        np.testing.assert_equal(model.get_params(), {"0.weight": weight})
    with pytest.raises(cg.CheckpointError, match="one tied weight in the model, and differ"):
        tied().from_bytes(safetensors.numpy.save({"0.weight": weight, "1.weight": weight + 1}))


def network(framework, seed, n_out=2):
    return as_model(dense(framework, *dense_weights(3, n_out, seed)))


def torch_file(native, path):
    import torch

    torch.save({f"module.{name}": value for name, value in native.state_dict().items()}, path)


def keras_file(native, path):
    native.save_weights(path.with_suffix(".weights.h5"))
    path.with_suffix(".weights.h5").rename(path)


def keras_network(seed, n_out=2):
    import keras

    return cg.wrap(keras.Sequential([keras.Input((3,)), dense("tensorflow", *dense_weights(3, n_out, seed))]))


@pytest.mark.parametrize("framework", [needing(name) for name in ("torch", "tensorflow", "mxnet")])
def test_a_frameworks_own_file_is_recognised_by_content(framework, tmp_path):
    make = keras_network if framework == "tensorflow" else lambda *args: network(framework, *args)
    write = {"torch": torch_file, "tensorflow": keras_file}.get(
        framework, lambda native, path: native.save_parameters(str(path))
    )
    source, path = make(1), tmp_path / "weights.safetensors"
    write(source.native, path)
    assert values(make(2).from_disk(path)) == values(source)
    with pytest.raises(cg.CheckpointError, match="shape"):
        make(2, 5).from_disk(path)
    with pytest.raises(cg.CheckpointError, match="no optimizer state"):
        make(2).from_disk(path, optimizer=cg.Adam())
    with pytest.raises(cg.CheckpointError, match="one of the chain's `layers`"):
        cg.chain(make(2)).from_disk(path)
    with pytest.raises(cg.CheckpointError, match="no weights file of numpy"):
        network("numpy", 2).from_disk(path)
