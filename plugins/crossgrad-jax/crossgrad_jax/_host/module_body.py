"""Runs a pure function for a module, which holds the same variables for good.

`f.train` reports a guest's writes to its weights as offsets, which appear only after a call. An optimizer
and a checkpoint need a fixed structure, so a module takes such a write into the weight itself.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from crossgrad.plugin import flatten

from .offsets import offset_name, with_offset
from .values import Arrays

# A constraint follows an optimizer's step, so a model with constraints has this state too.
_HAS_TRAINED = ":has_trained"


@dataclasses.dataclass(frozen=True)
class ModuleBody:
    """The part of a module that is no array.

    Attributes:
        function: An embedded or a translated model.
        constrained: Its trained weights that have a constraint.
    """

    function: Any
    constrained: frozenset[str]

    def first_state(self) -> Arrays:
        state: Arrays = self.function.state
        return state | {_HAS_TRAINED: jnp.array(False)} if self.constrained else state

    def plain_state(self, params: Arrays, state: Arrays) -> Arrays:
        """Return a module's state as the function takes it."""
        plain = dict(state)
        return plain | self._zero_offsets(params) if plain.pop(_HAS_TRAINED, False) else plain

    def _zero_offsets(self, params: Arrays) -> Arrays:
        """The function applies a weight's constraint if the weight has an offset."""
        return {offset_name(name): jnp.zeros_like(params[name]) for name in self.constrained}

    def run(
        self, params: Arrays, state: Arrays, key: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Any, Arrays]:
        """Return the output, and the weights and state that have changed. Without a key, it is inference."""
        if isinstance(state.get(_HAS_TRAINED), jax.core.Tracer):
            output, moved = self._run_either_way(params, state, key, args, kwargs)
        else:
            output, moved = self._run(params, self.plain_state(params, state), key, args, kwargs)
        changed = {name: value for name, value in moved.items() if name in state}
        for name, weight in params.items():
            if offset_name(name) in moved:
                changed[name] = with_offset(weight, moved[offset_name(name)])
        if self.constrained and key is not None:
            changed[_HAS_TRAINED] = jnp.array(True)
        return output, changed

    def _run(
        self, params: Arrays, state: Arrays, key: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Any, Arrays]:
        if key is None:
            return self.function(params | state, *args, **kwargs), {}
        output, moved = self.function.train(params, state, key, *args, **kwargs)
        return output, moved

    def _run_either_way(
        self, params: Arrays, state: Arrays, key: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Any, Arrays]:
        """Trace the call with constraints and without, and let the compiled function choose."""
        plain = dict(state)
        has_trained = plain.pop(_HAS_TRAINED)
        structures = []

        def branch(offsets: Arrays) -> tuple[list[Any], Arrays]:
            output, moved = self._run(params, plain | offsets, key, args, kwargs)
            arrays, structure = flatten(output)
            structures.append(structure)
            return arrays, moved

        arrays, moved = jax.lax.cond(
            has_trained, lambda: branch(self._zero_offsets(params)), lambda: branch({})
        )
        return structures[0].unflatten(arrays), moved
