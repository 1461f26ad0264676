"""Runs models that differentiate inside `forward`, as a force field does to get forces from an energy.

Such a model needs a graph from its inputs in every pass. Recording one for all models would slow predictions
down, so a pass starts without it, and runs again if autograd complains.
"""

import gc
from collections.abc import Callable

import torch

from crossgrad import StateError

from . import _compat
from ._handle import TorchHandle
from ._random import get_random_state, set_random_state


def save_start(handle: TorchHandle, inputs: list[torch.Tensor], *, train: bool) -> Callable[[], None]:
    """Return a function that undoes what a pass does to its inputs, the generators and running statistics."""
    tables = [_compat.buffers_table(module) for module in handle.last_parts.modules] if train else []
    held = [dict(table) for table in tables]
    buffers = [each for table in held for each in table.values() if each is not None]
    tensors = [
        x for x in (*inputs, *buffers) if not torch.nn.parameter.is_lazy(x) and x.layout is torch.strided
    ]
    copies = [tensor.detach().clone() for tensor in tensors]
    random_state = get_random_state(handle)

    def restore() -> None:
        for table, before in zip(tables, held, strict=True):
            table.update(before)
        for tensor, copy in zip(tensors, copies, strict=True):
            if tensor.shape != copy.shape:
                tensor.data = copy
            elif not torch.equal(tensor, copy):
                tensor.data.copy_(copy)
        set_random_state(handle, random_state)

    return restore


def require_repeatable(inputs: list[torch.Tensor], *, train: bool) -> None:
    """Raise unless a pass that has failed can run again, though its start was not saved."""
    if train or any(map(_compat.version_of, inputs)):
        raise StateError(
            "this model has begun to differentiate inside `forward`, which earlier calls did not, and this "
            "call recorded no graph for that. Later calls will, so call it again."
        )


def count_lasting(leaves: list[torch.Tensor]) -> int:
    """Count the leaves that something besides this list holds. The others are a pass's own temporaries."""
    count = 0
    for leaf in leaves:
        is_held = isinstance(leaf, torch.nn.Parameter) or len(gc.get_referrers(leaf)) > 1
        count += is_held
    return count
