"""Finding and resizing a model's first and last `Dense` layers."""

import keras
import tensorflow as tf

from crossgrad import NotSupportedError
from crossgrad.keras_support import Edges
from crossgrad.plugin import NDArray, Side, Widths, hookimpl

from ._compat import keras2
from ._compat.variables import storage_of
from ._handle.handle import TensorFlowHandle


@hookimpl
def get_widths(handle: TensorFlowHandle) -> Widths:
    return Edges(keras, handle.native).widths()


def _make_storage(variable: keras.Variable, values: NDArray) -> tf.Variable:
    storage = storage_of(variable)
    with tf.device(storage.device):
        return tf.Variable(values, trainable=storage.trainable, name=variable.name)


@hookimpl
def resize(handle: TensorFlowHandle, side: Side, width: int) -> bool:
    if keras2.is_layer(handle.native) or handle.saved_call is not None:
        raise NotSupportedError(
            "a tf_keras model or a SavedModel cannot be resized. Chain a new layer to it."
        )
    Edges(keras, handle.native).resize(handle.parts(), side, width, _make_storage)
    handle.note_new_storage()
    return True
