"""A wrapped module or function, with a cached list of its parts that notices when they change."""

import operator
from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
from torch import nn

from crossgrad.plugin import FunctionParams, Handle, Placement, Variables

from ._arrays import device_name, to_numpy_dtype


def _trainable(tensor: torch.Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=tensor.is_floating_point() or tensor.is_complex())


def _set_flags(tables: list[dict[str, Any]], train: bool) -> None:
    for table in tables:
        table["training"] = train


class Parts:
    """A module's submodules, weights and buffers at one moment.

    It reads the module's private tables, because the public iterators take ten times as long and
    `is_current` runs in every call.
    """

    def __init__(self, root: nn.Module) -> None:
        self.modules = list(root.modules())
        self.weights: dict[str, Any] = {}
        self.buffers: dict[str, tuple[nn.Module, str]] = {}  # looked up each time: modules reassign them
        self.aliases: dict[str, str] = {}
        self.built = True
        first_names: dict[Any, str] = {}
        for path, module in root.named_modules(remove_duplicate=False):
            prefix = f"{path}." if path else ""
            for key, tensor in chain(module._parameters.items(), module._buffers.items()):
                is_weight = key in module._parameters
                if nn.parameter.is_lazy(tensor):
                    self.built = False
                elif (tensor is None and is_weight) or key in module._non_persistent_buffers_set:
                    continue
                elif (
                    first := first_names.setdefault(
                        id(tensor) if is_weight else (id(module), key), prefix + key
                    )
                ) != prefix + key:
                    self.aliases[prefix + key] = first
                elif is_weight:
                    self.weights[first] = tensor
                else:
                    self.buffers[first] = module, key
        tables = [table for module in self.modules for table in (module._modules, module._parameters)]
        every = tables + [module._buffers for module in self.modules]
        self._empty = [table for table in every if not table]
        self._filled = [table for table in every if table]
        self._sizes = list(map(len, self._filled))
        # Scripted modules keep their flag elsewhere, and some others do more in `train` than set it.
        self._plain_flags = all(
            type(module).train is nn.Module.train and "training" in vars(module) for module in self.modules
        )
        self._views = [table.values() for table in tables if table]
        self._contents = list(chain.from_iterable(self._views))
        self._containers = [
            module for module in self.modules if isinstance(module, nn.Sequential | nn.ModuleList)
        ]
        self._children = [module._modules for module in self._containers]

    def set_mode(self, train: bool) -> Callable[[], None] | None:
        """Put every module in that mode. Return the function that undoes it, if anything changed."""
        if train and self.modules[0].training:  # a root in train mode keeps its children's flags
            return None
        flipped = [module for module in self.modules if module.training != train]
        if not flipped:
            return None
        if self._plain_flags:  # Module.__setattr__ would take longer than a small model's forward pass
            tables = list(map(vars, flipped))
            _set_flags(tables, train)
            return lambda: _set_flags(tables, not train)
        root, flags = self.modules[0], [module.training for module in self.modules]
        root.train(train)

        def restore() -> None:
            root.train(flags[0])
            for module, flag in zip(self.modules, flags, strict=True):
                module.training = flag

        return restore

    def is_current(self) -> bool:
        return (
            self.built
            and not any(self._empty)
            and list(map(len, self._filled)) == self._sizes
            and all(map(operator.is_, chain.from_iterable(self._views), self._contents))
            # Deleting from these containers swaps in a new table.
            and all(map(operator.is_, map(_CHILDREN, self._containers), self._children))
        )


_CHILDREN = operator.attrgetter("_modules")


class TorchHandle(Handle):
    def __init__(self, native: Any, params: Any, call: Any) -> None:
        self.function_params = (
            None if params is None else FunctionParams(params, "torch", _trainable, nn.Parameter)
        )
        super().__init__(native, self.function_params and self.function_params.tree())
        self.call = call
        self.root = native if isinstance(native, nn.Module) else nn.Module()
        self.idle_device = "cpu"  # where a model without tensors computes
        self.checked_for_strays = False
        self._survey()

    def _survey(self) -> Parts:
        parts = Parts(self.root)
        if self.function_params:
            parts.weights = self.function_params.arrays
        self._first_weight = next(iter(parts.weights.values()), None)
        self._placed: tuple[Any, Placement] = (None, Placement())
        self.last_parts = parts
        return parts

    def parts(self) -> Parts:
        return self.last_parts if self.last_parts.is_current() else self._survey()

    def variables(self) -> Variables:
        parts = self.parts()
        state = {name: getattr(module, key) for name, (module, key) in parts.buffers.items()}
        if state:
            state = {name: tensor for name, tensor in state.items() if tensor is not None}
        frozen = {name for name, weight in parts.weights.items() if not weight.requires_grad}
        return Variables(parts.weights, state, frozen, parts.weights, parts.aliases, parts.built)

    def placement(self) -> Placement:
        parts = self.parts()
        # `module.to(...)` keeps the same parameter objects, so one of them is watched for it.
        first = self._first_weight
        if first is not None and self._placed[0] == (first.dtype, first.device):
            return self._placed[1]
        weights = list(self.root.parameters()) or list(parts.weights.values())
        anchor = next(chain(weights, self.root.buffers()), None)
        dtypes = dict.fromkeys(weight.dtype for weight in weights if weight.dtype.is_floating_point)
        placement = Placement(
            self.idle_device if anchor is None else device_name(anchor.device),
            tuple(map(to_numpy_dtype, dtypes)),
        )
        self._placed = (None if first is None else (first.dtype, first.device)), placement
        return placement
