"""Higher derivatives and mapped passes. The back end's plugin takes them of the model's function."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from crossgrad import NotSupportedError
from crossgrad.plugin import Derivative, Outcome, Precision, Structure, Transforms, hookimpl

from .._backend import HOOKS
from .._handle import KerasHandle
from .._random import apply_pending_seed
from .function import Function, take_apart
from .hooks import prepare


class _OfFunction(Derivative):
    """A derivative of the model's outputs and loss alone. What else its function gives only comes along."""

    def apply(
        self,
        run: Callable[[list[Any], dict[str, Any]], Outcome],
        transforms: Transforms,
        arrays: Sequence[Any],
    ) -> tuple[list[Any], Outcome]:
        count = 0

        def run_model(inputs: list[Any], variables: dict[str, Any]) -> Outcome:
            nonlocal count
            whole = run(inputs, variables)
            found = take_apart(whole.outputs, whole.structure)
            others = whole.outputs[len(found.outputs) :]
            count = len(others)
            return Outcome(found.outputs, whole.structure, found.loss, [*others, *whole.extras])

        results, first = super().apply(run_model, transforms, arrays)
        outputs = [*first.outputs, *first.extras[:count]]
        return results, Outcome(outputs, first.structure, extras=first.extras[count:])


def _for_function(
    function: Function, derivative: Derivative, arrays: list[Any]
) -> tuple[Derivative, list[Any]]:
    """Return the same derivative of the function, to which the variables that do not train are inputs."""
    operands, trained = function.constants(), function.call.trained
    untrained, input_count = function.names[len(trained) :], len(operands) + derivative.input_count
    names = dict(enumerate(derivative.names, derivative.input_count))
    new_positions = []
    for position, array in enumerate(arrays):
        name = names.get(position)
        if name is None or name in trained:
            new_positions.append(len(operands))
            operands.append(array)
        else:
            new_positions.append(untrained.index(name))
            if name in derivative.mapped_names:
                operands[untrained.index(name)] = array
    steps = [
        dataclasses.replace(step, sources=tuple(new_positions[source] for source in step.sources))
        for step in derivative.steps
    ]
    weights = tuple(name for name in derivative.names if name in trained)
    return _OfFunction(tuple(steps), input_count, weights, derivative.losses), operands


@hookimpl
def derive(
    handle: KerasHandle,
    derivative: Derivative,
    arrays: list[Any],
    structure: Structure,
    train: bool,
    precision: Precision,
) -> tuple[list[Any], Outcome] | None:
    apply_pending_seed(handle)
    function, settings = prepare(handle, train, precision, draws_natively=False)
    if derivative.losses != "ignore":
        settings = settings._replace(regularized=function.claim_regularizers())
    call = function.structure(structure, derivative.input_count, settings)
    answer = HOOKS.derive(function.handle, *_for_function(function, derivative, arrays), call, train, None)
    if answer is None:
        return None
    results, outcome = answer
    found = take_apart(outcome.outputs, outcome.structure)
    if not derivative.order and any(position < len(function.names) for position in found.assigned):
        raise NotSupportedError("each example may move its variables to other values")
    function.assign(found.assigned)
    return results, Outcome(found.outputs, found.structure)
