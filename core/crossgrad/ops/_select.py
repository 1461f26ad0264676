"""Chooses a framework's operations: by name, by array or by scope."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._kernel.arrays import is_float, numpy_dtype
from .._kernel.devices import parse_device, require_device
from .._kernel.discovery import get_framework, usable_frameworks
from .._kernel.errors import ArgumentError, ArgumentTypeError, PluginError, type_name
from .._kernel.framework import Framework
from .._kernel.loading import hooks_of
from .._kernel.ops_scope import Scope, current_scope
from .._kernel.tree import role_of
from ._base import plain_python
from ._ops import Ops
from ._primitives import Primitives

_primitives: dict[Framework, Primitives] = {}


def primitives_of(framework: Framework) -> Primitives:
    if framework not in _primitives:
        found = hooks_of(framework).array_ops()
        if not isinstance(found, Primitives):
            raise PluginError(
                f"The hook array_ops of {framework.name!r} must return a crossgrad.ops.Primitives, "
                f"not a {type_name(found)}."
            )
        _primitives.setdefault(framework, found)
    return _primitives[framework]


@functools.lru_cache(256)
def _ops(framework: Framework, device: str | None, floatx: str, epsilon: float) -> Ops:
    if framework is get_framework("numpy") and device not in (None, "cpu"):
        framework = next(each for each in usable_frameworks() if each.plugin.numpy_on_gpu)
    return Ops(framework, primitives_of(framework), Scope(framework.name, device, floatx, epsilon))


def _owner(array: Any) -> Framework:
    role = role_of(array)
    if isinstance(role, Framework):
        return role
    for framework, primitives in list(_primitives.items()):
        if isinstance(array, primitives.variable_types):
            return framework
    raise ArgumentTypeError(f"get_ops takes a framework's name or an array, not a {type_name(array)}")


@plain_python
def get_ops(framework_or_array: Any = None) -> Ops:
    """Return the portable operations of a framework, given its name or one of its arrays.

    With no argument it is the framework of the innermost `use_ops`, or NumPy. That scope also decides
    `floatx` and `epsilon`. New arrays go on the given array's device.

    Examples:
        >>> def energy(x):
        ...     ops = cg.get_ops(x)
        ...     return ops.sum(ops.square(x))
        >>> float(energy(np.array([3.0, 4.0]))), energy(torch.tensor([3.0, 4.0]))
        (25.0, tensor(25.))
    """
    scope = current_scope.get()
    if framework_or_array is None or isinstance(framework_or_array, str):
        framework = get_framework(scope.framework if framework_or_array is None else framework_or_array)
        device = scope.device if framework.name == scope.framework else None
    else:
        framework = _owner(framework_or_array)
        device = primitives_of(framework).device(framework_or_array)
    return _ops(framework, device, scope.floatx, scope.epsilon)


def _floatx(floatx: Any) -> str:
    with contextlib.suppress(TypeError, AttributeError):
        dtype = numpy_dtype(floatx) if isinstance(floatx, str) else np.dtype(floatx)
        if floatx is not None and is_float(dtype) and 2 <= dtype.itemsize <= 8:
            return dtype.name
    raise ArgumentError(f"floatx must be 'float16', 'bfloat16', 'float32' or 'float64', not {floatx!r}")


@plain_python
@contextlib.contextmanager
def use_ops(
    framework: str, device: str | None = None, floatx: Any = "float32", epsilon: float = 1e-7
) -> Iterator[Ops]:
    """Choose, for this thread or task, what a bare `get_ops()` returns. Scopes nest.

    Built-in layers that are created inside keep their weights on `device`, in `floatx`.

    Args:
        framework: The framework's name.
        device: Where new arrays go. None leaves that to the framework.
        floatx: The dtype of new floating-point arrays.
        epsilon: What `batch_norm` adds to the variance, and the least probability in a cross-entropy.
    """
    chosen = get_framework(framework)
    if not isinstance(epsilon, int | float | np.floating) or not 0 <= epsilon < math.inf:
        raise ArgumentError(f"epsilon must be a finite number that is not negative, not {epsilon!r}")
    if device is None and chosen.plugin.numpy_on_gpu:
        device = primitives_of(chosen).default_device()
    if device is not None:
        device = parse_device(device)
        require_device(chosen, device)
    token = current_scope.set(Scope(chosen.name, device, _floatx(floatx), float(epsilon)))
    try:
        yield get_ops()
    finally:
        current_scope.reset(token)
