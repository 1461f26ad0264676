"""The graph's operations in torch. `crossgrad.graph.op` says what each does. This imports only torch."""

import builtins
import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Ints = tuple[int, ...]
Pads = Sequence[tuple[int, int]]
Block = Callable[..., list[Tensor]]

# What a table needs beside the operations


def as_array(value: Tensor) -> Tensor:
    return value


def as_dtype(name: str) -> torch.dtype:
    dtype = getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"torch has no {name}")
    return dtype


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def shape_of(x: Tensor) -> Ints:
    return x.shape


def smaller(first: int, second: int) -> Any:
    if isinstance(first, int) and isinstance(second, int):  # torch 2.10 cannot compile sym_min of those
        return builtins.min(first, second)
    return torch.sym_min(first, second)


def larger(first: int, second: int) -> Any:
    if isinstance(first, int) and isinstance(second, int):
        return builtins.max(first, second)
    return torch.sym_max(first, second)


def choose(options: Sequence[tuple[list[Any], Callable[[], list[Tensor]]]], problem: str) -> list[Tensor]:
    # torch's tracers record a test of a symbolic size as a guard.
    for tests, run in options:
        if builtins.all(tests):
            return run()
    raise ValueError(problem)


def new_key(seed: int) -> None:
    return None


def fold_key(key: None, number: Any) -> None:
    return None


# Making and arranging arrays


def full(*, shape: Ints, value: float, dtype: torch.dtype, device: torch.device | None) -> Tensor:
    if dtype.is_floating_point and isinstance(value, float) and math.isfinite(value):
        # A mask's lowest float32 would overflow once the layer has been cast to half precision.
        value = builtins.max(value, torch.finfo(dtype).min)
    return torch.full(shape, value, dtype=dtype, device=device)


def arange(*, length: int, dtype: torch.dtype, device: torch.device | None) -> Tensor:
    return torch.arange(length, dtype=dtype, device=device)


def cast(x: Tensor, *, dtype: torch.dtype) -> Tensor:
    return x.to(dtype)


def stop_gradient(x: Tensor) -> Tensor:
    return x.detach()


def reshape(x: Tensor, *, shape: Ints) -> Tensor:
    return x.reshape(shape)


def transpose(x: Tensor, *, order: Ints) -> Tensor:
    return x.permute(order)


def broadcast_to(x: Tensor, *, shape: Ints) -> Tensor:
    return x.expand(shape)


def narrow(x: Tensor, *, axis: int, start: int, length: int, step: int) -> Tensor:
    if step == 1:
        return x.narrow(axis, start, length)
    return x[(slice(None),) * axis + (slice(start, start + length * step, step),)]


def split(x: Tensor, *, axis: int, lengths: Ints) -> Sequence[Tensor]:
    return x.split_with_sizes(lengths, axis)


def concat(*parts: Tensor, axis: int) -> Tensor:
    return torch.cat(parts, axis)


def pad(x: Tensor, *, pads: Pads, value: float) -> Tensor:
    return functional.pad(x, [count for pair in reversed(pads) for count in pair], value=value)


def flip(x: Tensor, *, axes: Ints) -> Tensor:
    return x.flip(list(axes))


def _as_indices(indices: Tensor, length: int) -> Tensor:
    indices = indices.long()
    if torch.compiler.is_compiling():  # compiled code would count a negative index from the end
        return torch.where(indices < 0, length, indices)
    return indices


def take(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    indices = _as_indices(indices, x.shape[axis])
    if axis == 0 and x.ndim == 2:
        return functional.embedding(indices, x)
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    return x.index_select(axis, indices.reshape(-1)).reshape(shape)


def take_along_axis(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    return x.gather(axis, _as_indices(indices, x.shape[axis]))


def scatter(x: Tensor, indices: Tensor, rows: Tensor, *, mode: str) -> Tensor:
    rows = rows.to(x.dtype)  # autocast may have narrowed them
    spread = _as_indices(indices, x.shape[0]).reshape(rows.shape[0], *[1] * (rows.ndim - 1)).expand_as(rows)
    if mode == "set":
        return x.scatter(0, spread, rows)
    return x.scatter_add(0, spread, rows) if mode == "add" else x.scatter_reduce(0, spread, rows, f"a{mode}")


# Elementwise


def add(x: Tensor, y: Tensor) -> Tensor:
    return x + y


def subtract(x: Tensor, y: Tensor) -> Tensor:
    return x - y


def multiply(x: Tensor, y: Tensor) -> Tensor:
    return x * y


def divide(x: Tensor, y: Tensor) -> Tensor:
    return x / y


def negative(x: Tensor) -> Tensor:
    return -x


def less(x: Tensor, y: Tensor) -> Tensor:
    return x < y


def less_equal(x: Tensor, y: Tensor) -> Tensor:
    return x <= y


def bitwise_and(x: Tensor, y: Tensor) -> Tensor:
    return x & y


def bitwise_or(x: Tensor, y: Tensor) -> Tensor:
    return x | y


def bitwise_xor(x: Tensor, y: Tensor) -> Tensor:
    return x ^ y


def bitwise_not(x: Tensor) -> Tensor:
    return ~x


def floor_divide(x: Tensor, y: Tensor) -> Tensor:
    return torch.div(x.detach(), y.detach(), rounding_mode="floor")


def remainder(x: Tensor, y: Tensor) -> Tensor:
    return torch.remainder(x, y)


def power(x: Tensor, y: Tensor) -> Tensor:
    return torch.pow(x, y)


def maximum(x: Tensor, y: Tensor) -> Tensor:
    return torch.maximum(x, y)


def minimum(x: Tensor, y: Tensor) -> Tensor:
    return torch.minimum(x, y)


def equal(x: Tensor, y: Tensor) -> Tensor:
    return x == y


def not_equal(x: Tensor, y: Tensor) -> Tensor:
    return x != y


def atan2(y: Tensor, x: Tensor) -> Tensor:
    return torch.atan2(y, x)


def where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    if x.dtype != y.dtype:  # autocast has narrowed one, and a 0-d mask value would overflow in that dtype
        dtype = torch.promote_types(x.dtype, y.dtype)
        x, y = x.to(dtype), y.to(dtype)
    return torch.where(condition, x, y)


def softplus(x: Tensor) -> Tensor:
    return functional.softplus(x, threshold=40)  # the default of 20 is too low for float64


def silu(x: Tensor) -> Tensor:
    return functional.silu(x)


def sign(x: Tensor) -> Tensor:
    return torch.sign(x)


def abs(x: Tensor) -> Tensor:
    return torch.abs(x)


def floor(x: Tensor) -> Tensor:
    return torch.floor(x)


def ceil(x: Tensor) -> Tensor:
    return torch.ceil(x)


def round(x: Tensor) -> Tensor:
    return torch.round(x)


def relu(x: Tensor) -> Tensor:
    return torch.relu(x)


def exp(x: Tensor) -> Tensor:
    return torch.exp(x)


def expm1(x: Tensor) -> Tensor:
    return torch.expm1(x)


def log(x: Tensor) -> Tensor:
    return torch.log(x)


def log1p(x: Tensor) -> Tensor:
    return torch.log1p(x)


def sqrt(x: Tensor) -> Tensor:
    return torch.sqrt(x)


def rsqrt(x: Tensor) -> Tensor:
    return torch.rsqrt(x)


def sin(x: Tensor) -> Tensor:
    return torch.sin(x)


def cos(x: Tensor) -> Tensor:
    return torch.cos(x)


def tan(x: Tensor) -> Tensor:
    return torch.tan(x)


def asin(x: Tensor) -> Tensor:
    return torch.asin(x)


def acos(x: Tensor) -> Tensor:
    return torch.acos(x)


def atan(x: Tensor) -> Tensor:
    return torch.atan(x)


def sinh(x: Tensor) -> Tensor:
    return torch.sinh(x)


def cosh(x: Tensor) -> Tensor:
    return torch.cosh(x)


def tanh(x: Tensor) -> Tensor:
    return torch.tanh(x)


def asinh(x: Tensor) -> Tensor:
    return torch.asinh(x)


def acosh(x: Tensor) -> Tensor:
    return torch.acosh(x)


def atanh(x: Tensor) -> Tensor:
    return torch.atanh(x)


def erf(x: Tensor) -> Tensor:
    return torch.erf(x)


def erfc(x: Tensor) -> Tensor:
    return torch.erfc(x)


def erfinv(x: Tensor) -> Tensor:
    return torch.erfinv(x)


def lgamma(x: Tensor) -> Tensor:
    return torch.lgamma(x)


def digamma(x: Tensor) -> Tensor:
    return torch.digamma(x)


def sigmoid(x: Tensor) -> Tensor:
    return torch.sigmoid(x)


def power_by(x: Tensor, *, exponent: float) -> Tensor:
    return x**exponent


def clip(x: Tensor, *, low: float | None, high: float | None) -> Tensor:
    if low is None and high is None:
        return x
    if not x.is_floating_point():  # a bound such as 0.0 would make floats of integers
        low, high = (None if bound is None else int(bound) for bound in (low, high))
    return x.clamp(low, high)


def leaky_relu(x: Tensor, *, slope: float) -> Tensor:
    return functional.leaky_relu(x, slope)


def elu(x: Tensor, *, alpha: float) -> Tensor:
    return functional.elu(x, alpha)


def gelu(x: Tensor, *, approximate: bool) -> Tensor:
    return functional.gelu(x, approximate="tanh" if approximate else "none")


# Along axes


def sum(x: Tensor, *, axes: Ints, keepdims: bool) -> Tensor:
    return x.sum(list(axes), keepdims, dtype=x.dtype)


def mean(x: Tensor, *, axes: Ints, keepdims: bool) -> Tensor:
    return x.mean(list(axes), keepdims)


def prod(x: Tensor, *, axes: Ints, keepdims: bool) -> Tensor:
    for axis in reversed(axes):
        x = x.prod(axis, keepdims, dtype=x.dtype)
    return x


def max(x: Tensor, *, axes: Ints, keepdims: bool) -> Tensor:
    return x.amax(axes, keepdims)


def min(x: Tensor, *, axes: Ints, keepdims: bool) -> Tensor:
    return x.amin(axes, keepdims)


def argmax(x: Tensor, *, axis: int, dtype: torch.dtype) -> Tensor:
    return x.argmax(axis).to(dtype)


def argmin(x: Tensor, *, axis: int, dtype: torch.dtype) -> Tensor:
    return x.argmin(axis).to(dtype)


def argsort(x: Tensor, *, axis: int, descending: bool, dtype: torch.dtype) -> Tensor:
    if torch.onnx.is_in_onnx_export():  # it cannot convert a stable sort, and ONNX's TopK is one
        return x.topk(x.shape[axis], axis, largest=descending).indices.to(dtype)
    return torch.argsort(x, dim=axis, descending=descending, stable=True).to(dtype)


def cumsum(x: Tensor, *, axis: int) -> Tensor:
    return x.cumsum(axis, dtype=x.dtype)


def softmax(x: Tensor, *, axis: int) -> Tensor:
    return x.softmax(axis)


def log_softmax(x: Tensor, *, axis: int) -> Tensor:
    return x.log_softmax(axis)


# Layers


def matmul(x: Tensor, y: Tensor) -> Tensor:
    return x @ y


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, *, transposed: bool) -> Tensor:
    if not transposed and x.ndim == 2 and bias is not None:
        return torch.addmm(bias, x, weight)
    return functional.linear(x, weight if transposed else weight.T, bias)


def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, *, epsilon: float) -> Tensor:
    if weight is None and bias is not None:  # the kernel has no second derivative for a bias alone
        return functional.layer_norm(x, x.shape[-1:], eps=epsilon) + bias
    return functional.layer_norm(x, x.shape[-1:], weight, bias, epsilon)


def rms_norm(x: Tensor, weight: Tensor | None, *, epsilon: float) -> Tensor:
    if weight is not None and weight.dtype != x.dtype:  # the kernel warns when autocast has narrowed `x`
        return functional.rms_norm(x, x.shape[-1:], None, epsilon) * weight
    return functional.rms_norm(x, x.shape[-1:], weight, epsilon)


def batch_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, *, epsilon: float) -> Sequence[Tensor]:
    dtype = next(each.dtype for each in (weight, bias, x) if each is not None)
    if (
        torch.compiler.is_exporting()
    ):  # in ONNX the kernel would read the running statistics, and not the batch's
        axes, wide = list(range(x.ndim - 1)), x.to(torch.promote_types(dtype, torch.float32))
        average = wide.mean(axes)
        variance = (wide - average).square().mean(axes)
        y = (wide - average) * (variance + epsilon).rsqrt()
        y = y if weight is None else y * weight
        y = y if bias is None else y + bias
        return y.to(x.dtype), average.detach().to(dtype), variance.detach().to(dtype)
    # With a momentum of 1, the kernel leaves the batch's own statistics in the running ones.
    average, variance = (x.new_zeros(x.shape[-1], dtype=dtype) for _ in range(2))
    y = torch.batch_norm(x.movedim(-1, 1), weight, bias, average, variance, True, 1.0, epsilon, x.is_cuda)
    count = math.prod(x.shape[:-1])
    biased = variance * ((count - 1) / count) if count > 1 else torch.zeros_like(variance)
    return y.movedim(1, -1), average, biased


def attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *, scale: float, causal: bool
) -> Tensor:
    # torch's fused kernels have no second derivative and no forward mode.
    scores = (query * scale) @ key.mT
    if causal:
        earlier = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
        if mask is None:
            return torch.where(earlier, scores, -math.inf).softmax(-1) @ value
        mask = mask & earlier if mask.dtype == torch.bool else torch.where(earlier, mask, -math.inf)
    if mask is None:
        return scores.softmax(-1) @ value
    if mask.ndim == 0:  # ONNX cannot reduce it along an axis
        mask = mask.reshape(1)
    # A query that sees no key is shown all of them, so that no NaN arises, and its result is then dropped.
    if mask.dtype == torch.bool:
        is_blind = ~mask.any(-1, keepdim=True)
        scores = torch.where(mask | is_blind, scores, -math.inf)
    else:
        is_blind = (mask == -math.inf).all(-1, keepdim=True)
        # In half precision, a score plus a mask's lowest number would overflow.
        scores = scores + mask.masked_fill(is_blind, 0).to(torch.promote_types(mask.dtype, torch.float32))
    return (scores.softmax(-1).to(value.dtype) @ value).masked_fill(is_blind, 0)


# Sliding windows

_CONV = functional.conv1d, functional.conv2d, functional.conv3d
_CONV_TRANSPOSE = functional.conv_transpose1d, functional.conv_transpose2d, functional.conv_transpose3d
_MAX_POOL = functional.max_pool1d, functional.max_pool2d, functional.max_pool3d
_AVG_POOL = functional.avg_pool1d, functional.avg_pool2d, functional.avg_pool3d


def _as_weight(kernel: Tensor) -> Tensor:
    # In float64, a weight that is not contiguous has no gradient.
    return kernel.permute(-1, -2, *range(kernel.ndim - 2)).contiguous()


def conv(x: Tensor, kernel: Tensor, *, strides: Ints, pads: Pads, dilation: Ints, groups: int) -> Tensor:
    x = x.movedim(-1, 1)
    shared, after = zip(*pads, strict=True)
    if any(isinstance(n, torch.SymInt) for n in (*shared, *after)):  # ONNX takes only fixed pads here
        x, shared = pad(x, pads=((0, 0), (0, 0), *pads), value=0), (0,) * len(pads)
    elif shared != after:  # the kernel pads both sides alike, so the rest is added first
        shared = tuple(smaller(*pair) for pair in pads)
        rest = [(first - n, second - n) for (first, second), n in zip(pads, shared, strict=True)]
        x = pad(x, pads=((0, 0), (0, 0), *rest), value=0)
    return _CONV[x.ndim - 3](x, _as_weight(kernel), None, strides, shared, dilation, groups).movedim(1, -1)


def conv_transpose(x: Tensor, kernel: Tensor, *, strides: Ints, dilation: Ints, groups: int) -> Tensor:
    y = _CONV_TRANSPOSE[x.ndim - 3](
        x.movedim(-1, 1), _as_weight(kernel), None, strides, 0, 0, groups, dilation
    )
    return y.movedim(1, -1)


def max_pool(x: Tensor, *, window: Ints, strides: Ints, dilation: Ints) -> Tensor:
    return _MAX_POOL[x.ndim - 3](x.movedim(-1, 1), window, strides, 0, dilation).movedim(1, -1)


def avg_pool(x: Tensor, *, window: Ints, strides: Ints) -> Tensor:
    if x.ndim == 5 and x.element_size() < 4:  # the CPU has no such kernel
        return avg_pool(x.float(), window=window, strides=strides).to(x.dtype)
    return _AVG_POOL[x.ndim - 3](x.movedim(-1, 1), window, strides).movedim(1, -1)


# Draws


def uniform(*, shape: Ints, dtype: torch.dtype, device: torch.device | None) -> Tensor:
    return torch.rand(shape, dtype=dtype, device=device)


def normal(*, shape: Ints, dtype: torch.dtype, device: torch.device | None) -> Tensor:
    return torch.randn(shape, dtype=dtype, device=device)


def dropout(x: Tensor, *, rate: float, shape: Ints) -> Tensor:
    if torch.compiler.is_exporting():  # ONNX's optimizers may remove a Dropout, even one that is told to draw
        return x * (torch.rand(shape, device=x.device) >= rate).to(x.dtype) / (1 - rate)
    if tuple(shape) == x.shape:
        return functional.dropout(x, rate)
    return x * functional.dropout(x.new_ones(shape), rate)


# Blocks


def scan(*arrays: Tensor, step: Block, carried: int) -> list[Tensor]:
    carry, rows = list(arrays[:carried]), []
    for inputs in zip(*(sequence.unbind() for sequence in arrays[carried:]), strict=True):
        outputs = step(*carry, *inputs)
        carry = outputs[:carried]
        rows.append(outputs[carried:])
    return [*carry, *(torch.stack(column) for column in zip(*rows, strict=True))]


class _CustomGradient(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(forward: Block, backward: Block, *arrays: Tensor) -> tuple[Tensor, ...]:
        # torch refuses an output that is also a saved input.
        return tuple(y.view_as(y) for y in forward(*arrays))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        _, ctx.block, *arrays = inputs
        ctx.save_for_backward(*arrays)
        ctx.are_floats = [y.is_floating_point() for y in output]
        # The backward pass runs outside autocast, and needs it to combine what autocast has narrowed.
        ctx.autocast = None
        device = output[0].device.type
        # The usual devices are named because torch 2.10's compiler cannot follow the question.
        has_autocast = device in ("cpu", "cuda") or torch.amp.is_autocast_available(device)
        if has_autocast and torch.is_autocast_enabled(device):
            ctx.autocast = device, torch.get_autocast_dtype(device)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        arrays = ctx.saved_tensors
        of_floats = [grad for grad, is_float in zip(grads, ctx.are_floats, strict=True) if is_float]
        with torch.autocast(*ctx.autocast) if ctx.autocast else contextlib.nullcontext():
            found = iter(ctx.block(*arrays, *of_floats))
        return None, None, *(next(found) if x.is_floating_point() else None for x in arrays)


def custom_gradient(*arrays: Tensor, forward: Block, backward: Block) -> Sequence[Tensor]:
    return _CustomGradient.apply(forward, backward, *arrays)  # type: ignore[no-untyped-call]
