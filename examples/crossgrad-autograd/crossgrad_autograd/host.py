"""`cg.embed(model, "autograd")`: a model of any framework as a function that autograd differentiates."""

import numpy as np
from autograd.extend import defvjp_argnums, primitive
from autograd.tracer import getval, isbox

from crossgrad import NotSupportedError
from crossgrad.embedding import PureLayer
from crossgrad.plugin import hookimpl


@primitive
def run(call, needs_gradient, *operands):
    return tuple(call.forward([np.asarray(x) for x in operands], needs_gradient))


def make_gradient(argnums, outputs, args, kwargs):
    call, _, *operands = args

    def gradient(grads):
        # Whatever is still traced here is being differentiated again, and would count as a constant.
        if any(map(isbox, [grads, *grads, *operands])):
            raise NotSupportedError("an embedded model has first derivatives only under autograd")
        # autograd's complex gradients are the conjugates of crossgrad's, and it needs zeros for None.
        found = zip(operands, call.backward([np.conj(dy) for dy in grads]), strict=True)
        of_args = [None, None, *(np.zeros_like(x) if dx is None else np.conj(dx) for x, dx in found)]
        return [of_args[index] for index in argnums]

    return gradient


defvjp_argnums(run, make_gradient)


class Embedded(PureLayer):
    def apply(self, call):
        return list(run(call, [isbox(x) for x in call.operands], *call.operands))

    def unpack(self, value):
        kind = type(getval(value))
        if kind is dict:
            return {key: self.unpack(value[key]) for key in value}
        return kind(map(self.unpack, value)) if kind in (list, tuple) else value


@hookimpl
def embed(guest):
    return Embedded(guest)
