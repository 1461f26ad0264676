"""The backward pass. It is also what moves batch norm's running statistics: see `MXNetHandle.settle`."""

import contextlib
import warnings
from dataclasses import dataclass
from typing import Any

from crossgrad import CrossgradWarning
from crossgrad.plugin import Wanted, hookimpl, is_float

from .._arrays import as_gradient, classic, dtype_of, paused, wait
from .._compat import gluon
from .._compat.checked import mx
from .._compat.tape import is_variable_name, tape_name
from .._handle.base import MXNetHandle, Parts
from .onednn import grad_through_buffers, needs_buffers

# Those of the inputs by position, and those of the weights by name.
Gradients = tuple[list[Any], dict[str, Any]]


@dataclass(eq=False)
class Residuals:
    outputs: list[Any]
    inputs: list[Any]  # None for those that are not on the tape
    wanted: Wanted
    parts: Parts
    train: bool
    degenerate: bool  # whether any input or variable is 0-d or empty
    settled: bool = False  # whether the statistics have moved ahead of the backward pass

    def move_statistics(self, handle: MXNetHandle) -> None:
        _differentiate(handle, self, [None] * len(self.outputs), moves_state=True)
        self.settled = True


def literal_shapes(needed: bool) -> contextlib.AbstractContextManager[Any]:
    """Return a context in which, if needed, 0-d and empty shapes do not mean "unknown"."""
    return mx.np_shape(True) if needed else contextlib.nullcontext()


@hookimpl
def backward(handle: MXNetHandle, residuals: Residuals, grads: list[Any]) -> Gradients:
    state = residuals.parts.variables.state
    if not residuals.settled:
        if residuals.train:
            handle.unsettled = None
        return _differentiate(handle, residuals, grads, moves_state=residuals.train and bool(state))
    # MXNet will move the statistics a second time, so they are put back afterwards.
    handle.settle()
    with paused():
        before = [(array, array.copy()) for array in classic(state.values())]
    try:
        return _differentiate(handle, residuals, grads, moves_state=False)
    finally:
        with paused():
            wait([old.copyto(array) for array, old in before])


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
    graph = gluon.compiled_graph(root)
    if graph is None or all(grad is not None for grad in grads) or len(graph.list_outputs()) != len(grads):
        return set()
    needed = set()
    for index, grad in enumerate(grads):
        if grad is not None:
            needed.update(graph[index].list_inputs())
    return {taped for name, taped in parts.tape_names.items() if parts.parameters[name].name not in needed}


def _warn_of_strays(handle: MXNetHandle, reached: set[str], known: set[str]) -> None:
    strays = sum(map(is_variable_name, reached - known))
    if strays and not handle.warned_of_strays:
        handle.warned_of_strays = True
        warnings.warn(
            f"This MXNet layer uses {strays} parameter(s) that are not its own, and they will not be trained "
            "or saved. Register their blocks as children, pass them in `params`, or freeze them with "
            "grad_req='null'.",
            CrossgradWarning,
            stacklevel=1,
        )


def _choose_heads(
    outputs: list[Any], grads: list[Any], moves_state: bool
) -> tuple[list[Any], list[Any], set[str], set[str]]:
    """Return the outputs to start from, their gradients, the sources they reach, and the sources used.

    A source is used if it feeds an output that has a gradient. With `moves_state` the other outputs
    start from zeros, so that the statistics on the way to them move too.
    """
    heads: dict[int, Any] = {}
    head_grads: dict[int, Any] = {}
    reached: set[str] = set()
    used: set[str] = set()
    for output, grad in zip(outputs, grads, strict=True):
        if grad is None and not (moves_state and is_float(dtype_of(output))):
            continue
        sources = _sources(output)
        if not sources:
            continue
        reached |= sources
        if grad is None:
            with paused():
                grad = mx.nd.zeros_like(output.as_nd_ndarray())
        else:
            used |= sources
        if id(output) in heads:  # MXNet would keep only the last gradient of an array that is returned twice
            with paused():
                grad = head_grads[id(output)] + grad
        heads[id(output)], head_grads[id(output)] = output, grad
    return list(heads.values()), list(head_grads.values()), reached, used


def _differentiate(
    handle: MXNetHandle, residuals: Residuals, grads: list[Any], moves_state: bool
) -> Gradients:
    inputs, wanted, parts, train = residuals.inputs, residuals.wanted, residuals.parts, residuals.train
    heads, head_grads, reached, used = _choose_heads(residuals.outputs, grads, moves_state)

    # From here on, weights and inputs go by their names on the tape.
    input_names = [None if array is None else tape_name(array) for array in inputs]
    weight_names = parts.tape_names
    on_tape = dict(zip(weight_names.values(), parts.trainable.values(), strict=True))
    on_tape |= {name: array for name, array in zip(input_names, inputs, strict=True) if name}
    frozen = parts.frozen_on_tape or {}
    on_tape |= frozen
    _warn_of_strays(handle, reached, set(on_tape))

    asked = {name for name, flag in zip(input_names, wanted.inputs, strict=True) if flag and name}
    if wanted.weights:
        asked.update(weight_names.values())
    asked &= used  # MXNet refuses to differentiate by a variable that the heads do not depend on
    asked -= _behind_idle_outputs(handle.root, parts, grads)
    chosen = reached if moves_state else asked | (used & frozen.keys())
    variables = {name: array for name, array in on_tape.items() if name in chosen}
    if not variables:
        return [None] * len(inputs), {}

    with mx.autograd.pause(train), literal_shapes(residuals.degenerate):
        if needs_buffers(parts, heads):
            variables = {name: array for name, array in on_tape.items() if name in reached}
            found = grad_through_buffers(heads, list(variables.values()), head_grads, train)
        else:
            # `grad`, unlike `backward`, leaves the parameters' own buffers alone. Releasing the graph would
            # also clear the nodes of frozen weights and statistics, which other waiting passes share.
            found = mx.autograd.grad(
                heads, list(variables.values()), head_grads, retain_graph=True, train_mode=train
            )
        found = [each if type(each) is mx.nd.NDArray else each.tostype("default") for each in found]
    wait([*found, *parts.variables.state.values()])
    if residuals.degenerate:
        found = [as_gradient(each) for each in found]

    by_name = {name: grad for name, grad in zip(variables, found, strict=True) if name in asked}
    input_grads = [by_name.get(name or "") for name in input_names]
    weight_grads = {name: by_name[taped] for name, taped in weight_names.items() if taped in by_name}
    return input_grads, weight_grads
