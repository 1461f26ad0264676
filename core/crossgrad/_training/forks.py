"""Refuses to run a framework in a forked process, where it would wait for threads that are gone."""

import os
from collections.abc import Callable
from typing import Any, NoReturn

from .._kernel.discovery import get_framework
from .._kernel.errors import NotSupportedError
from .._kernel.loading import loaded_hooks

# Reading weights and converting arrays need no threads, and stay possible.
_COMPUTING_HOOKS = ("adapt", "adapt_with_state", "initialize", "reseed", "forward", "backward", "derive")


def refuse_after_fork(framework: str, has_started: Callable[[], bool]) -> None:
    """Make a framework's models raise in a forked child, instead of hanging. Call it once, beside the hooks.

    Args:
        framework: The plugin's name.
        has_started: Tells whether the framework has started its threads. It is called in the child, right
            after the fork, and must not start them.
    """

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotSupportedError(
            f"{framework} cannot compute in a forked process once its parent has used it: a fork does not "
            "copy its threads, so it would hang. Run the model in the main process, or start workers with "
            "'spawn', as in DataLoader(..., multiprocessing_context='spawn')."
        )

    def in_child() -> None:
        hooks = loaded_hooks(get_framework(framework))
        if hooks is not None and has_started():
            for name in _COMPUTING_HOOKS:
                setattr(hooks, name, refuse)

    if hasattr(os, "register_at_fork"):  # Windows has no fork
        os.register_at_fork(after_in_child=in_child)
