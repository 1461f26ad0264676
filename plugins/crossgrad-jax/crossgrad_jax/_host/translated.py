"""A translated model as a pure JAX function of its weights and state."""

from collections.abc import Mapping
from typing import Any

import jax

from crossgrad import ArgumentError, ShapeError, StateError
from crossgrad.graph import Program, Runner
from crossgrad.plugin import Spec, is_differentiable, suggest

from .. import _table
from .._compat.symbolic import inconclusive_error
from .pure_function import PureFunction
from .values import Arrays, as_jax, as_key, checked_variable, merged, on_default_device


def _made_donatable(arrays: Arrays) -> Arrays:
    """Move arrays into JAX's own memory, one at a time. It cannot reuse memory that it shares with NumPy."""
    with jax.ensure_compile_time_eval():
        for name in arrays:
            placed = on_default_device(arrays[name])
            arrays[name] = jax.device_put(placed, may_alias=False).block_until_ready()
    return arrays


class Translated(PureFunction):
    """A model made of JAX's own operations, as a pure function of its weights.

    `f.params` and `f.state` hand out the arrays that it holds, so a step that donates them leaves no second
    copy behind. `f.params, f.state = params, state` gives it new ones.
    """

    def __init__(self, program: Program, params: Arrays, state: Arrays) -> None:
        self._program = program
        self._params, self._state = _made_donatable(params), _made_donatable(state)
        self._specs = {name: Spec(value.shape, value.dtype) for name, value in (params | state).items()}
        self._untrained = [*sorted(program.frozen), *state]
        self._runner = Runner(program, _table)
        with jax.ensure_compile_time_eval():
            self._constants = list(map(as_jax, self._runner.constants))

    def __reduce__(self) -> tuple[Any, ...]:
        return Translated, (self._program, self.params, self.state)

    def __repr__(self) -> str:
        return f"Translated({self._program.name!r})"

    @property
    def params(self) -> Arrays:
        """The weights, keyed as in the source's `get_params()`. The dict is new, and the arrays are not."""
        return self._held(self._params)

    @params.setter
    def params(self, values: Mapping[str, Any]) -> None:
        self._assign(values)

    @property
    def state(self) -> Arrays:
        """The state, keyed as in the source's `get_state()`."""
        return self._held(self._state)

    @state.setter
    def state(self, values: Mapping[str, Any]) -> None:
        self._assign(values)

    @property
    def trainable(self) -> dict[str, bool]:
        """Whether each of `params` is to be trained: it was not frozen in the source."""
        frozen = self._program.frozen
        return {
            name: name not in frozen and is_differentiable(self._specs[name].dtype) for name in self._params
        }

    def _assign(self, values: Mapping[str, Any]) -> None:
        given = self._checked(values)
        self._params = {name: given.get(name, value) for name, value in self._params.items()}
        self._state = {name: given.get(name, value) for name, value in self._state.items()}

    def _held(self, arrays: Arrays) -> Arrays:
        """Return a new dict of some of this function's own arrays."""
        for name, value in arrays.items():
            if not isinstance(value, jax.core.Tracer) and value.is_deleted():
                raise StateError(
                    f"{name!r} of the translated {self._program.name!r} has been donated to a compiled "
                    "function. Pass what that returned, or assign it: f.params, f.state = params, state."
                )
        return dict(arrays)

    def __call__(self, params: Mapping[str, Any], /, *args: Any, **kwargs: Any) -> Any:
        """Return the output in inference mode. `params` may hold state too, and need not be complete."""
        return self._apply(self._complete(params), None, args, kwargs)[0]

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
        return self._apply(self._complete(params, state), as_key(key), args, kwargs)

    def _checked(self, *parts: Mapping[str, Any]) -> Arrays:
        given = merged(parts, self._params)
        for name in given.keys() - self._specs.keys():
            raise ArgumentError(f"the model has no weight called {name!r}.{suggest(name, self._specs)}")
        return {name: checked_variable(name, value, self._specs[name]) for name, value in given.items()}

    def _complete(self, *parts: Mapping[str, Any]) -> Arrays:
        given = self._checked(*parts)
        lacking = {name: value for name, value in (self._params | self._state).items() if name not in given}
        return given | self._held(lacking)

    def _apply(self, variables: Arrays, key: jax.Array | None, args: Any, kwargs: Any) -> tuple[Any, Arrays]:
        variables |= {name: jax.lax.stop_gradient(variables[name]) for name in self._untrained}
        train = key is not None
        try:
            output, moved = self._runner(
                args, kwargs, variables, self._constants, train=train, convert=as_jax, key=key
            )
        except inconclusive_error() as error:
            raise ShapeError(
                "JAX cannot prove that these symbolic sizes fit one graph. Bound them with the `constraints` "
                f"of jax.export.symbolic_shape: {self._runner.what_fits(train=train)}"
            ) from error
        return output, {name: jax.lax.stop_gradient(moved.get(name, variables[name])) for name in self._state}
