"""Reading and assigning many variables at once, eagerly, even during tracing and unseen by any tape.

The public methods take tens of microseconds for each variable. They serve if the shortcut is gone.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence

import tensorflow as tf

from crossgrad import CrossgradError

from .graphs import DirectCall
from .lookup import optional_api
from .tensors import dtype_key

Assigner = Callable[[list[tf.Tensor]], object]

_execute = optional_api(tf, "tensorflow.python.pywrap_tfe.TFE_Py_Execute")
_get_context = optional_api(tf, "tensorflow.python.eager.context.context")
_PLAIN = optional_api(tf, "tensorflow.python.ops.resource_variable_ops.ResourceVariable")


def _have_shortcut(storages: Sequence[tf.Variable]) -> bool:
    """Subclasses, such as distributed variables, have their own ways to read and assign."""
    return _execute is not None and _get_context is not None and set(map(type, storages)) == {_PLAIN}


def read_all(storages: Sequence[tf.Variable]) -> list[tf.Tensor]:
    """Return the variables' values. Each shares its variable's buffer until that is next written to."""
    if not storages:
        return []
    if _have_shortcut(storages):
        handles = [storage.handle for storage in storages]
        attributes = ("N", len(handles), "dtypes", [storage.dtype.as_datatype_enum for storage in storages])
        try:
            return _execute(_get_context()._handle, "", "_ReadVariablesOp", handles, attributes, len(handles))
        except Exception:  # the public way copes with several devices, or raises the proper error
            pass
    with tf.init_scope():
        return [tf.convert_to_tensor(storage) for storage in storages]


def assign_all(storages: Sequence[tf.Variable], values: Sequence[tf.Tensor]) -> None:
    """Make the variables use these eager tensors' buffers. The caller has checked the shapes."""
    if _have_shortcut(storages):
        try:
            context = _get_context()._handle
            for storage, value in zip(storages, values, strict=True):
                _execute(
                    context, "", "AssignVariableOp", [storage.handle, value], ("dtype", dtype_key(value)), 0
                )
            return
        except Exception:  # as above
            pass
    with tf.init_scope():
        for storage, value in zip(storages, values, strict=True):
            storage.assign(value)


def assigning_graph(storages: Sequence[tf.Variable]) -> Assigner:
    """Return a function that does what `assign_all` does for these variables, in one call of a graph."""

    def assign(*values: tf.Tensor) -> None:
        for storage, value in zip(storages, values, strict=True):
            storage.assign(value, read_value=False)

    devices = {storage.device for storage in storages}
    if _have_shortcut(storages) and len(devices) == 1:
        specs = [tf.TensorSpec(storage.shape, storage.dtype) for storage in storages]
        with contextlib.suppress(CrossgradError), tf.init_scope():
            call = DirectCall(tf.function(assign, autograph=False).get_concrete_function(*specs), *devices)
            return lambda values: call(values + call.captured)
    return functools.partial(assign_all, storages)
