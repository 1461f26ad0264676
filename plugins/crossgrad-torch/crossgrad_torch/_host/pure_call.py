"""A call on weights that are not the layer's own tensors, as under `torch.func` or in meta-learning."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch

from crossgrad import NotSupportedError
from crossgrad.embedding import GuestFunction, Site
from crossgrad.plugin import Wanted

from .. import _compat
from .._arrays import is_inexact
from .._compat.transforms import is_followed, is_functionalizing, outside_transforms, vmap_randomness
from .call import HostCall, device_of_call, next_seed, use_up_seed
from .operation import Operation


@dataclasses.dataclass(kw_only=True)
class _Pass(Operation):
    """The forward pass. The function's operands are followed by the buffers that take the new state.

    Attributes:
        count: How many operands the function has.
        must_not_draw: Whether draws would differ between examples, against what `vmap` was told.
    """

    host_call: HostCall
    site: Site
    count: int
    must_not_draw: bool

    def evaluate(self, arrays: Sequence[Any]) -> list[torch.Tensor | None]:
        with self.host_call.watching_draws(), self._watching_examples():
            *results, receipt = self.function(arrays[: self.count])
        buffers, returned = arrays[self.count :], self.site.returned
        if len(returned) > len(buffers):
            raise NotSupportedError(
                f"the embedded {self.guest.name!r} writes to its weight {returned[-1]!r} as it runs, which "
                "would be lost under torch.func. Use torch.autograd.grad, with create_graph=True if need be."
            )
        tensors = self.guest.adopt([*results, receipt], device_of_call(arrays))  # type: ignore[list-item]
        output_count = len(results) - len(returned)
        for name, buffer, new in zip(returned, buffers, tensors[output_count:-1], strict=True):
            self._write(name, buffer, new)
        return [*tensors[:output_count], tensors[-1]]

    def _watching_examples(self) -> contextlib.AbstractContextManager[None]:
        if not self.must_not_draw:
            return contextlib.nullcontext()
        return self.guest.refusing_draws(
            f"the embedded {self.guest.name!r} draws random numbers under vmap in eval mode, where it takes "
            "no seed. Pass randomness='different' to vmap, or call train().",
            hidden_too=False,
        )

    def _write(self, name: str, buffer: torch.Tensor, new: torch.Tensor) -> None:
        if new.shape != buffer.shape:
            examples = new.flatten(end_dim=new.ndim - buffer.ndim - 1)
            new = examples[0]
            if new.shape != buffer.shape or not ((examples == new) | examples.isnan()).all():
                raise NotSupportedError(
                    f"under vmap, each example moves the buffer {name!r} of the embedded {self.guest.name!r} "
                    "to another value. Call eval(), or map over the buffers too, with functional_call."
                )
        buffer.data.copy_(new)

    def mapped(self, sources: Sequence[int]) -> Self:
        return super().mapped([source for source in sources if source < self.count])

    def to_differentiate(self, arrays: Sequence[Any], results: Sequence[Any]) -> tuple[Operation, list[Any]]:
        operation = Operation(self.guest, self.function.with_receipt(self.count), self.constants)
        return operation, [*arrays[: self.count], results[-1]]


def run_purely(
    call: HostCall, args: Any, kwargs: Any, weights: list[torch.Tensor], state: Mapping[str, torch.Tensor]
) -> Any:
    """Return the layer's output. The guest runs on copies of these tensors, and only the state moves."""
    guest = call.guest
    if is_functionalizing():
        raise NotSupportedError(
            f"{guest.name!r} is embedded, and torch.func.functionalize takes no custom operation. Put "
            "cg.translate(layer.model, 'torch', X) in its place."
        )
    inputs, structure = guest.flatten(args, kwargs)
    call.input_count, randomness = len(inputs), vmap_randomness()
    with outside_transforms():
        weight_specs, state_specs = guest.specs()
        constants = call.frozen_operands() | dict(enumerate(state, len(inputs) + len(weights)))
        generator_before, seed = torch.get_rng_state(), torch.tensor(next_seed())
        site = Site(guest, [], structure, call.train, restore=True, foreign_only=True)
    # Under `vmap` the seed decides every draw, so that the examples share them exactly if they share it.
    site.seeds_all = bool(randomness)
    if call.train and "different" in randomness and "error" not in randomness:
        seed = torch.randint(2**31, ())
    flags = list(map(_may_need_derivative, (*inputs, *weights)))
    if any(flags):
        site.wanted = Wanted(tuple(flags[: len(inputs)]), any(flags[len(inputs) :]))

    specs = {name: weight_specs[name] for name in call.names} | {name: state_specs[name] for name in state}
    # The buffers are about to move, and a derivative starts from what they hold now.
    operands = [*inputs, *weights, *(buffer.clone() for buffer in state.values()), seed]
    function = GuestFunction.of_site(site, specs, seed_of=int)
    must_not_draw = not call.train and bool(randomness - {"different"})
    operation = _Pass(
        guest,
        function,
        constants,
        host_call=call,
        site=site,
        count=len(operands),
        must_not_draw=must_not_draw,
    )
    *outputs, _ = operation.apply([*operands, *(x.detach() for x in state.values() if call.train)])

    with outside_transforms():
        if randomness:  # The generator moves only if the guest has used the seed.
            torch.set_rng_state(generator_before)
        if site.drew_foreign_numbers:
            use_up_seed()
    if "error" in randomness and (site.drew_foreign_numbers or site.hid_draws):
        raise NotSupportedError(
            f"the embedded {guest.name!r} draws random numbers under vmap. Pass randomness='different' or "
            "'same' to vmap, or call eval()."
        )
    if site.hid_draws:
        call.refuse_if_recomputed()
    return site.output_structure.unflatten(call.cast(outputs))


def _may_need_derivative(array: Any) -> bool:
    return is_inexact(array) and (is_followed(array) or _compat.may_have_tangents())
