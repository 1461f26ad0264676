"""`tf.TensorArray`, kept as one array of rows. `loops` spares a loop's lists these lookups and copies."""

import tensorflow as tf

from crossgrad.graph import Value, larger, lower, op

from ..call import Call, rule
from ..items import Known, TensorList, Untranslatable


@rule("TensorListReserve", folds=False)
def _reserve(call: Call) -> TensorList:
    return TensorList(call.length(1), rows=None)


@rule("TensorListFromTensor", folds=False)
def _from_rows(call: Call) -> TensorList:
    return TensorList(call.shape(0)[0], call.value(0))


@rule("TensorListLength", folds=False)
def _length(call: Call) -> Known:
    return Known.of_lengths(call.tensor_list(0).length, tf.int32)


@rule("TensorListElementShape", folds=False)
def _row_shape(call: Call) -> Known:
    rows = call.tensor_list(0).rows
    return Known.of_lengths(-1 if rows is None else rows.shape[1:], call.attr("shape_type"))


def _rows(call: Call) -> Value:
    rows = call.tensor_list(0).rows
    if rows is None:
        raise Untranslatable("it reads a TensorArray before anything is written to it")
    return rows


@rule("TensorListStack", folds=False)
def _stack(call: Call) -> Value:
    return _rows(call)


@rule("TensorListGetItem", "TensorListGather", folds=False)
def _read(call: Call) -> Value:
    return op.take(_rows(call), call.value(1), axis=0)


@rule("TensorListSetItem", folds=False)
def _write(call: Call) -> TensorList:
    before, row = call.tensor_list(0), call.value(2)
    length, rows = before.length, before.rows
    if call.attr("resize_if_index_out_of_bounds"):
        if not call.context.is_knowable(call.items[1]):
            raise Untranslatable("it grows a TensorArray by a value. Give it a size, and no dynamic_size")
        length = larger(length, call.length(1) + 1)
    if length == 1:
        return TensorList(length, lower.expand_dims(row, 0))
    if rows is None:
        rows = op.full(shape=(length, *row.shape), value=row.dtype.type(0).item(), dtype=row.dtype)
    elif length != before.length:
        rows = op.pad(rows, pads=[(0, length - before.length), *[(0, 0)] * row.ndim])
    return TensorList(length, lower.scatter(rows, [call.value(1)], row, "set"))
