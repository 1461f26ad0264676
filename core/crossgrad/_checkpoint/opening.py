"""Finds out what a path holds, and opens it as a source of tensors."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path

from .._kernel.errors import CheckpointError
from .._training.layer_set import Index, LayerSet
from .arranging import arranged
from .container import looks_like_safetensors
from .folders import ShardedSource, is_index, weights_file_in
from .match import stored_names
from .reader import ArraySource, FileSource, Source, open_file
from .save import framework_name

_LFS_POINTER = b"version https://git-lfs"


@contextlib.contextmanager
def open_source(layers: LayerSet, path: Path) -> Iterator[Source]:
    """Open a file, a folder or an index of shards, for loading into these layers."""
    is_folder = path.is_dir() or is_index(path)
    file = weights_file_in(path) if path.is_dir() else path
    open_one = functools.partial(_open_one, layers)
    opened = contextlib.closing(ShardedSource(file, open_one)) if is_index(file) else open_one(file)
    with opened as stored:
        source = for_model(stored, layers, is_folder=is_folder)
        source.may_be_rounded = is_folder and source.manifest is None
        yield source


def for_model(source: Source, layers: LayerSet, *, is_folder: bool = False) -> Source:
    """Return a file that crossgrad did not write under the names that the model's library gives it."""
    layer = layers.unchained
    if source.manifest is not None or layer is None or layer.options.deserialize is not None:
        return source
    if not is_folder and _has_own_names(source, layers.index()):
        return source
    return arranged(source, layer)


def _has_own_names(source: Source, index: Index) -> bool:
    """Return whether a file names exactly the model's variables, as its state_dict does."""
    variables = {*index.params, *index.state}
    stored = stored_names(source, [*variables, *index.aliases])
    return {index.aliases.get(name, name) for name in stored} == variables


@contextlib.contextmanager
def _open_one(layers: LayerSet, path: Path) -> Iterator[Source]:
    with open_file(path) as file:
        start = file.read(len(_LFS_POINTER))
        if start == _LFS_POINTER:
            raise CheckpointError(
                "it is a Git LFS pointer, and holds no weights. Run `git lfs pull` beside it."
            )
        # A file too short to tell is read as ours, which reports that it has been cut off.
        is_ours = len(start) < 9 or looks_like_safetensors(start)
        yield FileSource(file) if is_ours else _read_native(layers, path)


def _read_native(layers: LayerSet, path: Path) -> Source:
    layer = layers.unchained
    if layer is None:
        raise CheckpointError(
            "it is no checkpoint: it does not begin as a safetensors file does. If it is a framework's own "
            "weights file, load it into one of the chain's `layers`."
        )
    layers.require_built("load weights")
    arrays = layer.hooks.read_native(layer.handle, path)
    if arrays is None:
        raise CheckpointError(
            f"it is no checkpoint, no safetensors file and no weights file of {framework_name(layer)}. "
            "Check the path. Another framework's own file loads only into a model of that framework."
        )
    return ArraySource(arrays)
