"""A crossgrad extension that times each layer's passes, in whatever framework it runs."""

import time
import weakref
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

from crossgrad.plugin import Handle, hookimpl


@dataclass
class Timing:
    layer: str
    calls: int = 0
    forward: float = 0.0
    backward: float = 0.0


timings: weakref.WeakKeyDictionary[Handle, Timing] = weakref.WeakKeyDictionary()


def _timing(handle: Handle) -> Timing:
    return timings.setdefault(
        handle, Timing(getattr(handle.native, "__name__", type(handle.native).__name__))
    )


@hookimpl(wrapper=True)
def forward(handle: Handle) -> Generator[None, Any, Any]:
    timing, start = _timing(handle), time.perf_counter()
    try:
        return (yield)
    finally:
        timing.calls += 1
        timing.forward += time.perf_counter() - start


@hookimpl(wrapper=True)
def backward(handle: Handle) -> Generator[None, Any, Any]:
    timing, start = _timing(handle), time.perf_counter()
    try:
        return (yield)
    finally:
        timing.backward += time.perf_counter() - start


def report() -> str:
    """Return a line for each living layer, in the order they first ran."""
    return "\n".join(
        f"{each.layer}: {each.calls} calls, forward {each.forward:.4f} s, backward {each.backward:.4f} s"
        for each in timings.values()
    )
