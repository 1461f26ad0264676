"""A guest's weights and state as a host lists them, and their links to the host's own variables."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Collection, Mapping
from typing import Any

from .._kernel.arrays import NDArray, is_differentiable
from .._kernel.contract import Spec, Widths
from .._kernel.convert import admit, export_named, numpy_copies
from .._kernel.discovery import get_framework
from .._kernel.errors import CrossgradError, StateError, with_context
from .._models.model import Internals, Model
from .._models.widths import outer_widths
from .._training.interrupts import delays_interrupts
from .._training.layer import WrappedLayer
from .._training.layer_set import ByLayer, Entry, Index, arrays_of
from .._training.snapshots import write_differing
from ._call import Call
from ._former import FormerVariables, former_variables
from ._link import Link, can_share
from ._loan import Loan
from ._memory import require_separate
from ._pair import Pair
from ._store import Store
from ._values import by_layer

# Each weight's copy in each host, by the id of the weight's record, which the pair keeps alive.
_HOST_COPIES: weakref.WeakValueDictionary[tuple[int, str], Pair] = weakref.WeakValueDictionary()


def _specs_of(entries: Mapping[str, Entry]) -> dict[str, Spec]:
    return {name: Spec(array.shape, array.dtype) for name, array in export_named(arrays_of(entries)).items()}


class GuestVariables:
    """The half of a `Guest` that deals with its variables."""

    def __init__(self, model: Model, host: str) -> None:
        self.model = model
        self.name = model.name
        self.host = host
        self.internals = Internals(model)
        self.layers = self.internals.layers
        self.waiting: weakref.WeakSet[Call] = weakref.WeakSet()
        self._framework = get_framework(host)
        self._links: list[Link] = []
        self._is_exposed_when_linked = False
        # Whether each weight's dtype rules out a gradient. No cast that a link allows changes that.
        self._without_gradient: dict[str, bool] = {}

    def build(self) -> bool:
        """Build what needs no sample, and return whether the model now has all its weights."""
        if self.layers.first_unbuilt() is not None:
            with contextlib.suppress(CrossgradError):
                self.model.initialize()
        return self.layers.first_unbuilt() is None

    def _index(self) -> Index:
        self.build()
        if lazy := self.layers.first_unbuilt():
            raise StateError(
                f"cannot embed {self.name!r} in {self.host}: {self.layers.label(lazy)} has no weights yet "
                "for the host to list. Build it from a sample first: "
                "cg.embed(cg.wrap(native).initialize(X), host), or model.initialize(X) for a Model."
            )
        self.names  # noqa: B018 (reading it caches it, so that a weight added later is noticed)
        return self.layers.pull_from_hosts().index()

    def variables(self, *, borrow: bool = False) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return copies of the weights and of the state as the host's arrays, named as in the model.

        With `borrow`, those that a `SharingStore` is about to share are not copied.
        """
        index = self._index()
        try:
            return self._host_arrays(index.params, borrow), self._host_arrays(index.state, borrow)
        except CrossgradError as error:
            raise with_context(error, f"cannot embed {self.name!r} in {self.host}") from error

    def _host_arrays(self, entries: Mapping[str, Entry], borrow: bool) -> dict[str, Any]:
        arrays = {}
        for name, array in export_named(arrays_of(entries)).items():
            is_private = not (borrow and can_share(entries[name].layer))
            (arrays[name],) = admit([array], self._framework, None, private=is_private)
        return arrays

    def former_variables(self) -> FormerVariables | None:
        """Return the variables as the first release listed them, if that may differ. Its files have those."""
        return former_variables(self.layers)

    def specs(self) -> tuple[dict[str, Spec], dict[str, Spec]]:
        """Return the shapes and dtypes of the weights and of the state."""
        index = self._index()
        return _specs_of(index.params), _specs_of(index.state)

    def state(self) -> dict[str, NDArray]:
        """Return a NumPy copy of the state as the last pass left it."""
        return numpy_copies(arrays_of(self.layers.index().state))

    @property
    def frozen(self) -> set[str]:
        """The names of the weights that get no gradient."""
        entries = self.layers.index().params
        if self._without_gradient.keys() != entries.keys():
            specs = _specs_of(entries).items()
            self._without_gradient = {name: not is_differentiable(spec.dtype) for name, spec in specs}
        return {name for name, entry in entries.items() if entry.frozen or self._without_gradient[name]}

    @functools.cached_property
    def constrained(self) -> list[str]:
        """The names of the weights that have a constraint. Frozen ones count, since they may thaw."""
        return sorted(self.layers.constrained_values(self.layers.index().params))

    def constrain(self, names: Collection[str]) -> None:
        """Apply the guest's constraints to those of these weights that have one and train, on both sides.

        A host calls this after its optimizer has stepped them, and after `sync`.
        """
        if names := set(names).intersection(self.constrained):
            weights = self.layers.index().params
            projected = self.layers.constrained_values(name for name in names if not weights[name].frozen)
            for layer, values in by_layer(self.layers, projected).items():
                write_differing(layer, values)
                for link in (*layer.links, *self._peers()):
                    link.push()

    def projected(self, name: str, value: NDArray) -> NDArray:
        """Return what the constraint of a weight makes of this value, and leave the weight as it is."""
        with Loan(self.layers, by_layer(self.layers, {name: value})).active():
            return numpy_copies(self.layers.constrained_values([name]))[name]

    def require_separate_weights(self) -> None:
        """Raise if two trainable weights that the host holds copies of overlap in memory.

        `link` checks this itself.
        """
        shared = {pair.name for link in self._links for pair in link.weights if pair.is_shared}
        copied = {
            name: entry.array
            for name, entry in self.layers.index().params.items()
            if entry.layer.framework.plugin.mutable and not entry.frozen and name not in shared
        }
        require_separate(export_named(copied), self.host)

    @property
    def aliases(self) -> dict[str, str]:
        """The further names of tied variables, each mapped to the first."""
        return self.layers.index().aliases

    @property
    def widths(self) -> Widths:
        """The widths of the model's input and output, where its layers are sure of them."""
        return outer_widths(self.internals.wiring)

    @functools.cached_property
    def names(self) -> dict[WrappedLayer, dict[str, str]]:
        """For each layer, the name in the model of each of its weights."""
        aliases = self.aliases
        return {
            layer: {key: aliases.get(prefix + key, prefix + key) for key in layer.records}
            for prefix, layer in self.layers
        }

    @property
    def is_exposed(self) -> bool:
        """Whether users can read weights without asking the model, as from a native module.

        A host should then `sync` after its optimizer's step. Otherwise the next use of the model will do.
        """
        for _, layer in self.layers:
            variables = layer.variables()
            # The weights of a function are ours alone, unless the user gave native variables for them.
            if variables.params and (layer.handle.params is None or variables.owners is not None):
                return True
        return False

    def held(self, *, state: bool = False) -> dict[str, Any]:
        """Return the variables that other layers of this host have for these weights, to tie to.

        With `state`, also those for the state, where the same wrapped layer is embedded again.
        """
        weights = self._index().params
        pairs = {name: _HOST_COPIES.get((id(entry.record), self.host)) for name, entry in weights.items()}
        for link in self._all_links() if state else ():
            if link.host is self._framework:
                pairs |= {self.layers.prefixes[link.layer] + pair.key: pair for pair in link.state}
        return {name: pair.variable for name, pair in pairs.items() if pair is not None}

    def link(self, owner: object, store: Store, variables: Mapping[str, Any]) -> None:
        """Keep the host's variables and the model's equal from now on, whichever side changes them.

        Args:
            owner: The host layer. The link ends, after a last look, once this has been collected.
            store: How to read and write the variables. With a `SharingStore`, both sides use the same
                memory where the guest's plugin allows it.
            variables: What the store knows each by, under its name in the model.
        """
        index = self._index()
        entries = {name: e for name, e in (index.params | index.state).items() if name in variables}
        pairs: dict[WrappedLayer, list[Pair]] = {}
        for name, entry in entries.items():
            record = entry.record if name in index.params else None
            pair = Pair(name, entry.name, variables[name], record)
            pairs.setdefault(entry.layer, []).append(pair)
            if record is not None:
                _HOST_COPIES[id(record), self.host] = pair
        self._links = [Link(layer, self._framework, store, own, owner) for layer, own in pairs.items()]
        for link in self._links:
            link.siblings, link.waiting = self._links, self.waiting
            link.start()
        self.require_separate_weights()
        for link in self._links:
            link.attach()
        self._is_exposed_when_linked = self.is_exposed

    @property
    def is_linked(self) -> bool:
        """Whether `link` has tied any variables to a host's."""
        return bool(self._links)

    @property
    def has_other_hosts(self) -> bool:
        """Whether another host layer holds any of the weights. It must get each step before its own."""
        return any(len(link.layer.links) > 1 or link.peers() for link in self._links)

    @property
    def must_follow_steps(self) -> bool:
        """Whether the host must call `sync` and `constrain` after each step, and not at the next use.

        Either side may stop sharing its memory, so ask again after each forward pass.
        """
        if self.constrained or self.has_other_hosts:
            return True
        shares_all = all(pair.is_shared for link in self._links for pair in link.weights)
        return self._is_exposed_when_linked and not shares_all

    def overwrite_host(self, names: Collection[str] | None = None) -> None:
        """Give all or some of the host's variables the model's values, as when it has only allocated them."""
        for link in self._links:
            link.overwrite_host(names)

    def _all_links(self) -> list[Link]:
        """Return the links of this guest, and of the other hosts that hold its layers."""
        return [link for layer in self.layers.prefixes for link in layer.links if isinstance(link, Link)]

    def _peers(self) -> list[Link]:
        """Return the links of the hosts that hold the same native weights in other wrapped layers."""
        return [peer for link in self._links for peer in link.peers()]

    def was_written_since(self, time: int, *, apart_from: ByLayer[Any]) -> bool:
        """Return whether the native object's weights have changed after that `tick`, as far as links tell."""
        return any(
            link.guest_was_written_since(time, apart_from=apart_from.get(link.layer, ()))
            for link in self._links
        )

    def notice_writes(self) -> None:
        """Make waiting backward passes stale if a host has written to a weight in shared memory."""
        for link in self._all_links():
            link.notice_writes()

    @delays_interrupts
    def sync(self, values: Mapping[str, Any] | None = None) -> None:
        """Bring the host's values into the model: those of its variables, or the given ones."""
        if values is not None:
            for own in self._links:
                own.pull(values)
        for _, layer in self.layers:
            for link in layer.links:
                if values is None or link not in self._links:
                    link.pull()
        for peer in self._peers():
            peer.pull()
        if values is not None and not self._links:
            for layer, own_values in by_layer(self.layers, values).items():
                write_differing(layer, own_values)

    def take_assigned(self, values: Mapping[str, Any]) -> None:
        """Like `sync`, for values that a user has just assigned to the host's variables.

        They replace an earlier write to the native object, even if they are what the host held before.
        """
        for link in self._links:
            link.let_host_win([pair for pair in link.pairs if pair.name in values])
        self.sync(values)

    def publish_state(self) -> None:
        """Bring the state that a pass has moved into the hosts."""
        for link in self._all_links():
            if link.state:
                link.push_writes(link.state)
