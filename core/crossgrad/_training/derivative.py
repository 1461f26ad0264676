"""Any derivative of a pass, as a list of steps that each turn a function of arrays into another.

A backward pass is a function of the inputs, the weights and the outputs' gradients, so it can take a further
step like any other function. The same steps serve every order, and every framework that has `Transforms`.
"""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from .._kernel.errors import NotSupportedError
from .._kernel.tree import Structure

# Returns its results, and further arrays that only come along and are not differentiated.
Function = Callable[[Sequence[Any]], tuple[list[Any], list[Any]]]
Pullback = Callable[[Sequence[Any]], list[Any]]


@dataclasses.dataclass(frozen=True)
class Reverse:
    """Also takes a gradient for each result in `targets`, and gives one for each operand in `sources`."""

    sources: tuple[int, ...]
    targets: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Forward:
    """Also takes a tangent for each operand in `sources`, and gives one for each result in `targets`."""

    sources: tuple[int, ...]
    targets: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Mapped:
    """The operands in `sources` have a new first axis, and so has every result."""

    sources: tuple[int, ...]


Step = Reverse | Forward | Mapped


class Transforms(abc.ABC):
    """A framework's differentiation and vectorisation, for the `derive` hook. They must nest.

    Each takes a function from a list of arrays to two lists: its results, and extra arrays to hand back.
    """

    @abc.abstractmethod
    def vjp(self, function: Function, primals: Sequence[Any]) -> tuple[list[Any], Pullback, list[Any]]:
        """Return the results, their pullback and the extra arrays.

        The pullback is called at most once, with a gradient for each result, which may need a cast to its
        dtype. It returns a gradient or None for each primal. Complex ones follow torch's convention.
        """

    @abc.abstractmethod
    def vmap(self, function: Function, arrays: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """Map the function over the arrays' first axis. Raise if that fails, and the core will loop."""

    def zeros_like(self, array: Any) -> Any:
        """Return new zeros with the array's shape, dtype and device. Only `transpose` needs this."""
        raise NotSupportedError("its plugin's `Transforms` have neither `jvp` nor `zeros_like`")

    def jvp(
        self, function: Function, primals: Sequence[Any], tangents: Sequence[Any]
    ) -> tuple[list[Any], list[Any]]:
        """Return a tangent or None for each result, and the extra arrays.

        By default it is made of two backward passes.
        """
        results, pull_back, extras = self.vjp(function, primals)
        return self.transpose(pull_back, results, tangents), extras

    def transpose(self, pull_back: Pullback, results: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
        """Return the results' tangents. A pullback is linear, so its own pullback gives them."""
        zeros = [self.zeros_like(result) for result in results]
        return _pull_through(self, lambda grads: (pull_back(grads), []), zeros, tangents)[0]


class _Present:
    """Calls a function and leaves out the results that are None, which most transforms refuse."""

    def __init__(self, function: Function) -> None:
        self._function = function

    def __call__(self, arrays: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        results, extras = self._function(arrays)
        self._flags = [result is not None for result in results]
        return self.select(results), extras

    def select(self, values: Sequence[Any]) -> list[Any]:
        return [value for value, flag in zip(values, self._flags, strict=True) if flag]

    def spread(self, values: Sequence[Any]) -> list[Any]:
        rest = iter(values)
        return [next(rest) if flag else None for flag in self._flags]


def _pull_through(
    transforms: Transforms, function: Function, primals: Sequence[Any], grads: Sequence[Any]
) -> tuple[list[Any], list[Any]]:
    present = _Present(function)
    results, pull_back, extras = transforms.vjp(present, primals)
    return pull_back(present.select(grads)) if results else [None] * len(primals), extras


def _take_step(function: Function, step: Step, transforms: Transforms) -> Function:
    def stepped(arrays: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        count = len(arrays) - added_operands(step)
        operands, added = arrays[:count], arrays[count:]
        sources = [operands[position] for position in step.sources]

        def of_sources(values: Sequence[Any]) -> tuple[list[Any], list[Any]]:
            replaced = dict(zip(step.sources, values, strict=True))
            results, extras = function([replaced.get(position, x) for position, x in enumerate(operands)])
            return results if isinstance(step, Mapped) else [results[i] for i in step.targets], extras

        if isinstance(step, Reverse):
            return _pull_through(transforms, of_sources, sources, added)
        present = _Present(of_sources)
        if isinstance(step, Forward):
            results, extras = transforms.jvp(present, sources, added)
            return present.spread(results), extras
        results, extras = transforms.vmap(present, sources)
        return present.spread(results), [extra[0] for extra in extras]

    return stepped


def compose(function: Function, steps: Sequence[Step], transforms: Transforms) -> Function:
    """Return the function after these steps. Its extra arrays are those of the first example."""
    for step in steps:
        function = _take_step(function, step, transforms)
    return function


def added_operands(step: Step) -> int:
    """Return how many more operands a function takes after the step."""
    if isinstance(step, Mapped):
        return 0
    return len(step.targets if isinstance(step, Reverse) else step.sources)


def mapped_axes(steps: Sequence[Step], position: int) -> int:
    """Return how many axes the steps put before those of one of the pass's own operands."""
    return sum(isinstance(step, Mapped) and position in step.sources for step in steps)


class Outcome(NamedTuple):
    """What one run of a model gives inside the `derive` hook.

    Attributes:
        outputs: The output's arrays.
        structure: What they are nested in.
        loss: The sum of the model's own losses, or None.
        extras: Any arrays that the plugin needs outside the transforms, such as new state.
    """

    outputs: list[Any]
    structure: Structure
    loss: Any = None
    extras: Sequence[Any] = ()


@dataclasses.dataclass(frozen=True)
class Derivative:
    """What the `derive` hook is asked for. It is hashable, so it can key a cache of compiled functions.

    Its operands are the inputs, then the variables in `names`, and then what only the steps use.

    Attributes:
        steps: The steps, innermost first.
        input_count: How many inputs there are.
        names: The names of some weights and state.
        losses: What to do with the model's own losses. `apply` sees to it.
    """

    steps: tuple[Step, ...]
    input_count: int
    names: tuple[str, ...]
    losses: Literal["ignore", "return", "refuse"] = "ignore"

    @property
    def is_mapped(self) -> bool:
        """Whether it needs `Transforms.vmap`."""
        return any(isinstance(step, Mapped) for step in self.steps)

    @property
    def order(self) -> int:
        """How many times it differentiates. At 0 it only maps the forward pass."""
        return sum(not isinstance(step, Mapped) for step in self.steps)

    @property
    def is_plain_gradient(self) -> bool:
        """Whether it is at most one backward pass, perhaps mapped, and so differentiates no backward pass."""
        return self.order <= 1 and not any(isinstance(step, Forward) for step in self.steps)

    @property
    def mapped_names(self) -> list[str]:
        """The variables whose operands have a value for each example."""
        numbered = enumerate(self.names, self.input_count) if self.is_mapped else ()
        return [name for position, name in numbered if mapped_axes(self.steps, position)]

    def apply(
        self,
        run: Callable[[list[Any], dict[str, Any]], Outcome],
        transforms: Transforms,
        arrays: Sequence[Any],
    ) -> tuple[list[Any], Outcome]:
        """Return what `derive` must: the results, and the outcome of the first example.

        Args:
            run: Runs the model on its inputs and on the variables in `names`. It is called once.
            transforms: The framework's transforms.
            arrays: The operands.
        """
        inner: Outcome

        def flat(operands: Sequence[Any]) -> tuple[list[Any], list[Any]]:
            nonlocal inner
            variables = dict(zip(self.names, operands[self.input_count :], strict=False))
            inner = run(list(operands[: self.input_count]), variables)
            if self.losses == "refuse" and inner.loss is not None:
                raise NotSupportedError(
                    "it has losses of its own, which a backward pass adds to the gradients unseen. Pass "
                    "add_losses=False to cg.embed, and add layer.losses to your loss."
                )
            results = [*inner.outputs, inner.loss] if self.losses == "return" else inner.outputs
            return results, [*inner.outputs, *inner.extras]

        results, extras = compose(flat, self.steps, transforms)(arrays)
        count = len(inner.outputs)
        return results, Outcome(extras[:count], inner.structure, extras=extras[count:])
