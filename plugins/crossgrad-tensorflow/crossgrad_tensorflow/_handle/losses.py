"""The losses that a model adds by itself: penalties, which depend on weights alone, and those of a call."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import tensorflow as tf

from crossgrad.plugin import counts_now

from .._compat import keras2
from .._compat.layers import own_losses
from .handle import TensorFlowHandle
from .parts import Parts


def _penalties(handle: TensorFlowHandle, parts: Parts) -> Iterator[tuple[object, Callable[[], Any]]]:
    """Yield the function for each penalty, after what it belongs to."""
    for name in parts.trained:
        weight = parts.variables.params[name]
        if getattr(weight, "regularizer", None) is not None:
            yield weight, functools.partial(weight.regularizer, weight)
    for layer in parts.keras2_layers:
        yield from ((function, function) for function in keras2.penalties_of(layer))
    if handle.saved_call is not None:
        yield from ((function, function) for function in handle.saved_call.penalties())


def claim_penalties(handle: TensorFlowHandle, parts: Parts) -> frozenset[int]:
    """Count the model's penalties in this pass. Return the ids for those that were counted before."""
    owners = {id(owner): owner for owner, _ in _penalties(handle, parts)}
    return frozenset(key for key, owner in owners.items() if not counts_now(owner))


def _added_losses(handle: TensorFlowHandle, parts: Parts) -> list[list[Any]]:
    """Return the live lists that a call fills."""
    lists = [*map(own_losses, parts.layers.values()), *map(keras2.added_losses, parts.keras2_layers)]
    return lists if handle.saved_call is None else [*lists, handle.saved_call.added_losses]


@contextlib.contextmanager
def fresh_losses(handle: TensorFlowHandle, parts: Parts) -> Iterator[None]:
    """Empty each layer's added losses, and put them back afterwards so that no traced tensor stays there."""
    saved = [list(losses) for losses in _added_losses(handle, parts)]
    try:
        for losses in _added_losses(handle, parts):
            losses.clear()
        yield
    finally:
        for losses, before in zip(_added_losses(handle, parts), saved, strict=True):
            losses.clear()
            losses.extend(before)


def own_loss(handle: TensorFlowHandle, parts: Parts, counted: Collection[int]) -> tf.Tensor | None:
    """Return the sum of the last call's losses and the penalties not yet `counted`, in float32 or wider."""
    losses = [loss for added in _added_losses(handle, parts) for loss in added]
    losses += [function() for owner, function in _penalties(handle, parts) if id(owner) not in counted]
    sums = [tf.reduce_sum(loss) for loss in losses if loss is not None]
    if not sums:
        return None
    dtype = tf.float64 if any(each.dtype == tf.float64 for each in sums) else tf.float32
    return tf.add_n([tf.cast(each, dtype) for each in sums])
