"""An embedded layer's part of Keras's files and graphs. A file holds its variables, and none of its code."""

import contextlib
import dataclasses
import functools
import inspect
import json
import re
from collections.abc import Callable, Mapping
from types import CodeType, ModuleType
from typing import Any

import numpy as np

from .._kernel.errors import ArgumentError, CrossgradError, NotSupportedError, ShapeError
from .._kernel.tree import flatten
from .._models.model import as_model
from ..embedding import Guest

_NAMES = "names"


def variable_name(name: str) -> str:
    """Return a weight's name without the characters that Keras refuses in a variable's."""
    return re.sub(r"[^A-Za-z0-9.]", "_", name)


def _how_to_load(name: str, host: str) -> str:
    return (
        f"The layer {name!r} is a crossgrad guest, and a file holds only its weights. Build the guest again "
        f"and pass it: keras.models.load_model(path, custom_objects={{{name!r}: guest}}). In a program that "
        f"has not called cg.embed yet, or to set output_shapes, pass cg.embed(guest, {host!r}) there."
    )


def layer_config(keras: ModuleType, layer: Any, guest: Guest) -> dict[str, Any]:
    """Return what the `get_config` of a layer that hosts `guest` returns."""
    # Only the frames tell that Keras is saving a model in order to pickle or copy it.
    if is_called_from(keras.Model.__reduce__):
        raise NotSupportedError(
            f"Keras pickles and copies a model through a .keras file, which would lose the embedded "
            f"{guest.name!r}. Pickle or copy the embedded layer itself, or use save and load_model."
        )
    return {
        "name": layer.name,
        "trainable": layer.trainable,
        "add_losses": guest.add_losses,
        "needs_output_shapes": guest.output_shapes is not None,
        "order": list(layer.named_variables),
        # Keras prints the config if it does not know this class, which is when the advice is needed.
        "how_to_load": _how_to_load(layer.name, guest.host),
    }


def guest_for_config(keras: ModuleType, config: Mapping[str, Any], host: str, layer_class: type) -> Guest:
    """Return a guest on what the user has passed under the layer's name in `custom_objects`.

    That may be a `layer_class`, which keeps its guest as `_guest`.
    """
    name = config["name"]
    model, output_shapes = keras.saving.get_registered_object(name), None
    if model is None:
        raise ArgumentError(_how_to_load(name, host))
    if isinstance(model, layer_class):
        given = vars(model)["_guest"]
        model, output_shapes = given.model, given.output_shapes
    if config["needs_output_shapes"] and output_shapes is None:
        raise ArgumentError(
            f"the layer {name!r} was saved with output_shapes, which a file cannot hold. Pass "
            f"custom_objects={{{name!r}: cg.embed(guest, {host!r}, output_shapes=...)}}."
        )
    return Guest(as_model(model), host, output_shapes=output_shapes, add_losses=config["add_losses"])


def save_variables(variables: Mapping[str, Any], store: Any) -> None:
    """Save in the model's order, because Keras's own order depends on which weights are frozen."""
    for index, variable in enumerate(variables.values()):
        store[str(index)] = variable
    store[_NAMES] = np.frombuffer(json.dumps(list(variables)).encode(), np.uint8)


def load_variables(model_name: str, variables: Mapping[str, Any], store: Any) -> None:
    """Match by name where the file has the same names, and otherwise by position, as Keras does."""
    keys, names = set(store.keys()), list(variables)
    if _NAMES in keys:
        saved_names = json.loads(np.asarray(store[_NAMES]).tobytes())
        if sorted(saved_names) == sorted(names):
            names = saved_names
    shapes = [tuple(variables[name].shape) for name in names]
    saved = [np.shape(store[str(index)]) for index in range(len(keys - {_NAMES}))]
    if saved != shapes:
        raise ShapeError(f"{model_name!r} has variables of shapes {shapes}, and the file has {saved}")
    for index, name in enumerate(names):
        variables[name].assign(store[str(index)])


def load_guests_variables(guest: Guest, variables: Mapping[str, Any], store: Any) -> None:
    """Do as `load_variables`. A file of the first release has no names, and the variables that it knew."""
    keys = set(store.keys())
    former = None if _NAMES in keys else guest.former_variables()
    if former is None or len(keys) != len(former.names):
        load_variables(guest.name, variables, store)
        return
    stored = {old: np.asarray(store[str(index)]) for index, old in enumerate(former.names)}
    for name, value in former.upgrade(stored).items():
        variables[name].assign(value)
    former.warn_of_unstored()


def output_shape(keras: ModuleType, compute_spec: Callable[[Any], Any], input_shape: Any, dtype: str) -> Any:
    """Do what `compute_output_shape` asks. The inputs are taken to be of `dtype`, or else integers."""

    def shapes_for(dtype: str) -> Any:
        inputs = keras.tree.map_shape_structure(lambda shape: keras.KerasTensor(shape, dtype), input_shape)
        return keras.tree.map_structure(lambda y: y.shape, compute_spec(inputs))

    try:
        return shapes_for(dtype)
    except CrossgradError:
        with contextlib.suppress(CrossgradError):
            return shapes_for("int64")
        raise


def plain(value: Any) -> Any:
    """Return mappings and dataclasses as dicts of tensors, since a functional model can carry no others."""
    if isinstance(value, Mapping):
        return {key: plain(child) for key, child in value.items() if _holds_arrays(child)}
    if dataclasses.is_dataclass(value):
        return plain({field.name: getattr(value, field.name) for field in dataclasses.fields(value)})
    if isinstance(value, list | tuple):
        children = list(map(plain, value))
        if hasattr(value, "_make"):  # a named tuple
            return value._make(children)
        return tuple(children) if isinstance(value, tuple) else children
    return value


def _holds_arrays(value: Any) -> bool:
    arrays, _ = flatten(value)
    return bool(arrays)


@functools.cache
def _code_within(function: Callable[..., Any]) -> dict[int, CodeType]:
    """Return the code of a function and of the functions defined in it, by id."""
    found = [inspect.unwrap(function).__code__]
    for code in found:
        found += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return {id(code): code for code in found}


def is_called_from(function: Callable[..., Any]) -> bool:
    """Return whether a function, or one that it defines, is among the callers."""
    codes, frame = _code_within(function), inspect.currentframe()
    while frame is not None and id(frame.f_code) not in codes:
        frame = frame.f_back
    return frame is not None
