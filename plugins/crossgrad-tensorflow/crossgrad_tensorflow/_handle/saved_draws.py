"""Makes the random operations in a SavedModel's graphs draw from a generator whose state can be read.

Dropout is saved as an operation that hides its state, so a run could be neither resumed nor given a key.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from .._compat import replay

# The operations that hide their state, each with its kind of draw.
STATEFUL_DRAWS = {
    "RandomUniform": "uniform",
    "RandomStandardNormal": "normal",
    "TruncatedNormal": "truncated",
    "RandomUniformInt": "integer",
}
_STATELESS_SAMPLERS = {
    "uniform": tf.random.stateless_uniform,
    "normal": tf.random.stateless_normal,
    "truncated": tf.random.stateless_truncated_normal,
}


class Redrawing:
    """Replaces each traced function that a model calls, and that has certain operations, by an edited one."""

    types: Sequence[str]

    def __init__(self) -> None:
        self._edited: dict[Any, Any] = {}

    def edit(self, concrete: Any, captures: Sequence[tf.Tensor]) -> Any:
        """Return the edited function, from `replay.replayed`."""
        raise NotImplementedError

    def run(self, edited: Any, arguments: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Call what `edit` has returned."""
        return edited(*arguments)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        own_graph = tf.compat.v1.get_default_graph()

        def call(original: Callable[..., Any], concrete: Any, arguments: Any, captures: Any) -> Any:
            # A function that is traced meanwhile is cached on the user's model, so it must stay unedited.
            is_own_call = tf.compat.v1.get_default_graph() is own_graph
            edited = self._find(concrete, arguments, captures) if is_own_call else None
            if edited is None:
                return original(concrete, arguments, captures)
            return replay.packed(concrete, self.run(edited, arguments))

        with replay.intercepting_graphs(call):
            yield

    def _find(self, concrete: Any, arguments: Sequence[tf.Tensor], captures: Sequence[tf.Tensor]) -> Any:
        if concrete not in self._edited:
            edited = None
            takes_variables = any(argument.dtype == tf.resource for argument in arguments)
            if not takes_variables and replay.contains(concrete.graph, self.types):
                with contextlib.suppress(replay.CannotReplay):  # its draws then stay hidden, like any others
                    edited = self.edit(concrete, captures)
                    self._edited[edited] = None
            self._edited[concrete] = edited
        return self._edited[concrete]


class SeededDraws(Redrawing):
    """Gives each draw a seed from `generator`."""

    types = tuple(STATEFUL_DRAWS)

    def __init__(self, generator: keras.random.SeedGenerator) -> None:
        super().__init__()
        self._generator = generator

    def edit(self, concrete: Any, captures: Sequence[tf.Tensor]) -> Any:
        # Operations of one graph that were saved with one seed draw alike, as for an image and its mask.
        seeds: dict[Any, tuple[tf.Operation, tf.Tensor]] = {}

        def draw(operation: tf.Operation, inputs: list[tf.Tensor]) -> tf.Tensor:
            saved_seed = operation.get_attr("seed"), operation.get_attr("seed2")
            key = operation.graph, saved_seed if any(saved_seed) else operation.name
            if key not in seeds or seeds[key][0] is operation:  # the second case is another call of the graph
                seeds[key] = operation, tf.cast(self._generator.next(), tf.int64)
            seed, dtype, kind = seeds[key][1], operation.outputs[0].dtype, STATEFUL_DRAWS[operation.type]
            if kind == "integer":
                shape, low, high = inputs
                return tf.random.stateless_uniform(shape, seed, low, high, dtype)
            return _STATELESS_SAMPLERS[kind](inputs[0], seed, dtype=dtype)

        return replay.replayed(concrete, captures, self.types, draw)
