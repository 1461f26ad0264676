"""The state of a wrapped function, and the mode that it may ask for."""

import functools
import inspect
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np

from .._kernel.arrays import is_differentiable
from .._kernel.convert import admit, export_tree
from .._kernel.discovery import get_framework
from .._kernel.errors import ArgumentError, ArgumentTypeError, ShapeError, type_name
from .._kernel.tree import Path, Structure, constants_of, flatten, map_constants, role_of, show_path

# The parameters that ask for the mode, each with its value in training.
_MODE_NAMES = {
    "train": True,
    "training": True,
    "is_training": True,
    "inference": False,
    "deterministic": False,
}
_NUMBER_DTYPES = {bool: np.bool_, int: np.int32, float: np.float32, complex: np.complex64}
_NOTHING: Mapping[str, Any] = MappingProxyType({})


def _bound_keywords(function: Any) -> set[str]:
    """Return the keywords that `functools.partial` has bound, also inside decorators."""
    function = inspect.unwrap(function, stop=lambda each: isinstance(each, functools.partial))
    if isinstance(function, functools.partial):
        return {*function.keywords, *_bound_keywords(function.func)}
    return set()


class Requests:
    """The parameters by which a callable asks for the mode, or for something else that a plugin offers.

    The mode goes to `train`, `training` and `is_training`, and its opposite to `inference` and
    `deterministic`. A parameter that `functools.partial` has bound asks for nothing.

    Attributes:
        positions: Each parameter's position. That of a keyword-only one is infinite.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        try:
            parameters = list(inspect.signature(function).parameters.values())
            bound = _bound_keywords(function)
        except (TypeError, ValueError):
            parameters, bound = [], set()
        self.positions: dict[str, float] = {}
        for index, parameter in enumerate(parameters):
            if parameter.name in bound:
                continue
            if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
                self.positions[parameter.name] = index
            elif parameter.kind is parameter.KEYWORD_ONLY:
                self.positions[parameter.name] = math.inf

    def keywords(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        train: bool,
        offers: Mapping[str, Any] = _NOTHING,
    ) -> dict[str, Any]:
        """Return `kwargs` with what the callable asks for and the caller has not given."""
        modes = {name: train == in_training for name, in_training in _MODE_NAMES.items()}
        offered = {**offers, **modes}
        asked = {name: value for name, value in offered.items() if self.positions.get(name, -1) >= len(args)}
        return asked | dict(kwargs)


def _flatten_with_numbers(tree: Any) -> tuple[list[Any], Structure]:
    """Flatten a tree, taking Python's numbers for arrays. A counter would otherwise never move."""

    def as_array(value: Any) -> Any:
        return np.array(value, _NUMBER_DTYPES[type(value)]) if type(value) in _NUMBER_DTYPES else value

    arrays, structure = flatten(tree)
    return flatten(map_constants(as_array, structure).unflatten(arrays))


class FunctionState:
    """The `state` of a wrapped function, copied into a framework and named by its paths.

    Args:
        state: What the user gave `cg.wrap`: nested arrays of any framework, and Python's numbers.
        framework: The framework to convert them to.
        weight_names: The names of the weights. If a name is among them, every name starts with `state.`.
        make_variable: Turns a private array into what the framework keeps state in.

    Attributes:
        arrays: The state by name, such as `"norm.mean"`. Replace entries to set them.
    """

    def __init__(
        self,
        state: Any,
        framework: str,
        weight_names: Collection[str] = (),
        make_variable: Callable[[Any], Any] = lambda array: array,
    ) -> None:
        arrays, self._structure = _flatten_with_numbers(state)
        self._framework = framework
        paths = self._structure.paths()
        names = [".".join(map(str, path)) or "state" for path in paths]
        if any(name in weight_names for name in names):
            names = [f"state.{name}" for name in names]
        if len(set(names)) != len(names) or any(name in weight_names for name in names):
            raise ArgumentError(
                f"the arrays in state and params need paths that differ; state's are at {names}"
            )
        self._names = dict(zip(paths, names, strict=True))
        self._constants = constants_of(self._structure)
        for path, value in self._constants.items():
            if value is not None and not isinstance(value, str):
                raise ArgumentTypeError(
                    f"{show_path('state', path)} is a {type_name(value)}, which cannot be kept or saved. "
                    "State is arrays and numbers, in dicts, lists, tuples or dataclasses."
                )
        portable = dict(zip(names, export_tree(arrays, self._structure, "state"), strict=True))
        self._shapes = {name: tuple(array.shape) for name, array in portable.items()}
        self._whole = {name for name, array in portable.items() if not is_differentiable(array.dtype)}
        copies = admit(list(portable.values()), get_framework(framework), None, private=True)
        self.arrays = {name: make_variable(array) for name, array in zip(names, copies, strict=True)}

    def tree(self, arrays: Mapping[str, Any] | None = None) -> Any:
        """Return the state, or stand-ins with the same names, nested as the user gave it."""
        source = self.arrays if arrays is None else arrays
        return self._structure.unflatten([source[name] for name in self._names.values()])

    def split(self, result: Any, is_inexact: Callable[[Any], bool]) -> tuple[Any, dict[str, Any]]:
        """Check what the function returned, and return its output and its new state by name.

        The arrays may be symbolic. The caller casts each to the dtype of the old one, and stops its gradient.

        Args:
            result: `(output, new_state)`.
            is_inexact: Tells whether an array of the framework holds floating-point or complex numbers.
        """
        if not isinstance(result, tuple | list) or len(result) != 2:
            length = f" of {len(result)}" if isinstance(result, tuple | list) else ""
            raise ArgumentTypeError(
                f"a function with state must return (output, new_state), not a {type_name(result)}{length}"
            )
        output, new_state = result
        arrays, structure = _flatten_with_numbers(new_state)
        by_path = dict(zip(structure.paths(), arrays, strict=True))
        self._check_nesting(by_path.keys(), constants_of(structure))
        named = {}
        for path, name in self._names.items():
            named[name] = self._in_framework(by_path[path])
            self._check_array(path, named[name], is_inexact)
        return output, named

    def _in_framework(self, array: Any) -> Any:
        framework = get_framework(self._framework)
        if role_of(array) is framework:
            return array
        return admit(export_tree([array], flatten(array)[1], "new_state"), framework, None, private=True)[0]

    def _check_nesting(self, paths: Collection[Path], constants: Mapping[Path, Any]) -> None:
        problems = [f"lacks {show_path('state', path)}" for path in self._names if path not in paths]
        problems += [f"adds {show_path('state', path)}" for path in paths if path not in self._names]
        problems += [
            f"changes {show_path('state', path)}, which is no array"
            for path, value in constants.items()
            if path not in self._names and value != self._constants.get(path)
        ]
        if problems:
            raise ShapeError(
                "a function with state must return (output, new_state), with new_state nested like the state "
                f"that it was given. This one {', and '.join(problems)}."
            )

    def _check_array(self, path: Path, array: Any, is_inexact: Callable[[Any], bool]) -> None:
        name = self._names[path]
        shape, expected = tuple(array.shape), self._shapes[name]
        # A trace may leave a length unknown or symbolic.
        lengths_differ = any(isinstance(n, int) and n != old for n, old in zip(shape, expected, strict=False))
        if len(shape) != len(expected) or lengths_differ:
            raise ShapeError(
                f"the function changes the shape of {show_path('state', path)} from {expected} to {shape}. "
                "Give it its final shape in `state`."
            )
        if name in self._whole and is_inexact(array):
            raise ArgumentTypeError(
                f"{show_path('state', path)} holds integers or booleans, and the function returns "
                f"{array.dtype} for it, which would be cut off. Start it as a float."
            )
