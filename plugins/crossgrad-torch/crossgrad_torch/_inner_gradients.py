"""Runs models that differentiate inside `forward`, as a force field does to get forces from an energy.

Such a model needs a graph from its inputs in every pass. Recording one for all models would slow predictions
down, so a pass starts without it, and runs again if autograd complains.
"""

import gc
from collections.abc import Hashable
from typing import Any

import torch
from torch.nn.modules.lazy import LazyModuleMixin

from crossgrad import StateError
from crossgrad.plugin import PythonSnapshot, Reach, Structure, Untraceable

from . import _compat
from ._handle import TorchHandle
from ._random import get_random_state, set_random_state

# Weights and other tensors are copied up to this size in all. Beyond it, a write is noticed but not undone.
_MAX_COPIED_BYTES = 64 << 20
# A model whose arguments keep changing would otherwise have its start saved in every call.
_MAX_KINDS_OF_CALL = 32


def new_kind_of_call(handle: TorchHandle, structure: Structure, *mode: Hashable) -> Hashable | None:
    """Return a token for this kind of call if none has succeeded yet, so that its start is worth saving."""
    if handle.differentiates or len(handle.passes_seen) >= _MAX_KINDS_OF_CALL:
        return None
    try:
        kind = mode, hash(structure)
    except (TypeError, ValueError):
        kind = mode, 0
    return None if kind in handle.passes_seen else kind


class Start:
    """What a pass may change before it fails: tensors, Python values and the generators."""

    def __init__(self, handle: TorchHandle, inputs: list[torch.Tensor], structure: Structure) -> None:
        self._handle = handle
        parts = handle.last_parts
        # A lazy module stays built, since its class changes.
        lazy = {id(module) for module in parts.modules if isinstance(module, LazyModuleMixin)}
        reach = Reach(("torch",), ("torch.Module",), is_bookkeeping=lambda owner, _: id(owner) in lazy)
        roots = {"self": handle.native, "arguments": structure.unflatten(inputs)}
        try:
            self._python: PythonSnapshot | None = PythonSnapshot(roots, reach)
        except Untraceable:
            self._python = None
            return
        buffers = [each for module in parts.modules for each in _compat.buffers_table(module).values()]
        held = _plain_tensors([*buffers, *parts.weights.values(), *self._python.closed])
        self._copies = [(tensor, tensor.detach().clone()) for tensor in _plain_tensors(inputs)]
        self._marks = []
        room = _MAX_COPIED_BYTES
        for tensor in held:
            if tensor.nbytes <= room:
                room -= tensor.nbytes
                self._copies.append((tensor, tensor.detach().clone()))
            else:
                self._marks.append((tensor, _compat.version_of(tensor)))
        self._random_state = get_random_state(handle)

    def restore(self) -> bool:
        """Undo the pass. Return False if something stays changed."""
        if self._python is None:
            return False
        for tensor, copy in self._copies:
            if tensor.shape != copy.shape or tensor.dtype != copy.dtype:
                tensor.data = copy
            elif not torch.equal(tensor, copy):
                tensor.data.copy_(copy)
        set_random_state(self._handle, self._random_state)
        is_restored = self._python.restore()
        return is_restored and all(_compat.version_of(tensor) == version for tensor, version in self._marks)


def _plain_tensors(values: list[Any]) -> list[torch.Tensor]:
    """Return the dense tensors among some values, each once."""
    tensors = {id(value): value for value in values if issubclass(type(value), torch.Tensor)}.values()
    return [
        x
        for x in tensors
        if not torch.nn.parameter.is_lazy(x) and x.layout is torch.strided and not x.is_meta
    ]


def undo_or_refuse(start: Start | None) -> None:
    """Raise unless a pass that has failed leaves no trace, so that it can run again."""
    if start is None or not start.restore():
        raise StateError(
            "this model has begun to differentiate inside `forward`, and this call recorded no graph for "
            "that. What it had changed may stay changed. Later calls will record one, so call it again."
        )


def count_lasting(leaves: list[torch.Tensor]) -> int:
    """Count the leaves that something besides this list holds. The others are a pass's own temporaries."""
    count = 0
    for leaf in leaves:
        is_held = isinstance(leaf, torch.nn.Parameter) or len(gc.get_referrers(leaf)) > 1
        count += is_held
    return count
