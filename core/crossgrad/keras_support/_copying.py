"""Deep copies of Keras objects that do not go through a saved file.

Keras copies a layer by saving and loading it. That needs `get_config` and registered classes, unties
weights that two layers share, and forgets which single weights were frozen.
"""

import gc
from copy import deepcopy
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from .._compat.private_api import private_api
from .._models.model import Model
from ..embedding import Guest
from ._compat import COMPILED_FUNCTIONS
from ._lookup import private_attribute, require_attributes

_PURPOSE = "copy a model"


def is_a(value: Any, kinds: Any) -> bool:
    """Unlike `isinstance`, this does not believe a proxy object's `__class__`."""
    return issubclass(type(value), kinds)


class HostOfGuest:
    """A Keras layer that holds an embedded model, and has to be told when it is copied."""

    def sync_guest(self) -> None:
        """Make the layer's variables and the guest's equal. Called before the variables are read."""
        raise NotImplementedError

    def after_copying(self) -> None:
        """Called on a copy that has been made attribute by attribute, as part of a wrapped model."""
        raise NotImplementedError


class Copier:
    """Does what `copy.deepcopy` does, but copies Keras's objects attribute by attribute.

    Attributes:
        shared: The classes whose instances a copy shares with its original. Seed generators hold a module.
        opaque: The classes whose instances copy themselves, so that nothing in them is looked at.
    """

    def __init__(self, keras: ModuleType, memo: dict[int, Any]) -> None:
        self.keras = keras
        self.memo = memo
        self.shared: Any = ModuleType
        self.opaque: Any = Model | Guest | type | FunctionType | BuiltinFunctionType

    def referents(self, value: Any) -> list[Any]:
        """Return the objects that a value leads to directly."""
        return [] if is_a(value, self.shared | self.opaque) else gc.get_referents(value)

    def prepare(self, reachable: list[Any], originals: list[Any]) -> None:
        """Put the copies of the framework's special objects in the memo.

        `originals` are those that have an empty copy there, to be filled afterwards. `add_empty` adds more.
        """

    def fill(self) -> None:
        """Fill the empty copies that `prepare` has made itself."""

    def reindex(self) -> None:
        """Correct what those copies keep by id."""

    def add_empty(self, original: Any, originals: list[Any]) -> None:
        """Give an object an empty copy in the memo, so that deepcopy takes it as copied already."""
        kind: Any = type(original)
        self.memo[id(original)] = kind.__new__(kind)
        originals.append(original)

    def copy(self, root: Any) -> Any:
        memo = self.memo
        # Graph nodes are included because copying a deep model's nodes recursively would exhaust the stack.
        keras_kinds = (self._api("saving.keras_saveable.KerasSaveable"), self._api("ops.node.Node"))
        tracker_kind = self._api("utils.tracking.Tracker")
        without_tracking = self._api("utils.tracking.DotNotTrackScope")

        reachable = self._reachable(root)
        memo.setdefault(id(memo), []).append(reachable)  # keeps them alive, so that their ids are not reused
        hosts = [value for value in reachable if is_a(value, HostOfGuest)]
        for host in hosts:
            host.sync_guest()
        originals: list[Any] = []
        for value in reachable:
            if is_a(value, self.shared):
                memo[id(value)] = value
            elif is_a(value, keras_kinds):
                self.add_empty(value, originals)
        self.prepare(reachable, originals)

        # Filling a tracked container would register its entries with a tracker that is half made.
        with without_tracking():
            for original in originals:
                self._copy_attributes(original)
            self.fill()
            copied = deepcopy(root, memo)

        # Keras indexes some objects by id, and the copied indexes still have the originals' ids.
        for value in reachable:
            duplicate = memo.get(id(value))
            if type(duplicate) is tracker_kind:
                self._reindex_tracker(duplicate)
            elif is_a(duplicate, self.keras.Function):
                self._reindex_nodes(duplicate)
        self.reindex()
        for host in hosts:
            memo[id(host)].after_copying()
        return copied

    def _api(self, name: str) -> Any:
        return private_api(self.keras, f"keras.src.{name}", _PURPOSE)

    def _reachable(self, root: Any) -> list[Any]:
        """Return every object that `root` leads to and that has not been copied yet."""
        found, waiting = {}, [root]
        while waiting:
            value = waiting.pop()
            if id(value) not in found and id(value) not in self.memo:
                found[id(value)] = value
                waiting += self.referents(value)
        return list(found.values())

    def _copy_attributes(self, original: Any) -> None:
        """Fill the empty copy, leaving out the functions that close over the original."""
        if isinstance(original, self.keras.Model):
            require_attributes(self.keras, original, COMPILED_FUNCTIONS, _PURPOSE)
        attributes = vars(self.memo[id(original)])
        # `Layer.__new__` has already wrapped methods such as `build` for the copy.
        remade = {key for key, value in attributes.items() if isinstance(value, FunctionType)}
        for key, value in vars(original).items():
            if key in COMPILED_FUNCTIONS:
                attributes[key] = None  # Keras traces them again when they are needed
            elif key not in remade:
                attributes[key] = deepcopy(value, self.memo)

    def _reindex_tracker(self, tracker: Any) -> None:
        require_attributes(self.keras, tracker, ["config", "stored_ids"], _PURPOSE)
        tracker.stored_ids = {name: set(map(id, store)) for name, (_, store) in tracker.config.items()}

    def _reindex_nodes(self, function: Any) -> None:
        require_attributes(self.keras, function, ["_nodes", "_nodes_by_depth"], _PURPOSE)
        make_node_key = self._api("ops.function.make_node_key")
        keys = set()
        for nodes in function._nodes_by_depth.values():
            for node in nodes:
                operation = private_attribute(self.keras, node, "operation", _PURPOSE)
                uses = private_attribute(self.keras, operation, "_inbound_nodes", _PURPOSE)
                keys.add(make_node_key(operation, uses.index(node)))
        vars(function)["_nodes"] = keys
