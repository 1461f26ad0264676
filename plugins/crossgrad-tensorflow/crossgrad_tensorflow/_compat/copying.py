"""Deep copies of Keras objects that do not go through a saved file.

Keras copies a layer by saving and loading it. That needs `get_config` and registered classes, unties
weights that two layers share, and forgets which single weights were frozen.
"""

import gc
from copy import deepcopy
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import keras
import tensorflow as tf

from crossgrad import Model
from crossgrad.embedding import Guest
from crossgrad.plugin import private_api

from . import keras2
from .hosting import ObservedLayer
from .layers import COMPILED_FUNCTIONS
from .lookup import private_attribute, require_attributes

_PURPOSE = "copy a model"

# Seed generators hold a module, and models and optimizers hold a strategy. A copy shares them.
_SHARED = ModuleType | tf.distribute.Strategy
_COPY_THEMSELVES = tf.Tensor | tf.Variable | Model | Guest
_LEAVES = _SHARED | _COPY_THEMSELVES | type | FunctionType | BuiltinFunctionType | tf.Graph


def _keras_api(name: str) -> Any:
    return private_api(keras, f"keras.src.{name}", _PURPOSE)


def _is_a(value: Any, kinds: Any) -> bool:
    # Not isinstance, which would believe a proxy object's `__class__`.
    return issubclass(type(value), kinds)


def _is_tf_function(value: Any) -> bool:
    return _is_a(value, tf.types.experimental.PolymorphicFunction)


def _reachable(root: Any, memo: dict[int, Any]) -> list[Any]:
    """Return every object that `root` leads to and that has not been copied yet."""
    found, waiting = {}, [root]
    while waiting:
        value = waiting.pop()
        if id(value) not in found and id(value) not in memo:
            found[id(value)] = value
            if _is_tf_function(value):
                waiting.append(value.python_function)
            elif not _is_a(value, _LEAVES):
                waiting += gc.get_referents(value)
    return list(found.values())


def deep_copy(root: Any, memo: dict[int, Any]) -> Any:
    """Do what `copy.deepcopy` does, but copy Keras's objects attribute by attribute."""
    # Graph nodes are included because copying a deep model's nodes recursively would exhaust the stack.
    keras_kinds = (_keras_api("saving.keras_saveable.KerasSaveable"), _keras_api("ops.node.Node"))
    tracker_kind = _keras_api("utils.tracking.Tracker")
    without_tracking = _keras_api("utils.tracking.DotNotTrackScope")

    reachable = _reachable(root, memo)
    memo.setdefault(id(memo), []).append(reachable)  # keeps them alive, so that their ids are not reused
    hosts = [value for value in reachable if _is_a(value, ObservedLayer)]
    for host in hosts:
        host.sync_guest()
    for value in reachable:
        if _is_a(value, _SHARED):
            memo[id(value)] = value
        elif _is_a(value, tf.Variable):
            with tf.device(value.device):
                deepcopy(value, memo)

    # Each of these gets an empty object in the memo, so that deepcopy takes it as copied already.
    originals = [value for value in reachable if _is_a(value, keras_kinds)]
    functions = list(filter(_is_tf_function, reachable))
    owners = [getattr(function.python_function, "__self__", None) for function in functions]
    of_keras2 = [value for value in reachable if keras2.is_layer(value) or keras2.is_node(value)]
    for original in of_keras2:
        memo[id(original)] = object.__new__(type(original))
    originals += [owner for owner in owners if isinstance(owner, tf.Module) and id(owner) not in memo]
    for original in originals:
        kind: Any = type(original)
        memo[id(original)] = kind.__new__(kind)

    for function in functions:  # a clone has none of the traces, which hold the original's variables
        clone = private_attribute(tf, function, "_clone", _PURPOSE)
        memo[id(function)] = clone(deepcopy(function.python_function, memo))

    # Filling a tracked container would register its entries with a tracker that is half made.
    with without_tracking():
        for original in originals:
            _copy_attributes(original, memo)
        keras2.fill_copies(of_keras2, memo)
        copied = deepcopy(root, memo)

    # Keras indexes some objects by id, and the copied indexes still have the originals' ids.
    for value in reachable:
        duplicate = memo.get(id(value))
        if type(duplicate) is tracker_kind:
            _reindex_tracker(duplicate)
        elif _is_a(duplicate, keras.Function):
            _reindex_nodes(duplicate)
    keras2.reindex_copies(of_keras2, memo)
    for host in hosts:
        memo[id(host)].after_copying()
    return copied


def _copy_attributes(original: Any, memo: dict[int, Any]) -> None:
    """Fill the empty copy, leaving out the functions that close over the original."""
    if isinstance(original, keras.Model):
        require_attributes(keras, original, COMPILED_FUNCTIONS, _PURPOSE)
    attributes = vars(memo[id(original)])
    # `Layer.__new__` has already wrapped methods such as `build` for the copy.
    remade = {key for key, value in attributes.items() if isinstance(value, FunctionType)}
    for key, value in vars(original).items():
        if key in COMPILED_FUNCTIONS:
            attributes[key] = None  # Keras traces them again when they are needed
        elif key not in remade:
            attributes[key] = deepcopy(value, memo)


def _reindex_tracker(tracker: Any) -> None:
    require_attributes(keras, tracker, ["config", "stored_ids"], _PURPOSE)
    tracker.stored_ids = {name: set(map(id, store)) for name, (_, store) in tracker.config.items()}


def _reindex_nodes(function: Any) -> None:
    require_attributes(keras, function, ["_nodes", "_nodes_by_depth"], _PURPOSE)
    make_node_key = _keras_api("ops.function.make_node_key")
    keys = set()
    for nodes in function._nodes_by_depth.values():
        for node in nodes:
            operation = private_attribute(keras, node, "operation", _PURPOSE)
            uses = private_attribute(keras, operation, "_inbound_nodes", _PURPOSE)
            keys.add(make_node_key(operation, uses.index(node)))
    vars(function)["_nodes"] = keys
