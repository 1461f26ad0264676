"""Seeding, and the random state behind a model's dropout masks."""

from collections.abc import Mapping

import keras
import numpy as np
import tensorflow as tf

from crossgrad import NotSupportedError, ShapeError
from crossgrad.keras_support import first_alike
from crossgrad.plugin import NDArray, hookimpl

from ._compat import keras2
from ._compat.randomness import require_recognized_draws, state_of
from ._compat.storage import assign_all, read_all
from ._compat.tensors import cpu_tensor
from ._handle import seeding
from ._handle.handle import TensorFlowHandle

# The name in checkpoints of the generator that stands in for Keras's global one.
_HANDLES_GENERATOR = "global"


def _states(handle: TensorFlowHandle) -> dict[str, tf.Variable]:
    generators = {_HANDLES_GENERATOR: handle.generator} | handle.parts().generators
    return {name: state_of(generator) for name, generator in generators.items()}


@hookimpl
def seed(value: int) -> bool:
    keras2.seed(value)
    keras.utils.set_random_seed(value)
    seeding.seed_all(value)
    return True


@hookimpl
def reseed(handle: TensorFlowHandle, value: int) -> bool:
    # This comes first, since a host may go on after the error, and must then get new masks from the rest.
    handle.awaits_seed = False
    generators = [handle.generator, *handle.parts().generators.values()]
    states = [state.numpy().tobytes() for state in read_all(list(map(state_of, generators)))]
    seeding.restart(generators, value, positions=first_alike(states))
    if handle.hides_draws:
        raise NotSupportedError(
            "it draws from tf.random or tf.nn.dropout, whose state TensorFlow hides, so its draws cannot be "
            "repeated. Use keras.layers.Dropout, keras.random or a tf.random.Generator attribute."
        )
    if handle.traces:
        require_recognized_draws()
    return True


@hookimpl
def get_random_state(handle: TensorFlowHandle) -> dict[str, NDArray]:
    seeding.apply_pending_seed(handle)
    states = _states(handle)
    return {name: value.numpy() for name, value in zip(states, read_all(list(states.values())), strict=True)}


@hookimpl
def set_random_state(handle: TensorFlowHandle, state: Mapping[str, NDArray]) -> bool:
    handle.awaits_seed = False
    variables = {name: variable for name, variable in _states(handle).items() if name in state}
    values = []
    for name, variable in variables.items():
        value = np.array(state[name], variable.dtype.as_numpy_dtype)
        if value.shape != tuple(variable.shape):
            raise ShapeError(f"the random state {name!r} has shape {variable.shape}, and not {value.shape}")
        values.append(cpu_tensor(value, variable.dtype))
    assign_all(list(variables.values()), values)
    return True
