"""Calls a function that takes its state and returns the new one."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import tensorflow as tf

from crossgrad.plugin import FunctionState, Requests


def _make_variable(tensor: tf.Tensor) -> tf.Variable:
    with tf.device(tensor.device):
        return tf.Variable(tensor, trainable=False)


def _is_inexact(tensor: Any) -> bool:
    dtype = tf.as_dtype(tensor.dtype)
    return dtype.is_floating or dtype.is_complex


class StatefulFunction:
    """Keeps a function's state in variables, so that a pass moves it as it does a layer's statistics."""

    def __init__(self, function: Callable[..., Any], state: Any, weight_names: Collection[str]) -> None:
        self.state = FunctionState(state, "tensorflow", weight_names, _make_variable)
        self._function = function
        self._requests = Requests(function)

    def __call__(self, params: Any, args: Sequence[Any], kwargs: Mapping[str, Any], *, train: bool) -> Any:
        variables = self.state.arrays
        # The function gets tensors, since it could assign to variables even in inference.
        values = {name: tf.convert_to_tensor(variable) for name, variable in variables.items()}
        args = (params, self.state.tree(values), *args)
        result = self._function(*args, **self._requests.keywords(args, kwargs, train))
        output, new_state = self.state.split(result, _is_inexact)
        if train:
            for name, variable in variables.items():
                value = tf.ensure_shape(tf.cast(new_state[name], variable.dtype), variable.shape)
                variable.assign(value, read_value=False)
        return output
