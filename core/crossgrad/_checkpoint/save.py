"""Gathers what a checkpoint of a model holds."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from .._kernel.errors import ArgumentTypeError, CheckpointError, type_name, with_context
from .._training.layer import WrappedLayer
from .._training.layer_set import Entry, LayerSet, arrays_of
from .container import METADATA
from .manifest import CURRENT_NAMING, NAMING, RESERVED, Manifest, custom_name


class Contents(NamedTuple):
    """What the `serialize` hooks give, by full name. A tied weight has one entry, and aliases."""

    entries: dict[str, Entry]
    aliases: dict[str, str]


def framework_name(layer: WrappedLayer) -> str:
    """Return the framework that computes the layer, even if it does so in another process."""
    return getattr(layer.handle, "framework", None) or layer.framework.name


def contents_of(layers: LayerSet) -> Contents:
    aliases = layers.index().aliases
    entries = {}
    for prefix, layer in layers:
        for name, array in layer.hooks.serialize(layer.handle).items():
            if prefix + name not in aliases:
                entries[prefix + name] = Entry(layer, name, array)
    return Contents(entries, aliases)


def gather(layers: LayerSet) -> tuple[dict[str, Any], Manifest]:
    """Return the live arrays of the weights and state, and a manifest for them."""
    plain = layers.where(lambda layer: layer.options.serialize is None)
    plain.require_built("save the model")
    entries, aliases = contents_of(plain)
    for name in entries:
        if name == METADATA or name.startswith(RESERVED):
            raise CheckpointError(f"the name {name!r} is reserved in a checkpoint. Rename that weight.")
    arrays = arrays_of(entries)
    for prefix, layer in layers:
        if layer.options.serialize is not None:
            label = f"the `serialize` function of {layer.label(prefix)}"
            try:
                data = layer.options.serialize(layer.handle.native)
            except Exception as error:
                raise with_context(error, f"{label} failed") from error
            if not isinstance(data, bytes | bytearray | memoryview):
                raise ArgumentTypeError(f"{label} must return bytes, not a {type_name(data)}")
            arrays[custom_name(prefix)] = np.frombuffer(bytes(data), np.uint8)
    described = [
        {"prefix": prefix, "name": layer.name, "framework": framework_name(layer)} for prefix, layer in layers
    ]
    return arrays, {"layers": described, "aliases": aliases, NAMING: CURRENT_NAMING}
