"""Trains functions written with `autograd.numpy`. They take NumPy arrays, so no conversion hook is needed."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from autograd import builtins, make_vjp
from autograd.extend import defvjp, primitive

from crossgrad.plugin import FunctionParams, Handle, Structure, Variables, Wanted, flatten, hookimpl


class Function(Handle):
    def __init__(self, native: Any, params: Any) -> None:
        self.native = native
        self.weights = None if params is None else FunctionParams(params, "autograd")
        self.arrays = self.weights.arrays if self.weights else {}
        self.frozen = self.weights.frozen if self.weights else frozenset()

    @property
    def params(self) -> Any:
        return self.weights.tree() if self.weights else None


@hookimpl
def adapt(native: Any, params: Any) -> Function | None:
    return Function(native, params) if callable(native) else None


@hookimpl
def get_variables(handle: Function) -> Variables:
    return Variables(handle.arrays, frozen=handle.frozen)


@hookimpl
def set_variables(handle: Function, values: Mapping[str, Any]) -> bool:
    handle.arrays.update(values)
    return True


# autograd gives an unused weight a gradient of zero, and weight decay would then move it.
# This identity function notes which sources a gradient really reaches.
@primitive
def watch(array: Any, key: Any, reached: set[Any]) -> Any:
    return array


defvjp(watch, lambda result, array, key, reached: lambda grad: reached.add(key) or grad)


@hookimpl
def forward(handle: Function, inputs: list[Any], structure: Structure, wanted: Wanted | None) -> Any:
    # An input is known by its position, and a weight by its name.
    values: dict[Any, Any] = dict(enumerate(inputs)) | handle.arrays
    reached: set[Any] = set()
    structures = []

    def run(sources: Any) -> list[Any]:
        current = values | {key: watch(array, key, reached) for key, array in sources.items()}
        args, kwargs = structure.unflatten([current[index] for index in range(len(inputs))])
        params = [handle.weights.tree(current)] if handle.weights else []
        outputs, output_structure = flatten(handle.native(*params, *args, **kwargs))
        structures.append(output_structure)
        return builtins.list(outputs)

    keys: list[Any] = [index for index, flag in enumerate(wanted.inputs) if flag] if wanted else []
    if wanted and wanted.weights:
        keys += [name for name in handle.arrays if name not in handle.frozen]
    vjp, outputs = make_vjp(run)({key: values[key] for key in keys}) if keys else (None, run({}))
    return outputs, structures[0], (vjp, outputs, values, reached)


@hookimpl
def backward(residuals: Any, grads: list[Any]) -> tuple[list[Any], dict[str, Any]]:
    vjp, outputs, values, reached = residuals
    found = {}
    if vjp and any(grad is not None for grad in grads):
        # autograd's complex gradients are the conjugates of crossgrad's.
        seeds = [
            np.zeros_like(y) if dy is None else np.conj(dy) for y, dy in zip(outputs, grads, strict=True)
        ]
        found = {key: np.conj(g).astype(values[key].dtype) for key, g in vjp(seeds).items() if key in reached}
    input_grads = [found.pop(key, None) for key in values if isinstance(key, int)]
    return input_grads, found
