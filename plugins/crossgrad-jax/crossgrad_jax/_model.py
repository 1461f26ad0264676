"""The hooks that adapt a model, run it, and read and set its variables."""

import sys
import warnings
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from crossgrad import ArgumentTypeError, CrossgradWarning, NotSupportedError
from crossgrad.plugin import (
    Compile,
    NDArray,
    Placement,
    Precision,
    Side,
    Structure,
    Variables,
    Wanted,
    Widths,
    hookimpl,
)

from . import _keys
from ._arrays import is_key, outside_traces
from ._function import FunctionHandle
from ._handle import JaxHandle, committed
from ._passes import Residuals, make_forward, run_backward, wait_for

_MAX_PROGRAMS = 32


def _is_module_of(library: str, native: Any) -> bool:
    return isinstance(native, getattr(sys.modules.get(library), "Module", ()))


@hookimpl
def adapt(native: Any, params: Any, compile: Compile) -> JaxHandle | None:
    if not callable(native):
        return None
    with outside_traces():
        if _is_module_of("flax.nnx", native):
            from ._flax import FlaxHandle

            return FlaxHandle(native, compile) if params is None else None
        if _is_module_of("equinox", native):
            from ._equinox import EquinoxHandle, is_state

            if params is None or is_state(params):
                return EquinoxHandle(native, params, compile)
        if _is_module_of("flax.linen", native):
            raise ArgumentTypeError(
                "a Flax Linen module holds no weights. Wrap its function: "
                'cg.wrap(module.apply, framework="jax", params=module.init(key, X))'
            )
        return FunctionHandle(native, params, compile)


def _needs_values(error: Exception) -> bool:
    """Return whether an error comes from tracing. Some of JAX's are plain ones that show the tracer."""
    if isinstance(error, jax.errors.JaxRuntimeError):
        return False
    return isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError) or any(
        word in str(error) for word in ("Tracer", "Traced<")
    )


def _run(handle: JaxHandle, call: tuple[Structure, bool, Wanted | None, Precision], *arguments: Any) -> Any:
    if handle.compile is False:
        return make_forward(handle, *call, jit=False)(*arguments)
    key = (handle.form, *call)
    try:
        program = handle.programs.get(key)
    except TypeError as error:
        if handle.compile is True:
            raise ArgumentTypeError(
                f"an input that is no array must be hashable to be compiled ({error}). Pass compile=False."
            ) from error
        reason: Exception = error
    else:
        if program is None:
            if len(handle.programs) >= _MAX_PROGRAMS:
                del handle.programs[next(iter(handle.programs))]
            # By proxy, so that a dropped model frees its weights without waiting for the collector.
            program = handle.programs[key] = make_forward(weakref.proxy(handle), *call, jit=True)
        try:
            return program(*arguments)
        except Exception as error:
            if handle.compile is True or not _needs_values(error):
                raise
            reason = error
    results = make_forward(handle, *call, jit=False)(*arguments)
    handle.compile = False
    summary = f"{type(reason).__name__}: {reason}".splitlines()[0]
    warnings.warn(
        f"This JAX layer cannot be traced, so it runs eagerly, which is much slower. {summary}\n"
        "Pass compile=True to see the whole error, or compile=False to silence this.",
        CrossgradWarning,
        stacklevel=1,
    )
    return results


@hookimpl
def forward(
    handle: JaxHandle,
    inputs: list[Any],
    structure: Structure,
    train: bool,
    wanted: Wanted | None,
    precision: Precision,
) -> tuple[list[Any], Structure, Residuals | None]:
    with outside_traces():
        handle.refresh()
        weights, state = list(handle.weights.values()), [*handle.state.values(), *handle.streams.values()]
        key = handle.keys.peek() if handle.requests.wants_key else None
        trace, outputs, moved, residuals = _run(
            handle, (structure, train, wanted, precision), weights, state, inputs, key
        )
        wait_for(outputs + moved, trace)
        if trace.reassigned and not (same := np.asarray(moved.pop())).all():
            raise NotSupportedError(
                f"the module overwrites its weight {trace.reassigned[same.argmin()]!r} while it runs, and "
                "that would be lost. Keep what changes in a variable that is no nnx.Param."
            )
        if moved:
            handle.write(dict(zip(trace.changed, moved, strict=True)))
    if train and key is not None:
        handle.keys.advance()
    return outputs, trace.structure, wanted and Residuals(trace, weights + inputs + residuals, len(inputs))


@hookimpl
def backward(
    handle: JaxHandle, residuals: Residuals, grads: list[Any], loss_scale: float
) -> tuple[list[Any], dict[str, Any]]:
    with outside_traces():
        found = run_backward(residuals, grads)
    return [found.pop(index, None) for index in range(residuals.n_inputs)], found


@hookimpl
def get_variables(handle: JaxHandle) -> Variables:
    handle.refresh()
    return handle.variables()


@hookimpl
def set_variables(handle: JaxHandle, values: Mapping[str, Any]) -> bool:
    handle.write(values)
    return True


@hookimpl
def get_placement(handle: JaxHandle) -> Placement:
    handle.refresh()
    return handle.placement()


@hookimpl
def to_device(handle: JaxHandle, device: str) -> bool:
    handle.move(device)
    return True


@hookimpl
def get_widths(handle: JaxHandle) -> Widths:
    return handle.widths()


@hookimpl
def resize(handle: JaxHandle, side: Side, width: int) -> bool:
    with outside_traces():
        handle.resize(side, width)
    return True


@hookimpl
def read_native(handle: JaxHandle, path: Path) -> Mapping[str, Any] | None:
    return handle.read_file(path)


@hookimpl
def write_native(handle: JaxHandle, path: Path) -> bool:
    return handle.write_file(path)


@hookimpl
def seed(value: int) -> bool:
    _keys.reseed(value)
    return True


@hookimpl
def reseed(handle: JaxHandle, value: int) -> bool:
    handle.refresh()
    handle.keys.restore(np.array([value, 0]))
    if handle.streams:
        with outside_traces():
            fresh = _keys.restarted(list(handle.streams.values()), np.uint32(value))
        handle.write(dict(zip(handle.streams, fresh, strict=True)))
    return True


@hookimpl
def get_random_state(handle: JaxHandle) -> dict[str, NDArray]:
    handle.refresh()
    with outside_traces():
        state = {
            f"streams.{name}": np.array(jax.random.key_data(array) if is_key(array) else array)
            for name, array in handle.streams.items()
        }
    return state | ({"key": handle.keys.peek().copy()} if handle.requests.wants_key else {})


@hookimpl
def set_random_state(handle: JaxHandle, state: Mapping[str, NDArray]) -> bool:
    handle.refresh()
    streams = {}
    with outside_traces():
        for name, old in handle.streams.items():
            if f"streams.{name}" in state:
                new = committed(np.array(state[f"streams.{name}"]), handle.placement().device)
                streams[name] = (
                    jax.random.wrap_key_data(new, impl=jax.random.key_impl(old)) if is_key(old) else new
                )
    handle.write(streams)
    if "key" in state:
        handle.keys.restore(state["key"])
    return True


def _dense_relu(params: Mapping[str, Any], X: Any) -> Any:
    return jax.nn.relu(X @ params["weight"] + params["bias"])


@hookimpl
def demo_stage(n_in: int, n_out: int) -> Any:
    from . import JaxWrapper

    weight = _keys.new_generator().normal(0, (2 / n_in) ** 0.5, (n_in, n_out))
    params = {"weight": weight.astype(np.float32), "bias": np.zeros(n_out, np.float32)}
    return JaxWrapper(_dense_relu, params=params, name="dense_relu")


@hookimpl
def embed(guest: Any) -> Any:
    from ._embed import make_layer

    return make_layer(guest)
