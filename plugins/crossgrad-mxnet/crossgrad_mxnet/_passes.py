"""The forward and backward pass, on MXNet's tape.

MXNet's batch norm moves its running statistics in backward, while everyone else expects forward to.
An ordinary step cannot tell the difference. Where someone could, because they read the state or
run the model before the backward pass, `settle` moves the statistics first.
"""

import contextlib
import inspect
import warnings
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np

from crossgrad import CrossgradWarning
from crossgrad.plugin import Structure, Wanted, convert, flatten, hookimpl, is_float

from ._arrays import (
    as_gradient,
    classic,
    context_of,
    convert_inputs,
    dtype_of,
    is_degenerate,
    mx,
    paused,
    wait,
)
from ._handle import MXNetHandle, Parts, tape_name, track
from ._onednn import differentiable_pooling, grad_through_buffers, needs_buffers


@dataclass(eq=False)
class Residuals:
    outputs: list[Any]
    inputs: list[Any]  # None for those that are not on the tape
    wanted: Wanted
    parts: Parts
    train: bool
    degenerate: bool
    settled: bool = False


def settle(handle: MXNetHandle) -> None:
    """Move the statistics of the training pass that waits for its backward pass, if there is one."""
    waiting, handle.unsettled = handle.unsettled, None
    residuals = waiting and waiting()
    if residuals:
        _differentiate(handle, residuals, [None] * len(residuals.outputs), moves_state=True)
        residuals.settled = True


def prepare_lazy(handle: MXNetHandle) -> None:
    """Initialize, with Gluon's defaults, the parameters that the user has not."""
    parts = handle.parts()
    with mx.autograd.pause():
        for parameter in parts.lazy:
            if not parameter._deferred_init:
                parameter.initialize(ctx=context_of(parts.placement.device))


def _positional(block: Any, args: Any, kwargs: Any) -> tuple[Any, ...]:
    """Return keyword arguments by position, the only way in which a Gluon block takes any."""
    if type(block).forward is mx.gluon.HybridBlock.forward:
        listed = list(inspect.signature(block.hybrid_forward).parameters.values())[1:]
        signature = inspect.Signature([each for each in listed if each.name not in block._reg_params])
    else:
        signature = inspect.signature(block.forward)
    bound = signature.bind(*args, **kwargs)
    bound.apply_defaults()
    if bound.kwargs:
        raise TypeError(f"a Gluon block cannot be given the keyword-only arguments {list(bound.kwargs)}")
    return bound.args


def _call(handle: MXNetHandle, args: Any, kwargs: Any) -> Any:
    if handle.function_params:
        return handle.native(handle.function_params.tree(), *args, **kwargs)
    if kwargs and handle.root is not None:
        return handle.native(*_positional(handle.root, args, kwargs))
    return handle.native(*args, **kwargs)


def _shapes(degenerate: bool) -> contextlib.AbstractContextManager[Any]:
    return mx.np_shape(True) if degenerate else contextlib.nullcontext()


def _run_empty_batch(
    handle: MXNetHandle, inputs: list[Any], structure: Structure
) -> tuple[list[Any], Structure] | None:
    """Return the outputs for a batch of no rows, if they are all empty.

    MXNet's dense and convolution kernels fail on such a batch, and batch norm's give NaN. So the
    shapes are read off batches of one and of two rows.
    """
    if not any(array.shape[:1] == (0,) for array in inputs) or any(0 in array.shape[1:] for array in inputs):
        return None
    device = handle.parts().placement.device

    def run(rows: int) -> tuple[list[Any], Structure]:
        padded = [
            each
            if each.size
            else convert_inputs([np.zeros((rows, *each.shape[1:]), each.dtype)], device, True)[0]
            for each in inputs
        ]
        return forward(handle, padded, structure, False, None)[:2]

    (ones, output_structure), (twos, _) = run(1), run(2)
    empties = []
    for one, two in zip(ones, twos, strict=True):
        shape = [2 * a - b for a, b in zip(one.shape, two.shape, strict=True)]
        if min(shape, default=1) != 0:
            return None
        empties.append(np.empty(shape, one.dtype))
    return convert_inputs(empties, device, True), output_structure


@hookimpl
def forward(
    handle: MXNetHandle, inputs: list[Any], structure: Structure, train: bool, wanted: Wanted | None
) -> tuple[list[Any], Structure, Residuals | None]:
    settle(handle)
    parts = handle.parts()
    if parts.lazy:
        prepare_lazy(handle)
    degenerate = any(is_degenerate(array.shape) for array in inputs)
    if degenerate and (empty := _run_empty_batch(handle, inputs, structure)):
        nothing = [None] * len(inputs)
        return *empty, wanted and Residuals(empty[0], nothing, wanted, handle.parts(), False, True)
    degenerate |= parts.degenerate
    # A backward pass must reach batch norm even if no gradient is wanted.
    has_statistics = train and bool(parts.variables.state or parts.lazy)
    flags = wanted.inputs if wanted else (False,) * len(inputs)
    tracked = [
        track(array) if flag or (has_statistics and is_float(dtype_of(array))) else None
        for array, flag in zip(inputs, flags, strict=True)
    ]
    scope = mx.autograd.record if wanted or has_statistics else mx.autograd.pause
    outputs: list[Any] = []
    pooling = differentiable_pooling(parts, outputs) if wanted and not train else contextlib.nullcontext()
    with scope(train), _shapes(degenerate), context_of(parts.placement.device), pooling:
        arrays, output_structure = flatten(_call(handle, *structure.unflatten(inputs)))
        outputs += [each if isinstance(each, mx.nd.NDArray) else convert(each, "mxnet") for each in arrays]
    wait(outputs)
    if not parts.variables.built or (parts.lazy and not parts.is_current()):
        handle.unused = {each for each in parts.lazy if each._data is None}
        handle.forget_parts()
        parts = handle.parts()
    residuals = Residuals(outputs, tracked, wanted or Wanted(flags, False), parts, train, degenerate)
    if train and parts.variables.state:
        handle.unsettled = weakref.ref(residuals)
        if wanted is None:
            settle(handle)
    return outputs, output_structure, residuals if wanted else None


def _sources(output: Any) -> set[str]:
    """Return the tape's names for the arrays that an output was computed from."""
    try:
        return set(mx.autograd.get_symbol(output).list_inputs())
    except mx.MXNetError:  # it is not on the tape
        return set()


def _behind_idle_outputs(root: Any, parts: Parts, grads: list[Any]) -> set[str]:
    """Return the weights that only outputs without a gradient depend on.

    The tape cannot tell, since a hybridized block is one node on it.
    """
    if not getattr(root, "_active", False) or not root._cached_graph or all(g is not None for g in grads):
        return set()
    graph = root._cached_graph[1]
    if len(graph.list_outputs()) != len(grads):
        return set()
    needed = {name for i, grad in enumerate(grads) if grad is not None for name in graph[i].list_inputs()}
    return {taped for name, taped in parts.tape_names.items() if parts.parameters[name].name not in needed}


def _warn_of_strays(handle: MXNetHandle, reached: set[str], known: set[str]) -> None:
    strays = sum(name.startswith("var") for name in reached - known)
    if strays and not handle.warned_of_strays:
        handle.warned_of_strays = True
        warnings.warn(
            f"This MXNet layer uses {strays} parameter(s) that are not its own, and they will not be trained "
            "or saved. Register their blocks as children, pass them in `params`, or freeze them with "
            "grad_req='null'.",
            CrossgradWarning,
            stacklevel=1,
        )


@hookimpl
def backward(handle: MXNetHandle, residuals: Residuals, grads: list[Any]) -> tuple[list[Any], dict[str, Any]]:
    if not residuals.settled:
        if residuals.train:
            handle.unsettled = None
        return _differentiate(
            handle, residuals, grads, residuals.train and bool(residuals.parts.variables.state)
        )
    settle(handle)
    with paused():
        before = [(array, array.copy()) for array in classic(residuals.parts.variables.state.values())]
    try:
        return _differentiate(handle, residuals, grads, moves_state=False)
    finally:
        with paused():
            wait([old.copyto(array) for array, old in before])


def _differentiate(
    handle: MXNetHandle, residuals: Residuals, grads: list[Any], moves_state: bool
) -> tuple[list[Any], dict[str, Any]]:
    inputs, wanted, parts, train = residuals.inputs, residuals.wanted, residuals.parts, residuals.train
    heads, head_grads = [], []
    used: set[str] = set()
    reached: set[str] = set()
    for output, grad in zip(residuals.outputs, grads, strict=True):
        if grad is None and not (moves_state and is_float(dtype_of(output))):
            continue
        if sources := _sources(output):
            reached |= sources
            if grad is None:  # only so that the statistics on the way to this output move
                with paused():
                    grad = mx.nd.zeros_like(output.as_nd_ndarray())
            else:
                used |= sources
            heads.append(output)
            head_grads.append(grad)

    input_names = [None if array is None else tape_name(array) for array in inputs]
    weight_names = parts.tape_names
    every = dict(zip(weight_names.values(), parts.trainable.values(), strict=True))
    every |= {name: array for name, array in zip(input_names, inputs, strict=True) if name}
    _warn_of_strays(handle, reached, set(every))
    asked = {name for name, flag in zip(input_names, wanted.inputs, strict=True) if flag and name}
    asked = used & (asked.union(weight_names.values()) if wanted.weights else asked)
    asked -= _behind_idle_outputs(handle.root, parts, grads)
    # MXNet refuses to differentiate by a variable that the heads do not depend on.
    variables = {name: array for name, array in every.items() if name in (reached if moves_state else asked)}
    if not variables:
        return [None] * len(inputs), {}

    with mx.autograd.pause(train), _shapes(residuals.degenerate):
        if needs_buffers(parts, heads):
            variables = {name: array for name, array in every.items() if name in reached}
            found = grad_through_buffers(heads, list(variables.values()), head_grads, train)
        else:
            # `grad`, unlike `backward`, leaves the parameters' own buffers alone. Releasing the graph would
            # also clear the nodes of frozen weights and statistics, which other waiting passes share.
            found = mx.autograd.grad(heads, list(variables.values()), head_grads, True, False, train)
        found = [each if type(each) is mx.nd.NDArray else each.tostype("default") for each in found]
    wait([*found, *parts.variables.state.values()])
    if residuals.degenerate:
        found = [as_gradient(each) for each in found]
    by_name = {name: grad for name, grad in zip(variables, found, strict=True) if name in asked}
    return [by_name.get(name or "") for name in input_names], {
        name: by_name[taped] for name, taped in weight_names.items() if taped in by_name
    }
