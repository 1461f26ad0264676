"""Running a module or function forward and backward."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from crossgrad import CrossgradWarning, NotSupportedError
from crossgrad.plugin import Precision, Structure, Wanted, flatten, hookimpl

from . import _compat
from ._arrays import is_inexact, torch_device
from ._cudnn import without_cudnn
from ._handle import TorchHandle
from ._inner_gradients import Start, count_lasting, new_kind_of_call, undo_or_refuse
from ._sparse import to_marked_dense

if TYPE_CHECKING:
    from crossgrad.embedding import Guest

_HAS_MPS = torch.backends.mps.is_built()
_INPUT_MARK = "_is_crossgrad_input"

# The outputs, the inputs (None where no gradient is wanted), the weights that want one, and `train`.
# This is a plain tuple because a named one is slower to build.
Residuals = tuple[list[torch.Tensor], list[torch.Tensor | None], dict[str, torch.Tensor], bool]


def _caller_has_modes() -> bool:
    """Return whether the calling thread is in inference mode or under autocast."""
    return (
        torch.is_inference_mode_enabled()
        or _compat.is_any_autocast_enabled()
        or (_HAS_MPS and torch.is_autocast_enabled("mps"))
    )


@contextlib.contextmanager
def own_modes(handle: TorchHandle, precision: Precision) -> Iterator[None]:
    """Replace the autocast and inference mode that the calling thread happens to have."""
    device_type = torch_device(handle.placement().device).type
    dtype = getattr(torch, precision) if precision else None
    # Autocast's cache is off because it would keep casts of weights that the next step changes.
    with (
        torch.inference_mode(False),
        torch.autocast(device_type, dtype, enabled=bool(precision), cache_enabled=False),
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
    """Run a pass, and run it again with a graph from every input if the model turns out to need one."""
    run = _forward if precision is None and not _caller_has_modes() else _forward_in_own_modes
    kind = new_kind_of_call(handle, structure, train, wanted)
    start = None if kind is None else Start(handle, inputs, structure)
    try:
        result = run(handle, inputs, structure, train, wanted, precision)
    except RuntimeError as error:
        if handle.differentiates or not _compat.lacks_graph(error):
            raise
        handle.differentiates = True
        undo_or_refuse(start)
        return run(handle, [x.detach() for x in inputs], structure, train, wanted, precision)
    if kind is not None:
        handle.passes_seen.add(kind)
    return result


def _forward_in_own_modes(handle: TorchHandle, *arguments: Any) -> Any:
    *_, precision = arguments
    with own_modes(handle, precision):
        return _forward(handle, *arguments)


def _forward(
    handle: TorchHandle,
    inputs: list[torch.Tensor],
    structure: Structure,
    train: bool,
    wanted: Wanted | None,
    precision: Precision,
) -> tuple[list[Any], Structure, Residuals | None]:
    parts = handle.last_parts  # These are current, since get_placement runs before every forward.
    restore_flags = parts.set_mode(train)
    grad_mode = torch.is_grad_enabled()
    try:
        _compat.set_grad_enabled(wanted is not None or handle.differentiates)
        if wanted is not None:
            flags = zip(inputs, wanted.inputs, strict=True)
            leaves = [_as_leaf(x) if flag else None for x, flag in flags]
        if handle.differentiates:
            for x in inputs:
                x.requires_grad_(is_inexact(x))
        given = inputs
        if wanted is not None or handle.differentiates:
            # torch refuses in-place operations on a leaf, and a model may start with one.
            given = [x.clone() if x.requires_grad else x for x in inputs]
        run = _call_without_cudnn if parts.has_rnn and wanted is not None and not train else call_model
        outputs, output_structure = run(handle.call, handle.params, given, structure, precision)
    finally:
        _compat.set_grad_enabled(grad_mode)
        if restore_flags:
            restore_flags()
    if wanted is None:
        return (
            [_without_graph(y) for y in outputs] if handle.differentiates else outputs,
            output_structure,
            None,
        )
    if not parts.built:  # This pass has built the lazy modules.
        parts = handle.parts()
    weights = parts.weights
    if not handle.checked_graph:
        _check_graph(outputs, own=[*weights.values(), *inputs])
        handle.checked_graph = True
    residuals = (outputs, leaves, weights if wanted.weights else {}, train)
    return outputs, output_structure, residuals


def call_model(
    model: Any, params: Any, inputs: list[torch.Tensor], structure: Structure, precision: Precision
) -> tuple[list[Any], Structure]:
    args, kwargs = structure.unflatten(inputs)
    if params is not None:
        args = (params, *args)
    outputs, output_structure = flatten(model(*args, **kwargs))
    if precision:
        low_dtype = getattr(torch, precision)
        outputs = [y.float() if getattr(y, "dtype", None) is low_dtype else y for y in outputs]
    return outputs, output_structure


_call_without_cudnn = without_cudnn(call_model)


def _without_graph(output: Any) -> Any:
    return output.detach() if isinstance(output, torch.Tensor) else output


def _as_leaf(tensor: torch.Tensor) -> torch.Tensor:
    """Make a layer's input a leaf, marked so that it is recognised in another layer's graph."""
    vars(tensor)[_INPUT_MARK] = True
    return tensor.requires_grad_()


def _check_graph(outputs: list[Any], own: list[Any]) -> None:
    """Refuse, or warn of, anything in a pass's graph that would silently lose a gradient."""
    if not all(isinstance(output, torch.Tensor) for output in outputs):
        raise NotSupportedError("it returned an array that is no torch tensor, which no gradient can pass")
    own_ids = set(map(id, own))
    strays = []
    for node in _compat.graph_nodes(outputs):
        if _compat.is_reentrant_checkpoint(node):
            raise NotSupportedError("reentrant checkpointing hides gradients. Pass use_reentrant=False.")
        leaf = _compat.leaf_of(node)
        if leaf is not None and id(leaf) not in own_ids:
            strays.append(leaf)
    if any(hasattr(leaf, _INPUT_MARK) for leaf in strays):
        raise NotSupportedError(
            "it uses another layer's tensor that reached it inside some object, such as a distribution, and "
            "no gradient can go back that way. Pass tensors in tuples, dicts or dataclasses, or detach it."
        )
    if count := count_lasting(strays):
        warnings.warn(
            f"This torch layer uses {count} parameter(s) that are not its own, and they will not be "
            "trained or saved. Register them in the module, pass them in `params`, or freeze them with "
            "requires_grad_(False).",
            CrossgradWarning,
            stacklevel=1,
        )


@hookimpl
def backward(
    handle: TorchHandle, residuals: Residuals, grads: list[torch.Tensor | None], inputs_only: bool
) -> tuple[list[Any], dict[str, Any]]:
    outputs, leaves, _, train = residuals
    if inputs_only:
        residuals = (outputs, leaves, {}, train)
    # Activation checkpointing runs parts of the model again, which must be in the same mode.
    restore_flags = handle.last_parts.set_mode(train)
    try:
        if not _caller_has_modes():
            return _backward(handle, residuals, grads)
        with own_modes(handle, precision=None):
            return _backward(handle, residuals, grads)
    finally:
        if restore_flags:
            restore_flags()


def _backward(
    handle: TorchHandle, residuals: Residuals, grads: list[torch.Tensor | None]
) -> tuple[list[Any], dict[str, Any]]:
    outputs, leaves, weights, _ = residuals
    roots = [(y, dy) for y, dy in zip(outputs, grads, strict=True) if dy is not None and y.requires_grad]
    weights = {name: weight for name, weight in weights.items() if weight.requires_grad}
    sources = [*weights.values(), *(leaf for leaf in leaves if leaf is not None)]
    if not roots or not sources:
        return [None] * len(leaves), {}
    ys, dys = zip(*roots, strict=True)
    found = [dense(handle, grad) for grad in torch.autograd.grad(ys, sources, dys, allow_unused=True)]
    leaf_grads = iter(found[len(weights) :])
    weight_grads = {name: grad for name, grad in zip(weights, found, strict=False) if grad is not None}
    input_grads = [None if leaf is None else next(leaf_grads) for leaf in leaves]
    return input_grads, weight_grads


def dense(handle: TorchHandle, grad: torch.Tensor | None, *, keeps_graph: bool = False) -> Any:
    """Return a gradient in dense memory, which the core needs."""
    if grad is None:
        return None
    if grad.is_sparse:
        handle.has_sparse_grads = True
        # One that is differentiated again reaches no optimizer, and so needs no marks.
        return grad.to_dense() if keeps_graph else to_marked_dense(grad)
    if _compat.is_zero_tensor(grad):
        return torch.zeros(grad.shape, dtype=grad.dtype, device=grad.device)
    return grad


@hookimpl
def embed(guest: "Guest") -> torch.nn.Module:
    from ._host.layer import Embedded

    return Embedded(guest)
