"""Two frameworks for the kit's guests, which are installed only while a check runs.

One lets a host share its memory, and under the other the host keeps copies.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any
from unittest import mock

from ..._kernel.discovery import _discover
from ..._kernel.framework import Framework
from ...plugin import Handle, Plugin, hookimpl
from . import guest_hooks

SHARING, COPYING = "sharing_test_guest", "copying_test_guest"
_HOOKS = {SHARING: (guest_hooks.__name__, __name__), COPYING: (guest_hooks.__name__,)}
_FRAMEWORKS = {
    name: Framework(name, "crossgrad", None, Plugin(module="numpy", hooks=hooks))
    for name, hooks in _HOOKS.items()
}


@hookimpl
def swap_variables(handle: Handle, values: Mapping[str, Any]) -> dict[str, Any]:
    before = {}
    for name, value in values.items():
        holder = guest_hooks.holder_of(handle.native, name)
        before[name], holder[name] = holder[name], value
    return before


@contextlib.contextmanager
def installed() -> Iterator[None]:
    with mock.patch.dict(_discover().by_name, _FRAMEWORKS):
        yield
