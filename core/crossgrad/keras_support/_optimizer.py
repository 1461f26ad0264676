"""A Keras optimizer's state, under names that do not depend on the order of creation."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from .._kernel.arrays import NDArray, overlay
from .._kernel.convert import to_numpy
from .._kernel.errors import ArgumentError, CheckpointError


def loss_scaler_refusal() -> ArgumentError:
    """Return the error for a `LossScaleOptimizer` as a wrapped layer's own optimizer."""
    return ArgumentError(
        "a LossScaleOptimizer would unscale gradients that are not scaled. Return its inner optimizer, "
        "and pass grad_scaler=cg.GradScaler() to cg.wrap."
    )


def build_optimizer(optimizer: Any, weights: Mapping[str, Any], *, is_built: bool) -> dict[str, Any]:
    """Build it if need be, and return its variables. One that is kept for a weight is `"<weight>/<slot>"`."""
    by_label: dict[str, Any] = {}
    if not is_built:
        names = {id(weight): name for name, weight in weights.items()}
        with _recording_slots(optimizer) as slots:
            optimizer.build(list(weights.values()))
        for weight, slot_name, variable in slots:
            if id(weight) in names:
                by_label.setdefault(f"{names[id(weight)]}/{slot_name}", variable)
    labels = {id(variable): label for label, variable in by_label.items()}
    variables = enumerate(optimizer.variables)
    return {labels.get(id(variable), f"variables.{index}"): variable for index, variable in variables}


def restore_optimizer(optimizer: Any, variables: Mapping[str, Any], state: Mapping[str, NDArray]) -> None:
    """Assign saved state to the variables that `build_optimizer` gave."""
    if state.keys() != variables.keys():
        raise CheckpointError(
            f"the saved optimizer state is not that of this {type(optimizer).__name__}; they differ "
            f"in {sorted(state.keys() ^ variables.keys())[:5]}. Use the optimizer that saved it."
        )
    # After resizing, state that is shaped unlike its weight (Adafactor's) arrives at its old size.
    fitted = {key: overlay(state[key], to_numpy(variable)) for key, variable in variables.items()}
    for key, value in fitted.items():
        variables[key].assign(value)


@contextlib.contextmanager
def _recording_slots(optimizer: Any) -> Iterator[list[tuple[Any, str | None, Any]]]:
    """Yield a list that gets `(weight, slot name, variable)` for each slot that the optimizer makes.

    Keras does not keep which weight a slot is for, so this intercepts the method that makes them. A slot
    that is made in another way is not listed, and checkpoints name it by its position.
    """
    slots: list[tuple[Any, str | None, Any]] = []
    add = optimizer.add_variable_from_reference

    def add_and_record(*args: Any, **kwargs: Any) -> Any:
        variable = add(*args, **kwargs)
        # Keras 3 and tf_keras give the first two parameters different names.
        given = inspect.signature(add).bind(*args, **kwargs)
        given.apply_defaults()
        weight, name, *_ = *given.args, None
        slots.append((weight, name, variable))
        return variable

    vars(optimizer)["add_variable_from_reference"] = add_and_record
    try:
        yield slots
    finally:
        del vars(optimizer)["add_variable_from_reference"]
