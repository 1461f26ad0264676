"""JAX's transforms, for the higher derivatives and mapped passes of a guest."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from crossgrad.plugin import Transforms

from .._arrays import conjugate
from .._compat.jax import only_transposes, used_inputs

Arrays = Sequence[Any]
Function = Callable[[Arrays], tuple[list[Any], list[Any]]]


def _like(arrays: Arrays, others: Arrays) -> list[Any]:
    return [array.astype(other.dtype) for array, other in zip(arrays, others, strict=True)]


class _Linearized:
    """A function's results, and its derivative there as a linear map."""

    def __init__(self, function: Function, primals: Arrays) -> None:
        self.primals = list(primals)
        self.results, self.linear, self.extras = jax.linearize(function, self.primals, has_aux=True)
        self.jaxpr = jax.make_jaxpr(self.linear)(self.primals).jaxpr

    def pull_back(self, grads: Arrays) -> list[Any]:
        """Unlike `jax.vjp`, this gives None for a primal that takes no part."""
        transposed = jax.linear_transpose(self.linear, self.primals)
        (found,) = transposed(list(map(conjugate, _like(grads, self.results))))
        pairs = zip(found, used_inputs(self.jaxpr), strict=True)
        return [conjugate(grad) if is_used else None for grad, is_used in pairs]


class JaxTransforms(Transforms):
    def vjp(self, function: Function, primals: Arrays) -> tuple[list[Any], Callable[..., Any], list[Any]]:
        linearized = _Linearized(function, primals)
        return linearized.results, linearized.pull_back, linearized.extras

    def jvp(self, function: Function, primals: Arrays, tangents: Arrays) -> tuple[list[Any], list[Any]]:
        linearized = _Linearized(function, primals)
        if only_transposes(linearized.jaxpr):
            return self.transpose(linearized.pull_back, linearized.results, tangents), linearized.extras
        return linearized.linear(_like(tangents, primals)), linearized.extras

    def vmap(self, function: Function, arrays: Arrays) -> tuple[list[Any], list[Any]]:
        return jax.vmap(function)(list(arrays))

    def zeros_like(self, array: Any) -> Any:
        return jnp.zeros_like(array)
