"""A function, with its weights and perhaps its state in any pytree."""

from collections.abc import Callable, Sequence
from typing import Any

from crossgrad.plugin import Compile

from .base import Arrays, JaxHandle, Requests
from .pytrees import StateTree, read_params


class FunctionHandle(JaxHandle):
    """`function(params, *args)`, or `function(*args)` if there are no params."""

    def __init__(self, function: Callable[..., Any], params: Any, compile: Compile) -> None:
        super().__init__(compile, Requests(function))
        self.native = function
        self._nest: Callable[[Arrays], Any] | None = None
        if params is not None:
            self.weights, self.frozen, self._nest = read_params(params)

    @property
    def params(self) -> Any:
        return self.nest(self.weights) if self._nest else None

    def nest(self, values: Arrays) -> Any:
        return self._nest(values) if self._nest else values

    def call(
        self, weights: Arrays, state: Arrays, args: Sequence[Any], kwargs: Arrays, key: Any, train: bool
    ) -> tuple[Any, Arrays]:
        if self._nest:
            args = (self._nest(weights), *args)
        return self.native(*args, **self.requests.fill(args, kwargs, key, train)), {}


class StatefulHandle(JaxHandle):
    """`function(params, state, *args)`, which returns `(output, new_state)`.

    Linen modules and Haiku functions are such functions, called in another way: they override `apply`.
    """

    def __init__(self, native: Any, params: Any, state: Any, compile: Compile, requests: Requests) -> None:
        super().__init__(compile, requests)
        self.native = native
        self.weights, self.frozen, self._nest = read_params(params, allow_empty=True)
        self._state_tree = StateTree(state, self.weights)
        self.state = self._state_tree.take_arrays()

    @property
    def params(self) -> Any:
        return self._nest(self.weights)

    @property
    def function_state(self) -> Any:
        return self._state_tree.nest(self.state)

    def nest(self, values: Arrays) -> Any:
        return self._nest(values)

    def apply(
        self, params: Any, state: Any, args: Sequence[Any], kwargs: Arrays, key: Any, train: bool
    ) -> Any:
        """Return `(output, new_state)` for weights and state that are nested as the user gave them."""
        args = (params, state, *args)
        return self.native(*args, **self.requests.fill(args, kwargs, key, train))

    def call(
        self, weights: Arrays, state: Arrays, args: Sequence[Any], kwargs: Arrays, key: Any, train: bool
    ) -> tuple[Any, Arrays]:
        result = self.apply(self._nest(weights), self._state_tree.nest(state), args, kwargs, key, train)
        output, new_state = self._state_tree.split(result)
        return output, new_state if train else {}
