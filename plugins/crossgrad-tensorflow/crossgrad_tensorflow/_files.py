"""Keras's `.weights.h5` files, and the one inside a `.keras` archive."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import h5py
import keras

from crossgrad import NotSupportedError
from crossgrad.keras_support import read_weights, write_weights
from crossgrad.plugin import hookimpl

from ._handle.handle import TensorFlowHandle


def _all_variables(handle: TensorFlowHandle) -> dict[str, Any]:
    variables = handle.variables()
    return {**variables.params, **variables.state}


@hookimpl
def read_native(handle: TensorFlowHandle, path: Path) -> Mapping[str, Any] | None:
    if not isinstance(handle.native, keras.Layer):
        return None
    return read_weights(keras, h5py, handle.native, _all_variables(handle), path)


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
    write_weights(keras, handle.native, path)
    return True
