"""A function's `params` and `state` as named arrays. They may hold custom pytree nodes."""

from collections.abc import Callable, Collection
from typing import Any

import jax

from crossgrad import ArgumentError
from crossgrad.plugin import FunctionParams, FunctionState, flatten, is_array, is_differentiable, map_arrays

from .._arrays import committed, is_key
from .base import Arrays, path_name


def _hides_arrays(tree: Any) -> bool:
    """Return whether the core's walk would miss an array. That walk is preferred, since JAX's sorts dicts."""
    return sum(map(is_array, jax.tree.leaves(tree))) > len(flatten(tree)[0])


def _by_path(tree: Any, argument: str) -> Arrays:
    leaves = [(path_name(path), leaf) for path, leaf in jax.tree.leaves_with_path(tree)]
    if len(dict(leaves)) < len(leaves):
        paths = [name for name, _ in leaves]
        raise ArgumentError(f"the arrays in {argument} must have different paths, not {paths}")
    return dict(leaves)


def _opened(tree: Any, argument: str) -> tuple[Any, Callable[[Any], Any]]:
    """Return a tree that the core can walk, and the function that turns such a tree back."""
    if not _hides_arrays(tree):
        return tree, lambda opened: opened
    leaves, treedef = _by_path(tree, argument), jax.tree.structure(tree)
    names = list(leaves)
    return leaves, lambda opened: jax.tree.unflatten(treedef, [opened[name] for name in names])


def read_params(
    params: Any, *, allow_empty: bool = False
) -> tuple[Arrays, frozenset[str], Callable[..., Any]]:
    """Return the weights, the names of those without a gradient, and the function that nests them again."""
    opened, close = _opened(params, "params")
    found = FunctionParams(opened, "jax", committed, allow_empty=allow_empty)
    weights = dict(found.arrays)
    found.arrays.clear()  # or the first weights would live as long as the model
    return weights, found.frozen, lambda arrays: close(found.tree(arrays))


def _without_keys(tree: Any) -> Any:
    return map_arrays(lambda array: jax.random.key_data(array) if _is_typed_key(array) else array, tree)


def _is_typed_key(array: Any) -> bool:
    return isinstance(array, jax.Array) and is_key(array)


class StateTree:
    """How a function's state is nested. A random key in it is kept as its data, which any host can hold."""

    def __init__(self, state: Any, weight_names: Collection[str]) -> None:
        opened, self._close = _opened(state, "state")
        self._is_opened = opened is not state
        self._found = FunctionState(_without_keys(opened), "jax", weight_names, committed)
        name_at = dict(zip(flatten(self._found.tree())[1].paths(), self._found.arrays, strict=True))
        arrays, structure = flatten(opened)
        self._key_kinds = {
            name_at[path]: jax.random.key_impl(array)
            for path, array in zip(structure.paths(), arrays, strict=True)
            if _is_typed_key(array)
        }

    def take_arrays(self) -> Arrays:
        """Return the first state, by name, and forget it."""
        arrays, self._found.arrays = self._found.arrays, {}
        return arrays

    def nest(self, arrays: Arrays) -> Any:
        keys = {
            name: jax.random.wrap_key_data(arrays[name], impl=kind) for name, kind in self._key_kinds.items()
        }
        return self._close(self._found.tree(arrays | keys))

    def split(self, result: Any) -> tuple[Any, Arrays]:
        """Check what the function returned, and return its output and its new state by name."""
        if isinstance(result, tuple | list) and len(result) == 2:
            output, state = result
            result = output, _without_keys(_by_path(state, "new_state") if self._is_opened else state)
        return self._found.split(result, lambda array: is_differentiable(array.dtype))
