"""One call of a guest from a host that runs eagerly, as an operation on that host's arrays."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from .._kernel.arrays import Portable, is_differentiable, on_cpu
from .._kernel.contract import Spec, Wanted
from .._kernel.convert import export
from .._kernel.tree import Structure
from ._call import Gradients
from ._guest import Guest


class HostGenerator(Protocol):
    """A host's global random generator, which a guest that draws nothing must leave untouched."""

    def next_seed(self) -> int:
        """Return a seed that the generator's state decides, without moving the generator."""

    def use_up_seed(self) -> None:
        """Move the generator on."""


class EagerCall:
    """One call of a guest, as an operation for which the host defines a custom gradient.

    The host gives `operands` to that operation, whose two passes are `forward` and `backward`. It then
    gives the operation's results to `nest`. All arrays are the host's.

    Args:
        guest: The guest, linked to the host's variables.
        args: The arguments of the layer's call.
        kwargs: Its keyword arguments.
        weights: The host's array for each weight, by name.
        train: Training mode.
        generator: Where a training pass takes its seed from.
        seed: In place of `generator`, as for `Guest.forward`.
        device: Where the results must be. None leaves each where the guest made it.

    Attributes:
        operands: The arrays among the arguments, followed by the weights.
        structure: What the arguments' arrays are nested in.
        input_count: How many of them there are.
        names: The names of the operands that follow them.
        specs: After `forward`, the spec of each operand that gets a gradient, and None for the others.
    """

    def __init__(
        self,
        guest: Guest,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        weights: Mapping[str, Any],
        *,
        train: bool,
        generator: HostGenerator | None = None,
        seed: int | Callable[[], int] | None = None,
        device: str | None = None,
    ) -> None:
        inputs, self.structure = guest.flatten(args, kwargs)
        self.guest = guest
        self.train = train
        self.device = device
        self.operands = [*inputs, *weights.values()]
        self.input_count = len(inputs)
        self.specs: list[Spec | None] = []
        self.names = list(weights)
        self._generator = generator
        self._seed = seed

    def forward(
        self, operands: Sequence[Any], needs_gradient: Sequence[bool], *, record: bool = True
    ) -> list[Any]:
        """Run the guest, and return those of its outputs that can have a gradient, as private arrays.

        Args:
            operands: The values of `operands`, without whatever the host traces them with. A linked guest
                reads its weights from the host's variables, and not from here.
            needs_gradient: For each, whether the host may ask for its gradient. Integers never get one.
            record: False if it is unlikely to ask, so that a replay is cheaper than residuals.
        """
        count = self.input_count
        asked = [x for x, is_needed in zip(operands, needs_gradient, strict=True) if is_needed]
        found = iter(self.specs_of(asked))
        specs = [next(found) if is_needed else None for is_needed in needs_gradient]
        self.specs = [spec if spec and is_differentiable(spec.dtype) else None for spec in specs]
        flags = [spec is not None for spec in self.specs]
        wanted = Wanted(tuple(flags[:count]), weights=any(flags[count:])) if any(flags) else None

        self._inputs = operands[:count]
        portable, self._output_structure = self._run(operands, wanted, record=record)
        outputs = self.adopt_outputs(portable)
        # The others are not kept, since they may refer to this call through the host's graph.
        self._whole_outputs = {
            position: outputs[position]
            for position, y in enumerate(portable)
            if not is_differentiable(y.dtype)
        }
        self._output_shapes = [y.shape for y in portable]
        return self._without_whole_outputs(outputs)

    def nest(self, outputs: Sequence[Any]) -> Any:
        """Return the guest's output around the operation's results, with its integers and other values.

        With `add_losses=False`, that is the pair `(output, losses)`.
        """
        return self._output_structure.unflatten(self._among_all_outputs(outputs, self._whole_outputs))

    def match(self, dY: Any) -> list[Any]:
        """Return what `backward` takes, for a gradient that is nested like the output."""
        return self._without_whole_outputs(self._output_structure.match(dY, "dY"))

    def backward(self, grads: Sequence[Any]) -> list[Any]:
        """Return a private gradient for each operand, or None where it has none.

        These are first derivatives only, so the host must refuse to differentiate them. Complex ones follow
        torch's convention. A second `backward` replays the forward pass.

        Args:
            grads: An array or None for each of `forward`'s results.
        """
        if not any(self.specs):  # nothing has been recorded
            return [None] * len(self.specs)
        all_grads = self._among_all_outputs(grads, dict.fromkeys(self._whole_outputs))
        for position, (grad, shape) in enumerate(zip(all_grads, self._output_shapes, strict=True)):
            # A host without 0-d arrays gives it an axis.
            if grad is not None and not shape and (exported := export([grad])[0]).shape == (1,):
                all_grads[position] = on_cpu(exported).reshape(())
        of_inputs, of_weights = self._gradients(all_grads)

        positions, portable, dtypes = [], [], []
        found = [*of_inputs, *map(of_weights.get, self.names)]
        for position, (grad, spec) in enumerate(zip(found, self.specs, strict=True)):
            if grad is not None and spec is not None:
                positions.append(position)
                portable.append(self._fitted(grad, spec.shape))
                dtypes.append(spec.dtype)
        adopted = dict(zip(positions, self.guest.adopt(portable, self.device, dtypes), strict=True))
        return [adopted.get(position) for position in range(len(found))]

    def specs_of(self, operands: Sequence[Any]) -> list[Spec]:
        """Return the shapes and dtypes of these operands' gradients. A subclass may know a quicker way."""
        return [Spec(array.shape, array.dtype) for array in export(operands)]

    def adopt_outputs(self, outputs: Sequence[Portable]) -> list[Any]:
        """Return the guest's outputs as the host's. A host without 0-d arrays gives those an axis first."""
        return self.guest.adopt(outputs, self.device)

    def _run(
        self, operands: Sequence[Any], wanted: Wanted | None, *, record: bool
    ) -> tuple[Sequence[Portable], Structure]:
        guest, seed = self.guest, self._seed
        # A guest in the host's own framework draws from the generator by itself.
        is_foreign = any(layer.framework.name != guest.host for _, layer in guest.layers)
        generator = self._generator if self.train and is_foreign else None
        if generator is not None:
            seed = generator.next_seed()
        outputs, self._call = guest.forward(
            self._inputs, self.structure, self.train, wanted, record=record, seed=seed, foreign_only=True
        )
        if generator is not None and self._call.drew_foreign_numbers():
            generator.use_up_seed()
        return outputs, self._call.output_structure

    def _gradients(self, grads: Sequence[Any]) -> Gradients:
        return self._call.backward(grads, self._inputs)

    def _fitted(self, grad: Portable, shape: Any) -> Portable:
        if not grad.shape and shape == (1,):
            grad = on_cpu(grad).reshape(1)
        return self.guest.check_gradient(grad, shape)

    def _without_whole_outputs(self, values: Sequence[Any]) -> list[Any]:
        return [value for position, value in enumerate(values) if position not in self._whole_outputs]

    def _among_all_outputs(self, values: Sequence[Any], whole: Mapping[int, Any]) -> list[Any]:
        """Undo `_without_whole_outputs`, with these values for the integer and boolean outputs."""
        merged = list(values)
        for position, value in whole.items():
            merged.insert(position, value)
        return merged
