"""Finding, building and resizing a block's first and last dense layers."""

from typing import Any

import numpy as np

from crossgrad import NotSupportedError
from crossgrad.plugin import ONE_ARRAY, Side, Widths, convert, hookimpl, overlay, to_numpy

from ._arrays import convert_inputs, dtype_of, mx
from ._handle import MXNetHandle, own_parameters
from ._passes import forward, prepare_lazy

nn = mx.gluon.nn
_ELEMENTWISE = (nn.Activation, nn.Dropout, nn.LeakyReLU, nn.ELU, nn.SELU, nn.GELU, nn.Swish)


def _in_order(block: Any) -> list[Any]:
    """Return the steps that a block is sure to run in order: itself, unless it is a plain sequence."""
    if (
        getattr(type(block), "forward", None) is nn.Sequential.forward
        or getattr(type(block), "hybrid_forward", None) is nn.HybridSequential.hybrid_forward
    ):
        return [step for child in block._children.values() for step in _in_order(child)]
    return [] if isinstance(block, _ELEMENTWISE) else [block]


@hookimpl
def get_widths(handle: MXNetHandle) -> Widths:
    steps = _in_order(handle.native)
    if not steps:
        return Widths(preserved=True)
    first, last = steps[0], steps[-1]
    n_in = first.weight.shape[1] if isinstance(first, nn.Dense) else 0
    return Widths(n_in if n_in > 0 else None, last.weight.shape[0] if isinstance(last, nn.Dense) else None)


@hookimpl
def initialize(handle: MXNetHandle, inputs: list[Any] | None, widths: Widths) -> bool:
    prepare_lazy(handle)
    n_in = get_widths(handle).n_in or widths.n_in
    parts = handle.parts()
    if inputs is not None or not n_in or parts.variables.built:
        return True
    # Only these take a batch of vectors for sure.
    if isinstance(_in_order(handle.native)[0], nn.Dense | nn.BatchNorm | nn.LayerNorm):
        placement = parts.placement
        sample = convert_inputs([np.zeros((1, n_in), placement.dtypes[0])], placement.device, True)
        forward(handle, sample, ONE_ARRAY.as_call(True), False, None)
    return True


def _outermost_dense(handle: MXNetHandle, side: Side) -> Any:
    """Return the first or last block that holds parameters, in the order they were registered."""
    parts = handle.parts()
    holders = [(prefix[:-1], block) for prefix, block in parts.blocks if own_parameters(block)]
    if not holders:
        raise NotSupportedError("it has no gluon.nn.Dense")
    name, block = holders[0 if side == "input" else -1]
    if not isinstance(block, nn.Dense):
        raise NotSupportedError(
            f"its {'first' if side == 'input' else 'last'} layer with weights, {name or 'the block'!r}, is a "
            f"{type(block).__name__}, not a gluon.nn.Dense"
        )
    if block.weight._data is None:
        raise NotSupportedError(f"{name!r} has never run, so it has no weights yet")
    tied = {parts.parameters[first] for first in parts.variables.aliases.values()}
    if tied.intersection(own_parameters(block).values()):
        raise NotSupportedError(f"the weights of {name!r} are tied to another layer's")
    return block


def _fresh(parameter: Any, shape: tuple[int, ...]) -> Any:
    """Return new values from the parameter's own initializer, or else from Gluon's default."""
    fresh = mx.gluon.Parameter(parameter.name, "null", shape, dtype_of(parameter), init=parameter.init)
    try:
        fresh.initialize()
        return to_numpy(fresh.data())
    except (mx.MXNetError, ValueError):  # an initializer that holds an array of the old shape
        fresh.initialize(mx.init.Uniform(), force_reinit=True)
        return to_numpy(fresh.data())


@hookimpl
def resize(handle: MXNetHandle, side: Side, width: int) -> bool:
    dense = _outermost_dense(handle, side)
    n_out, n_in = dense.weight.shape
    n_out, n_in = (n_out, width) if side == "input" else (width, n_in)
    shapes = {dense.weight: (n_out, n_in)} | ({} if dense.bias is None else {dense.bias: (n_out,)})
    with mx.autograd.pause():
        resized = {
            parameter: convert(overlay(to_numpy(parameter.data()), _fresh(parameter, shape)), "mxnet")
            for parameter, shape in shapes.items()
            if shape != parameter.shape
        }
        # Gluon lets nobody change a shape or replace a parameter. Its symbols and graphs hold the old shape.
        for parameter, array in resized.items():
            parameter._shape, parameter._var = array.shape, None
            parameter._init_impl(array, parameter.list_ctx())
    dense._units, dense._in_units = n_out, n_in
    for _, block in handle.parts().blocks:
        if isinstance(block, mx.gluon.HybridBlock):
            block._clear_cached_op()
    return True
