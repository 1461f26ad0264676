"""The hooks that start other kinds of pass: in a Keras host, through portable operations, and in the demo.

Most programs use none of them, so `_host` and `_ops` are imported only when they are asked for.
"""

from typing import TYPE_CHECKING, Any

import keras
import tensorflow as tf

from crossgrad.plugin import hookimpl, wrapper_for

if TYPE_CHECKING:
    from crossgrad.embedding import Guest
    from crossgrad.ops import Primitives


@hookimpl
def embed(guest: "Guest") -> keras.Layer:
    from .._host.layer import Embedded

    return Embedded(guest)


@hookimpl
def array_ops() -> "Primitives":
    from .._ops import TensorFlowPrimitives

    return TensorFlowPrimitives()


def _dense_relu(params: dict[str, tf.Tensor], x: tf.Tensor) -> tf.Tensor:
    return tf.nn.relu(x @ params["weight"] + params["bias"])


@hookimpl
def demo_stage(n_in: int, n_out: int) -> Any:
    if keras.backend.backend() != "tensorflow":  # a Keras layer would then be another framework's
        weight = tf.random.normal((n_in, n_out), stddev=(2 / n_in) ** 0.5)
        params = {"weight": weight, "bias": tf.zeros(n_out)}
        return wrapper_for("tensorflow")(_dense_relu, params=params, name="dense_relu")
    return keras.Sequential([keras.Input((n_in,)), keras.layers.Dense(n_out, activation="relu")])
