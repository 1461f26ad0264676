"""Running a model on other values, and leaving its own variables alone."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

from .._kernel.arrays import Portable
from .._kernel.convert import export_named
from .._training.layer import WrappedLayer
from .._training.layer_set import ByLayer, LayerSet
from .._training.snapshots import read_variables
from ._memory import place_of, same_values

_AFTER_BLOCK = contextvars.ContextVar[set[Callable[[], None]] | None]("after_loan", default=None)


def after_enclosing_loan(sync: Callable[[], None]) -> None:
    """If a loan is active, call `sync` once the variables are back.

    A layer that is embedded in the borrowing model has passed the lent values on to its own guest.
    """
    if (callbacks := _AFTER_BLOCK.get()) is not None:
        callbacks.add(sync)


class Loan:
    """Private copies of some values, which stand in for a model's variables whenever the loan is active.

    State that is not among the values is copied too, so that a pass moves only the copies. With
    `all_weights`, so are the other weights. Where a write cannot change an array that has been read, those
    stay where they are, and any that a block replaces is put back after it.

    Attributes:
        keeps_residuals: Whether a backward pass may follow in a later block. That needs plugins that
            swap the arrays themselves, where the default hook only copies values in and out.
    """

    def __init__(self, layers: LayerSet, values: ByLayer[Portable], *, all_weights: bool = False) -> None:
        self._layers = layers
        self._arrays: ByLayer[Any] = {}
        self._left_in_place: ByLayer[Portable] = {}
        for _, layer in layers:
            given = values.get(layer, {})
            variables, plugin = layer.variables(), layer.framework.plugin
            others = {name: array for name, array in variables.state.items() if name not in given}
            weights = {k: array for k, array in variables.params.items() if all_weights and k not in given}
            if plugin.mutable or plugin.fixed_arrays:
                others |= weights
            elif weights:
                self._left_in_place[layer] = export_named(weights)
            if not plugin.fixed_arrays:  # an array that never changes needs no copy
                given, others = given | export_named(others), {}
            if given or others or weights:
                self._arrays[layer] = others | layer.admit(given)
        self._first_arrays = {layer: dict(arrays) for layer, arrays in self._arrays.items()}
        self.keeps_residuals = all("swap_variables" in layer.hooks.implemented for layer in self._arrays)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Use the copies for the length of a block, during which other threads wait for the model."""
        callbacks: set[Callable[[], None]] = set()
        with self._layers.locked(), contextlib.ExitStack() as stack:
            stack.callback(_call_each, callbacks)
            stack.callback(_AFTER_BLOCK.reset, _AFTER_BLOCK.set(callbacks))
            for layer, arrays in self._arrays.items():
                stack.enter_context(layer.borrowing(arrays))
            for layer, before in self._left_in_place.items():
                stack.callback(_put_back_replaced, layer, before)
            yield
        # Those layers have seen their weights change back, and would refuse a backward pass.
        self.keeps_residuals &= not callbacks

    def written(self, values: ByLayer[Portable]) -> set[str]:
        """Return the full names of the weights whose copies no longer equal `values`, the loan's own."""
        names = set()
        for layer, given in values.items():
            now, first, weights = self._arrays[layer], self._first_arrays[layer], layer.variables().params
            is_mutable = layer.framework.plugin.mutable
            suspects = {k: now[k] for k in given if k in weights and (is_mutable or now[k] is not first[k])}
            for key, array in export_named(suspects).items():
                if not same_values(array, given[key]):
                    names.add(self._layers.prefixes[layer] + key)
        return names

    def arrays(self) -> dict[str, Any]:
        """Return the copies as the last block left them, by full name."""
        return self._layers.with_full_names(self._arrays)


def _put_back_replaced(layer: WrappedLayer, before: dict[str, Portable]) -> None:
    now = read_variables(layer, before)
    if replaced := {name: old for name, old in before.items() if not _is_same(old, now[name])}:
        layer.hooks.swap_variables(layer.handle, layer.admit(replaced))


def _is_same(first: Portable, second: Portable) -> bool:
    return place_of(first) == place_of(second) or same_values(first, second)


def _call_each(callbacks: set[Callable[[], None]]) -> None:
    for callback in callbacks:
        callback()
