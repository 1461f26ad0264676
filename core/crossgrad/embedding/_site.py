"""A guest called from a traced graph, where only arrays pass from the forward to the backward callback."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from .._kernel.arrays import Portable, on_cpu
from .._kernel.cache import BoundedCache
from .._kernel.contract import Spec, Wanted
from .._kernel.errors import NotSupportedError, StateError
from .._kernel.tree import Structure
from .._training.interrupts import delays_interrupts
from ._call import Call
from ._guest import Guest
from ._pure_call import PureCall
from ._signature import Signature, require_as_traced

_MAX_WAITING = 2048
_MAX_FINISHED = 4
# Stands for a pass that left no `Call`.
NO_TOKEN = -1
# One count for all sites, since a host that rewrites its graph may give one site the token of another.
_TOKENS = itertools.count()


class Site:
    """One place in a graph where the guest is called. Its methods are the bodies of the callbacks.

    `forward` gives a token, which the graph carries to `backward`. A graph never says that a backward
    pass will not come, so only the latest few calls keep their residuals, and the others are replayed.
    That number grows to what the graph turns out to need, as in a loop. So does the number of backward
    passes that residuals are kept for.

    The output shapes are found when they are first read, and from then on each call is checked against
    them. A host that runs eagerly need not read them.

    Args:
        guest: The guest.
        specs: The inputs' shapes and dtypes.
        structure: What the inputs are nested in.
        train: Training mode.
        restore: Whether each call must leave the model's weights and state as they were. It then runs on
            private copies of the values that it is given.
        foreign_only: As for `Guest.forward`.

    Attributes:
        wanted: The gradients that `backward` gives. Set it, before the graph runs, if there is one.
        constrained: With `restore`, the weights that get the guest's constraints before each pass.
        drew_foreign_numbers: With `foreign_only`, whether the last call used its seed. Hold the guest's
            lock from `forward` until you have read it.
        hid_draws: The same for draws that no seed decides.
        seeds_all: With `restore`, whether the seed decides the draws of the host's own framework too.
        returned: The names of the variables that the last call returned.
    """

    def __init__(
        self,
        guest: Guest,
        specs: Sequence[Spec],
        structure: Structure,
        train: bool,
        restore: bool = False,
        *,
        foreign_only: bool = False,
    ) -> None:
        self.guest = guest
        self.structure = structure
        self.train = train
        self.restore = restore
        self.wanted: Wanted | None = None
        self.constrained: Collection[str] = ()
        self.drew_foreign_numbers = self.hid_draws = self.seeds_all = False
        self.returned: list[str] = []
        self._specs = specs
        self._foreign_only = foreign_only
        self._traced: Signature | None = None
        self._last_structure: Structure | None = None
        # Calls by their tokens: those that have had no backward pass yet, the latest few of those, which
        # still have their residuals, and those that have had one and may be asked for another.
        self._waiting = BoundedCache[int, Call](_MAX_WAITING, on_drop=_release)
        self._with_residuals = BoundedCache[int, Call](2, on_drop=_release)
        self._finished = BoundedCache[int, Call](_MAX_FINISHED, on_drop=_release)
        self._most_backward_passes = 1
        # Without a link, state that moves in the backward pass could not reach the host.
        self._record = restore or guest.is_linked or not (guest.specs()[1] and self._signature().late_state)

    def _signature(self) -> Signature:
        if self._traced is None:
            self._traced = self.guest.probe(self._specs, self.structure, self.train)
        return self._traced

    @property
    def outputs(self) -> list[Spec]:
        """The outputs' shapes and dtypes."""
        return self._signature().outputs

    @property
    def output_structure(self) -> Structure:
        """What the outputs are nested in. Without traced shapes, what those of the last call were."""
        if self._traced is None and self._last_structure is not None:
            return self._last_structure
        return self._signature().structure

    @property
    def written(self) -> list[str]:
        """With `restore`, the weights whose new values `forward` returns in training, after the state."""
        if not (self.restore and self.train):
            return []
        return list(dict.fromkeys([*self.constrained, *self._signature().written]))

    @property
    def expects_writes(self) -> bool:
        """Whether a training pass must return any weights, as far as is known without finding the shapes."""
        return bool(self.constrained or (self._traced is not None and self.written))

    @delays_interrupts
    def forward(
        self,
        inputs: Sequence[Any],
        values: Mapping[str, Any],
        seed: int | None = None,
        *,
        on_devices: bool = False,
    ) -> tuple[int, list[Any], dict[str, Any]]:
        """Return a token, the outputs and, in training, the new state. The outputs must be copied at once.

        With `restore`, the new state is followed by the weights that the pass has written to. Once the
        shapes have been read, those are exactly `written`. The arrays are NumPy's, or with `on_devices`
        portable ones that may have stayed where they were computed.
        """
        guest, token = self.guest, next(_TOKENS) % 2**31
        with guest.lock:
            if self._most_backward_passes > 1:  # the expected ones may not have come
                for finished in self._finished.values():
                    finished.release()
            run = self._run_purely if self.restore else self._run_in_place
            call, outputs, new_state = run(inputs, values, seed)
            self.note_pass(call, outputs, new_state)
            if self.wanted:
                self._waiting[token] = self._with_residuals[token] = call
            if on_devices:
                return token, outputs, new_state
            return token, list(map(on_cpu, outputs)), {name: on_cpu(x) for name, x in new_state.items()}

    def note_pass(self, call: Call, outputs: Sequence[Portable], variables: Collection[str]) -> None:
        """Keep what a host may ask about the last pass, and check its outputs against any traced shapes."""
        self._last_structure, self.returned = call.output_structure, list(variables)
        if self._foreign_only and self.train:
            self.drew_foreign_numbers, self.hid_draws = call.drew_foreign_numbers(), call.hid_draws
        if self._traced is not None:
            require_as_traced(self.guest.name, self._traced, outputs, call.output_structure)

    def _run_in_place(
        self, inputs: Sequence[Any], values: Mapping[str, Any], seed: int | None
    ) -> tuple[Call, list[Portable], dict[str, Any]]:
        outputs, call = self.guest.forward(
            inputs,
            self.structure,
            self.train,
            self.wanted,
            record=self._record,
            values=values,
            seed=seed,
            foreign_only=self._foreign_only,
        )
        return call, outputs, self.guest.state() if self.train else {}

    def _run_purely(
        self, inputs: Sequence[Any], values: Mapping[str, Any], seed: int | None
    ) -> tuple[Call, list[Portable], dict[str, Any]]:
        self.guest.layers.pull_from_hosts()
        call = self._pure_call(seed)
        expected = [] if self._traced is None else self.written
        outputs, new_variables, written = call.run_on(inputs, values, also=expected)
        if self._traced is not None and (unexpected := written.difference(expected)):
            raise NotSupportedError(
                f"{self.guest.name!r} wrote to its weight {min(unexpected)!r} while it ran, which could "
                "not be foreseen when the graph was traced, so the write would be lost. Keep that value in a "
                "buffer or other state, or run eagerly."
            )
        return call, outputs, new_variables

    def _pure_call(self, seed: int | None) -> PureCall:
        seed = seed if self.train else None
        call = PureCall(
            self.guest, self.structure, self.train, self.wanted, seed, foreign_only=self._foreign_only
        )
        call.constrained, call.seeds_all = self.constrained, self.seeds_all
        return call

    @delays_interrupts
    def backward(
        self,
        token: int,
        grads: Sequence[Any],
        inputs: Sequence[Any],
        values: Mapping[str, Any],
        seed: int | None = None,
        *,
        on_devices: bool = False,
        inputs_only: bool = False,
    ) -> tuple[list[Any], dict[str, Any]]:
        """Return the gradients, as `Call.backward` does. The other arguments are as for that or `forward`."""
        with self.guest.lock:
            call = self._waiting.pop(token, None)
            if call is not None:
                if self._with_residuals.pop(token, None) is None:
                    self._with_residuals.limit += 1  # it was dropped too soon, so keep more next time
                self._finished[token] = call
            call = self.call_for(token, seed)
            will_repeat = call.backward_count + 1 < self._most_backward_passes
            of_inputs, of_weights = call.backward(
                grads, inputs, values, will_repeat=will_repeat, inputs_only=inputs_only
            )
            self._most_backward_passes = max(self._most_backward_passes, call.backward_count)
        checked = [
            None if grad is None else self.guest.check_gradient(grad, tuple(x.shape))
            for grad, x in zip(of_inputs, inputs, strict=True)
        ]
        if on_devices:
            return checked, of_weights
        checked = [None if grad is None else on_cpu(grad) for grad in checked]
        return checked, {name: on_cpu(grad) for name, grad in of_weights.items()}

    def call_for(self, token: int, seed: int | None) -> Call:
        """Return the call that `forward` gave a token for, or one that can replay it."""
        call = self._waiting.get(token) or self._finished.get(token)
        if call is None:
            call = self._forgotten(seed)
            call.has_lost_draws = not self.train and token != NO_TOKEN
        return call

    def _forgotten(self, seed: int | None) -> Call:
        """Return a call to replay, in place of one that is no longer kept."""
        guest = self.guest
        has_own_framework = any(layer.framework.name == guest.host for _, layer in guest.layers)
        draws_unseeded = self._foreign_only and has_own_framework and not self.seeds_all
        if self.train and (seed is None or draws_unseeded):
            raise StateError(
                f"the graph asks for a gradient of a call of {guest.name!r} whose random state is gone. "
                f"In a loop, take one gradient, of at most {_MAX_WAITING} calls, or run eagerly."
            )
        if self.restore:
            return self._pure_call(seed)
        seed = seed if self.train else None
        return Call(guest, self.structure, self.train, self.wanted, seed, foreign_only=self._foreign_only)


def _release(call: Call) -> None:
    call.release()
