"""A model's pure call in the hands of the back end's plugin, and how its arrays are laid out."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from crossgrad.plugin import Structure, counts_now, flatten

from .._backend import HOOKS, backend
from .._compat import assign_now
from .._handle import KerasHandle, storages
from .._parts import Parts
from .call import KeyedCall, PureCall, Settings


class Results(NamedTuple):
    """What a call gives, taken apart. The items are arrays, or whatever stands for them.

    Attributes:
        outputs: The model's outputs.
        structure: What they are nested in.
        assigned: The new values of variables, by position in the call's `variables`.
        loss: The model's own loss, or None.
    """

    outputs: list[Any]
    structure: Structure
    assigned: dict[int, Any]
    loss: Any


class Function:
    """The call for one set of variables. Its inputs are the constants, and then the model's own inputs.

    Attributes:
        call: The pure call.
        handle: The back end's handle for it, whose weights are the model's trained ones.
        names: The names of the call's `variables`, up to the generators' states.
    """

    def __init__(self, handle: KerasHandle, *, draws_natively: bool) -> None:
        parts, kind = handle.parts(), KeyedCall if draws_natively else PureCall
        self.call = kind(handle.native, parts, list(handle.generators().values()))
        self.names = [*parts.trained, *parts.frozen, *parts.state]
        self._n_frozen = len(parts.frozen)
        self.parts, self.form = parts, _form_of(parts)
        adapted = HOOKS.adapt(self.call, storages(parts.trained) or None, handle.compile)
        assert adapted is not None
        HOOKS.to_device(adapted, handle.device())
        self.handle = adapted

    def constants(self) -> list[Any]:
        """Return the present values of the variables that do not train."""
        arrays = list(storages(dict(enumerate(self.call.untrained))).values())
        frozen, moving = arrays[: self._n_frozen], arrays[self._n_frozen :]
        return [*map(backend().constant, frozen), *map(backend().snapshot, moving)]

    def claim_regularizers(self) -> tuple[str, ...]:
        """Return the weights whose regularizers this pass has not counted yet, and count them."""
        weights = self.call.trained.items()
        return tuple(name for name, each in weights if each.regularizer is not None and counts_now(each))

    def assign(self, values: Mapping[int, Any]) -> None:
        """Give the variables what a call has assigned to them."""
        for position, value in values.items():
            assign_now(self.call.variables[position], value)

    def structure(self, arguments: Structure, count: int, settings: Settings) -> Structure:
        """Return the structure of the function's arguments, given that of the model's `count` inputs."""
        args, kwargs = arguments.unflatten(_stand_ins(count))
        operands = _stand_ins(len(self.call.untrained)), args, kwargs, settings
        return flatten(operands)[1].as_call(unpack=True)


def function_of(handle: KerasHandle, *, draws_natively: bool) -> Function:
    """Return the function for the variables that the model has now, with their present values."""
    parts, function = handle.parts(), handle.functions.get(draws_natively)
    if function is None or (function.parts is not parts and function.form != _form_of(parts)):
        function = handle.functions[draws_natively] = Function(handle, draws_natively=draws_natively)
    function.parts = parts
    backend().lend(function.handle, parts.trained)
    return function


def _form_of(parts: Parts) -> list[list[tuple[str, int]]]:
    """A function holds these objects, so their ids are not used again while it lives."""
    groups = parts.trained, parts.frozen, parts.state, parts.generators, parts.layers
    return [[(name, id(each)) for name, each in group.items()] for group in groups]


def _stand_ins(count: int) -> list[Any]:
    return [np.empty(0)] * count


def take_apart(flat: Sequence[Any], structure: Structure) -> Results:
    output, assigned, loss = structure.unflatten(_stand_ins(len(flat)))
    outputs, output_structure = flatten(output)
    count = len(outputs)
    new_values = dict(zip(assigned, flat[count:], strict=False))
    return Results(list(flat[:count]), output_structure, new_values, None if loss is None else flat[-1])
