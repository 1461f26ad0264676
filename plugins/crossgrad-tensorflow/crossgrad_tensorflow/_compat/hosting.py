"""What an embedded model needs in order to act as a Keras layer."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import keras
import tensorflow as tf

from crossgrad.keras_support import HostOfGuest, is_called_from

from . import keras2
from .lookup import private_attribute, private_function, require_attributes

_PURPOSE = "embed a model in TensorFlow"
_OPTIONAL_STATE = "OPTIONAL_STATE"

_xla_context = private_function(tf, "tensorflow.__internal__.get_enclosing_xla_context", _PURPOSE)
_pack_tangents = private_function(tf, "tensorflow.python.eager.forwardprop_util.pack_tangents", _PURPOSE)

# Returns whether a gradient tape watches any of a list of tensors. No public API lists the active tapes.
is_watched = private_function(tf, "tensorflow.python.eager.record.should_record_backprop", _PURPOSE)
# `tf.custom_gradient` cannot be given a forward derivative, and these two can.
record_operation = private_function(tf, "tensorflow.python.eager.record.record_operation", _PURPOSE)
stop_recording = private_function(tf, "tensorflow.python.eager.record.stop_recording", _PURPOSE)
suspending_accumulators = private_function(
    tf, "tensorflow.python.eager.forwardprop_util.push_forwardprop_state", _PURPOSE
)


def in_xla() -> bool:
    """Return whether the code is being traced for XLA. The public way to find out is to fail later."""
    return not tf.executing_eagerly() and _xla_context() is not None


def has_tangents(tensors: Sequence[tf.Tensor]) -> bool:
    """Return whether any of the tensors is being differentiated in forward mode."""
    return bool(private_attribute(tf, _pack_tangents(tensors), "tangents", _PURPOSE))


def order_accesses_after(tensor: tf.Tensor, storages: Sequence[tf.Variable]) -> None:
    """Make the rest of a graph wait for `tensor` before it uses these variables.

    `tf.function` orders the operations that take a variable, and counts one that it does not know as a write.
    """
    components = tf.distribute.get_strategy().experimental_local_results
    handles = [component.handle for storage in storages for component in components(storage)]
    if handles:
        with tf.control_dependencies([tensor]), stop_recording():
            tf.raw_ops.IdentityN(input=handles)


def in_recompute_grad() -> bool:
    """Return whether `tf.recompute_grad` is running the caller. It leaves no sign but its frames."""
    return is_called_from(tf.recompute_grad)


class ObservedVariable(keras.Variable):  # type: ignore[misc]
    """A variable that is told of assignments and of exports. Keras has no public hook for either."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        overridden = ["_direct_assign", "_export_to_saved_model_graph"]
        require_attributes(keras, keras.Variable, overridden, _PURPOSE)
        super().__init__(*args, **kwargs)

    def already_holds(self, value: tf.Tensor) -> bool:
        """Return True to skip an assignment."""
        raise NotImplementedError

    def after_assignment(self, value: tf.Tensor) -> None:
        raise NotImplementedError

    def refuse_export(self) -> NoReturn:
        raise NotImplementedError

    def _direct_assign(self, value: tf.Tensor) -> None:
        if not self.already_holds(value):
            super()._direct_assign(value)
            self.after_assignment(value)

    def _export_to_saved_model_graph(self, *args: Any, **kwargs: Any) -> NoReturn:
        self.refuse_export()


class HostLayer(keras.layers.Layer):  # type: ignore[misc]
    """A layer that decides what `tf.train.Checkpoint`s hold of it, and takes any positional argument.

    Keras has no public hook for the first, and accepts only tensors by position.
    """

    def __init__(self, **kwargs: Any) -> None:
        used = ["_trackable_children", "_track_trackable", "_serialize_to_tensors", "_restore_from_tensors"]
        require_attributes(keras, keras.layers.Layer, used, _PURPOSE)
        super().__init__(**kwargs)
        require_attributes(keras, self, ["_allow_non_tensor_positional_args"], _PURPOSE)
        self._allow_non_tensor_positional_args = True

    @property
    def _keras_history(self) -> NoReturn:
        """A `Sequential` asks for this first. That of tf_keras would then say that this is no Layer."""
        if keras2.is_own_code(sys._getframe(1)):
            raise keras2.not_a_host(self.name)
        raise AttributeError("_keras_history")

    def optional_checkpoint_state(self) -> tf.Variable:
        """Return a variable that checkpoints hold, and that one without it leaves alone.

        It is saved as the layer's own value. As a child, its absence would fail `assert_consumed`.
        """
        raise NotImplementedError

    def _serialize_to_tensors(self) -> dict[str, tf.Tensor]:
        return {_OPTIONAL_STATE: tf.convert_to_tensor(self.optional_checkpoint_state())}

    def _restore_from_tensors(self, restored_tensors: Mapping[str, tf.Tensor]) -> Any:
        return self.optional_checkpoint_state().assign(restored_tensors[_OPTIONAL_STATE], read_value=False)

    def add_to_checkpoints(self, variables: Mapping[str, keras.Variable]) -> None:
        """Have `tf.train.Checkpoint` save variables under these names. It skips a Keras layer's dicts."""
        for name, variable in variables.items():
            self._track_trackable(variable, name)


class ObservedLayer(HostLayer, HostOfGuest):
    """A layer that is told of `tf.train.Checkpoint`s and of exports. Keras has no public hook for either."""

    def refuse_export(self) -> NoReturn:
        raise NotImplementedError

    def _trackable_children(self, save_type: str = "checkpoint", **kwargs: Any) -> Any:
        if save_type != "checkpoint":
            self.refuse_export()
        self.sync_guest()
        return super()._trackable_children(save_type, **kwargs)
