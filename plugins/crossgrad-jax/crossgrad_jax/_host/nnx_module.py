"""An embedded or a translated model as a Flax NNX module."""

from typing import Any

import jax
from flax import nnx

from crossgrad import ArgumentTypeError, NotSupportedError
from crossgrad.plugin import type_name

from .._handle.keys import new_generator
from .module_body import ModuleBody
from .values import Arrays


class Frozen(nnx.Variable[jax.Array]):
    """A weight that is not trained. It is no `nnx.Param`, so that weight decay leaves it alone."""


class NnxModule(nnx.Module):
    """A module that is called on the inputs alone, and follows `train()` and `eval()`.

    `f.params, f.state = module.params, module.state` writes its values back.

    Attributes:
        weights: An `nnx.Param` for each trained weight and a `Frozen` for each other, keyed like `f.params`.
        statistics: An `nnx.BatchStat` for each part of the state.
        rngs: Each training call takes one key from it.
    """

    def __init__(self, body: ModuleBody, rngs: nnx.Rngs | None) -> None:
        if not isinstance(rngs, nnx.Rngs | None):
            raise ArgumentTypeError(f"rngs must be an nnx.Rngs, such as nnx.Rngs(0), not a {type_name(rngs)}")
        params, trainable = body.function.params, body.function.trainable
        self.body = body
        self.weights: dict[str, nnx.Variable[jax.Array]] = nnx.data(
            {name: nnx.Param(value) if trainable[name] else Frozen(value) for name, value in params.items()}
        )
        self.statistics: dict[str, nnx.Variable[jax.Array]] = nnx.data(
            {name: nnx.BatchStat(value) for name, value in body.first_state().items()}
        )
        self.rngs = nnx.Rngs(int(new_generator().integers(2**31))) if rngs is None else rngs.fork()
        # These are the flags that `train()` and `eval()` set.
        self.deterministic = False
        self.use_running_average = False

    def set_view(self, deterministic: bool | None = None, use_running_average: bool | None = None) -> None:
        """Take the mode from `nnx.view`.

        Args:
            deterministic: Whether dropout is off.
            use_running_average: Whether the state stays as it is.
        """
        if deterministic is not None:
            self.deterministic = deterministic
        if use_running_average is not None:
            self.use_running_average = use_running_average

    @property
    def params(self) -> Arrays:
        """The values of all weights, as `f` takes them."""
        return _values_of(self.weights)

    @property
    def state(self) -> Arrays:
        """The values of the state, as `f` takes them."""
        return self.body.plain_state(self.params, _values_of(self.statistics))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.statistics and self.deterministic != self.use_running_average:
            raise NotSupportedError(
                f"{self.body.function!r} has one mode for both dropout and state, so `deterministic` and "
                "`use_running_average` must be equal. Set both, as train() and eval() do."
            )
        key = None if self.deterministic else self.rngs.dropout()
        output, changed = self.body.run(self.params, _values_of(self.statistics), key, args, kwargs)
        variables = self.weights | self.statistics
        for name, value in changed.items():
            variables[name].set_value(value)
        return output


def _values_of(variables: dict[str, nnx.Variable[jax.Array]]) -> Arrays:
    return {name: variable.get_value() for name, variable in variables.items()}
