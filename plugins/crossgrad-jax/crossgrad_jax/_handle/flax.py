"""A Flax NNX module, trained in place."""

import operator
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import jax
import numpy as np
from flax import nnx

from crossgrad import NotSupportedError
from crossgrad.plugin import BoundedCache, Compile, PythonParts, Side, Variables, Widths, is_differentiable

from .._arrays import committed, is_key
from .._compat.flax import attributes_of, raw_values, set_mode, set_raw_values
from .._compat.jax import outside_traces
from .base import Arrays, JaxHandle, Requests
from .linear import outermost, resized, widths_of

_MAX_FORMS = 32


class _Owner:
    """Stands for a variable, which cannot be weakly referenced, in every handle that holds it."""

    def __init__(self, variable: Any) -> None:
        self.variable = variable  # keeps its id from being reused


class _SwappedOut(dict[str, Any]):
    """Arrays that will be swapped in again.

    Attributes:
        natives: What the module's variables held, such as a Python number. They get that back.
    """

    natives: Mapping[str, Any]


_owners: weakref.WeakValueDictionary[int, _Owner] = weakref.WeakValueDictionary()
_lock = threading.Lock()


def _owner_of(variable: Any) -> _Owner:
    with _lock:
        return _owners.setdefault(id(variable), _Owner(variable))


def _children(node: Any) -> Mapping[Any, Any] | Sequence[Any] | None:
    if isinstance(node, nnx.Pytree):
        return attributes_of(node)
    return node if isinstance(node, dict | list | tuple) else None


def _walk(node: Any, name: str = "", above: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Yield every path and what it leads to, in the order of definition, which NNX's own walks sort."""
    yield name, node
    children = _children(node)
    if children is not None and id(node) not in above:
        for key, child in children.items() if isinstance(children, Mapping) else enumerate(children):
            yield from _walk(child, f"{name}.{key}" if name else str(key), (*above, id(node)))


def _value(leaf: Any) -> Any:
    return leaf.get_raw_value() if isinstance(leaf, nnx.Variable) else leaf


def _as_array(name: str, value: Any) -> jax.Array | None:
    if isinstance(value, np.ndarray):
        return committed(np.array(value))
    if isinstance(value, jax.Array | np.generic | int | float | complex):
        return committed(value)
    if any(isinstance(leaf, jax.Array | np.ndarray) for leaf in jax.tree.leaves(value)):
        raise NotSupportedError(f"the variable {name!r} holds several arrays. Give each its own variable.")
    return None


def _bare_arrays(found: Any, nodes: Mapping[str, Any]) -> dict[str, tuple[Any, ...]]:
    """Return the paths of the arrays in an NNX state that are plain attributes and not variables."""
    bare = {}
    listed = set()
    for path, leaf in nnx.to_flat_state(found):
        name = ".".join(map(str, path))
        listed.add(name)
        if not isinstance(leaf, nnx.Variable):
            bare[name] = path
    if hidden := listed - nodes.keys():
        raise NotSupportedError(
            f"the variables {sorted(hidden)[:3]} are inside a custom pytree node. "
            "Keep them in modules, lists or dicts."
        )
    return bare


class FlaxHandle(JaxHandle):
    def __init__(self, module: nnx.Module, compile: Compile) -> None:
        super().__init__(compile, Requests(module))
        self.native, self.params = module, None
        self._forms: BoundedCache[Any, object] = BoundedCache(_MAX_FORMS)
        self._read()

    def _read(self) -> None:
        graph, found = nnx.split(self.native)
        nodes = dict(_walk(self.native))
        self._bare = _bare_arrays(found, nodes)
        self._sort_variables(nodes)
        self._placement = None
        self.form = self._form_of((graph, *self.weights, *self.state, *self.streams))
        # `refresh` compares live views of every container with what they hold now.
        containers = [children for children in map(_children, nodes.values()) if children is not None]
        self._views = [each.values() if isinstance(each, Mapping) else each for each in containers]
        self._contents = list(chain.from_iterable(self._views))
        self._values = self._raw_values()
        arrays = self.weights | self.state
        self._numpy_values = {
            name: raw for name in arrays if isinstance(raw := _value(nodes[name]), np.ndarray)
        }

    def _sort_variables(self, nodes: Mapping[str, Any]) -> None:
        """Sort the module's arrays into weights, state and streams. A tied one goes by its first name."""
        weights: Arrays = {}
        state: Arrays = {}
        streams: Arrays = {}
        self._variables: dict[str, Any] = {}
        self._aliases: dict[str, str] = {}
        first_names: dict[int, str] = {}
        for name, node in nodes.items():
            is_stream = isinstance(node, nnx.RngState)
            if isinstance(node, nnx.Variable):
                first = first_names.setdefault(id(node), name)
                if first != name:
                    if not is_stream:
                        self._aliases[name] = first
                    continue
                self._variables[name] = node
            elif name not in self._bare:
                continue
            array = _as_array(name, _value(node))
            if array is None:
                continue
            if is_stream or is_key(array):
                streams[name] = array
            elif isinstance(node, nnx.Param):
                weights[name] = array
            else:
                state[name] = array
        self.weights, self.state, self.streams = weights, state, streams
        self.counted_streams = frozenset(name for name in streams if isinstance(nodes[name], nnx.RngState))
        self.frozen = frozenset(name for name, array in weights.items() if not is_differentiable(array.dtype))
        self._owners = {name: _owner_of(self._variables[name]) for name in weights}

    def _form_of(self, description: tuple[Any, ...]) -> object:
        """Return a token that is quick to hash. Setting a flag back gives the old token and its programs."""
        try:
            form = self._forms.get(description)
        except TypeError:  # an attribute such as a list cannot be hashed
            return object()
        if form is None:
            form = self._forms[description] = object()
        return form

    def _raw_values(self) -> list[Any]:
        return raw_values(self._variables.values())

    def _has_same_values(self) -> bool:
        return all(map(operator.is_, self._raw_values(), self._values))

    def _has_numpy_edits(self) -> bool:
        """A variable may hold a NumPy array, as after a load, and that can be written in place."""
        for name, raw in self._numpy_values.items():
            copy = np.asarray(self.weights[name] if name in self.weights else self.state[name])
            if raw.astype(copy.dtype, copy=False).tobytes() != copy.tobytes():
                return True
        return False

    def refresh(self) -> None:
        contents = list(chain.from_iterable(self._views))
        same_parts = len(contents) == len(self._contents) and all(map(operator.is_, contents, self._contents))
        if not same_parts or not self._has_same_values() or self._has_numpy_edits():
            form, names = self.form, [*self.weights, *self.state]
            with outside_traces():
                self._read()
            if same_parts and names == [*self.weights, *self.state]:
                self.form = form  # only values changed, so the compiled programs still fit

    def python_parts(self) -> PythonParts:
        nodes = dict(_walk(self.native))
        passed = [nodes[name] for name in (*self.weights, *self.state, *self.streams)]
        return PythonParts({"self": self.native}, passed)

    def _assign(self, module: Any, variables: Mapping[str, Any], values: Mapping[str, Any]) -> None:
        if self._bare:
            for name in self._bare.keys() & values.keys():
                nnx.update(module, nnx.from_flat_state([(self._bare[name], values[name])]))
            values = {name: value for name, value in values.items() if name not in self._bare}
        set_raw_values(variables, values)

    def write(self, values: Mapping[str, Any]) -> None:
        self.refresh()
        self._write(values, natives=values)

    def write_stepped(self, weights: Mapping[str, Any]) -> None:
        if not self._has_same_values():  # an earlier layer has stepped a weight that this one shares
            self.refresh()
        self._write(weights, natives=weights)

    def _write(self, values: Mapping[str, Any], natives: Mapping[str, Any]) -> None:
        with outside_traces():
            self._assign(self.native, self._variables, natives)
        super().write(values)
        self._values = self._raw_values()
        if self._numpy_values or natives is not values:  # crossgrad's own values are JAX arrays
            for name in values:
                self._numpy_values.pop(name, None)
                if isinstance(natives[name], np.ndarray):
                    self._numpy_values[name] = natives[name]
        if self._bare and not self._bare.keys().isdisjoint(values):
            self._contents = list(chain.from_iterable(self._views))

    def swap(self, values: Mapping[str, Any]) -> Arrays:
        self.refresh()
        weights, state = self.weights, self.state
        before = _SwappedOut({name: weights[name] if name in weights else state[name] for name in values})
        before.natives = dict(zip(self._variables, self._values, strict=True))
        natives = values
        if isinstance(values, _SwappedOut):
            natives = {name: values.natives.get(name, array) for name, array in values.items()}
        self._write(values, natives)
        return before

    def variables(self) -> Variables:
        return Variables(self.weights, self.state, self.frozen, self._owners, self._aliases)

    def call(
        self, weights: Arrays, state: Arrays, args: Sequence[Any], kwargs: Arrays, key: Any, train: bool
    ) -> tuple[Any, Arrays]:
        module = nnx.clone(self.native)
        nodes = dict(_walk(module))
        self._assign(module, nodes, weights | state)
        set_mode(module, nodes.values(), train=train)
        output = module(*args, **self.requests.fill(args, kwargs, key, train))
        known = {id(node) for node in nodes.values()}
        nodes = dict(_walk(module))
        for name, node in nodes.items():
            is_new = isinstance(node, nnx.Variable) and id(node) not in known
            if is_new and name not in state and not isinstance(node, nnx.Intermediate):
                raise NotSupportedError(
                    f"the module creates {name!r} while it runs, and that would be lost. "
                    "Create its variables before wrapping it."
                )
        return output, {name: _value(nodes[name]) for name in (*weights, *state)}

    def widths(self) -> Widths:
        def steps(module: Any) -> list[Any]:
            if type(module) is nnx.Sequential:
                return [step for layer in module.layers for step in steps(layer)]
            return [] if isinstance(module, nnx.Dropout) else [module]

        return widths_of(steps(self.native), nnx.Linear)

    def resize(self, side: Side, width: int) -> None:
        self.refresh()
        prefix, linear = outermost(self.weights, side, dict(_walk(self.native)).get, nnx.Linear)
        kernel, bias = f"{prefix}kernel", f"{prefix}bias"
        tied = {*self._aliases, *self._aliases.values()}
        if kernel in tied or bias in tied:
            raise NotSupportedError(f"the weights of {prefix[:-1]!r} are tied to another layer's")
        n_in, n_out = (width, linear.out_features) if side == "input" else (linear.in_features, width)
        shapes = {kernel: (n_in, n_out), bias: (n_out,)}
        present = [name for name in shapes if name in self.weights]
        self.write({name: resized(self.weights[name], shapes[name], n_in) for name in present})
        linear.in_features, linear.out_features = n_in, n_out
