"""Running a module or function forward and backward, and reading and setting its variables."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from crossgrad.plugin import (
    Compile,
    NDArray,
    Placement,
    Precision,
    Structure,
    Variables,
    Wanted,
    flatten,
    hookimpl,
)

from ._arrays import torch_device
from ._graph import as_input, check_graph
from ._handle import TorchHandle

_HAS_MPS = torch.backends.mps.is_built()

# The outputs, the inputs that want a gradient (or None), the weights that do, and the mode.
Residuals = tuple[list[torch.Tensor], list[torch.Tensor | None], dict[str, torch.Tensor], bool]


@hookimpl
def adapt(native: Any, params: Any, compile: Compile) -> TorchHandle | None:
    if not callable(native) or (isinstance(native, nn.Module) and params is not None):
        return None
    return TorchHandle(native, params, torch.compile(native) if compile is True else native)


def _under_callers_modes() -> bool:
    # The public test takes a device type, and three calls of it show in a small model's time.
    return (
        torch.is_inference_mode_enabled()
        or torch._C._is_any_autocast_enabled()
        or (_HAS_MPS and torch.is_autocast_enabled("mps"))  # which that one leaves out
    )


@contextlib.contextmanager
def _own_modes(handle: TorchHandle, precision: Precision) -> Iterator[None]:
    """Replace the autocast and inference mode that the calling thread happens to have."""
    device_type = torch_device(handle.placement().device).type
    dtype = getattr(torch, precision) if precision else None
    # No cache: it would keep casts of weights that the next step changes.
    with (
        torch.inference_mode(False),
        torch.autocast(device_type, dtype, bool(precision), cache_enabled=False),
    ):
        yield


@hookimpl
def forward(
    handle: TorchHandle,
    inputs: list[torch.Tensor],
    structure: Structure,
    train: bool,
    wanted: Wanted | None,
    precision: Precision,
) -> tuple[list[Any], Structure, Residuals | None]:
    if precision is None and not _under_callers_modes():
        return _forward(handle, inputs, structure, train, wanted)
    with _own_modes(handle, precision):
        return _forward(handle, inputs, structure, train, wanted, precision)


def _forward(
    handle: TorchHandle,
    inputs: list[torch.Tensor],
    structure: Structure,
    train: bool,
    wanted: Wanted | None,
    precision: Precision = None,
) -> tuple[list[Any], Structure, Residuals | None]:
    parts = handle.last_parts  # current, since get_placement runs before every forward
    restore_flags = parts.set_mode(train)
    grad_mode = torch.is_grad_enabled()
    try:
        torch._C._set_grad_enabled(wanted is not None)  # as torch.set_grad_enabled, less an object
        if wanted is not None:
            flags = zip(inputs, wanted.inputs, strict=True)
            leaves = [as_input(x) if flag else None for x, flag in flags]
            # torch refuses in-place operations on a leaf, and a model may start with one.
            inputs = [x.clone() if x.requires_grad else x for x in inputs]
        args, kwargs = structure.unflatten(inputs)
        if handle.params is not None:
            args = (handle.params, *args)
        outputs, output_structure = flatten(handle.call(*args, **kwargs))
        if precision:
            low = getattr(torch, precision)
            outputs = [y.float() if getattr(y, "dtype", None) is low else y for y in outputs]
    finally:
        torch._C._set_grad_enabled(grad_mode)
        if restore_flags:
            restore_flags()
    if wanted is None:
        return outputs, output_structure, None
    weights = (parts if parts.built else handle.parts()).weights
    if not handle.checked_for_strays:
        check_graph(outputs, [*weights.values(), *leaves])
        handle.checked_for_strays = True
    return outputs, output_structure, (outputs, leaves, weights if wanted.weights else {}, train)


@hookimpl
def backward(
    handle: TorchHandle, residuals: Residuals, grads: list[torch.Tensor | None], loss_scale: float
) -> tuple[list[Any], dict[str, Any]]:
    # Activation checkpointing runs parts of the model again, which must be in the same mode.
    restore_flags = handle.last_parts.set_mode(residuals[3])
    try:
        if not _under_callers_modes():
            return _backward(residuals, grads)
        with _own_modes(handle, None):
            return _backward(residuals, grads)
    finally:
        if restore_flags:
            restore_flags()


def _backward(residuals: Residuals, grads: list[torch.Tensor | None]) -> tuple[list[Any], dict[str, Any]]:
    outputs, leaves, weights, _ = residuals
    roots = [(y, dy) for y, dy in zip(outputs, grads, strict=True) if dy is not None and y.requires_grad]
    weights = {name: weight for name, weight in weights.items() if weight.requires_grad}
    sources = [*weights.values(), *(leaf for leaf in leaves if leaf is not None)]
    if not roots or not sources:
        return [None] * len(leaves), {}
    ys, dys = zip(*roots, strict=True)
    found: list[Any] = list(torch.autograd.grad(ys, sources, dys, allow_unused=True))
    for index, grad in enumerate(found):
        if grad is not None and (grad.is_sparse or grad._is_zerotensor()):  # the latter has no memory
            found[index] = torch.zeros_like(sources[index]) + grad
    of_inputs = iter(found[len(weights) :])
    of_weights = {name: grad for name, grad in zip(weights, found, strict=False) if grad is not None}
    return [None if leaf is None else next(of_inputs) for leaf in leaves], of_weights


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
                # Through `data`, as batch norm itself does, so that a waiting backward pass stays valid.
                variables.state[name].data.copy_(value)
    return True


@hookimpl
def to_device(handle: TorchHandle, device: str) -> bool:
    handle.root.to(torch_device(device))
    for weight in handle.function_params.arrays.values() if handle.function_params else ():
        weight.data = weight.data.to(torch_device(device))
    handle.idle_device = device
    return True


@hookimpl
def seed(value: int) -> bool:
    torch.manual_seed(value)
    return True


@hookimpl
def reseed(handle: TorchHandle, value: int) -> bool:
    torch.default_generator.manual_seed(value)  # torch.manual_seed is slow, and seeds every GPU
    device = torch_device(handle.placement().device)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(value)
    elif device.type == "mps":
        torch.mps.manual_seed(value)
    return True


@hookimpl
def get_random_state(handle: TorchHandle) -> dict[str, NDArray]:
    state = {"cpu": torch.get_rng_state().numpy()}
    device = torch_device(handle.placement().device)
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device).numpy()
    return state


@hookimpl
def set_random_state(handle: TorchHandle, state: Mapping[str, NDArray]) -> bool:
    torch.set_rng_state(torch.tensor(state["cpu"]))
    device = torch_device(handle.placement().device)
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(torch.tensor(state[device.type]), device)
    return True


@hookimpl
def demo_stage(n_in: int, n_out: int) -> nn.Module:
    return nn.Sequential(nn.Linear(n_in, n_out), nn.ReLU())


@hookimpl
def embed(guest: Any) -> nn.Module:
    from ._embed import make_layer

    return make_layer(guest)
