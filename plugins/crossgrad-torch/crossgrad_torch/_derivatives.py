"""Higher derivatives and mapped passes of a torch guest.

Plain autograd differentiates, since it accepts every custom function. Only `torch.func` can vectorise.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.nn.attention import SDPBackend, sdpa_kernel

from crossgrad import NotSupportedError
from crossgrad.plugin import Derivative, Outcome, Precision, Structure, Transforms, hookimpl, map_arrays

from . import _compat
from ._arrays import is_inexact
from ._compat.transforms import is_wrapped
from ._cudnn import without_cudnn
from ._handle import TorchHandle
from ._passes import call_model, dense, own_modes

Tensors = Sequence[torch.Tensor]
Function = Callable[[Tensors], tuple[list[Any], list[Any]]]


def _custom_nodes(results: Tensors) -> list[Any]:
    return [node for node in _compat.graph_nodes(results) if isinstance(node, BackwardCFunction)]


def _refuse_once_differentiable(node: Any) -> None:
    """Have a custom backward pass raise if it leaves no graph. torch would take it for a constant."""
    is_followed = [following is not None for following, _ in node.next_functions]
    name = node.name().removesuffix("Backward")

    def check(input_grads: Sequence[Any], output_grads: Sequence[Any]) -> None:
        if not any(grad is not None and grad.requires_grad for grad in output_grads):
            return
        for grad, flag in zip(input_grads, is_followed, strict=True):
            if flag and grad is not None and (not grad.requires_grad or _compat.raises_in_backward(grad)):
                raise NotSupportedError(f"the backward pass of its function {name} cannot be differentiated")

    node.register_hook(check)


class _Autograd(Transforms):
    """Every operand is a leaf of its own, and a weight is the model's own parameter, with its hooks."""

    def __init__(self, handle: TorchHandle) -> None:
        self._handle = handle
        self._depth = 0

    def vjp(self, function: Function, primals: Tensors) -> tuple[list[Any], Callable[..., Any], list[Any]]:
        self._depth += 1
        results, extras = function([primal.requires_grad_() for primal in primals])
        self._depth -= 1

        def pull_back(grads: Tensors) -> list[Any]:
            pairs = [(y, grad) for y, grad in zip(results, grads, strict=True) if y.requires_grad]
            if not pairs:
                return [None] * len(primals)
            # A function with a once-differentiable backward pass shows that only if its gradient has a graph.
            keeps_graph = self._depth > 0
            ys, dys = [y for y, _ in pairs], [dy.requires_grad_(keeps_graph).to(y.dtype) for y, dy in pairs]
            for node in _custom_nodes(ys) if keeps_graph else ():
                _refuse_once_differentiable(node)
            found = torch.autograd.grad(ys, primals, dys, create_graph=keeps_graph, allow_unused=True)
            return [dense(self._handle, grad, keeps_graph=keeps_graph) for grad in found]

        return results, pull_back, extras

    def vmap(self, function: Function, arrays: Tensors) -> tuple[list[Any], list[Any]]:
        raise NotSupportedError("plain autograd cannot vectorise")

    def zeros_like(self, array: torch.Tensor) -> torch.Tensor:
        return torch.zeros_like(array)


class _Functorch(Transforms):
    def __init__(self, *, is_plain_gradient: bool) -> None:
        self._is_plain_gradient = is_plain_gradient

    def vjp(self, function: Function, primals: Tensors) -> tuple[list[Any], Callable[..., Any], list[Any]]:
        def checked(arrays: Tensors) -> tuple[list[Any], list[Any]]:
            results, extras = function(arrays)
            if not self._is_plain_gradient and _custom_nodes(results):
                raise NotSupportedError("only plain autograd shows a once-differentiable function")
            return results, extras

        results, pull_back, extras = torch.func.vjp(checked, list(primals), has_aux=True)  # type: ignore[misc]

        def cast_and_pull(grads: Tensors) -> list[Any]:
            return pull_back([grad.to(y.dtype) for y, grad in zip(results, grads, strict=True)])[0]

        return results, cast_and_pull, extras

    def vmap(self, function: Function, arrays: Tensors) -> tuple[list[Any], list[Any]]:
        # Under `torch.func`, dropout lays out its mask in another order than `forward` does, so draws loop.
        return torch.vmap(function, randomness="error")(list(arrays))

    def zeros_like(self, array: torch.Tensor) -> torch.Tensor:
        return torch.zeros_like(array)


@contextlib.contextmanager
def _standing_in(handle: TorchHandle, substitutes: Mapping[int, torch.Tensor]) -> Iterator[Any]:
    """Put other tensors in the modules' tables, by the present ones' ids. Yield a function's weights."""
    modules = handle.last_parts.modules
    tables = [
        read(module) for module in modules for read in (_compat.parameters_table, _compat.buffers_table)
    ]
    saved = [(table, dict(table)) for table in tables]
    attributes = [(vars(module), dict(vars(module))) for module in modules]
    try:
        for table in tables:
            table.update({key: substitutes[id(x)] for key, x in table.items() if id(x) in substitutes})
        yield map_arrays(lambda weight: substitutes.get(id(weight), weight), handle.params)
        for table, before in saved:
            if any(table.get(key) is not substitutes.get(id(x), x) for key, x in before.items()):
                raise NotSupportedError("it replaces a buffer or a weight")
    finally:
        for table, before in saved:
            table.clear()
            table.update(before)
        # A transform's tensor cannot be used once it has ended, so none may stay in a cache.
        for current, before in attributes:
            for key in [key for key, x in current.items() if isinstance(x, torch.Tensor) and is_wrapped(x)]:
                del current[key]
                current.update({key: before[key]} if key in before else {})


@contextlib.contextmanager
def _followed(tensors: Tensors) -> Iterator[None]:
    """Have autograd record any use of these tensors."""
    unfollowed = [x for x in tensors if not x.requires_grad and is_inexact(x)]
    try:
        for tensor in unfollowed:
            tensor.requires_grad_()
        yield
    finally:
        for tensor in unfollowed:
            tensor.requires_grad_(False)


def _vectorised(
    handle: TorchHandle, derivative: Derivative, arrays: list[Any], run: Callable[..., Outcome]
) -> tuple[list[Any], Outcome]:
    """Run the model on stand-ins for its weights, and raise wherever they might not act as the weights do."""
    variables = handle.variables()
    held = {**variables.params, **variables.state}
    replaced = {name: held[name] for name in (*variables.params, *derivative.mapped_names)}
    if derivative.order and any(map(_compat.has_gradient_hooks, replaced.values())):
        raise NotSupportedError("a weight has a hook")

    def run_on_stand_ins(inputs: list[Any], values: dict[str, Any]) -> Outcome:
        substitutes = {id(replaced[name]): values[name] for name in values.keys() & replaced.keys()}
        with _standing_in(handle, substitutes) as params:
            return run([x.clone() for x in inputs], params)

    operands = [x.detach() for x in arrays]
    versions = list(map(_compat.version_of, operands))
    with _followed([held[name] for name in derivative.mapped_names]):
        transforms = _Functorch(is_plain_gradient=derivative.is_plain_gradient)
        results, outcome = derivative.apply(run_on_stand_ins, transforms, operands)
    stood_in_for = {id(held[name]) for name in replaced.keys() & derivative.names}
    reached = map(_compat.leaf_of, _compat.graph_nodes(outcome.outputs))
    if any(id(leaf) in stood_in_for for leaf in reached):
        raise NotSupportedError("it reaches a weight by another way than through its module")
    for position, name in enumerate(derivative.names, derivative.input_count):
        if name in replaced and _compat.version_of(operands[position]) != versions[position]:
            raise NotSupportedError("it writes to a weight")
    return results, outcome


@hookimpl
def derive(
    handle: TorchHandle,
    derivative: Derivative,
    arrays: list[Any],
    structure: Structure,
    train: bool,
    precision: Precision,
) -> tuple[list[Any], Outcome]:
    def run(inputs: list[Any], params: Any) -> Outcome:
        with own_modes(handle, precision), torch.enable_grad():
            return Outcome(*call_model(handle.model, params, inputs, structure, precision))

    def run_on_own_weights(inputs: list[Any], _: object) -> Outcome:
        for x in inputs if handle.differentiates else ():
            x.requires_grad_(is_inexact(x))
        # torch refuses in-place operations on a leaf, and a model may start with one.
        return run([x.clone() for x in inputs], handle.params)

    restore_flags = handle.parts().set_mode(train)
    try:
        # The fused kernels of attention have no second derivative.
        with (
            own_modes(handle, precision=None),
            torch.enable_grad(),
            sdpa_kernel(SDPBackend.MATH),
            without_cudnn if handle.last_parts.has_rnn else contextlib.nullcontext(),
        ):
            if derivative.is_mapped:
                return _vectorised(handle, derivative, arrays, run)
            return derivative.apply(run_on_own_weights, _Autograd(handle), arrays)
    finally:
        if restore_flags:
            restore_flags()
