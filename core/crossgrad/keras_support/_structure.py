"""The graph of a Functional model and the shapes recorded in it, which no public API reads or changes."""

from collections.abc import Iterable, Sized
from types import ModuleType
from typing import Any, NamedTuple

from .._kernel.contract import Side
from ._compat import COMPILED_FUNCTIONS
from ._lookup import private_attribute, require_attributes

_PURPOSE = "resize a Keras model"


class Node(NamedTuple):
    """One use of a layer or an operation in a graph."""

    operation: Any
    input_tensors: list[Any]
    outputs: list[Any]

    def tensors(self, side: Side) -> list[Any]:
        return self.input_tensors if side == "input" else self.outputs


def _read_node(keras: ModuleType, node: Any) -> Node:
    return Node(*[private_attribute(keras, node, field, _PURPOSE) for field in Node._fields])


def graph_nodes(keras: ModuleType, model: Any) -> list[Node]:
    """Return the nodes of a model's graph. A Sequential has none until it knows its input's shape."""
    if isinstance(model, keras.Sequential):
        model = private_attribute(keras, model, "_functional", _PURPOSE)
        if model is None:
            return []
    by_depth = private_attribute(keras, model, "_nodes_by_depth", _PURPOSE)
    return [_read_node(keras, node) for nodes in by_depth.values() for node in nodes]


def sublayers(keras: ModuleType, layer: Any, *, recursive: bool) -> list[Any]:
    """Return a layer's sublayers in the order of assignment. Only a `keras.Model` lists them publicly."""
    flatten_layers = private_attribute(keras, layer, "_flatten_layers", _PURPOSE)
    return flatten_layers(include_self=False, recursive=recursive)


def is_from_keras(definition: Any) -> bool:
    """Return whether a class or a function is Keras's own, and not the user's."""
    return definition.__module__.startswith("keras.")


def require_resizable(keras: ModuleType, dense: Any, layers: Iterable[Any]) -> None:
    """Check all that resizing sets, before it changes anything. `layers` are all of the model's."""
    require_attributes(keras, dense, ["_inbound_nodes", "_build_shapes_dict", "_layers"], _PURPOSE)
    require_attributes(keras, dense.kernel, ["_value", "_shape"], _PURPOSE)
    # These have names so that they do not use up one of Keras's automatic names.
    require_attributes(keras, keras.KerasTensor((1,), name="probe"), ["_shape"], _PURPOSE)
    require_attributes(keras, keras.layers.InputLayer((1,), name="probe"), ["_batch_shape"], _PURPOSE)
    for layer in layers:
        if isinstance(layer, keras.Model):
            require_attributes(keras, layer, COMPILED_FUNCTIONS, _PURPOSE)


def replace_storage(variable: Any, storage: Any) -> None:
    """Give a variable new contents of any shape. A built layer refuses to take a new variable."""
    variable._value = storage
    variable._shape = tuple(storage.shape)


def _set_width(tensors: Iterable[Any], width: int) -> None:
    for tensor in tensors:
        tensor._shape = (*tensor.shape[:-1], width)


def _is_one_shape(shape: Any) -> bool:
    """It is a tuple, or a back end's own class of shapes. Several inputs have a list or a dict of them."""
    return isinstance(shape, Sized) and not isinstance(shape, list | dict) and len(shape) > 0


def declare_width(keras: ModuleType, step: Any, side: Side, width: int) -> None:
    """Correct the shapes that Keras has recorded on one side of a step. It checks and saves them.

    The step may be no Keras layer, and then records none.
    """
    for node in getattr(step, "_inbound_nodes", ()):
        _set_width(_read_node(keras, node).tensors(side), width)
    if side == "output":
        return
    build_shapes = getattr(step, "_build_shapes_dict", None) or {}
    for key, shape in build_shapes.items():
        if _is_one_shape(shape):
            build_shapes[key] = (*shape[:-1], width)
    for layer in getattr(step, "_layers", ()):
        if isinstance(layer, keras.layers.InputLayer):
            layer._batch_shape = (*layer.batch_shape[:-1], width)
            _set_width([layer.output], width)
