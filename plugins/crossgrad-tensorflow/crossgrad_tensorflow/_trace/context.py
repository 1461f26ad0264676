"""The state of one translation, which the graphs of all its functions, branches and loops share."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from crossgrad.graph import Length, Tracer, Value, lower

from .._arrays import to_numpy_dtype
from .._compat.randomness import state_of
from .._handle.handle import TensorFlowHandle
from .items import Item, Known, Missing, Resource, Untranslatable


class Seed(NamedTuple):
    """The generators that a seed comes from, and its bytes in this trace. Equal seeds give the same draw."""

    generators: frozenset[str]
    key: bytes


class Draw(NamedTuple):
    """What a random operation asks for. `seed` is None if it draws anew each time."""

    distribution: str
    shape: tuple[Length, ...]
    dtype: np.dtype[Any]
    seed: Seed | None


class Context:
    """Holds the model's variables and draws, and turns items into values and numbers.

    Attributes:
        contents: What each of the model's variables and generators holds at this point.
        from_sizes: For each value that depends only on sizes and constants, how to find its elements. That
            may add a condition to the graph, so it is put off until a shape or a branch needs them.
        drawn: The first draw with each seed, and its result.
        requests: Each draw with a seed, in order.
        layer_kinds: The class of each Keras layer, by the layer's own name.
    """

    def __init__(self, handle: TensorFlowHandle, tracer: Tracer) -> None:
        self.tracer = tracer
        self.contents: dict[Resource, Item] = {}
        self.from_sizes: dict[Value, Callable[[], Known]] = {}
        self.drawn: dict[Seed | None, tuple[Draw, Value]] = {}
        self.requests: list[Draw] = []
        self._constants: dict[Known, Value] = {}
        self._resources: dict[int, Resource] = {}
        parts = handle.parts()
        layers = [*parts.layers.values(), *parts.keras2_layers]
        self.layer_kinds = {layer.name: type(layer).__name__ for layer in layers}
        for name, storage in parts.storage_by_name.items():
            self._hold(storage, name, tracer.variable(name))
        for name, generator in {"of keras.random": handle.generator, **parts.generators}.items():
            state = state_of(generator)
            self._hold(state, name, Known(state.numpy(), state.dtype, frozenset([name])))
        self._at_start = dict(self.contents)

    def _hold(self, variable: tf.Variable, name: str, contents: Item) -> None:
        resource = self._resources[id(variable.handle)] = Resource(name)
        self.contents[resource] = contents

    def captured(self, tensor: tf.Tensor) -> Item:
        """Return what stands for an eager tensor that a graph uses."""
        if tensor.dtype == tf.resource:
            return self._resources.get(id(tensor)) or Resource("")
        return Known(np.asarray(tensor.numpy()), tensor.dtype)

    def value(self, item: Item) -> Value:
        """Return an item as an array in the graph."""
        if isinstance(item, Value):
            return item
        known = self._as_numbers(item)
        if not (known.dtype.is_floating or known.dtype.is_integer or known.dtype.is_bool):
            raise Untranslatable(f"it computes with tensors of dtype {known.dtype.name}")
        dtype = to_numpy_dtype(known.dtype)
        if known.has_sizes:
            elements = [lower.as_value(length, dtype) for length in known.array.flat]
            return lower.reshape(lower.stack(elements, 0) if known.shape else elements[0], known.shape)
        if known not in self._constants:
            self._constants[known] = self.tracer.constant(known.array, dtype)
        return self._constants[known]

    def is_knowable(self, item: Item) -> bool:
        """Return whether an item depends only on sizes and constants."""
        if isinstance(item, Known):
            return not item.generators
        return isinstance(item, Value) and item in self.from_sizes

    def known(self, item: Item) -> Known:
        """Return an item's elements, which must not depend on the values of inputs or weights."""
        if not isinstance(item, Value):
            return self._as_numbers(item)
        if item not in self.from_sizes:
            raise Untranslatable("it computes a shape, an axis or a count from a tensor's values")
        return self.from_sizes[item]()

    def _as_numbers(self, item: Item) -> Known:
        if isinstance(item, Missing):
            raise Untranslatable("")
        if not isinstance(item, Known):
            raise Untranslatable("it uses a variable's handle or a TensorArray as an array")
        if item.generators:
            raise Untranslatable("it uses a random generator's state for something other than a draw")
        return item

    @contextlib.contextmanager
    def rehearsal(self) -> Iterator[None]:
        """Translate something only to see what it does, and then undo that."""
        before = dict(self.contents), dict(self.drawn), self.tracer.drawn_elsewhere
        try:
            with self.tracer.apart():
                yield
        finally:
            self.contents, self.drawn, self.tracer.drawn_elsewhere = before

    def finish(self) -> None:
        """Report the new state, and refuse draws that would be the same in each call."""
        used = {name for draw in self.requests if draw.seed for name in draw.seed.generators}
        for resource, before in self._at_start.items():
            after = self.contents[resource]
            if isinstance(after, Value):
                self.tracer.update(resource.name, after)
            elif resource.name in used and np.array_equal(before.array, after.array):  # type: ignore[union-attr]
                self.tracer.refuse(f"it draws from the generator {resource.name} and does not advance it")
