"""Says under which key a model's traces are valid, or that it must run eagerly."""

from collections.abc import Hashable

import keras

from crossgrad import NotSupportedError
from crossgrad.plugin import Structure, Untraceable

from .._handle.handle import TensorFlowHandle
from .graphs import warn_of_fallback


def trace_key(handle: TensorFlowHandle, structure: Structure) -> Hashable | None:
    """Return all that a trace of this call takes as constant, or None if the call must run eagerly.

    Call `handle.parts()` first, which brings the fingerprint up to date. The mode, the precision, and the
    inputs' shapes and dtypes are left to the caller. A new trace is made inside
    `handle.guard.tracing` and `refusing_unknown_lengths`.
    """
    if not handle.may_run_graphs:
        return None
    try:
        python_values = handle.guard.key(handle.fingerprint, structure)
    except Untraceable as error:
        if handle.compile is True:
            raise NotSupportedError(f"it cannot be traced: {error}. Pass compile=False.") from error
        stop_tracing(handle, str(error))
        return None
    return python_values, keras.config.floatx(), keras.config.epsilon(), keras.config.image_data_format()


def stop_tracing(handle: TensorFlowHandle, reason: str | Exception) -> None:
    name = getattr(handle.native, "__name__", type(handle.native).__name__)
    warn_of_fallback(f"The TensorFlow layer {name!r}", reason)
    handle.traces_passes = False
    handle.traces.clear()
