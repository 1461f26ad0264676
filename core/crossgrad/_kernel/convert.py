"""Moves arrays between frameworks: out of one as portable arrays, then into the other."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from .arrays import (
    DType,
    NDArray,
    Portable,
    address_of,
    is_writeable,
    obstacle_to_sharing,
    on_cpu,
    private_copy,
)
from .declaration import Plugin
from .discovery import get_framework
from .errors import ArgumentError, ArgumentTypeError, ConversionError, type_name, with_context
from .framework import Framework
from .loading import hooks_of
from .tree import Structure, flatten, role_of, roles, show_path


def framework_of(array: Any) -> Framework:
    role: Any = roles.get(type(array)) or role_of(array)
    if type(role) is not Framework:
        raise ArgumentTypeError(f"expected an array, not a {type_name(array)}")
    return role


def export(arrays: Sequence[Any]) -> list[Portable]:
    """Return arrays of any frameworks as portable arrays, which may share their memory."""
    if len(arrays) == 1 or len(set(map(type, arrays))) == 1:
        return hooks_of(framework_of(arrays[0])).convert_outputs(arrays)
    by_framework: dict[Framework, list[int]] = {}
    for index, array in enumerate(arrays):
        by_framework.setdefault(framework_of(array), []).append(index)
    exported: list[Any] = [None] * len(arrays)
    for framework, indices in by_framework.items():
        group = hooks_of(framework).convert_outputs([arrays[index] for index in indices])
        for index, array in zip(indices, group, strict=True):
            exported[index] = array
    return exported


def export_named(arrays: Mapping[str, Any]) -> dict[str, Portable]:
    return dict(zip(arrays, export(list(arrays.values())), strict=True))


def to_numpy(array: Any) -> NDArray:
    """Return any framework's array as NumPy's. It may share memory, so do not write to it."""
    return on_cpu(export([array])[0])


def numpy_copies(arrays: Mapping[str, Any]) -> dict[str, NDArray]:
    return {name: np.array(on_cpu(array), order="C") for name, array in export_named(arrays).items()}


def admit(
    arrays: Sequence[Portable],
    framework: Framework,
    device: str | None,
    *,
    private: bool,
    dtypes: Sequence[DType] | None = None,
    for_model: bool = True,
) -> list[Any]:
    """Return portable arrays as the framework's, each copied once at most.

    Args:
        arrays: What `export` gave.
        framework: The framework to enter.
        device: Where the results must be. None leaves each where it is.
        private: Whether to make sure that writing to a result or to its source leaves the other alone.
        dtypes: What to cast each array to. None keeps their dtypes.
        for_model: Passed on to the `convert_inputs` hook.
    """
    plugin, hooks = framework.plugin, hooks_of(framework)
    # Most calls bring one NumPy array, and the loop below would show in a small model's time.
    if len(arrays) == 1 and type(only := arrays[0]) is np.ndarray and plugin.borrows:
        if not private and not dtypes and obstacle_to_sharing(only, plugin) is None:
            return hooks.convert_inputs(arrays, device, for_model)
        dtype = dtypes[0] if dtypes else only.dtype
        if private and dtype.isnative:
            return hooks.convert_inputs([private_copy(only, dtype, plugin)], device, for_model)
    ready = []
    for array, dtype in zip(arrays, dtypes or [array.dtype for array in arrays], strict=True):
        if not dtype.isnative:
            dtype = dtype.newbyteorder("=")
        if dtype != array.dtype:
            ready.append(_cast(array, dtype, framework, device))
        elif _must_copy(array, plugin, private):
            ready.append(private_copy(array, dtype, plugin))
        else:
            ready.append(array)
    return hooks.convert_inputs(ready, device, for_model)


def _must_copy(array: Portable, plugin: Plugin, private: bool) -> bool:
    if isinstance(array, np.ndarray) and not plugin.borrows:  # the plugin makes a copy of its own
        return not array.flags.c_contiguous or min(array.strides, default=1) <= 0  # as in a reversed row
    # A read-only NumPy view may still change through its base, so only a device array's flag is trusted.
    may_change = isinstance(array, np.ndarray) or is_writeable(array)
    return (private and may_change) or obstacle_to_sharing(array, plugin) is not None


def _cast(array: Portable, dtype: DType, receiver: Framework, device: str | None) -> Portable:
    try:
        return private_copy(array, dtype, receiver.plugin)
    except ConversionError:  # the framework of a device array lacks the dtype, so the receiver casts
        (received,) = export(admit([array], receiver, device, private=False))
        return private_copy(received, dtype, receiver.plugin)


def _with_position(
    error: ConversionError,
    retry: Callable[[Any], object],
    arrays: Sequence[Any],
    structure: Structure,
    root: str,
) -> Exception:
    """Retry the arrays one by one, and return an error that names the position of the one that fails."""
    for array, path in zip(arrays, structure.paths(), strict=True):
        try:
            retry([array])
        except ConversionError as culprit:
            return with_context(culprit, f"cannot convert {show_path(root, path)}")
    return with_context(error, f"cannot convert {root}")


def export_tree(arrays: Sequence[Any], structure: Structure, root: str) -> list[Portable]:
    """Export a flattened tree. An error names the position, calling the tree `root`."""
    try:
        return export(arrays)
    except ConversionError as error:
        raise _with_position(error, export, arrays, structure, root) from error.__cause__


def convert(tree: Any, framework: str, *, copy: bool | None = None) -> Any:
    """Convert every array in a nested value to a framework's, keeping shapes, dtypes and values.

    Args:
        tree: An array, or tuples, lists, mappings and dataclasses of them. Other values pass through.
        framework: The name of the framework to convert to.
        copy: None shares memory where that is safe, False shares or raises, True always copies.

    Raises:
        ConversionError: The framework lacks a dtype, or `copy=False` and an array cannot be shared.

    Examples:
        >>> batch = cg.convert({"x": np.ones((2, 3), "float32"), "name": "train"}, "torch")
        >>> batch["x"].dtype, batch["name"]
        (torch.float32, 'train')
    """
    target = get_framework(framework)
    if copy is not None and not isinstance(copy, bool):
        raise ArgumentError(f"copy must be None, True or False, not {copy!r}")
    arrays, structure = flatten(tree)
    try:
        return structure.unflatten(_convert(arrays, target, copy))
    except ConversionError as error:
        retry = functools.partial(_convert, target=target, copy=copy)
        raise _with_position(error, retry, arrays, structure, "tree") from error.__cause__


def _convert(arrays: list[Any], target: Framework, copy: bool | None) -> list[Any]:
    exported = export(arrays)
    if not copy and target.name == "numpy":
        # NumPy can hold any layout, and a read-only view stays read-only.
        converted = hooks_of(target).convert_inputs(exported, "cpu", False)
    else:
        converted = admit(exported, target, None, private=bool(copy), for_model=False)
    if copy is False:
        for source, before, after in zip(arrays, exported, export(converted), strict=True):
            _require_shared(source, before, after, target)
    return converted


def _is_shared(source: Any, before: Portable, after: Portable, plugin: Plugin) -> bool:
    """Return whether a result, exported as `after`, has the memory of its source, exported as `before`."""
    if 0 in before.shape:
        return True
    if isinstance(before, np.ndarray) and isinstance(after, np.ndarray):
        # A source that had to be copied on its way out gives a new address each time.
        again = export([source])[0]
        return isinstance(again, np.ndarray) and address_of(again) == address_of(before) == address_of(after)
    if isinstance(before, np.ndarray) or isinstance(after, np.ndarray) or obstacle_to_sharing(before, plugin):
        return False
    return before.address == after.address or None in (before.address, after.address)


def _require_shared(source: Any, before: Portable, after: Portable, target: Framework) -> None:
    if not _is_shared(source, before, after, target.plugin):
        obstacle = obstacle_to_sharing(before, target.plugin)
        reason = f" because {obstacle}" if obstacle else ""
        raise ConversionError(
            f"a {type_name(source)} ({before.dtype}, shape {before.shape}) cannot be shared with "
            f"{target.name}{reason}. Pass copy=None to allow a copy."
        )
