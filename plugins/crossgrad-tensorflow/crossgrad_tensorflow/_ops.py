"""TensorFlow's primitives for `cg.get_ops`. They work eagerly and in graphs, also with unknown sizes."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from crossgrad import ArgumentTypeError, ShapeError
from crossgrad.ops import Distribution, Pads, Pair, Primitives, Shape
from crossgrad.plugin import DType, NDArray, type_name

from . import _table
from ._arrays import list_devices, to_numpy_dtype, to_tf_dtype
from ._compat.devices import CPU, device_name, tf_device
from ._compat.scopes import global_seed_generator
from ._compat.tensors import EagerTensor, quick_unary, static_shape
from ._compat.variables import storage_of
from ._handle.generator import GENERATOR_NAME

Tensor = Any
Flat = list[Tensor]
Axes = tuple[int, ...]

_raw = tf.raw_ops
_DRAWS = {
    "normal": tf.random.stateless_normal,
    "truncated_normal": tf.random.stateless_truncated_normal,
    "uniform": tf.random.stateless_uniform,
}


@functools.cache
def _has_gpu() -> bool:
    return len(list_devices()) > 1


def _on(device: str | None) -> contextlib.AbstractContextManager[Any]:
    return tf.device(tf_device(device)) if device and _has_gpu() else contextlib.nullcontext()


# Set while `ops.function` traces. Its graph may serve several models, so it takes no model's generator.
_in_function = ContextVar("crossgrad_tensorflow_in_function", default=False)


def _seed_pair(seed: int | None) -> Tensor:
    if seed is None:
        # A wrapped model runs with its own generator, whose state replays and checkpoints can restore.
        generator = global_seed_generator()
        if generator is not None and generator.name == GENERATOR_NAME and not _in_function.get():
            return generator.next()
        # Under a global seed, every graph and loop body would repeat one sequence unless it has its own seed.
        graph_seed = None if tf.executing_eagerly() else int(np.random.randint(2**31 - 1))
        return tf.random.uniform((2,), 0, 2**31 - 1, tf.int32, seed=graph_seed)
    return tf.constant(divmod(seed, 2**16), tf.int32)


@functools.lru_cache(1024)
def _eager_integers(values: Axes) -> Tensor:
    with tf.device(CPU):
        return tf.constant(values, tf.int32)


def _integers(values: Axes) -> Tensor:
    """Return axes or sizes as an operand. Converting a tuple takes longer than a small operation does."""
    return _eager_integers(values) if tf.executing_eagerly() else tf.constant(values, tf.int32)


def _unary(op_name: str, public: Callable[[Tensor], Tensor]) -> Any:
    return staticmethod(quick_unary(op_name, public))


def _reduction(raw: Callable[..., Tensor]) -> Any:
    return staticmethod(
        lambda x, axes, keepdims: raw(input=x, axis=_integers(axes), keep_dims=bool(keepdims))
    )


class TensorFlowPrimitives(Primitives):
    differentiates = True
    traces = True

    def __init__(self) -> None:
        # By id, because hashing a tf.DType runs Python code. The entries keep their keys alive.
        self._dtypes: dict[int, tuple[DType, tf.DType]] = {}

    def accept(self, x: Any) -> Tensor:
        if isinstance(x, tf.SparseTensor | tf.RaggedTensor):
            raise ArgumentTypeError(f"a {type_name(x)} is no dense tensor. Make it dense or pad it first.")
        return x if isinstance(x, tf.Tensor) else tf.convert_to_tensor(x)

    def dtype(self, x: Tensor) -> DType:
        native = x.dtype
        try:
            return self._dtypes[id(native)][0]
        except KeyError:
            return self._dtypes.setdefault(id(native), (to_numpy_dtype(native), native))[0]

    def shape(self, x: Tensor) -> Shape:
        shape = static_shape(x)
        if shape is None:
            raise ShapeError("a tensor's number of axes is unknown. Declare it with tf.ensure_shape.")
        return shape

    def sizes(self, x: Tensor) -> Shape:
        shape = self.shape(x)
        if None not in shape:
            return shape
        return tuple(tf.shape(x)[axis] if n is None else n for axis, n in enumerate(shape))

    def numpy_dtype(self, native: Any) -> DType | None:
        return to_numpy_dtype(native) if isinstance(native, tf.DType) else None

    def device(self, x: Tensor) -> str | None:
        return device_name(x.device) if _has_gpu() and isinstance(x, EagerTensor) else None

    def default_device(self) -> str:
        return "gpu:0" if _has_gpu() else "cpu"

    def read(self, x: Tensor) -> Any:
        return x.numpy().item() if isinstance(x, EagerTensor) else None

    def constant(self, value: NDArray, device: str | None) -> Tensor:
        with _on(device):
            return tf.constant(value, to_tf_dtype(value.dtype))

    def full(self, shape: Shape, value: Any, dtype: DType, device: str | None) -> Tensor:
        with _on(device):
            scalar = self.constant(np.asarray(value, dtype), None)
            return tf.fill(shape, scalar) if shape else scalar

    def arange(self, n: Any, device: str | None) -> Tensor:
        with _on(device):
            return tf.range(n if isinstance(n, int) else tf.cast(n, tf.int64), dtype=tf.int64)

    def astype(self, x: Tensor, dtype: DType) -> Tensor:
        return tf.cast(x, to_tf_dtype(dtype))

    def variable(self, value: Tensor, trainable: bool, name: str | None) -> tf.Variable:
        with _on(self.device(value)):
            return tf.Variable(value, trainable=trainable, name=name)

    def is_variable(self, x: Any) -> bool:
        return isinstance(x, tf.Variable | keras.Variable)

    def assign(self, variable: Any, value: Tensor) -> None:
        variable.assign(tf.stop_gradient(value))

    def value(self, variable: Any) -> Tensor:
        return tf.identity(storage_of(variable))

    def draw(
        self, kind: Distribution, shape: Shape, dtype: DType, device: str | None, seed: int | None
    ) -> Tensor:
        with _on(device):
            return _DRAWS[kind](shape, _seed_pair(seed), dtype=to_tf_dtype(dtype))

    def draw_gamma(self, alpha: Tensor, seed: int | None) -> Tensor:
        return tf.random.stateless_gamma(tf.shape(alpha), _seed_pair(seed), alpha, dtype=alpha.dtype)

    # Raw operations skip the Python dispatch of their usual names, which costs more than the core's checks.
    exp, tanh = _unary("Exp", tf.exp), _unary("Tanh", tf.tanh)
    log, log1p = _unary("Log", tf.math.log), _unary("Log1p", tf.math.log1p)
    sqrt, square = _unary("Sqrt", tf.sqrt), _unary("Square", tf.square)
    relu, softplus = _unary("Relu", tf.nn.relu), _unary("Softplus", tf.math.softplus)
    sigmoid = _unary("Sigmoid", tf.sigmoid)
    sum, prod = _reduction(_raw.Sum), _reduction(_raw.Prod)
    mean, max = _reduction(_raw.Mean), _reduction(_raw.Max)
    abs = staticmethod(tf.abs)
    conj = staticmethod(tf.math.conj)
    pow = staticmethod(tf.pow)
    less = staticmethod(tf.less)
    equal = staticmethod(tf.equal)
    softmax = staticmethod(tf.nn.softmax)
    gammaln = staticmethod(tf.math.lgamma)
    digamma = staticmethod(tf.math.digamma)
    argmax = staticmethod(tf.argmax)
    argmin = staticmethod(tf.argmin)
    sort = staticmethod(tf.sort)
    expand_dims = staticmethod(tf.expand_dims)
    stack = staticmethod(tf.stack)
    cholesky = staticmethod(tf.linalg.cholesky)
    solve = staticmethod(tf.linalg.solve)
    inv = staticmethod(tf.linalg.inv)
    stop_gradient = staticmethod(tf.stop_gradient)

    def multiply(self, a: Tensor, b: Tensor) -> Tensor:
        return _raw.Mul(x=a, y=b)

    def where(self, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return _raw.SelectV2(condition=condition, t=a, e=b)

    def reshape(self, x: Tensor, shape: Shape) -> Tensor:
        if isinstance(x, EagerTensor) and all(type(n) is int for n in shape):
            return _raw.Reshape(tensor=x, shape=_integers(shape))
        return tf.reshape(x, shape)

    def permute_dims(self, x: Tensor, axes: Axes) -> Tensor:
        return tf.transpose(x, _integers(axes))

    def concat(self, arrays: Sequence[Tensor], axis: int) -> Tensor:
        return _raw.ConcatV2(values=arrays, axis=axis) if len(arrays) > 1 else arrays[0]

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        plain = len(self.shape(a)) == len(self.shape(b)) == 2 and self.dtype(a).kind == "f"
        return _raw.MatMul(a=a, b=b) if plain else tf.matmul(a, b)

    def broadcast_to(self, x: Tensor, shape: Shape) -> Tensor:
        return tf.broadcast_to(x, shape) if shape else x

    def slice(self, x: Tensor, axis: int, start: int, stop: int, step: int = 1) -> Tensor:
        earlier_axes = [slice(None)] * axis
        return x[(*earlier_axes, slice(start, stop, step))]

    def unstack(self, x: Tensor, axis: int) -> Sequence[Tensor]:
        return tf.unstack(x, axis=axis)

    take = staticmethod(_table.take_in_range)

    # The kernels that a translated model runs on.

    sin = staticmethod(_table.sin)
    cos = staticmethod(_table.cos)
    erf = staticmethod(_table.erf)
    less_equal: Any = staticmethod(_table.less_equal)
    not_equal: Any = staticmethod(_table.not_equal)
    maximum: Any = staticmethod(_table.maximum)
    minimum: Any = staticmethod(_table.minimum)

    def cumsum(self, x: Tensor, axis: int) -> Tensor:
        return _table.cumsum(x, axis=axis)

    def pad_axes(self, x: Tensor, pads: Sequence[Pair], value: Any) -> Tensor:
        return _table.pad(x, pads=pads, value=value)

    def gelu(self, x: Tensor, approximate: bool) -> Tensor:
        return _table.gelu(x, approximate=approximate)

    def layer_norm(self, x: Tensor, weight: Tensor | None, bias: Tensor | None, epsilon: float) -> Tensor:
        return _table.layer_norm(x, weight, bias, epsilon=epsilon)

    def attention(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float, causal: bool
    ) -> Tensor:
        return _table.attention(query, key, value, mask, scale=scale, causal=causal)

    def conv2d(self, x: Tensor, kernel: Tensor, strides: Pair, pads: Pads) -> Tensor:
        return _table.conv(x, kernel, strides=strides, pads=pads, dilation=(1, 1), groups=1)

    def conv2d_transpose(self, x: Tensor, kernel: Tensor, strides: Pair) -> Tensor:
        return _table.conv_transpose(x, kernel, strides=strides, dilation=(1, 1), groups=1)

    def pool2d(self, x: Tensor, size: Pair, strides: Pair, mode: str) -> Tensor:
        if mode == "max":
            return _table.max_pool_of_numbers(x, window=size, strides=strides)
        return _table.avg_pool(x, window=size, strides=strides)

    def einsum(self, inputs: Sequence[str], output: str, operands: Sequence[Tensor]) -> Tensor:
        return tf.einsum(f"{','.join(inputs)}->{output}", *operands)

    def sparse_dot(self, matrix: Any, dense: Tensor) -> Tensor:
        entries = matrix.tocoo()
        terms = self.take(dense, tf.constant(entries.col), 0) * tf.constant(entries.data[:, None])
        return tf.math.unsorted_segment_sum(terms, entries.row, matrix.shape[0])

    def scan(self, fn: Callable[[Flat, Flat], tuple[Flat, Flat]], init: Flat, xs: Flat) -> tuple[Flat, Flat]:
        carried = len(init)

        def step(*arrays: Tensor) -> Flat:
            carry, ys = fn(list(arrays[:carried]), list(arrays[carried:]))
            return [*carry, *ys]

        results = _table.scan(*init, *xs, step=step, carried=carried)
        return results[:carried], results[carried:]

    def while_loop(self, cond: Callable[[Flat], Tensor], body: Callable[[Flat], Flat], init: Flat) -> Flat:
        if tf.executing_eagerly():
            return super().while_loop(cond, body, init)
        state = tf.while_loop(
            lambda _, state: cond(list(state)),
            lambda unused, state: (unused, _table.shaped_as(body(list(state)), state)),
            (0, init),  # the unused 0 stops TensorFlow from unpacking a single loop variable
        )
        return list(state[1])

    def cond(self, pred: Tensor, if_true: Callable[[], Flat], if_false: Callable[[], Flat]) -> Flat:
        if tf.executing_eagerly():
            return super().cond(pred, if_true, if_false)
        # The unused 0 stops TensorFlow from unpacking a list of one result.
        _, results = tf.cond(pred, lambda: (0, if_true()), lambda: (0, if_false()))
        return list(results)

    def value_and_grad(self, fn: Callable[[Flat], Tensor], arrays: Flat) -> tuple[Tensor, Flat]:
        # New tensors get separate gradients, even if one array is passed twice or `fn` closes over it.
        leaves = [tf.identity(x) for x in arrays]
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(leaves)
            value = fn(list(leaves))
        return value, [None if g is None else tf.convert_to_tensor(g) for g in tape.gradient(value, leaves)]

    def compile(self, fn: Callable[[Flat], Flat]) -> Callable[[Flat], Flat]:
        def traced(arrays: Flat) -> Flat:
            token = _in_function.set(True)
            try:
                return fn(arrays)
            finally:
                _in_function.reset(token)

        return tf.function(traced, autograph=False)
