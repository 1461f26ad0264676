"""Saving and loading. `Model`'s methods of the same names document the calls."""

from __future__ import annotations

import contextlib
import functools
import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .._kernel.errors import ArgumentError, ArgumentTypeError, type_name, with_context
from .._old_paths import find_moved
from .._training.layer_set import LayerSet
from .._training.optimizers import Optimizer
from .._training.settings import checked_flag
from .atomic import new_file, new_path
from .load import load
from .manifest import Manifest, custom_name
from .opening import for_model, open_source
from .reader import FileSource
from .resume import gather_training
from .save import gather
from .writer import pack, write

__all__ = ["custom_part_as_checkpoint", "custom_part_of", "from_bytes", "from_disk", "to_bytes", "to_disk"]

# Released pickles look for `default_serialize` and `default_deserialize` here.
__getattr__ = functools.partial(find_moved, __name__)


@contextlib.contextmanager
def _saving_or_loading(layers: LayerSet, optimizer: Optimizer | None, failure: str) -> Iterator[None]:
    """Bring the layers up to date, keep other threads out of them, and put `failure` before any error."""
    if optimizer is not None and not isinstance(optimizer, Optimizer):
        raise ArgumentTypeError(
            f"`optimizer` must be cg.SGD or cg.Adam, not a {type_name(optimizer)}. Native optimizers given "
            "to cg.wrap are saved and loaded along with it."
        )
    try:
        with layers.pull_from_hosts().locked():
            yield
    except Warning:
        raise
    except Exception as error:
        explained = with_context(error, failure)
        if isinstance(error, OSError) and isinstance(explained, OSError):
            explained.errno = error.errno
        if hasattr(error, "__notes__"):
            explained.__notes__ = list(error.__notes__)
        raise explained from (error.__cause__ or error)


def _as_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentTypeError(
            f"a path is a str or a Path, not a {type_name(path)}. For bytes, use to_bytes and from_bytes."
        )
    return Path(os.fsdecode(path))


def _gather_all(layers: LayerSet, optimizer: Optimizer | None) -> tuple[dict[str, Any], Manifest]:
    arrays, manifest = gather(layers)
    if optimizer is not None:
        training_arrays, manifest["training"] = gather_training(layers, optimizer)
        arrays |= training_arrays
    return arrays, manifest


def to_bytes(layers: LayerSet, optimizer: Optimizer | None) -> bytes:
    with _saving_or_loading(layers, optimizer, "cannot make a checkpoint"):
        return pack(*_gather_all(layers, optimizer))


def to_disk(layers: LayerSet, path: str | os.PathLike[str], optimizer: Optimizer | None, format: str) -> None:
    target = _as_path(path)
    if format not in ("crossgrad", "native"):
        raise ArgumentError(f"format must be 'crossgrad' or 'native', not {format!r}")
    with _saving_or_loading(layers, optimizer, f"cannot write {str(target)!r}"):
        if format == "crossgrad":
            with new_file(target) as file:
                write(file, *_gather_all(layers, optimizer))
            return
        layer = layers.unchained
        if layer is None:
            raise ArgumentError("a chain has no native format. Save each of its `layers` to its own file.")
        if optimizer is not None:
            raise ArgumentError("a native file holds no optimizer state. Leave out `optimizer` or `format`.")
        layers.require_built("save the model")
        with new_path(target) as temporary:
            layer.hooks.write_native(layer.handle, temporary)


def from_bytes(layers: LayerSet, data: bytes, optimizer: Optimizer | None, strict: bool) -> None:
    if not isinstance(data, bytes | bytearray | memoryview):
        raise ArgumentTypeError(
            f"from_bytes takes bytes, not a {type_name(data)}. For a path, use from_disk."
        )
    strict = checked_flag("strict", strict)
    with _saving_or_loading(layers, optimizer, "cannot load this data"):
        source = for_model(FileSource(io.BytesIO(bytes(data))), layers)
        load(layers, source, optimizer, strict, "the data")
    layers.push_to_hosts()


def from_disk(
    layers: LayerSet, path: str | os.PathLike[str], optimizer: Optimizer | None, strict: bool
) -> None:
    target = _as_path(path)
    name, strict = repr(str(target)), checked_flag("strict", strict)
    with _saving_or_loading(layers, optimizer, f"cannot load {name}"), open_source(layers, target) as source:
        load(layers, source, optimizer, strict, name)
    layers.push_to_hosts()


def custom_part_of(layers: LayerSet) -> bytes:
    """Return what the `serialize` function of an unchained layer gives."""
    arrays, _ = gather(layers)
    return arrays[custom_name("")].tobytes()


def custom_part_as_checkpoint(data: bytes) -> bytes:
    """Return a checkpoint that hands `data` to the `deserialize` function of an unchained layer."""
    return pack({custom_name(""): np.frombuffer(data, np.uint8)}, {"layers": [], "aliases": {}})
