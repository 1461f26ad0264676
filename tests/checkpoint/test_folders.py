"""Folders of shards, written here without transformers."""

import json
import os
import tracemalloc

import numpy as np
import pytest
import safetensors.numpy
from support.checkpoints import holding, values

import crossgrad as cg

INDEX = "model.safetensors.index.json"
SAVED = {name: np.arange(3, dtype="f") + 10 * position for position, name in enumerate("abcd")}
SHARDS = {"one.safetensors": "ac", "two.safetensors": "bd"}
WEIGHT_MAP = {name: shard for shard, names in SHARDS.items() for name in names}


def fresh(dtype="f"):
    return holding({name: np.full(3, -1, dtype) for name in SAVED})


def write_index(folder, weight_map, name=INDEX):
    (folder / name).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}, indent=2))


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "model").mkdir()
    for shard, names in SHARDS.items():
        safetensors.numpy.save_file({name: SAVED[name] for name in names}, tmp_path / "model" / shard)
    write_index(tmp_path / "model", WEIGHT_MAP)
    return tmp_path / "model"


def assert_refused(path, message, kind=cg.CheckpointError):
    model = fresh()
    with pytest.raises(kind, match=message) as raised:
        model.from_disk(path, strict=False)
    assert isinstance(raised.value, cg.CrossgradError)
    assert values(model) == values(fresh())


def test_a_folder_or_its_index_loads(folder):
    for path in (folder, folder / INDEX):
        assert values(fresh().from_disk(path)) == values(holding(SAVED))


def test_a_chain_loads_from_a_folder_that_has_its_names(tmp_path):
    safetensors.numpy.save_file({"0.a": SAVED["a"], "1.b": SAVED["b"]}, tmp_path / "model.safetensors")
    model = cg.chain(*(holding({name: np.zeros(3, "f")}) for name in "ab")).from_disk(tmp_path)
    np.testing.assert_equal(model.get_params(), {"0.a": SAVED["a"], "1.b": SAVED["b"]})


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_that_windows_has_saved(folder, encoding):
    (folder / INDEX).write_text((folder / INDEX).read_text(), encoding, newline="\r\n")
    assert values(fresh().from_disk(folder)) == values(holding(SAVED))


def test_the_links_of_the_hubs_cache_are_followed(folder, tmp_path):
    snapshot = tmp_path / "snapshots" / "0123abc"
    snapshot.mkdir(parents=True)
    (tmp_path / "blobs").mkdir()
    for number, file in enumerate(list(folder.iterdir())):
        file.rename(tmp_path / "blobs" / str(number))
        (snapshot / file.name).symlink_to(f"../../blobs/{number}")
    for path in (snapshot, snapshot / INDEX):
        assert values(fresh().from_disk(path)) == values(holding(SAVED))
    assert_refused(tmp_path, "under 'snapshots'", IsADirectoryError)


@pytest.mark.parametrize("name", ["../out", "{outside}/out", "sub/../../out", "link/out", "..\\out", "C:out"])
def test_an_index_cannot_name_a_file_outside_its_folder(folder, tmp_path, name):
    (folder / "two.safetensors").rename(tmp_path / "out")
    (folder / "sub").mkdir()
    (folder / "link").symlink_to(tmp_path)
    write_index(folder, WEIGHT_MAP | dict.fromkeys("bd", name.format(outside=tmp_path)))
    assert_refused(folder, "outside its folder")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ('{"weight_map": {"a": "one.safetensors", "a": "two.safetensors"}}', "appears twice"),
        ("[]", 'no "weight_map"'),
        ('{"weight_map": {}}', 'no "weight_map"'),
        ('{"weight_map": {"a": 1}}', "no file name"),
        ('{"weight_map": {"a": "x\\u0000"}}', "no file name"),
        (json.dumps({"weight_map": {"a": INDEX}}), f"shard '{INDEX}'"),
    ],
    ids=range(8),
)
def test_a_malformed_index_is_refused(folder, text, message):
    (folder / INDEX).write_text(text)
    assert_refused(folder, message)


def test_a_missing_or_damaged_shard_is_named_and_changes_nothing(folder):
    last = folder / "two.safetensors"
    last.write_bytes(last.read_bytes()[:-1])
    assert_refused(folder, r"shard 'two\.safetensors'.*cut short")
    last.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    assert_refused(folder, "git lfs pull")
    last.unlink()
    assert_refused(folder, r"missing: 'two\.safetensors'", FileNotFoundError)
    os.mkfifo(last)
    assert_refused(folder, "no regular file")


def test_the_index_decides_between_two_shards_that_have_one_name(folder):
    safetensors.numpy.save_file(
        {"a": SAVED["d"], "b": SAVED["b"], "d": SAVED["d"]}, folder / "two.safetensors"
    )
    assert values(fresh().from_disk(folder)) == values(holding(SAVED))
    write_index(folder, {name: WEIGHT_MAP[name] for name in "bcd"})
    assert_refused(folder, "'a' is in several shards")


def test_a_shard_that_is_replaced_during_a_load_changes_nothing(folder, monkeypatch):
    hooks = fresh()._layer.hooks
    deserialize = hooks.deserialize

    def replacing(handle, arrays):
        safetensors.numpy.save_file({"a": SAVED["b"], "c": SAVED["b"]}, folder / "new")
        (folder / "new").replace(folder / "one.safetensors")
        monkeypatch.undo()
        return deserialize(handle, arrays)

    monkeypatch.setattr(hooks, "deserialize", replacing)
    assert_refused(folder, "another program wrote")


def test_a_folder_without_weights_lists_what_it_has(tmp_path):
    (tmp_path / "model.fp16.safetensors").touch()
    assert_refused(tmp_path, r"weights file itself.*'model\.fp16\.safetensors'", IsADirectoryError)


def test_a_folder_is_rounded_to_a_narrower_model_with_a_warning_unless_it_overflows(folder):
    with pytest.warns(cg.CrossgradWarning, match="Rounded"):
        model = fresh("f2").from_disk(folder)
    expected = values(holding({name: array.astype("f2") for name, array in SAVED.items()}))
    assert values(model) == expected
    safetensors.numpy.save_file({"b": SAVED["a"], "d": SAVED["d"] * 1e4}, folder / "two.safetensors")
    with pytest.raises(cg.CheckpointError, match="'d' has values that are too large"):
        model.from_disk(folder)
    assert values(model) == expected


def test_memory_does_not_grow_with_the_number_of_shards(tmp_path):
    names = [f"w{index}" for index in range(24)]
    for index, name in enumerate(names):
        safetensors.numpy.save_file({name: np.full(2**20, index, "f2")}, tmp_path / name)
    write_index(tmp_path, {name: name for name in names})
    tracemalloc.start()
    try:
        model = holding({name: np.zeros(2**20, "f") for name in names})
        tracemalloc.reset_peak()
        before = tracemalloc.get_traced_memory()[0]
        model.from_disk(tmp_path)
        assert tracemalloc.get_traced_memory()[1] - before < 6 * 2**22
    finally:
        tracemalloc.stop()
    assert [array[-1] for array in model.get_params().values()] == list(range(24))


@pytest.mark.needs("torch")
def test_torch_shards_are_held_one_at_a_time_and_not_read_again_and_again(tmp_path, monkeypatch):
    import weakref

    import torch

    weight_map = {f"w{index}": f"{index % 3}.bin" for index in range(12)}  # the model's order jumps about
    for shard in set(weight_map.values()):
        tensors = {
            name: torch.full((2,), float(name[1:])) for name in weight_map if weight_map[name] == shard
        }
        torch.save(tensors, tmp_path / shard)
    write_index(tmp_path, weight_map, "pytorch_model.bin.index.json")
    load, seen, held = torch.load, [], []

    def watched(*args, **kwargs):
        held.append(sum(tensor() is not None for tensor in seen))
        loaded = load(*args, **kwargs)
        seen.extend(map(weakref.ref, loaded.values()))
        return loaded

    monkeypatch.setattr(torch, "load", watched)
    model = holding({name: np.zeros(2, "f") for name in weight_map}, "torch").from_disk(tmp_path)
    assert [array[0] for array in model.get_params().values()] == list(range(12))
    assert held == [0] * 6
