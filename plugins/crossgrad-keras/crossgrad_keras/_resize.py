"""The widths of a model's input and output: finding them, building from them and changing them."""

from typing import Any

import keras

from crossgrad.keras_support import Edges, build_for_width
from crossgrad.plugin import Side, Widths, hookimpl

from ._backend import backend
from ._compat import forget_torch_parameters
from ._handle import KerasHandle


@hookimpl
def get_widths(handle: KerasHandle) -> Widths:
    return Edges(keras, handle.native).widths()


@hookimpl
def initialize(handle: KerasHandle, inputs: list[Any] | None, widths: Widths) -> bool:
    if inputs is None and widths.n_in and not handle.variables().built:
        with handle.running():
            build_for_width(keras, handle.native, widths.n_in)
    return True


@hookimpl
def resize(handle: KerasHandle, side: Side, width: int) -> bool:
    with handle.running():
        Edges(keras, handle.native).resize(handle.parts(), side, width, backend().make_storage)
    for layer in handle.parts().layers.values():
        forget_torch_parameters(layer)
    handle.note_new_storage()
    return True
