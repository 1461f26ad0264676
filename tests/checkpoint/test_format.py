"""The file as other programs, and later releases, see it."""

import json
import zlib
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy
from support.checkpoints import holding, manifest_of, small, split, step, values

import crossgrad as cg

VERSION_1 = Path(__file__).with_name("version-1.safetensors")


def test_the_library_reads_the_weights_under_their_names(tmp_path):
    optimizer = cg.Adam(averages=True)
    model = step(small(1), optimizer)
    model.to_disk(tmp_path / "model", optimizer=optimizer)
    loaded = safetensors.numpy.load_file(tmp_path / "model")
    weights = {name: array for name, array in loaded.items() if not name.startswith("__crossgrad__/")}
    np.testing.assert_equal(weights, model.get_params())
    with safetensors.safe_open(tmp_path / "model", "np") as file:
        metadata = file.metadata()
    assert metadata["crossgrad.format_version"] == "1"
    assert int(metadata["crossgrad.manifest_crc32"], 16) == zlib.crc32(
        metadata["crossgrad.manifest"].encode()
    )
    listed = json.loads(metadata["crossgrad.manifest"])["tensors"]
    assert {name: int(entry["crc32"], 16) for name, entry in listed.items()} == {
        name: zlib.crc32(array.tobytes()) for name, array in loaded.items()
    }
    assert (tmp_path / "model").read_bytes() == model.to_bytes(optimizer=optimizer)


def resave(path, edit):
    """Pass a checkpoint through the library, keeping its metadata."""
    with safetensors.safe_open(path, "np") as file:
        metadata = file.metadata()
    tensors = safetensors.numpy.load_file(path)
    return safetensors.numpy.save(edit(tensors), metadata)


def test_a_checkpoint_survives_being_rewritten_by_the_library(tmp_path):
    small(1).to_disk(tmp_path / "model")
    assert values(small(2).from_bytes(resave(tmp_path / "model", dict))) == values(small(1))


def test_a_tensor_that_the_library_added_or_removed_is_reported(tmp_path):
    small(1).to_disk(tmp_path / "model")
    added = resave(tmp_path / "model", lambda tensors: tensors | {"stale": np.ones(2)})
    with pytest.raises(cg.CheckpointError, match="'stale'"):
        small(2).from_bytes(added)
    with pytest.warns(cg.CrossgradWarning, match="'stale'"):
        assert values(small(2).from_bytes(added, strict=False)) == values(small(1))
    removed = resave(tmp_path / "model", lambda tensors: {n: t for n, t in tensors.items() if n != "0.bias"})
    with pytest.raises(cg.CheckpointError, match=r"missing from the file: '0\.bias'"):
        small(2).from_bytes(removed)


DTYPES = [
    *map(np.dtype, "? i1 u1 i2 u2 i4 u4 i8 u8 f2 f4 f8 c8 c16".split()),  # noqa: SIM905
    *(
        np.dtype(getattr(ml_dtypes, name))
        for name in ("bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e8m0fnu")
    ),
]


def test_every_dtype_and_shape_round_trips_and_is_aligned():
    def make(seed):
        rng = np.random.default_rng(seed)
        return holding(
            {
                f"{dtype.name} {shape}": np.asarray(
                    rng.integers(2, size=shape) * rng.uniform(1, 9, shape)
                ).astype(dtype)
                for dtype in DTYPES
                for shape in [(), (0, 3), (3, 5)]
            }
        )

    data = make(1).to_bytes()
    assert values(make(2).from_bytes(data)) == values(make(1)) != values(make(2))
    assert len(safetensors.deserialize(data)) == 3 * len(DTYPES)
    header, body = split(data)
    for dtype in DTYPES:
        start = len(data) - len(body) + header[f"{dtype.name} (3, 5)"]["data_offsets"][0]
        assert start % min(dtype.itemsize, 8) == 0


@pytest.mark.needs("torch")
def test_transposed_and_bfloat16_weights_as_torch_reads_them(tmp_path):
    import safetensors.torch
    import torch

    def make():
        module = torch.nn.Linear(3, 2).bfloat16()
        module.weight = torch.nn.Parameter(torch.randn(3, 2).bfloat16().T)
        return cg.wrap(module)

    model = make()
    model.to_disk(tmp_path / "model")
    assert torch.equal(safetensors.torch.load_file(tmp_path / "model")["weight"], model.native.weight)
    assert values(make().from_disk(tmp_path / "model")) == values(model)


def test_a_model_with_no_weights():
    data = cg.Relu().to_bytes()
    assert safetensors.numpy.load(data) == {}
    assert manifest_of(cg.Relu().from_bytes(data).to_bytes())["layers"][0]["name"] == "Relu"


def test_any_text_may_be_a_name():
    def make(value):
        return holding({name: np.full(1, value, "f") for name in ("größe", 'a"\\\n', "a/b", "")})

    assert safetensors.numpy.load(make(1).to_bytes()).keys() == make(1).get_params().keys()
    assert values(make(2).from_bytes(make(1).to_bytes())) == values(make(1))


@pytest.mark.parametrize("name", ["__metadata__", "__crossgrad__/w"])
def test_reserved_names_are_refused(name):
    with pytest.raises(cg.CheckpointError, match="reserved"):
        holding({name: np.ones(1, "f")}).to_bytes()


def test_the_version_1_file_resumes():
    """Never write this file again: it stands for those that users keep."""
    model, optimizer = small(2), cg.Adam(lambda t: 0.1 / (1 + t), averages=True)
    model.from_disk(VERSION_1, optimizer=optimizer)
    stored = safetensors.numpy.load_file(VERSION_1)
    np.testing.assert_equal(model.get_params(), {name: stored[name] for name in model.get_params()})
    step(model, optimizer, 2)
    # From the run that wrote the file, two steps later.
    np.testing.assert_allclose(model.get_params()["2.bias"], [0.2224644, 0.2130955], rtol=1e-5)
    with model.use_params(optimizer.averages):
        np.testing.assert_allclose(model.get_params()["2.bias"], [0.2121072, 0.203383], rtol=1e-5)
