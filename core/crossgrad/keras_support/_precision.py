"""Makes a model's layers compute in a low precision for one call, over float32 weights."""

import contextlib
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any

from .._kernel.contract import Precision
from ._lookup import require_attributes


@contextlib.contextmanager
def mixed_policies(keras: ModuleType, layers: Iterable[Any], precision: Precision) -> Iterator[None]:
    """Give the float32 layers a mixed policy for the length of a block."""
    policy = keras.DTypePolicy(f"mixed_{precision}")
    replaced = []
    try:
        for layer in layers:
            # These only route tensors, and a cast there would round token ids that are given as floats.
            routes = isinstance(layer, keras.Sequential | keras.Function | keras.layers.InputLayer)
            if layer.dtype_policy.name == "float32" and not routes:
                # The public setter also rewrites policy maps, and Keras would track a setattr.
                require_attributes(keras, layer, ["_dtype_policy"], "run a Keras layer in mixed precision")
                replaced.append((layer, vars(layer)["_dtype_policy"]))
                vars(layer)["_dtype_policy"] = policy
        yield
    finally:
        for layer, before in replaced:
            vars(layer)["_dtype_policy"] = before
