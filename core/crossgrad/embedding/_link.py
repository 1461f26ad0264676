"""Keeps one layer's variables equal to those that a host trains."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, Protocol

from .._kernel.arrays import Portable, device_of, is_float
from .._kernel.convert import admit, export
from .._kernel.errors import StateError
from .._kernel.framework import Framework
from .._training.layer import WrappedLayer
from .._training.snapshots import write_differing
from .._training.weight_records import tick
from ._memory import batches, require_separate, same_values
from ._pair import Changed, Pair, Value, are_immutable
from ._store import SharingStore, Store

_ATTACHED: weakref.WeakSet[Link] = weakref.WeakSet()
_ATTACHING = threading.Lock()


def can_share(layer: WrappedLayer) -> bool:
    return layer.framework.plugin.mutable and "swap_variables" in layer.hooks.implemented


class WaitingCall(Protocol):
    def note_replaced(self, layer: WrappedLayer, values: Mapping[str, Portable]) -> None: ...


class Link:
    """A `HostLink`. Whichever side has changed a variable wins, and the host if both have.

    Where it can, it puts both sides in the same memory. Elsewhere it writes only what has changed,
    because a write makes waiting backward passes stale.

    Attributes:
        siblings: The links of all the model's layers to the same host layer, this one included.
        waiting: The calls that may still be differentiated. They are told of the values that it replaces.
    """

    def __init__(
        self, layer: WrappedLayer, host: Framework, store: Store, pairs: list[Pair], owner: object
    ) -> None:
        self.layer = layer
        self.host = host
        self.store = store
        self.pairs = pairs
        self.weights = [pair for pair in pairs if pair.record is not None]
        self.state = [pair for pair in pairs if pair.record is None]
        self.owner = weakref.ref(owner)
        self._guest_is_mutable = layer.framework.plugin.mutable
        self._sharing = store if can_share(layer) and isinstance(store, SharingStore) else None
        self._changes = 0
        # The array that each weight last was, where that tells what it holds.
        self._last_read: dict[Pair, tuple[Any, Value]] = {}
        # Where each weight lay when it was last found to overlap no other.
        self._known_separate: dict[Pair, Hashable] = {}
        self.siblings: Sequence[Link] = ()
        self.waiting: Collection[WaitingCall] = ()
        # Links that hold some of these weights through another wrapper of the native object.
        self._peers: weakref.WeakSet[Link] = weakref.WeakSet()

    def start(self) -> None:
        """Share what can be shared."""
        hosts = {} if self._sharing is None else self._read_host(self.pairs)
        with self.layer.lock:
            for pair, guest in zip(self.pairs, self._read_guest(self.pairs), strict=True):
                host = hosts.get(pair)
                if host is not None and (host.lies_with(guest) or same_values(host.array, guest.array)):
                    self._share_or_agree(pair, host, guest)
                else:
                    pair.assume_host_has(guest)

    def attach(self) -> None:
        """Have the layer, and other hosts of its weights, keep this link up to date from now on."""
        records = {pair.record for pair in self.weights}
        with _ATTACHING:
            for other in _ATTACHED:
                # A host that holds copies ties such weights to one variable, and needs no help.
                is_tied = other.host is self.host and self._sharing is None
                is_apart = other.layer is not self.layer and not is_tied
                if is_apart and any(pair.record in records for pair in other.weights):
                    self._peers.add(other)
                    other._peers.add(self)
            _ATTACHED.add(self)
        self.layer.add_link(self)

    def peers(self) -> list[Link]:
        """Return the links to the same weights that belong to other layers."""
        if not self._peers:
            return []
        with _ATTACHING:
            return [peer for peer in self._peers if peer in peer.layer.links]

    def pull(self, values: Mapping[str, Any] | None = None) -> None:
        """Reconcile both sides. `values` stand for the host's variables, and only they are looked at."""
        pairs = self.pairs if values is None else [pair for pair in self.pairs if pair.name in values]
        if self._reconcile(pairs, values):
            for link in (*self.layer.links, *self.peers()):
                if link is not self:
                    link.push()
        if self.owner() is None:  # the host layer is gone, and its last values have now been taken in
            self.layer.remove_link(self)

    def push(self) -> None:
        self._reconcile(self.pairs)

    def push_writes(self, pairs: list[Pair]) -> dict[str, Portable]:
        """Give the host what a pass has just written, and return what those variables held before.

        It is quicker than `push` if that is nothing.
        """
        with self.layer.lock:
            if self.layer.is_borrowing:
                return {}
            guests = zip(pairs, self._read_guest(pairs), strict=True)
            written = [
                pair
                for pair, guest in guests
                if guest is not pair.guest_seen and pair.guest_has_changed(guest)
            ]
            self._written_in_place(pairs)  # these writes are the guest's own, and leave its pass valid
            before = {pair.key: pair.guest_seen.array for pair in written}
        self._reconcile(written)
        return before

    def guest_was_written_since(self, time: int, *, apart_from: Collection[str]) -> bool:
        """Return whether a weight has changed on the guest's side after that `tick`.

        A write to shared memory does not show here.
        """
        pairs = [pair for pair in self.weights if pair.key not in apart_from]
        with self.layer.lock:
            guests = zip(pairs, self._read_guest(pairs), strict=True)
            return any(pair.written_at > time or pair.guest_has_changed(guest) for pair, guest in guests)

    def undo_writes(self) -> None:
        """Give the guest back the values that it had when both sides last agreed."""
        with self.layer.lock:
            write_differing(self.layer, {pair.key: pair.guest_seen.array for pair in self.pairs})

    def overwrite_host(self, names: Collection[str] | None = None) -> None:
        """Give the host the guest's values, or the named ones, whatever it holds."""
        hosts = self._read_host([pair for pair in self.pairs if names is None or pair.name in names])
        with self.layer.lock:
            self._changes += 1
            for pair, host, guest in self._both_sides(hosts):
                self._give(pair, host, guest)

    def let_host_win(self, pairs: list[Pair]) -> None:
        """Count on the host to hold the guest's values. If it holds others, even its old ones, they win."""
        if not pairs:
            return
        with self.layer.lock:
            for pair, guest in zip(pairs, self._read_guest(pairs), strict=True):
                if not pair.is_shared and pair.guest_has_changed(guest):
                    pair.assume_host_has(guest)

    def notice_writes(self) -> None:
        """Make waiting backward passes stale if the host has written to a shared weight."""
        if self._sharing is not None:
            self.layer.mark_changed(self._written_in_place(self.weights))

    def _written_in_place(self, pairs: list[Pair]) -> list[str]:
        if self._sharing is None:
            return []
        keys = []
        for pair in pairs:
            if pair.is_shared and (version := self._sharing.version(pair.variable)) != pair.version:
                pair.version = version
                keys.append(pair.key)
        return keys

    # Reading

    def _read_host(self, pairs: list[Pair], values: Mapping[str, Any] | None = None) -> dict[Pair, Value]:
        """Return what the host holds, leaving out what it cannot give now."""
        if values is None:
            arrays = self.store.read([pair.variable for pair in pairs])
        else:
            arrays = [values[pair.name] for pair in pairs]
        present = {pair: array for pair, array in zip(pairs, arrays, strict=True) if array is not None}
        arrays = list(present.values())
        is_fixed = are_immutable(arrays)
        return {pair: Value(array, is_fixed) for pair, array in zip(present, export(arrays), strict=True)}

    def _read_guest(self, pairs: Sequence[Pair]) -> list[Value]:
        params, state, *_ = self.layer.variables()
        try:
            arrays = [params[pair.key] if pair.key in params else state[pair.key] for pair in pairs]
        except KeyError as missing:
            raise StateError(
                f"{missing} of {self.layer.label()} has been removed, or tied to another weight, since the "
                "model was embedded. Undo that, or embed a copy."
            ) from None
        if not self.layer.framework.plugin.fixed_arrays:
            is_fixed = not self._guest_is_mutable
            return [Value(array, is_fixed) for array in export(arrays)]
        known = self._last_read
        new = {
            pair: array
            for pair, array in zip(pairs, arrays, strict=True)
            if pair not in known or known[pair][0] is not array
        }
        for (pair, array), exported in zip(new.items(), export(list(new.values())), strict=True):
            known[pair] = array, Value(exported, is_fixed=True)
        return [known[pair][1] for pair in pairs]

    def _both_sides(self, hosts: dict[Pair, Value]) -> list[tuple[Pair, Value, Value]]:
        return list(zip(hosts, hosts.values(), self._read_guest(list(hosts)), strict=True))

    # Reconciling

    def _reconcile(self, pairs: list[Pair], values: Mapping[str, Any] | None = None) -> bool:
        """Return whether the guest has taken anything from the host."""
        while pairs:
            # The host is read without the lock, since it may wait for a backward pass that needs the lock.
            # If another thread reconciles meanwhile, what was read may be out of date.
            changes = self._changes
            hosts = self._read_host(pairs, values)
            with self.layer.lock:
                if self.layer.is_borrowing:
                    break
                if changes == self._changes:
                    return self._settle(hosts)
        return False

    def _settle(self, hosts: dict[Pair, Value]) -> bool:
        self.notice_writes()
        guest_has_taken, to_copy = self._settle_without_copying_to_guest(hosts)
        for batch in batches([hosts[pair].array for pair in to_copy]):
            self._copy_to_guest({pair: hosts[pair] for pair in to_copy[batch]})
        return guest_has_taken

    def _settle_without_copying_to_guest(self, hosts: dict[Pair, Value]) -> tuple[bool, list[Pair]]:
        """Return whether the host has changed anything, and the pairs that are left to copy.

        It is a call of its own so that the guest's old arrays can be freed as they are replaced.
        """
        changed = []
        for pair, host, guest in self._both_sides(hosts):
            side = pair.compare(host, guest)
            if side is not Changed.NEITHER:
                self._require_fit(pair, host.array, guest.array)
                changed.append((side, pair, host, guest))
        self._changes += bool(changed)
        to_copy = {}
        for side, pair, host, guest in changed:
            if side is Changed.BOTH_ALIKE:
                self._agree(pair, host, guest)
            elif side is Changed.GUEST:
                pair.written_at = tick()
                self._give(pair, host, guest)
            elif self._sharing is not None and (pair.is_shared or self._may_share(pair, host, guest)):
                self._move_guest(pair, host, guest)
            else:
                to_copy[pair] = guest
        if to_copy and self._guest_is_mutable:
            self._require_separate(to_copy)
        return Changed.HOST in [side for side, _, _, _ in changed], list(to_copy)

    def _agree(self, pair: Pair, host: Value, guest: Value) -> None:
        pair.agree(host, guest)
        self._written_in_place([pair])

    def _may_share(self, pair: Pair, host: Value, guest: Value) -> bool:
        """A cast carries over to the other side only if the two were shared before it."""
        return (
            self._sharing is not None
            and (pair.is_shared or host.array.dtype == guest.array.dtype)
            and device_of(host.array) == device_of(guest.array)
            and self._sharing.may_share(pair.variable)
        )

    def _share_or_agree(self, pair: Pair, host: Value, guest: Value) -> None:
        if self._sharing is not None and self._may_share(pair, host, guest) and self._is_live(pair, guest):
            (borrowed,) = admit([guest.array], self.host, None, private=False)
            self._sharing.share(pair.variable, borrowed)
            host = self._read_host([pair])[pair]
        self._agree(pair, host, guest)

    def _is_live(self, pair: Pair, guest: Value) -> bool:
        """A plugin may give a new copy of a variable each time, and a write to that would be lost."""
        return guest.lies_with(self._read_guest([pair])[0])

    def _give(self, pair: Pair, host: Value, guest: Value) -> None:
        if not self._may_share(pair, host, guest):
            (value,) = admit([guest.array], self.host, None, private=True, dtypes=[host.array.dtype])
            self.store.write(pair.variable, value)
            host = self._read_host([pair])[pair]
        self._share_or_agree(pair, host, guest)

    def _move_guest(self, pair: Pair, host: Value, guest: Value) -> None:
        """Point the guest at the host's memory, or else at a copy. Others may still use its old memory."""
        shares = self._may_share(pair, host, guest)
        dtype = host.array.dtype if shares else guest.array.dtype
        layer = self.layer
        (value,) = admit([host.array], layer.framework, layer.device, private=not shares, dtypes=[dtype])
        if not same_values(host.array, guest.array):
            layer.mark_changed([pair.key])
        layer.hooks.swap_variables(layer.handle, {pair.key: value})
        self._agree(pair, host, self._read_guest([pair])[0])

    def _copy_to_guest(self, hosts: dict[Pair, Value]) -> None:
        if self._guest_is_mutable:
            # The copy to compare with comes first, so that a write by another thread cannot get between.
            hosts = {pair: host.fixed() for pair, host in hosts.items()}
        # Two immutable frameworks can hold the same buffer.
        may_borrow = not self._guest_is_mutable and all(host.is_fixed for host in hosts.values())
        values = {pair.key: host.array for pair, host in hosts.items()}
        for call in list(self.waiting) if self.waiting else ():
            call.note_replaced(self.layer, {pair.key: pair.guest_seen.array for pair in hosts if pair.record})
        self.layer.write(values, [pair.guest_seen.array.dtype for pair in hosts], private=not may_borrow)
        for (pair, host), guest in zip(hosts.items(), self._read_guest(list(hosts)), strict=True):
            pair.agree(host, guest)

    def _require_separate(self, guests: dict[Pair, Value]) -> None:
        """Raise if a weight that is about to be overwritten overlaps another, in any of the layers."""
        known = self._known_separate
        if all(known.get(pair) == guests[pair].place() for pair in self._trainable(guests)):
            return
        copied: dict[Pair, Value] = {}
        for link in self.siblings:
            if link._guest_is_mutable:
                pairs = link._trainable([pair for pair in link.weights if not pair.is_shared])
                copied.update(zip(pairs, link._read_guest(pairs), strict=True))
        require_separate({pair.name: guest.array for pair, guest in copied.items()}, self.host.name)
        places = {pair: guest.place() for pair, guest in copied.items()}
        for link in self.siblings:
            link._known_separate = places

    def _trainable(self, pairs: Collection[Pair]) -> list[Pair]:
        frozen = self.layer.variables().frozen
        return [pair for pair in pairs if pair.record and pair.key not in frozen]

    def _require_fit(self, pair: Pair, host: Portable, guest: Portable) -> None:
        """The host may cast a variable to another floating-point dtype, and so may a guest that shares it."""
        before = pair.guest_seen.array
        if host.shape == guest.shape == before.shape and host.dtype == guest.dtype == before.dtype:
            return
        for whose, now, may_cast in (("the host's", host, True), ("the model's own", guest, pair.is_shared)):
            is_cast = now.dtype != before.dtype
            bad_cast = is_cast and not (may_cast and is_float(now.dtype) and is_float(before.dtype))
            if now.shape != before.shape or bad_cast:
                raise StateError(
                    f"{pair.name!r} was {before.dtype} {before.shape} when {self.layer.label()} was "
                    f"embedded in {self.host.name}, and {whose} is now {now.dtype} {now.shape}. Undo that, "
                    "and cast or resize a model before embedding it."
                )
