"""The built-in layers, and what happens between layers, in portable operations.

NumPy has no transforms, so the host's framework computes their derivatives.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from ..._builtin.numpy.kernels import DropoutKernel, LinearKernel, ReluKernel
from ..._kernel.arrays import NDArray
from ..._kernel.contract import Compile
from ..._kernel.errors import ShapeError
from ..._kernel.tree import ArgsKwargs, Structure, flatten
from ..._models.model import Internals, Model
from ..._training.derivative import Derivative, Outcome, Step
from ..._training.layer import WrappedLayer
from ..._training.layer_pass import input_dtypes
from ...ops import get_ops
from .boxes import Node
from .hook import Results, call_derive


def first(x: Any, *others: Any) -> Any:
    return x


def add(x: Any, y: Any, *, dtype: str) -> Any:
    ops = get_ops(x)
    return ops.astype(x, dtype) + ops.astype(y, dtype)


def join(*arrays: Any, axis: int, dtype: str) -> Any:
    ops = get_ops(arrays[0])
    return ops.concat([ops.astype(array, dtype) for array in arrays], axis)


def _linear(x: Any, weight: Any, bias: Any) -> Any:
    ops = get_ops(x)
    if ops.dtype(x).kind in "biu":
        x = ops.astype(x, ops.dtype(weight))
    return ops.matmul(x, ops.matrix_transpose(weight)) + ops.astype(bias, ops.dtype(x))


def _relu(x: Any) -> Any:
    return get_ops(x).relu(x)


def _dropout(kernel: DropoutKernel, x: Any) -> Any:
    ops = get_ops(x)
    return ops.multiply(x, ops.asarray(kernel.draw_mask(tuple(x.shape), ops.dtype(x))))


def _wrap(host: str, function: Callable[..., Any], compile: Compile = "auto") -> WrappedLayer:
    return Internals(Model.wrap(function, framework=host, compile=compile)).leaves[0].layer


# The layers are kept for the sake of what their plugin compiles.
_wrapped = functools.cache(_wrap)


def _derive(
    layer: WrappedLayer, derivative: Derivative, arrays: Sequence[NDArray], **settings: Any
) -> tuple[Results, Outcome]:
    structure = flatten(ArgsKwargs(tuple(arrays[: derivative.input_count]), settings))[1]
    return call_derive(layer, derivative, arrays, structure, train=False)


def node_in_host(host: str, function: Callable[..., Any], count: int, **settings: Any) -> Node:
    """Return one of this module's functions, of `count` arrays, as a node."""

    def evaluate(steps: tuple[Step, ...], arrays: Sequence[NDArray]) -> Results:
        return _derive(_wrapped(host, function), Derivative(steps, count, ()), arrays, **settings)[0]

    return Node(evaluate)


def is_built_in(layer: WrappedLayer) -> bool:
    return isinstance(layer.handle.native, LinearKernel | ReluKernel | DropoutKernel)


def derive_built_in(
    host: str,
    layer: WrappedLayer,
    derivative: Derivative,
    arrays: Sequence[NDArray],
    structure: Structure,
    train: bool,
) -> tuple[Results, Outcome]:
    """Do what the `derive` hook would. The stand-in takes the weights as further inputs."""
    if structure.paths() != [()]:
        raise ShapeError("it takes one array")
    kernel = layer.handle.native
    if isinstance(kernel, DropoutKernel) and train and kernel.rate:
        stand_in = _wrap(host, functools.partial(_dropout, kernel), compile=False)
    else:
        stand_in = _wrapped(host, {LinearKernel: _linear, ReluKernel: _relu}.get(type(kernel), first))
    dtypes = input_dtypes([array.dtype for array in arrays], layer.hooks.get_placement(layer.handle))
    cast = [array.astype(dtype, copy=False) for array, dtype in zip(arrays, dtypes, strict=True)]
    as_inputs = dataclasses.replace(derivative, input_count=1 + len(derivative.names), names=())
    return _derive(stand_in, as_inputs, cast)
