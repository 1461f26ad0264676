"""The key from which portable operations draw while a wrapped model runs."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from .._compat.jax import graph_of


class PassKey:
    """The random state of one pass.

    Attributes:
        data: The Threefry key data for the next draw. It starts as the model's key.
        graph: The trace that the pass is part of, or None if it runs eagerly.
        is_used: Whether anything has drawn from it.
        is_bypassed: Whether something has drawn without it, in a trace that it cannot enter.
    """

    def __init__(self, data: Any) -> None:
        self.data = data
        self.graph = graph_of(data)
        self.is_used = self.is_bypassed = False


current_pass_key: ContextVar[PassKey | None] = ContextVar("crossgrad_jax_pass_key", default=None)


@contextlib.contextmanager
def drawing_from(pass_key: PassKey | None) -> Iterator[None]:
    token = current_pass_key.set(pass_key)
    try:
        yield
    finally:
        current_pass_key.reset(token)
