"""The arrays that go into a host layer."""

from typing import Any

import keras
import tensorflow as tf

from crossgrad.plugin import convert

_NATIVE_ARRAY = tf.Tensor | tf.Variable | keras.Variable


def as_tensor(array: Any) -> tf.Tensor:
    return tf.convert_to_tensor(array if isinstance(array, _NATIVE_ARRAY) else convert(array, "tensorflow"))
