"""The hooks that run, differentiate and trace a model. Each passes the work to the back end's plugin."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import keras
import numpy as np

from crossgrad.plugin import Precision, Shapes, Spec, Structure, Wanted, export, hookimpl

from .._backend import HOOKS, backend
from .._handle import KerasHandle
from .._random import alike_generators, apply_pending_seed
from .building import build
from .call import Settings
from .function import Function, Results, function_of, take_apart

if TYPE_CHECKING:
    from crossgrad.graph import Drawn, Tracer, Value


class _Residuals(NamedTuple):
    function: Function
    backends: Any
    n_assigned: int
    loss: Any

    @property
    def is_reusable(self) -> bool:
        return getattr(self.backends, "is_reusable", False)


def prepare(
    handle: KerasHandle, train: bool, precision: Precision, *, draws_natively: bool
) -> tuple[Function, Settings]:
    alike = tuple(alike_generators(handle)) if draws_natively else None
    config = keras.config.floatx(), keras.config.epsilon(), keras.config.image_data_format()
    settings = Settings(train, precision, handle.device(), config, alike=alike)
    return function_of(handle, draws_natively=draws_natively), settings


def _assigned_by_name(function: Function, results: Results) -> dict[str, Any]:
    names = function.names
    return {names[position]: value for position, value in results.assigned.items() if position < len(names)}


@hookimpl
def forward(
    handle: KerasHandle,
    inputs: list[Any],
    structure: Structure,
    train: bool,
    wanted: Wanted | None,
    precision: Precision,
) -> tuple[list[Any], Structure, _Residuals | None]:
    apply_pending_seed(handle)
    build(handle, inputs, structure, train=train)
    function, settings = prepare(handle, train, precision, draws_natively=handle.draws_natively)
    constants = function.constants()
    if wanted is not None:
        settings = settings._replace(regularized=function.claim_regularizers())
        wanted = wanted._replace(inputs=(False,) * len(constants) + wanted.inputs)
    call = function.structure(structure, len(inputs), settings)
    HOOKS.get_placement(function.handle)  # a plugin may count on this before every forward
    flat, nesting, residuals = HOOKS.forward(function.handle, constants + inputs, call, train, wanted, None)
    results = take_apart(flat, nesting)
    function.assign(results.assigned)
    if wanted is None:
        return results.outputs, results.structure, None
    return (
        results.outputs,
        results.structure,
        _Residuals(function, residuals, len(results.assigned), results.loss),
    )


@hookimpl
def backward(
    residuals: _Residuals, grads: list[Any], loss_scale: float, inputs_only: bool
) -> tuple[list[Any], dict[str, Any]]:
    function, loss = residuals.function, residuals.loss
    grads = grads + [None] * residuals.n_assigned
    if loss is not None:
        with backend().eagerly():
            grads.append(keras.ops.ones_like(loss) * loss_scale if loss_scale else None)
    of_inputs, of_weights = HOOKS.backward(
        function.handle, residuals.backends, grads, loss_scale, inputs_only
    )
    return of_inputs[len(function.call.untrained) :], of_weights


@hookimpl
def own_loss(residuals: _Residuals) -> Any:
    return residuals.loss


@hookimpl
def trace_shapes(
    handle: KerasHandle, inputs: list[Spec], structure: Structure, train: bool, precision: Precision
) -> Shapes | None:
    if not handle.variables().built:
        return None
    function, settings = prepare(handle, train, precision, draws_natively=True)
    constants = [Spec(array.shape, array.dtype) for array in export(function.constants())]
    call = function.structure(structure, len(inputs), settings)
    shapes = HOOKS.trace_shapes(function.handle, constants + inputs, call, train, None)
    if shapes is None:
        return None
    results = take_apart(shapes.outputs, shapes.structure)
    written = _assigned_by_name(function, results).keys() & handle.parts().params.keys()
    return Shapes(results.outputs, results.structure, sorted(written))


@hookimpl
def trace(
    handle: KerasHandle,
    tracer: "Tracer",
    inputs: list["Value"],
    samples: list[Any],
    structure: Structure,
    train: bool,
) -> tuple[list["Value"], Structure] | None:
    function, settings = prepare(handle, train, None, draws_natively=True)
    variables = [tracer.variable(name) for name in function.names[len(function.call.trained) :]]
    # The generators' states are passed and never read.
    states = [tracer.constant(np.zeros(2, np.int32)) for _ in function.call.generators]
    call = function.structure(structure, len(inputs), settings)
    values, arrays = [*variables, *states, *inputs], function.constants() + samples
    traced = HOOKS.trace(function.handle, tracer, values, arrays, call, train)
    if traced is None:
        return None
    results = take_apart(*traced)
    for name, value in _assigned_by_name(function, results).items():
        tracer.update(name, value)
    return results.outputs, results.structure


@hookimpl
def fix_draws(handle: KerasHandle) -> contextlib.AbstractContextManager["Drawn"]:
    return _fixing_draws(handle)


@contextlib.contextmanager
def _fixing_draws(handle: KerasHandle) -> Iterator["Drawn"]:
    fixing = HOOKS.fix_draws(function_of(handle, draws_natively=True).handle)
    assert fixing is not None
    before, handle.draws_natively = handle.draws_natively, True
    try:
        with fixing as drawn:
            yield drawn
    finally:
        handle.draws_natively = before
