"""The hooks that run a pass: compiled where that works, and eagerly otherwise."""

import itertools
import weakref
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np

from crossgrad import NotSupportedError
from crossgrad.plugin import (
    Derivative,
    Outcome,
    Precision,
    Shapes,
    Spec,
    Structure,
    Untraceable,
    Wanted,
    hookimpl,
    is_differentiable,
)

from .._compat.jax import comes_from_tracing, outside_traces, passed_through, used_inputs
from .._handle.base import JaxHandle
from .linearized import Residuals, Trace, derivative_results, make_forward, run_backward, wait_for
from .validity import stop_compiling, trace_key

# What a program is made for: the inputs' structure, training mode, the wanted gradients or another
# derivative, and the precision.
Settings = tuple[Structure, bool, Wanted | Derivative | None, Precision]


def _run(handle: JaxHandle, settings: Settings, *arguments: Any) -> Any:
    """Call the forward program for these settings, making it first if need be."""
    validity = trace_key(handle, settings[0])
    reason = None
    if validity is not None:
        try:
            return _run_compiled(handle, validity, settings, arguments)
        except Untraceable:  # it has stored a tracer, perhaps in a cache that this call will fill for good
            pass
        except Exception as error:
            if handle.compile is True or not comes_from_tracing(error):
                raise
            reason = error
    results = make_forward(handle, *settings, jit=False)(*arguments)
    if reason is not None:
        stop_compiling(handle, reason)  # only now, since a model that also fails eagerly has some other fault
    return results


def _run_compiled(handle: JaxHandle, validity: Hashable, settings: Settings, arguments: Any) -> Any:
    program = handle.programs.get((validity, settings))
    if program is not None:
        handle.guard.count_reuse()
        results = program(*arguments)
    else:
        try:
            if not isinstance(settings[2], Derivative):  # one step may need many kinds of those
                handle.guard.count_new_trace()
        except Untraceable as error:
            stop_compiling(handle, error)
            raise
        # The proxy avoids a cycle, so a dropped model frees its weights at once.
        program = make_forward(weakref.proxy(handle), *settings, jit=True)
        results = program(*arguments)
        if results[0].is_reusable:
            # With compile=True the key leaves out what the model has just changed, so it is read again.
            handle.programs[trace_key(handle, settings[0]), settings] = program
    trace, train = results[0], settings[1]
    if trace.draws is None and train and handle.requests.wants_key:
        trace.draws = _draws(program, arguments)
    if not trace.is_reusable:
        handle.programs.pop((validity, settings), None)
    return results


def _draws(program: Any, arguments: tuple[Any, ...]) -> bool:
    """Return whether a compiled pass depends on its last argument, the key. `jit` still has the trace."""
    return used_inputs(program.trace(*arguments).jaxpr.jaxpr)[-1]


def _new_values(trace: Trace, moved: list[Any]) -> dict[str, Any]:
    """Return what a pass has changed, by name. A weight that was only put back is left out."""
    values = dict(zip(trace.changed + trace.reassigned, moved, strict=False))
    if trace.reassigned:
        for name in itertools.compress(trace.reassigned, np.asarray(moved[-1])):
            del values[name]
    return values


def _run_pass(
    handle: JaxHandle, inputs: list[Any], settings: Settings
) -> tuple[Trace, list[Any], list[Any], list[Any]]:
    """Run a program and keep what it moves. Return the trace, outputs, weights and other results."""
    train = settings[1]
    with outside_traces():
        handle.refresh()
        weights = list(handle.weights.values())
        state = [*handle.state.values(), *handle.streams.values()]
        key = handle.keys.peek()
        if handle.intercept is None:
            results = _run(handle, settings, weights, state, inputs, key)
        else:
            results = handle.intercept(_run, settings, weights, state, inputs, key)
        trace, outputs, new_state, others = results
        if train and handle.streams and handle.put_back_fixed_keys(trace.changed):
            return _run_pass(handle, inputs, settings)
        wait_for(outputs + new_state, trace)
        if new_state and (values := _new_values(trace, new_state)):
            handle.write(values)
    # An eager pass does not show whether it has used its key.
    if trace.draws_in_ops or (train and handle.requests.wants_key and trace.draws is not False):
        handle.keys.advance()
    return trace, outputs, weights, others


@hookimpl
def forward(
    handle: JaxHandle,
    inputs: list[Any],
    structure: Structure,
    train: bool,
    wanted: Wanted | None,
    precision: Precision,
) -> tuple[list[Any], Structure, Residuals | None]:
    trace, outputs, weights, new_residuals = _run_pass(handle, inputs, (structure, train, wanted, precision))
    if wanted is None:
        return outputs, trace.structure, None
    return outputs, trace.structure, Residuals(trace, weights + inputs + new_residuals, len(inputs))


@hookimpl
def derive(
    handle: JaxHandle,
    derivative: Derivative,
    arrays: list[Any],
    structure: Structure,
    train: bool,
    precision: Precision,
) -> tuple[list[Any], Outcome]:
    # A program gets the weights anyway, and each further argument costs microseconds.
    operands = list(arrays)
    for position, name in enumerate(derivative.names, derivative.input_count):
        if operands[position] is handle.weights.get(name):
            operands[position] = None
    trace, outputs, _, packed = _run_pass(handle, operands, (structure, train, derivative, precision))
    if train and not derivative.order and (trace.reassigned or set(trace.changed) - handle.streams.keys()):
        raise NotSupportedError("each example may move its variables to other values")
    return derivative_results(trace, packed), Outcome(outputs, trace.structure)


@hookimpl
def backward(residuals: Residuals, grads: list[Any], inputs_only: bool) -> tuple[list[Any], dict[str, Any]]:
    with outside_traces():
        found = run_backward(residuals, grads, inputs_only=inputs_only)
    input_grads = [found.pop(index, None) for index in range(residuals.n_inputs)]
    return input_grads, found


@hookimpl
def trace_shapes(
    handle: JaxHandle, inputs: list[Spec], structure: Structure, train: bool, precision: Precision
) -> Shapes | None:
    types = []
    for shape, dtype in inputs:
        narrow = jax.dtypes.canonicalize_dtype(dtype)
        if None in shape or (narrow != dtype and is_differentiable(dtype)):
            return None
        types.append(jax.ShapeDtypeStruct(shape, narrow))  # type: ignore[no-untyped-call]
    with outside_traces():
        handle.refresh()
        weights = list(handle.weights.values())
        state = [*handle.state.values(), *handle.streams.values()]
        key = np.zeros(2, np.uint32)
        program = make_forward(handle, structure, train, None, precision, jit=False)
        closed, results = jax.make_jaxpr(program, return_shape=True)(weights, state, types, key)
    trace, outputs, _, _ = results
    # A transformation such as `nnx.remat` assigns every weight, mostly the value that it had.
    sources = passed_through(closed.jaxpr)[len(outputs) + len(trace.changed) :]
    positions = {name: position for position, name in enumerate(handle.weights)}
    assigned = zip(trace.reassigned, sources, strict=False)
    written = [name for name, source in assigned if source != positions[name]]
    return Shapes([Spec(y.shape, y.dtype) for y in outputs], trace.structure, written)
