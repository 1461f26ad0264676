"""Puts an extension's name on the errors that its hooks raise."""

from __future__ import annotations

import functools
from collections.abc import Callable, Generator
from types import ModuleType
from typing import Any

import pluggy

from .._kernel.errors import with_context
from .._kernel.hooks import HOOK_NAMES
from .._kernel.loading import checked_manager


def naming_errors(name: str, extension: Any) -> ModuleType:
    """Return the extension's hooks, changed so that what they raise names it.

    The error becomes a `CrossgradError`, to which callers add no advice about the model or its input.
    """
    named = ModuleType(name)
    manager = checked_manager([extension])
    for hook in HOOK_NAMES:
        context = f"the extension {name!r} raised in its `{hook}` hook"
        for number, implementation in enumerate(getattr(manager.hook, hook).get_hookimpls()):
            is_wrapper = implementation.wrapper or implementation.hookwrapper
            function = (_named_wrapper if is_wrapper else _named_function)(implementation.function, context)
            options: Any = {**implementation.opts, "specname": hook}
            setattr(named, f"{hook}_{number}", pluggy.HookimplMarker("crossgrad")(function, **options))
    return named


def _named_function(function: Callable[..., Any], context: str) -> Callable[..., Any]:
    @functools.wraps(function)
    def named(*args: Any) -> Any:
        try:
            return function(*args)
        except Exception as error:
            raise with_context(error, context) from error

    return named


def _named_wrapper(function: Callable[..., Any], context: str) -> Callable[..., Any]:
    """Do the same for a generator, but leave alone the plugin's own error, which only passes through it."""

    @functools.wraps(function)
    def named(*args: Any) -> Generator[None, Any, Any]:
        generator = function(*args)
        resume: Callable[[], Any] = functools.partial(next, generator)
        passing_through: BaseException | None = None
        while True:
            try:
                resume()
            except StopIteration as stop:
                return stop.value
            except Exception as error:
                if error is passing_through:
                    raise
                raise with_context(error, context) from error
            try:
                result = yield
            except BaseException as error:
                resume, passing_through = functools.partial(generator.throw, error), error
            else:
                resume = functools.partial(generator.send, result)
                # An old-style wrapper gets the error inside its result.
                passing_through = result.exception if isinstance(result, pluggy.Result) else None

    return named
