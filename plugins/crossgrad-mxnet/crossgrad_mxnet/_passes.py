"""The forward and backward pass, on MXNet's tape."""

import contextlib
import inspect
import warnings
from typing import Any, NamedTuple

from crossgrad import CrossgradWarning
from crossgrad.plugin import Structure, Wanted, convert, flatten, hookimpl, is_float

from ._arrays import as_gradient, context_of, dtype_of, is_degenerate, mx, paused, wait
from ._handle import MXNetHandle, Parts, tape_name, track


class Residuals(NamedTuple):
    outputs: list[Any]
    inputs: list[Any]  # None for those that are not on the tape
    wanted: Wanted
    parts: Parts
    train: bool
    degenerate: bool


def prepare_lazy(handle: MXNetHandle) -> None:
    """Initialize, with Gluon's defaults, the parameters that the user has not."""
    parts = handle.parts()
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


@hookimpl
def forward(
    handle: MXNetHandle, inputs: list[Any], structure: Structure, train: bool, wanted: Wanted | None
) -> tuple[list[Any], Structure, Residuals | None]:
    parts = handle.parts()
    if not parts.variables.built:
        with mx.autograd.pause():
            prepare_lazy(handle)
    degenerate = parts.degenerate or any(is_degenerate(array.shape) for array in inputs)
    # Batch norm moves its statistics in backward, so that must reach it even if no gradient is wanted.
    has_statistics = train and bool(parts.variables.state or not parts.variables.built)
    flags = wanted.inputs if wanted else (False,) * len(inputs)
    tracked = [
        track(array) if flag or (has_statistics and is_float(dtype_of(array))) else None
        for array, flag in zip(inputs, flags, strict=True)
    ]
    scope = mx.autograd.record if wanted or has_statistics else mx.autograd.pause
    with scope(train), _shapes(degenerate), context_of(parts.placement.device):
        outputs, output_structure = flatten(_call(handle, *structure.unflatten(inputs)))
    outputs = [each if isinstance(each, mx.nd.NDArray) else convert(each, "mxnet") for each in outputs]
    wait(outputs)
    handle.has_run = True
    if parts.lazy:
        parts = handle.parts()
    residuals = Residuals(outputs, tracked, wanted or Wanted(flags, False), parts, train, degenerate)
    if wanted is None and has_statistics:
        backward(handle, residuals, [None] * len(outputs))
    return outputs, output_structure, residuals if wanted else None


def _sources(output: Any) -> set[str]:
    """Return the tape's names for the arrays that an output was computed from."""
    try:
        return set(mx.autograd.get_symbol(output).list_inputs())
    except mx.MXNetError:  # it is not on the tape
        return set()


def _warn_of_strays(handle: MXNetHandle, reached: set[str], known: set[str]) -> None:
    strays = sum(name.startswith("var") for name in reached - known)
    if strays and not handle.warned_of_strays:
        handle.warned_of_strays = True
        warnings.warn(
            f"This MXNet layer uses {strays} parameter(s) that are not its own, and they will not be trained "
            "or saved. Register their blocks as children, pass them in `params`, or set their grad_req to 'null'.",
            CrossgradWarning,
            stacklevel=1,
        )


@hookimpl
def backward(handle: MXNetHandle, residuals: Residuals, grads: list[Any]) -> tuple[list[Any], dict[str, Any]]:
    outputs, inputs, wanted, parts, train, degenerate = residuals
    state = parts.variables.state if train else {}
    heads, head_grads = [], []
    used: set[str] = set()
    reached: set[str] = set()
    for output, grad in zip(outputs, grads, strict=True):
        if grad is None and not (state and is_float(dtype_of(output))):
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
    asked = {name for name, flag in zip(input_names, wanted.inputs, strict=True) if flag}
    asked = used & (asked.union(weight_names.values()) if wanted.weights else asked)
    # MXNet refuses to differentiate by a variable that the heads do not depend on.
    variables = {name: array for name, array in every.items() if name in (reached if state else asked)}
    if not variables:
        return [None] * len(inputs), {}

    with mx.autograd.pause(train), _shapes(degenerate):
        # `grad`, unlike `backward`, leaves the parameters' own buffers alone. Releasing the graph would
        # also clear the nodes of frozen weights and statistics, which other waiting passes share.
        found = mx.autograd.grad(heads, list(variables.values()), head_grads, True, False, train)
        found = [each if type(each) is mx.nd.NDArray else each.tostype("default") for each in found]
    wait([*found, *state.values()])
    if degenerate:
        found = [as_gradient(each) for each in found]
    by_name = {name: grad for name, grad in zip(variables, found, strict=True) if name in asked}
    return [by_name.get(name or "") for name in input_names], {
        name: by_name[taped] for name, taped in weight_names.items() if taped in by_name
    }
