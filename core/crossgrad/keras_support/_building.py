"""Builds a lazy layer from the width of its input alone."""

import contextlib
from types import ModuleType
from typing import Any


def build_for_width(keras: ModuleType, layer: Any, width: int) -> None:
    """A layer that refuses a batch of vectors, such as a convolution, is left to wait for a sample."""
    with contextlib.suppress(ValueError):
        _build(keras, layer, keras.KerasTensor((None, width), layer.input_dtype))


def _build(keras: ModuleType, layer: Any, x: Any) -> Any:
    if not isinstance(layer, keras.Sequential):
        return layer(x)
    # The layers are built one by one, because a Sequential that is built accepts only inputs of that rank.
    for child in layer.layers:
        x = _build(keras, child, x)
    return x
