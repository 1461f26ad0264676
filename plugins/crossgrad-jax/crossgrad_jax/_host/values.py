"""The dtypes and arrays in which JAX holds a guest's values."""

import functools
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from crossgrad import ArgumentError, ArgumentTypeError, ConversionError, ShapeError
from crossgrad.plugin import DType, Spec, convert, is_differentiable, type_name

from .._arrays import is_on_one_gpu
from .._compat.jax import outside_traces

Arrays = dict[str, jax.Array]


def as_jax(array: Any) -> Any:
    if isinstance(array, jax.Array):
        return array
    if isinstance(array, int | float):
        return jnp.asarray(array)
    values = convert(array, "numpy", copy=True)
    dtype = jax.dtypes.canonicalize_dtype(values.dtype) if values.dtype.kind in "iu" else None
    if dtype is not None and (values.astype(dtype) != values).any():
        raise ConversionError(
            f"these {values.dtype} values do not fit JAX's {dtype}. "
            'Call jax.config.update("jax_enable_x64", True) at the start of the program.'
        )
    return jnp.asarray(values)


def on_default_device(array: jax.Array) -> jax.Array:
    """Move an array that merely came from NumPy to where JAX computes, or each call would move it again."""
    if jax.default_backend() == "cpu" or array.committed or is_on_one_gpu(array):
        return array
    with outside_traces():
        return jax.device_put(np.asarray(array))


def jax_dtype(dtype: DType) -> DType:
    """Return the dtype in which JAX holds such values. Integers may be narrowed, and floats may not."""
    narrow = np.dtype(jax.dtypes.canonicalize_dtype(dtype))
    if narrow != dtype and is_differentiable(dtype):
        raise ConversionError(
            f"the embedded model gives {dtype}, which JAX would narrow to 32 bits. Cast it in the model, "
            'or call jax.config.update("jax_enable_x64", True) at the start of the program.'
        )
    return narrow


def checked_variable(name: str, given: Any, spec: Spec) -> jax.Array:
    value = as_jax(given)
    if value.shape != spec.shape:
        raise ShapeError(
            f"{name!r} has shape {spec.shape}, and the value given for it has shape {value.shape}"
        )
    return value if value.dtype == spec.dtype else value.astype(jax_dtype(spec.dtype))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _replacing(name: str, replaced: Any, value: Any) -> Any:
    """Return `value`. A derivative by `replaced` alone raises, since it would be zeros."""
    return value


@functools.partial(_replacing.defjvp, symbolic_zeros=True)
def _replacing_jvp(name: str, primals: tuple[Any, Any], tangents: tuple[Any, Any]) -> tuple[Any, Any]:
    if isinstance(tangents[1], SymbolicZero):
        raise ArgumentError(
            f"the weight {name!r} is in both `params` and `state`. The one in `state` is used, so the other "
            "would get no gradient. Leave it out of `state`."
        )
    return primals[1], tangents[1]


def merged(parts: Iterable[Mapping[str, Any]], weights: Collection[str]) -> dict[str, Any]:
    """Return the weights and state that a call was given, in one dict."""
    given: dict[str, Any] = {}
    for part in parts:
        if not isinstance(part, Mapping):
            raise ArgumentTypeError(
                f"expected a dict of arrays, not a {type_name(part)}. Call f(f.params, X), or "
                "f.train(f.params, f.state, key, X)."
            )
        earlier, given = given, given | dict(part)
        for name in earlier.keys() & part.keys():
            if name in weights and isinstance(earlier[name], jax.core.Tracer):
                given[name] = _replacing(name, earlier[name], part[name])
    return given


def as_key(key: jax.Array, call: str = "f.train(params, state, key, *args)") -> jax.Array:
    try:
        jax.random.key_data(key)
    except (TypeError, ValueError, AttributeError) as error:
        raise ArgumentTypeError(f"{call} needs a key from jax.random.key, not a {type_name(key)}") from error
    return key
