"""Calling a plugin's `derive` hook on NumPy arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..._kernel.arrays import NDArray, on_cpu
from ..._kernel.convert import admit, export
from ..._kernel.errors import NotSupportedError, type_name
from ..._kernel.tree import Structure
from ..._training.derivative import Derivative, Outcome
from ..._training.layer import WrappedLayer
from ..._training.layer_pass import call_structure, input_dtypes

# None stands for zeros.
Results = list[NDArray | None]


def refusal(label: str, reason: str) -> NotSupportedError:
    return NotSupportedError(
        f"cannot take a second derivative or a forward-mode one through the embedded {label}: {reason}. "
        "Detach the first gradient, use finite differences, or use cg.translate in place of cg.embed."
    )


def call_derive(
    layer: WrappedLayer, derivative: Derivative, arrays: Sequence[NDArray], structure: Structure, train: bool
) -> tuple[Results, Outcome]:
    """A variable that all examples share is passed as the layer holds it. Other operands are copied."""
    placement, variables = layer.hooks.get_placement(layer.handle), layer.variables()
    held = {**variables.params, **variables.state}
    positions = {name: position for position, name in enumerate(derivative.names, derivative.input_count)}
    mapped = derivative.mapped_names
    operands = {position: held[name] for name, position in positions.items() if name not in mapped}
    others = [position for position in range(len(arrays)) if position not in operands]
    given = [arrays[position] for position in others]
    dtypes = dict(zip(others, input_dtypes([array.dtype for array in given], placement), strict=True))
    for name, own in zip(mapped, export([held[name] for name in mapped]), strict=True):
        dtypes[positions[name]] = own.dtype
    admitted = admit(given, layer.framework, placement.device, private=True, dtypes=list(dtypes.values()))
    operands.update(zip(others, admitted, strict=True))
    with layer.lock:
        answer = layer.hooks.derive(
            layer.handle,
            derivative,
            [operands[position] for position in range(len(arrays))],
            call_structure(layer, structure, placement),
            train,
            layer.precision(placement.device),
        )
    if answer is None:
        raise NotSupportedError(f"its plugin cannot do that for a {type_name(layer.handle.native)}")
    results, outcome = answer
    return as_numpy(results), outcome._replace(outputs=as_numpy(outcome.outputs))


def as_numpy(arrays: Sequence[Any]) -> list[Any]:
    found = iter(export([array for array in arrays if array is not None]))
    return [None if array is None else on_cpu(next(found)) for array in arrays]
