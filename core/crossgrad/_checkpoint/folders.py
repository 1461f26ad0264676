"""Folders of weights, as the Hugging Face hub has them: one file, or shards and an index of them."""

from __future__ import annotations

import contextlib
import errno
import json
import os
from collections.abc import Callable
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from .._kernel.arrays import NDArray
from .._kernel.errors import CheckpointError, with_context
from .container import MAX_HEADER_BYTES, TensorType, damaged, without_repeats
from .match import names
from .reader import Source, open_file

# In the order in which transformers, and then diffusers and Keras, look for them.
_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.bin",
    "diffusion_pytorch_model.bin.index.json",
    "model.weights.h5",
)

OpenSource = Callable[[Path], contextlib.AbstractContextManager[Source]]


def weights_file_in(folder: Path) -> Path:
    """Return the file or the index that holds a folder's weights."""
    entries = sorted(os.listdir(folder))
    for name in _WEIGHT_FILES:
        if name in entries:
            return folder / name
    if "snapshots" in entries:
        advice = "In the hub's cache, the weights are in a folder under 'snapshots'."
    else:
        advice = f"Give the path of the weights file itself. The folder has: {names(entries) or 'nothing'}"
    reason = f"it is a folder with no model.safetensors, pytorch_model.bin or index of shards. {advice}"
    raise IsADirectoryError(errno.EISDIR, reason)


def is_index(path: Path) -> bool:
    return path.name.endswith(".index.json")


def _read_weight_map(index: Path) -> dict[str, str]:
    if index.stat().st_size > MAX_HEADER_BYTES:
        raise damaged(f"the index is larger than {MAX_HEADER_BYTES:,} bytes")
    with open_file(index) as file:
        text = file.read()
    try:
        parsed: Any = json.loads(text, object_pairs_hook=without_repeats)
    except (ValueError, RecursionError) as error:
        raise damaged(f"the index is not valid JSON ({error})") from error
    weight_map = parsed.get("weight_map") if isinstance(parsed, dict) else None
    if not isinstance(weight_map, dict) or not weight_map:
        raise damaged('the index has no "weight_map" from the names of weights to files')
    for name, shard in weight_map.items():
        if not isinstance(shard, str) or not shard or "\0" in shard:
            raise damaged(f"the index gives {name!r} no file name")
    return weight_map


def _inside(folder: Path, name: str) -> Path:
    """Return the path of a shard. The file itself may be a link, as every file in the hub's cache is."""
    # Windows reads more names as leading outside, and an index must mean the same on every system.
    as_on_windows = PureWindowsPath(name)
    path = folder / PurePosixPath(name)
    leads_outside = as_on_windows.anchor or ".." in as_on_windows.parts
    if leads_outside or not path.parent.resolve().is_relative_to(folder.resolve()):
        raise CheckpointError(
            f"the index names {name!r}, which is outside its folder. Put every shard beside the index, "
            "and list it by its plain name."
        )
    return path


def _stamp(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


class ShardedSource(Source):
    """The tensors of all the shards that an index names. One shard is open at a time, so read in order."""

    def __init__(self, index: Path, open_source: OpenSource) -> None:
        super().__init__({})
        self._open_source = open_source
        self._opened = contextlib.ExitStack()
        self._current: tuple[Path, Source] | None = None
        self._shard_of: dict[str, Path] = {}
        weight_map = _read_weight_map(index)
        paths = {name: _inside(index.parent, name) for name in sorted(set(weight_map.values()))}
        if missing := [name for name, path in paths.items() if not path.exists()]:
            raise FileNotFoundError(
                errno.ENOENT, f"shards are missing: {names(missing)}. Download them again"
            )
        self._stamps = {path: _stamp(path) for path in paths.values()}
        try:
            self._list_tensors({name: paths[shard] for name, shard in weight_map.items()})
        except BaseException:
            self.close()
            raise

    def _list_tensors(self, listed: dict[str, Path]) -> None:
        """Take every tensor of every shard, as transformers does. The index settles which of two counts."""
        holders: dict[str, list[Path]] = {}
        types: dict[Path, dict[str, TensorType]] = {}
        for path in self._stamps:
            types[path] = self._open(path, verify=True).types
            for name in types[path]:
                holders.setdefault(name, []).append(path)
        for name, paths in holders.items():
            if len(paths) > 1 and listed.get(name) not in paths:
                raise damaged(f"{name!r} is in several shards, and the index does not say which one counts")
            self._shard_of[name] = listed[name] if len(paths) > 1 else paths[0]
        for path, own in types.items():
            self.types |= {name: own[name] for name in own if self._shard_of[name] == path}

    def _open(self, path: Path, verify: bool = False) -> Source:
        if self._current is None or self._current[0] != path:
            self.close()
            self._require_unchanged(path)
            try:
                self._current = path, self._opened.enter_context(self._open_source(path))
                if verify:
                    self._current[1].verify()
            except CheckpointError as error:
                raise with_context(error, f"shard {path.name!r}") from error.__cause__
        return self._current[1]

    def _require_unchanged(self, path: Path) -> None:
        if _stamp(path) != self._stamps[path]:
            raise CheckpointError(f"another program wrote to {path.name!r} during the load. Load it again.")

    def read(self, name: str) -> NDArray:
        return self._open(self._shard_of[name]).read(name)

    def check_unchanged(self) -> None:
        for path in self._stamps:
            self._require_unchanged(path)

    def close(self) -> None:
        self._current = None
        self._opened.close()
