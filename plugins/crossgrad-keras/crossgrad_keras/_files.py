"""Keras's own weights files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import h5py
import keras

from crossgrad.keras_support import read_weights, write_weights
from crossgrad.plugin import hookimpl

from ._handle import KerasHandle


@hookimpl
def read_native(handle: KerasHandle, path: Path) -> Mapping[str, Any] | None:
    return read_weights(keras, h5py, handle.native, handle.parts().found, path)


@hookimpl
def write_native(handle: KerasHandle, path: Path) -> bool:
    with handle.running():
        write_weights(keras, handle.native, path)
    return True
