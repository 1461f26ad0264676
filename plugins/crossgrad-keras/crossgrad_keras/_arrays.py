"""Keras has no arrays of its own, so the back end's plugin converts them."""

from collections.abc import Sequence
from typing import Any

import keras

from crossgrad import ConversionError
from crossgrad.plugin import Portable, convert, hookimpl, with_context

from ._backend import HOOKS, NAME
from ._compat import storage_of


@hookimpl
def convert_outputs(arrays: Sequence[Any]) -> list[Portable]:
    return HOOKS.convert_outputs([_values_of(x) if isinstance(x, keras.Variable) else x for x in arrays])


def _values_of(variable: keras.Variable) -> Any:
    storage = storage_of(variable)
    return variable.value if storage is None else storage


@hookimpl
def convert_inputs(arrays: Sequence[Portable], device: str | None, for_model: bool) -> list[Any]:
    try:
        return HOOKS.convert_inputs(arrays, device, for_model)
    except ConversionError as error:
        raise with_context(error, f"Keras is running on {NAME}") from error


@hookimpl
def list_devices() -> list[str]:
    return HOOKS.list_devices()


@hookimpl
def full_precision() -> Any:
    return HOOKS.full_precision()


def on_device(array: Any, device: str | None) -> Any:
    """Return a copy of any framework's array as the back end's, on a device."""
    (moved,) = HOOKS.convert_inputs(HOOKS.convert_outputs([convert(array, NAME, copy=True)]), device, False)
    return moved
