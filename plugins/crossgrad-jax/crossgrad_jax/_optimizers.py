"""The shared rules as one compiled update, and optax's optimizers."""

import functools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from crossgrad import ArgumentTypeError, CheckpointError
from crossgrad.plugin import AverageRule, NDArray, Rule, Slots, Step, Stepper, hookimpl, type_name

from ._arrays import Slice, as_array, committed, is_key, key_like
from ._compat.jax import outside_traces
from ._handle.base import Arrays, JaxHandle, path_name
from ._joined import cut, fewest_arrays, groups_of, join, separate


def _widened(array: Any) -> Any:
    return array.astype(np.float32) if array.dtype.itemsize < 4 else array


_join = jax.jit(join)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _apply(
    rule: Rule,
    groups: tuple[tuple[int, ...], ...],
    weights: list[Any],
    grads: list[Any],
    slots: list[Any],
    numbers: Any,
) -> tuple[list[Any], list[list[Any]]]:
    """Apply the rule to each group of weights as to one array. `grads` and `slots` have a list for each."""
    new_weights, new_slots = list(weights), []
    for position, (group, kept) in enumerate(zip(groups, slots, strict=True)):
        dtype = weights[group[0]].dtype
        weight = _widened(join([weights[index] for index in group]))
        grad: Any = _widened(join(grads[position])) if grads else None
        step = Step(*numbers.astype(weight.dtype))
        kept = list(map(_widened, kept))
        new_slots.append([array.astype(dtype) for array in rule.apply(weight, grad, kept, step)[1]])
        # Each weight is computed where it is. That is quicker than joining them and cutting them apart.
        shapes = tuple(weights[index].shape for index in group)
        own_grads = cut(grad, shapes) if grads else [None] * len(group)
        for index, own_grad, *own_slots in zip(
            group, own_grads, *(cut(x, shapes) for x in kept), strict=True
        ):
            new_weight, _ = rule.apply(_widened(weights[index]), own_grad, own_slots, step)
            new_weights[index] = new_weight.astype(dtype)
    if isinstance(rule, AverageRule):  # it leaves the weights alone, and returning them would copy them
        return [], new_slots
    return new_weights, new_slots


class _JoinedState:
    """The state of weights that are updated as one array. If they are several, their slots hold slices."""

    def __init__(self, slots: list[Slots], names: tuple[str, ...]) -> None:
        self.slots, self.names = slots, names
        self.joined: list[Any] = []
        self.slices: list[Slice] = []

    def _held(self) -> list[Any]:
        return [slots.arrays[name] for name in self.names for slots in self.slots]

    def read(self) -> list[Any]:
        held = self._held()
        if len(self.slots) == 1:
            return list(map(as_array, held))
        if not self.slices or not all(map(operator.is_, held, self.slices)):
            self._take_over()
        return self.joined

    def _take_over(self) -> None:
        """Join what the core or another stepper has put in the slots."""
        self.joined = []
        for position, name in enumerate(self.names):
            arrays = [as_array(slots.arrays[name]) for slots in self.slots]
            self.joined.append(_join(arrays))
            start = 0
            for slots, array in zip(self.slots, arrays, strict=True):
                slots.arrays[name] = Slice(self.joined, position, start, array.shape)
                start += array.size
        self.slices = self._held()

    def write(self, arrays: list[Any]) -> None:
        if len(self.slots) == 1:
            self.slots[0].arrays.update(zip(self.names, arrays, strict=True))
        else:
            self.joined[:] = arrays


@hookimpl
def create_optimizer(handle: JaxHandle, rule: Rule, names: Sequence[str], slots: Sequence[Slots]) -> Stepper:
    layout = groups_of([handle.weights[name] for name in names])
    groups = [_JoinedState([slots[index] for index in indices], rule.slot_names) for indices in layout]
    dtype = np.float64 if np.float64 in handle.placement().dtypes else np.float32

    def stepper(grads: Sequence[Any], step: Step) -> None:
        weights = list(map(handle.weights.__getitem__, names))
        grouped = [fewest_arrays([grads[index] for index in group]) for group in layout] if grads else []
        with outside_traces():
            kept = [group.read() for group in groups]
            weights, kept = _apply(rule, layout, weights, grouped, kept, np.array(step, dtype))
        if weights:
            handle.write_stepped(dict(zip(names, weights, strict=True)))
        for group, arrays in zip(groups, kept, strict=True):
            group.write(arrays)

    return stepper


@jax.jit
def _norm(arrays: list[Any]) -> Any:
    return jnp.sqrt(sum(jnp.sum(jnp.abs(_widened(array)) ** 2) for array in arrays))


@hookimpl
def gradient_norm(arrays: Sequence[Any]) -> float | None:
    with outside_traces():
        norm = float(_norm(fewest_arrays(arrays)))
    # Finite elements can overflow a float32 sum of squares. The core's default sums in float64.
    return None if math.isinf(norm) else norm


class _Optax:
    """An optax transformation. It sees a function's params as they are nested, and a module's by name."""

    def __init__(self, handle: JaxHandle, transformation: Any) -> None:
        self.handle = handle
        self.transformation = transformation
        self.names = [name for name in handle.weights if name not in handle.frozen]
        # `layout` is the tree that optax sees, with each weight's name in its place.
        nested = handle.nest({name: name for name in handle.weights})
        leaves = jax.tree.leaves(nested)
        is_plain = len(leaves) == len(self.names) and all(isinstance(leaf, str) for leaf in leaves)
        self.layout = nested if is_plain else {name: name for name in self.names}
        leaves, self.treedef = jax.tree.flatten_with_path(transformation.init(self._tree(handle.weights)))
        self.state = {self._label(path_name(path)): self._placed(leaf) for path, leaf in leaves}
        self.update = jax.jit(self._update)

    def _tree(self, arrays: Mapping[str, Any]) -> Any:
        return jax.tree.map(arrays.__getitem__, self.layout)

    def _placed(self, array: Any) -> Any:
        return committed(array, self.handle.placement().device)

    def _label(self, path: str) -> str:
        """Turn a path in optax's state, such as `0.mu.layer.w`, into `layer.w/0.mu`."""
        parts = path.replace("/", "_").split(".")
        for start in range(len(parts)):
            name = path.split(".", start)[-1]
            if name in self.handle.weights:
                return f"{name}/{'.'.join(parts[:start])}"
        return ".".join(parts) or "state"

    def _update(self, weights: Arrays, grads: Arrays, state: list[Any]) -> tuple[Arrays, list[Any]]:
        # optax takes complex gradients as crossgrad has them, and needs one for every weight.
        every = {name: grads[name] if name in grads else jnp.zeros_like(weights[name]) for name in self.names}
        changes, after = self.transformation.update(
            self._tree(every), jax.tree.unflatten(self.treedef, state), self._tree(weights)
        )
        by_name = dict(zip(jax.tree.leaves(self.layout), jax.tree.leaves(changes), strict=True))
        idle = set(self.names) - set(grads)
        new_weights = {name: (weights[name] + by_name[name]).astype(weights[name].dtype) for name in grads}
        new_state = []
        for label, old, new in zip(self.state, state, jax.tree.leaves(after), strict=True):
            weight_name = label.rpartition("/")[0]
            if weight_name in idle:  # a weight without a gradient keeps its moments
                new_state.append(old)
            else:
                new_state.append(new if is_key(old) else jnp.asarray(new, old.dtype))
        return new_weights, new_state

    def step(self, grads: Mapping[str, Any]) -> None:
        with outside_traces():
            grads = {name: separate(grad) for name, grad in grads.items()}
            weights, state = self.update(self.handle.weights, grads, list(self.state.values()))
            self.handle.write(weights)
        self.state = dict(zip(self.state, state, strict=True))

    def get_state(self) -> Arrays:
        return {label: jax.random.key_data(a) if is_key(a) else a for label, a in self.state.items()}

    def set_state(self, state: Mapping[str, NDArray]) -> None:
        expected = {label: array.shape for label, array in self.get_state().items()}
        given = {label: array.shape for label, array in state.items()}
        if given != expected:
            differing = sorted({label for label, _ in given.items() ^ expected.items()})
            raise CheckpointError(
                f"the saved optimizer state does not fit this optax optimizer, at {differing[:5]}. "
                "Use the optimizer that it was saved with, or load without `optimizer=`."
            )
        for label, old in self.state.items():
            self.state[label] = key_like(old, self._placed(np.array(state[label])))


@hookimpl
def adapt_optimizer(handle: JaxHandle, optimizer: Any) -> _Optax:
    if not all(callable(getattr(optimizer, method, None)) for method in ("init", "update")):
        raise ArgumentTypeError(
            f"a JAX layer's own optimizer is an optax transformation, not a {type_name(optimizer)}. "
            "Pass one like this: optimizer=lambda native: optax.adamw(1e-3)"
        )
    with outside_traces():
        return _Optax(handle, optimizer)
