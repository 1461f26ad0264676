"""A Flax Linen module with its variables: the `params` collection is weights, and the others are state."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from flax import errors, linen

from crossgrad import ArgumentError, ArgumentTypeError, NotSupportedError
from crossgrad.plugin import Compile, type_name

from .base import Arrays, Requests
from .function import StatefulHandle
from .linen_modes import flags_of, in_mode
from .linen_needs import Needs

_ADVICE = "Pass all that its `init` returns: cg.wrap(module, params=module.init(key, X))"
_UPDATED_BY_GRADIENT = "_overwrite_with_gradient"


class LinenHandle(StatefulHandle):
    def __init__(self, module: linen.Module, variables: Any, state: Any, compile: Compile) -> None:
        for given in (variables, {} if state is None else state):
            if not isinstance(given, Mapping):
                raise ArgumentTypeError(
                    f"a Flax Linen module holds no variables, and needs a dict of them, not a "
                    f"{type_name(given)}. {_ADVICE}"
                )
        collections = {**variables, **(state or {})}
        if len(collections) < len(variables) + len(state or {}):
            raise ArgumentError(f"`params` and `state` have a collection in common. {_ADVICE}")
        weights = {"params": collections.pop("params")} if "params" in collections else {}
        requests = Requests(module.__call__)
        requests.wants_key = True
        super().__init__(module, weights, collections, compile, requests)
        self._needs = {train: Needs(train=train) for train in (True, False)}

    def apply(
        self, params: Any, state: Any, args: Sequence[Any], kwargs: Arrays, key: Any, train: bool
    ) -> Any:
        module = in_mode(self.native, self.requests.positions, train=train)
        filled = self.requests.fill(args, {}, key, train)
        if self.requests.positions.get("use_running_average", -1) >= len(args):
            filled["use_running_average"] = not train
        # Flax refuses a flag that is both a field and an argument.
        set_flags = {name for name, value in flags_of(module).items() if value is not None}
        kwargs = {name: value for name, value in filled.items() if name not in set_flags} | kwargs
        if train and _UPDATED_BY_GRADIENT in state:
            raise NotSupportedError(
                f"the collection {_UPDATED_BY_GRADIENT!r}, which holds the scales of float8 layers, is "
                "updated through its gradient, and state has none. Such a module can only predict."
            )
        needs = self._needs[train]
        while True:
            # A stream's key depends on its name alone, and not on when it was found to be needed.
            rngs = {
                name: jax.random.fold_in(key, zlib.crc32(name.encode())) for name in sorted(needs.streams)
            }
            mutable = [name for name in state if train or name in needs.written]
            try:
                with linen.intercept_methods(needs.listen):
                    output, changed = module.apply(
                        params | state, *args, rngs=rngs, mutable=mutable, **kwargs
                    )
            except (errors.InvalidRngError, errors.ModifyScopeVariableError) as error:
                if not needs.learn_from(error, rngs, mutable, state):
                    raise
            except errors.ScopeCollectionNotFound as error:
                given = list(params | state)
                raise ArgumentError(f"the module needs more collections than {given}. {_ADVICE}") from error
            else:
                if needs.streams == rngs.keys():
                    _refuse_growth(state, changed)
                    return output, {**state, **changed}


def _refuse_growth(state: Mapping[str, Any], changed: Mapping[str, Any]) -> None:
    for name, collection in changed.items():
        if len(jax.tree.leaves(collection)) > len(jax.tree.leaves(state[name])):
            raise NotSupportedError(
                f"the module adds to the collection {name!r} while it runs, as `sow` does, and state cannot "
                "grow. Leave that collection out of `params` to drop what is sown, or wrap a function that "
                "calls `apply` and returns it."
            )
