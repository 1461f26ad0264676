"""Trains functions written with `autograd.numpy`. They take NumPy arrays, so no conversion hook is needed."""

import numpy as np
from autograd import builtins, make_vjp
from autograd.extend import defvjp, primitive
from autograd.tracer import getval

from crossgrad.plugin import VjpHooks, hookimpl


def vjp(function, primals):
    extras = []

    def differentiated(traced):
        outputs, traced_extras = function(*traced)
        extras.extend(map(getval, traced_extras))
        return builtins.list(outputs)

    pullback, outputs = make_vjp(differentiated)(primals)
    return outputs, pullback, extras


# autograd gives an unused weight a gradient of zero. This identity shows which ones a gradient reaches.
watch = primitive(lambda array, note: array)
defvjp(watch, lambda result, array, note: note)

vjp_hooks = VjpHooks("autograd", vjp, watch=watch, complex_gradients="conjugate")


@hookimpl
def seed(value):
    np.random.seed(value)
    return True


@hookimpl
def get_random_state():
    _, key, *position = np.random.get_state()
    return {"key": key, "position": np.array(position)}


@hookimpl
def set_random_state(state):
    index, has_spare, spare = state["position"]
    np.random.set_state(("MT19937", state["key"], int(index), int(has_spare), spare))
    return True
