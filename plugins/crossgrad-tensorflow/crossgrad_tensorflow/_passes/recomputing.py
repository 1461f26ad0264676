"""Makes the backward pass of `tf.recompute_grad`, which `keras.remat` also uses, repeat its forward pass.

TensorFlow runs the function again with new draws and outside the layers that called it. So it gives the
gradient of other dropout masks, or of inference mode.
"""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from crossgrad import NotSupportedError

from .._arrays import is_differentiable
from .._compat.interception import intercepting_recomputation
from .._compat.randomness import state_of
from .._compat.scopes import current_scopes, set_scopes

# How far a second run may be from the first, relative to its norm. Graphs fuse the two runs differently.
_ROUNDING = 1e-3
_COARSE_ROUNDING = 5e-2

_DIFFERS = (
    "a function in tf.recompute_grad or keras.remat gave another result when the backward pass ran it again, "
    "so its gradient would be wrong. Draw outside that function, or use keras.layers.Dropout and call it "
    "outside the model's own tf.function. Read no state in it that changes before the backward pass. "
    "In tf_keras, pass `training` to each of its layers."
)


class Surroundings(NamedTuple):
    """What a second run needs of the pass that made the first.

    Attributes:
        enter: Returns the block in which the pass calls the model. The backward pass is outside it.
        is_coarse: Returns whether the model computes in 16 bits.
    """

    enter: Callable[[], contextlib.AbstractContextManager[object]]
    is_coarse: Callable[[], bool]


@contextlib.contextmanager
def repeating_recomputed_calls(generators: Sequence[Any], surroundings: Surroundings) -> Iterator[None]:
    own_graph = tf.compat.v1.get_default_graph()

    def replace(function: Callable[..., Any]) -> Callable[..., Any]:
        # The gradient that TensorFlow builds for an inner graph does not keep assignments in order.
        can_rewind = tf.compat.v1.get_default_graph() is own_graph
        return _RepeatedCall(function, generators if can_rewind else (), surroundings)

    with intercepting_recomputation(replace):
        yield


class _RepeatedCall:
    """One call of a recomputed function. Later runs start from the first one's random state and scopes."""

    def __init__(
        self, function: Callable[..., Any], generators: Sequence[Any], surroundings: Surroundings
    ) -> None:
        self.__name__ = getattr(function, "__name__", "function")  # TensorFlow's errors use it
        self._function = function
        self._generators = generators
        self._surroundings = surroundings
        self._keras_scopes = current_scopes()
        self._first_states = self._read_states()
        self._first_results: list[Any] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._first_results is None:
            result = self._function(*args, **kwargs)
            self._first_results = tf.nest.flatten(result)
            return result
        with self._as_at_first():
            result = self._function(*args, **kwargs)
        pairs = zip(self._first_results, tf.nest.flatten(result), strict=True)
        is_coarse = self._surroundings.is_coarse()
        return tf.nest.pack_sequence_as(result, [_checked(*pair, is_coarse=is_coarse) for pair in pairs])

    @contextlib.contextmanager
    def _as_at_first(self) -> Iterator[None]:
        later_states = self._read_states()
        self._assign_states(self._first_states)
        try:
            with self._surroundings.enter(), repeating_recomputed_calls(self._generators, self._surroundings):
                set_scopes(self._keras_scopes)
                yield
        finally:
            self._assign_states(later_states)

    def _read_states(self) -> list[tf.Tensor]:
        return [state_of(generator).read_value() for generator in self._generators]

    def _assign_states(self, states: Iterable[tf.Tensor]) -> None:
        for generator, state in zip(self._generators, states, strict=True):
            state_of(generator).assign(state)


def _checked(first: Any, again: Any, *, is_coarse: bool) -> Any:
    """Return `again`, unless it differs, as with `tf.nn.dropout` or with state that has changed since."""
    if not isinstance(again, tf.Tensor) or not is_differentiable(again):
        return again
    rounding = _COARSE_ROUNDING if is_coarse or again.dtype.size < 4 else _ROUNDING
    is_same = _finite_norm(again - first) <= rounding * _finite_norm(first)
    if tf.executing_eagerly():
        if not is_same:
            raise NotSupportedError(_DIFFERS)
        return again
    # A graph drops what its gradients do not depend on, and through this factor they depend on the check.
    # XLA drops every assertion, so there the NaN is what shows the fault.
    with tf.control_dependencies([tf.debugging.Assert(is_same, [_DIFFERS])]):
        factor = tf.where(is_same, 1.0, math.nan)
    return again * tf.cast(factor, again.dtype)


def _finite_norm(x: tf.Tensor) -> tf.Tensor:
    magnitudes = tf.cast(tf.abs(tf.stop_gradient(x)), tf.float64)
    return tf.norm(tf.where(tf.math.is_finite(magnitudes), magnitudes, tf.zeros_like(magnitudes)))
