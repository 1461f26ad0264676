"""An Equinox module. It is immutable, so `native` is put together anew from the current weights."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import numpy as np

from crossgrad import ArgumentError, CheckpointError, NotSupportedError
from crossgrad.plugin import Compile, PythonParts, Side, Widths, is_differentiable

from .._arrays import committed, is_key
from .._compat.equinox import replace_fields
from .base import Arrays, JaxHandle, Requests, path_name
from .linear import outermost, resized, widths_of

_NPY_MAGIC = b"\x93NUMPY"


def is_state(value: Any) -> bool:
    return isinstance(value, eqx.nn.State)


def _find(tree: Any, kind: Any) -> dict[str, Any]:
    """Return the outermost nodes of a kind, by path."""
    leaves = jax.tree.leaves_with_path(tree, is_leaf=lambda node: isinstance(node, kind))
    return {path_name(path): leaf for path, leaf in leaves if isinstance(leaf, kind)}


def _at_path(node: Any, path: str) -> Any:
    for key in path.split(".") if path else ():
        if isinstance(node, list | tuple):
            node = node[int(key)]
        elif isinstance(node, dict):
            node = node[key]
        else:
            node = getattr(node, key)
    return node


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
    size = next(leaf for leaf in jax.tree.leaves(inputs) if eqx.is_array(leaf)).shape[0]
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
        arrays: Arrays = {}
        self._leaves: list[tuple[str, Any]] = []  # with None in place of each array
        for path, leaf in leaves:
            name = path_name(path)
            if eqx.is_array(leaf) and not is_key(leaf):  # a key that the module holds is a constant
                arrays[name] = committed(leaf if isinstance(leaf, jax.Array) else np.array(leaf))
                leaf = None
            self._leaves.append((name, leaf))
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
            # A State that holds positions in place of arrays tells which layer each array belongs to.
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
        leaves = [arrays.get(name) if leaf is None else leaf for name, leaf in self._leaves]
        return jax.tree.unflatten(self._treedef, leaves)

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

    def python_parts(self) -> PythonParts:
        return PythonParts({"self": self._module_of({})})

    def write(self, values: Mapping[str, Any]) -> None:
        super().write(values)
        self._module = None

    def call(
        self, weights: Arrays, state: Arrays, args: Sequence[Any], kwargs: Arrays, key: Any, train: bool
    ) -> tuple[Any, Arrays]:
        module = self._module_of(weights | state)
        if train and type(module).__module__.startswith("crossgrad_jax."):
            raise NotSupportedError(
                "calling what `f.to_equinox()` returns is inference, so it cannot train here. Use the "
                "model that `f` was made from, or wrap `f.to_nnx()`."
            )
        if not train:  # in training, a part that the user put in inference mode stays frozen
            module = eqx.nn.inference_mode(module)

        def run(inputs: Any, state: Any, key: Any) -> tuple[Any, Any]:
            call_args, call_kwargs = inputs
            filled = self.requests.fill(call_args, call_kwargs, key, train)
            if state is None:
                return module(*call_args, **filled), None
            return module(*call_args, **filled, state=state)

        # Batch norm averages over named axes, so the mapped axes take its names, outermost first.
        axis_name = next((norm.axis_name for norm in _find(module, eqx.nn.BatchNorm).values()), None)
        axis_names = list(axis_name) if isinstance(axis_name, tuple | list) else [axis_name]
        first_input = next(iter([*args, *kwargs.values()]), None)
        mapped: Callable[..., Any] = run
        for axis in reversed(range(_batch_axes(module, first_input))):
            mapped = functools.partial(_mapped, mapped, axis_names[axis] if axis < len(axis_names) else None)
        output, after = mapped((tuple(args), dict(kwargs)), self._state_of(state), key)
        return output, dict(zip(self._state_names, jax.tree.leaves(after), strict=True))

    def widths(self) -> Widths:
        return widths_of(_steps(self.native), eqx.nn.Linear)

    def resize(self, side: Side, width: int) -> None:
        prefix, old = outermost(self.weights, side, functools.partial(_at_path, self.native), eqx.nn.Linear)
        if "scalar" in (old.in_features, old.out_features):
            raise NotSupportedError(f"{prefix[:-1] or 'it'} takes or gives a scalar")
        n_in, n_out = (width, old.out_features) if side == "input" else (old.in_features, width)
        new = replace_fields(
            old,
            in_features=n_in,
            out_features=n_out,
            weight=resized(old.weight, (n_out, n_in), n_in),
            bias=None if old.bias is None else resized(old.bias, (n_out,), n_in),
        )
        module = eqx.tree_at(lambda root: _at_path(root, prefix[:-1]), self.native, new)
        module = jax.tree.map(_with_true_sizes, module, is_leaf=lambda node: isinstance(node, eqx.nn.MLP))
        self._read(module, self.params)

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
                loaded = jax.tree.map(lambda leaf: _read_leaf(file, leaf), self._saved())
            except Exception as error:
                raise CheckpointError(f"it is a damaged Equinox file, or another model's: {error}") from error
            if file.read(1):
                raise CheckpointError("it is an Equinox file with more arrays than this model has")
        module, state = loaded if self._state_names else (loaded, None)
        twin = EquinoxHandle(module, state, self.compile)
        return twin.weights | twin.state


def _read_leaf(file: Any, like: Any) -> Any:
    """Read a leaf as `tree_deserialise_leaves` does, but leave its dtype for the core to judge."""
    leaf = eqx.default_deserialise_filter_spec(file, like)
    if (
        eqx.is_array(like) and leaf.shape != like.shape
    ):  # the file has no names, so the rest cannot be trusted
        raise ValueError(f"it has an array of shape {leaf.shape} in place of one of shape {like.shape}")
    return leaf


def _with_true_sizes(node: Any) -> Any:
    """Return an MLP whose recorded sizes match its layers after a resize, and any other node as it is."""
    if not isinstance(node, eqx.nn.MLP):
        return node
    return replace_fields(node, in_size=node.layers[0].in_features, out_size=node.layers[-1].out_features)
