"""A while loop that reverse mode can differentiate, which `jax.lax.while_loop` is not."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from crossgrad import NotSupportedError

Flat = list[Any]


def _hoisted(fn: Callable[[Flat], Any], example: Flat) -> tuple[Callable[[Flat, Flat], Flat], Flat]:
    """Return `fn` as a function of all that it closes over too, and those arrays."""
    closed = jax.make_jaxpr(lambda state: fn(state))(example)
    return lambda constants, state: jax.core.eval_jaxpr(closed.jaxpr, constants, *state), list(closed.consts)


def _floats(arrays: Flat) -> Flat:
    return [x if jnp.issubdtype(x.dtype, jnp.inexact) else None for x in arrays]


def _merged(floats: Flat, arrays: Flat) -> Flat:
    return [x if chosen is None else chosen for chosen, x in zip(floats, arrays, strict=True)]


def while_loop(cond: Callable[[Flat], Any], body: Callable[[Flat], Flat], init: Flat) -> Flat:
    """Run the loop. No buffer can hold an unknown number of states, so the backward pass recomputes each."""
    init = [jnp.asarray(x, x.dtype) for x in init]  # no weak types, which the body could change
    (test, tested), (step, stepped) = _hoisted(cond, init), _hoisted(body, init)

    def forward(tested: Flat, stepped: Flat, init: Flat) -> tuple[Flat, Any]:
        count, state = jax.lax.while_loop(
            lambda pair: test(tested, pair[1])[0],
            lambda pair: (pair[0] + 1, step(stepped, pair[1])),
            (0, init),
        )
        return state, (stepped, init, count)

    def backward(residuals: Any, cotangents: Flat) -> tuple[Flat, Flat, Flat]:
        stepped, init, count = residuals
        if jax.make_jaxpr(step)(stepped, init).effects:
            raise NotSupportedError(
                "while_loop: in a JAX trace its gradient runs the body again, so the body may not draw "
                "without a seed or have other effects. Use scan."
            )

        def retreat(done: Any, sums: tuple[Flat, Flat]) -> tuple[Flat, Flat]:
            state = jax.lax.fori_loop(0, count - 1 - done, lambda _, state: step(stepped, state), init)
            _, pull = jax.vjp(
                lambda a, b: _floats(step(_merged(a, stepped), _merged(b, state))),
                _floats(stepped),
                _floats(state),
            )
            of_constants, of_state = pull(sums[1])
            return jax.tree.map(jnp.add, sums[0], of_constants), of_state

        last = [
            None if x is None else cotangent for x, cotangent in zip(_floats(init), cotangents, strict=True)
        ]
        sums = jax.lax.fori_loop(0, count, retreat, (jax.tree.map(jnp.zeros_like, _floats(stepped)), last))
        return [None] * len(tested), sums[0], sums[1]

    loop = jax.custom_vjp(lambda *args: forward(*args)[0])
    loop.defvjp(forward, backward)
    return loop(tested, stepped, init)
