"""Finds a model's layers and variables, and names them by their paths. Checkpoints depend on these names."""

import operator
from collections.abc import Iterable, Mapping
from itertools import chain
from types import ModuleType
from typing import Any

from ._compat import BOOKKEEPING, never_has_weights, own_weights, stores_of


class ModelParts:
    """What a model holds at one moment. A plugin subclasses it, and calls `visit` on the root.

    Attributes:
        found: Each variable, under its first name.
        aliases: The further names of variables, each mapped to the first.
        generators: The random generators, by name.
        layers: Every Keras layer, by name.
        made_as_weights: The ids of the variables that were made trainable, also if they are frozen now.
        variable_types, generator_types, owner_types: The classes of each kind of part. A subclass may add
            its framework's own.
    """

    def __init__(self, keras: ModuleType) -> None:
        self.keras = keras
        self.variable_types: Any = keras.Variable
        self.generator_types: Any = keras.random.SeedGenerator
        self.owner_types: Any = keras.Layer
        self.found: dict[str, Any] = {}
        self.aliases: dict[str, str] = {}
        self.generators: dict[str, Any] = {}
        self.layers: dict[str, Any] = {}
        self.made_as_weights: set[int] = set()
        self._first_names: dict[int, str] = {}
        self._being_visited: set[int] = set()
        self._watched: list[Iterable[Any]] = []  # live views of the containers whose contents matter
        self._contents: list[Any] = []

    def weights(self) -> dict[str, Any]:
        """Return the variables that gradients train, frozen ones too. The others are state."""
        made = self.made_as_weights
        return {name: each for name, each in self.found.items() if each.trainable or id(each) in made}

    def waits_for_weights(self) -> bool:
        """Return whether some layer will make weights when it gets its first input."""
        # A Sequential has no weights of its own, and its layers are asked separately.
        unbuilt = [layer for layer in self.layers.values() if not layer.built]
        return not all(
            isinstance(layer, self.keras.Sequential) or never_has_weights(layer) for layer in unbuilt
        )

    def holds_the_same(self) -> bool:
        """Return whether every owner and container still holds the objects that it held when visited."""
        contents = list(chain.from_iterable(self._watched))
        return len(contents) == len(self._contents) and all(map(operator.is_, contents, self._contents))

    def watch(self, container: Iterable[Any]) -> None:
        """Have `holds_the_same` compare a live container, or a view of one."""
        self._watched.append(container)
        self._contents.extend(container)

    def visit(self, value: Any, name: str) -> bool:
        """Record what a value holds, and return whether that is anything."""
        if isinstance(value, self.variable_types):
            if self.exists(value):
                first = self._first_names.setdefault(id(value), name)
                if first == name:
                    self.found[name] = value
                else:
                    self.aliases[name] = first
        elif isinstance(value, self.generator_types):
            if self._first_names.setdefault(id(value), name) == name:
                self.generators[name] = value
        elif not isinstance(value, self.owner_types | list | tuple | Mapping):
            return False
        elif id(value) not in self._being_visited:  # a child may refer to its parent
            self._being_visited.add(id(value))
            try:
                if not isinstance(value, self.owner_types):
                    return self._visit_container(value, f"{name}.")
                self.visit_owner(value, name)
            finally:
                self._being_visited.remove(id(value))
        return True

    def visit_owner(self, owner: Any, name: str) -> None:
        """Visit what a layer, or another owner of parts, holds."""
        prefix = f"{name}." if name else ""
        if self._first_names.setdefault(id(owner), name) == name:
            self.enter(owner, name)
        for index, layer in enumerate(self.graph_layers(owner)):
            self.visit(layer, f"{prefix}layers.{index}")
        attributes, stores = self.attributes_of(owner), self.stores_of(owner)
        for key, value in attributes.items():
            # A layer's attribute goes by its public name. Dense, for one, keeps `kernel` as `_kernel`.
            public = key.lstrip("_")
            is_free = public not in attributes and public not in vars(owner)
            self.visit_attribute(owner, key, value, prefix + (public if stores and is_free else key))
        # What none of the attributes leads to is named by its position.
        for label, store in stores.items():
            self.watch(store)
            for index, held in enumerate(store):
                if id(held) not in self._first_names and not isinstance(held, self.keras.layers.InputLayer):
                    self.visit(held, f"{prefix}{label}.{index}")

    def _visit_container(self, container: Any, prefix: str) -> bool:
        is_mapping = isinstance(container, Mapping)
        items = container.items() if is_mapping else enumerate(container)
        visited = [self.visit(child, f"{prefix}{key}") for key, child in items]
        holds = any(visited)
        # An empty container may be given layers later. A tuple cannot change.
        if (holds or not container) and not isinstance(container, tuple):
            self.watch(container.values() if is_mapping else container)
        return holds

    # What a subclass extends for its framework's own objects

    def exists(self, variable: Any) -> bool:
        """Return whether a variable has its value. Keras may put off making it."""
        raise NotImplementedError

    def enter(self, owner: Any, name: str) -> None:
        """Take note of an owner, when it is first found."""
        self.watch(vars(owner).values())
        if isinstance(owner, self.keras.Layer):
            self.layers[name] = owner
            self.made_as_weights.update(map(id, own_weights(self.keras, owner)))

    def graph_layers(self, owner: Any) -> list[Any]:
        """Return the layers that are named by their position in a sequential or functional model."""
        return owner.layers if isinstance(owner, self.keras.Sequential | self.keras.Function) else []

    def attributes_of(self, owner: Any) -> Mapping[str, Any]:
        """Return the attributes that may lead to parts, in the order in which they were assigned."""
        skipped = BOOKKEEPING if isinstance(owner, self.keras.Layer) else ()
        return {key: value for key, value in vars(owner).items() if key not in skipped}

    def stores_of(self, owner: Any) -> Mapping[str, list[Any]]:
        """Return a layer's own lists of what it holds, by label. An owner that is no layer has none."""
        return stores_of(self.keras, owner) if isinstance(owner, self.keras.Layer) else {}

    def visit_attribute(self, owner: Any, key: str, value: Any, name: str) -> bool:
        return self.visit(value, name)
