"""Looking elements up by index."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from crossgrad.graph import Length, Value, lower, op

from ..._arrays import to_numpy_dtype
from ..._compat import tracing as compat
from ..gradients import gradient_only
from .registry import Call, Untranslatable, rewrite, rule, shaped_by_values

aten = torch.ops.aten


def is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def without_masks(indices: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Replace each mask, which must be a constant, by the positions at which it is True."""
    found: list[Tensor | None] = []
    for index in indices:
        if index is None or not is_mask(index):
            found.append(index)
        elif compat.is_fake(index):
            raise Untranslatable(shaped_by_values("a mask as an index"))
        else:
            found += index.nonzero().unbind(1)
    return found


@rewrite("index.Tensor")
def index_by_mask(x: Tensor, indices: Sequence[Tensor | None]) -> Any:
    return aten.index(x, without_masks(indices)) if any(map(is_mask, indices)) else NotImplemented


class Indexed:
    """An array with its indexed axes moved to the front, and indices that are not negative.

    Attributes:
        position: Where torch puts the indices' axes: in place of adjacent indexed axes, or else first.
    """

    def __init__(self, x: Value, indices: Sequence[Value | None]) -> None:
        given = {axis: index for axis, index in enumerate(indices) if index is not None}
        axes = list(given)
        self.order = [*axes, *(axis for axis in range(x.ndim) if axis not in given)]
        self.array = reordered(x, self.order)
        self.indices = [lower.wrap_negative(index, x.shape[axis]) for axis, index in given.items()]
        self.position = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
        count = max(index.ndim for index in self.indices)
        rest = range(count, count + x.ndim - len(axes))
        self.result_order = [*rest[: self.position], *range(count), *rest[self.position :]]


def reordered(x: Value, order: Sequence[int]) -> Value:
    return x if list(order) == sorted(order) else op.transpose(x, order=order)


@rule("index.Tensor _unsafe_index", gives_shapes=True)
def index(call: Call, x: Value, indices: Sequence[Value | None]) -> Value:
    indexed = Indexed(x, indices)
    if len(indexed.indices) == 1:
        return op.take(x, indexed.indices[0], axis=indexed.position)
    return reordered(lower.gather(indexed.array, indexed.indices), indexed.result_order)


@rule("index_select")
def index_select(call: Call, x: Value, axis: int, indices: Value) -> Value:
    return op.take(x, lower.reshape(indices, [-1]), axis=axis) if x.ndim else x


@rule("take")
def take(call: Call, x: Value, indices: Value) -> Value:
    return op.take(lower.reshape(x, [-1]), lower.wrap_negative(indices, math.prod(x.shape)), axis=0)


def cut_to(x: Value, shape: Sequence[Length], but: int | None = None) -> Value:
    """`gather` and `scatter` allow an array to be longer than the indices."""
    for axis, length in enumerate(shape):
        if axis != but and length != x.shape[axis]:
            x = op.narrow(x, axis=axis, start=0, length=length)
    return x


@rule("gather")
def gather(call: Call, x: Value, axis: int, indices: Value, *, sparse_grad: bool = False) -> Value:
    return op.take_along_axis(cut_to(x, indices.shape, but=axis % x.ndim), indices, axis=axis)


@rule("embedding", gives_shapes=True)
def embedding(call: Call, table: Value, ids: Value, padding: int, by_frequency: bool, sparse: bool) -> Value:
    rows = op.take(table, ids, axis=0)
    if by_frequency:
        zeros = op.full(shape=table.shape[:1], value=0, dtype=table.dtype)
        counts = op.take(lower.scatter(zeros, [ids], lower.as_value(1, table.dtype), "add"), ids, axis=0)
        rows = op.stop_gradient(rows) + gradient_only(rows) / lower.expand_dims(counts, -1)
    if padding >= 0:
        rows = op.where(lower.expand_dims(op.equal(ids, padding), -1), op.stop_gradient(rows), rows)
    return rows


@rewrite("embedding_renorm_")
def renormalise(*_: Any) -> None:
    raise Untranslatable("an embedding with max_norm writes to its own weight")


@rewrite("embedding_bag")
def embedding_bag(
    table: Tensor,
    ids: Tensor,
    offsets: Tensor,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Tensor | None,
    has_last_offset: bool,
    padding: int | None = None,
) -> tuple[Tensor, ...]:
    """Mode 0 is the sum, and 1 the mean. Only the first result is public."""
    if mode > 1 or by_frequency:
        raise Untranslatable("an EmbeddingBag with mode='max' or scale_grad_by_freq has no translation")
    positions = torch.arange(ids.shape[0], device=ids.device)
    count = offsets.shape[0] - int(has_last_offset)
    # One spare slot takes the offsets of the empty bags at the end.
    starts = offsets.new_zeros(ids.shape[0] + 1).index_add(
        0, offsets[:count], torch.ones_like(offsets[:count])
    )
    bags = starts.cumsum(0).index_select(0, positions) - 1
    is_kept = ids != (-1 if padding is None else padding % table.shape[0])
    rows = torch.where(is_kept[:, None], aten.embedding(table, ids), 0)
    rows = rows if weights is None else rows * weights[:, None]
    sums = rows.new_zeros(count, table.shape[1]).index_add(0, bags, rows)
    sizes = rows.new_zeros(count).index_add(0, bags, is_kept.to(rows.dtype))
    return sums / sizes.clamp(min=1)[:, None] if mode else sums, bags, sizes, sizes


@rule("one_hot", gives_shapes=True)
def one_hot(call: Call, ids: Value, depth: Length) -> Value:
    if depth == -1:
        raise Untranslatable(shaped_by_values("one_hot without num_classes"))
    return lower.cast(lower.one_hot(ids, depth), np.int64)


@rule("searchsorted.Tensor")
def search_sorted(
    call: Call,
    edges: Value,
    x: Value,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Value | None = None,
) -> Value:
    dtype = to_numpy_dtype(torch.result_type(*call.given[:2]))
    edges, x = lower.expand_dims(lower.cast(edges, dtype), -2), lower.expand_dims(lower.cast(x, dtype), -1)
    is_before = ~(x < edges) if right or side == "right" else ~(x <= edges)
    return lower.reshape(op.sum(call.promoted(is_before), axes=(-1,)), call.shape)


rule("bucketize.Tensor")(lambda call, x, edges, **options: search_sorted(call, edges, x, **options))


@rewrite("take_along_dim")
def take_along(x: Tensor, indices: Tensor, axis: int | None) -> Tensor:
    if axis is None:
        return x.take(indices.reshape(-1))
    shape = list(torch.broadcast_shapes(*(each.narrow(axis, 0, 1).shape for each in (x, indices))))  # type: ignore[no-untyped-call]
    shape[axis] = -1
    return x.expand(shape).gather(
        axis, torch.where(indices < 0, indices + x.shape[axis], indices).expand(shape)
    )


@rewrite("isin.Tensor_Tensor")
def is_in(x: Tensor, members: Tensor, *, assume_unique: bool = False, invert: bool = False) -> Tensor:
    found = (x.unsqueeze(-1) == members.reshape(-1)).any(-1)
    return ~found if invert else found
