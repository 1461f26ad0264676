import numpy as np
from autograd import builtins, grad, make_vjp

from crossgrad.plugin import flatten, map_arrays
from crossgrad.testing import HostConformance


class TestAutogradHost(HostConformance):
    framework = "autograd"
    lacks = ("absent_gradients", "higher_derivatives", "files", "generator")
    next_seed = 0

    def seed(self, value):
        self.next_seed = 1000 * value

    def predict(self, layer, /, *args, **kwargs):
        return layer(layer.params, *args, **kwargs)

    def train_on(self, layer, params, X):
        self.next_seed += 1
        Y, self.new_state = layer.train(params, layer.state, self.next_seed, X)
        return Y

    def begin_update(self, layer, X, train):
        def flat_outputs(sources):
            nonlocal structure
            X, params = sources
            outputs, structure = flatten(self.train_on(layer, params, X) if train else layer(params, X))
            return builtins.list(outputs)

        structure = None
        pull, outputs = make_vjp(flat_outputs)((X, layer.params))
        if train:
            layer.state = self.new_state

        def backprop(dY):
            pairs = zip(outputs, structure.match(dY, "dY"), strict=True)
            return map_arrays(np.conj, pull([0 * y if dy is None else np.conj(dy) for y, dy in pairs]))

        return structure.unflatten(outputs), backprop

    def variables(self, layer):
        return layer.params | layer.state

    def assign(self, layer, name, value):
        layer.params = {name: value}

    def step(self, layer, X, dY, lr):
        params = layer.params
        _, grads = self.begin_update(layer, X, True)[1](dY)
        layer.params = {name: params[name] - lr * grads[name] for name in params}
        layer.state = self.new_state

    def second_derivative(self, layer, x, loss):
        first = grad(lambda x: loss(self.predict(layer, x)).sum())
        return grad(lambda x: (first(x) * x).sum())(x)
