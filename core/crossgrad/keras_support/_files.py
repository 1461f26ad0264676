"""Keras's `.weights.h5` files, and the one inside a `.keras` archive."""

import contextlib
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import IO, Any

import numpy as np

from .._kernel.arrays import NDArray, numpy_dtype
from .._kernel.errors import CheckpointError
from ._saving import file_layout

_HDF5 = b"\x89HDF\r\n\x1a\n"
_ZIP = b"PK\x03\x04"
_ARCHIVED_WEIGHTS = "model.weights.h5"
# A small archive must not fill the disk. Keras does not compress, and trained weights hardly shrink.
_MAX_UNPACKED_BYTES, _MAX_COMPRESSION = 2**30, 100


def _unpack_weights(path: Path, unpacked: IO[bytes]) -> bool:
    """Copy the weights out of an archive, or return False if it is not Keras's. Its config is never read."""
    try:
        with zipfile.ZipFile(path) as archive:
            if "model.weights.npz" in archive.namelist():
                raise CheckpointError(
                    "its weights are in Keras's npz format. Save it with weights_format='h5'."
                )
            if _ARCHIVED_WEIGHTS not in archive.namelist():
                return False
            size = archive.getinfo(_ARCHIVED_WEIGHTS).file_size
            if size > max(_MAX_UNPACKED_BYTES, _MAX_COMPRESSION * path.stat().st_size):
                raise CheckpointError(
                    f"its weights would unpack to {size:,} bytes. If so, unzip it and load the folder."
                )
            # HDF5 seeks back and forth, and a member of an archive is read from its start at each seek.
            with archive.open(_ARCHIVED_WEIGHTS) as member:
                shutil.copyfileobj(member, unpacked)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise CheckpointError(f"it is a damaged archive: {error}") from error
    return True


@contextlib.contextmanager
def _weights_file(path: Path) -> Iterator[Path | IO[bytes] | None]:
    """Yield the HDF5 file that the path is or holds, or None if it is something else."""
    with path.open("rb") as file:
        start = file.read(len(_HDF5))
    if start.startswith(_ZIP):
        with tempfile.TemporaryFile() as unpacked:
            yield unpacked if _unpack_weights(path, unpacked) else None
    else:
        yield path if start == _HDF5 else None


def _datasets(h5py: ModuleType, group: Any, prefix: str, seen: set[Any]) -> Iterator[tuple[str, Any]]:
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
            yield from _datasets(h5py, entry, f"{prefix}{key}/", seen)


def _read(dataset: Any, variable: Any) -> NDArray:
    if variable is None or dataset.shape != tuple(variable.shape):
        # The core will refuse it by its name or shape, so a view with no memory of its own is enough.
        return np.broadcast_to(np.zeros((), np.float32), dataset.shape)
    dtype = numpy_dtype("bfloat16") if dataset.attrs.get("dtype") == "bfloat16" else dataset.dtype
    return np.asarray(dataset[()]).view(dtype)


def read_weights(
    keras: ModuleType, h5py: ModuleType, layer: Any, variables: Mapping[str, Any], path: Path
) -> dict[str, NDArray] | None:
    """Do what the `read_native` hook asks, for a layer with these named variables."""
    with _weights_file(path) as weights_file:
        return None if weights_file is None else _read_weights(keras, h5py, layer, variables, weights_file)


def _read_weights(
    keras: ModuleType,
    h5py: ModuleType,
    layer: Any,
    variables: Mapping[str, Any],
    weights_file: Path | IO[bytes],
) -> dict[str, NDArray]:
    names = {id(variable): name for name, variable in variables.items()}
    layout = file_layout(keras, layer)
    arrays = {}
    try:
        with h5py.File(weights_file, "r") as file:
            if "layer_names" in file.attrs or "model_weights" in file:
                raise CheckpointError(
                    "it is a Keras 2 file. Load it with model.native.load_weights(path), which reads those."
                )
            for place, dataset in _datasets(h5py, file, prefix="", seen=set()):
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
