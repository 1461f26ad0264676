"""The handle that `VjpHooks` runs, and its form for functions."""

from __future__ import annotations

import abc
from collections.abc import Mapping
from typing import Any

from .._kernel.contract import Handle, Variables
from .._kernel.function_params import FunctionParams
from .._kernel.tree import ArgsKwargs
from .._training.function_state import FunctionState, Requests
from .autodiff import Autodiff, dtype_of


class VjpHandle(Handle, abc.ABC):
    """A model as a pure function of its variables. It is the `handle` that hooks beside `VjpHooks` get.

    `VjpHooks` has handles for functions and for modules. For a model that is neither, return a subclass
    from an `adapt` hook of your own.
    """

    why_no_mixed_precision: str | None = "`VjpHooks` runs it in its own dtypes"

    @abc.abstractmethod
    def variables(self) -> Variables:
        """Answer the `get_variables` hook."""

    @abc.abstractmethod
    def assign(self, values: Mapping[str, Any]) -> None:
        """Make some variables hold these arrays. Never write into the old arrays, which passes may hold."""

    def mode(self, train: bool) -> Any:
        """Return the `mode` that `run` gets in a pass that starts now, and in that pass's replay."""
        return train

    @abc.abstractmethod
    def run(self, values: Mapping[str, Any], call: ArgsKwargs, mode: Any) -> tuple[Any, dict[str, Any]]:
        """Call the model with `values` for all its variables, and leave it as it was.

        Return its output, and the new values of the variables that the pass changes. Arrays may be traced.
        """

    def keep(self, changed: Mapping[str, Any]) -> None:
        """Keep what `run` has changed. Called once for a pass, with arrays that are no longer traced."""
        self.assign(changed)


class FunctionHandle(VjpHandle):
    """A function, called as `native(params, state, *args)` without whichever of those two it lacks."""

    def __init__(self, autodiff: Autodiff, native: Any, params: Any, state: Any = None) -> None:
        self.native = native
        self._autodiff = autodiff
        self._requests = Requests(native)
        self._weights = self._state = None
        if params is not None:
            self._weights = FunctionParams(params, autodiff.framework, allow_empty=state is not None)
        self._weight_arrays = self._weights.arrays if self._weights else {}
        if state is not None:
            self._state = FunctionState(state, autodiff.framework, self._weight_arrays)
        self._state_arrays = self._state.arrays if self._state else {}

    @property
    def params(self) -> Any:
        return self._weights.tree() if self._weights else None

    @property
    def function_state(self) -> Any:
        return self._state.tree() if self._state else None

    def variables(self) -> Variables:
        frozen = self._weights.frozen if self._weights else ()
        return Variables(self._weight_arrays, self._state_arrays, frozen)

    def assign(self, values: Mapping[str, Any]) -> None:
        for name, array in values.items():
            arrays = self._weight_arrays if name in self._weight_arrays else self._state_arrays
            arrays[name] = array

    def run(self, values: Mapping[str, Any], call: ArgsKwargs, mode: bool) -> tuple[Any, dict[str, Any]]:
        params = self._weights.tree(dict(values)) if self._weights else None
        if self._state:
            args = [params, self._state.tree(values), *call.args]
        else:
            args = [params, *call.args] if self._weights else [*call.args]
        result = self.native(*args, **self._requests.keywords(args, call.kwargs, train=mode))
        if not self._state:
            return result, {}
        output, new_state = self._state.split(result, self._autodiff.is_inexact)
        return output, new_state if mode else {}

    def keep(self, changed: Mapping[str, Any]) -> None:
        for name, array in changed.items():
            self._state_arrays[name] = self._autodiff.cast(array, dtype_of(self._state_arrays[name]))
