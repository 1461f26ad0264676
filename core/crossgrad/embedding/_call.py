"""One forward pass of a guest, and its backward pass."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from .._kernel.arrays import NDArray, Portable, is_differentiable
from .._kernel.contract import Wanted
from .._kernel.convert import export, export_named
from .._kernel.errors import ShapeError, StateError
from .._kernel.tree import Structure
from .._models.flat_pass import FlatPass
from .._models.model import Internals
from .._training.interrupts import delays_interrupts
from .._training.layer import WrappedLayer
from .._training.layer_set import ByLayer
from .._training.snapshots import RandomSnapshot, read_variables
from ._loan import Loan
from ._own_losses import OwnLosses
from ._seeding import Seeding, holding_generators
from ._tangents import output_tangents
from ._values import by_layer

Gradients = tuple[list[Any], dict[str, Any]]

_SAMPLES = 256


class CallsGuest(Protocol):
    """What a call needs of its `Guest`."""

    name: str
    host: str
    internals: Internals
    own_losses: OwnLosses

    @property
    def names(self) -> Mapping[WrappedLayer, Mapping[str, str]]: ...

    def publish_state(self) -> None: ...

    def notice_writes(self) -> None: ...

    def was_written_since(self, time: int, *, apart_from: ByLayer[Any]) -> bool: ...


class Call:
    """What `Guest.forward` leaves for the backward pass. Dropping it frees the guest's residuals.

    The first `backward` uses the residuals. Where there are none, as in a second `backward`, the
    forward pass is replayed with the first one's random state, and changes no weight or state.

    Attributes:
        output_structure: What the outputs were nested in.
        hid_draws: Whether the guest draws numbers that `seed` does not decide.
    """

    output_structure: Structure

    def __init__(
        self,
        guest: CallsGuest,
        structure: Structure,
        train: bool,
        wanted: Wanted | None,
        seed: int | None,
        *,
        foreign_only: bool = False,
    ) -> None:
        self.guest = guest
        self.structure = structure
        self.train = train
        self.wanted = wanted
        self.seed = seed
        self.hid_draws = False
        self._layers = guest.internals.layers
        self._foreign_only = foreign_only
        self._drew_from_seed = False
        self._recorded: FlatPass | None = None
        self._started_at = 0
        # What a replay starts from, and what it is checked against.
        self._random_before = RandomSnapshot(())
        self._variables_before: ByLayer[Portable] = {}
        self._output_samples: list[NDArray] | None = None

    def _is_seeded(self, layer: WrappedLayer) -> bool:
        return self.seed is not None and not (self._foreign_only and layer.framework.name == self.guest.host)

    def _forward(self, inputs: Sequence[Any], wanted: Wanted | None) -> tuple[FlatPass, list[Portable]]:
        X, losses = self.structure.unflatten(inputs), self.guest.own_losses
        collect = losses.must_collect(train=self.train, record=wanted is not None)

        def run() -> tuple[FlatPass, list[Portable]]:
            flat_pass = FlatPass(self.guest.internals, X, train=self.train, wanted=wanted, losses=collect)
            return flat_pass, flat_pass.take_portable_outputs()

        if self.seed is not None and (seeded := list(filter(self._is_seeded, self._layers.prefixes))):
            seeding = Seeding(seeded, self.seed, observe=self._foreign_only)
            flat_pass, outputs = seeding.run(run)
            self._drew_from_seed, self.hid_draws = seeding.drew, seeding.hid_draws
        else:
            flat_pass, outputs = run()
        return flat_pass, [*outputs, *losses.outputs(flat_pass.run.losses or ())]

    def run(self, inputs: Sequence[Any], record: bool, keep_state: bool) -> list[Portable]:
        """Run the forward pass. Called once, by `Guest.forward`."""
        if self.wanted and self.train:
            unseeded = [layer for layer in self._layers.prefixes if not self._is_seeded(layer)]
            self._random_before = RandomSnapshot(unseeded)
        flat_pass, outputs = self._forward(inputs, self.wanted if record else None)
        self.output_structure = self.guest.own_losses.structure(flat_pass.output_structure)
        self._started_at = flat_pass.run.started_at
        if self.wanted:
            self._output_samples = _samples(outputs)
            self._recorded = flat_pass if record else None
            for snapshot in flat_pass.run.state_before if keep_state else ():
                self.replay_from(snapshot.layer, snapshot.values)
        return outputs

    def replay_from(self, layer: WrappedLayer, values: Mapping[str, Portable]) -> None:
        """Note what some variables held when the pass began. The first note of each counts."""
        self._variables_before[layer] = {**values, **self._variables_before.get(layer, {})}

    @property
    def has_residuals(self) -> bool:
        """Whether `backward` can do without a replay, and so without `inputs`."""
        return self._recorded is not None and not self._is_stale()

    def drew_foreign_numbers(self) -> bool:
        """Return whether the pass that has just run drew from a generator that the host does not know.

        After a pass with `foreign_only`, that says whether the host's seed has been used.
        """
        if self._foreign_only and self.seed is not None:
            return self._drew_from_seed
        foreign = [layer for layer in self._layers.prefixes if layer.framework.name != self.guest.host]
        return self._random_before.has_moved(foreign)

    def release(self) -> None:
        """Free the residuals."""
        self._recorded = None

    def _is_stale(self) -> bool:
        self.guest.notice_writes()
        return any(layer.changed_since(self._started_at) for layer in self._layers.prefixes)

    @delays_interrupts
    def backward(
        self, grads: Sequence[Any], inputs: Sequence[Any] = (), values: Mapping[str, Any] | None = None
    ) -> Gradients:
        """Return the inputs' gradients, as a list with None for those that have none, and the weights'.

        The results are portable arrays that must not be written to: see `Guest.adopt`.

        Args:
            grads: An array or None for each output.
            inputs: The forward pass's, for a replay.
            values: The forward pass's weights and state, for a replay after they have changed.
        """
        recorded, self._recorded = self._recorded, None
        if self._is_stale():
            if values is None:
                raise self._weights_changed()
        elif recorded:
            gradients = self._gradients_of(recorded, grads)
            self.guest.publish_state()  # some frameworks move their statistics only now
            return gradients
        if values is None:
            return self._replay_on_copies(grads, inputs)
        given = by_layer(self._layers, values)
        variables_then = {layer: own | self._variables_before.get(layer, {}) for layer, own in given.items()}
        with self._layers.keeping_variables(variables_then):
            return self._replay(grads, inputs)

    def _weights_changed(self) -> StateError:
        return StateError(
            f"the weights of the embedded {self.guest.name!r} changed between its forward and "
            "backward pass. Take all gradients before the optimizer's step, or run the layer again."
        )

    def tangents(
        self,
        inputs: Sequence[Any],
        outputs: Sequence[Any],
        input_tangents: Sequence[Any],
        weight_tangents: Mapping[str, Any],
    ) -> list[NDArray | None]:
        """Return the forward derivative of each output, or None for an output of integers.

        It takes one replay for each element of the outputs, so more than 1,024 elements are refused.

        Args:
            inputs: The forward pass's.
            outputs: The forward pass's.
            input_tangents: An array or None for each input. `wanted` must cover those that have one.
            weight_tangents: Arrays, by name.
        """

        def backward(grads: Sequence[Any]) -> Gradients:
            return self._replay_on_copies(grads, inputs)

        return output_tangents(self.guest.name, backward, outputs, input_tangents, weight_tangents)

    def _replay_on_copies(self, grads: Sequence[Any], inputs: Sequence[Any]) -> Gradients:
        """A pass may write to its weights, and a replay must not do that a second time."""
        with holding_generators(filter(self._is_seeded, self._layers.prefixes)), self._layers.locked():
            if self.guest.was_written_since(self._started_at, apart_from=self._variables_before):
                raise self._weights_changed()
            values = {
                layer: read_variables(layer, layer.variables().params) | self._variables_before.get(layer, {})
                for layer in self._layers.prefixes
            }
            with Loan(self._layers, values).active():
                return self._replay(grads, inputs)

    def _replay(self, grads: Sequence[Any], inputs: Sequence[Any]) -> Gradients:
        with self._layers.keeping_random_state():
            self._random_before.restore()
            flat_pass, outputs = self._forward(inputs, self.wanted)
            expected = self._output_samples
            if expected is not None and not all(map(_equal_to_rounding, expected, _samples(outputs))):
                raise StateError(
                    f"the embedded {self.guest.name!r} had to run again for this gradient, and gave another "
                    "output. Its input has changed, or it draws random numbers that its framework cannot "
                    "replay. Take one gradient for each forward pass, or draw the numbers in the host."
                )
            return self._gradients_of(flat_pass, grads)

    def _gradients_of(self, flat_pass: FlatPass, grads: Sequence[Any]) -> Gradients:
        grads, loss_factor = self.guest.own_losses.split_grads(grads, train=self.train)
        input_grads, weight_grads = flat_pass.backward(grads, loss_factor)
        self._require_weights_as_embedded(weight_grads)
        exported = [None if grad is None else export([grad])[0] for grad in input_grads]
        return exported, export_named(self._layers.with_full_names(weight_grads))

    def _require_weights_as_embedded(self, grads: ByLayer[Any]) -> None:
        """The host has one variable for each weight that there was, and cannot train any other."""
        prefixes, ties = self._layers.prefixes, self._layers.ties()
        for layer, names in self.guest.names.items():
            for key in grads[layer].keys() - names.keys():
                raise ShapeError(f"{layer.label()} has gained {key!r} since it was embedded. Embed it again.")
            for key, name in names.items() if len(prefixes) > 1 else ():
                holder, its_key = ties.get((layer, key), (layer, key))
                if prefixes[holder] + its_key != name:
                    raise StateError(
                        f"{prefixes[layer] + key!r} of {self.guest.name!r} has been tied or untied since the "
                        "model was embedded. Embed it again."
                    )


def _samples(outputs: list[Portable]) -> list[NDArray]:
    """Copy a few elements from all over each output, to notice a replay that does not repeat the pass."""
    floats = [y for y in outputs if isinstance(y, np.ndarray) and is_differentiable(y.dtype)]
    return [y.flat[:: y.size // _SAMPLES | 1] for y in floats]


def _equal_to_rounding(first: NDArray, second: NDArray) -> bool:
    if first.shape != second.shape:
        return False
    if first.tobytes() == second.tobytes():
        return True
    tolerance = 1e-4 if first.itemsize > 2 else 2e-2
    first, second = first.astype(complex), second.astype(complex)
    scale = np.abs(first[np.isfinite(first)]).max(initial=0)
    return np.allclose(first, second, rtol=0, atol=tolerance * scale, equal_nan=True)
