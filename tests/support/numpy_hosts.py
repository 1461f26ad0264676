"""Two small correct hosts on plain NumPy, one of each ready-made kind, and their `HostKit`s.

NumPy has no autodiff, so a layer's `apply` puts the call on a tape, from which `begin_update` takes it.
"""

import dataclasses
import pickle

import numpy as np

import crossgrad as cg
from crossgrad.embedding import Guest, MutableLayer, PureLayer
from crossgrad.testing import HostKit, PureHostKit

tape = []


@dataclasses.dataclass(eq=False)
class Variable:
    array: np.ndarray
    trainable: bool


class Store:
    def read(self, variables):
        return [variable.array for variable in variables]

    def write(self, variable, value):
        variable.array[...] = value


class Generator:
    position = 0

    def next_seed(self):
        return Generator.position

    def use_up_seed(self):
        Generator.position += 1


def run_on_tape(call):
    operands = [x.array if isinstance(x, Variable) else x for x in call.operands]
    tape[:] = [call]
    return call.forward(operands, [getattr(x, "trainable", True) for x in call.operands])


def backprop_of(call):
    def backprop(dY):
        grads = call.backward(call.match(dY))
        of_weights = dict(zip(call.names, grads[call.input_count :], strict=True))
        return call.structure.mirror(grads[: call.input_count]), of_weights

    return backprop


class Mutable(MutableLayer):
    def make_variable(self, value, *, trainable):
        return Variable(value, trainable)

    def apply(self, call):
        return run_on_tape(call)


class Pure(PureLayer):
    def apply(self, call):
        return run_on_tape(call)


class NumpyKit(HostKit):
    framework = "numpy"

    def second_derivative(self, layer, x, loss):
        """For a linear guest and a quadratic loss, that is the gradient at `2 * x`."""
        if layer.model.framework != "numpy":
            raise cg.NotSupportedError("only a built-in layer has a second derivative")
        return self.gradient(layer, 2 * x, loss)

    def gradient(self, layer, x, loss):
        y, backprop = self.begin_update(layer, x, False)
        return backprop((loss(y + 1) - loss(y - 1)) / 2)[0]


class MutableKit(NumpyKit):
    lacks = ("pure_calls",)

    def embed(self, model, **options):
        return Mutable(Guest(model, "numpy", **options), Store(), Generator())

    def predict(self, layer, /, *args, **kwargs):
        return layer.call(args, kwargs, train=False)

    def begin_update(self, layer, X, train):
        Y = layer.call((X,), {}, train=train)
        return (Y if self.add_losses else (Y, layer.losses)), backprop_of(tape.pop())

    def variables(self, layer):
        return {name: variable.array for name, variable in (layer.weights | layer.state).items()}

    def assign(self, layer, name, value):
        self.variables(layer)[name][...] = value

    def step(self, layer, X, dY, lr):
        _, grads = self.begin_update(layer, X, True)[1](dY)
        stepped = [name for name, grad in grads.items() if grad is not None]
        for name in stepped:
            layer.weights[name].array -= lr * grads[name]
        layer.after_step(stepped)

    def seed(self, value):
        Generator.position = 1000 * value

    def draw(self):
        return np.array(Generator.position)

    def save_and_load(self, source, target, folder):
        source.sync()
        (folder / "variables").write_bytes(pickle.dumps(self.variables(source)))
        target.sync()
        for name, value in pickle.loads((folder / "variables").read_bytes()).items():
            self.assign(target, name, value)
        target.sync()


class PureKit(PureHostKit, NumpyKit):
    lacks = ("files", "generator")

    def embed(self, model, **options):
        return Pure(Guest(model, "numpy", **options))

    def begin_update(self, layer, X, train):
        return self.call(layer, layer.params, X, train), backprop_of(tape.pop())
