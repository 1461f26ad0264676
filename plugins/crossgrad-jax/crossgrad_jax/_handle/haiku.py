"""A function that `hk.transform` or `hk.transform_with_state` has made pure."""

import functools
import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any

import haiku as hk
import jax

from crossgrad import ArgumentTypeError
from crossgrad.plugin import Compile, type_name

from .._compat.haiku import original_function
from .base import Arrays, Requests
from .function import StatefulHandle


def _takes_rng(transformed: Any, n_variables: int) -> bool:
    """Return False after `hk.without_apply_rng`, where the function's own parameters follow the variables."""
    own = list(inspect.signature(transformed.init).parameters)[1:]
    return list(inspect.signature(transformed.apply).parameters)[n_variables:] != own


class HaikuHandle(StatefulHandle):
    def __init__(self, transformed: Any, params: Any, state: Any, compile: Compile) -> None:
        self._has_state = isinstance(transformed, hk.TransformedWithState)
        if not isinstance(params, Mapping):
            call = "params=params, state=state" if self._has_state else "params=params"
            raise ArgumentTypeError(
                f"a Haiku function holds no weights, and `params` is a {type_name(params)}. "
                f"Pass what its `init` returns: cg.wrap(transformed, {call})"
            )
        if state and not self._has_state:
            raise ArgumentTypeError("`hk.transform` allows no state. Use `hk.transform_with_state`.")
        n_variables = 2 if self._has_state else 1
        self._takes_rng = _takes_rng(transformed, n_variables)
        own_parameters = functools.partial(transformed.apply, *[None] * (n_variables + self._takes_rng))
        requests = Requests(own_parameters)
        if math.inf in requests.positions.values():
            # The signature of `apply` shows what `functools.partial` has bound as keyword-only parameters.
            unbound = Requests(original_function(transformed)).positions
            requests.positions = {name: at for name, at in requests.positions.items() if name in unbound}
        self._asks_for_key = requests.wants_key
        requests.wants_key |= self._takes_rng
        super().__init__(transformed, params, state or {}, compile, requests)

    def apply(
        self, params: Any, state: Any, args: Sequence[Any], kwargs: Arrays, key: Any, train: bool
    ) -> Any:
        own_key = key
        if self._takes_rng and self._asks_for_key:
            key, own_key = jax.random.split(key)
        kwargs = self.requests.fill(args, kwargs, own_key, train)
        rng = [key] if self._takes_rng else []
        if self._has_state:
            return self.native.apply(params, state, *rng, *args, **kwargs)
        return self.native.apply(params, *rng, *args, **kwargs), state
