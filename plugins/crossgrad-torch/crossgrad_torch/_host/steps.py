"""Hooks on all of torch's optimizers, each of which exists only while a living layer needs it."""

import atexit
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from .. import _compat


class StepHook:
    """Calls a method of some layers, with the optimizer and the ids of its weights, in each step."""

    def __init__(self, register: Callable[[Any], RemovableHandle], method: str) -> None:
        self._register = register
        self._method = method
        self._layers: dict[int, weakref.ref[Any]] = {}
        self._handle: RemovableHandle | None = None
        self._lock = threading.RLock()  # The collector may drop a layer in a thread that holds it.
        atexit.register(self._layers.clear)  # A layer may outlive the modules that `_drop` uses.

    def set(self, layer: object, *, is_needed: bool) -> None:
        """Say whether a layer needs the hook from now on."""
        key = id(layer)
        if is_needed and key not in self._layers:
            with self._lock:
                self._layers[key] = weakref.ref(layer, lambda _: self._drop(key))
                if self._handle is None:
                    self._handle = self._register(self._run)
        elif not is_needed and self._handle is not None:
            self._drop(key)

    def _drop(self, key: int) -> None:
        with self._lock:
            self._layers.pop(key, None)
            # Removing a hook breaks a loop over the hooks. It then waits for the next call of any layer.
            if not self._layers and self._handle is not None and not _compat.is_optimizer_stepping():
                handle, self._handle = self._handle, None
                handle.remove()

    def _run(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        held = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
        for reference in self._layers.copy().values():
            if (layer := reference()) is not None:
                getattr(layer, self._method)(optimizer, held)


BEFORE_STEP = StepHook(register_optimizer_step_pre_hook, "_before_step")
AFTER_STEP = StepHook(register_optimizer_step_post_hook, "_after_step")
