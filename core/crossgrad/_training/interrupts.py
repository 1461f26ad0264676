"""Makes Ctrl-C wait for the end of a call.

Python raises `KeyboardInterrupt` between any two instructions, also in a `finally` block or in a framework's
`__exit__`. No `try` can therefore keep a mode from being left on, or a step from being half done. Holding the
signal back does, for every plugin alike.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import signal
import threading
import time

# The public functions of these names look each handler up in an enum, which takes 10 µs for each call held.
from _signal import SIGINT, getsignal  # type: ignore[import-not-found]
from _signal import signal as set_handler
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_PASS_SECONDS = 1.0
_STEP_SECONDS = 5.0


class _Holder:
    """Stands in for the program's handler of SIGINT during one call. To be quick, it has no `__init__`.

    Attributes:
        handler: The program's handler.
        is_patient: Whether to wait for as long as the call takes, unless the user insists.
        is_over: Whether the call has ended. A handler that was installed during it may still call this one.
        held_since: When the signal that is waiting came, if one is.
    """

    handler: Callable[[int, FrameType | None], Any]
    is_patient = False
    is_over = False
    held_since: float | None = None
    _timer: threading.Timer | None = None

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self.is_over:
            self.handler(number, frame)
        elif self.held_since is None:
            self.held_since = time.monotonic()
            if not self.is_patient:
                self._timer = threading.Timer(_PASS_SECONDS, _interrupt_main_thread)
                self._timer.daemon = True
                self._timer.start()
        elif time.monotonic() - self.held_since >= (_STEP_SECONDS if self.is_patient else _PASS_SECONDS):
            self.held_since = None
            self.stop_timer()
            self.handler(number, frame)

    @contextlib.contextmanager
    def waiting_patiently(self) -> Iterator[None]:
        """Protect a part of the call, such as undoing a load, to its end."""
        was_patient, self.is_patient = self.is_patient, True
        try:
            yield
        finally:
            self.is_patient = was_patient

    def stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()


def _interrupt_main_thread() -> None:
    if hasattr(signal, "pthread_kill"):  # on Unix, nothing else wakes a thread that is waiting
        signal.pthread_kill(threading.main_thread().ident or 0, SIGINT)
    else:
        signal.raise_signal(SIGINT)


def held(function: Callable[Arguments, Result], is_patient: bool = False) -> Callable[Arguments, Result]:
    """Return a function that Ctrl-C waits for. Among nested calls, it waits for the outermost."""

    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        handler = getsignal(SIGINT)
        if type(handler) is _Holder and is_patient and threading.current_thread() is threading.main_thread():
            with handler.waiting_patiently():
                return function(*args, **kwargs)
        if type(handler) is _Holder or not callable(handler):
            return function(*args, **kwargs)
        holder = _Holder()
        holder.handler, holder.is_patient = handler, is_patient
        try:
            set_handler(SIGINT, holder)
        except ValueError:  # this is not the main thread, so no signal can interrupt it
            holder.is_over = True
        if holder.is_over:
            return function(*args, **kwargs)
        try:
            return function(*args, **kwargs)
        finally:
            installed = set_handler(SIGINT, handler)
            if installed is not holder:  # the call has installed a handler of its own, which stays
                holder.is_over = True
                set_handler(SIGINT, installed)
            if holder.held_since is not None:
                holder.stop_timer()
                handler(SIGINT, inspect.currentframe())

    return call


def delays_interrupts(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Make Ctrl-C wait for a function for up to a second. It runs the user's code, which may never end."""
    return functools.wraps(function)(held(function))


def uninterrupted(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Make Ctrl-C wait until a function ends. Only another one, five seconds later or more, stops it."""
    return functools.wraps(function)(held(function, is_patient=True))
