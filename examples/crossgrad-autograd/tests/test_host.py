import numpy as np
from autograd import builtins, grad, make_vjp

from crossgrad.plugin import flatten, map_arrays
from crossgrad.testing import HostConformance, PureHostKit


class TestAutogradHost(PureHostKit, HostConformance):
    framework = "autograd"
    lacks = ("absent_gradients", "higher_derivatives", "files", "generator")

    def begin_update(self, layer, X, train):
        def flat_outputs(sources):
            nonlocal structure
            X, params = sources
            outputs, structure = flatten(self.call(layer, params, X, train))
            return builtins.list(outputs)

        structure = None
        pull, outputs = make_vjp(flat_outputs)((X, layer.params))

        def backprop(dY):
            pairs = zip(outputs, structure.match(dY, "dY"), strict=True)
            return map_arrays(np.conj, pull([0 * y if dy is None else np.conj(dy) for y, dy in pairs]))

        return structure.unflatten(outputs), backprop

    def second_derivative(self, layer, x, loss):
        first = grad(lambda x: loss(self.predict(layer, x)).sum())
        return grad(lambda x: (first(x) * x).sum())(x)
