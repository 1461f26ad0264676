"""Makes a model compute in a low precision for one call, over float32 weights."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from crossgrad.plugin import Precision, map_arrays

from ._parts import Parts


def lowered(tree: Any, precision: Precision) -> Any:
    """Cast the float32 tensors and variables in a nested value."""
    return map_arrays(lambda x: tf.cast(x, precision) if x.dtype == "float32" else x, tree)


@contextlib.contextmanager
def computing_in(precision: Precision, parts: Parts) -> Iterator[None]:
    """Give float32 layers a mixed policy, and show each `tf.Module` casts in place of its weights."""
    replaced: list[tuple[dict[str, Any], str, Any]] = []
    weights = {id(weight) for weight in parts.variables.params.values() if weight.dtype == "float32"}

    def replace(owner: object, key: str, value: Any) -> None:
        # Not by setattr, which both Keras and TensorFlow track.
        replaced.append((vars(owner), key, vars(owner)[key]))
        vars(owner)[key] = value

    try:
        policy = keras.DTypePolicy(f"mixed_{precision}")
        for layer in parts.layers.values():
            # These only route tensors, and a cast there would round token ids that are given as floats.
            routes = isinstance(layer, keras.Sequential | keras.Function | keras.layers.InputLayer)
            if layer.dtype_policy.name == "float32" and not routes:
                replace(layer, "_dtype_policy", policy)
        for module in parts.modules:
            for key, value in list(vars(module).items()):
                if not key.startswith("_self_") and _holds_any(value, weights):
                    cast = tf.nest.map_structure(
                        lambda leaf: tf.cast(leaf, precision) if id(leaf) in weights else leaf, value
                    )
                    replace(module, key, cast)
        yield
    finally:
        for attributes, key, value in replaced:
            attributes[key] = value


def _holds_any(value: Any, ids: set[int]) -> bool:
    return any(id(leaf) in ids for leaf in tf.nest.flatten(value))
