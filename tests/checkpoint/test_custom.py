"""`wrap(serialize=, deserialize=)` and the default pair."""

import numpy as np
import pytest
import safetensors.numpy
from support.checkpoints import X, holding, step, values
from support.networks import dense, dense_weights, needing

import crossgrad as cg

FRAMEWORKS = [needing(name) for name in ("torch", "tensorflow", "mxnet", "thinc")]


def native(framework, seed):
    return dense(framework, *dense_weights(3, 3, seed))


def tagged(module):
    return b"tag" + cg.default_serialize(module)


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("replace", [False, True], ids=["in place", "a new object"])
def test_a_custom_pair_builds_on_the_default_and_resumes(framework, replace):
    def deserialize(module, data, device):
        assert (data[:3], device) == (b"tag", "cpu")
        return cg.default_deserialize(native(framework, 9) if replace else module, data[3:], device)

    def make(seed):
        layer = cg.wrap(native(framework, seed), serialize=tagged, deserialize=deserialize)
        optimizer = cg.Adam(0.1, averages=True)
        return step(cg.chain(layer, cg.Linear(2, n_in=3)).initialize(X), optimizer, seed), optimizer

    (model, optimizer), (other, fresh) = make(1), make(2)
    before = other.layers[0].native
    other.from_bytes(model.to_bytes(optimizer=optimizer), optimizer=fresh)
    assert (other.layers[0].native is not before) == replace
    assert values(step(other, fresh, 2)) == values(step(model, optimizer, 2))


@pytest.mark.needs("equinox")
def test_the_default_pair_on_an_immutable_model():
    import equinox
    import jax

    first, second = (equinox.nn.Linear(3, 2, key=jax.random.key(seed)) for seed in range(2))
    loaded = cg.default_deserialize(second, cg.default_serialize(first), "cpu")
    np.testing.assert_array_equal(loaded.weight, first.weight)


@pytest.mark.needs("torch")
def test_a_new_object_may_have_another_size_and_gets_a_new_native_optimizer():
    import torch

    def make(n_out):
        return cg.wrap(
            torch.nn.Linear(3, n_out),
            optimizer=lambda module: torch.optim.Adam(module.parameters(), 0.1),
            serialize=lambda module: bytes([module.out_features]) + cg.default_serialize(module),
            deserialize=lambda _, data, device: cg.default_deserialize(
                torch.nn.Linear(3, data[0]), data[1:], device
            ),
        )

    optimizer = cg.Adam()
    model, other = step(make(5), optimizer, 2), step(make(2), optimizer)
    other.from_bytes(model.to_bytes(optimizer=optimizer), optimizer=optimizer)
    assert values(step(other, optimizer)) == values(step(model, optimizer))


@pytest.mark.needs("torch")
@pytest.mark.parametrize("result", ["raise", None, "no model"])
def test_a_deserialize_that_fails_half_way_changes_nothing(result):
    def replacing(module, data, device):
        return cg.default_deserialize(native("torch", 9), data, device)

    def failing(module, data, device):
        cg.default_deserialize(module, data, device)
        if result == "raise":
            raise KeyError("vocabulary")
        return result

    def make(seed):
        layers = [
            cg.wrap(native("torch", seed), serialize=cg.default_serialize, deserialize=function)
            for function in (replacing, failing)
        ]
        return cg.chain(native("torch", seed), *layers)

    model, optimizers = make(2), (cg.Adam(0.1), cg.Adam(0.1))
    step(model, optimizers[0])
    natives = [layer.native for layer in model.layers]
    with pytest.raises(cg.CrossgradError, match="`deserialize` function of layer 2"):
        model.from_bytes(make(1).to_bytes())
    assert [layer.native for layer in model.layers] == natives
    assert values(step(model, optimizers[0])) == values(step(make(2), optimizers[1], 2))


@pytest.mark.needs("torch")
def test_either_function_may_be_given_alone():
    source = cg.chain(native("torch", 1))
    seen = []

    def deserialize(module, data, device):
        seen.append(safetensors.numpy.load(data).keys())
        return cg.default_deserialize(module, data, device)

    model = cg.chain(cg.wrap(native("torch", 2), deserialize=deserialize)).from_bytes(source.to_bytes())
    assert values(model) == values(source)
    assert seen == [{"0.weight", "0.bias"}]
    data = cg.chain(cg.wrap(native("torch", 1), serialize=cg.default_serialize)).to_bytes()
    assert values(cg.chain(native("torch", 2)).from_bytes(data)) == values(source)


def test_custom_bytes_are_checked_before_the_function_sees_them():
    seen = []
    model = holding(None, serialize=lambda _: b"mine", deserialize=lambda f, data, _: seen.append(data) or f)
    data = model.to_bytes()
    with pytest.raises(cg.CheckpointError, match="checksum"):
        model.from_bytes(data.replace(b"mine", b"mile"))
    model.from_bytes(data)
    assert seen == [b"mine"]
    with pytest.raises(cg.CheckpointError, match="matching `deserialize`"):
        holding(None).from_bytes(data)


def test_a_serialize_that_fails_leaves_the_older_file(tmp_path):
    (tmp_path / "model").write_bytes(b"older")
    for serialize, builtin in ((lambda _: "text", TypeError), (lambda _: 1 / 0, ZeroDivisionError)):
        with pytest.raises(builtin, match="`serialize` function of layer") as raised:
            holding(None, serialize=serialize).to_disk(tmp_path / "model")
        assert isinstance(raised.value, cg.CrossgradError)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"older"]
