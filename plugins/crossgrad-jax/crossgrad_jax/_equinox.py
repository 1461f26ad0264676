"""An Equinox module. It is immutable, so `native` is put together anew from the current weights."""

import copy
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import numpy as np

from crossgrad import ArgumentError, CheckpointError, NotSupportedError
from crossgrad.plugin import Compile, Side, Widths, is_differentiable

from ._arrays import is_key
from ._handle import Arrays, JaxHandle, Requests, committed, path_name
from ._linear import outermost, resized, widths_of

_NPY_MAGIC = b"\x93NUMPY"


def is_state(value: Any) -> bool:
    return isinstance(value, eqx.nn.State)


def _find(tree: Any, kind: Any) -> dict[str, Any]:
    """Return the outermost nodes of a kind, by path."""
    leaves = jax.tree.leaves_with_path(tree, is_leaf=lambda node: isinstance(node, kind))
    return {path_name(path): leaf for path, leaf in leaves if isinstance(leaf, kind)}


def _steps(module: Any) -> list[Any]:
    """Return the layers that a module is sure to run in order, without those that keep any shape."""
    if type(module) is eqx.nn.Sequential:
        return [step for layer in module.layers for step in _steps(layer)]
    if type(module) is eqx.nn.Lambda:
        return [module.fn]
    if type(module) is eqx.nn.MLP:
        return list(module.layers)
    return [] if isinstance(module, eqx.nn.Dropout | eqx.nn.Identity) else [module]


def _batch_axes(module: Any, X: Any) -> int:
    """Return how many leading axes to map over. Equinox's own layers take one example at a time."""
    steps = _steps(module)
    if not steps or not type(module).__module__.startswith("equinox.") or not hasattr(X, "ndim"):
        return 0
    first, rank = steps[0], max(X.ndim - 1, 0)
    if isinstance(first, eqx.nn.Linear):
        rank = 0 if first.in_features == "scalar" else 1
    elif isinstance(first, eqx.nn.Conv | eqx.nn.ConvTranspose):
        rank = first.num_spatial_dims + 1
    elif isinstance(first, eqx.nn.Embedding):
        rank = 0
    elif isinstance(first, eqx.nn.LayerNorm | eqx.nn.RMSNorm):
        rank = len(first.shape)
    return max(X.ndim - rank, 0)


def _mapped(
    function: Callable[..., Any], axis_name: Any, inputs: Any, state: Any, key: Any
) -> tuple[Any, Any]:
    """Run `function(inputs, state, key)` on each example, with its own key and the shared state."""
    size = len(next(leaf for leaf in jax.tree.leaves(inputs) if eqx.is_array(leaf)))
    keys = None if key is None else jax.random.split(key, size)
    each = eqx.if_array(0)
    return eqx.filter_vmap(function, in_axes=(each, None, each), out_axes=(each, None), axis_name=axis_name)(
        inputs, state, keys
    )


class EquinoxHandle(JaxHandle):
    def __init__(self, module: eqx.Module, state: eqx.nn.State | None, compile: Compile) -> None:
        super().__init__(compile, Requests(module))  # type: ignore[arg-type]
        self._read(module, state)

    def _read(self, module: eqx.Module, state: eqx.nn.State | None) -> None:
        leaves, self._treedef = jax.tree.flatten_with_path(
            module, is_leaf=lambda node: isinstance(node, eqx.nn.StateIndex)
        )
        arrays = {
            path_name(path): committed(leaf if isinstance(leaf, jax.Array) else np.array(leaf))
            for path, leaf in leaves
            if eqx.is_array(leaf) and not is_key(leaf)  # a key that the module holds is a constant
        }
        self._leaves = [(name := path_name(path), None if name in arrays else leaf) for path, leaf in leaves]
        self.streams = {}
        self.weights = {name: array for name, array in arrays.items() if is_differentiable(array.dtype)}
        self.state = {name: array for name, array in arrays.items() if name not in self.weights}
        self._read_state(module, state)
        self._module: eqx.Module | None = None
        self.form, self._placement = object(), None

    def _read_state(self, module: eqx.Module, state: eqx.nn.State | None) -> None:
        self._state_names: list[str] = []
        indices = _find(module, eqx.nn.StateIndex)
        if not indices:
            return
        try:
            values, self._state_treedef = jax.tree.flatten(eqx.nn.State(module) if state is None else state)
            positions = jax.tree.unflatten(self._state_treedef, range(len(values)))
            names = {
                position: f"{name}.{path_name(path)}" if path else name
                for name, index in reversed(indices.items())
                for path, position in jax.tree.leaves_with_path(positions.get(index))
            }
            self._state_names = [names[position] for position in range(len(values))]
        except (ValueError, KeyError) as error:
            raise ArgumentError(
                "this Equinox module needs the state that eqx.nn.make_with_state returned with it: "
                "cg.wrap(module, params=state)"
            ) from error
        if "state" not in inspect.signature(module).parameters:  # type: ignore[arg-type]
            raise NotSupportedError(
                "a stateful Equinox module must take a parameter called `state`, and return (output, state)"
            )
        for name, value in zip(self._state_names, values, strict=True):
            (self.streams if is_key(value) else self.state)[name] = committed(value)

    def _module_of(self, arrays: Arrays) -> Any:
        return jax.tree.unflatten(
            self._treedef, [arrays.get(n) if leaf is None else leaf for n, leaf in self._leaves]
        )

    def _state_of(self, arrays: Arrays) -> eqx.nn.State | None:
        if not self._state_names:
            return None
        return jax.tree.unflatten(self._state_treedef, [arrays[name] for name in self._state_names])

    @property
    def native(self) -> Any:
        if self._module is None:
            self._module = self._module_of(self.weights | self.state | self.streams)
        return self._module

    @property
    def params(self) -> eqx.nn.State | None:
        return self._state_of(self.state | self.streams)

    def write(self, values: Mapping[str, Any]) -> None:
        super().write(values)
        self._module = None

    def call(
        self, weights: Arrays, state: Arrays, args: Sequence[Any], kwargs: Arrays, key: Any, train: bool
    ) -> tuple[Any, Arrays]:
        module = self._module_of(weights | state)
        if not train:  # in training, a part that the user put in inference mode stays frozen
            module = eqx.nn.inference_mode(module)

        def run(inputs: Any, state: Any, key: Any) -> tuple[Any, Any]:
            filled = self.requests.fill(inputs[0], inputs[1], key, train)
            if state is None:
                return module(*inputs[0], **filled), None
            return module(*inputs[0], **filled, state=state)

        axis_name = next((norm.axis_name for norm in _find(module, eqx.nn.BatchNorm).values()), None)
        depth = _batch_axes(module, next(iter([*args, *kwargs.values()]), None))
        names = list(axis_name) if isinstance(axis_name, tuple | list) else [axis_name]
        mapped: Callable[..., Any] = run
        for level in reversed(range(depth)):
            mapped = functools.partial(_mapped, mapped, names[level] if level < len(names) else None)
        output, after = mapped((tuple(args), dict(kwargs)), self._state_of(state), key)
        return output, dict(zip(self._state_names, jax.tree.leaves(after), strict=True))

    def widths(self) -> Widths:
        return widths_of(_steps(self.native), eqx.nn.Linear)

    def resize(self, side: Side, width: int) -> None:
        def find(module: Any, path: str) -> Any:
            for key in path.split(".") if path else ():
                is_sequence = isinstance(module, list | tuple)
                module = (
                    module[int(key)]
                    if is_sequence
                    else module[key]
                    if isinstance(module, dict)
                    else getattr(module, key)
                )
            return module

        prefix, old = outermost(self.weights, side, functools.partial(find, self.native), eqx.nn.Linear)
        if "scalar" in (old.in_features, old.out_features):
            raise NotSupportedError(f"{prefix[:-1] or 'it'} takes or gives a scalar")
        n_in, n_out = (width, old.out_features) if side == "input" else (old.in_features, width)
        new = _replaced(
            old,
            in_features=n_in,
            out_features=n_out,
            weight=resized(old.weight, (n_out, n_in), n_in),
            bias=None if old.bias is None else resized(old.bias, (n_out,), n_in),
        )
        module = eqx.tree_at(lambda root: find(root, prefix[:-1]), self.native, new)
        self._read(
            jax.tree.map(_with_true_sizes, module, is_leaf=lambda n: isinstance(n, eqx.nn.MLP)), self.params
        )

    def _saved(self) -> Any:
        """Return what Equinox's users save: the module, followed by its state if it has any."""
        return (self.native, self.params) if self._state_names else self.native

    def write_file(self, path: Path) -> bool:
        with path.open("wb") as file:
            eqx.tree_serialise_leaves(file, self._saved())
        return True

    def read_file(self, path: Path) -> Arrays | None:
        with path.open("rb") as file:
            if file.read(len(_NPY_MAGIC)) != _NPY_MAGIC:
                return None
            file.seek(0)
            try:
                loaded = eqx.tree_deserialise_leaves(file, self._saved())
            except Exception as error:
                raise CheckpointError(f"it is a damaged Equinox file, or another model's: {error}") from error
            if file.read(1):
                raise CheckpointError("it is an Equinox file with more arrays than this model has")
        module, state = loaded if self._state_names else (loaded, None)
        twin = EquinoxHandle(module, state, self.compile)
        return twin.weights | twin.state


def _replaced(module: Any, **fields: Any) -> Any:
    """Return a copy with other fields. `eqx.tree_at` cannot replace static ones."""
    twin = copy.copy(module)
    for name, value in fields.items():
        object.__setattr__(twin, name, value)
    return twin


def _with_true_sizes(node: Any) -> Any:
    if not isinstance(node, eqx.nn.MLP):
        return node
    return _replaced(node, in_size=node.layers[0].in_features, out_size=node.layers[-1].out_features)
