"""Reading and writing the places where Python keeps a value, so that changes to them can be undone."""

import functools
import operator
import random
import types
from collections.abc import Callable, Collection, Iterable
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

# The value of a place that is empty.
MISSING: Any = object()


class Place(NamedTuple):
    """Where a value is kept outside any container that is watched as a whole, and the value."""

    read: Callable[[], Any]
    write: Callable[[Any], object]
    value: Any


def rewinder(source: Any) -> Callable[[], object] | None:
    """Return what puts a random generator, or its module, back where it is now. An iterator has none."""
    if isinstance(source, np.random.Generator | np.random.BitGenerator):
        bits: Any = getattr(source, "bit_generator", source)
        return functools.partial(setattr, bits, "state", bits.state)
    if source is np.random or isinstance(source, np.random.RandomState):
        return functools.partial(source.set_state, source.get_state(legacy=False))
    if source is random or type(source) is random.Random:
        return functools.partial(source.setstate, source.getstate())
    return None


def _is_same(now: Collection[Any], before: Collection[Any]) -> bool:
    return len(now) == len(before) and all(map(operator.is_, now, before))


def refill(container: Any, now: Any, before: list[Any]) -> None:
    if _is_same(now, before):
        return
    while len(now):
        container.pop()
    (container.update if isinstance(now, set) else container.extend)(before)


def refill_dict(container: Any, now: Iterable[tuple[Any, Any]], before: list[tuple[Any, Any]]) -> None:
    if _is_same(list(chain.from_iterable(now)), list(chain.from_iterable(before))):
        return
    for key, _ in list(now):
        del container[key]
    for key, item in before:
        container[key] = item


def write_item(namespace: dict[str, Any], name: str, value: Any) -> None:
    if value is MISSING:
        namespace.pop(name, None)
    else:
        namespace[name] = value


def write_attribute(kind: type, name: str, value: Any) -> None:
    if value is MISSING:
        delattr(kind, name)
    else:
        setattr(kind, name, value)


def read_cell(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def write_cell(cell: types.CellType, value: Any) -> None:
    if value is MISSING:
        del cell.cell_contents
    else:
        cell.cell_contents = value


def read_slot(slot: Any, owner: Any) -> Any:
    try:
        return slot.__get__(owner)
    except AttributeError:
        return MISSING


def write_slot(slot: Any, owner: Any, value: Any) -> None:
    if value is MISSING:
        slot.__delete__(owner)
    else:
        slot.__set__(owner, value)
