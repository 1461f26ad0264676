"""JAX's primitives for `cg.get_ops`."""

import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import io_callback
from jax.scipy import special

from crossgrad import ArgumentTypeError, StateError
from crossgrad.ops import ArrayAPIPrimitives, Distribution, Pads, Pair, Shape
from crossgrad.plugin import DType, type_name

from .. import _table
from .._arrays import device_name, jax_device, list_devices
from .._compat.jax import concrete_value
from .._passes.pass_key import current_pass_key
from .loop import while_loop
from .variables import KEY_OF_PASS, Carrier, Flat, Variable, in_frame, reaches_key_of_pass

Array = Any
_OWN_STREAM = 0x63726F73  # any number that a model is unlikely to fold into its key
_LAYOUT = ("NHWC", "HWIO", "NHWC")

# The step numbers of the scans that are being traced.
_steps: ContextVar[tuple[Array, ...]] = ContextVar("crossgrad_jax_steps", default=())


def _at_steps(steps: tuple[Array, ...], fn: Callable[..., Any], *args: Any) -> Any:
    """Call `fn` with `_steps` set to these step numbers."""
    token = _steps.set(steps)
    try:
        return fn(*args)
    finally:
        _steps.reset(token)


def _staging() -> bool:
    """Return whether a graph is being built. Under `jax.grad` alone, operations still run at once."""
    return isinstance(lax.iota(np.int32, 0), jax.core.Tracer)


def _fresh_bits() -> np.ndarray[Any, Any]:
    return np.random.randint(2**32, size=2, dtype=np.uint32)  # NumPy's global state, which `cg.seed` sets


@jax.jit
def _split_off(data: Array) -> tuple[Array, Array]:
    """Return a key for one draw, and the data for the next. The model may use the same key in its own way."""
    key = jax.random.fold_in(jax.random.wrap_key_data(data, impl="threefry2x32"), _OWN_STREAM)
    drawn, rest = jax.random.split(key)
    return drawn, jax.random.key_data(rest)


def _key(seed: int | None) -> Array:
    if seed is None and reaches_key_of_pass():
        key, rest = _split_off(KEY_OF_PASS.read())
        KEY_OF_PASS.write(rest)
        return key
    if seed is None and (pass_key := current_pass_key.get()) is not None:
        pass_key.is_bypassed = True
    bits: Array
    if seed is not None:
        bits = np.array([0, seed], np.uint32)
    elif _staging():  # a key made now would be a constant of the graph
        bits = io_callback(_fresh_bits, jax.ShapeDtypeStruct((2,), np.uint32))  # type: ignore[no-untyped-call]
    else:
        bits = _fresh_bits()
    key = jax.random.wrap_key_data(bits, impl="threefry2x32")
    if seed is None:
        # Differentiating a scan moves the callback out of the loop, so each step must vary the key itself.
        for step in _steps.get():
            key = jax.random.fold_in(key, step)
    return key


@jax.jit
def _abs(x: Array) -> Array:
    return jnp.where(x == 0, 0, jnp.abs(x))  # JAX's own has a gradient of 1 at 0


def _sum(x: Array, axes: tuple[int, ...], keepdims: bool) -> Array:
    return jnp.sum(x, axes, x.dtype, keepdims=keepdims)


def _max(x: Array, axes: tuple[int, ...], keepdims: bool) -> Array:
    return jnp.max(x, axes, keepdims=keepdims)


def _compiled(function: Callable[..., Array], *static: int) -> Any:
    """Compile a primitive to skip JAX's Python around an eager call. That offsets the core's checks."""
    return staticmethod(jax.jit(lambda *args: function(*args), static_argnums=static, inline=True))


class JaxPrimitives(ArrayAPIPrimitives):
    differentiates = True
    traces = True
    variable_types = (Variable,)

    def __init__(self) -> None:
        with jax.ensure_compile_time_eval():
            super().__init__(jnp.zeros(0))
        self._has_gpu = len(list_devices()) > 1

    def accept(self, x: Any) -> Array:
        if isinstance(x, Variable):
            return x.read()
        if not isinstance(x, jax.Array):
            raise ArgumentTypeError(f"a {type_name(x)} is no dense array. Call its todense() first.")
        return x

    def supports(self, dtype: DType) -> bool:
        return dtype.itemsize < 8 or jax.dtypes.canonicalize_dtype(dtype) == dtype

    def native_device(self, device: str | None) -> Any:
        return jax_device(device) if device and self._has_gpu else None

    def device(self, x: Array) -> str | None:
        return device_name(x) if self._has_gpu and not isinstance(x, jax.core.Tracer | Variable) else None

    def default_device(self) -> str:
        return "gpu:0" if jax.default_backend() == "gpu" else "cpu"

    def read(self, x: Array) -> Any:
        value = concrete_value(x) if isinstance(x, jax.core.Tracer) else x
        return None if value is None else np.asarray(value).item()

    def variable(self, value: Array, trainable: bool, name: str | None) -> Variable:
        if in_frame() or isinstance(value, jax.core.Tracer):
            raise StateError("a variable cannot be made inside a traced function. Make it once, outside.")
        return Variable(value, trainable, name)

    def is_variable(self, x: Any) -> bool:
        return isinstance(x, Variable)

    def assign(self, variable: Variable, value: Array) -> None:
        variable.write(lax.stop_gradient(jnp.asarray(value, value.dtype)))

    def value(self, variable: Variable) -> Array:
        return variable.read()

    def draw(
        self, kind: Distribution, shape: Shape, dtype: DType, device: str | None, seed: int | None
    ) -> Array:
        key, place = _key(seed), self.native_device(device)
        if place:
            key = jax.device_put(key, place)
        if kind == "truncated_normal":
            return jax.random.truncated_normal(key, -2, 2, shape, dtype)
        if kind == "normal":
            return jax.random.normal(key, shape, dtype)
        return jax.random.uniform(key, shape, dtype)

    def draw_gamma(self, alpha: Array, seed: int | None) -> Array:
        return jax.random.gamma(_key(seed), alpha, dtype=alpha.dtype)

    abs = staticmethod(_abs)
    relu, multiply = _compiled(jax.nn.relu), _compiled(jnp.multiply)
    where, matmul = _compiled(jnp.where), _compiled(jnp.matmul)
    reshape, concat = _compiled(jnp.reshape, 1), _compiled(jnp.concatenate, 1)
    sum, max = _compiled(_sum, 1, 2), _compiled(_max, 1, 2)
    sigmoid = staticmethod(jax.nn.sigmoid)
    softplus = staticmethod(jax.nn.softplus)
    softmax = staticmethod(jax.nn.softmax)
    gammaln = staticmethod(special.gammaln)
    digamma = staticmethod(special.digamma)
    expand_dims: Any = staticmethod(jnp.expand_dims)
    matrix_transpose: Any = staticmethod(jnp.matrix_transpose)
    stop_gradient = staticmethod(lax.stop_gradient)

    # The kernels that a translated model runs on.

    erf = staticmethod(_table.erf)
    maximum: Any = staticmethod(_table.maximum)
    minimum: Any = staticmethod(_table.minimum)

    def cumsum(self, x: Array, axis: int) -> Array:
        return _table.cumsum(x, axis=axis)

    def pad_axes(self, x: Array, pads: Sequence[Pair], value: Any) -> Array:
        return _table.pad(x, pads=pads, value=value)

    def gelu(self, x: Array, approximate: bool) -> Array:
        return _table.gelu(x, approximate=approximate)

    def layer_norm(self, x: Array, weight: Array | None, bias: Array | None, epsilon: float) -> Array:
        return _table.layer_norm(x, weight, bias, epsilon=epsilon)

    def attention(
        self, query: Array, key: Array, value: Array, mask: Array | None, scale: float, causal: bool
    ) -> Array:
        return _table.attention(query, key, value, mask, scale=scale, causal=causal)

    def conv2d(self, x: Array, kernel: Array, strides: Pair, pads: Pads) -> Array:
        return _table.conv(x, kernel, strides=strides, pads=pads, dilation=(1, 1), groups=1)

    def conv2d_transpose(self, x: Array, kernel: Array, strides: Pair) -> Array:
        return _table.conv_transpose(x, kernel, strides=strides, dilation=(1, 1), groups=1)

    def pool2d(self, x: Array, size: Pair, strides: Pair, mode: str) -> Array:
        if mode == "max":
            return _table.max_pool(x, window=size, strides=strides, dilation=(1, 1))
        return _table.avg_pool(x, window=size, strides=strides)

    def sparse_dot(self, matrix: Any, dense: Array) -> Array:
        entries = matrix.tocoo()
        terms = dense[entries.col] * entries.data[:, None]
        return jax.ops.segment_sum(terms, entries.row, matrix.shape[0], indices_are_sorted=True)

    # Outside a graph, Python's own control flow saves a compilation on every call.

    def scan(self, fn: Callable[[Flat, Flat], tuple[Flat, Flat]], init: Flat, xs: Flat) -> tuple[Flat, Flat]:
        if not _staging():
            return super().scan(fn, init, xs)
        carrier = Carrier()

        def step(state: tuple[Flat, Flat], numbered: Flat) -> tuple[tuple[Flat, Flat], Flat]:
            values, carry = state
            number, *x = numbered
            values, (carry, y) = _at_steps((*_steps.get(), number), carrier.inside, values, fn, carry, x)
            return (values, carry), y

        def run(values: Flat) -> tuple[Flat, tuple[Flat, Flat]]:
            (values, carry), ys = lax.scan(step, (values, init), [jnp.arange(len(xs[0])), *xs])
            return values, (carry, ys)

        return carrier.outside(run)

    def while_loop(self, cond: Callable[[Flat], Array], body: Callable[[Flat], Flat], init: Flat) -> Flat:
        if not _staging() and self.read(cond(init)) is not None:
            return super().while_loop(cond, body, init)
        # The loop's state is the user's n arrays, followed by the values of the variables.
        carrier, n = Carrier(), len(init)

        def test(state: Flat) -> Array:
            return carrier.inside(state[n:], cond, state[:n])[1]

        def step(state: Flat) -> Flat:
            values, new = carrier.inside(state[n:], body, state[:n])
            return new + values

        def run(values: Flat) -> tuple[Flat, Flat]:
            state = while_loop(test, step, init + values)
            return state[n:], state[:n]

        return carrier.outside(run)

    def cond(self, pred: Array, if_true: Callable[[], Flat], if_false: Callable[[], Flat]) -> Flat:
        if self.read(pred) is not None:
            return super().cond(pred, if_true, if_false)
        carrier = Carrier()

        def branch(fn: Callable[[], Flat]) -> Callable[[Flat], tuple[Flat, Flat]]:
            return lambda values: carrier.inside(values, fn)

        return carrier.outside(lambda values: lax.cond(pred, branch(if_true), branch(if_false), values))

    def value_and_grad(self, fn: Callable[[Flat], Array], arrays: Flat) -> tuple[Array, Flat]:
        carrier = Carrier()

        def differentiated(leaves: Flat, values: Flat) -> tuple[Array, Flat]:
            values, value = carrier.inside(values, fn, leaves)
            return value, values

        def run(values: Flat) -> tuple[Flat, tuple[Array, Flat]]:
            (value, values), grads = jax.value_and_grad(differentiated, has_aux=True)(arrays, values)
            return values, (value, grads)

        return carrier.outside(run)

    def compile(self, fn: Callable[[Flat], Flat]) -> Callable[[Flat], Flat]:
        @functools.cache
        def version(carries_key: bool) -> Callable[[Flat], Flat]:
            carrier = Carrier()
            compiled = jax.jit(lambda values, arrays: _at_steps((), carrier.inside, values, fn, arrays))
            return lambda arrays: carrier.outside(lambda values: compiled(values, arrays))

        # Inside a wrapped model it draws from that model's key, which takes another trace.
        return lambda arrays: version(reaches_key_of_pass())(arrays)
