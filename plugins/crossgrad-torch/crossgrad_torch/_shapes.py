"""Finding a pass's output shapes, by running a copy of the model on tensors without values."""

import contextlib
import copy
import random
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from crossgrad.plugin import Precision, Shapes, Spec, Structure, flatten, hookimpl

from . import _compat
from ._arrays import to_numpy_dtype, to_torch_dtype, torch_device
from ._handle import Parts, TorchHandle
from ._passes import own_modes


@hookimpl
def trace_shapes(
    handle: TorchHandle, inputs: list[Spec], structure: Structure, train: bool, precision: Precision
) -> Shapes | None:
    parts = handle.parts()
    # A copy of a scripted module would hold real weights.
    is_scripted = any(isinstance(module, torch.jit.ScriptModule) for module in parts.modules)
    if is_scripted or not parts.built or any(None in spec.shape for spec in inputs):
        return None
    device = torch_device(handle.placement().device)
    tensors = [*parts.weights.values(), *handle.root.buffers()]
    # A module may keep anything from a pass, so a copy runs. It has a fake in place of each tensor.
    fake_mode = _compat.fake_mode()
    with fake_mode:
        fakes = {id(tensor): _empty_like(tensor) for tensor in tensors}
    native, params = copy.deepcopy((handle.model, handle.params), dict(fakes))
    weights = {name: fakes[id(weight)] for name, weight in parts.weights.items()}
    storages = {name: weight.untyped_storage() for name, weight in weights.items()}
    root = native if isinstance(native, nn.Module) else nn.Module()
    Parts(root).set_mode(train)
    targets: list[torch.UntypedStorage] = []

    def target_for(tensor: torch.Tensor) -> torch.Tensor:
        targets.append(tensor.untyped_storage())
        # A fake mode really runs an operation that has only real tensors, such as those in a closure.
        return tensor if _compat.is_fake(tensor) else _empty_like(tensor.detach())

    with (
        _restoring_called_modules(),
        _restoring_generators(),
        own_modes(handle, precision),
        torch.no_grad(),
        _compat.silencing(fake_mode),
        fake_mode,
        _compat.redirecting_writes(target_for),
    ):
        shapes: list[Any] = [spec.shape for spec in inputs]
        dtypes = [to_torch_dtype(spec.dtype) for spec in inputs]
        arrays = [torch.empty(n, dtype=dtype, device=device) for n, dtype in zip(shapes, dtypes, strict=True)]
        args, kwargs = structure.unflatten(arrays)
        outputs, output_structure = flatten(native(*(args if params is None else (params, *args)), **kwargs))
    if not all(isinstance(output, torch.Tensor) for output in outputs):
        return None
    weights |= Parts(root).weights
    targeted = set(map(id, targets))
    written = [
        name
        for name, storage in storages.items()
        if id(storage) in targeted or weights[name].untyped_storage() is not storage
    ]
    return Shapes([_spec_of(output, precision) for output in outputs], output_structure, written)


def _spec_of(output: torch.Tensor, precision: Precision) -> Spec:
    is_low = precision is not None and output.dtype is getattr(torch, precision)
    return Spec(tuple(output.shape), to_numpy_dtype(torch.float32 if is_low else output.dtype))


def _empty_like(tensor: torch.Tensor) -> torch.Tensor:
    empty = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)
    return nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else empty


@contextlib.contextmanager
def _restoring_called_modules() -> Iterator[None]:
    """Undo what modules assign to themselves. A copy of a function still calls those in its closure."""
    thread = threading.get_ident()
    saved: dict[int, list[tuple[dict[str, Any], dict[str, Any]]]] = {}

    def save(module: nn.Module, args: Any) -> None:
        if threading.get_ident() == thread and id(module) not in saved:
            tables = [vars(module), _compat.buffers_table(module), _compat.parameters_table(module)]
            saved[id(module)] = [(table, dict(table)) for table in tables]

    try:
        with nn.modules.module.register_module_forward_pre_hook(save):
            yield
    finally:
        for tables in saved.values():
            for table, before in tables:
                table.update(before)
                for key in table.keys() - before.keys():
                    del table[key]


@contextlib.contextmanager
def _restoring_generators() -> Iterator[None]:
    """Fake tensors draw nothing, but a model may also draw from Python's or NumPy's generator."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
