import numpy as np
from support.host_kits import UserKit, with_gradients

import crossgrad as cg
from crossgrad.plugin import flatten
from crossgrad.testing import HostConformance
from crossgrad_mxnet import import_mxnet

mx = import_mxnet()


class TestGluonHost(UserKit, HostConformance):
    framework = "mxnet"
    lacks = (
        "keyword_arguments",
        "complex",
        "absent_gradients",
        "backward_errors",
        "higher_derivatives",
        "pure_calls",
    )
    refusals = (cg.CrossgradError, mx.MXNetError)

    def array(self, values):
        return super().array(np.atleast_1d(values))

    def parameters(self, layer):
        return {name.removeprefix(layer.prefix): each for name, each in layer.collect_params().items()}

    def predict(self, layer, *args):
        return layer(*args)

    def begin_update(self, layer, X, train):
        inputs, structure = flatten(X)
        for x in inputs:
            x.attach_grad()
        with mx.autograd.record(train_mode=train):
            Y = layer(X)
        Y = Y if self.add_losses else (Y, layer.losses)

        def backprop(dY):
            mx.autograd.backward(*with_gradients(Y, dY), retain_graph=True, train_mode=train)
            self.wait()
            layer._watcher.raise_errors()  # as the trainer's step would
            trained = {name: each for name, each in self.parameters(layer).items() if each.grad_req != "null"}
            grads = {name: each.grad().copy() for name, each in trained.items()}
            return structure.unflatten([x.grad.copy() for x in inputs]), grads

        return Y, backprop

    def variables(self, layer):
        return {name: each.data() for name, each in self.parameters(layer).items()}

    def assign(self, layer, name, value):
        self.parameters(layer)[name].data()[:] = value

    def seed(self, value):
        mx.random.seed(value)

    def draw(self):
        return mx.nd.random.uniform(shape=3)

    def second_derivative(self, layer, x, loss):
        x.attach_grad()
        with mx.autograd.record(train_mode=False):
            (first,) = mx.autograd.grad(loss(layer(x)), [x], create_graph=True)
            total = first * x
        total.backward()
        return x.grad.asnumpy()

    def wait(self):
        mx.nd.waitall()
