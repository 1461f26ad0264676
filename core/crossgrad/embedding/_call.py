"""One forward pass of a guest, and its backward pass."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np

from .._kernel.arrays import NDArray, Portable
from .._kernel.contract import Wanted
from .._kernel.convert import export, export_named
from .._kernel.errors import ShapeError, StateError
from .._kernel.tree import Structure
from .._models.flat_pass import FlatPass
from .._models.model import Internals
from .._training.interrupts import delays_interrupts
from .._training.layer import WrappedLayer
from .._training.layer_set import ByLayer
from .._training.snapshots import RandomSnapshot, Snapshot, differing
from ._loan import Loan
from ._own_losses import OwnLosses
from ._seeding import Seeding, holding_generators
from ._values import by_layer
from ._witness import equal_to_rounding, gave_another_output, samples_of, witness_of

Gradients = tuple[list[Any], dict[str, Any]]
Result = TypeVar("Result")


class CallsGuest(Protocol):
    """What a call needs of its `Guest`."""

    name: str
    host: str
    internals: Internals
    own_losses: OwnLosses
    waiting: weakref.WeakSet[Call]

    @property
    def names(self) -> Mapping[WrappedLayer, Mapping[str, str]]: ...

    def sync(self) -> None: ...

    def publish_state(self) -> None: ...

    def notice_writes(self) -> None: ...

    def was_written_since(self, time: int, *, apart_from: ByLayer[Any]) -> bool: ...


class Call:
    """What `Guest.forward` leaves for the backward pass. Dropping it frees the guest's residuals.

    The first `backward` uses the residuals, and frees them unless it is told that another will follow. Where
    there are none, the forward pass is replayed with the first one's random state, and changes no weight or
    state.

    Attributes:
        output_structure: What the outputs were nested in.
        hid_draws: Whether the guest draws numbers that `seed` does not decide.
        seeds_all: Whether `seed` decides the draws of the host's own framework too, despite `foreign_only`.
        is_differentiated: Whether derivatives beyond one backward pass may follow.
        backward_count: How many backward passes it has had.
        has_lost_draws: Whether it stands in for a pass whose random state is gone, and so must not draw.
    """

    output_structure: Structure
    seeds_all = is_differentiated = has_lost_draws = False
    backward_count = 0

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
        self._replaced_weights: ByLayer[Portable] = {}
        self._output_samples: list[NDArray] | None = None
        self._is_sampled_whole = False  # an output on another device has no samples

    def _is_seeded(self, layer: WrappedLayer) -> bool:
        is_exempt = self._foreign_only and not self.seeds_all and layer.framework.name == self.guest.host
        return self.seed is not None and not is_exempt

    def _unseeded_random_state(self) -> RandomSnapshot:
        """A seeded layer needs no snapshot, since `_with_seed` sets its generators and puts them back."""
        return RandomSnapshot(layer for layer in self._layers.prefixes if not self._is_seeded(layer))

    def _with_seed(self, function: Callable[[], Result]) -> Result:
        if self.seed is None or not (seeded := list(filter(self._is_seeded, self._layers.prefixes))):
            return function()
        seeding = Seeding(seeded, self.seed, observe=self._foreign_only)
        result = seeding.run(function)
        self._drew_from_seed, self.hid_draws = seeding.drew, seeding.hid_draws
        return result

    def _forward(self, inputs: Sequence[Any], wanted: Wanted | None) -> tuple[FlatPass, list[Portable]]:
        X, losses = self.structure.unflatten(inputs), self.guest.own_losses
        collect = losses.must_collect(train=self.train, record=wanted is not None)

        def run() -> tuple[FlatPass, list[Portable]]:
            flat_pass = FlatPass(self.guest.internals, X, train=self.train, wanted=wanted, losses=collect)
            return flat_pass, flat_pass.take_portable_outputs()

        flat_pass, outputs = self._with_seed(run)
        return flat_pass, [*outputs, *losses.outputs(flat_pass.run.losses or ())]

    def run(self, inputs: Sequence[Any], record: bool, keep_state: bool) -> list[Portable]:
        """Run the forward pass. Called once, by `Guest.forward`."""
        if self.wanted:  # some models draw in inference too
            self._random_before = self._unseeded_random_state()
        flat_pass, outputs = self._forward(inputs, self.wanted if record else None)
        self.output_structure = self.guest.own_losses.structure(flat_pass.output_structure)
        self._started_at = flat_pass.run.started_at
        if self.wanted:
            self._output_samples = samples_of(outputs)
            self._is_sampled_whole = all(type(y) is np.ndarray for y in outputs)
            self._recorded = flat_pass if record else None
        if keep_state and flat_pass.run.state_before:
            self._share_state_before(flat_pass.run.state_before)
        return outputs

    def _share_state_before(self, snapshots: Sequence[Snapshot]) -> None:
        """An inference pass keeps no copy of the state, so it is given one by the pass that moves it."""
        inferences = [call for call in list(self.guest.waiting) if not call.train]
        for call in [self, *inferences] if self.wanted else inferences:
            for snapshot in snapshots:
                call.replay_from(snapshot.layer, snapshot.values)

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

    def note_replaced(self, layer: WrappedLayer, values: Mapping[str, Portable]) -> None:
        """Keep those of these weights, which are about to be replaced, that are still the pass's."""
        unchanged = {key: values[key] for key in values if layer.records[key].changed_at <= self._started_at}
        self._replaced_weights.setdefault(layer, {}).update(unchanged)

    def _require_weights_back(self) -> None:
        """Raise unless every weight that has changed is as it was again, as after a finite difference."""
        if not self._replaced_weights:
            raise self._weights_changed()
        self.guest.sync()
        for layer in self._layers.prefixes:
            before = self._replaced_weights.get(layer, {})
            changed = {key for key, record in layer.records.items() if record.changed_at > self._started_at}
            if not changed <= before.keys() or differing(layer, before):
                raise self._weights_changed()

    @delays_interrupts
    def backward(
        self,
        grads: Sequence[Any],
        inputs: Sequence[Any] = (),
        values: Mapping[str, Any] | None = None,
        *,
        will_repeat: bool = False,
        inputs_only: bool = False,
    ) -> Gradients:
        """Return the inputs' gradients, as a list with None for those that have none, and the weights'.

        The results are portable arrays that must not be written to: see `Guest.adopt`.

        Args:
            grads: An array or None for each output.
            inputs: The forward pass's, for a replay.
            values: The forward pass's weights and state, for a replay after they have changed.
            will_repeat: Whether another backward pass is likely, so that residuals are worth keeping.
            inputs_only: Whether to leave out the weights' gradients, which saves a guest about half the work.
        """
        recorded = self._take_residuals()
        if not self.is_differentiated:
            self.guest.waiting.discard(self)
        if self._is_stale():
            if values is None:
                self._require_weights_back()
        elif recorded:
            gradients = self._gradients_of(recorded, grads, will_repeat=will_repeat, inputs_only=inputs_only)
            self.guest.publish_state()  # some frameworks move their statistics only now
            return gradients
        if values is None:
            with self._on_copies(None):
                return self._replay(grads, inputs, inputs_only=inputs_only)
        given = by_layer(self._layers, values)
        variables_then = {layer: own | self._variables_before.get(layer, {}) for layer, own in given.items()}
        with self._layers.keeping_variables(variables_then):
            return self._replay(grads, inputs, inputs_only=inputs_only)

    def _take_residuals(self) -> FlatPass | None:
        """Count a backward pass. It has the residuals to itself, and leaves none behind if it fails."""
        self.backward_count += 1
        recorded, self._recorded = self._recorded, None
        return recorded

    def _weights_changed(self) -> StateError:
        return StateError(
            f"the weights of the embedded {self.guest.name!r} changed between its forward and "
            "backward pass. Take all gradients before the optimizer's step, or run the layer again."
        )

    def again(self, function: Callable[[], Result], values: Mapping[str, Any] | None) -> Result:
        """Call a function that runs the layers, with the variables and draws that this pass started from.

        The model is left as it was. `values` is as for `backward`.
        """
        if values is None and self._is_stale():
            self._require_weights_back()
        with self._on_copies(values), self._with_first_draws():
            return self._with_seed(function)

    @contextlib.contextmanager
    def _with_first_draws(self) -> Iterator[None]:
        now = self._unseeded_random_state()
        try:
            self._random_before.restore()
            yield
            if self.has_lost_draws and now.has_moved():
                raise StateError(
                    f"the embedded {self.guest.name!r} draws random numbers in inference, where it takes no "
                    "seed, and those of an earlier call are needed again for this gradient. Call it in "
                    "training mode, or draw the numbers in the host."
                )
        finally:
            now.restore()

    def witness(self) -> NDArray | None:
        """Return a few elements of the model's outputs, or None if none were kept."""
        samples = self._output_samples
        if samples is None or not self._is_sampled_whole:
            return None
        return witness_of(samples[: len(samples) - len(self.guest.own_losses.specs())])

    @contextlib.contextmanager
    def _on_copies(self, values: Mapping[str, Any] | None) -> Iterator[None]:
        """A pass may write to its weights, and a replay must not do that a second time."""
        layers, before = self._layers, self._variables_before
        with holding_generators(filter(self._is_seeded, layers.prefixes)), layers.locked():
            if values is None and self.guest.was_written_since(self._started_at, apart_from=before):
                raise self._weights_changed()
            given = by_layer(layers, values or {})
            lent = {layer: given.get(layer, {}) | before.get(layer, {}) for layer in layers.prefixes}
            with Loan(layers, lent, all_weights=True).active():
                yield

    def _replay(self, grads: Sequence[Any], inputs: Sequence[Any], *, inputs_only: bool) -> Gradients:
        with self._with_first_draws():
            flat_pass, outputs = self._forward(inputs, self.wanted)
            expected = self._output_samples
            if expected is not None and not all(map(equal_to_rounding, expected, samples_of(outputs))):
                raise gave_another_output(self.guest.name)
            return self._gradients_of(flat_pass, grads, will_repeat=False, inputs_only=inputs_only)

    def _gradients_of(
        self, flat_pass: FlatPass, grads: Sequence[Any], *, will_repeat: bool, inputs_only: bool
    ) -> Gradients:
        grads, loss_factor = self.guest.own_losses.split_grads(grads, train=self.train)
        keeps = will_repeat and flat_pass.run.is_repeatable
        input_grads, weight_grads = flat_pass.backward(
            grads, loss_factor, keep_residuals=keeps, inputs_only=inputs_only
        )
        if keeps:
            self._recorded = flat_pass
        self._require_weights_as_embedded(weight_grads)
        exported = [None if grad is None else export([grad])[0] for grad in input_grads]
        return exported, {} if inputs_only else export_named(self._layers.with_full_names(weight_grads))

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
