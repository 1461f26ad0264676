"""The hooks that adapt a model and read, set and move its variables, and those that load a lazy part."""

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from crossgrad.plugin import Compile, Placement, Variables, hookimpl, refuse_after_fork, wrapper_for

from .._compat.jax import has_started, outside_traces
from .bare_apply import warn_of_bare_apply
from .base import JaxHandle, Requests
from .function import FunctionHandle, StatefulHandle
from .keys import new_generator

refuse_after_fork("jax", has_started)

if TYPE_CHECKING:
    from crossgrad.embedding import Guest


def _is_of(library: str, native: Any, kinds: tuple[str, ...] = ("Module",)) -> bool:
    """Return whether `native` is of one of the library's classes, without importing that."""
    return any(isinstance(native, getattr(sys.modules.get(library), kind, ())) for kind in kinds)


def _adapt_linen_or_haiku(native: Any, params: Any, state: Any, compile: Compile) -> JaxHandle | None:
    if _is_of("flax.linen", native):
        from .linen import LinenHandle

        return LinenHandle(native, params, state, compile)
    if _is_of("haiku", native, ("Transformed", "TransformedWithState")):
        from .haiku import HaikuHandle

        return HaikuHandle(native, params, state, compile)
    return None


@hookimpl
def adapt(native: Any, params: Any, compile: Compile) -> JaxHandle | None:
    with outside_traces():
        handle = _adapt_linen_or_haiku(native, params, None, compile)
        if handle or not callable(native):
            return handle
        if _is_of("flax.nnx", native):
            from .flax import FlaxHandle

            return FlaxHandle(native, compile) if params is None else None
        if _is_of("equinox", native):
            from .equinox import EquinoxHandle, is_state

            if params is None or is_state(params):
                return EquinoxHandle(native, params, compile)
        warn_of_bare_apply(native, params)
        return FunctionHandle(native, params, compile)


@hookimpl
def adapt_with_state(native: Any, params: Any, state: Any, compile: Compile) -> JaxHandle | None:
    with outside_traces():
        handle = _adapt_linen_or_haiku(native, params, state, compile)
        if handle or not callable(native) or _is_of("flax.nnx", native):
            return handle
        if _is_of("equinox", native):
            from .equinox import EquinoxHandle, is_state

            if params is None:
                return EquinoxHandle(native, state, compile) if is_state(state) else None
        return StatefulHandle(native, params, state, compile, Requests(native))


@hookimpl
def get_variables(handle: JaxHandle) -> Variables:
    handle.refresh()
    return handle.variables()


@hookimpl
def set_variables(handle: JaxHandle, values: Mapping[str, Any]) -> bool:
    handle.write(values)
    return True


@hookimpl
def swap_variables(handle: JaxHandle, values: Mapping[str, Any]) -> Mapping[str, Any]:
    return handle.swap(values)


@hookimpl
def get_placement(handle: JaxHandle) -> Placement:
    handle.refresh()
    return handle.placement()


@hookimpl
def to_device(handle: JaxHandle, device: str) -> bool:
    handle.move(device)
    return True


def _dense_relu(params: Mapping[str, Any], X: Any) -> Any:
    return jax.nn.relu(X @ params["weight"] + params["bias"])


@hookimpl
def demo_stage(n_in: int, n_out: int) -> Any:
    weight = new_generator().normal(0, (2 / n_in) ** 0.5, (n_in, n_out))
    params = {"weight": weight.astype(np.float32), "bias": np.zeros(n_out, np.float32)}
    return wrapper_for("jax")(_dense_relu, params=params, name="dense_relu")


@hookimpl
def embed(guest: "Guest") -> Any:
    from .._host import Embedded

    return Embedded(guest)


@hookimpl
def array_ops() -> Any:
    from .._ops.primitives import JaxPrimitives

    return JaxPrimitives()
