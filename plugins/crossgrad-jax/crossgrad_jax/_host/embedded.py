"""A guest as a pure JAX function of its weights and state."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from crossgrad import ArgumentError, Model, NotSupportedError, StateError
from crossgrad.embedding import Guest, Spec
from crossgrad.plugin import NDArray, suggest

from .._compat.jax import is_abstract, is_exporting
from .call import GuestCall
from .offsets import offset_between, offset_name, offset_spec, with_offset
from .pure_function import PureFunction
from .values import Arrays, as_jax, as_key, checked_variable, merged, on_default_device

# It is not empty, because an eager `shard_map` in JAX 0.7 fails on an empty array.
_NO_KEY = np.zeros(1, np.uint32)


class Embedded(PureFunction):
    """A crossgrad model as a pure function of its weights, for `jax.grad`, `jax.jit` and `jax.vmap`.

    Calls never change the model. `f.params, f.state = params, state` writes trained values back.
    """

    def __init__(self, guest: Guest) -> None:
        self._guest = guest
        guest.variables()  # raises if JAX cannot hold them
        guest.require_separate_weights()
        self._weights, self._state = guest.specs()
        self._specs = self._weights | self._state
        # The weight that each possible offset belongs to.
        self._weight_of = {offset_name(name): name for name in self._weights}
        self._weights_read_by_traces = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Embedded, (self._guest,)

    def __repr__(self) -> str:
        return f"Embedded({self.model!r})"

    @property
    def model(self) -> Model:
        """The embedded model."""
        return self._guest.model

    @property
    def params(self) -> Arrays:
        """A copy of the model's weights, keyed as in `get_params()`."""
        params = self.model.get_params()
        if changed := sorted(params.keys() ^ self._weights.keys()):
            raise StateError(
                f"{changed[0]!r} of {self._guest.name!r} has been added, removed, tied or untied since the "
                "model was embedded. Embed it again."
            )
        return self._adopt(params)

    @params.setter
    def params(self, values: Mapping[str, Any]) -> None:
        self._assign(values)

    @property
    def state(self) -> Arrays:
        """A copy of the model's state, keyed as in `get_state()`. Assign to it after `params`."""
        return self._adopt(self.model.get_state())

    @state.setter
    def state(self, values: Mapping[str, Any]) -> None:
        self._assign(values)

    @property
    def trainable(self) -> dict[str, bool]:
        """Whether each of `params` is to be trained: it is not frozen in the model now."""
        frozen = self._guest.frozen
        return {name: name not in frozen for name in self._weights}

    def _with_constraint(self) -> set[str]:
        guest = self._guest
        return set(guest.constrained) - guest.frozen if guest.constrained else set()

    def _assign(self, values: Mapping[str, Any]) -> None:
        """Write to the model. Each offset is added to its weight, which then gets its constraint."""
        offsets = self._offsets_in(values) if isinstance(values, Mapping) else {}
        if offsets:
            values = {name: value for name, value in values.items() if name not in self._weight_of}
            weights = values if offsets.keys() <= values.keys() else self.params | values
            for name, offset in offsets.items():
                values[name] = with_offset(checked_variable(name, weights[name], self._specs[name]), offset)
        self.model.set_params(values)
        self._guest.constrain(offsets)

    def _adopt(self, arrays: dict[str, NDArray]) -> Arrays:
        # A trace freezes these copies. The count tells a wrapped function not to keep such a trace.
        if arrays and isinstance(jax.lax.iota(np.int32, 1), jax.core.Tracer):
            self._weights_read_by_traces += 1
        adopted = self._guest.adopt(list(arrays.values()), None)
        return dict(zip(arrays, map(on_default_device, adopted), strict=True))

    def __call__(self, params: Mapping[str, Any], /, *args: Any, **kwargs: Any) -> Any:
        """Return the output in inference mode. `params` may hold state too; what it lacks is the model's."""
        return self._apply(*self._complete(params), None, args, kwargs)[0]

    def train(
        self,
        params: Mapping[str, Any],
        state: Mapping[str, Any],
        key: jax.Array,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[Any, Arrays]:
        """Return the output in training mode and the new state. `key` decides the random draws."""
        values, offsets = self._complete(params, state)
        return self._apply(values, offsets, jax.random.key_data(as_key(key)), args, kwargs)

    def _complete(self, *parts: Mapping[str, Any]) -> tuple[Arrays, Arrays]:
        """Return every weight and state variable, checked and in the model's order, and the offsets."""
        given = merged(parts, self._weights)
        for name in given.keys() - self._specs.keys() - self._weight_of.keys():
            raise ArgumentError(f"the model has no weight called {name!r}.{suggest(name, self._specs)}")
        if not self._weights.keys() <= given.keys():
            given = self.params | given
        if not self._state.keys() <= given.keys():
            given = self.state | given
        values = {name: checked_variable(name, given[name], spec) for name, spec in self._specs.items()}
        return values, self._offsets_in(given)

    def _offsets_in(self, given: Mapping[str, Any]) -> Arrays:
        """Return the offsets among some values, checked and under their weights' names."""
        return {
            name: checked_variable(entry, given[entry], offset_spec(self._weights[name]))
            for entry, name in self._weight_of.items()
            if entry in given
        }

    def _apply(
        self, values: Arrays, offsets: Arrays, key: jax.Array | None, args: Any, kwargs: Any
    ) -> tuple[Any, Arrays]:
        guest = self._guest
        arrays, structure = guest.flatten(args, kwargs)
        inputs = list(map(as_jax, arrays))
        if any(map(is_abstract, (*inputs, *values.values()))) and is_exporting():
            raise NotSupportedError(
                f"{guest.name!r} is embedded, and runs in Python, so JAX cannot export it. Put "
                "cg.translate(f.model, 'jax', X) in its place, which can be exported."
            )
        specs = [Spec(x.shape, x.dtype) for x in inputs]
        used = values | {name: with_offset(values[name], offset) for name, offset in offsets.items()}
        # A constraint follows an optimizer's step, and a weight has no offset until training has begun.
        with_constraint = self._with_constraint()
        constrained = sorted(with_constraint.intersection(offsets))
        call = GuestCall(
            guest,
            self._weights,
            self._state,
            specs,
            structure,
            train=key is not None,
            constrained=constrained,
        )
        output, new = call.apply([*inputs, *used.values(), _NO_KEY if key is None else key])
        if key is None:
            return output, {}
        new_state = {name: new[name] for name in self._state}
        for entry, name in self._weight_of.items():
            if name in new:
                new_state[entry] = offset_between(values[name], new[name])
            elif name in offsets:
                new_state[entry] = offsets[name]
            elif name in with_constraint:
                new_state[entry] = jnp.zeros(*offset_spec(self._weights[name]))
        return output, new_state
