"""What embedded and translated models share: their calls, and their forms as Flax and Equinox modules."""

import abc
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax

from .module_body import ModuleBody
from .values import Arrays

if TYPE_CHECKING:
    from flax import nnx

    from .equinox_module import EquinoxModule
    from .nnx_module import NnxModule


class PureFunction(abc.ABC):
    """A model as a pure function of its weights and state."""

    @property
    @abc.abstractmethod
    def params(self) -> Arrays:
        """The weights, keyed as in `get_params()`."""

    @property
    @abc.abstractmethod
    def state(self) -> Arrays:
        """The state, keyed as in `get_state()`."""

    @property
    @abc.abstractmethod
    def trainable(self) -> dict[str, bool]:
        """Whether each of `params` is to be trained. It serves as a mask for optax."""

    @abc.abstractmethod
    def __call__(self, params: Mapping[str, Any], /, *args: Any, **kwargs: Any) -> Any:
        """Return the output in inference mode."""

    @abc.abstractmethod
    def train(
        self,
        params: Mapping[str, Any],
        state: Mapping[str, Any],
        key: jax.Array,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[Any, Arrays]:
        """Return the output in training mode, and the new state."""

    def _with_constraint(self) -> set[str]:
        """Return the names of the trained weights that have a constraint."""
        return set()

    def to_nnx(self, rngs: "nnx.Rngs | None" = None) -> "NnxModule":
        """Return a Flax NNX module that holds the present weights and state, in training mode.

        Args:
            rngs: Where its random stream comes from. By default that is `cg.seed`.
        """
        from .nnx_module import NnxModule

        return NnxModule(self._for_module(), rngs)

    def to_equinox(self) -> "EquinoxModule":
        """Return an Equinox module that holds the present weights and state."""
        from .equinox_module import EquinoxModule

        return EquinoxModule(self._for_module())

    def _for_module(self) -> ModuleBody:
        return ModuleBody(self, frozenset(self._with_constraint()))
