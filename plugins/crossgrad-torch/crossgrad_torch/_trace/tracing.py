"""Runs a model once on tensors without values, and adds what it does to a graph.

This works as `torch.export` does, with fake tensors and symbolic sizes. But each operator becomes graph
operations while the model runs, so a refusal does not end the trace, and grad mode and hooks can be seen.
"""

import collections

import torch
from torch import Tensor, nn

from crossgrad.graph import Tracer, Value
from crossgrad.plugin import Structure, flatten

from .. import _compat
from .._compat import tracing as compat
from .._handle import Parts, TorchHandle
from .._passes import own_modes
from .attributes import Attributes
from .functions import CustomFunctions
from .generator import OWN_SEED
from .places import Places
from .recorder import Recorder
from .watcher import Watcher


def trace_call(
    handle: TorchHandle,
    tracer: Tracer,
    inputs: list[Value],
    samples: list[Tensor],
    structure: Structure,
    *,
    train: bool,
) -> tuple[list[Value], Structure]:
    """Do what the `trace` hook asks. The model is left as it was."""
    parts = handle.parts()
    recorder = Recorder(tracer, Places(handle.root))
    variables = _add_variables(recorder, parts)
    tensors = [recorder.tensors.new(x, sample.device) for x, sample in zip(inputs, samples, strict=True)]
    args, kwargs = structure.unflatten(tensors)
    if handle.params is not None:
        args = (handle.params, *args)
    restore_flags = parts.set_mode(train)
    attributes = Attributes(handle.model, recorder.tensors)
    try:
        with (
            own_modes(handle, precision=None),
            torch.enable_grad(),
            _compat.silencing(recorder.sizes.fakes.mode),
            _entering_modules(recorder, attributes),
            compat.as_if_exporting(),
            compat.intercepting_functions(CustomFunctions(recorder).apply),
            compat.without_autograd(),
            recorder.mode,
            Watcher(recorder),
        ):
            result = handle.model(*args, **kwargs)
        outputs, output_structure = flatten(result)
        values = [recorder.tensors.read(output) for output in outputs]
        saved = _update_state(recorder, parts)
        _refuse_shared_memory(recorder, variables)
        if recorder.generator.repeats_in_next_call():
            tracer.refuse(OWN_SEED)
        for name in attributes.carried_over(but=saved):
            tracer.refuse(_hidden_state(name))
    finally:
        attributes.restore()
        if restore_flags:
            restore_flags()
    recorder.sizes.require_guards()
    return values, output_structure


def _hidden_state(name: str) -> str:
    return (
        f"each call reads the tensor {name!r} and replaces it, and a graph would keep its present value. "
        "Make it a persistent buffer"
    )


def _add_variables(recorder: Recorder, parts: Parts) -> dict[str, Tensor]:
    """Give each weight and buffer its value in the graph, and return them by name."""
    tracer = recorder.tracer
    variables: dict[str, Tensor] = dict(parts.weights)
    for name, weight in parts.weights.items():
        recorder.tensors.add_variable(weight, tracer.variable(name), is_weight=True)
        if compat.has_gradient_hooks(weight):
            tracer.refuse(f"the weight {name!r} has a hook on its gradient, which would be lost")
    for name, (module, key) in parts.buffers.items():
        if (buffer := getattr(module, key)) is not None:
            recorder.tensors.add_variable(buffer, tracer.variable(name), is_weight=False)
            variables[name] = buffer
    return variables


def _refuse_shared_memory(recorder: Recorder, variables: dict[str, Tensor]) -> None:
    """After `a.data = b.data` the two change together, and their copies in a host would not."""
    by_address = collections.defaultdict[int, list[str]](list)
    for name, tensor in variables.items():
        if tensor.numel():
            by_address[tensor.data_ptr()].append(name)
    for names in by_address.values():
        sharing = [variables[name] for name in names]
        changes = any(x.requires_grad or recorder.tensors.slot(x).memory.writes for x in sharing)
        if changes and len(set(map(id, sharing))) > 1:
            recorder.tracer.refuse(
                f"{' and '.join(map(repr, names))} share memory, and their copies would drift apart. "
                "Tie them by using one tensor for both, or clone them"
            )


def _entering_modules(recorder: Recorder, attributes: Attributes) -> torch.utils.hooks.RemovableHandle:
    """Look at each module as it is called. A function may call modules that the handle does not list."""

    def enter(module: nn.Module, args: object) -> None:
        if not recorder.is_this_thread():
            return
        attributes.remember(module)
        if compat.has_backward_hooks(module):
            name = recorder.places.name_of(module)
            recorder.refuse(f"the module {name} has a backward hook, which would be lost")

    return nn.modules.module.register_module_forward_pre_hook(enter)


def _update_state(recorder: Recorder, parts: Parts) -> set[tuple[int, str]]:
    """Tell the tracer what the variables have become. Return each buffer's table, by its id, and key."""
    tracer, tensors = recorder.tracer, recorder.tensors
    for name, weight in parts.weights.items():
        tracer.update(name, tensors.read(weight))
    for name, (module, key) in parts.buffers.items():
        if (buffer := getattr(module, key)) is not None:
            tracer.update(name, tensors.read(buffer))
    return {(id(_compat.buffers_table(module)), key) for module, key in parts.buffers.values()}
