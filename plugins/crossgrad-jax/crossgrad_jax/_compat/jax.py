"""What the plugin needs from JAX beyond its documented API."""

import contextlib
import functools
import inspect
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from crossgrad.plugin import NDArray, missing_api, private_api

# Looked up on first use, so that a missing name fails only the feature that needs it.
_find = functools.cache(functools.partial(private_api, jax))

# Inside this context, operations run at once, even while the calling thread is tracing a JAX host. The public
# `ensure_compile_time_eval` does not serve, since it also changes how `jit` traces. Every pass needs this.
outside_traces: Callable[[], Any] = _find("jax.core.eval_context", "run a model outside its caller's trace")

# XLA drops a cast to a low precision and back, and with it any overflow. JAX has no setting for that,
# so this is XLA's own flag. XLA refuses to compile with a flag that it does not know, and names it.
KEEP_ROUNDING = {"xla_allow_excess_precision": False}


@functools.cache
def cpu_borrower() -> Callable[..., jax.Array]:
    """Return the quickest function `(array, committed)` that borrows a NumPy array's buffer.

    `jax.device_put` spends 80 µs or more in Python on each array, and a host sets every weight in
    every step. The call beneath it takes a tenth of that but is private, so it is tried out first.
    """
    sample = np.arange(6, dtype=np.float32).reshape(2, 3)
    with contextlib.suppress(Exception):
        borrow = _private_borrower(_borrow_publicly(sample, committed=True).sharding)
        if np.array_equal(borrow(sample, committed=True), sample):
            return borrow
    return _borrow_publicly


def _private_borrower(sharding: jax.sharding.Sharding) -> Callable[..., jax.Array]:
    from jax._src.lib import xla_client  # type: ignore[attr-defined]

    put: Any = xla_client.batched_device_put
    devices = list(sharding.device_set)
    abstract_value = functools.lru_cache(1024)(jax.core.ShapedArray)
    # Later releases of JAX must be told not to narrow.
    options = {"enable_x64": True} if "enable_x64" in (put.__doc__ or "") else {}

    def borrow(array: NDArray, committed: bool) -> jax.Array:
        return put(abstract_value(array.shape, array.dtype), sharding, [array], devices, committed, **options)

    return borrow


@functools.cache
def _cpu() -> Any:
    return jax.local_devices(backend="cpu")[0]


def _borrow_publicly(array: NDArray, committed: bool) -> jax.Array:
    with outside_traces():
        if committed:
            return jax.device_put(array, _cpu())
        with jax.default_device(_cpu()):
            return jax.device_put(array)


def used_inputs(jaxpr: Any) -> list[bool]:
    """Return which inputs of a jaxpr its outputs depend on. A public call gives zeros for the others."""
    eliminate_dead_code = _find(
        "jax.interpreters.partial_eval.dce_jaxpr", "tell which weights and inputs get a gradient"
    )
    return eliminate_dead_code(jaxpr, [True] * len(jaxpr.outvars))[1]


def passed_through(jaxpr: Any) -> list[int | None]:
    """Return, for each output of a jaxpr, the position of the input that it merely hands back, if any.

    It looks into `jit`, `checkpoint` and `scan`. What it does not know counts as computed.
    """
    sources = {id(var): position for position, var in enumerate(jaxpr.invars)}
    for equation in jaxpr.eqns:
        name, inner = equation.primitive.name, equation.params.get("jaxpr")
        if inner is None or name not in ("jit", "remat2", "checkpoint", "scan"):
            continue
        n_constants, n_carried = (equation.params.get(key, 0) for key in ("num_consts", "num_carry"))
        for index, position in enumerate(passed_through(getattr(inner, "jaxpr", inner))):
            if position is None or id(equation.invars[position]) not in sources:
                continue
            # A loop hands back what it carries in the same place, and what it takes apart and stacks again.
            if position == n_constants + index if index < n_carried else position >= n_constants + n_carried:
                sources[id(equation.outvars[index])] = sources[id(equation.invars[position])]
    return [sources.get(id(var)) for var in jaxpr.outvars]


def run_jaxpr(jaxpr: Any, constants: list[Any], *args: Any) -> list[Any]:
    """Run a jaxpr with other constants. The public `closure_convert` leaves integer ones inside."""
    return _find("jax.core.eval_jaxpr", "run ops.while_loop in a trace")(jaxpr, constants, *args)


def concrete_value(tracer: Any) -> Any:
    """Return the array behind a tracer, as under `jax.grad` alone, or None if there is none yet."""
    try:
        read = tracer.to_concrete_value
    except AttributeError as error:
        raise missing_api(jax, "Tracer.to_concrete_value", "branch on a value in cg.get_ops") from error
    return read()


def graph_of(array: Any) -> object:
    """Return a token for the trace that an array belongs to, or None if it is no tracer."""
    if not isinstance(array, jax.core.Tracer):
        return None
    try:
        return array._trace
    except AttributeError as error:
        raise missing_api(jax, "Tracer._trace", "draw from a wrapped model's key in cg.get_ops") from error


def buffer_callback(callback: Callable[..., None], result_types: Any) -> Callable[..., Any]:
    """Return a traceable call of a Python function that writes into JAX's own result buffers.

    It is experimental. The stable `pure_callback` copies, and can deadlock on the CPU.
    """
    make = _find("jax.experimental.buffer_callback.buffer_callback", "call an embedded model under jax.jit")
    return make(callback, result_types)


def comes_from_tracing(error: Exception) -> bool:
    """Return whether an error means that a function needs values, and so cannot be traced.

    JAX has classes for most such errors. The others are plain ones that print the tracer. If that
    wording changes, the user sees JAX's error and can pass `compile=False`.
    """
    if isinstance(error, jax.errors.JaxRuntimeError):
        return False
    if isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
        return True
    return "Tracer" in str(error) or "Traced<" in str(error)


def only_transposes(jaxpr: Any) -> bool:
    """Return whether a linear map has a part from a `custom_vjp`, which cannot be run forward.

    If that primitive's name changes, users see JAX's refusal.
    """
    for equation in jaxpr.eqns:
        parameters = jax.tree.leaves(list(equation.params.values()))
        inner = [getattr(each, "jaxpr", each) for each in parameters if hasattr(each, "eqns")]
        if equation.primitive.name == "custom_lin" or any(map(only_transposes, inner)):
            return True
    return False


def is_exporting() -> bool:
    """Return whether `jax.export` is tracing the caller. If its module moves, users see JAX's own refusal."""
    frames = traceback.walk_stack(inspect.currentframe())
    return any(frame.f_globals.get("__name__") == "jax._src.export._export" for frame, _ in frames)


def is_abstract(array: Any) -> bool:
    """Return whether this may be a tracer without a value, unlike those of `jax.grad` alone."""
    return isinstance(array, jax.core.Tracer) and getattr(array, "to_concrete_value", lambda: None)() is None


def varying_axes(arrays: Sequence[Any]) -> frozenset[Any]:
    """Return the axes of a `shard_map` along which any of the arrays may differ between devices."""
    tracers = [array for array in arrays if isinstance(array, jax.core.Tracer)]
    if not tracers or not jax.sharding.get_abstract_mesh().manual_axes:
        return frozenset()
    return frozenset().union(*map(_varying_axes_of, tracers))


def _varying_axes_of(array: Any) -> frozenset[Any]:
    kind: Any = jax.typeof(array)
    if hasattr(kind, "manual_axis_type"):
        return kind.manual_axis_type.varying
    if hasattr(kind, "vma"):
        return kind.vma
    raise missing_api(jax, "the varying axes in an array's type", "call an embedded model under shard_map")


def varying_like(operand: Any, result: Any) -> Any:
    """Return a result's type, made to vary over the same axes of a `shard_map` as an operand's type."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return result
    field = "manual_axis_type" if hasattr(operand, "manual_axis_type") else "vma"
    sharding = jax.sharding.NamedSharding(operand.sharding.mesh, jax.P())  # type: ignore[no-untyped-call]
    return result.update(sharding=sharding, **{field: getattr(operand, field)})


def vary_over(axes: frozenset[Any], arrays: Sequence[Any]) -> list[Any]:
    """Mark arrays as differing between devices along these axes of a `shard_map`."""
    if not axes:
        return list(arrays)
    if hasattr(jax.lax, "pcast"):
        mark = functools.partial(jax.lax.pcast, to="varying")
    else:
        mark = _find("jax.lax.pvary", "call an embedded model under shard_map")
    missing = [tuple(sorted(axes - _varying_axes_of(array), key=str)) for array in arrays]
    return [mark(array, names) if names else array for array, names in zip(arrays, missing, strict=True)]


def has_started() -> bool:
    """Return whether JAX has made its back ends, with their threads. If it does not say, it may have."""
    ask = getattr(sys.modules.get("jax._src.xla_bridge"), "backends_are_initialized", None)
    return ask is None or ask()
