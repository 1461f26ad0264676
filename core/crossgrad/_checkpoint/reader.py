"""What a model loads from: a safetensors file, or arrays that a plugin has read."""

from __future__ import annotations

import abc
import contextlib
import io
import os
import stat
import sys
import zlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from .._kernel.arrays import NDArray, aligned_empty, numpy_dtype
from .._kernel.convert import to_numpy
from .._kernel.errors import CheckpointError
from .container import TensorType, damaged, header_length, parse_header
from .manifest import RESERVED, Manifest, crc_text, from_metadata
from .writer import tensor_type_of

_CHUNK = 2**19  # stays in the processor's cache between being read and being summed


def empty(tensor_type: TensorType) -> NDArray:
    """Return an array that every framework can borrow."""
    return aligned_empty(tensor_type.shape, numpy_dtype(tensor_type.dtype), 64)


def bytes_of(array: NDArray) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


class Source(abc.ABC):
    """Named tensors.

    Attributes:
        types: The tensors that can be loaded, in the order in which they are quickest to read.
        size: How many bytes `verify` may have to read.
        manifest: None unless crossgrad wrote them.
        unlisted: Tensors that another program added to a checkpoint. They are never loaded.
        removed: Tensors that another program took out of one.
        optional: Variables that it may lack.
        may_be_rounded: Whether its floats may load into narrower ones, as a folder's do in transformers.
    """

    def __init__(self, types: dict[str, TensorType], size: int = 0) -> None:
        self.types = types
        self.size = size
        self.manifest: Manifest | None = None
        self.unlisted: list[str] = []
        self.removed: list[str] = []
        self.optional: Collection[str] = ()
        self.may_be_rounded = False

    @abc.abstractmethod
    def read(self, name: str) -> NDArray:
        """Return a tensor as a new array."""

    def verify(self) -> None:  # noqa: B027 (not every source has checksums)
        """Raise if a checksum is wrong."""

    def check_unchanged(self) -> None:  # noqa: B027
        """Raise if what `read` gave may not be what `verify` saw."""

    def under(self, prefix: str) -> list[str]:
        return [name for name in self.types if name.startswith(prefix)]

    def variables_under(self, prefix: str) -> list[str]:
        return [name for name in self.under(prefix) if not name.startswith(RESERVED)]


class ArraySource(Source):
    def __init__(self, arrays: Mapping[str, Any]) -> None:
        self._arrays = {str(name): array for name, array in arrays.items()}
        super().__init__({name: tensor_type_of(array) for name, array in self._arrays.items()})

    def read(self, name: str) -> NDArray:
        array = empty(self.types[name])
        array[...] = to_numpy(self._arrays[name])
        return array


class FileSource(Source):
    """An open safetensors file, whose header and manifest have been checked."""

    def __init__(self, file: io.BufferedIOBase) -> None:
        self._file = file
        self._stamp = self._current_stamp()
        self.size = file.seek(0, os.SEEK_END)
        file.seek(0)
        length = header_length(file.read(9), self.size)
        if length < 2:
            raise damaged("its header is empty")
        file.seek(8)
        self.extents, metadata = parse_header(file.read(length), self.size)
        super().__init__({name: extent.type for name, extent in self.extents.items()}, self.size)
        self.manifest = from_metadata(metadata)
        if self.manifest is not None:
            self._compare_with(self.manifest["tensors"])

    def _compare_with(self, listed: Mapping[str, Any]) -> None:
        self.unlisted = [name for name in self.extents if name not in listed]
        self.removed = [name for name in listed if name not in self.extents]
        # Damage to a name gives one of each. Only a program can add or remove a whole tensor.
        if self.unlisted and self.removed:
            raise damaged(f"it has {self.unlisted[0]!r}, where its manifest lists {self.removed[0]!r}")
        self.types = {
            name: TensorType(entry["dtype"], tuple(entry["shape"]))
            for name, entry in listed.items()
            if name in self.extents
        }
        for name, tensor_type in self.types.items():
            if not tensor_type.storable or tensor_type.stored != self.extents[name].type:
                raise damaged(f"{name!r} is {self.extents[name].type}, where its manifest says {tensor_type}")

    def _current_stamp(self) -> tuple[int, int] | None:
        with contextlib.suppress(io.UnsupportedOperation):  # bytes have none
            status = os.fstat(self._file.fileno())
            return status.st_size, status.st_mtime_ns
        return None

    def check_unchanged(self) -> None:
        if self._current_stamp() != self._stamp:
            raise CheckpointError("another program wrote to it while it was being read. Load it again.")

    def _fill(self, buffer: memoryview) -> None:
        if self._file.readinto(buffer) < len(buffer):
            raise damaged("it was cut short while it was being read")

    def read(self, name: str) -> NDArray:
        array = empty(self.types[name])
        self._file.seek(self.extents[name].start)
        self._fill(bytes_of(array))
        return array if sys.byteorder == "little" else array.byteswap(inplace=True)

    def corrupt(self) -> list[str]:
        """Return the tensors whose checksums are wrong."""
        if self.manifest is None:
            return []
        buffer, wrong = memoryview(bytearray(min(_CHUNK, self.size))), []
        for name, (_, start, end) in self.extents.items():
            if name in self.types:
                self._file.seek(start)
                crc = 0
                for position in range(start, end, _CHUNK):
                    self._fill(chunk := buffer[: end - position])
                    crc = zlib.crc32(chunk, crc)
                if crc_text(crc) != self.manifest["tensors"][name]["crc32"]:
                    wrong.append(name)
        return wrong

    def verify(self) -> None:
        if wrong := self.corrupt():
            others = f" and {len(wrong) - 1} more" if len(wrong) > 1 else ""
            raise damaged(f"the checksum of {wrong[0]!r}{others} is wrong")


def open_file(path: Path) -> io.BufferedReader:
    mode = path.stat().st_mode
    if not stat.S_ISREG(mode) and not stat.S_ISDIR(mode):  # opening a pipe could wait for ever
        raise CheckpointError("it is no regular file. Read it yourself, and pass the bytes to from_bytes.")
    return path.open("rb")
