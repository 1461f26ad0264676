"""What crossgrad adds to a safetensors file. docs/checkpoint-format.md specifies it."""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping
from typing import Any

from .._kernel.errors import CheckpointError
from .container import damaged, is_count, is_shape, parse_json

VERSION = 1
_VERSION_KEY = "crossgrad.format_version"
_MANIFEST_KEY = "crossgrad.manifest"
_CHECKSUM_KEY = "crossgrad.manifest_crc32"

# The names of tensors that are no weights or state.
RESERVED = "__crossgrad__/"
CUSTOM = RESERVED + "custom/"
SLOTS = RESERVED + "optimizer/"
AVERAGES = RESERVED + "average/"
NATIVE_OPTIMIZER = RESERVED + "native_optimizer/"
RANDOM = RESERVED + "random/"

# The first release wrote no such field, and named some models' variables otherwise.
NAMING = "naming"
CURRENT_NAMING = 2

Manifest = dict[str, Any]


def custom_name(prefix: str) -> str:
    return f"{CUSTOM}{prefix}data"


def crc_text(crc: int) -> str:
    return f"{crc:08x}"


def _is_scale(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < 1e308


# A type or a predicate checks a value, `[x]` a list and `{str: x}` a table. "key?" may be absent.
_SCHEMA = {
    "tensors": {str: {"dtype": str, "shape": is_shape, "crc32": str}},
    "aliases": {str: str},
    "layers": [{"prefix": str, "name": str, "framework": str}],
    "naming?": is_count,
    "training?": {
        "optimizer": str,
        "slots": [str],
        "averages": bool,
        "step": is_count,
        "updates": {str: is_count},
        "native_optimizers": [str],
        "scalers": {str: {"scale": _is_scale, "good_steps": is_count, "skipped": is_count}},
    },
}


def _check(value: Any, schema: Any, path: str) -> None:
    kind = type(schema) if isinstance(schema, list | dict) else schema
    if not (isinstance(value, kind) if isinstance(kind, type) else kind(value)):
        raise damaged(f"{path} is malformed")
    if isinstance(schema, list):
        for index, item in enumerate(value):
            _check(item, schema[0], f"{path}[{index}]")
    elif isinstance(schema, dict) and str in schema:
        for key, item in value.items():
            _check(item, schema[str], f"{path}[{key!r}]")
    elif isinstance(schema, dict):
        for field, inner in schema.items():
            key = field.removesuffix("?")
            if key in value or key == field:
                _check(value.get(key), inner, f"{path}.{key}")


def to_metadata(manifest: Manifest) -> dict[str, str]:
    text = json.dumps(manifest, separators=(",", ":"))
    return {
        _VERSION_KEY: str(VERSION),
        _CHECKSUM_KEY: crc_text(zlib.crc32(text.encode())),
        _MANIFEST_KEY: text,
    }


def from_metadata(metadata: Mapping[str, str]) -> Manifest | None:
    """Return the checked manifest, or None for a safetensors file that crossgrad did not write."""
    keys = (_VERSION_KEY, _MANIFEST_KEY, _CHECKSUM_KEY)
    if not any(key in metadata for key in keys):
        return None
    version = metadata.get(_VERSION_KEY, str(VERSION))
    if version != str(VERSION):
        raise CheckpointError(
            f"it has format version {version[:20]!r}, and this crossgrad reads version {VERSION}. "
            "A newer crossgrad wrote it, unless it is damaged. Upgrade crossgrad."
        )
    for key in keys:
        if key not in metadata:
            raise damaged(f"its metadata lacks {key}")
    text = metadata[_MANIFEST_KEY].encode(errors="replace")
    if crc_text(zlib.crc32(text)) != metadata[_CHECKSUM_KEY]:
        raise damaged("the checksum of its manifest is wrong")
    manifest = parse_json(text, "manifest")
    _check(manifest, _SCHEMA, "manifest")
    return manifest
