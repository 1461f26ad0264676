"""Says under which key a model's traces are valid, or that it must run eagerly."""

import warnings
from collections.abc import Hashable

from crossgrad import ArgumentTypeError, CrossgradWarning
from crossgrad.plugin import Structure, Untraceable

from .._handle.base import JaxHandle


def trace_key(handle: JaxHandle, structure: Structure) -> Hashable | None:
    """Return all that a trace of this call takes as constant, or None if the call must run eagerly.

    The handle must have been refreshed. The mode and the precision are left to the caller, and shapes, dtypes
    and JAX's own settings to `jit`. A new trace is made inside `handle.guard.tracing`.
    """
    if handle.compile is False:
        return None
    try:
        return handle.guard.key(handle.form, structure)
    except Untraceable as error:
        if handle.compile is True:
            raise ArgumentTypeError(f"it cannot be compiled: {error}. Pass compile=False.") from error
        stop_compiling(handle, error)
        return None


def stop_compiling(handle: JaxHandle, reason: Exception) -> None:
    handle.compile = False
    handle.programs.clear()
    summary = str(reason) if isinstance(reason, Untraceable) else f"{type(reason).__name__}: {reason}"
    warnings.warn(
        "This JAX layer cannot be traced, so it runs eagerly, which is much slower. Pass compile=False to "
        f"cg.wrap to accept that, or compile=True to insist on tracing. The cause: {summary.splitlines()[0]}",
        CrossgradWarning,
        stacklevel=1,
    )
