"""Decides when a plugin's trace of a model gives the same answer as the eager call."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from .._kernel.cache import BoundedCache
from .._kernel.ops_scope import current_scope
from .._kernel.tree import ONE_ARGUMENT, Structure, constants_of, show_path
from .descriptions import Description, plain_summary
from .python_places import rewinder
from .python_state import position_of
from .watched_values import Reach, Untraceable, WatchedValues

# A new trace adds 1 to the debt, and reusing one pays a little off. A debt that reaches the limit means that
# something changes in nearly every call, so that tracing costs more than it saves.
MAX_DEBT = 24
_PAID_PER_REUSE = 0.05
# The first traces may fill caches. If this many in a row change Python values, the model keeps state there.
MAX_WRITING_TRACES = 3
_MAX_ARGUMENT_READINGS = 8


class PythonParts(NamedTuple):
    """Where a model's Python values are found.

    Attributes:
        roots: The objects to start from, by the names that messages give them.
        passed: Objects that every call passes to the trace, and that are therefore no constants.
    """

    roots: Mapping[str, Any]
    passed: Collection[Any] = ()


class StandIn:
    """A function that one plugin gives another, and that runs a model. A guard watches that model instead.

    Attributes:
        model: The user's model.
        reach: How far to look into the objects of the model's library.
    """

    def __init__(self, model: Any, reach: Reach) -> None:
        self.model, self.reach = model, reach


class Attempt:
    """One run of a model's Python code for a trace.

    Attributes:
        is_reusable: False if the trace is right for this call alone. It is known when the block ends.
        may_undo: Clear it if the run has built something that must stay, such as variables.
    """

    def __init__(self) -> None:
        self.is_reusable = True
        self.may_undo = True


class TraceGuard:
    """Watches the Python values that one model's traces take as constants.

    Args:
        reach: How far to look into the framework's own objects.
        find_parts: A method of the guard's owner, which is held weakly. It is called after each change.
        insists: True if the user has asked for tracing. What the model itself changes as it runs then
            stays as it was traced, and no number of traces is too high.
    """

    def __init__(self, reach: Reach, find_parts: Callable[[], PythonParts], *, insists: bool) -> None:
        self._reach, self._insists = reach, insists
        self._form: Hashable = None
        self._find_parts: Any = weakref.WeakMethod(find_parts)
        self._model: WatchedValues | None = None
        self._arguments: BoundedCache[Hashable, WatchedValues] = BoundedCache(_MAX_ARGUMENT_READINGS)
        self._self_written: set[str] = set()
        self._writing_traces = 0
        self._last_written = ""
        self._last_changed: str | None = None
        self._debt = 0.0

    def key(self, form: Hashable, structure: Structure) -> Hashable:
        """Return the key under which traces of this call are valid. Call it before each pass.

        Args:
            form: The plugin's token for what it tracks itself, such as which weights there are.
            structure: The call's arguments.

        Raises:
            Untraceable: The model should run eagerly from now on.
        """
        if self._writing_traces >= MAX_WRITING_TRACES:
            raise Untraceable(f"each call may change {self._last_written}, and a trace would not")
        try:
            hash(structure)
        except (TypeError, ValueError) as error:
            raise Untraceable(f"an argument cannot be compared with earlier ones ({error})") from error
        if form is not self._form and form != self._form:
            self._model = None
        self._form = form
        arguments = None if structure is ONE_ARGUMENT else self._describe_arguments(structure)
        return form, self._read_model().description, structure, arguments, current_scope.get()

    def count_reuse(self) -> None:
        """Note that a call has found its trace."""
        if self._debt:
            self._debt = max(self._debt - _PAID_PER_REUSE, 0.0)

    def count_new_trace(self, advice: str = "") -> None:
        """Note that a call has found no trace. Raise `Untraceable` if nearly none does, with the advice."""
        if self._debt >= MAX_DEBT and not self._insists:
            example = f", such as {self._last_changed}," if self._last_changed else ""
            raise Untraceable(
                f"nearly every call needs a new trace. If a Python value{example} keeps changing, pass it as "
                f"an array among the inputs. {advice}".strip()
            )
        self._debt += 1

    @contextlib.contextmanager
    def tracing(self, structure: Structure) -> Iterator[Attempt]:
        """Run the model's Python code for a trace inside this block, after `key`.

        If the block raises, what the model has changed in Python is put back, so that it can run again.

        Raises:
            Untraceable: The model has stored something of the trace. That is undone, and this one call must
                run eagerly.
        """
        before = self._read_all(structure)
        arrays = [(array, array.copy()) for each in before for array in each.arrays if array.flags.writeable]
        sources = {path: source for each in before for path, source in each.sources.items()}
        positions = list(map(position_of, sources.values()))
        # Another thread may draw meanwhile, and would get the same numbers again after a rewind.
        rewinders = list(map(rewinder, sources.values())) if threading.active_count() == 1 else []
        attempt = Attempt()
        try:
            yield attempt
            after = self._read_all(structure)
            old, new = ([each.description for each in readings] for readings in (before, after))
            written = [path for a, b in zip(old, new, strict=True) for path in a.differences(b)]
            if self._insists:
                self._ignore(written)
                return
            for (path, source), position in zip(sources.items(), positions, strict=True):
                if position is None or position_of(source) != position:
                    written.append(path)
            self._note_writes(written, attempt)
            if attempt.may_undo and any(map(_has_new_objects, old, new)):
                raise Untraceable(f"it stores an object in {self._last_written} as it runs")
        except BaseException:
            if attempt.may_undo:
                _undo(before, arrays)
                for rewind in filter(None, rewinders):
                    rewind()
            raise

    def _note_writes(self, written: list[str], attempt: Attempt) -> None:
        attempt.is_reusable = not written
        self._writing_traces = self._writing_traces + 1 if written else 0
        if written:
            self._last_written = written[0]

    def _ignore(self, paths: list[str]) -> None:
        if paths:
            self._self_written.update(paths)
            self._model = None
            self._arguments.clear()

    def _read_all(self, structure: Structure) -> list[WatchedValues]:
        return [self._read_model(), self._read_arguments(_objects_among(constants_of(structure)))]

    def _read_model(self) -> WatchedValues:
        last = self._model
        if last is not None and last.is_current():
            return last
        roots, passed = self._find_parts()()
        reach = self._reach
        if isinstance(function := roots.get("self"), StandIn):
            roots, reach = {"self": function.model}, function.reach
        self._model = WatchedValues(roots, reach, set(map(id, passed)), self._self_written)
        if last is not None:
            self._last_changed = next(iter(last.description.differences(self._model.description)), None)
        return self._model

    def _describe_arguments(self, structure: Structure) -> Hashable:
        constants = constants_of(structure)
        objects = _objects_among(constants)
        plain = tuple(map(plain_summary, constants.values()))
        return plain, self._read_arguments(objects).description if objects else None

    def _read_arguments(self, objects: dict[str, Any]) -> WatchedValues:
        # A reading holds its roots, so their ids are not used again.
        identities = tuple([(path, id(value)) for path, value in objects.items()])
        last = self._arguments.get(identities)
        if last is None or not last.is_current():
            last = self._arguments[identities] = WatchedValues(objects, self._reach, (), self._self_written)
        return last


def _objects_among(constants: Mapping[Any, Any]) -> dict[str, Any]:
    """Return the arguments that have parts or may change. Their paths start at `args` or `kwargs`."""
    objects = {path: value for path, value in constants.items() if plain_summary(value) is None}
    return {show_path(path[0], path[1:]): value for path, value in objects.items()}


def _has_new_objects(before: Description, after: Description) -> bool:
    return not after.opaque.keys() <= before.opaque.keys()


def _undo(readings: list[WatchedValues], arrays: list[tuple[Any, Any]]) -> None:
    for reading in readings:
        reading.restore()
    for array, before in arrays:
        if array.shape == before.shape and array.tobytes() != before.tobytes():
            np.copyto(array, before)
