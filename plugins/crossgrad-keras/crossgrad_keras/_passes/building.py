"""Makes the weights that a model leaves until its first input, before a pass that has to list them."""

from collections.abc import Sequence
from typing import Any

import keras

from crossgrad.plugin import Structure

from .._backend import backend
from .._compat import assign_now
from .._handle import KerasHandle
from .._random import get_random_state, set_random_state
from .call import call_layer


def build(handle: KerasHandle, inputs: Sequence[Any], structure: Structure, *, train: bool) -> None:
    """Call the model once, and keep nothing of that call but what it has built."""
    if train in handle.built_modes or all(layer.built for layer in handle.parts().layers.values()):
        return
    random_state = get_random_state(handle)
    known = set(map(id, handle.parts().found.values()))
    try:
        first = _assignments(handle, inputs, structure, train=train)
        new = [each for each in handle.parts().found.values() if id(each) in first and id(each) not in known]
        # What a second call does not assign again was a first value, given by `build`.
        second = _assignments(handle, inputs, structure, train=train) if new else {}
    finally:
        set_random_state(handle, random_state)
    for variable in new:
        if id(variable) not in second:
            assign_now(variable, first[id(variable)])
    handle.built_modes.add(train)


def _assignments(handle: KerasHandle, inputs: Sequence[Any], structure: Structure, *, train: bool) -> Any:
    args, kwargs = structure.unflatten(list(map(backend().snapshot, inputs)))
    layers = list(handle.parts().layers.values())
    with handle.running(), keras.StatelessScope() as scope, backend().rematerializing(scope, layers):
        call_layer(handle.native, args, kwargs, train=train)
    return scope.state_mapping
