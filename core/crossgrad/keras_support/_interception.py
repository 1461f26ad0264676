"""Stands in for a function of Keras or of its back end, in one thread and for a while."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from ._lookup import private_attribute


class _Interception:
    """One attribute of a module or class. It is replaced for as long as any thread has a handler for it."""

    def __init__(self, owner: Any, name: str, original: Any) -> None:
        self.original = original
        is_property = isinstance(original, property)
        function = original.fget if is_property else original
        self.handlers: dict[int, list[Callable[..., Any]]] = {}

        @functools.wraps(function)
        def dispatch(*args: Any, **kwargs: Any) -> Any:
            own = self.handlers.get(threading.get_ident())
            return own[-1](function, *args, **kwargs) if own else function(*args, **kwargs)

        setattr(owner, name, property(dispatch) if is_property else dispatch)


_lock = threading.Lock()
_interceptions: dict[tuple[Any, str], _Interception] = {}


@contextlib.contextmanager
def intercepting(
    framework: ModuleType, owner: Any, name: str, handler: Callable[..., Any], purpose: str
) -> Iterator[None]:
    """Send this thread's calls of `owner.name` to `handler(original, *args, **kwargs)`.

    Only the innermost handler for a name is called. If the name is gone, the error gives the `purpose`.
    """
    thread = threading.get_ident()
    with _lock:
        if (owner, name) not in _interceptions:
            original = private_attribute(framework, owner, name, purpose)
            _interceptions[owner, name] = _Interception(owner, name, original)
        interception = _interceptions[owner, name]
        interception.handlers.setdefault(thread, []).append(handler)
    try:
        yield
    finally:
        with _lock:
            interception.handlers[thread].pop()
            if not any(interception.handlers.values()):
                setattr(owner, name, interception.original)
                del _interceptions[owner, name]
