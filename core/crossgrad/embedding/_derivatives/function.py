"""What a host needs in order to differentiate and vectorise a guest as it does its own operations."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..._kernel.arrays import NDArray, Portable, on_cpu
from ..._kernel.contract import Spec
from ..._kernel.convert import export
from ..._models.leaf import Leaf
from ..._training.derivative import Forward, Mapped, Reverse, Step
from ..._training.interrupts import delays_interrupts
from .._call import Call
from .._guest import Guest
from .._site import Site
from .hook import Results
from .looping import loop_over_examples
from .nodes import require_derivable
from .origins import RECEIPT, CallOrigin, Origin, SiteOrigin
from .stand_ins import is_built_in

_UNREAD = np.empty(0)


class GuestFunction:
    """A guest's pass, or any derivative of it, as a function from a list of arrays to a list of arrays.

    Each step makes another such function, so one operation in the host, whose rules take these steps, serves
    every order. Complex gradients follow torch's convention.

    Attributes:
        RECEIPT: The last result of a site's pass, which tells its derivatives which pass they belong to.
    """

    RECEIPT = RECEIPT

    def __init__(self, origin: Origin, steps: tuple[Step, ...] = ()) -> None:
        self._origin = origin
        self._steps = steps

    @classmethod
    def of_call(cls, guest: Guest, call: Call, names: Sequence[str], *, live: bool) -> GuestFunction:
        """Return a pass that has run, to take derivatives of. It takes the inputs, then the named variables.

        With `live`, the operands are the host's linked variables, and a derivative raises once they change.
        """
        return cls(CallOrigin(guest, call, names, live=live))

    @classmethod
    def of_site(
        cls, site: Site, variables: Mapping[str, Spec], seed_of: Callable[[NDArray], int]
    ) -> GuestFunction:
        """Return a site's pass. It takes the inputs, the variables, and an array for `seed_of`.

        It gives the outputs, the variables in `site.returned`, and a receipt: see `with_receipt`.
        """
        return cls(SiteOrigin(site, variables, seed_of))

    def reverse(self, sources: Sequence[int], targets: Sequence[int]) -> GuestFunction:
        """Return the backward pass.

        It takes the operands and then a gradient for each result in `targets`. It gives the gradient of
        each operand in `sources`.
        """
        return self._then(Reverse(tuple(sources), tuple(targets)))

    def forward(self, sources: Sequence[int], targets: Sequence[int]) -> GuestFunction:
        """Return the forward derivative.

        It takes the operands and then a tangent for each operand in `sources`. It gives the tangent of each
        result in `targets`.
        """
        return self._then(Forward(tuple(sources), tuple(targets)))

    def mapped(self, sources: Sequence[int]) -> GuestFunction:
        """Return the function over a new first axis, which the operands in `sources` and all results have."""
        return self._then(Mapped(tuple(sources)))

    def _then(self, step: Step) -> GuestFunction:
        steps = self._steps
        if steps and isinstance(last := steps[-1], Reverse) and not isinstance(step, Mapped):
            # A host asks for every gradient that it may need, and this step shows which it has used.
            used = Reverse(tuple(last.sources[target] for target in step.targets), last.targets)
            steps, step = (*steps[:-1], used), type(step)(step.sources, tuple(range(len(step.targets))))
        return GuestFunction(self._origin, (*steps, step))

    @property
    def is_pass(self) -> bool:
        """Whether it runs the forward pass itself, perhaps mapped, and is no derivative."""
        return all(isinstance(step, Mapped) for step in self._steps)

    def with_receipt(self, position: int) -> GuestFunction:
        """For a site's pass with `position` operands, return the function to take derivatives of.

        It takes the pass's receipt, or the token that `Site.forward` gave, as one more operand.
        """
        return GuestFunction(self._origin, tuple(Mapped((*step.sources, position)) for step in self._steps))

    def release(self) -> None:
        """Free the residuals that a call has kept for further backward passes. Any that come are replayed."""
        self._origin.release()

    def require_supported(self) -> None:
        """Raise if the guest cannot give this, as far as that is known without running it."""
        if not _needs_only_passes([step for step in self._steps if not isinstance(step, Mapped)]):
            self._require_derivable()

    def _require_derivable(self) -> None:
        guest = self._origin.guest
        for leaf in guest.internals.leaves:
            require_derivable(leaf, guest.host)

    @delays_interrupts
    def __call__(self, arrays: Sequence[Any]) -> Results:
        """Take arrays of any framework. The results must be copied at once, and None stands for zeros."""
        self.require_supported()
        with self._origin.guest.lock:
            unread = self._origin.linked_positions if self._uses_own_variables() else range(0)
            read = iter(export([x for position, x in enumerate(arrays) if position not in unread]))
            operands = [
                _UNREAD if position in unread else on_cpu(next(read)) for position in range(len(arrays))
            ]
            return self._evaluate(self._steps, operands)

    def _uses_own_variables(self) -> bool:
        """Return whether the model's own variables will serve, so that the host's need not be read."""
        if _needs_only_passes(self._steps):
            return True
        wiring = self._origin.guest.internals.wiring
        is_one_native_layer = isinstance(wiring, Leaf) and not is_built_in(wiring.layer)
        return is_one_native_layer and not any(isinstance(step, Mapped) for step in self._steps)

    @delays_interrupts
    def on_devices(self, arrays: Sequence[Portable]) -> Sequence[Portable | None]:
        """Like a call, for portable arrays. A site's pass and its backward pass leave them on their devices.

        Any other step goes through the CPU.
        """
        self.require_supported()
        with self._origin.guest.lock:
            if isinstance(self._origin, SiteOrigin) and _needs_only_passes(self._steps):
                return self._run_pass(self._steps, arrays)
            return self._evaluate(self._steps, list(map(on_cpu, arrays)))

    def _evaluate(self, steps: tuple[Step, ...], arrays: Sequence[NDArray]) -> Results:
        origin = self._origin
        if _needs_only_passes(steps):
            return [None if y is None else on_cpu(y) for y in self._run_pass(steps, arrays)]
        if not any(isinstance(step, Mapped) for step in steps):
            return origin.derive(steps, arrays)
        unmappable, kind = origin.guest.unmappable, origin.kind_of(steps)
        if kind not in unmappable:
            try:
                self._require_derivable()
                return origin.derive(steps, arrays)
            except Exception:  # the loop raises again if the fault is not in the mapping
                pass
        results = loop_over_examples(self._evaluate, steps, arrays)
        unmappable[kind] = True
        return results

    def _run_pass(self, steps: tuple[Step, ...], arrays: Sequence[Portable]) -> list[Portable | None]:
        """Run the forward pass, or the ordinary backward pass, which every guest has."""
        if not steps:
            return self._origin.run(arrays)
        (step,) = steps
        assert isinstance(step, Reverse)
        count = len(arrays) - len(step.targets)
        grads = dict(zip(step.targets, arrays[count:], strict=True))
        return self._origin.gradients(arrays[:count], grads, step.sources)


def _needs_only_passes(steps: Sequence[Step]) -> bool:
    return not steps or (len(steps) == 1 and isinstance(steps[0], Reverse))
