"""One call of a Keras model on given values, which leaves its variables alone."""

import contextlib
import functools
import inspect
import operator
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import keras
from keras import ops

from crossgrad import CrossgradWarning, NotSupportedError
from crossgrad.keras_support import HOLDERS_OF_SETTINGS, LOST_MASK, mixed_policies, outside_callers_scopes
from crossgrad.plugin import Precision, Reach, StandIn, flatten, map_arrays

from .._backend import NAME, backend
from .._compat import has_mask, is_bookkeeping, state_of
from .._parts import Parts

_REACH = Reach(
    libraries=("keras", NAME, "jaxlib"),
    entered={"jax.custom_vjp", "jax.custom_jvp", *(f"keras.{name}" for name in HOLDERS_OF_SETTINGS)},
    is_bookkeeping=is_bookkeeping,
)


class Settings(NamedTuple):
    """What decides a call besides its arguments.

    Attributes:
        train: Training mode.
        precision: The dtype to compute in.
        device: Where to compute.
        config: Keras's global settings, which only make a trace be done again.
        regularized: The weights whose regularizers count. None if the model's own loss is not wanted.
        alike: For a call that leaves its draws to the back end, what `drawing_natively` takes.
    """

    train: bool
    precision: Precision
    device: str
    config: tuple[Any, ...]
    regularized: tuple[str, ...] | None = None
    alike: tuple[int, ...] | None = None


class _Scope(keras.StatelessScope):  # type: ignore[misc]
    """Holds the call's values, and takes assignments as an eager variable would.

    No gradient goes through an assignment, and a weight's gradient is that of whatever value it has when it
    is read. Keras's own scope would differentiate the new value, and so differ between back ends.

    Attributes:
        assigned: The last value that each variable was given, by its id.
    """

    def __init__(self, values: Sequence[tuple[keras.Variable, Any]], trained: Mapping[int, Any]) -> None:
        super().__init__(values, collect_losses=True, initialize_variables=False)
        self._trained = trained
        self.assigned: dict[int, Any] = {}

    def add_update(self, update: tuple[keras.Variable, Any]) -> None:
        variable, value = update
        value = self.assigned[id(variable)] = ops.stop_gradient(value)
        if (weight := self._trained.get(id(variable))) is not None:
            value = value + (weight - ops.stop_gradient(weight))
        super().add_update((variable, value))


def call_layer(layer: keras.Layer, args: Sequence[Any], kwargs: Mapping[str, Any], *, train: bool) -> Any:
    # Keras looks for tensors inside dicts, but not inside other mappings.
    args = [dict(arg) if isinstance(arg, Mapping) else arg for arg in args]
    is_mode_given = "training" in list(inspect.signature(layer.call).parameters)[: len(args)]
    return layer(*args, **(kwargs if is_mode_given else {"training": train, **kwargs}))


class PureCall(StandIn):
    """`(weights, constants, args, kwargs, settings) -> (output, assigned values, own loss or None)`.

    `weights` are those that train, and are left out if there are none. `constants` is a list with the
    values of the other variables, and the assigned values are a dict by position in `variables`.
    """

    def __init__(self, layer: keras.Layer, parts: Parts, generators: Sequence[Any]) -> None:
        super().__init__(layer, _REACH)
        self.layers = list(parts.layers.values())
        self.trained = parts.trained
        self.generators = generators
        self.untrained = [*parts.frozen.values(), *parts.state.values(), *map(state_of, generators)]
        self.variables = [*self.trained.values(), *self.untrained]
        self._has_warned_of_masks = False

    def __deepcopy__(self, memo: dict[int, Any]) -> "PureCall":
        return self  # a call changes nothing, so nobody needs a copy to try one on

    def __call__(self, *operands: Any) -> tuple[Any, dict[int, Any], Any]:
        return self._call(operands, key=None)

    def _call(self, operands: Sequence[Any], key: Any) -> tuple[Any, dict[int, Any], Any]:
        weights, constants, args, kwargs, settings = operands if self.trained else ({}, *operands)
        trained = {id(variable): weights[name] for name, variable in self.trained.items()}
        with contextlib.ExitStack() as stack:
            stack.enter_context(outside_callers_scopes(keras, self.generators[0]))
            stack.enter_context(backend().on_device(settings.device))
            values = list(zip(self.variables, [*trained.values(), *constants], strict=True))
            scope = stack.enter_context(_Scope(values, trained))
            stack.enter_context(backend().rematerializing(scope, self.layers))
            if settings.precision:
                stack.enter_context(mixed_policies(keras, self.layers, settings.precision))
            if settings.alike is not None:
                stack.enter_context(backend().drawing_natively(self.generators, settings.alike, key))
            output = call_layer(self.model, args, kwargs, train=settings.train)
            if not self._has_warned_of_masks and any(map(has_mask, flatten(output)[0])):
                self._has_warned_of_masks = True
                warnings.warn(LOST_MASK, CrossgradWarning, stacklevel=1)
            output = map_arrays(lambda y: _as_output(y, settings.precision), output)
            loss = None if settings.regularized is None else self._own_loss(scope, settings.regularized)
        positions = {id(variable): position for position, variable in enumerate(self.variables)}
        if not scope.assigned.keys() <= positions.keys():
            raise NotSupportedError(
                "it assigns to a variable that is not its own, and that would be lost. Make the variable an "
                "attribute of one of its layers."
            )
        return output, {positions[each]: value for each, value in scope.assigned.items()}, loss

    def _own_loss(self, scope: _Scope, regularized: Sequence[str]) -> Any:
        """Return the sum of what `add_loss` and the regularizers have added, in float32 or wider."""
        weights = [self.trained[name] for name in regularized]
        penalties = [weight.regularizer(scope.get_current_value(weight)) for weight in weights]
        sums = [ops.sum(loss) for loss in (*scope.losses, *penalties)]
        dtype = "float64" if "float64" in map(ops.dtype, sums) else "float32"
        return functools.reduce(operator.add, [ops.cast(each, dtype) for each in sums]) if sums else None


class KeyedCall(PureCall):
    """The same call, which asks the back end's plugin for a key to draw with, if that plugin has keys."""

    def __call__(self, *operands: Any, key: Any = None) -> tuple[Any, dict[int, Any], Any]:
        return self._call(operands, key)


def _as_output(array: Any, precision: Precision) -> Any:
    if isinstance(array, keras.Variable):
        array = array.value
    return ops.cast(array, "float32") if precision and ops.dtype(array) == precision else array
