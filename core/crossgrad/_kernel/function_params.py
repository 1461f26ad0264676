"""The weights of a wrapped function."""

from collections.abc import Callable
from typing import Any

from .arrays import is_differentiable
from .convert import convert, export_named
from .errors import ArgumentError
from .tree import flatten


class FunctionParams:
    """The `params` of a wrapped function, copied into a framework and named by their paths.

    Args:
        params: What the user gave `cg.wrap`: nested arrays of any framework.
        framework: The framework to convert them to.
        make_variable: Turns a private array into what the framework trains.
        variable_type: Instances of it are trained in place and not copied.
        allow_empty: Whether there may be no array, as for a function that has only state.

    Attributes:
        arrays: The weights by name, such as `"layers.0.w"`. Replace entries to set them.
        frozen: The names of those whose dtype has no gradient.
    """

    def __init__(
        self,
        params: Any,
        framework: str,
        make_variable: Callable[[Any], Any] = lambda array: array,
        variable_type: type | tuple[type, ...] = (),
        allow_empty: bool = False,
    ) -> None:
        arrays, self._structure = flatten(params)
        names = [".".join(map(str, path)) or "params" for path in self._structure.paths()]
        if not (names or allow_empty) or len(set(names)) != len(names):
            raise ArgumentError(
                f"params must be a dict of arrays whose paths differ; its arrays are at {names}"
            )
        # A variable that appears twice is one tied weight, and goes by its first name.
        first_names: dict[int, str] = {}
        self._names = []
        for name, array in zip(names, arrays, strict=True):
            is_variable = isinstance(array, variable_type)
            self._names.append(first_names.setdefault(id(array), name) if is_variable else name)

        given = dict(zip(self._names, arrays, strict=True))
        foreign = {name: array for name, array in given.items() if not isinstance(array, variable_type)}
        copies = convert(foreign, framework, copy=True)
        self.arrays = given | {name: make_variable(array) for name, array in copies.items()}
        portable = export_named(given)
        self.frozen = frozenset(name for name in given if not is_differentiable(portable[name].dtype))

    def tree(self, arrays: dict[str, Any] | None = None) -> Any:
        """Return the weights, or stand-ins with the same names, nested as the user gave them."""
        source = self.arrays if arrays is None else arrays
        return self._structure.unflatten([source[name] for name in self._names])
