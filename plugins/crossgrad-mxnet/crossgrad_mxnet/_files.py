"""Gluon's `.params` files.

They are parsed here because MXNet's reader allocates whatever size a damaged file claims, and
refuses files that were written under the other shape semantics.
"""

import math
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from crossgrad import CheckpointError
from crossgrad.plugin import NDArray, hookimpl

from ._arrays import DTYPES, mx
from ._handle import MXNetHandle

_FILE_MAGIC = struct.pack("<QQ", 0x112, 0)
_V1, _V2, _V3 = 0xF993FAC8, 0xF993FAC9, 0xF993FACA
_MAX_AXES = 32


class _Reader:
    def __init__(self, path: Path) -> None:
        self.rest = np.asarray(np.memmap(path, np.uint8, "r"))[len(_FILE_MAGIC) :]

    def take(self, size: int) -> NDArray:
        if not 0 <= size <= len(self.rest):
            raise CheckpointError("it is a .params file that is cut short or damaged")
        taken, self.rest = self.rest[:size], self.rest[size:]
        return taken

    def numbers(self, code: str, count: int = 1) -> tuple[int, ...]:
        return struct.unpack(f"<{count}{code}", self.take(count * struct.calcsize(code)).tobytes())

    def array(self) -> NDArray:
        (version,) = self.numbers("I")
        if version not in (_V1, _V2, _V3):
            raise CheckpointError("it is a .params file that is damaged, or older than MXNet 0.11")
        if version != _V1 and self.numbers("i") != (0,):
            raise CheckpointError("it holds a sparse array. Save dense ones: array.tostype('default')")
        (ndim,) = self.numbers("i")
        if not (version != _V3) <= ndim <= _MAX_AXES:
            raise CheckpointError("it is a .params file with an array of unknown shape")
        shape = self.numbers("q", ndim)
        _, _, code = self.numbers("i", 3)  # the first two name the device that it was saved from
        if not 0 <= code < len(DTYPES) or not all(0 <= size < 2**31 for size in shape):
            raise CheckpointError("it is a .params file with an unknown dtype or a damaged shape")
        dtype = np.dtype(DTYPES[code])
        return self.take(math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)

    def name(self) -> str:
        return self.take(*self.numbers("Q")).tobytes().decode(errors="replace")


def _file_names(handle: MXNetHandle) -> dict[str, str]:
    """Map the names that `save_parameters` writes to the variables'. They differ in recurrent layers."""
    parts = handle.parts()
    names = {parameter: name for name, parameter in parts.parameters.items()}
    saved = {} if handle.root is None else handle.root._collect_params_with_prefix()
    found = {key: names[parameter] for key, parameter in saved.items()}
    listed = set(found.values())
    return found | {name: name for name in parts.arrays if name not in listed}


def _renamed(handle: MXNetHandle, loaded: dict[str, NDArray]) -> dict[str, NDArray]:
    known = _file_names(handle)
    if handle.root is not None and known.keys().isdisjoint(loaded):
        # `export` and `ParameterDict.save` write names such as `arg:dense0_weight`.
        for name, parameter in handle.parts().parameters.items():
            for prefix in ("", "arg:", "aux:"):
                known[prefix + parameter.name] = name
            known[parameter.name.removeprefix(handle.root.prefix)] = name
    aliases = handle.parts().variables.aliases  # the core checks that tied entries agree
    return {key if key in aliases else known.get(key, key): array for key, array in loaded.items()}


@hookimpl
def read_native(handle: MXNetHandle, path: Path) -> Mapping[str, Any] | None:
    with path.open("rb") as file:
        if file.read(len(_FILE_MAGIC)) != _FILE_MAGIC:
            return None
    reader = _Reader(path)
    arrays = [reader.array() for _ in range(*reader.numbers("Q"))]
    if reader.numbers("Q") != (len(arrays),):
        raise CheckpointError("its arrays have no names. Save the block with save_parameters.")
    return _renamed(handle, {reader.name(): array for array in arrays})


@hookimpl
def write_native(handle: MXNetHandle, path: Path) -> bool:
    parts = handle.parts()
    arrays = {key: parts.arrays[name] for key, name in _file_names(handle).items() if name in parts.arrays}
    with mx.np_shape(parts.degenerate or mx.is_np_shape()):
        mx.nd.save(str(path), {name: array.as_nd_ndarray() for name, array in arrays.items()})
    return True
