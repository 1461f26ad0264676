"""Modules: objects that hold their variables, their mode and other modules in attributes."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple

from .._kernel.contract import Variables
from .._kernel.errors import ArgumentTypeError, type_name
from .._kernel.tree import ArgsKwargs, is_array
from .._training.function_state import Requests
from .autodiff import Autodiff
from .handle import VjpHandle


class ModuleParts(NamedTuple):
    """What one module holds itself. An attribute that is None is passed over.

    Attributes:
        children: The modules directly below it, by name.
        weights: The attributes that hold its weights, frozen ones too.
        state: The attributes that hold its state, such as running statistics.
        frozen: Those of `weights` that must not be trained.
    """

    children: Mapping[str, Any] = MappingProxyType({})
    weights: Collection[str] = ()
    state: Collection[str] = ()
    frozen: Collection[str] = ()


@dataclass(frozen=True)
class Modules:
    """Describes a framework's module class to `VjpHooks`.

    A variable is named by its path, such as `"norm.mean"`. Weights are tied when they are one attribute of
    one module, or one variable object. Two attributes that merely start from the same array are two weights.

    As in torch, a training pass leaves the modes alone if the root is in training mode, so that a part
    which the user has switched off stays off. Any other pass sets every module's mode, and puts each back.

    Attributes:
        base: The class of all modules. List its name in the plugin's `model_types` too.
        parts: Describes one module. It is called in every step, so modules may be changed at any time.
        mode: The attribute that is True in training mode, or None if modules have no mode.
        value: If attributes hold variable objects and not arrays, the attribute in which those hold theirs.
    """

    base: type
    parts: Callable[[Any], ModuleParts]
    mode: str | None = "training"
    value: str | None = None


class _Owner:
    """Stands for one attribute of one object, whose array is replaced in every step."""


# By the id of the object, since a module may not be hashable. Handles that share a module share its owners.
_OWNERS: dict[int, dict[str, _Owner]] = {}


class _Place(NamedTuple):
    """Where a variable's array is kept."""

    holder: Any
    attribute: str

    def read(self) -> Any:
        return getattr(self.holder, self.attribute)

    def write(self, array: Any) -> None:
        setattr(self.holder, self.attribute, array)

    def owner(self) -> _Owner:
        key = id(self.holder)
        if key not in _OWNERS:
            weakref.finalize(self.holder, _OWNERS.pop, key, None)
        return _OWNERS.setdefault(key, {}).setdefault(self.attribute, _Owner())


class _Contents:
    """All that is in a module and below it, as it is now. A tied variable goes by its first name."""

    def __init__(self, root: Any, description: Modules) -> None:
        self._description = description
        self._first_names: dict[_Owner, str] = {}
        self.modules: dict[int, Any] = {}
        self.weights: dict[str, _Place] = {}
        self.state: dict[str, _Place] = {}
        self.frozen: set[str] = set()
        self.aliases: dict[str, str] = {}
        self.variable_objects: list[tuple[_Place, Any]] = []
        self._visit(root, "", above=())

    @property
    def places(self) -> dict[str, _Place]:
        return self.weights | self.state

    def _visit(self, module: Any, prefix: str, above: tuple[int, ...]) -> None:
        if id(module) in above:  # a module that refers to its parent
            return
        self.modules[id(module)] = module
        parts = self._description.parts(module)
        for attributes, places in ((parts.weights, self.weights), (parts.state, self.state)):
            for attribute in attributes:
                name = prefix + attribute
                place = self._place_of(module, attribute, name)
                if place is None:
                    continue
                first_name = self._first_names.setdefault(place.owner(), name)
                if first_name == name:
                    places[name] = place
                else:
                    self.aliases[name] = first_name
                if attribute in parts.frozen:
                    self.frozen.add(first_name)
        for name, child in parts.children.items():
            self._visit(child, f"{prefix}{name}.", above=(*above, id(module)))

    def _place_of(self, module: Any, attribute: str, name: str) -> _Place | None:
        place, value = _Place(module, attribute), self._description.value
        if value and not is_array(place.read()) and hasattr(place.read(), value):
            self.variable_objects.append((place, place.read()))
            place = _Place(place.read(), value)
        if place.read() is None:
            return None
        if not is_array(place.read()):
            raise ArgumentTypeError(
                f"the variable {name!r} is a {type_name(place.read())}, which is no array. Keep one array in "
                "each attribute. If that is a variable object, its plugin must pass `value` to `Modules`."
            )
        return place


class _Mode(NamedTuple):
    train: bool
    flags: list[tuple[_Place, bool]]


@contextlib.contextmanager
def _holding(values: list[tuple[_Place, Any]]) -> Iterator[None]:
    """Put values in places for the length of a block."""
    before = [(place, place.read()) for place, _ in values]
    try:
        for place, value in values:
            place.write(value)
        yield
    finally:
        for place, value in before:
            place.write(value)


class ModuleHandle(VjpHandle):
    """A module, whose attributes hold other arrays while it runs."""

    def __init__(self, autodiff: Autodiff, native: Any, description: Modules) -> None:
        super().__init__(native)
        self._autodiff = autodiff
        self._description = description
        self._requests = Requests(native)
        self._contents()  # so that `wrap` reports a variable that is no array

    def _contents(self) -> _Contents:
        return _Contents(self.native, self._description)

    def variables(self) -> Variables:
        contents = self._contents()
        weights = {name: place.read() for name, place in contents.weights.items()}
        whole_numbers = {name for name, array in weights.items() if not self._autodiff.is_inexact(array)}
        return Variables(
            weights,
            state={name: place.read() for name, place in contents.state.items()},
            frozen=contents.frozen | whole_numbers,
            owners={name: place.owner() for name, place in contents.weights.items()},
            aliases=contents.aliases,
        )

    def assign(self, values: Mapping[str, Any]) -> None:
        places = self._contents().places
        for name, array in values.items():
            places[name].write(array)

    def mode(self, train: bool) -> _Mode:
        attribute = self._description.mode
        if attribute is None:
            return _Mode(train, [])
        places = [_Place(module, attribute) for module in self._contents().modules.values()]
        keeps_modes = train and getattr(self.native, attribute)
        return _Mode(train, [(place, place.read() if keeps_modes else train) for place in places])

    def run(self, values: Mapping[str, Any], call: ArgsKwargs, mode: _Mode) -> tuple[Any, dict[str, Any]]:
        before = self._contents()
        places = before.places
        arrays = [(places[name], array) for name, array in values.items()]
        keywords = self._requests.keywords(call.args, call.kwargs, mode.train)
        # A model may set a variable by replacing its whole object, so those objects are put back too.
        with _holding([*mode.flags, *before.variable_objects, *arrays]):
            output = self.native(*call.args, **keywords)
            after = {name: place.read() for name, place in self._contents().places.items()}
        # State may have been written to in place, so all of it counts as changed.
        changed = [name for name in after if name in before.state or after[name] is not values.get(name)]
        return output, {name: after[name] for name in changed}
