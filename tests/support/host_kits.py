"""The parts of `HostKit` that several of our hosts share."""

import numpy as np

from crossgrad.plugin import flatten, is_differentiable, map_arrays, to_numpy
from crossgrad.testing import HostKit
from support.host_users import USERS


def with_gradients(Y, dY):
    """Return the outputs that `dY` has a gradient for, and those gradients."""
    outputs, structure = flatten(Y)
    pairs = [(y, dy) for y, dy in zip(outputs, structure.match(dY, "dY"), strict=True) if dy is not None]
    return [y for y, _ in pairs], [dy for _, dy in pairs]


class UserKit(HostKit):
    """Steps and files as `USERS` has them."""

    def step(self, layer, X, dY, lr):
        USERS[self.framework](layer).step(to_numpy(X), to_numpy(dY), lr, train=True)

    def save_and_load(self, source, target, folder):
        USERS[self.framework](source).save(folder, 0)
        USERS[self.framework](target).load(folder, 0)


class TorchAutodiff(HostKit):
    """Gradients by torch. A subclass has `call(layer, X, train)` and `weights(layer)`."""

    def begin_update(self, layer, X, train):
        import torch

        inputs, structure = flatten(X)
        traced = [x.requires_grad_() for x in inputs if is_differentiable(to_numpy(x).dtype)]
        weights = {name: weight for name, weight in self.weights(layer).items() if weight.requires_grad}
        Y = self.call(layer, X, train)
        Y = Y if self.add_losses else (Y, layer.losses)

        def backprop(dY):
            outputs, grads = with_gradients(Y, dY)
            sources = [*traced, *weights.values()]
            found = iter(torch.autograd.grad(outputs, sources, grads, retain_graph=True, allow_unused=True))
            dX = structure.unflatten([next(found) if x.requires_grad else None for x in inputs])
            return dX, dict(zip(weights, found, strict=True))

        return Y, backprop

    def second_derivative(self, layer, x, loss):
        import torch

        x.requires_grad_()
        (first,) = torch.autograd.grad(loss(self.call(layer, x, False)).sum(), x, create_graph=True)
        return torch.autograd.grad((first * x).sum(), x)[0]

    def draw(self):
        import torch

        return torch.rand(3)


class JaxAutodiff(HostKit):
    """Gradients by JAX.

    A subclass has `weights_and_state(layer)`, `keep_state(layer, state)`, and
    `pure_call(layer, weights, state, X, train)`, which gives the output and the new state.
    """

    def run(self, function):
        return function

    def begin_update(self, layer, X, train):
        import jax

        weights, state = self.weights_and_state(layer)
        call = self.run(lambda weights, X, state: self.pure_call(layer, weights, state, X, train))
        Y, pull, new_state = jax.vjp(lambda weights, X: call(weights, X, state), weights, X, has_aux=True)
        self.keep_state(layer, new_state)
        outputs, structure = flatten(Y)

        def cotangent(y, dy):
            if not is_differentiable(y.dtype):
                return np.zeros(y.shape, jax.dtypes.float0)
            return jax.numpy.zeros_like(y) if dy is None else dy.conj()

        def backprop(dY):
            grads, dX = pull(structure.unflatten(list(map(cotangent, outputs, structure.match(dY, "dY")))))
            return map_arrays(
                lambda grad: None if grad.dtype == jax.dtypes.float0 else grad.conj(), (dX, grads)
            )

        return Y, backprop

    def second_derivative(self, layer, x, loss):
        import jax

        weights, state = self.weights_and_state(layer)
        first = jax.grad(lambda x: loss(self.pure_call(layer, weights, state, x, False)[0]).sum())
        return self.run(jax.grad(lambda x: (first(x) * x).sum()))(x)


class KerasKit(HostKit):
    """What a Keras layer's user does in the same words on every back end."""

    def predict(self, layer, /, *args, **kwargs):
        return layer(*args, **kwargs)

    def variables(self, layer):
        return {name: variable.numpy() for name, variable in layer.named_variables.items()}

    def assign(self, layer, name, value):
        layer.named_variables[name].assign(value)

    def step(self, layer, X, dY, lr):
        import keras

        grads = self.begin_update(layer, X, True)[1](dY)[1]
        trained = [name for name, grad in grads.items() if grad is not None]
        variables = [layer.named_variables[name] for name in trained]
        keras.optimizers.SGD(lr).apply([grads[name] for name in trained], variables)

    def seed(self, value):
        import keras

        keras.utils.set_random_seed(value)

    def save_and_load(self, source, target, folder):
        from support.released import keras_around

        keras_around(source).save_weights(folder / "layer.weights.h5")
        keras_around(target).load_weights(folder / "layer.weights.h5")
