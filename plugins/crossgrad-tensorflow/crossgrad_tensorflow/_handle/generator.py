"""The generator that decides a wrapped model's unseeded draws."""

from typing import Any

import keras
import tensorflow as tf

GENERATOR_NAME = "crossgrad"


class _SeedCounter:
    """What the plugin uses of a Keras `SeedGenerator`, in TensorFlow whatever Keras's back end is."""

    name = GENERATOR_NAME

    def __init__(self, seed: int) -> None:
        self.state = tf.Variable([seed, 0], dtype=tf.int64, trainable=False)

    def next(self) -> tf.Tensor:
        seed = self.state * 1  # a copy, which the assignment leaves alone
        self.state.assign_add([0, 1])
        return seed


def new_generator(seed: int) -> Any:
    with tf.init_scope():
        if keras.backend.backend() == "tensorflow":
            return keras.random.SeedGenerator(seed, name=GENERATOR_NAME)
        return _SeedCounter(seed)
