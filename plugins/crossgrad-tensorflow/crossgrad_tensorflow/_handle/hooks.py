"""The hooks that make, read, write, move and copy a handle."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from crossgrad import ArgumentTypeError, NotSupportedError
from crossgrad.plugin import Compile, FormerNames, Placement, Variables, hookimpl, refuse_after_fork

from .._compat import loaded
from .._compat.devices import tf_device
from .._compat.graphs import has_started
from .._compat.scopes import outside_callers_scopes
from .._compat.variables import swap_resources
from . import seeding, writing
from .former_names import find_former_names
from .handle import TensorFlowHandle

refuse_after_fork("tensorflow", has_started)


@hookimpl
def adapt(native: Any, params: Any, compile: Compile) -> TensorFlowHandle | None:
    if isinstance(native, keras.Layer) and keras.backend.backend() != "tensorflow":
        raise NotSupportedError(
            f"Keras is running on {keras.backend.backend()}, and this plugin needs it on TensorFlow. "
            "Set KERAS_BACKEND=tensorflow before importing Keras."
        )
    if isinstance(native, tf.Module) and not callable(native):
        raise ArgumentTypeError(f"the tf.Module {type(native).__name__} has no __call__ method. Give it one.")
    fits = params is None or _can_take_params(native)
    if not (_is_function(native) or (_holds_its_weights(native) and fits)):
        return None
    if loaded.is_object(native):
        loaded.allow_pickling(native)
    return _new_handle(native, params, None, compile)


@hookimpl
def adapt_with_state(native: Any, params: Any, state: Any, compile: Compile) -> TensorFlowHandle | None:
    is_python = _is_function(native) and not loaded.is_function(native)
    return _new_handle(native, params, state, compile) if is_python else None


def _holds_its_weights(native: Any) -> bool:
    return isinstance(native, keras.Layer | tf.Module) or loaded.is_object(native)


def _can_take_params(native: Any) -> bool:
    """Return whether it is a loaded model that was saved for weights and an input: two tensors or more."""
    if not (loaded.is_object(native) and loaded.is_function(function := vars(native).get("__call__"))):
        return False
    return any(len(trace.inputs) - len(trace.captured_inputs) > 1 for trace in loaded.traces_of(function))


def _is_function(native: Any) -> bool:
    return callable(native) and not _holds_its_weights(native)


def _new_handle(native: Any, params: Any, state: Any, compile: Compile) -> TensorFlowHandle:
    handle = TensorFlowHandle(native, params, compile, seed=seeding.next_seed(), state=state)
    seeding.register(handle)
    return handle


@hookimpl
def get_variables(handle: TensorFlowHandle) -> Variables:
    return handle.variables()


@hookimpl
def former_names(handle: TensorFlowHandle) -> FormerNames | None:
    parts = handle.parts()
    return find_former_names(handle.native, parts) if parts.keras2_layers or parts.saved_models else None


@hookimpl
def get_placement(handle: TensorFlowHandle) -> Placement:
    return handle.placement()


@hookimpl
def set_variables(handle: TensorFlowHandle, values: Mapping[str, tf.Tensor]) -> bool:
    writing.write(handle, values)
    return True


@hookimpl
def swap_variables(handle: TensorFlowHandle, values: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
    return writing.swap(handle, values)


@hookimpl
def constrain(handle: TensorFlowHandle, names: Sequence[str]) -> dict[str, tf.Tensor]:
    weights = handle.parts().variables.params
    constrained = {name: weights[name] for name in names if weights[name].constraint is not None}
    if not constrained:
        return {}
    with tf.init_scope(), outside_callers_scopes(handle.generator):
        return {
            name: tf.cast(tf.convert_to_tensor(weight.constraint(weight)), weight.dtype)
            for name, weight in constrained.items()
        }


@hookimpl
def to_device(handle: TensorFlowHandle, device: str) -> bool:
    if handle.parts().saved_models and device != handle.placement().device:
        raise NotSupportedError(
            "a SavedModel's functions are bound to the variables that were loaded with them. Load it under "
            f"`with tf.device({tf_device(device)!r}):`."
        )
    if handle.parts().saved_models:
        return True
    storages = handle.storages()
    with tf.device(tf_device(device)):
        moved = [tf.Variable(tf.identity(storage), trainable=storage.trainable) for storage in storages]
    swap_resources(storages, moved)
    handle.device_without_variables = device
    handle.note_new_storage()
    return True


@hookimpl
def copy(handle: TensorFlowHandle, memo: dict[int, Any]) -> TensorFlowHandle:
    seeding.apply_pending_seed(handle)
    copied = handle.copy(memo)
    seeding.register(copied)
    return copied
