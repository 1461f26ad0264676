"""Deep copies of models that hold TensorFlow's own objects: variables, traced functions and tf_keras."""

from copy import deepcopy
from typing import Any

import keras
import tensorflow as tf

from crossgrad.keras_support import Copier, is_a

from . import keras2
from .lookup import private_attribute


def _is_tf_function(value: Any) -> bool:
    return is_a(value, tf.types.experimental.PolymorphicFunction)


class _TensorFlowCopier(Copier):
    def __init__(self, memo: dict[int, Any]) -> None:
        super().__init__(keras, memo)
        self.shared |= tf.distribute.Strategy  # models and optimizers hold one
        self.opaque |= tf.Tensor | tf.Variable | tf.Graph
        self._of_keras2: list[Any] = []

    def referents(self, value: Any) -> list[Any]:
        return [value.python_function] if _is_tf_function(value) else super().referents(value)

    def prepare(self, reachable: list[Any], originals: list[Any]) -> None:
        memo = self.memo
        for value in reachable:
            if is_a(value, tf.Variable):
                with tf.device(value.device):
                    deepcopy(value, memo)
        self._of_keras2 = [value for value in reachable if keras2.is_layer(value) or keras2.is_node(value)]
        for original in self._of_keras2:
            memo[id(original)] = object.__new__(type(original))
        functions = list(filter(_is_tf_function, reachable))
        for function in functions:
            owner = getattr(function.python_function, "__self__", None)
            if isinstance(owner, tf.Module) and id(owner) not in memo:
                self.add_empty(owner, originals)
        for function in functions:  # a clone has none of the traces, which hold the original's variables
            clone = private_attribute(tf, function, "_clone", "copy a model")
            memo[id(function)] = clone(deepcopy(function.python_function, memo))

    def fill(self) -> None:
        keras2.fill_copies(self._of_keras2, self.memo)

    def reindex(self) -> None:
        keras2.reindex_copies(self._of_keras2, self.memo)


def deep_copy(root: Any, memo: dict[int, Any]) -> Any:
    """Do what `copy.deepcopy` does, but copy Keras's objects attribute by attribute."""
    return _TensorFlowCopier(memo).copy(root)
