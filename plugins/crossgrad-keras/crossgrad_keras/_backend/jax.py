"""Keras on JAX, where a variable is given a new array by each assignment."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import keras

from crossgrad.plugin import Handle, NDArray, hooks_named

from .._compat import assign_now, replace_loss, rewriting_checkpoints, storage_of

_HOOKS = hooks_named("jax")


class JaxBackend:
    def constant(self, storage: Any) -> Any:
        return storage

    def snapshot(self, storage: Any) -> Any:
        return storage

    def swap(self, variable: keras.Variable, value: Any) -> Any:
        before = storage_of(variable)
        assign_now(variable, value)
        return before

    def make_storage(self, variable: keras.Variable, values: NDArray) -> Any:
        return jax.device_put(values, storage_of(variable).device)

    def lend(self, function: Handle, variables: Mapping[str, keras.Variable]) -> None:
        _HOOKS.set_variables(function, {name: storage_of(each) for name, each in variables.items()})

    def take_back(self, function: Handle, variables: Mapping[str, keras.Variable]) -> None:
        weights = _HOOKS.get_variables(function).params
        for name, variable in variables.items():
            assign_now(variable, weights[name])

    def eagerly(self) -> contextlib.AbstractContextManager[Any]:
        return jax.core.eval_context()

    def on_device(self, device: str) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()  # JAX computes where the weights and inputs are

    def rematerializing(
        self, scope: keras.StatelessScope, layers: Sequence[keras.Layer]
    ) -> contextlib.AbstractContextManager[None]:
        return rewriting_checkpoints(jax, functools.partial(_returning_effects, scope, layers))

    @contextlib.contextmanager
    def drawing_natively(
        self, generators: Sequence[keras.random.SeedGenerator], alike: Sequence[int], key: Any
    ) -> Iterator[None]:
        def next_key(position: int, counter: Iterator[int], ordered: bool = True) -> Any:
            return jax.random.fold_in(jax.random.fold_in(key, position), next(counter))

        try:
            for generator, position in zip(generators, alike, strict=True):
                vars(generator)["next"] = functools.partial(next_key, position, itertools.count())
            yield
        finally:
            for generator in generators:
                vars(generator).pop("next", None)


def _returning_effects(
    scope: keras.StatelessScope, layers: Sequence[keras.Layer], function: Callable[..., Any]
) -> tuple[Callable[..., Any], Callable[[Any], Any]]:
    """Return a function that also returns its assignments and losses, and one that puts them in the scope.

    What a function leaves in the scope by itself is a tracer, which is useless once its checkpoint ends.
    """
    # A pass's scope has a second table, of the values as they were assigned.
    tables = [scope.state_mapping, getattr(scope, "assigned", {})]
    tables_before, loss_count = [dict(table) for table in tables], len(scope.losses)

    def with_effects(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        changes = [
            {key: value for key, value in table.items() if value is not before.get(key)}
            for table, before in zip(tables, tables_before, strict=True)
        ]
        return result, changes, scope.losses[loss_count:]

    def apply_effects(returned: Any) -> Any:
        result, changes, losses = returned
        for table, changed in zip(tables, changes, strict=True):
            table.update(changed)
        for position, loss in enumerate(losses, loss_count):
            replace_loss(scope, layers, position, loss)
        return result

    return with_effects, apply_effects
