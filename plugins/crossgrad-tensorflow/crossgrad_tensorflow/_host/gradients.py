"""Tells TensorFlow every derivative of results that were computed outside it."""

import dataclasses
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NoReturn

import numpy as np
import tensorflow as tf

from crossgrad import NotSupportedError
from crossgrad.embedding import Guest, GuestFunction

from .._arrays import is_differentiable, to_numpy_dtype
from .._compat.hosting import has_tangents, is_watched, stop_recording, suspending_accumulators
from .._compat.tensors import cpu_tensor, static_shape
from .attaching import Rule, with_rules, with_rules_for_those_used
from .callbacks import Tensors, callback, holding, spread

# Takes a gradient for each result and returns one for each operand. None stands for no gradient.
Backward = Callable[[list[Any]], list[Any]]


@dataclasses.dataclass
class Operation:
    """A function of the guest on some operands. Each of its derivatives is another such operation.

    Attributes:
        guest: The guest.
        function: The function.
        operands: Its operands.
        able: For each of them, whether the guest gives a derivative with respect to it.
    """

    guest: Guest
    function: GuestFunction
    operands: Tensors
    able: Sequence[bool]

    def attach(self, results: list[Any], first_order: Backward | None = None) -> list[Any]:
        """Return the finished results with their derivatives.

        Args:
            results: A tensor or None for each result.
            first_order: A quicker way to the gradients than through the function.
        """
        flags = [y is not None and is_differentiable(y) for y in results]
        is_eager, is_pushed = tf.executing_eagerly(), has_tangents(self.operands)
        if not any(flags) or (is_eager and not is_pushed and not is_watched(self.operands)):
            return results
        # A graph may be differentiated later, with respect to anything.
        watched = [not is_eager or is_watched([x]) for x in self.operands]
        sources = [position for position, able in enumerate(self.able) if able and watched[position]]

        def gradient(*grads: Any) -> list[Any]:
            dense = [None if grad is None else tf.convert_to_tensor(grad) for grad in grads]
            return self._gradients(sources, spread(dense, flags), first_order)

        differentiable = list(compress(results, flags))
        push = self._forward_rule(differentiable, flags) if is_pushed else None
        may_be_unused = len(differentiable) > 1 and is_watched(self.operands)
        record = with_rules_for_those_used if may_be_unused else with_rules
        attached = record(differentiable, self.operands, gradient, push)
        rest = iter(attached)
        return [next(rest) if flag else y for y, flag in zip(results, flags, strict=True)]

    def _forward_rule(self, results: Tensors, flags: list[bool]) -> Rule:
        """TensorFlow would make the forward derivative of two backward passes, and in a graph not at all."""
        sources = [position for position, x in enumerate(self.operands) if has_tangents([x])]
        if not all(self.able[source] for source in sources):
            raise NotSupportedError(
                f"a variable of the embedded {self.guest.name!r} has a tangent, and is frozen or is state, "
                "so the guest gives no derivative for it. Unfreeze it, or leave it out of the accumulator."
            )
        function = self.function.forward(sources, list(compress(range(len(flags)), flags)))
        function.require_supported()

        def push(*tangents: Any) -> Tensors:
            forward = self._then(function, [tf.convert_to_tensor(tangents[source]) for source in sources])
            found = forward.attach(forward.evaluate(like=results))
            return [tf.zeros_like(y) if t is None else t for t, y in zip(found, results, strict=True)]

        return push

    def _then(self, function: GuestFunction, added: Tensors) -> "Operation":
        operands = [*self.operands, *added]
        if not tf.executing_eagerly():
            # A function's gradient is a graph of its own, and the next order can reach only its tensors.
            operands = list(map(tf.identity, operands))
        return Operation(self.guest, function, operands, [*self.able, *[True] * len(added)])

    def gradients_at(self, operands: Tensors, grads: Sequence[Any]) -> list[Any]:
        """Return the gradients of the same function on other operands, in a graph."""
        dense = [None if grad is None else tf.convert_to_tensor(grad) for grad in grads]
        given = [grad if grad is not None and is_differentiable(grad) else None for grad in dense]
        sources = list(compress(range(len(operands)), self.able))
        return dataclasses.replace(self, operands=operands)._gradients(sources, given, None)

    def backward_callback(
        self,
        run: Callable[..., Tensors],
        grads: list[Any],
        asked: Sequence[bool],
        may_assign: Sequence[Any] = (),
    ) -> list[Any]:
        """Add a quicker backward pass to the graph, for the operands that `asked` flags.

        `run` takes the operands, and then the gradients that are not None.
        """
        targets = [position for position, grad in enumerate(grads) if grad is not None]
        function = self.function.reverse(list(compress(range(len(asked)), asked)), targets)
        backward = self._then(function, [grads[target] for target in targets])
        results = callback(
            self.guest,
            run,
            backward.operands,
            like=list(compress(self.operands, asked)),
            gradient=lambda operands, _, grads: backward.gradients_at(operands, grads),
            may_assign=may_assign,
        )
        return spread(results, asked)

    def _gradients(self, sources: list[int], grads: list[Any], first_order: Backward | None) -> list[Any]:
        targets = [position for position, grad in enumerate(grads) if grad is not None]
        found: dict[int, Any] = {}
        if sources and targets:
            backward = self._then(self.function.reverse(sources, targets), [grads[i] for i in targets])
            if first_order is None:
                results = backward.evaluate(like=[self.operands[source] for source in sources])
            else:
                results = list(map(first_order(grads).__getitem__, sources))
            found = dict(zip(sources, backward.attach(results), strict=True))
        return [found.get(position) for position in range(len(self.operands))]

    def evaluate(self, like: Tensors) -> list[Any]:
        """Return results with the shapes and dtypes of these tensors. Only eagerly can one be None."""

        def run(*operands: tf.Tensor) -> list[Any]:
            results = self.function(operands)
            flags = [result is not None for result in results]
            dtypes = [to_numpy_dtype(x.dtype) for x in compress(like, flags)]
            return spread(self.guest.adopt([y for y in results if y is not None], None, dtypes), flags)

        if tf.executing_eagerly():
            # No tape records while an accumulator waits for a tangent, and the guest may need its own.
            with stop_recording(), suspending_accumulators(), holding(self.guest):
                return run(*self.operands)
        try:
            self.function.require_supported()
        except NotSupportedError as error:
            return _failing_if_run(error, like)

        count = len(self.operands)
        # The graph passes in only those shapes that it does not know yet, since each operand takes time.
        is_open = [not x.shape.is_fully_defined() for x in like]
        specs = [(static_shape(x), to_numpy_dtype(x.dtype)) for x in like]

        def run_filled(*tensors: tf.Tensor) -> Tensors:
            results = run(*tensors[:count])
            given_shapes = spread([shape.numpy() for shape in tensors[count:]], is_open)
            for position, (shape, dtype) in enumerate(specs):
                if results[position] is None:
                    zeros = np.zeros(given_shapes[position] if is_open[position] else shape, dtype)
                    results[position] = cpu_tensor(zeros, like[position].dtype)
            return results

        def gradient(tensors: Tensors, _: Tensors, grads: list[Any]) -> list[Any]:
            return [*self.gradients_at(tensors[:count], grads), *[None] * sum(is_open)]

        operands = [*self.operands, *map(tf.shape, compress(like, is_open))]
        return callback(self.guest, run_filled, operands, like=like, gradient=gradient)


def _failing_if_run(error: NotSupportedError, like: Tensors) -> Tensors:
    """Under a persistent tape TensorFlow traces higher orders just in case, so they cannot be refused yet."""

    def refuse() -> NoReturn:
        raise error

    failure = tf.numpy_function(refuse, [], tf.float32, stateful=False)
    failure.set_shape(())
    return [tf.zeros_like(x) + tf.cast(failure, x.dtype) for x in like]
