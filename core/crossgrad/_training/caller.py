"""The edge of a model: results go back to the caller as private copies, in the caller's kind of array."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._kernel.arrays import DType, device_of, is_differentiable
from .._kernel.convert import admit, export, export_tree, framework_of
from .._kernel.discovery import get_framework
from .._kernel.errors import ConversionError, ShapeError
from .._kernel.framework import Framework
from .._kernel.tree import flatten, map_arrays, show_path

# An array's framework, device, shape and dtype. It is a plain tuple because every call makes one.
_Kind = tuple[Framework, str, tuple[int, ...], DType]


def _kind_of(array: Any) -> _Kind | None:
    framework = framework_of(array)
    if type(array) is np.ndarray and array.dtype.kind == "f":
        return framework, "cpu", array.shape, array.dtype
    try:
        (exported,) = export([array])
    except ConversionError:  # such as an array of text, which a user's converter may accept
        return None
    return framework, device_of(exported), exported.shape, exported.dtype


class Caller:
    """What a model's input was like, kept without holding on to the input."""

    __slots__ = ("kinds", "structure")

    def __init__(self, X: Any) -> None:
        arrays, self.structure = flatten(X)
        self.kinds = [_kind_of(array) for array in arrays]

    def outputs(self, Y: Any) -> Any:
        """Return `Y` in the framework and on the device of the first input array."""
        arrays, structure = flatten(Y)
        for kind in self.kinds:
            if kind is not None:
                framework, device, _, _ = kind
                break
        else:
            framework, device = get_framework("numpy"), "cpu"
        exported = export_tree(arrays, structure, "Y")
        return structure.unflatten(admit(exported, framework, device, private=True))

    def gradients(self, grads: Any, root: str = "dX", *, zeros_for_none: bool = True) -> Any:
        """Return gradients with each array like the one that it belongs to. Errors call them `root`."""
        if not self.kinds:  # the input was text, say, and its gradient is whatever a converter made of it
            return grads if root.startswith("dY") else self.outputs(grads)
        results: list[Any] = []
        for grad, kind in zip(self.structure.match(grads, root), self.kinds, strict=True):
            if kind is None or (grad is None and not zeros_for_none):
                results.append(None)
                continue
            framework, device, shape, dtype = kind
            if not is_differentiable(dtype):
                results.append(None)
                continue
            exported = [np.zeros(shape, dtype)] if grad is None else export([grad])
            if root.startswith("dY") and exported[0].dtype.kind == "c" and dtype.kind != "c":
                name = show_path(root, self.structure.paths()[len(results)])
                raise ShapeError(f"{name} is complex, and the array that it is the gradient of is {dtype}")
            if exported[0].shape != shape:
                name = show_path(root, self.structure.paths()[len(results)])
                raise ShapeError(
                    f"{name} has shape {exported[0].shape}, and the array that it is the gradient of has "
                    f"shape {shape}"
                )
            results += admit(exported, framework, device, private=True, dtypes=[dtype])
        return self.structure.mirror(results)


def detached_copy(tree: Any) -> Any:
    """Return a tree whose arrays are private copies in their own frameworks, for a user's converter."""

    def copy(array: Any) -> Any:
        framework = framework_of(array)
        if hasattr(array, "iloc"):  # a pandas object keeps its labels
            return array.copy()
        try:
            return admit(export([array]), framework, None, private=True)[0]
        except ConversionError:
            return array

    return map_arrays(copy, tree)
