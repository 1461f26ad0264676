"""Makes a model compute in a low precision for one call, over float32 weights."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from crossgrad import NotSupportedError
from crossgrad.keras_support import mixed_policies
from crossgrad.plugin import Precision, map_arrays

from .._compat.variables import is_tracking_attribute
from .._handle.parts import Parts


def lowered(tree: Any, precision: Precision) -> Any:
    """Cast the float32 tensors and variables in a nested value."""
    return map_arrays(lambda x: tf.cast(x, precision) if x.dtype == "float32" else x, tree)


def is_coarse(parts: Parts, precision: Precision) -> bool:
    """Return whether some of a pass is computed in 16 bits."""
    layers = (*parts.layers.values(), *parts.keras2_layers)
    return bool(precision) or any(layer.compute_dtype in ("float16", "bfloat16") for layer in layers)


class _Inlining:
    """Runs the model's own `tf.function`s as plain Python. Their cached traces would keep one call's casts.

    TensorFlow's switch is global, so the last thread to leave puts it back.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._before = False

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._before = tf.config.functions_run_eagerly()
                tf.config.run_functions_eagerly(True)
            self._users += 1

    def __exit__(self, *details: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                tf.config.run_functions_eagerly(self._before)


_inlining = _Inlining()


@contextlib.contextmanager
def computing_in(precision: Precision, parts: Parts) -> Iterator[None]:
    """Give float32 layers a mixed policy, and replace each `tf.Module`'s float32 weights by casts of them."""
    if reason := parts.why_no_mixed_precision():  # `wrap` has checked, but the model may have got parts since
        raise NotSupportedError(reason)
    replaced: list[tuple[dict[str, Any], str, Any]] = []
    weights = {id(weight) for weight in parts.variables.params.values() if weight.dtype == "float32"}

    def replace(owner: object, key: str, value: Any) -> None:
        # Keras and TensorFlow would both record a setattr as a change to the model.
        replaced.append((vars(owner), key, vars(owner)[key]))
        vars(owner)[key] = value

    try:
        for module in parts.modules:
            for key, value in list(vars(module).items()):
                if not is_tracking_attribute(key) and _holds_any(value, weights):
                    cast = tf.nest.map_structure(
                        lambda leaf: tf.cast(leaf, precision) if id(leaf) in weights else leaf, value
                    )
                    replace(module, key, cast)
        with mixed_policies(keras, parts.layers.values(), precision), _inlining:
            yield
    finally:
        for attributes, key, value in replaced:
            attributes[key] = value


def _holds_any(value: Any, ids: set[int]) -> bool:
    return any(id(leaf) in ids for leaf in tf.nest.flatten(value))
