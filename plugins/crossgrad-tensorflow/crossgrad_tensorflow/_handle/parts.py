"""Finds what a model holds, TensorFlow's and tf_keras's own objects too, and notices when that changes."""

from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any

import keras
import tensorflow as tf

from crossgrad.keras_support import ModelParts, never_has_weights
from crossgrad.plugin import BoundedCache, Variables

from .._arrays import is_differentiable
from .._compat import keras2, loaded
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


class Parts(ModelParts):
    """What a model holds at one moment.

    Attributes:
        variables: The weights and state, as the core sees them.
        trained: The `tf.Variable` of each weight that is not frozen.
        storage_by_name: The `tf.Variable` of each weight and of all state.
        normalizations: The `Normalization` layers.
        keras2_layers: Every layer of tf_keras.
        drawers: The objects through which those draw random numbers from a generator.
        modules: Every other `tf.Module`.
        saved_models: What each loaded SavedModel holds.
        settings: The ids of the functions that give a Keras 2 layer's or a loaded model's penalties.
        assigners: The sets of variables that have been written together, with what does that quickly.
    """

    def __init__(
        self, root: Any, function_params: Mapping[str, Any], function_state: Mapping[str, Any]
    ) -> None:
        super().__init__(keras)
        self.variable_types, self.generator_types = VARIABLE, _GENERATOR
        self.owner_types = keras.Layer | tf.Module
        self.keras2_layers: list[Any] = []
        self.drawers: list[Any] = []
        self.modules: list[tf.Module] = []
        self.saved_models: list[SavedVariables] = []
        self.settings: dict[tuple[int, str], Any] = {}
        self.assigners: dict[tuple[str, ...], Any] = BoundedCache(_MAX_ASSIGNERS)
        self.made_as_weights.update(map(id, function_params.values()))
        self._in_frozen_layer: set[int] = set()
        self._holders: list[Any] = []  # the layers and modules around what is being visited
        self._in_keras2: set[int] = set()  # the variables inside layers of tf_keras, and the outermost layers
        self._outer_keras2: list[Any] = []
        self._never_weights: set[int] = set()
        self._loaded: list[tuple[str, Any, bool]] = []  # each with its name, and whether its layer is frozen
        if isinstance(root, keras.Layer | tf.Module) or (is_loaded(root) and not function_params):
            self.visit(root, "")
        for name, variable in {**function_params, **function_state}.items():
            self.visit(variable, name)
        self._apply_keras2_lists()
        for name, model, is_frozen in self._loaded:
            self._add_saved_model(name, model, is_frozen=is_frozen)

        params = self.weights()
        self.trained = {
            name: storage_of(weight) for name, weight in params.items() if self._is_trained(weight)
        }
        self.storage_by_name = {name: storage_of(variable) for name, variable in self.found.items()}
        self.normalizations = [
            layer for layer in self.layers.values() if isinstance(layer, keras.layers.Normalization)
        ]
        self.normalizations += filter(keras2.is_normalization, self.keras2_layers)
        # A tf.Module has no `built` flag. One without variables may make them in its first call.
        is_empty_module = isinstance(root, tf.Module) and not is_layer(root) and not self.found
        self.variables = Variables(
            params=params,
            state={name: variable for name, variable in self.found.items() if name not in params},
            frozen=params.keys() - self.trained.keys(),
            owners=params,
            aliases=self.aliases,
            built=not is_empty_module and not self.waits_for_weights(),
        )

        # What `is_current` compares with.
        self._all_variables = list(self.found.values())
        self._get_trainable = trainable_getter(self._all_variables)
        self._trainable_flags = list(map(self._get_trainable, self._all_variables))

    def is_current(self) -> bool:
        """Return whether the model still holds the same objects, with the same weights frozen."""
        return (
            self.holds_the_same()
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

    def weights(self) -> dict[str, Any]:
        return {name: each for name, each in super().weights().items() if id(each) not in self._never_weights}

    def waits_for_weights(self) -> bool:
        unbuilt = [layer for layer in self.keras2_layers if not layer.built]
        are_done = all(keras2.is_sequential(layer) or never_has_weights(layer) for layer in unbuilt)
        return super().waits_for_weights() or not are_done

    def _is_trained(self, weight: Any) -> bool:
        is_frozen = not weight.trainable or id(weight) in self._in_frozen_layer
        return not is_frozen and is_differentiable(storage_of(weight))

    def visit(self, value: Any, name: str) -> bool:
        if isinstance(value, VARIABLE | _GENERATOR):
            if isinstance(value, tf.Variable) and any(map(keras2.is_layer, self._holders)):
                self._in_keras2.add(id(value))
        elif keras2.is_drawer(value):
            if (generator := keras2.generator_of(value)) is not None:
                self.drawers.append(value)
                self.visit(generator, name)
            return True
        elif is_loaded(value):
            is_frozen = any(is_layer(holder) and not holder.trainable for holder in self._holders)
            self._loaded.append((name, value, is_frozen))
            return True
        return super().visit(value, name)

    def exists(self, variable: Any) -> bool:
        return storage_of(variable) is not None

    def watch(self, container: Iterable[Any]) -> None:
        super().watch(unwrapped(container))

    def visit_owner(self, owner: Any, name: str) -> None:
        if keras2.is_layer(owner) and not any(map(keras2.is_layer, self._holders)):
            self._outer_keras2.append(owner)
        self._holders.append(owner)
        super().visit_owner(owner, name)
        self._holders.pop()

    def enter(self, owner: Any, name: str) -> None:
        super().enter(owner, name)
        if isinstance(owner, keras.Layer):
            return
        check_tracking_attributes()
        if keras2.is_layer(owner):
            self.keras2_layers.append(owner)
            for each in keras2.live_lists(owner):
                self.watch(each)
            self.settings[id(owner), "penalties"] = tuple(map(id, keras2.penalties_of(owner)))
        else:
            self.modules.append(owner)

    def graph_layers(self, owner: Any) -> list[Any]:
        return keras2.graph_layers(owner) if keras2.is_layer(owner) else super().graph_layers(owner)

    def attributes_of(self, owner: Any) -> Mapping[str, Any]:
        skipped = keras2.BOOKKEEPING if keras2.is_layer(owner) else ()
        attributes = super().attributes_of(owner).items()
        return {
            key: value for key, value in attributes if not is_tracking_attribute(key) and key not in skipped
        }

    def stores_of(self, owner: Any) -> Mapping[str, list[Any]]:
        return keras2.stores_of(owner) if keras2.is_layer(owner) else super().stores_of(owner)

    def visit_attribute(self, owner: Any, key: str, value: Any, name: str) -> bool:
        holds = not isinstance(value, _PLAIN) and self.visit(value, name)
        # Freezing a layer marks its Keras variables, but not its plain tf.Variables.
        if isinstance(owner, keras.Layer) and not owner.trainable and isinstance(value, tf.Variable):
            self._in_frozen_layer.add(id(value))
        return holds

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
        known = {id(storage_of(variable)) for variable in self.found.values()}
        known |= {id(state_of(generator)) for generator in self.generators.values()}
        for key, generator in saved.generators.items():
            if id(state_of(generator)) not in known:
                self.generators[prefix + key] = generator
        for key, variable in saved.variables.items():
            if id(variable) not in known:
                self.visit(variable, prefix + key)
                if is_frozen or not saved.is_trained(variable):
                    self._in_frozen_layer.add(id(variable))
        if loaded.is_object(model):
            for each in (vars(model).values(), *saved.lists):
                self.watch(each)
            self.settings[id(model), "lists"] = tuple(tuple(map(id, each)) for each in saved.lists)
