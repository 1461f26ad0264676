"""`While`, as a scan. The number of steps must follow from sizes and constants.

TensorFlow passes everything that a loop uses as a loop variable, so each is first sorted by what the body
does with it: it stays, it counts, it is a list that gets one row in each step, or it is carried.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from crossgrad.graph import Block, Length, Value, larger, op, smaller

from ..._compat.reading import saves_for_backward
from ..call import Call, Frame, rule
from ..context import Draw
from ..items import Item, Known, Missing, Resource, TensorList, Untranslatable
from .draws import sample

_BY_VALUE = (
    "it has a loop that ends by a tensor's value. Loop a number of times that follows from sizes, as with "
    "`i < n`, and choose with tf.where"
)
# For `counter < limit` and its like: the direction in which the counter must go, and whether it may reach it.
_COMPARISONS = {"Less": (1, 0), "LessEqual": (1, 1), "Greater": (-1, 0), "GreaterEqual": (-1, 1)}


class _Counter(NamedTuple):
    start: Length
    stride: int


def _origin(tensor: tf.Tensor) -> tf.Tensor:
    while tensor.op.type == "Identity":
        tensor = tensor.op.inputs[0]
    return tensor


def _position(tensor: tf.Tensor, graph: Any) -> int | None:
    """Return which loop variable a tensor is, if any."""
    names = [each.name for each in graph.inputs]
    return names.index(_origin(tensor).name) if _origin(tensor).name in names else None


def _serves_the_gradient(operation: tf.Operation) -> bool:
    if operation.type in ("TensorListElementShape", "TensorListLength"):
        return not _users(operation.outputs[0])
    return saves_for_backward(operation)


def _users(tensor: tf.Tensor) -> list[tf.Operation]:
    """Return the operations that use a tensor, looking through `Identity`."""
    return [
        user
        for consumer in tensor.consumers()
        if not _serves_the_gradient(consumer)
        for user in (_users(consumer.outputs[0]) if consumer.type == "Identity" else [consumer])
    ]


def _like(value: Value) -> Value:
    return Value(value.shape, value.dtype)


def _is_seed(item: Item) -> bool:
    return isinstance(item, Known) and bool(item.generators)


class _Loop:
    """One `While`. Its loop variables go by their positions."""

    def __init__(self, call: Call) -> None:
        self._call, self._context, self._tracer = call, call.context, call.tracer
        self._body = call.function("body")
        outputs = self._body.outputs
        changing = [i for i, y in enumerate(outputs) if _position(y, self._body) != i]
        self._changing = [i for i in changing if not saves_for_backward(_origin(outputs[i]).op)]
        self._counters: dict[int, _Counter] = {}

    def translate(self) -> list[Item]:
        after, written, constant_draws = self._rehearse()
        count = self._count_steps()
        if not self._tracer.at_most(1, count):
            return self._call.items
        if any(isinstance(item, Missing) for item in (*after, *self._call.items)):
            raise Untranslatable("")
        # Made once before the loop, these are then found by their seeds. The source makes none of them here.
        for draw in constant_draws:
            sample(self._context, draw)
            self._tracer.drawn_elsewhere -= math.prod(draw.shape)
        return self._scan(count, after, written)

    def _unknown(self, items: Sequence[Item]) -> list[Item]:
        """Return the loop variables as they are in any step: those that change are no longer known."""
        items = list(items)
        for i in self._changing:
            item = items[i]
            if isinstance(item, Value | Known) and not _is_seed(item):
                items[i] = _like(self._context.value(item))
        return items

    def _rehearse(self) -> tuple[list[Item], list[Resource], list[Draw]]:
        """Run the body to see what it gives, which variables it writes, and which seeds stay the same."""
        context, body = self._context, self._body
        before, first_request = dict(context.contents), len(context.requests)
        with context.rehearsal():
            frame = self._call.frame.enter(body, self._unknown(self._call.items))
            self._find_counters(frame)
            collected = self._collected_lists()
            for write in collected.values():
                frame.give(write.outputs[0], TensorList(0, rows=None))
            frame.run([write.inputs[2] for write in collected.values()])
            after = frame.run(body.outputs)
            written = [key for key, item in context.contents.items() if item is not before[key]]
            first = {draw.seed: draw for draw in context.requests[first_request:]}
            second_request = len(context.requests)
            if first:
                arguments = [y if _is_seed(y) else x for x, y in zip(self._call.items, after, strict=True)]
                again = self._call.frame.enter(body, self._unknown(arguments))
                again.run([write.inputs[2] for write in collected.values()])
            repeated = {draw.seed for draw in context.requests[second_request:]}
        variables = [key for key in written if isinstance(before[key], Value)]
        return after, variables, [draw for seed, draw in first.items() if seed in repeated]

    def _find_counters(self, frame: Frame) -> None:
        for i in self._changing:
            step = _origin(self._body.outputs[i]).op
            is_integer = step.outputs[0].dtype.is_integer and step.outputs[0].shape.rank == 0
            if step.type not in ("Add", "AddV2", "Sub") or not is_integer:
                continue
            own, other = step.inputs
            if step.type != "Sub" and _position(other, self._body) == i:
                own, other = other, own
            is_fixed = _origin(other).op.type == "Const" or _position(other, self._body) is not None
            if _position(own, self._body) != i or not is_fixed:
                continue
            items = self._call.items[i], frame.get(other)
            if all(map(self._context.is_knowable, items)):
                start, stride = (self._context.known(item).array.item() for item in items)
                self._counters[i] = _Counter(
                    start, self._tracer.fix(-stride if step.type == "Sub" else stride)
                )

    def _count_steps(self) -> Length:
        condition = self._call.function("cond")
        with self._context.rehearsal():
            frame = self._call.frame.enter(condition, self._unknown(self._call.items))
            before = dict(self._context.contents), len(self._context.requests)
            frame.run([])
            if before != (self._context.contents, len(self._context.requests)):
                raise Untranslatable("the condition of one of its loops draws, or writes to a variable")
            return self._steps_while(condition.outputs[0], condition, frame)

    def _steps_while(self, tensor: tf.Tensor, graph: Any, frame: Frame) -> Length:
        test = _origin(tensor).op
        if test.type == "LogicalAnd":
            return smaller(*(self._steps_while(each, graph, frame) for each in test.inputs))
        for side, sign in ((0, 1), (1, -1)) if test.type in _COMPARISONS else ():
            counter, limit = self._counter_at(test.inputs[side], graph), frame.get(test.inputs[1 - side])
            direction, reach = _COMPARISONS[test.type]
            direction *= sign
            if isinstance(limit, Missing):
                raise Untranslatable("")
            if counter and counter.stride * direction > 0 and self._context.is_knowable(limit):
                distance = (self._context.known(limit).array.item() - counter.start) * direction + reach
                return larger(-(-distance // abs(counter.stride)), 0)
        raise Untranslatable(_BY_VALUE)

    def _collected_lists(self) -> dict[int, tf.Operation]:
        """Return the writes to empty lists that get row `i` in step `i`, and have no other use."""
        found = {}
        for i in self._changing:
            write, item = _origin(self._body.outputs[i]).op, self._call.items[i]
            if write.type != "TensorListSetItem" or not isinstance(item, TensorList) or item.rows is not None:
                continue
            own = self._body.inputs[i], write.outputs[0]
            returned = sum(_origin(y) is tensor for y in self._body.outputs for tensor in own)
            is_private = _users(own[0]) == [write] and not _users(own[1]) and returned == 1
            is_own = _position(write.inputs[0], self._body) == i
            if is_private and is_own and self._counter_at(write.inputs[1], self._body) == (0, 1):
                found[i] = write
        return found

    def _counter_at(self, tensor: tf.Tensor, graph: Any) -> _Counter | None:
        position = _position(tensor, graph)
        return None if position is None else self._counters.get(position)

    def _give_rows(self, frame: Frame, count: Length) -> dict[Value, Value]:
        """Feed the body its counters, and the rows that it reads by one. Return each row's whole sequence."""
        sequences = {}
        for i, (start, stride) in self._counters.items():
            steps = op.arange(length=count, dtype=self._body.inputs[i].dtype.as_numpy_dtype)
            row = Value((), steps.dtype)
            sequences[row] = steps if (start, stride) == (0, 1) else steps * stride + start
            frame.give(self._body.inputs[i], row)
        for read in self._body.get_operations():
            position = _position(read.inputs[0], self._body) if read.type == "TensorListGetItem" else None
            if position is None or position in self._changing:
                continue
            source, counter = self._call.items[position], self._counter_at(read.inputs[1], self._body)
            if isinstance(source, TensorList) and source.rows is not None and counter and counter.stride == 1:
                rows = source.rows
                row = Value(rows.shape[1:], rows.dtype)
                is_whole = (counter.start, count) == (0, source.length)
                sequences[row] = (
                    rows if is_whole else op.narrow(rows, axis=0, start=counter.start, length=count)
                )
                frame.give(read.outputs[0], row)
        return sequences

    def _as_array(self, item: Item, like: Item) -> Value:
        """Return what is carried for a loop variable. `like` tells the shape of an empty list's rows."""
        if not isinstance(item, TensorList):
            return self._context.value(item)
        if item.rows is not None:
            return item.rows
        if not isinstance(like, TensorList) or like.rows is None:
            raise Untranslatable("one of its loops passes on a TensorArray without writing to it")
        return op.full(shape=like.rows.shape, value=like.rows.dtype.type(0).item(), dtype=like.rows.dtype)

    def _scan(self, count: Length, rehearsed: list[Item], variables: list[Resource]) -> list[Item]:
        context, tracer, body, items = self._context, self._tracer, self._body, list(self._call.items)
        collected = self._collected_lists()
        others = [i for i in self._changing if i not in self._counters and i not in collected]
        carried, seeds = (
            [i for i in others if not _is_seed(items[i])],
            [i for i in others if _is_seed(items[i])],
        )
        initial = [self._as_array(items[i], rehearsed[i]) for i in carried]
        initial += [context.value(context.contents[key]) for key in variables]

        def take_on(arrays: Sequence[Value]) -> None:
            for i, array in zip(carried, arrays, strict=False):
                items[i] = TensorList(array.shape[0], array) if isinstance(items[i], TensorList) else array
            context.contents.update(zip(variables, arrays[len(carried) :], strict=True))

        inputs = list(map(_like, initial))
        take_on(inputs)
        frame = self._call.frame.enter(body, items)
        sequences = self._give_rows(frame, count)
        drawn, repeats_before = dict(context.drawn), tracer.drawn_elsewhere
        with tracer.apart() as nodes:
            rows = frame.run([write.inputs[2] for write in collected.values()])
            outputs = [self._as_array(frame.get(body.outputs[i]), rehearsed[i]) for i in carried]
            outputs += [context.value(item) for item in (*map(context.contents.get, variables), *rows)]  # type: ignore[arg-type]
            last_seeds = {i: frame.get(body.outputs[i]) for i in seeds}
        context.drawn = drawn
        tracer.drawn_elsewhere += (tracer.drawn_elsewhere - repeats_before) * (count - 1)

        # TensorFlow's own count of the steps is always among the sequences.
        read = set(Block(inputs, nodes, outputs).captures())
        used = [row for row in sequences if row in read] or list(sequences)[:1]
        step = Block([*inputs, *used], nodes, outputs)
        results = op.scan(*initial, *map(sequences.__getitem__, used), step=step, carried=len(initial))

        take_on(results[: len(initial)])
        for (i, write), stacked in zip(collected.items(), results[len(initial) :], strict=True):
            items[i] = _filled(self._call.tensor_list(i), stacked, write)
        for i, (start, stride) in self._counters.items():
            items[i] = Known.of_lengths(start + count * stride, body.inputs[i].dtype)
        return [last_seeds.get(i, item) for i, item in enumerate(items)]


def _filled(empty: TensorList, rows: Value, write: tf.Operation) -> TensorList:
    """Return a list that starts with these rows. TensorFlow reads any later ones as zeros."""
    count = rows.shape[0]
    length = larger(empty.length, count) if write.get_attr("resize_if_index_out_of_bounds") else empty.length
    if length != count:
        rows = op.pad(rows, pads=[(0, length - count), *[(0, 0)] * (rows.ndim - 1)])
    return TensorList(length, rows)


@rule("While", "StatelessWhile", has_effect=True)
def _while(call: Call) -> list[Item]:
    return _Loop(call).translate()
