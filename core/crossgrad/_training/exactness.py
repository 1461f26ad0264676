"""Keeping a GPU from rounding float32 products, for the checks whose tolerances assume that it does not."""

import contextlib
from collections.abc import Iterable, Iterator

from .._kernel.framework import Framework
from .._kernel.loading import hooks_of


@contextlib.contextmanager
def full_precision(frameworks: Iterable[Framework]) -> Iterator[None]:
    """Have each of the frameworks that sees a GPU use all of float32 within a block."""
    with contextlib.ExitStack() as stack:
        for hooks in map(hooks_of, dict.fromkeys(frameworks)):
            if (context := hooks.full_precision()) is not None and hooks.list_devices() != ["cpu"]:
                stack.enter_context(context)
        yield
