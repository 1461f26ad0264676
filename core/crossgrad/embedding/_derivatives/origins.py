"""The pass that a derivative belongs to, and how it runs again with the same variables and draws."""

from __future__ import annotations

import abc
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from ..._kernel.arrays import NDArray, Portable, on_cpu
from ..._kernel.contract import Spec
from ..._kernel.errors import NotSupportedError
from ..._kernel.tree import Structure
from ..._training.derivative import Derivative, Mapped, Outcome, Reverse, Step, mapped_axes
from ..._training.snapshots import RandomSnapshot, differing
from .._call import Call, Gradients
from .._guest import Guest
from .._site import NO_TOKEN, Site
from .._values import by_layer
from .._witness import WITNESS_SIZE, require_same_pass, witness_of
from .boxes import first_along
from .hook import Results
from .nodes import is_coarse
from .operands import as_operand
from .whole_model import WholeModel

# A site's token, and then a witness if the pass was mapped and so has no token.
_RECEIPT_SIZE = 1 + WITNESS_SIZE
RECEIPT = Spec((_RECEIPT_SIZE,), np.dtype(np.int32))


class Origin(abc.ABC):
    """A pass whose operands start with its inputs, and then the variables in `names`.

    Attributes:
        linked_positions: The operands that stand for variables which the model holds itself.
    """

    linked_positions = range(0)

    def __init__(self, guest: Guest, structure: Structure, train: bool, names: Sequence[str]) -> None:
        self.guest = guest
        self._structure = structure
        self._train = train
        self._names = tuple(names)
        self._input_count = len(structure.paths())

    def kind_of(self, steps: tuple[Step, ...]) -> Hashable:
        """Return a key for what is likely to decide whether these steps can be vectorised."""
        return steps, self._train, self._input_count

    def run(self, arrays: Sequence[Portable]) -> list[Any]:
        """Run the forward pass itself."""
        raise NotSupportedError("a call has already run. Only its derivatives can be evaluated.")

    def release(self) -> None:  # noqa: B027
        """Free the residuals. A site decides that by itself."""

    def gradients(
        self, operands: Sequence[Portable], grads: Mapping[int, Portable], sources: Sequence[int]
    ) -> list[Any]:
        """Return a gradient or None for each operand in `sources`, given those of some outputs."""
        inputs_only = all(source < self._input_count for source in sources)
        of_inputs, of_weights = self._backward(operands, grads, inputs_only=inputs_only)
        found = [*of_inputs, *map(of_weights.get, self._names)]
        return [found[source] for source in sources]

    @abc.abstractmethod
    def _backward(
        self, operands: Sequence[Portable], grads: Mapping[int, Portable], *, inputs_only: bool
    ) -> Gradients:
        """Run the ordinary backward pass."""

    @abc.abstractmethod
    def derive(self, steps: tuple[Step, ...], arrays: Sequence[NDArray]) -> Results:
        """Have the guest's frameworks take the steps."""

    def _derivative(self, steps: tuple[Step, ...]) -> Derivative:
        is_backward = any(isinstance(step, Reverse) for step in steps)
        losses = self.guest.own_losses.in_derivative(train=self._train, is_backward=is_backward)
        return Derivative(steps, self._input_count, self._names, losses)

    def _evaluate(self, derivative: Derivative, arrays: Sequence[NDArray]) -> tuple[Results, Outcome]:
        guest = self.guest
        model = WholeModel(guest.internals, self._structure, derivative, host=guest.host, train=self._train)
        return model.evaluate(arrays)

    def _check(self, expected: NDArray | None, outcome: Outcome) -> None:
        if expected is not None:
            coarse = is_coarse(self.guest.layers.prefixes, outcome.outputs)
            require_same_pass(self.guest.name, expected, witness_of(outcome.outputs), is_coarse=coarse)


class CallOrigin(Origin):
    """A pass that an eager host has run. With `live`, it uses the model's variables and not the operands."""

    def __init__(self, guest: Guest, call: Call, names: Sequence[str], *, live: bool) -> None:
        super().__init__(guest, call.structure, call.train, names)
        self._call = call
        self._live = live
        if live:
            self.linked_positions = range(self._input_count, self._input_count + len(names))
        call.is_differentiated = True

    def release(self) -> None:
        self._call.release()

    def _values(self, arrays: Sequence[Portable]) -> dict[str, Portable] | None:
        return None if self._live else dict(zip(self._names, arrays[self._input_count :], strict=False))

    def _backward(
        self, operands: Sequence[Portable], grads: Mapping[int, Portable], *, inputs_only: bool
    ) -> Gradients:
        dY = [grads.get(position) for position, _ in enumerate(self._call.output_structure.paths())]
        inputs, values = operands[: self._input_count], self._values(operands)
        return self._call.backward(dY, inputs, values, will_repeat=True, inputs_only=inputs_only)

    def derive(self, steps: tuple[Step, ...], arrays: Sequence[NDArray]) -> Results:
        derivative = self._derivative(steps)
        results, outcome = self._call.again(lambda: self._evaluate(derivative, arrays), self._values(arrays))
        self._check(self._call.witness(), outcome)
        return results


class SiteOrigin(Origin):
    """A site's pass. A seed follows the variables, and in a derivative the pass's receipt follows that."""

    def __init__(self, site: Site, variables: Mapping[str, Spec], seed_of: Callable[[NDArray], int]) -> None:
        super().__init__(site.guest, site.structure, site.train, list(variables))
        self._site = site
        self._specs = variables
        self._seed_of = seed_of
        self._seed_at = self._input_count + len(variables)

    def _unpack(self, arrays: Sequence[Portable]) -> tuple[list[Any], dict[str, Any], int | None]:
        """Return one example's inputs, variables and seed."""
        named = zip(self._specs.items(), arrays[self._input_count :], strict=False)
        layers = self.guest.layers
        values = {name: as_operand(value, layers, spec.dtype) for (name, spec), value in named}
        seed = self._seed_of(on_cpu(arrays[self._seed_at])) if self._train else None
        return [as_operand(x, layers) for x in arrays[: self._input_count]], values, seed

    def run(self, arrays: Sequence[Portable]) -> list[Any]:
        site, drew_before = self._site, self._site.drew_foreign_numbers
        receipt = np.zeros(_RECEIPT_SIZE, np.int32)
        receipt[0], outputs, variables = site.forward(*self._unpack(arrays), on_devices=True)
        site.drew_foreign_numbers |= drew_before  # in a loop, any example counts
        return [*outputs, *variables.values(), receipt]

    def _backward(
        self, operands: Sequence[Portable], grads: Mapping[int, Portable], *, inputs_only: bool
    ) -> Gradients:
        given = {position: as_operand(grad, self.guest.layers) for position, grad in grads.items()}
        dY = [given.get(position) for position, _ in enumerate(self._site.output_structure.paths())]
        token = int(on_cpu(operands[-1]).flat[0])
        return self._site.backward(
            token, dY, *self._unpack(operands), on_devices=True, inputs_only=inputs_only
        )

    def derive(self, steps: tuple[Step, ...], arrays: Sequence[NDArray]) -> Results:
        derivative = self._derivative(steps)
        count = self._seed_at + (2 if derivative.order else 1)
        first = [first_along(x, mapped_axes(steps, position)) for position, x in enumerate(arrays[:count])]
        _, values, seed = self._unpack(first)
        # The guest's framework only carries these two along, and may lack their dtypes.
        operands = list(arrays)
        for position in range(self._seed_at, count):
            operands[position] = np.zeros(arrays[position].shape, np.int32)
        if not derivative.order:
            return self._run_mapped(derivative, operands, values, seed)
        receipt = first[-1].reshape(-1)
        call = self._site.call_for(int(receipt[0]), seed)
        results, outcome = call.again(lambda: self._evaluate_alike(derivative, operands), values)
        self._check(receipt[1:].view(np.float32) if receipt[0] == NO_TOKEN else call.witness(), outcome)
        return results

    def _evaluate_alike(self, derivative: Derivative, arrays: Sequence[NDArray]) -> tuple[Results, Outcome]:
        """One call gives all the examples the same draws, which is right only if they share a seed."""
        if not derivative.is_mapped or (self._train and not mapped_axes(derivative.steps, self._seed_at)):
            return self._evaluate(derivative, arrays)
        before = RandomSnapshot(self.guest.layers.prefixes)
        evaluated = self._evaluate(derivative, arrays)
        if before.has_moved():
            raise NotSupportedError("each example needs random draws of its own")
        return evaluated

    def _run_mapped(
        self, derivative: Derivative, arrays: Sequence[NDArray], values: dict[str, NDArray], seed: int | None
    ) -> Results:
        """Do in one call what `run` would for each example, unless they would move variables apart."""
        guest, site = self.guest, self._site
        state_names = guest.layers.index().state.keys()
        if self._train and (site.expects_writes or state_names & set(derivative.mapped_names)):
            raise NotSupportedError("each example may need new variables of its own")
        weights = by_layer(guest.layers, {name: values[name] for name in values.keys() - state_names})

        def evaluate() -> tuple[Results, Outcome, dict[str, NDArray]]:
            results, outcome = self._evaluate_alike(derivative, arrays)
            if self._train and any(differing(layer, own) for layer, own in weights.items()):
                raise NotSupportedError("it writes to its weights")
            return results, outcome, guest.state() if self._train else {}

        call = site.call_for(NO_TOKEN, seed)
        results, outcome, state = call.again(evaluate, values)
        examples = _examples_of(derivative.steps, [array.shape for array in arrays])
        outputs: list[Any] = results[: len(outcome.outputs)]
        receipt = np.full((*examples, _RECEIPT_SIZE), NO_TOKEN, np.int32)
        receipt[..., 1:] = witness_of(outputs, examples).view(np.int32)
        for loss, spec in zip(results[len(outputs) :], guest.own_losses.specs(), strict=True):
            outputs.append(np.zeros(examples, spec.dtype) if loss is None else loss.astype(spec.dtype))
        call.output_structure = guest.own_losses.structure(outcome.structure)
        site.note_pass(call, [first_along(y, len(examples)) for y in outputs], state)
        return [*outputs, *(np.broadcast_to(x, (*examples, *x.shape)) for x in state.values()), receipt]


def _examples_of(steps: Sequence[Step], shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    """Return the axes that mapped steps put first in each result, given the operands' shapes."""
    remaining, lengths = list(shapes), []
    for step in reversed(steps):
        assert isinstance(step, Mapped)
        lengths.append(remaining[step.sources[0]][0])
        for source in step.sources:
            remaining[source] = remaining[source][1:]
    return tuple(lengths)
