"""One call of a guest: its forward pass as a JAX operation."""

import contextlib
import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Self

import jax

from crossgrad.embedding import Guest, GuestFunction, Site, Spec
from crossgrad.plugin import Portable, Structure, Wanted

from .primitive import Differentiable, Operation
from .recomputation import in_checkpoint, refusing_draws


class GuestCall:
    """A call whose operands are the inputs, the weights, the state and the key's data.

    Args:
        guest: The guest.
        weights: The specs of its weights.
        state: The specs of its state.
        inputs: The specs of the input arrays.
        structure: What they are nested in.
        train: Training mode.
        constrained: The weights that get their constraints before the pass.

    Attributes:
        returned: The names of the variables that follow the outputs among the results.
        is_traced: Whether JAX has asked for the results' shapes, which every later run must then have.
    """

    def __init__(
        self,
        guest: Guest,
        weights: Mapping[str, Spec],
        state: Mapping[str, Spec],
        inputs: Sequence[Spec],
        structure: Structure,
        *,
        train: bool,
        constrained: Collection[str],
    ) -> None:
        self.guest = guest
        self.weights = weights
        self.state = state
        self.variables = {**weights, **state}
        self.input_specs = inputs
        self.structure = structure
        self.train = train
        self.constrained = constrained
        self.output_structure: Structure | None = None
        self.returned: list[str] = []
        self.is_traced = False
        self.must_not_draw = not train and in_checkpoint()

    def apply(self, operands: Sequence[Any]) -> tuple[Any, dict[str, jax.Array]]:
        """Return the nested output and the new variables."""
        *results, _ = self.new_pass(wanted=None).bind(operands)
        assert self.output_structure is not None
        count = len(results) - len(self.returned)
        variables = dict(zip(self.returned, results[count:], strict=True))
        return self.output_structure.unflatten(results[:count]), variables

    def new_pass(self, wanted: Wanted | None) -> "_Pass":
        site = Site(self.guest, self.input_specs, self.structure, self.train, restore=True)
        site.constrained, site.wanted = self.constrained, wanted
        function = GuestFunction.of_site(
            site, self.variables, seed_of=lambda key: int.from_bytes(key.tobytes())
        )
        operation = _Pass(function, specs=(), constants=(), call=self, site=site)
        if self.is_traced:  # JAX may differentiate a traced call on real values, and expects the same results
            operation.result_specs()
        return operation

    def constants(self) -> set[int]:
        """Return the positions of the variables that get no gradient."""
        # The user may have frozen or joined weights in the native object since it was embedded.
        self.guest.require_separate_weights()
        trained = self.weights.keys() - self.guest.frozen
        return {i for i, name in enumerate(self.variables, len(self.input_specs)) if name not in trained}


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _Pass(Operation):
    """The forward pass. It gives the outputs, the variables in `call.returned` and a receipt.

    Attributes:
        mappings: The operands that each `vmap` maps, innermost first.
    """

    call: GuestCall
    site: Site
    mappings: tuple[Sequence[int], ...] = ()

    def result_specs(self) -> list[Spec]:
        call, site = self.call, self.site
        call.returned = [*(call.state if call.train else ()), *site.written]
        specs = [*site.outputs, *(call.variables[name] for name in call.returned), GuestFunction.RECEIPT]
        call.output_structure, call.is_traced = site.output_structure, True
        return [Spec((*self.examples, *spec.shape), spec.dtype) for spec in specs]

    def __call__(self, arrays: Sequence[Portable]) -> Sequence[Portable | None]:
        call, site = self.call, self.site
        watched = refusing_draws(call.guest) if call.must_not_draw else contextlib.nullcontext()
        with call.guest.lock, watched:
            results = self.function.on_devices(arrays)
            call.returned, call.output_structure = site.returned, site.output_structure
        return results

    def mapped(self, sources: Sequence[int], size: int) -> Self:
        self.result_specs()  # all the examples must give the same results
        return dataclasses.replace(super().mapped(sources, size), mappings=(*self.mappings, sources))

    def for_derivatives(self, sources: Sequence[int], operands: Sequence[Any]) -> Differentiable:
        call, recording = self.call, self
        constants = call.constants()
        if trained := set(sources) - constants:
            recording = self._recording(trained)
        results = recording.bind(operands)
        function = recording.function.with_receipt(len(operands))
        count = len(results) - len(call.returned) - 1
        return Differentiable(Operation(function, (), constants), [*operands, results[-1]], results, count)

    def _recording(self, sources: set[int]) -> "_Pass":
        """Return this pass as one that keeps residuals for these operands' gradients."""
        count, before = len(self.call.input_specs), self.site.wanted
        inputs = [
            position in sources or bool(before and before.inputs[position]) for position in range(count)
        ]
        wanted = Wanted(tuple(inputs), weights=max(sources) >= count or bool(before and before.weights))
        if before is not None:  # an inner derivative will look for the residuals at this site
            self.site.wanted = wanted
            return self
        recording = self.call.new_pass(wanted)
        for mapping, size in zip(self.mappings, reversed(self.examples), strict=True):
            recording = recording.mapped(mapping, size)
        return recording
