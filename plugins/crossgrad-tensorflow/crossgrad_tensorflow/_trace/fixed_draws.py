"""Runs a model with each random number replaced by a constant, so that its translation can be checked.

The model runs eagerly meanwhile, and only eager draws are replaced. So no cached graph hides a draw, and none
keeps a constant afterwards.
"""

import contextlib
import contextvars
import inspect
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from crossgrad.graph import Drawn

from .._compat import loaded, replay
from .._compat.graphs import operation_types
from .._compat.interception import intercepting_draws, intercepting_functions, watching_operations
from .._compat.randomness import state_of
from .._handle.handle import TensorFlowHandle
from .._handle.saved_draws import STATEFUL_DRAWS, Redrawing

# Dropout keeps what draws at least its rate. This is the largest bfloat16 below 1.
FIXED_UNIFORM = 1 - 2**-8
FIXED_NORMAL = 0.5
# A truncated normal draw lies within this many standard deviations.
TRUNCATION = 2.0
# The operations that take a seed, each with its kind of draw.
STATELESS_DRAWS = {
    "StatelessRandomUniformV2": "uniform",
    "StatelessRandomNormalV2": "normal",
    "StatelessTruncatedNormalV2": "truncated",
    "StatelessRandomUniformIntV2": "integer",
}


def _fixed_float(kind: str) -> float:
    if kind != "truncated":
        return FIXED_UNIFORM if kind == "uniform" else FIXED_NORMAL
    normal = statistics.NormalDist()
    low, high = normal.cdf(-TRUNCATION), normal.cdf(TRUNCATION)
    return normal.inv_cdf(low + FIXED_UNIFORM * (high - low))


def is_random(kind: str) -> bool:
    """Return whether a type of operation has to do with random numbers, which only its name tells."""
    return any(word in kind for word in ("Random", "TruncatedNormal", "Multinomial", "StatelessShuffle"))


def draws_in(graph: tf.Graph) -> bool:
    """Return whether a graph, or a function that it calls, has a random operation."""
    return any(map(is_random, operation_types(graph)))


class _Fixer:
    """Replaces and counts draws. One with a constant seed is no draw, so this follows each seed."""

    def __init__(self) -> None:
        self.drawn = Drawn()
        # The generators' handles and what is computed from them, by id. Holding them keeps the ids unique.
        self.seeds: dict[int, Any] = {}

    def follow(self, inputs: Sequence[Any], outputs: Sequence[tf.Tensor]) -> None:
        if not self.seeds.keys().isdisjoint(map(id, inputs)):
            self.seeds.update((id(y), y) for y in outputs if y.dtype.is_integer)

    def draw(
        self, kind: str, has_seed: bool, original: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> tf.Tensor:
        real = original(*args, **kwargs)
        is_constant = has_seed and self.seeds.keys().isdisjoint(map(id, [*args, *kwargs.values()]))
        if is_constant or tf.is_symbolic_tensor(real):
            return real
        self.drawn.count += real.shape.num_elements()
        if kind != "integer":
            return tf.fill(real.shape, tf.constant(_fixed_float(kind), real.dtype))
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        low, high = int(given["minval"]), int(given["maxval"])
        return tf.fill(real.shape, tf.constant(low + int(FIXED_UNIFORM * (high - low)), real.dtype))

    def call(self, original: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run a `tf.function` as plain Python if it draws. Others stay graphs, as some need XLA's kernels."""
        can_unwrap = tf.executing_eagerly() and not loaded.is_function(function)
        if can_unwrap and draws_in(function.get_concrete_function(*args, **kwargs).graph):
            return function.python_function(*args, **kwargs)
        return original(function, *args, **kwargs)


def _comes_from_a_variable(tensors: Sequence[tf.Tensor]) -> bool:
    waiting, seen = list(tensors), set()
    while waiting:
        tensor = waiting.pop()
        if tensor.dtype == tf.resource:
            return True
        if tensor.op not in seen:
            seen.add(tensor.op)
            # In a branch, a tensor from outside is a placeholder.
            outside = replay.captured_by(tensor)
            waiting += tensor.op.inputs if outside is None else [outside]
    return False


class _FixedSavedDraws(Redrawing):
    """Does what `_Fixer.draw` does inside a SavedModel's graphs, which have no Python to run."""

    types = (*STATEFUL_DRAWS, *STATELESS_DRAWS)

    def __init__(self, drawn: Drawn) -> None:
        super().__init__()
        self._drawn = drawn
        self._count = tf.Variable(0, trainable=False, dtype=tf.int64)

    def edit(self, concrete: Any, captures: Sequence[tf.Tensor]) -> Any:
        def fixed(operation: tf.Operation, inputs: list[tf.Tensor]) -> tf.Tensor | None:
            if operation.type in STATELESS_DRAWS and not _comes_from_a_variable(inputs[1:3]):
                return None
            kind, dtype = (STATEFUL_DRAWS | STATELESS_DRAWS)[operation.type], operation.outputs[0].dtype
            self._count.assign_add(tf.reduce_prod(tf.cast(inputs[0], tf.int64)))
            if kind != "integer":
                return tf.fill(inputs[0], tf.constant(_fixed_float(kind), dtype))
            low, high = inputs[-2:]
            return tf.fill(inputs[0], low + tf.cast(FIXED_UNIFORM * tf.cast(high - low, tf.float64), dtype))

        return replay.replayed(concrete, captures, self.types, fixed)

    def run(self, edited: Any, arguments: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        self._count.assign(0)
        outputs = edited(*arguments)
        self._drawn.count += int(self._count)
        return outputs


_current: contextvars.ContextVar[_Fixer | None] = contextvars.ContextVar("fixer", default=None)


@contextlib.contextmanager
def fixing_draws(handle: TensorFlowHandle) -> Iterator[Drawn]:
    with contextlib.ExitStack() as stack:
        # Each layer of a chain enters this at once. The first counts for all of them.
        fixer, drawn = _current.get(), Drawn()
        if fixer is None:
            fixer = _Fixer()
            drawn = fixer.drawn
            stack.callback(_current.reset, _current.set(fixer))
            stack.enter_context(intercepting_draws(fixer.draw))
            stack.enter_context(intercepting_functions(fixer.call))
            stack.enter_context(watching_operations(fixer.follow))
        for generator in (handle.generator, *handle.parts().generators.values()):
            resource = state_of(generator).handle
            fixer.seeds[id(resource)] = resource
        stack.callback(setattr, handle, "traces_passes", handle.traces_passes)
        stack.callback(setattr, handle, "redrawing", handle.redrawing)
        handle.traces_passes = False
        handle.redrawing = _FixedSavedDraws(fixer.drawn)
        yield drawn
