"""A model, as a host sees it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from .._kernel.arguments import flatten_arguments
from .._kernel.arrays import DType, Portable
from .._kernel.cache import BoundedCache
from .._kernel.contract import Handle, Spec, Wanted
from .._kernel.convert import admit
from .._kernel.errors import CrossgradError, ShapeError
from .._kernel.tree import Structure
from .._models.model import Model
from .._training.interrupts import delays_interrupts
from .._training.layer_set import ByLayer
from .._training.weight_records import tick
from ._call import Call
from ._guest_variables import GuestVariables
from ._loan import after_enclosing_loan
from ._memory import batches
from ._own_losses import OwnLosses
from ._seeding import refusing_draws, seed_from_enclosing_pass
from ._shapes import find_signature, stated_signature
from ._signature import Signature, without_opaque_objects

_MAX_SIGNATURES = 256


class Guest(GuestVariables):
    """A model on its way into a host: its variables, and its passes over flat lists of arrays.

    Copying or pickling a guest copies the model. The copy has no link until `link` is called.

    Attributes:
        model: The model.
        name: What messages call it.
        host: The host framework's name.
        output_shapes: What the user gave `cg.embed`.
        add_losses: What the user gave `cg.embed`. If False, each pass gives the pair `(Y, losses)` in place
            of `Y`, and the list `losses` holds scalar outputs like any other.
        lock: Held by a host whose callbacks may run on several threads at once.
        waiting: The calls on the linked variables that have had no backward pass, or one with a graph.
        unmappable: The kinds of mapped call that have had to loop, and so need not be tried again.
    """

    def __init__(
        self,
        model: Model,
        host: str,
        *,
        output_shapes: Callable[..., Any] | None = None,
        add_losses: bool = True,
    ) -> None:
        super().__init__(model, host)
        self.output_shapes = output_shapes
        self.add_losses = add_losses
        self.own_losses = OwnLosses(self.internals, self.name, add=add_losses)
        self.lock = threading.RLock()
        self.unmappable: dict[Any, bool] = BoundedCache(_MAX_SIGNATURES)
        self._has_drawn = False
        self._signatures: dict[Any, Signature] = BoundedCache(_MAX_SIGNATURES)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self.model, self.host, self.output_shapes, self.add_losses)

    def with_model(self, model: Model) -> Guest:
        """Return a guest with the same settings on another model, such as a copy of this one's."""
        return Guest(model, self.host, output_shapes=self.output_shapes, add_losses=self.add_losses)

    def in_host(self, host: str) -> Guest:
        """Return a guest with the same model and settings for another host, such as this one's back end."""
        return Guest(self.model, host, output_shapes=self.output_shapes, add_losses=self.add_losses)

    @property
    def handles(self) -> list[Handle]:
        """The handles of the model's layers, for a host that must treat its own framework's specially."""
        return [layer.handle for _, layer in self.layers]

    def detached(self) -> Guest | None:
        """Return a guest on a copy of the model, or None if the model cannot be copied."""
        try:
            return self.with_model(self.model.copy())
        except CrossgradError:
            return None

    @staticmethod
    def flatten(args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], Structure]:
        """Flatten the `X` that a call of the host layer stands for. A single argument is `X` itself."""
        return flatten_arguments(args, kwargs)

    def adopt(
        self, arrays: Sequence[Portable], device: str | None, dtypes: Sequence[DType] | None = None
    ) -> list[Any]:
        """Return private copies of portable arrays as the host's. None leaves each on its device."""
        return admit(arrays, self._framework, device, private=True, dtypes=dtypes)

    def adopt_and_release(self, arrays: list[Portable], dtypes: Sequence[DType]) -> list[Any]:
        """Do what `adopt` does and empty the list on the way, so that no two whole sets exist at once."""
        adopted = []
        for batch in batches(arrays):
            count = batch.stop - batch.start
            adopted += self.adopt(arrays[:count], None, dtypes[batch])
            del arrays[:count]
        return adopted

    @delays_interrupts
    def forward(
        self,
        inputs: Sequence[Any],
        structure: Structure,
        train: bool,
        wanted: Wanted | None,
        *,
        record: bool = True,
        values: Mapping[str, Any] | None = None,
        seed: int | Callable[[], int] | None = None,
        foreign_only: bool = False,
    ) -> tuple[list[Portable], Call]:
        """Run the model once. Return its outputs, which must not be kept or written to, and the `Call`.

        Args:
            inputs: Arrays of any framework.
            structure: What they were nested in, as the model's `X`.
            train: Training mode.
            wanted: The gradients that the host may ask for. None if it will not.
            record: False if it is unlikely to ask, so that a replay is cheaper than residuals.
            values: The weights and state to use in place of the linked variables. The host then
                takes the new `state()` itself.
            seed: Decides the random draws of a training pass, which then leaves the generators alone.
            foreign_only: Whether layers of the host's own framework ignore `seed`, and draw as its other
                layers do. Take the seed from the host's generator without moving it, and move it on if
                the call's `drew_foreign_numbers()` is true. A host that cannot, and that holds copies of the
                variables, gives a function as `seed`. It is not called until the guest is found to draw, and
                the pass that shows this is undone and run again.
        """
        after_enclosing_loan(self.sync)
        synced_at = tick()
        self.sync(values)
        newer = self._given_to_host_since(synced_at) if wanted and values is not None else {}
        if not train:
            seed = None
        elif seed is None:
            seed = seed_from_enclosing_pass()

        def run(seed: int | None) -> tuple[list[Portable], Call]:
            call = Call(self, structure, train, wanted, seed, foreign_only=foreign_only)
            return call.run(inputs, record=record and wanted is not None, keep_state=values is None), call

        outputs, call = self._run_seeded_on_demand(run, seed) if callable(seed) else run(seed)
        if wanted and values is None:
            self.waiting.add(call)
        for layer, own in newer.items():
            call.replay_from(layer, own)
        # Any pass may write to weights, as one with a maximum norm does.
        for link in self._all_links():
            if train and values is not None and link in self._links:
                link.let_host_win(link.state)  # it takes the new state by itself, or else keeps its own
            if (before := link.push_writes(link.pairs)) and wanted and values is None:
                call.replay_from(link.layer, before)
        return outputs, call

    def _given_to_host_since(self, time: int) -> ByLayer[Portable]:
        """Return native writes that are newer than the values which a graph read before its callback."""
        return {
            link.layer: {pair.key: pair.guest_seen.array for pair in link.pairs if pair.written_at > time}
            for link in self._links
        }

    def refusing_draws(
        self, message: str, *, foreign_only: bool = False, hidden_too: bool = True
    ) -> AbstractContextManager[None]:
        """Return a block that raises with this message if the guest draws random numbers in it.

        It is for an inference pass that the host runs twice, as checkpointing does, since that has no seed.
        With `foreign_only`, layers of the host's own framework may draw. With `hidden_too`, it also raises
        for a layer that has ever drawn in a way that no seed decides.
        """
        exempt = self.host if foreign_only else None
        watched = [layer for _, layer in self.layers if layer.framework.name != exempt]
        return refusing_draws(watched, message, hidden_too=hidden_too)

    def _run_seeded_on_demand(
        self, run: Callable[[int], tuple[list[Portable], Call]], take_seed: Callable[[], int]
    ) -> tuple[list[Portable], Call]:
        if not self._has_drawn:
            outputs, call = run(0)
            if not call.drew_foreign_numbers():
                return outputs, call
            self._has_drawn = True
            call.release()
            for link in self._links:
                link.undo_writes()
        return run(take_seed())

    def probe(self, specs: Sequence[Spec], structure: Structure, train: bool) -> Signature:
        """Return the specs and the structure of the outputs for such inputs.

        They come from `output_shapes`, or else from the guest's frameworks. Only where those cannot tell
        does the model run on a dummy batch, once for each kind of input, and it keeps no trace of that.
        """
        key: Any = (tuple(specs), structure, type(structure), train)
        try:
            if key in self._signatures:
                return self._signatures[key]
        except TypeError:  # an argument that is not hashable
            key = None
        if self.output_shapes is not None:
            found = stated_signature(self.output_shapes, specs, structure)
        else:
            with self.lock:
                found = find_signature(self.model, specs, structure, train)
            found = found._replace(structure=without_opaque_objects(found.structure, structure))
        signature = found._replace(
            outputs=found.outputs + self.own_losses.specs(),
            structure=self.own_losses.structure(found.structure),
        )
        if key is not None:
            self._signatures[key] = signature
        return signature

    def check_gradient(self, grad: Portable, shape: tuple[int, ...]) -> Portable:
        """Return an input's gradient, having checked it, since a user's converter may have made it."""
        if grad.shape != shape:
            raise ShapeError(
                f"{self.name!r} gave a gradient of shape {grad.shape} for an input of shape {shape}"
            )
        return grad


def _unpickle(model: Model, host: str, output_shapes: Callable[..., Any] | None, add_losses: bool) -> Guest:
    return Guest(model, host, output_shapes=output_shapes, add_losses=add_losses)
