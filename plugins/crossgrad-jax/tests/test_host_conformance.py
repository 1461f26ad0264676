import jax
import pytest
from support.host_kits import JaxAutodiff

import crossgrad as cg
from crossgrad.testing import HostConformance


class TestJaxHost(JaxAutodiff, HostConformance):
    framework = "jax"
    lacks = ("absent_gradients", "files", "generator")
    refusals = (cg.CrossgradError, jax.errors.JaxRuntimeError)
    calls = 0

    @pytest.fixture(autouse=True)
    def float64_where_it_is_checked(self, request):
        """The setting is global, because a guest may run on another thread."""
        jax.config.update("jax_enable_x64", "float64" in request.node.name)
        yield
        jax.config.update("jax_enable_x64", False)

    def seed(self, value):
        self.calls = 1000 * value

    def next_key(self):
        self.calls += 1
        return jax.random.key(self.calls)

    def predict(self, layer, /, *args, **kwargs):
        return self.run(layer)(layer.params | layer.state, *args, **kwargs)

    def weights_and_state(self, layer):
        return layer.params, (layer.state, self.next_key())

    def call(self, layer, weights, state, X, train):
        return layer.train(weights, *state, X) if train else (layer(weights | state[0], X), {})

    def keep_state(self, layer, state):
        self.new_state = layer.state = state

    def train_on(self, layer, params, X):
        return self.run(layer.train)(params, layer.state, self.next_key(), X)[0]

    def variables(self, layer):
        return layer.params | layer.state

    def assign(self, layer, name, value):
        layer.params = {name: value}

    def step(self, layer, X, dY, lr):
        params = layer.params
        _, grads = self.begin_update(layer, X, True)[1](dY)
        layer.params = jax.tree.map(lambda weight, grad: weight - lr * grad, params, grads)
        layer.state = self.new_state


class TestJaxHostUnderJit(TestJaxHost):
    def run(self, function):
        return jax.jit(function)
