"""The safetensors container: dtypes, and the header that says where each tensor lies.

The safetensors library cannot do this part. It writes only arrays that are all in the CPU's memory at
once, needs the metadata before it has seen the data, and cannot read into a buffer of ours.
"""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from .._kernel.errors import CheckpointError

MAX_HEADER_BYTES = 100_000_000  # the safetensors library's limit
METADATA = "__metadata__"

# NumPy's name: safetensors' name, and the bytes in an element.
_DTYPES = {
    "bool": ("BOOL", 1),
    **{f"int{bits}": (f"I{bits}", bits // 8) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (f"U{bits}", bits // 8) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (f"F{bits}", bits // 8) for bits in (16, 32, 64)},
    "bfloat16": ("BF16", 2),
    "float8_e4m3fn": ("F8_E4M3", 1),
    "float8_e5m2": ("F8_E5M2", 1),
    "complex64": ("C64", 8),
}
# Only late releases of safetensors know these. They are read, and written as `_STAND_INS` says.
_LATER_NAMES = {
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
_NAMES = {code: name for name, (code, _) in _DTYPES.items()} | _LATER_NAMES
# What safetensors has no name for: the dtype it is stored as, and the axes that adds.
_STAND_INS: dict[str, tuple[str, tuple[int, ...]]] = {
    "complex128": ("float64", (2,)),
    "float8_e4m3fnuz": ("uint8", ()),
    "float8_e5m2fnuz": ("uint8", ()),
    "float8_e8m0fnu": ("uint8", ()),
}


class TensorType(NamedTuple):
    """A tensor's dtype, by NumPy's name, and its shape."""

    dtype: str
    shape: tuple[int, ...]

    @classmethod
    def of(cls, array: Any) -> TensorType:
        return cls(array.dtype.name, tuple(map(int, array.shape)))

    @property
    def storable(self) -> bool:
        return self.dtype in _DTYPES or self.dtype in _STAND_INS

    @property
    def stored(self) -> TensorType:
        """The dtype and shape that the container's header gives for it."""
        dtype, axes = _STAND_INS.get(self.dtype, (self.dtype, ()))
        return TensorType(dtype, self.shape + axes)

    @property
    def alignment(self) -> int:
        return _DTYPES[self.stored.dtype][1]

    @property
    def nbytes(self) -> int:
        return math.prod(self.stored.shape) * self.alignment

    def __str__(self) -> str:
        return f"{self.dtype if self.storable else repr(self.dtype)} of shape {self.shape}"


class Extent(NamedTuple):
    """A stored tensor, and where its bytes lie in the file."""

    type: TensorType
    start: int
    end: int


def damaged(reason: str) -> CheckpointError:
    return CheckpointError(f"it is damaged: {reason}. Use another copy of it, or an older checkpoint.")


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        raise ValueError("a name appears twice")
    return found


def parse_json(text: bytes, what: str) -> Any:
    try:
        return json.loads(text.decode(), object_pairs_hook=without_repeats)
    except (ValueError, RecursionError) as error:
        raise damaged(f"its {what} is not valid JSON ({error})") from error


def is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**63


def is_shape(value: Any) -> bool:
    """Return whether NumPy could make an array of that shape, even an empty one."""
    return (
        isinstance(value, list)
        and len(value) <= 32
        and all(map(is_count, value))
        and math.prod(size or 1 for size in value) < 2**56
    )


def looks_like_safetensors(start: bytes) -> bool:
    """Judge by the first nine bytes: a length, then the brace that opens the header."""
    return start[8:9] == b"{"


def header_length(start: bytes, size: int) -> int:
    """Return the length of the header, given the file's first nine bytes and its size."""
    if size < 9:
        raise CheckpointError(f"it has only {size} bytes, so it is cut short or is no checkpoint")
    if not looks_like_safetensors(start):
        raise CheckpointError("it is no checkpoint: it does not begin as a safetensors file does")
    length = int.from_bytes(start[:8], "little")
    if length > MAX_HEADER_BYTES:
        raise damaged(f"its header claims {length:,} bytes, and the limit is {MAX_HEADER_BYTES:,}")
    if 8 + length > size:
        raise damaged(f"it is cut short, with {size:,} bytes where its header alone needs {8 + length:,}")
    return length


def parse_header(text: bytes, size: int) -> tuple[dict[str, Extent], dict[str, str]]:
    """Return the tensors, in the file's order, and the metadata. `size` is the whole file's."""
    header = parse_json(text, "header")
    metadata = header.pop(METADATA, None)
    if metadata is None:
        metadata = {}
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise damaged("its metadata is not a table of strings")
    position = 8 + len(text)
    found = [(name, _extent(name, entry, position)) for name, entry in header.items()]
    found.sort(key=lambda item: (item[1].start, item[1].end))
    for name, extent in found:
        if extent.start != position:
            raise damaged(f"{name!r} does not begin where the data before it ends")
        position = extent.end
    if position > size:
        raise damaged(f"it is cut short, with {size:,} bytes where its header describes {position:,}")
    if position < size:
        raise damaged(f"{size - position:,} bytes follow its last tensor")
    return dict(found), metadata


def _extent(name: str, entry: Any, base: int) -> Extent:
    match entry:
        case {"dtype": str(code), "shape": shape, "data_offsets": [start, end]} if (
            is_shape(shape) and is_count(start) and is_count(end) and start <= end
        ):
            # A dtype from a later safetensors fits no weight, but need not spoil the other tensors.
            tensor_type = TensorType(_NAMES.get(code, f"unknown {code}"), tuple(shape))
            if tensor_type.storable and tensor_type.nbytes != end - start:
                raise damaged(f"{name!r} is {tensor_type}, which does not take {end - start:,} bytes")
            return Extent(tensor_type, base + start, base + end)
    raise damaged(f"the header's entry for {name!r} is malformed")


def encode_header(types: Mapping[str, TensorType], metadata: Mapping[str, str]) -> bytes:
    """Return all that precedes the data, for tensors that follow in this order."""
    header: dict[str, Any] = {METADATA: metadata}
    position = 0
    for name, tensor_type in types.items():
        dtype, shape = tensor_type.stored
        offsets = [position, position := position + tensor_type.nbytes]
        header[name] = {"dtype": _DTYPES[dtype][0], "shape": shape, "data_offsets": offsets}
    text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER_BYTES:
        raise CheckpointError(
            f"the header would take {len(text):,} bytes, and safetensors allows {MAX_HEADER_BYTES:,}. "
            "Save the model's layers in separate files."
        )
    return len(text).to_bytes(8, "little") + text
