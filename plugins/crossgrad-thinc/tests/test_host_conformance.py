import numpy as np
from support.host_kits import UserKit

from crossgrad.testing import HostConformance


class TestThincHost(UserKit, HostConformance):
    framework = "thinc"
    lacks = ("several_arguments", "keyword_arguments", "nested_gradients", "pure_calls")

    def predict(self, layer, X):
        return layer.predict(X)

    def begin_update(self, layer, X, train):
        Y, backward = layer(X, is_train=train)

        def backprop(dY):
            if not self.add_losses:
                dY, (layer.loss_weight,) = dY
            dX = backward(dY)
            grads = {name: layer.get_grad(name) for name in layer.grad_names}
            for name, grad in grads.items():
                layer.set_grad(name, np.zeros_like(grad))
            return dX, grads

        return (Y if self.add_losses else (Y, layer.losses)), backprop

    def variables(self, layer):
        return {name: layer.get_param(name) for name in layer.param_names} | layer.shims[0].get_state()

    def assign(self, layer, name, value):
        if name in layer.param_names:
            layer.set_param(name, value)
        else:
            layer.shims[0].set_state({name: value})

    def seed(self, value):
        np.random.seed(value)

    def draw(self):
        return np.random.random(3)
