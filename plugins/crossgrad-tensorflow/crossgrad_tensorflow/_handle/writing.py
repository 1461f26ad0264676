"""Gives a model's variables other values."""

import functools
import weakref
from collections.abc import Mapping

import keras
import numpy as np
import tensorflow as tf

from .._arrays import same_buffer
from .._compat.hosting import ObservedLayer
from .._compat.storage import Assigner, assign_all, assigning_graph, read_all
from .._compat.variables import storage_of
from .handle import TensorFlowHandle
from .parts import Parts

# From this many variables on, one call of a graph is quicker than an operation for each.
_MANY = 8


def write(handle: TensorFlowHandle, values: Mapping[str, tf.Tensor]) -> None:
    _write(handle, handle.parts(), values)


def _write(handle: TensorFlowHandle, parts: Parts, values: Mapping[str, tf.Tensor]) -> None:
    # A Normalization computes with tensors derived from its variables, so they must be derived again. That
    # costs a new trace, so it is done only if the values differ.
    before = [_values_of(layer) for layer in parts.normalizations]
    _assigner_for(handle, parts, tuple(values))(list(values.values()))
    for layer, old in zip(parts.normalizations, before, strict=True):
        if _values_of(layer) != old:
            with tf.init_scope():
                layer.finalize_state()


def _assigner_for(handle: TensorFlowHandle, parts: Parts, names: tuple[str, ...]) -> Assigner:
    storages = [parts.storage_by_name[name] for name in names]
    # A host writes the same variables in every step. Those that are written only once are not worth a graph.
    if len(names) >= _MANY and handle.may_run_graphs and names in parts.assigners:
        assigner = parts.assigners[names] = parts.assigners[names] or assigning_graph(storages)
        return assigner
    parts.assigners.setdefault(names, None)
    return functools.partial(assign_all, storages)


def _values_of(layer: keras.Layer) -> list[bytes]:
    return [np.asarray(value).tobytes() for value in read_all(list(map(storage_of, layer.weights)))]


def swap(handle: TensorFlowHandle, values: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
    """Return the old values. One that an earlier swap has put in, and is unchanged, is that very tensor."""
    parts = handle.parts()
    before = dict(zip(values, read_all([parts.storage_by_name[name] for name in values]), strict=True))
    if values:
        _write(handle, parts, values)
    for name, value in values.items():
        reference = handle.swapped_in.get(name)
        # While that tensor is alive, a write to the variable has to go to another buffer.
        earlier = None if reference is None else reference()
        if earlier is not None and same_buffer(earlier, before[name]):
            before[name] = earlier
        handle.swapped_in[name] = weakref.ref(value)
    # A graph calls an embedded layer on another thread, where the core cannot see that values are on loan.
    for layer in parts.layers.values():
        if isinstance(layer, ObservedLayer):
            layer.sync_guest()
    return before
