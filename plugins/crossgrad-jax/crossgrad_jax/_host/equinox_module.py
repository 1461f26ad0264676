"""An embedded or a translated model as an Equinox module."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from crossgrad.plugin import DType, is_differentiable

from .module_body import ModuleBody
from .values import Arrays, as_key


class Untrained(eqx.Module):
    """An array that holds floats as their bits.

    Equinox takes every floating-point leaf for a weight, so weight decay would shrink running statistics.
    """

    bits: jax.Array
    dtype: DType = eqx.field(static=True)

    def __init__(self, value: jax.Array) -> None:
        self.dtype = np.dtype(value.dtype)
        if self.dtype.kind == "c":
            value = jnp.stack([value.real, value.imag])
        is_float = is_differentiable(self.dtype)
        self.bits = jax.lax.stop_gradient(value).view(f"uint{8 * value.itemsize}") if is_float else value

    @property
    def value(self) -> jax.Array:
        bits = jnp.asarray(self.bits)
        if self.dtype.kind == "c":
            return jax.lax.complex(*bits.view(f"float{8 * bits.itemsize}"))
        return bits.view(self.dtype) if is_differentiable(self.dtype) else bits


class EquinoxModule(eqx.Module):
    """A module whose floating-point leaves are the trained weights, and nothing else.

    `f.params, f.state = module.params, module.state` writes its values back.

    Attributes:
        weights: The trained weights, keyed like `f.params`.
        frozen: The other weights.
        statistics: The state.
    """

    weights: Arrays
    frozen: dict[str, Untrained]
    statistics: dict[str, Untrained]
    body: ModuleBody = eqx.field(static=True)

    def __init__(self, body: ModuleBody) -> None:
        params, trainable = body.function.params, body.function.trainable
        self.weights = {name: value for name, value in params.items() if trainable[name]}
        self.frozen = {name: Untrained(value) for name, value in params.items() if not trainable[name]}
        self.statistics = {name: Untrained(value) for name, value in body.first_state().items()}
        self.body = body

    @property
    def params(self) -> Arrays:
        """The values of all weights, as `f` takes them."""
        return self.weights | _values_of(self.frozen)

    @property
    def state(self) -> Arrays:
        """The values of the state, as `f` takes them."""
        return self.body.plain_state(self.params, _values_of(self.statistics))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Return the output in inference mode."""
        return self.body.run(self.params, _values_of(self.statistics), None, args, kwargs)[0]

    def train(self, key: jax.Array, /, *args: Any, **kwargs: Any) -> tuple[Any, "EquinoxModule"]:
        """Return the output in training mode, and the module with its new state. Apply updates to that."""
        key = as_key(key, call="module.train(key, *args)")
        output, changed = self.body.run(self.params, _values_of(self.statistics), key, args, kwargs)

        def updated(held: dict[str, Untrained]) -> dict[str, Untrained]:
            return {name: Untrained(changed[name]) if name in changed else old for name, old in held.items()}

        weights = {name: changed.get(name, old) for name, old in self.weights.items()}
        parts = weights, updated(self.frozen), updated(self.statistics)
        return output, eqx.tree_at(
            lambda module: (module.weights, module.frozen, module.statistics), self, parts
        )


def _values_of(held: dict[str, Untrained]) -> Arrays:
    return {name: array.value for name, array in held.items()}
