"""The insides of Keras's and TensorFlow's variables, and of the modules that hold them."""

import functools
import gc
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
import tensorflow as tf

from crossgrad.plugin import missing_api

from .lookup import require_attributes


def storage_of(variable: Any) -> tf.Variable:
    """Return the `tf.Variable` behind a variable. Keras's public `value` may be a cast or a stand-in."""
    try:
        if isinstance(variable, keras.Variable):
            return variable._value
        # Under a mixed policy, tf_keras puts each variable in a wrapper that casts it.
        return variable._variable if type(variable).__name__ == "AutoCastVariable" else variable
    except AttributeError as error:
        raise missing_api(keras, "Variable._value", "read and update Keras's weights") from error


def frozen_keras_storages() -> set[int]:
    """Return the ids of the `tf.Variable`s behind all frozen Keras variables. It is slow.

    Freezing a Keras variable leaves no mark on its `tf.Variable`, which has no reference back to it.
    """
    variables = [each for each in gc.get_objects() if issubclass(type(each), keras.Variable)]
    # A variable whose constructor failed may lack either attribute.
    return {id(getattr(each, "_value", None)) for each in variables if not getattr(each, "trainable", True)}


def freeze(variable: tf.Variable) -> None:
    """A `tf.Variable` has no public way to be frozen once it is made."""
    require_attributes(tf, variable, ["_trainable"], "keep a SavedModel's frozen weights frozen")
    variable._trainable = False


def trainable_getter(variables: Iterable[Any]) -> Callable[[Any], bool]:
    """Return a function that reads `trainable`. It runs in every step, and the public property is slower."""
    has_private = all(getattr(each, "_trainable", None) is each.trainable for each in variables)
    return operator.attrgetter("_trainable" if has_private else "trainable")


def swap_resources(variables: Sequence[tf.Variable], replacements: Sequence[tf.Variable]) -> None:
    """Give each variable its replacement's memory, so that the model's references to it stay valid.

    No public API moves a variable to another device.
    """
    for variable in variables:
        require_attributes(tf, variable, ["_handle"], "move a model to another device")
    for variable, replacement in zip(variables, replacements, strict=True):
        variable._handle = replacement.handle


def unwrapped(container: Any) -> Any:
    """Return the plain list inside TensorFlow's list wrapper, which is slow to iterate over."""
    return getattr(container, "_storage", container)


def plain_container(value: Any) -> Any:
    """Return the list, dict or tuple inside one of TensorFlow's wrappers, and any other value as it is."""
    if not str(type(value).__module__).startswith("tensorflow.") and type(value) is value.__class__:
        return value
    if isinstance(value, list):
        return unwrapped(value)
    return getattr(value, "__wrapped__", value) if isinstance(value, dict | tuple) else value


def is_tracking_attribute(name: str) -> bool:
    """Return whether TensorFlow keeps this attribute for checkpoints. Such attributes repeat the others."""
    return name.startswith("_self_")


@functools.cache
def check_tracking_attributes() -> None:
    """Raise unless `is_tracking_attribute` knows them all. Weights could otherwise be named after them."""
    module = tf.Module()
    before = set(vars(module))
    module.child = tf.Module()
    added = vars(module).keys() - before - {"child"}
    if not all(map(is_tracking_attribute, added)):
        raise missing_api(tf, "the prefix _self_ of a Module's own attributes", "name a tf.Module's weights")
