"""Finds a model's layers and variables, names them by their paths, and notices when they change."""

import operator
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any

import keras
import tensorflow as tf

from crossgrad.plugin import BoundedCache, Variables

from .._arrays import is_differentiable
from .._compat import keras2, loaded
from .._compat.layers import BOOKKEEPING, never_has_weights, own_weights, stores_of
from .._compat.randomness import state_of
from .._compat.variables import (
    check_tracking_attributes,
    is_tracking_attribute,
    storage_of,
    trainable_getter,
    unwrapped,
)
from .saved_variables import SavedVariables

VARIABLE = tf.Variable | keras.Variable
_GENERATOR = keras.random.SeedGenerator | tf.random.Generator
_PLAIN = bool | int | float | str | None
_MAX_ASSIGNERS = 256


def is_layer(value: Any) -> bool:
    """Return whether it is a layer or a model of Keras 3 or of tf_keras."""
    return isinstance(value, keras.Layer) or keras2.is_layer(value)


def is_loaded(value: Any) -> bool:
    """Return whether it is a loaded SavedModel, or a function or a part of one."""
    return loaded.is_object(value) or loaded.is_function(value)


def _waits_for_weights(layer: Any) -> bool:
    # A Sequential has no weights of its own, and its layers are asked separately.
    is_sequential = isinstance(layer, keras.Sequential) or keras2.is_sequential(layer)
    return not (layer.built or is_sequential or never_has_weights(layer))


class Parts:
    """What a model holds at one moment.

    Attributes:
        variables: The weights and state, as the core sees them.
        trained: The `tf.Variable` of each weight that is not frozen.
        storage_by_name: The `tf.Variable` of each weight and of all state.
        generators: The random generators, by name.
        layers: Every Keras layer, by name.
        normalizations: Those of them that are `Normalization` layers.
        keras2_layers: Every layer of tf_keras.
        drawers: The objects through which those draw random numbers from a generator.
        modules: Every other `tf.Module`.
        saved_models: What each loaded SavedModel holds.
        settings: The other attributes, such as a dropout rate, which a trace takes as constants. Plain
            ones are kept by value and the rest by id.
        assigners: The sets of variables that have been written together, with what does that quickly.
    """

    def __init__(
        self, root: Any, function_params: Mapping[str, Any], function_state: Mapping[str, Any]
    ) -> None:
        self.generators: dict[str, Any] = {}
        self.layers: dict[str, keras.Layer] = {}
        self.keras2_layers: list[Any] = []
        self.drawers: list[Any] = []
        self.modules: list[tf.Module] = []
        self.saved_models: list[SavedVariables] = []
        self.settings: dict[tuple[int, str], Any] = {}
        self.assigners: dict[tuple[str, ...], Any] = BoundedCache(_MAX_ASSIGNERS)
        self._found: dict[str, Any] = {}  # each variable, under its first name
        self._aliases: dict[str, str] = {}
        self._first_names: dict[int, str] = {}
        self._being_visited: set[int] = set()
        self._made_as_weights = set(map(id, function_params.values()))
        self._in_frozen_layer: set[int] = set()
        self._holders: list[Any] = []  # the layers and modules around what is being visited
        self._in_keras2: set[int] = set()  # the variables inside layers of tf_keras, and the outermost layers
        self._outer_keras2: list[Any] = []
        self._never_weights: set[int] = set()
        self._loaded: list[tuple[str, Any, bool]] = []  # each with its name, and whether its layer is frozen
        self._watched: list[Iterable[Any]] = []  # live views of the containers whose contents matter
        if isinstance(root, keras.Layer | tf.Module) or (is_loaded(root) and not function_params):
            self._visit(root, "")
        for name, variable in {**function_params, **function_state}.items():
            self._visit(variable, name)
        self._apply_keras2_lists()
        for name, model, is_frozen in self._loaded:
            self._add_saved_model(name, model, is_frozen=is_frozen)

        params = {name: variable for name, variable in self._found.items() if self._is_weight(variable)}
        self.trained = {
            name: storage_of(weight) for name, weight in params.items() if self._is_trained(weight)
        }
        self.storage_by_name = {name: storage_of(variable) for name, variable in self._found.items()}
        self.normalizations = [
            layer for layer in self.layers.values() if isinstance(layer, keras.layers.Normalization)
        ]
        # A tf.Module has no `built` flag. One without variables may make them in its first call.
        is_empty_module = isinstance(root, tf.Module) and not is_layer(root) and not self._found
        layers = [*self.layers.values(), *self.keras2_layers]
        self.variables = Variables(
            params=params,
            state={name: variable for name, variable in self._found.items() if name not in params},
            frozen=params.keys() - self.trained.keys(),
            owners=params,
            aliases=self._aliases,
            built=not is_empty_module and not any(map(_waits_for_weights, layers)),
        )

        # What `is_current` compares with.
        self._contents = list(chain.from_iterable(self._watched))
        self._all_variables = list(self._found.values())
        self._get_trainable = trainable_getter(self._all_variables)
        self._trainable_flags = list(map(self._get_trainable, self._all_variables))

    def is_current(self) -> bool:
        """Return whether the model still holds the same objects, with the same weights frozen."""
        contents = list(chain.from_iterable(self._watched))
        return (
            len(contents) == len(self._contents)
            and all(map(operator.is_, contents, self._contents))
            and list(map(self._get_trainable, self._all_variables)) == self._trainable_flags
        )

    def storages(self) -> list[tf.Variable]:
        """Return every `tf.Variable`: weights, state and random state."""
        return [*self.storage_by_name.values(), *map(state_of, self.generators.values())]

    def why_no_mixed_precision(self) -> str | None:
        if self.saved_models:
            return "a SavedModel computes in the dtypes that it was saved with"
        if self.keras2_layers:
            return "tf_keras fixes a layer's dtypes when it is made, from mixed_precision.set_global_policy"
        return None

    def _is_weight(self, variable: Any) -> bool:
        is_marked = variable.trainable or id(variable) in self._made_as_weights
        return is_marked and id(variable) not in self._never_weights

    def _is_trained(self, weight: Any) -> bool:
        is_frozen = not weight.trainable or id(weight) in self._in_frozen_layer
        return not is_frozen and is_differentiable(storage_of(weight))

    def _visit(self, value: Any, name: str) -> bool:
        """Record what a value holds, and return whether that is anything."""
        if isinstance(value, VARIABLE):
            if storage_of(value) is not None:  # Keras may put off making it
                first = self._first_names.setdefault(id(value), name)
                if first == name:
                    self._found[name] = value
                else:
                    self._aliases[name] = first
                if isinstance(value, tf.Variable) and any(map(keras2.is_layer, self._holders)):
                    self._in_keras2.add(id(value))
        elif isinstance(value, _GENERATOR):
            if self._first_names.setdefault(id(value), name) == name:
                self.generators[name] = value
        elif keras2.is_drawer(value):
            if (generator := keras2.generator_of(value)) is not None:
                self.drawers.append(value)
                self._visit(generator, name)
        elif is_loaded(value):
            is_frozen = any(is_layer(holder) and not holder.trainable for holder in self._holders)
            self._loaded.append((name, value, is_frozen))
        elif not isinstance(value, keras.Layer | tf.Module | list | tuple | Mapping):
            return False
        elif id(value) not in self._being_visited:  # a child may refer to its parent
            self._being_visited.add(id(value))
            try:
                if not isinstance(value, keras.Layer | tf.Module):
                    return self._visit_container(value, f"{name}.")
                self._visit_object(value, name)
            finally:
                self._being_visited.remove(id(value))
        return True

    def _visit_container(self, container: Any, prefix: str) -> bool:
        is_mapping = isinstance(container, Mapping)
        items = container.items() if is_mapping else enumerate(container)
        visited = [self._visit(child, f"{prefix}{key}") for key, child in items]
        holds = any(visited)
        # An empty container may be given layers later. A tuple cannot change.
        if (holds or not container) and not isinstance(container, tuple):
            self._watch(container.values() if is_mapping else container)
        return holds

    def _watch(self, container: Any) -> None:
        self._watched.append(unwrapped(container))

    def _visit_object(self, owner: Any, name: str) -> None:
        prefix = f"{name}." if name else ""
        if self._first_names.setdefault(id(owner), name) == name:
            self._register(owner, name)
        is_keras2 = keras2.is_layer(owner)
        if is_keras2 and not any(map(keras2.is_layer, self._holders)):
            self._outer_keras2.append(owner)
        self._holders.append(owner)
        if is_keras2:
            in_graph, bookkeeping = keras2.graph_layers(owner), keras2.BOOKKEEPING
        else:
            in_graph = owner.layers if isinstance(owner, keras.Sequential | keras.Function) else []
            bookkeeping = BOOKKEEPING if is_layer(owner) else set()
        for index, layer in enumerate(in_graph):
            self._visit(layer, f"{prefix}layers.{index}")
        self._visit_attributes(owner, prefix, skipped=bookkeeping)
        if is_layer(owner):
            self._visit_stores(keras2.stores_of(owner) if is_keras2 else stores_of(owner), prefix)
        self._holders.pop()

    def _register(self, owner: Any, name: str) -> None:
        self._watch(vars(owner).values())
        if isinstance(owner, keras.Layer):
            self.layers[name] = owner
            self._made_as_weights.update(map(id, own_weights(owner)))
            return
        check_tracking_attributes()
        if keras2.is_layer(owner):
            self.keras2_layers.append(owner)
            self._watched += keras2.live_lists(owner)
            self.settings[id(owner), "penalties"] = tuple(map(id, keras2.penalties_of(owner)))
        else:
            self.modules.append(owner)

    def _visit_attributes(self, owner: Any, prefix: str, *, skipped: set[str]) -> None:
        attributes, is_a_layer = vars(owner), is_layer(owner)
        for key, value in list(attributes.items()):
            if is_tracking_attribute(key) or key in skipped:
                continue
            if isinstance(value, _PLAIN):
                self.settings[id(owner), key] = value
                continue
            # A layer's attribute goes by its public name. Dense, for one, keeps `kernel` as `_kernel`.
            public = key.lstrip("_")
            label = public if is_a_layer and public not in attributes else key
            if not self._visit(value, prefix + label):
                self.settings[id(owner), key] = id(value)
            # Freezing a layer marks its Keras variables, but not its plain tf.Variables.
            if isinstance(owner, keras.Layer) and not owner.trainable and isinstance(value, tf.Variable):
                self._in_frozen_layer.add(id(value))

    def _visit_stores(self, stores: Mapping[str, list[Any]], prefix: str) -> None:
        """Record what a layer holds that none of its attributes leads to."""
        for label, store in stores.items():
            self._watch(store)
            for index, held in enumerate(store):
                if id(held) not in self._first_names and not isinstance(held, keras.layers.InputLayer):
                    self._visit(held, f"{prefix}{label}.{index}")

    def _apply_keras2_lists(self) -> None:
        """In tf_keras a variable's own flag says little. Even a stateful RNN's state is "trainable"."""

        def listed(*, only_trained: bool) -> set[int]:
            lists = (keras2.weights_of(layer, only_trained=only_trained) for layer in self._outer_keras2)
            return set(map(id, chain.from_iterable(lists)))

        self._never_weights |= self._in_keras2 - listed(only_trained=False)
        self._in_frozen_layer |= self._in_keras2 - listed(only_trained=True)

    def _add_saved_model(self, name: str, model: Any, *, is_frozen: bool) -> None:
        """Add its variables, except those that a layer around it has taken over under names of its own."""
        prefix = f"{name}." if name else ""
        saved = SavedVariables(model)
        self.saved_models.append(saved)
        known = {id(storage_of(variable)) for variable in self._found.values()}
        known |= {id(state_of(generator)) for generator in self.generators.values()}
        for key, generator in saved.generators.items():
            if id(state_of(generator)) not in known:
                self.generators[prefix + key] = generator
        for key, variable in saved.variables.items():
            if id(variable) not in known:
                self._visit(variable, prefix + key)
                if is_frozen or not saved.is_trained(variable):
                    self._in_frozen_layer.add(id(variable))
        if loaded.is_object(model):
            self._watch(vars(model).values())
            self._watched += map(unwrapped, saved.lists)
            self.settings[id(model), "lists"] = tuple(tuple(map(id, each)) for each in saved.lists)
