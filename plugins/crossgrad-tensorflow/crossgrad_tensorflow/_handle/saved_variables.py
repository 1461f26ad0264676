"""Finds and names the variables of a loaded SavedModel, which has none of a `tf.Module`'s methods."""

import collections
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from .._compat import loaded
from .._compat.variables import is_tracking_attribute

# Keras repeats its layers, and keeps its metrics, under the first. The rest list variables once more.
_REPEATS = ("keras_api", "trainable_variables", "non_trainable_variables", "_all_variables")


class SavedSeed(NamedTuple):
    """Stands for a generator that was loaded as nothing but its state, of two integers."""

    state: tf.Variable


def by_own_names(variables: Iterable[tf.Variable]) -> dict[str, tf.Variable]:
    """Name "dense/kernel:0" as "dense.kernel". Variables need not have different names."""
    named: dict[str, tf.Variable] = {}
    for position, variable in enumerate(variables):
        name = re.sub(r":\d+$", "", variable.name).replace("/", ".")
        while name in named:
            name = f"{name}_{position}"
        named[name] = variable
    return named


def _has_fixed_batch(trace: Any) -> bool:
    arguments = trace.inputs[: len(trace.inputs) - len(trace.captured_inputs)]
    return any(argument.shape.rank and argument.shape[0] is not None for argument in arguments)


class SavedVariables:
    """What a loaded model, function or signature holds.

    Variables go by their attribute paths, as in the `tf.Module` that was saved. Those that the model lists in
    `variables`, as Keras does, and those that no path leads to, go by their own names.

    Attributes:
        variables: The weights and state, by name. What no function uses, such as an optimizer's state, is
            left out unless it is trainable.
        generators: The random generators, by name.
        lists: Those of `trainable_variables` and `regularization_losses` that it has. A user may edit them.
        needs_real_sizes: Whether a function was saved for a fixed batch size. A batch of unknown size would
            pass for that one.
        members: The model, and every variable that was found in it.
    """

    def __init__(self, model: Any) -> None:
        self._paths: dict[str, tf.Variable] = {}
        self._generator_states: set[int] = set()
        self._used: dict[int, tf.Variable] = {}
        self.needs_real_sizes = False
        self._walk(model)
        attributes = vars(model) if loaded.is_object(model) else {}
        trained = attributes.get("trainable_variables")
        self._trained = set(map(id, trained)) if isinstance(trained, list | tuple) else None
        penalties = attributes.get("regularization_losses")
        self.lists = [each for each in (trained, penalties) if isinstance(each, list | tuple)]

        self.variables: dict[str, tf.Variable] = {}
        self.generators: dict[str, Any] = {}
        for name, variable in self._named(attributes.get("variables")).items():
            if id(variable) not in self._used and not variable.trainable:
                continue
            if id(variable) in self._generator_states or loaded.is_seed_state(variable):
                self.generators[name.removesuffix("._state_var")] = _generator_for(variable)
            else:
                self.variables[name] = variable
        self.members = [model, *self._paths.values(), *self._used.values()]

    def is_trained(self, variable: tf.Variable) -> bool:
        """Freezing a Keras layer leaves no mark on its variables. Only the saved list shows it."""
        return variable.trainable and (self._trained is None or id(variable) in self._trained)

    def _walk(self, model: Any) -> None:
        """Go breadth first, so that each variable gets its shortest path."""
        waiting, seen = collections.deque([("", model)]), set()
        while waiting:
            path, value = waiting.popleft()
            if id(value) in seen:
                continue
            seen.add(id(value))
            children: Iterable[tuple[Any, Any]] = ()
            if isinstance(value, tf.Variable):
                self._paths[path] = value
            elif loaded.is_function(value):
                for trace in loaded.traces_of(value):
                    self.needs_real_sizes |= _has_fixed_batch(trace)
                    self._used.update((id(variable), variable) for variable in trace.variables)
            elif loaded.is_object(value):
                self._generator_states.add(id(loaded.generator_state(value)))
                names = [name for name in vars(value) if not is_tracking_attribute(name)]
                children = [(name, vars(value)[name]) for name in names if name not in _REPEATS]
            elif isinstance(value, Mapping):
                children = value.items()
            elif isinstance(value, list | tuple):
                children = enumerate(value)
            waiting += [(f"{path}.{key}" if path else str(key), child) for key, child in children]

    def _named(self, listed: Any) -> dict[str, tf.Variable]:
        listed = listed if isinstance(listed, list) else ()
        with_own_names = {id(each): each for each in listed if isinstance(each, tf.Variable)}
        with_paths = {path: each for path, each in self._paths.items() if id(each) not in with_own_names}
        has_path = set(map(id, with_paths.values()))
        with_own_names |= {key: variable for key, variable in self._used.items() if key not in has_path}
        named = by_own_names(with_own_names.values())
        for path, variable in with_paths.items():
            while path in named:
                path += "_"
            named[path] = variable
        return named


def _generator_for(state: tf.Variable) -> Any:
    # A generator takes a variable as it is, so this one moves the loaded model's own state.
    return SavedSeed(state) if state.shape == (2,) else tf.random.Generator(state=state, alg="philox")
