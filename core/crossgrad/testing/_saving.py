"""Checks of checkpoints, native files and pickling."""

from __future__ import annotations

import contextlib
import io
import pickle
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import pytest

from .. import Adam, CheckpointError, CrossgradError, Linear, Model, NotSupportedError, chain, seed
from ..plugin import NDArray
from ._base import (
    ModelKit,
    expect,
    expect_close,
    expect_same,
    expecting,
    expecting_no_error,
    sample,
    step,
    variables_of,
)
from ._direct import Direct


class _MakesAFolder:
    """Leaves a harmless sign of having been unpickled."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def __reduce__(self) -> tuple[Any, ...]:
        return Path.mkdir, (self.folder,)


def _files_that_hold(value: object) -> list[bytes]:
    """Return a pickle of the value, alone and in the containers that frameworks put one in."""
    pickled, objects = pickle.dumps({"weight": value}, 2), np.array([value], object)
    array, arrays, archive = io.BytesIO(), io.BytesIO(), io.BytesIO()
    np.save(array, objects)
    np.savez(arrays, weight=objects, bias=objects)
    with zipfile.ZipFile(archive, "w") as members:
        members.writestr("archive/data.pkl", pickled)
        members.writestr("archive/version", "3")
    return [pickled, array.getvalue(), arrays.getvalue(), archive.getvalue()]


class SavingChecks(ModelKit):
    def test_weights_load_into_another_model(self, tmp_path: Path) -> None:
        saved, other = self._dense(seed=1), self._dense(seed=2).model
        other.predict(sample(5, 4))
        saved.model.to_disk(tmp_path / "model")
        other.from_disk(tmp_path / "model")
        expect_same(other.get_params(), saved.model.get_params(), "serialize or deserialize lost a weight")
        expect_close(
            other.predict(sample(5, 4)), saved.output(sample(5, 4)), "forward ignores loaded weights"
        )

    def test_running_statistics_are_saved(self) -> None:
        saved, other, X = self._batch_norm(), self._batch_norm(), sample(8, 4) + 3
        step(saved, Adam(), X)
        other.from_bytes(saved.to_bytes())
        advice = "a checkpoint lost the running mean: get_variables must list it as `state`"
        expect_close(other.predict(X), saved.predict(X), advice, tolerance=0)

    def test_another_models_file_changes_nothing(self) -> None:
        dense = self._dense(4, 3)
        advice = "serialize must give every weight in its own shape, since a file is checked against that"
        with expecting(CheckpointError, advice):
            dense.model.from_bytes(self._dense(5, 3, seed=1).model.to_bytes())
        dense.expect_params("a refused checkpoint changed a weight")

    @pytest.mark.parametrize("native_optimizer", [False, True])
    def test_training_resumes_exactly(self, native_optimizer: bool) -> None:
        self.require(*["native_optimizer"] * native_optimizer)

        def build(n: int) -> tuple[Model, Adam]:
            seed(n)
            layers = [
                self._dense(seed=n, optimizer=self.native_optimizer if native_optimizer else None).model
            ]
            if "batch_norm" not in self.lacks:
                layers.append(self._batch_norm(3))
            if not {"dropout", "random_state"} & set(self.lacks):
                layers.append(self._dropout())
            model = chain(*layers).initialize(sample(8, 4))
            return model, Adam(lambda t: 0.1 / (1 + t), weight_decay=0.1, averages=True)

        def train(model: Model, optimizer: Adam) -> dict[str, NDArray]:
            for t in range(3):
                step(model, optimizer, sample(8, 4, seed=t))
            with model.use_params(optimizer.averages):
                averages = {f"average of {name}": value for name, value in model.get_params().items()}
            return {**model.get_params(), **model.get_state(), **averages}

        model, optimizer = build(1)
        train(model, optimizer)
        data = model.to_bytes(optimizer=optimizer)
        expected = train(model, optimizer)
        model, optimizer = build(2)
        advice = "a resumed run differs: keep `slots` current, and restore random and native optimizer state"
        for _ in range(2):  # into a fresh model, then into one that has trained
            expect_same(train(model.from_bytes(data, optimizer=optimizer), optimizer), expected, advice)

    def test_the_native_file_round_trips(self, tmp_path: Path) -> None:
        saved, path = self._dense(seed=1).model, tmp_path / "weights"
        if "native_files" in self.lacks:
            with pytest.raises(NotSupportedError):
                saved.to_disk(path, format="native")
            expect(not list(tmp_path.iterdir()), "a refused save left a file behind")
            return
        saved.to_disk(path, format="native")
        expect(
            list(tmp_path.iterdir()) == [path], "write_native must write `path` alone, whatever its suffix"
        )
        other = self._dense(seed=2).model.from_disk(path)
        expect_same(other.get_params(), saved.get_params(), "read_native must read what write_native wrote")

    def test_the_native_file_holds_running_statistics(self, tmp_path: Path) -> None:
        self.require("native_files")
        saved = self._batch_norm()
        step(saved, Adam(0.1), sample(8, 4) + 3)
        saved.to_disk(tmp_path / "weights", format="native")
        other = self._batch_norm().from_disk(tmp_path / "weights", strict=False)
        expect_same(
            variables_of(other), variables_of(saved), "write_native and read_native must keep `state`"
        )

    def test_reading_a_native_file_changes_nothing(self, tmp_path: Path) -> None:
        self.require("native_files")
        dense, path = self._dense(), tmp_path / "weights"
        direct = Direct(dense.model)
        self._dense(seed=1).model.to_disk(path, format="native")
        direct.hooks.read_native(direct.handle, path)
        dense.expect_params("read_native must return the arrays, and leave the handle alone")
        path.write_bytes(b"These bytes are no weights file of any framework.")
        advice = "read_native must return None for a file whose content is something else"
        with expecting_no_error(advice):
            expect(direct.hooks.read_native(direct.handle, path) is None, advice)

    def test_a_native_files_other_entries_are_reported(self, tmp_path: Path) -> None:
        self.require("native_files")
        self._dense().model.to_disk(tmp_path / "weights", format="native")
        direct = Direct(self._dropout())
        with contextlib.suppress(CrossgradError):  # a refusal drops nothing either
            entries = direct.hooks.read_native(direct.handle, tmp_path / "weights") or {}
            expect(len(entries) >= 2, "read_native must also return the entries that match no variable")

    def test_loading_runs_no_code(self, tmp_path: Path) -> None:
        self._require_hook("read_native")
        direct, sign = Direct(self._dense().model), tmp_path / "unpickled"
        for content in _files_that_hold(_MakesAFolder(sign)):
            (tmp_path / "weights").write_bytes(content)
            with contextlib.suppress(Exception):  # any refusal will do
                direct.hooks.read_native(direct.handle, tmp_path / "weights")
            expect(not sign.exists(), "read_native ran code from a file. It must not unpickle objects")

    def test_a_checkpoint_uses_the_variables_names_and_may_load_in_part(self) -> None:
        dense = self._dense()
        direct = Direct(dense.model)
        stored = direct.hooks.serialize(direct.handle)
        advice = f"serialize must give each weight under its own name; got {list(stored)}"
        expect(stored.keys() >= {dense.weight_name, dense.bias_name}, advice)
        dense.bias = sample(3, seed=7)
        advice = "deserialize must load the arrays that it is given, and keep the others"
        with expecting_no_error(advice):
            direct.hooks.deserialize(direct.handle, direct.layer.admit({dense.bias_name: dense.bias}))
        dense.expect_params(advice)

    @pytest.mark.parametrize("way", ["copy", "pickle"])
    def test_a_clone_has_running_statistics_of_its_own(self, way: str) -> None:
        self.require(way)
        model, X = self._batch_norm(), sample(8, 4) + 3
        step(model, Adam(0.1), X)
        clone = model.copy() if way == "copy" else pickle.loads(pickle.dumps(model))
        before = variables_of(model)
        advice = (
            "copy, or else `native`, `params` and `function_state` on the handle, must give current state"
        )
        expect_same(variables_of(clone), before, advice)
        step(clone, Adam(0.1), X)
        expect_same(variables_of(model), before, "copy must share no state with the original")

    def test_a_copy_keeps_its_weights_frozen(self) -> None:
        self.require("copy", "freezing")
        model = self._dense().model
        self.freeze(model)
        copied = model.copy()
        step(copied, Adam(0.1), sample(5, 4))
        expect_same(copied.get_params(), model.get_params(), "copy must keep frozen weights frozen")

    def test_a_copy_keeps_ties_between_layers(self) -> None:
        self.require("copy", "shared_natives")
        first = self._dense(4, 3)
        copied = chain(first.model, Linear(4, n_in=3), self.wrap(first.model.native)).copy()
        copied.layers[0].set_params({first.bias_name: sample(3, seed=7)})
        advice = "copy must pass `memo` on, so that layers that shared a weight share its copy"
        expect_close(copied.layers[2].get_params()[first.bias_name], sample(3, seed=7), advice)

    def test_a_used_model_pickles(self) -> None:
        self.require("pickle")
        model, X = self._dense().model, sample(5, 4)
        step(model, Adam(0.1), X)
        clone = pickle.loads(pickle.dumps(model))
        advice = "`handle.native` and `handle.params` must hold the current weights"
        expect_same(clone.get_params(), model.get_params(), advice)
        expect_close(clone.predict(X), model.predict(X), advice)
