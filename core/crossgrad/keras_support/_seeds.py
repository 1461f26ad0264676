"""The seeds with which a model's generators restart."""

import zlib
from collections.abc import Sequence


def seed_at(value: int, position: int) -> int:
    """Return a seed that depends only on `value` and a generator's position. It fits an int32."""
    return zlib.crc32(f"{value} {position}".encode()) >> 1


def first_alike(states: Sequence[bytes]) -> list[int]:
    """Return for each generator the position of the first that draws alike, as for an image and its mask."""
    return [states.index(state) for state in states]
