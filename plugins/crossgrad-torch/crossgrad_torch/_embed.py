"""A guest as a `torch.nn.Module`."""

import contextlib
import functools
import weakref
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from crossgrad import Model, NotSupportedError, StateError
from crossgrad.embedding import Guest
from crossgrad.plugin import Structure, Wanted

from ._arrays import device_name, to_numpy_dtype

# A module's table of parameters or buffers, and a key. `to` and `functional_call` replace the entries.
Place = tuple[dict[str, Any], str]

_exposed: "weakref.WeakSet[Embedded]" = weakref.WeakSet()


class _Store:
    def read(self, variables: Sequence[Place]) -> list[torch.Tensor]:
        return [table[key] for table, key in variables]

    def write(self, variable: Place, value: torch.Tensor) -> None:
        variable[0][variable[1]].detach().copy_(value)


class Embedded(nn.Module):
    """A crossgrad model whose weights are this module's parameters, and whose state is its buffers."""

    def __init__(self, guest: Guest) -> None:
        super().__init__()
        self._guest = guest
        params, state = guest.variables()
        frozen = guest.frozen
        tensors = {name: nn.Parameter(value, name not in frozen) for name, value in params.items()}
        tensors |= {name: table[key] for name, (table, key) in guest.held().items()}
        tensors |= state
        self._weight_names, self._state_names = list(params), list(state)
        for name, first in ({name: name for name in tensors} | guest.aliases).items():
            if first in tensors:
                table, key = self._place(name, first in params)
                table[key] = tensors[first]
        self._link()

    def _place(self, name: str, is_weight: bool) -> Place:
        """Nest empty modules along the name, so that torch's names are the model's."""
        *path, key = name.split(".")
        module: Any = self
        for part in path:  # not through add_module, which refuses names such as "model"
            module = module._modules.get(part) or module._modules.setdefault(part, nn.Module())
        return module._parameters if is_weight else module._buffers, key

    def _link(self) -> None:
        places = {name: self._place(name, True) for name in self._weight_names}
        self._weights = list(places.values())
        places |= {name: self._place(name, False) for name in self._state_names}
        self._guest.link(self, _Store(), places)
        if self._guest.is_exposed:
            _watch_optimizers()
            _exposed.add(self)
        if _sync_after_loading not in self._load_state_dict_post_hooks.values():
            self.register_load_state_dict_post_hook(_sync_after_loading)  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._link()

    def _catch_up(self) -> None:
        """Take in what was written to the native model, which a save would miss and a load not undo."""
        with contextlib.suppress(StateError):  # a layer that was cast cannot run, but can be saved
            self._guest.sync()

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._catch_up()
        super()._save_to_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._catch_up()
        super()._load_from_state_dict(*args, **kwargs)

    @property
    def model(self) -> Model:
        """The embedded model."""
        return self._guest.model

    def __repr__(self) -> str:
        return f"Embedded({self.model!r})"

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_exporting() or torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
            raise NotSupportedError(
                f"{self._guest.name!r} is embedded, and runs in Python, so torch cannot export or trace it. "
                "Export the torch layers around it, and save it with layer.model.to_disk(path)."
            )
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._forward)(args, kwargs)  # type: ignore[no-untyped-call]
        return self._forward(args, kwargs)

    def _forward(self, args: Any, kwargs: Any) -> Any:
        guest = self._guest
        inputs, structure = guest.flatten(args, kwargs)
        weights = [table[key] for table, key in self._weights]
        anchor = next((x for x in (*inputs, *weights) if isinstance(x, torch.Tensor)), None)
        device = "cpu" if anchor is None else device_name(anchor.device)
        if torch.is_grad_enabled():
            flags = tuple([isinstance(x, torch.Tensor) and x.requires_grad for x in inputs])
            wanted = Wanted(flags, any(weight.requires_grad for weight in weights))
            if wanted.weights or any(flags):
                step = _Step(self, structure, wanted, device)
                outputs = _Function.apply(step, *inputs, *weights)  # type: ignore[no-untyped-call]
                return step.call.output_structure.unflatten(outputs)
        outputs, call = guest.forward(inputs, structure, self.training, None)
        return call.output_structure.unflatten(guest.adopt(outputs, device))


class _Step:
    """One recorded call of the layer."""

    def __init__(self, layer: Embedded, structure: Structure, wanted: Wanted, device: str) -> None:
        self.layer = layer
        self.structure = structure
        self.wanted = wanted
        self.device = device

    def forward(self, inputs: Sequence[Any]) -> list[torch.Tensor]:
        guest = self.layer._guest
        outputs, self.call = guest.forward(inputs, self.structure, self.layer.training, self.wanted)
        # A forward pass inside a backward pass is checkpointing, which restores only torch's generators.
        if torch._C._current_graph_task_id() != -1 and self.call.drew_foreign_numbers():
            raise NotSupportedError(
                f"torch's checkpointing ran the embedded {guest.name!r} again, with other random numbers. "
                "Keep this layer outside the checkpointed block."
            )
        return guest.adopt(outputs, self.device)


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: _Step, *arrays: Any) -> tuple[torch.Tensor, ...]:
        inputs = arrays[: len(step.wanted.inputs)]
        outputs = step.forward(inputs)
        ctx.step, ctx.weights = step, arrays[len(inputs) :]
        ctx.likes = [(x.shape, x.dtype, x.device) if isinstance(x, torch.Tensor) else None for x in arrays]
        # An inference tensor cannot be saved, and other frameworks' arrays are no tensors.
        saved = [x if isinstance(x, torch.Tensor) and not x.is_inference() else None for x in inputs]
        ctx.unsaved = [x if kept is None else None for x, kept in zip(inputs, saved, strict=True)]
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        step, needed = ctx.step, ctx.needs_input_grad[1:]
        guest = step.layer._guest
        inputs = []
        if torch.is_grad_enabled() or not step.call.has_residuals:
            inputs = [y if x is None else x for x, y in zip(ctx.saved_tensors, ctx.unsaved, strict=True)]
        found, of_weights = step.call.backward(grads, inputs)
        found += map(of_weights.get, step.layer._weight_names)
        given = [index for index, grad in enumerate(found) if grad is not None and needed[index]]
        likes = [ctx.likes[index] for index in given]
        arrays = [guest.check_gradient(found[i], like[0]) for i, like in zip(given, likes, strict=True)]
        adopted = guest.adopt(arrays, None, [to_numpy_dtype(like[1]) for like in likes])
        tensors = [
            x if x.device == like[2] else x.to(like[2]) for x, like in zip(adopted, likes, strict=True)
        ]
        if torch.is_grad_enabled() and tensors:
            sources = [x for x in (*inputs, *ctx.weights, *grads) if isinstance(x, torch.Tensor)]
            tensors = _FirstOrderOnly.apply(guest.name, tensors, *sources)  # type: ignore[no-untyped-call]
        results: list[Any] = [None] * len(found)
        for index, tensor in zip(given, tensors, strict=True):
            results[index] = tensor
        return None, *results


class _FirstOrderOnly(torch.autograd.Function):
    """Ties gradients to all they depend on. `once_differentiable` lets a constant `dY` give a silent zero."""

    @staticmethod
    def forward(ctx: Any, name: str, grads: list[torch.Tensor], *sources: Any) -> tuple[torch.Tensor, ...]:
        ctx.guest_name = name
        return tuple(grads)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> NoReturn:
        raise NotSupportedError(
            f"cannot take a second derivative through the embedded {ctx.guest_name!r}. Detach the first "
            "gradient, use finite differences, or write this layer in torch."
        )


def _sync_after_loading(layer: Embedded, incompatible_keys: Any) -> None:
    layer._guest.sync()


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_post_hook(_sync_after_step)


def _sync_after_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    """Write a step through to the native models, which users may read without asking crossgrad."""
    if _exposed:
        stepped = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
        for layer in list(_exposed):
            if any(id(table[key]) in stepped for table, key in layer._weights):
                layer._guest.sync()


def make_layer(guest: Guest) -> nn.Module:
    return Embedded(guest)
