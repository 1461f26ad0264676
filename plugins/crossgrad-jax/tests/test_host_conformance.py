import jax
import pytest
from support.host_kits import JaxAutodiff

import crossgrad as cg
from crossgrad.testing import HostConformance, PureHostKit


class TestJaxHost(JaxAutodiff, PureHostKit, HostConformance):
    framework = "jax"
    lacks = ("absent_gradients", "files", "generator")
    refusals = (cg.CrossgradError, jax.errors.JaxRuntimeError)

    @pytest.fixture(autouse=True)
    def float64_where_it_is_checked(self, request):
        """The setting is global, because a guest may run on another thread."""
        jax.config.update("jax_enable_x64", "float64" in request.node.name)
        yield
        jax.config.update("jax_enable_x64", False)

    def next_seed(self):
        return jax.random.key(super().next_seed())

    def predict(self, layer, /, *args, **kwargs):
        return self.run(layer)(layer.params | layer.state, *args, **kwargs)

    def weights_and_state(self, layer):
        return layer.params, (layer.state, self.next_seed())

    def pure_call(self, layer, weights, state, X, train):
        return layer.train(weights, *state, X) if train else (layer(weights | state[0], X), {})

    def keep_state(self, layer, state):
        self.new_state = layer.state = state


class TestJaxHostUnderJit(TestJaxHost):
    def run(self, function):
        return jax.jit(function)
