"""`.keras` archives."""

import zipfile

import keras
import numpy as np
import pytest
from keras import layers

import crossgrad as cg

X = np.random.default_rng(0).normal(size=(6, 3)).astype("f")


def network(*more):
    inner = keras.Sequential([layers.Dense(4), layers.BatchNormalization(), layers.Dropout(0.5)])
    inputs = keras.Input((3,))
    return keras.Model(inputs, keras.Sequential([layers.Dense(2), *more])(inner(inputs)))


def repack(path, members):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()} | members
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            if data is not None:
                archive.writestr(name, data)


def test_a_compiled_and_trained_model_zipped_or_not(tmp_path):
    saved = network()
    saved.compile("adam", "mse", metrics=["mae"], run_eagerly=True)
    saved.train_on_batch(X, X[:, :2])
    saved.save(tmp_path / "net.keras")
    saved.save(tmp_path / "folder", zipped=False)
    for name in ("net.keras", "folder"):
        loaded = cg.wrap(network()).from_disk(tmp_path / name)
        np.testing.assert_equal(loaded.native.get_weights(), saved.get_weights())


def test_the_config_is_never_read(tmp_path):
    saved = network(layers.Lambda(lambda x: x))  # Keras's own loader refuses this as unsafe
    saved.save(tmp_path / "net.keras")
    repack(tmp_path / "net.keras", {"config.json": b"no JSON"})
    loaded = cg.wrap(network()).from_disk(tmp_path / "net.keras")
    np.testing.assert_equal(loaded.native.get_weights(), saved.get_weights())


def test_a_damaged_or_foreign_archive_changes_nothing(tmp_path):
    saved, model, path = network(), network(), tmp_path / "net.keras"
    before = model.get_weights()
    saved.save(path)
    whole, kernel = path.read_bytes(), saved.get_weights()[0].tobytes()
    for data in (whole[:-100], whole.replace(kernel, bytes(len(kernel)))):
        path.write_bytes(data)
        with pytest.raises(cg.CheckpointError, match="damaged archive"):
            cg.wrap(model).from_disk(path)
    path.write_bytes(whole)
    repack(path, {"model.weights.h5": None})
    with pytest.raises(cg.CheckpointError, match="no weights file of tensorflow"):
        cg.wrap(model).from_disk(path)
    np.testing.assert_equal(model.get_weights(), before)
