"""Keras's `.weights.h5` files."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import h5py
import keras
import numpy as np

from crossgrad import CheckpointError, NotSupportedError
from crossgrad.plugin import NDArray, hookimpl, numpy_dtype

from ._compat.saving import file_layout, write_weights
from ._handle.handle import TensorFlowHandle

_HDF5 = b"\x89HDF\r\n\x1a\n"


def _datasets(group: h5py.Group, prefix: str, seen: set[Any]) -> Iterator[tuple[str, h5py.Dataset]]:
    for key in group:
        # HDF5 can point into other files, which loading weights must never open.
        if not isinstance(group.get(key, getlink=True), h5py.HardLink):
            raise CheckpointError(f"its entry {prefix + key!r} is a link, which no Keras weights file has")
        entry = group[key]
        if isinstance(entry, h5py.Dataset):
            if entry.external or entry.is_virtual:
                raise CheckpointError(f"its entry {prefix + key!r} keeps its data in another file")
            yield prefix + key, entry
        elif entry.id not in seen:
            seen.add(entry.id)
            yield from _datasets(entry, f"{prefix}{key}/", seen)


def _read(dataset: h5py.Dataset, variable: Any) -> NDArray:
    if variable is None or dataset.shape != tuple(variable.shape):
        # The core will refuse it by its name or shape, so a view with no memory of its own is enough.
        return np.broadcast_to(np.zeros((), np.float32), dataset.shape)
    dtype = numpy_dtype("bfloat16") if dataset.attrs.get("dtype") == "bfloat16" else dataset.dtype
    return np.asarray(dataset[()]).view(dtype)


def _all_variables(handle: TensorFlowHandle) -> dict[str, Any]:
    variables = handle.variables()
    return {**variables.params, **variables.state}


@hookimpl
def read_native(handle: TensorFlowHandle, path: Path) -> Mapping[str, Any] | None:
    with path.open("rb") as file:
        if file.read(len(_HDF5)) != _HDF5 or not isinstance(handle.native, keras.Layer):
            return None
    names = {id(variable): name for name, variable in _all_variables(handle).items()}
    layout = file_layout(handle.native)
    arrays = {}
    try:
        with h5py.File(path, "r") as file:
            if "layer_names" in file.attrs or "model_weights" in file:
                raise CheckpointError(
                    "it is a Keras 2 file. Load it with model.native.load_weights(path), which reads those."
                )
            for place, dataset in _datasets(file, prefix="", seen=set()):
                variable = layout.get(place)
                if id(variable) in names:
                    arrays[names[id(variable)]] = _read(dataset, variable)
                    continue
                # A compiled model's file also has its optimizer and metrics, which are not weights.
                is_training_state = isinstance(variable, keras.Variable) or place.startswith("optimizer/")
                if not is_training_state:
                    arrays[place] = _read(dataset, variable=None)
    except (OSError, KeyError, RuntimeError, TypeError) as error:
        raise CheckpointError(f"it is a damaged HDF5 file: {error}") from error
    return arrays


@hookimpl
def write_native(handle: TensorFlowHandle, path: Path) -> bool:
    if not isinstance(handle.native, keras.Layer):
        raise NotSupportedError(
            "only Keras 3's layers and models have a weights file of their own. Leave `format` out, or save "
            "model.native with its own save_weights or with tf.train.Checkpoint."
        )
    variables = _all_variables(handle)
    missed = [name for name, variable in variables.items() if not isinstance(variable, keras.Variable)]
    if missed:
        raise NotSupportedError(
            f"Keras would leave out {missed[:5]}, which are plain tf.Variables. Make them with add_weight, "
            "or leave `format` out."
        )
    write_weights(handle.native, path)
    return True
