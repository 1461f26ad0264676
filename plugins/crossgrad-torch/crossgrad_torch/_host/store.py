"""The layer's parameters and buffers, as the core reads, writes and shares them."""

import contextlib
import sys
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from .. import _compat
from .._compat.transforms import is_wrapped


def _is_dtensor(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # It is slow to import.
    return isinstance(tensor, getattr(module, "DTensor", ()))


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


class Holder(nn.Module):
    """A module that knows its own tensors from those that stand in for them for a while.

    `functional_call` puts its tensors straight into a module's tables. FSDP assigns a shard, and then
    assigns the gathered tensor around each pass.

    A tensor that is assigned under one name of a tie is assigned under all of them.
    """

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "training" and isinstance(value, bool):
            vars(self)[name] = value  # torch would refuse this if a weight has that name.
            return
        super().__setattr__(name, value)
        if isinstance(value, torch.Tensor):
            _note_assigned(_own_tensors(self), name, value)
            tied = vars(self).get("_tied_slots", {}).get(name, ())
            # What pruning or a replica assigns is in none of the tie's tables.
            if any(slot.table.get(slot.key) is value for slot in tied):
                _assign_all(tied, value)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        return {key: value for key, value in state.items() if key != "_tied_slots"}


def _note_assigned(own: dict[str, Any], key: str, value: torch.Tensor) -> None:
    if key in own and (_is_dtensor(value) or not _is_dtensor(own[key])):
        own[key] = value


def _assign_all(slots: Iterable["Slot"], value: torch.Tensor) -> None:
    for slot in slots:
        if slot.key in slot.table:
            slot.table[slot.key] = value
            _note_assigned(slot.own, slot.key, value)


def _holder_of(root: nn.Module, name: str) -> nn.Module:
    """Nest empty modules along the name, so that torch's names are the model's."""
    module = root
    for part in name.split(".")[:-1]:
        children = _compat.children_table(module)
        if part not in children:
            children[part] = Holder()
        module = children[part]
        if type(module) is nn.Module:  # It comes from an older pickle.
            module.__class__ = Holder
    return module


def _own_tensors(module: nn.Module) -> dict[str, Any]:
    return vars(module).setdefault("_own_tensors", {})


class Slot:
    """Where a parameter or buffer is. The tensor is looked up each time, because torch may replace it.

    Attributes:
        table: Its module's table of parameters or buffers.
        key: Its name there.
        own: The module's own tensors, by key.
        gathered: All the values of a sharded tensor, during `gathering`.
    """

    def __init__(self, root: nn.Module, name: str, *, is_weight: bool) -> None:
        module, self.key = _holder_of(root, name), name.rpartition(".")[2]
        self.table = _compat.parameters_table(module) if is_weight else _compat.buffers_table(module)
        self.own = _own_tensors(module)
        self.gathered: torch.Tensor | None = None

    @property
    def tensor(self) -> torch.Tensor:
        return self.table[self.key]

    @property
    def shard(self) -> Any:
        """The `DTensor` that holds this process's part, or None if the tensor is not sharded."""
        own = self.own[self.key]
        return own if _is_dtensor(own) else None

    def claim(self) -> None:
        """Count the present tensor as the module's own."""
        self.own[self.key] = self.tensor

    @property
    def is_computed(self) -> bool:
        """Whether `functional_call` has put a transform's tensor here, or the result of a computation.

        Such values belong to one call, and never reach the guest's own variables.
        """
        tensor = self.table[self.key]
        if tensor is self.own[self.key]:
            return False
        # FSDP's gathered weights are results too, and they are the layer's own.
        return is_wrapped(tensor) or (tensor.grad_fn is not None and not is_distributed())

    def read(self) -> torch.Tensor | None:
        tensor = self.table[self.key]
        if tensor.is_meta or (tensor is not self.own[self.key] and self.is_computed):
            return None
        if type(self.own[self.key]) is nn.Parameter or self.shard is None:
            return tensor
        if self.gathered is not None:
            return self.gathered
        # FSDP frees a gathered tensor by resizing its storage. A NumPy view would forbid that for good.
        return None if _is_dtensor(tensor) else tensor.detach().clone()

    def write(self, value: torch.Tensor) -> None:
        for whole in (self.tensor, self.gathered):
            if whole is not None and not _is_dtensor(whole):
                whole.detach().copy_(value)
        if (shard := self.shard) is not None:
            from torch.distributed.tensor import distribute_tensor

            # Each process takes its part of its own value, so none waits for another.
            value = value.to(shard.device, shard.dtype)
            part = distribute_tensor(value, shard.device_mesh, shard.placements, src_data_rank=None)
            shard.detach().copy_(part)


class Ties:
    """Keeps one tensor under all of its names.

    A layer uses only the first name. A copy under another would go stale, and a checkpoint would restore it.
    """

    def __init__(self, root: Holder, aliases: Mapping[str, str], weight_names: Container[str]) -> None:
        names_by_first: dict[str, list[str]] = {}
        for alias, first in aliases.items():
            names_by_first.setdefault(first, [first]).append(alias)
        self._groups = []
        for first, names in names_by_first.items():
            slots = [Slot(root, name, is_weight=first in weight_names) for name in names]
            for name, slot in zip(names, slots, strict=True):
                vars(_holder_of(root, name)).setdefault("_tied_slots", {})[slot.key] = slots
            self._groups.append(slots)

    def restore(self) -> None:
        """Call this after `to` or `to_empty`, which may give each name a tensor of its own."""
        for first, *others in self._groups:
            if first.key in first.table:
                _assign_all(others, first.tensor)


@contextlib.contextmanager
def gathering(slots: Iterable[Slot]) -> Iterator[None]:
    """Make sharded tensors readable for a block. If there are any, every process must do this."""
    sharded = [slot for slot in slots if slot.shard is not None]
    try:
        for slot in sharded:
            slot.gathered = slot.shard.detach().full_tensor()
        yield
    finally:
        for slot in sharded:
            slot.gathered = None


class SlotStore:
    """A `SharingStore`. The host's parameters stay other objects than a torch guest's, with other hooks."""

    def read(self, variables: Sequence[Slot]) -> list[torch.Tensor | None]:
        return list(map(Slot.read, variables))

    def write(self, variable: Slot, value: torch.Tensor) -> None:
        variable.write(value)

    def may_share(self, variable: Slot) -> bool:
        return variable.tensor is variable.own[variable.key] and variable.shard is None

    def share(self, variable: Slot, value: torch.Tensor) -> None:
        tensor = variable.tensor
        tensor.data = value
        if tensor.grad is not None and tensor.grad.dtype is not value.dtype:
            tensor.grad.data = tensor.grad.data.to(value.dtype)

    def version(self, variable: Slot) -> int:
        return _compat.version_of(variable.own[variable.key])
