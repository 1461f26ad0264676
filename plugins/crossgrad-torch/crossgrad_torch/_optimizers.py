"""The shared rules on torch's fused and multi-tensor kernels, and torch's own optimizers."""

import json
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from crossgrad import ArgumentError, CheckpointError, StateError
from crossgrad.plugin import AdamRule, NDArray, Rule, SGDRule, Slots, Step, Stepper, convert, hookimpl

from ._handle import TorchHandle
from ._resize import copy_overlap

_SIZE, _STRIDE, _DTYPE = torch.Tensor.numel, torch.Tensor.stride, operator.attrgetter("dtype")


def _laid_out_like(weight: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    same = tensor.stride() == weight.stride() and tensor.dtype == weight.dtype
    return tensor if same else torch.empty_like(weight).copy_(tensor)


def _layouts(tensors: Sequence[torch.Tensor]) -> tuple[list[Any], ...]:
    return list(map(_SIZE, tensors)), list(map(_STRIDE, tensors)), list(map(_DTYPE, tensors))


class _Stepper:
    def __init__(self, weights: list[torch.Tensor], rule: Rule, slots: Sequence[Slots]) -> None:
        self.weights = weights
        self.rule = rule
        self.slots = slots
        self.layouts: tuple[list[Any], ...] = ()

    def _arrange(self) -> None:
        """Lay the slots out as the weights are. The fused kernels walk raw memory and assume it."""
        for weight, kept in zip(self.weights, self.slots, strict=True):
            for name, array in kept.arrays.items():
                if array.shape != weight.shape:  # as after transformers' resize_token_embeddings
                    fresh = weight.detach().clone() if name == "average" else torch.zeros_like(weight)
                    array = copy_overlap(array, fresh)
                kept.arrays[name] = _laid_out_like(weight, array)
        self.kept = [[kept.arrays[name] for kept in self.slots] for name in self.rule.slot_names]
        self.count = torch.zeros((), dtype=torch.float32, device=self.weights[0].device)
        self.can_fuse = len({(weight.dtype, weight.device) for weight in self.weights}) == 1 and all(
            torch.empty_like(weight, device="meta").stride() == weight.stride() for weight in self.weights
        )

    def __call__(self, grads: Sequence[torch.Tensor], step: Step) -> None:
        if torch.is_inference_mode_enabled():  # tensors made in it could not be updated outside it
            with torch.inference_mode(False):
                return self(grads, step)
        grad_mode = torch.is_grad_enabled()
        try:
            torch._C._set_grad_enabled(False)  # as torch.no_grad, less an object
            return self._step(grads, step)
        finally:
            torch._C._set_grad_enabled(grad_mode)

    def _step(self, grads: Sequence[torch.Tensor], step: Step) -> None:
        layouts = _layouts(self.weights)
        if layouts != self.layouts:
            self._arrange()
            self.layouts = layouts
        if grads and _layouts(grads) != layouts:
            grads = list(map(self._fitted, self.weights, grads))
        if step.grad_scale != 1.0:
            grads = torch._foreach_mul(list(grads), step.grad_scale)
        if step.shrink != 1.0:
            torch._foreach_mul_(self.weights, step.shrink)
        if isinstance(self.rule, AdamRule):
            self._adam(self.rule, list(grads), step)
        elif isinstance(self.rule, SGDRule):
            self._sgd(self.rule, list(grads), step)
        else:
            torch._foreach_lerp_(self.kept[0], self.weights, step.lr)

    @staticmethod
    def _fitted(weight: torch.Tensor, grad: torch.Tensor) -> torch.Tensor:
        if grad.shape != weight.shape:
            raise StateError(
                f"a weight of shape {tuple(grad.shape)} became {tuple(weight.shape)} while its gradient "
                "waited. Call model.clear_grads(), and change shapes between steps."
            )
        return _laid_out_like(weight, grad)

    def _sgd(self, rule: SGDRule, grads: list[torch.Tensor], step: Step) -> None:
        if rule.momentum:
            torch._foreach_mul_(self.kept[0], rule.momentum)
            torch._foreach_add_(self.kept[0], grads)
            grads = self.kept[0]
        torch._foreach_add_(self.weights, grads, alpha=-step.lr)

    def _adam(self, rule: AdamRule, grads: list[torch.Tensor], step: Step) -> None:
        means, variances = self.kept
        if not self.can_fuse:
            for weight, grad, *kept in zip(self.weights, grads, means, variances, strict=True):
                new_weight, new_kept = rule.apply(
                    weight, grad, kept, step._replace(shrink=1.0, grad_scale=1.0)
                )
                torch._foreach_copy_([weight, *kept], [new_weight, *new_kept])
            return
        # The kernel behind Adam(fused=True). The optimizer class would triple a small model's update time.
        torch._fused_adam_(
            self.weights, grads, means, variances, [], [self.count.fill_(step.updates)] * len(grads),
            lr=step.lr, beta1=rule.beta1, beta2=rule.beta2, eps=rule.eps,
            weight_decay=0.0, amsgrad=False, maximize=False,
        )  # fmt: skip
        torch.autograd.graph.increment_version(self.weights)  # the kernel does not tell autograd


@hookimpl
def create_optimizer(
    handle: TorchHandle, rule: Rule, names: Sequence[str], slots: Sequence[Slots]
) -> Stepper:
    weights = handle.parts().weights
    return _Stepper([weights[name] for name in names], rule, slots)


@hookimpl
def gradient_norm(arrays: Sequence[torch.Tensor]) -> float:
    wide = [array.float() if array.element_size() < 4 else array for array in arrays]
    norm = float(torch.nn.utils.get_total_norm(wide))
    if math.isinf(norm):  # finite elements can overflow a float32 sum of squares
        return math.hypot(*(float(torch.linalg.vector_norm(array.cpu().abs().double())) for array in wide))
    return norm


class _NativeOptimizer:
    def __init__(self, handle: TorchHandle, optimizer: torch.optim.Optimizer) -> None:
        self.handle = handle
        self.optimizer = optimizer
        self.kind = type(optimizer).__name__
        self.held = [weight for group in optimizer.param_groups for weight in group["params"]]
        names = {id(weight): name for name, weight in handle.parts().weights.items()}
        if not all(id(weight) in names for weight in self.held):
            raise ArgumentError(
                "the optimizer holds parameters that are not this layer's. Build it from the function's "
                "argument: optimizer=lambda module: torch.optim.AdamW(module.parameters())"
            )
        self.names = [names[id(weight)] for weight in self.held]

    def step(self, grads: Mapping[str, torch.Tensor]) -> None:
        before = [weight.grad for weight in self.held]
        try:
            for name, weight in zip(self.names, self.held, strict=True):
                # A copy, since optimizers may write to it, and fused ones need the weight's layout.
                weight.grad = torch.empty_like(weight).copy_(grads[name]) if name in grads else None
                if weight.grad is not None and isinstance(self.optimizer, torch.optim.SparseAdam):
                    weight.grad = weight.grad.to_sparse(1)
            self.optimizer.step()
        finally:
            for weight, grad in zip(self.held, before, strict=True):
                weight.grad = grad

    def get_state(self) -> dict[str, Any]:
        saved = self.optimizer.state_dict()
        arrays: dict[str, Any] = {}
        plain: dict[str, Any] = {}
        for index, slots in saved["state"].items():
            for slot, value in slots.items():
                (arrays if isinstance(value, torch.Tensor) else plain)[f"{self.names[index]}/{slot}"] = value
        text = json.dumps({"kind": self.kind, "groups": saved["param_groups"], "plain": plain}, default=float)
        return arrays | {"settings": np.frombuffer(text.encode(), np.uint8)}

    def set_state(self, state: Mapping[str, NDArray]) -> None:
        settings = json.loads(state["settings"].tobytes())
        if settings["kind"] != self.kind:
            raise CheckpointError(
                f"it holds the state of {settings['kind']!r}, and the layer has {self.kind!r}"
            )
        tensors = convert(
            {key: array for key, array in state.items() if key != "settings"}, "torch", copy=True
        )
        indices = {name: index for index, name in enumerate(self.names)}
        by_index: dict[int, dict[str, Any]] = {}
        for key, value in (tensors | settings["plain"]).items():
            name, _, slot = key.rpartition("/")
            weight = self.held[indices[name]]
            if isinstance(value, torch.Tensor) and value.shape == weight.shape and weight.ndim:
                value = _laid_out_like(weight, value)
            by_index.setdefault(indices[name], {})[slot] = value
        groups = [
            {
                key: tuple(value) if isinstance(value, list) and key != "params" else value
                for key, value in group.items()
            }
            for group in settings["groups"]
        ]
        self.optimizer.load_state_dict({"state": by_index, "param_groups": groups})


@hookimpl
def adapt_optimizer(handle: TorchHandle, optimizer: Any) -> _NativeOptimizer | None:
    return _NativeOptimizer(handle, optimizer) if isinstance(optimizer, torch.optim.Optimizer) else None
