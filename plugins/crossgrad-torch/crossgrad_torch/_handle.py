"""A wrapped module or function, with a cached list of its parts that notices when they change."""

import operator
from itertools import chain
from typing import Any

import torch
from torch import nn

from crossgrad.plugin import FunctionParams, Handle, Placement, Variables

from ._arrays import device_name, to_numpy_dtype


def _trainable(tensor: torch.Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=tensor.is_floating_point() or tensor.is_complex())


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
        self._tables = tables + [module._buffers for module in self.modules]
        self._sizes = list(map(len, self._tables))
        self._views = [table.values() for table in tables if table]
        self._contents = list(chain.from_iterable(self._views))
        self._containers = [
            module for module in self.modules if isinstance(module, nn.Sequential | nn.ModuleList)
        ]
        self._children = [module._modules for module in self._containers]

    def is_current(self) -> bool:
        return (
            self.built
            and list(map(len, self._tables)) == self._sizes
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
        self._parts: Parts | None = None
        self._placed: tuple[Any, Placement] = (None, Placement())

    def parts(self) -> Parts:
        parts = self._parts
        if parts is None or not parts.is_current():
            parts = Parts(self.root)
            if self.function_params:
                parts.weights = self.function_params.arrays
            self._parts = parts
        return parts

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
        first = next(iter(parts.weights.values()), None)
        if first is not None and self._placed[0] == (parts, first.dtype, first.device):
            return self._placed[1]
        weights = list(self.root.parameters()) or list(parts.weights.values())
        anchor = next(chain(weights, self.root.buffers()), None)
        dtypes = dict.fromkeys(weight.dtype for weight in weights if weight.dtype.is_floating_point)
        placement = Placement(
            self.idle_device if anchor is None else device_name(anchor.device),
            tuple(map(to_numpy_dtype, dtypes)),
        )
        self._placed = (None if first is None else (parts, first.dtype, first.device)), placement
        return placement
