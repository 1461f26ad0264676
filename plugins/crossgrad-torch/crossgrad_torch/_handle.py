"""A wrapped module or function, its variables and its device, and the hook that loads `ops`."""

import functools
from collections.abc import Callable, Hashable, Mapping
from itertools import chain
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from crossgrad.plugin import Compile, FunctionParams, Handle, Placement, Variables, hookimpl

from . import _compat
from ._arrays import device_name, is_inexact, present_devices, to_numpy_dtype, torch_device
from ._stateful import StatefulFunction

if TYPE_CHECKING:
    from crossgrad.ops import Primitives


def _trainable(tensor: torch.Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=is_inexact(tensor))


class Parts(_compat.TableSnapshot):
    """A module's submodules, weights and buffers at one moment.

    Attributes:
        modules: The root, then each of its submodules.
        weights: The parameters, each under its first name.
        buffers: Each saved buffer's module and key there. Modules reassign buffers, so none is held.
        aliases: The further names of tied weights and shared buffers, each mapped to the first.
        built: False while a lazy module waits for its first input.
        has_rnn: Whether any module is one of torch's recurrent layers.
    """

    def __init__(self, root: nn.Module) -> None:
        self.modules = list(root.modules())
        super().__init__(self.modules)
        self.weights: dict[str, Any] = {}
        self.buffers: dict[str, tuple[nn.Module, str]] = {}
        self.aliases: dict[str, str] = {}
        self.built = True
        self.has_rnn = any(isinstance(module, nn.RNNBase) for module in self.modules)
        self._first_names: dict[object, str] = {}
        for path, module in root.named_modules(remove_duplicate=False):
            self._add_tensors(module, prefix=f"{path}." if path else "")
        self._has_plain_flags = all(map(_compat.has_plain_training_flag, self.modules))

    def _add_tensors(self, module: nn.Module, prefix: str) -> None:
        for key, weight in _compat.parameters_table(module).items():
            if nn.parameter.is_lazy(weight):
                self.built = False
            elif weight is not None and self._claim(prefix + key, identity=id(weight)):
                self.weights[prefix + key] = weight
        for key, buffer in _compat.buffers_table(module).items():
            is_saved = key not in _compat.unsaved_buffer_names(module)
            if nn.parameter.is_lazy(buffer):
                self.built = False
            elif is_saved and self._claim(prefix + key, identity=(id(module), key)):
                self.buffers[prefix + key] = module, key

    def _claim(self, name: str, identity: object) -> bool:
        """Return whether this is a tensor's first name. If it is not, record it as an alias."""
        first_name = self._first_names.setdefault(identity, name)
        if first_name != name:
            self.aliases[name] = first_name
        return first_name == name

    def set_mode(self, train: bool) -> Callable[[], None] | None:
        """Put every module in that mode. Return the function that undoes it, if anything changed."""
        root = self.modules[0]
        if train and root.training:  # Any child in eval mode was put there by the user, to freeze it.
            return None
        flipped = [module for module in self.modules if module.training != train]
        if not flipped:
            return None
        if self._has_plain_flags:
            attributes = list(map(vars, flipped))
            _compat.write_training_flags(attributes, train)
            return lambda: _compat.write_training_flags(attributes, not train)
        flags = [module.training for module in self.modules]
        root.train(train)

        def restore() -> None:
            root.train(flags[0])
            for module, flag in zip(self.modules, flags, strict=True):
                module.training = flag

        return restore


class TorchHandle(Handle):
    """A module or a function, with a list of its parts that is made again when they change.

    Attributes:
        function_params: A function's weights, or None for a module.
        model: The native object, or for a function with state the module that holds its state.
        call: What a forward pass calls: `model`, or its compiled form.
        root: The module. A function without state has an empty one.
        differentiates: Whether the model has been seen to call autograd inside `forward`.
        passes_seen: The kinds of call that have succeeded.
        idle_device: Where a model without tensors computes.
        checked_graph: Whether a training pass has been checked for gradients that it would lose.
        last_parts: The parts as `parts()` last found them.
        has_sparse_grads: Whether a backward pass has made a weight's sparse gradient dense.
    """

    def __init__(self, native: Any, params: Any, compile: Compile, state: Any = None) -> None:
        weights = None
        if params is not None:
            weights = FunctionParams(params, "torch", _trainable, nn.Parameter, allow_empty=state is not None)
        self.function_params = weights
        super().__init__(native, weights and weights.tree())
        self.model = native
        self.call: Any = torch.compile(native) if compile is True else native
        if state is not None:
            self.model = StatefulFunction(native, state, None if weights is None else weights.arrays)
            self.call = functools.partial(self.model.call_as, self.call)
        self.root = self.model if isinstance(self.model, nn.Module) else nn.Module()
        self.differentiates = False
        self.passes_seen: set[Hashable] = set()
        self.idle_device = "cpu"
        self.checked_graph = False
        self.has_sparse_grads = False
        self._survey()

    @property
    def function_state(self) -> Any:
        return self.root.nested_state() if isinstance(self.root, StatefulFunction) else None

    def _survey(self) -> Parts:
        parts = Parts(self.root)
        if self.function_params:
            parts.weights = self.function_params.arrays
        if isinstance(self.root, StatefulFunction):
            parts.buffers = {name: (self.root, key) for name, key in self.root.buffer_keys.items()}
        self._first_weight = next(iter(parts.weights.values()), None)
        self._placement = Placement()
        self._placement_key: tuple[torch.dtype, torch.device] | None = None
        self.last_parts = parts
        return parts

    def parts(self) -> Parts:
        parts = self.last_parts
        return parts if parts.built and parts.is_current() else self._survey()

    def variables(self) -> Variables:
        parts = self.parts()
        state = {name: getattr(module, key) for name, (module, key) in parts.buffers.items()}
        if state:
            state = {name: tensor for name, tensor in state.items() if tensor is not None}
        frozen = {name for name, weight in parts.weights.items() if not weight.requires_grad}
        owners = parts.weights  # A parameter object holds its weight for good.
        return Variables(parts.weights, state, frozen, owners, parts.aliases, parts.built)

    def swap(self, values: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Replace only the tensors' `data`, so that their ties, hooks and version counters stay."""
        parts = self.parts()
        weights = parts.weights
        tensors = {
            name: weights[name] if name in weights else getattr(*parts.buffers[name]) for name in values
        }
        before = {name: tensor.data for name, tensor in tensors.items()}
        for name, tensor in tensors.items():
            value = values[name]
            tensor.data = value
            if value.dtype is not before[name].dtype:
                self._placement_key = None
                if tensor.is_leaf and tensor.grad is not None:
                    tensor.grad.data = tensor.grad.data.to(value.dtype)
        return before

    def cast_unsaved_buffers(self, dtype: torch.dtype) -> None:
        """Cast the floating-point buffers that are not among the variables."""
        for module in self.parts().modules:
            buffers = _compat.buffers_table(module)
            for key in _compat.unsaved_buffer_names(module):
                if buffers.get(key) is not None and buffers[key].is_floating_point():
                    buffers[key] = buffers[key].to(dtype)

    def placement(self) -> Placement:
        parts = self.parts()
        # `module.to(...)` keeps the parameter objects, so it shows only in their dtype and device.
        first = self._first_weight
        key = None if first is None else (first.dtype, first.device)
        if key is not None and key == self._placement_key:
            return self._placement
        weights = list(self.root.parameters()) or list(parts.weights.values())
        any_tensor = next(chain(weights, self.root.buffers()), None)
        device = self.idle_device if any_tensor is None else device_name(any_tensor.device)
        dtypes = dict.fromkeys(weight.dtype for weight in weights if weight.dtype.is_floating_point)
        self._placement = Placement(device, tuple(map(to_numpy_dtype, dtypes)))
        self._placement_key = key
        return self._placement


@hookimpl
def adapt(native: Any, params: Any, compile: Compile) -> TorchHandle | None:
    if not callable(native) or (isinstance(native, nn.Module) and params is not None):
        return None
    return TorchHandle(native, params, compile)


@hookimpl
def adapt_with_state(native: Any, params: Any, state: Any, compile: Compile) -> TorchHandle | None:
    if not callable(native) or isinstance(native, nn.Module):
        return None
    return TorchHandle(native, params, compile, state)


@hookimpl
def get_variables(handle: TorchHandle) -> Variables:
    return handle.variables()


@hookimpl
def get_placement(handle: TorchHandle) -> Placement:
    return handle.placement()


@hookimpl
def set_variables(handle: TorchHandle, values: Mapping[str, torch.Tensor]) -> bool:
    variables = handle.variables()
    with torch.no_grad():
        for name, value in values.items():
            if name in variables.params:
                variables.params[name].copy_(value)
            else:
                # Autograd does not see a write through `data`, so a waiting backward pass stays valid.
                variables.state[name].data.copy_(value)
    return True


@hookimpl
def swap_variables(handle: TorchHandle, values: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return handle.swap(values)


@hookimpl
def to_device(handle: TorchHandle, device: str) -> bool:
    handle.root.to(torch_device(device))
    if handle.function_params:
        for weight in handle.function_params.arrays.values():
            weight.data = weight.data.to(torch_device(device))
    handle.idle_device = device
    return True


@hookimpl
def list_devices() -> list[str]:
    return present_devices()


@hookimpl
def demo_stage(n_in: int, n_out: int) -> nn.Module:
    return nn.Sequential(nn.Linear(n_in, n_out), nn.ReLU())


@hookimpl
def array_ops() -> "Primitives":
    from ._ops import primitives

    return primitives()
