"""The toy framework's modules and optimizers."""

import threading

import numpy as np

from .autodiff import Tensor

generator = np.random.default_rng(0)


class Settings(threading.local):
    precision = None
    on_draw = None  # if set, dropout calls it with its size, and keeps everything


settings = Settings()


class Variable:
    def __init__(self, value, *, is_weight=True, has_penalty=False, is_non_negative=False):
        self.value = value if isinstance(value, Tensor | None) else Tensor(value)
        self.is_weight, self.has_penalty, self.is_non_negative = is_weight, has_penalty, is_non_negative
        self.trainable = True


class Module:
    training = True

    def modules(self):
        yield self
        for part in vars(self).values():
            if isinstance(part, Module):
                yield from part.modules()

    def variables(self):
        """Yield each variable with its path. A tied one comes more than once."""
        for name, part in vars(self).items():
            if isinstance(part, Variable):
                yield name, part
            elif isinstance(part, Module):
                yield from ((f"{name}.{path}", variable) for path, variable in part.variables())


class Sequence(Module):
    def __init__(self, first, second):
        self.first, self.second = first, second

    def __call__(self, x):
        return self.second(self.first(x))


class Dense(Module):
    """Without a weight, it makes one at its first call."""

    def __init__(self, weight, bias):
        self.weight, self.bias = Variable(weight), Variable(bias)

    def build(self, n_in):
        if self.weight.value is None:
            self.weight.value = Tensor(generator.normal(0, 0.5, (n_in, *self.bias.value.shape)).astype("f"))

    def __call__(self, x):
        operands = [x, self.weight.value, self.bias.value]
        x, weight, bias = (
            each.astype(settings.precision) if settings.precision else each for each in operands
        )
        y = (x @ weight + bias).tanh()
        return y.astype(settings.precision) if settings.precision else y


class Scale(Module):
    def __init__(self, weight):
        self.weight = weight

    def __call__(self, x):
        return x * self.weight.value


class Embedding(Module):
    def __init__(self, table):
        self.table = Variable(table)

    def __call__(self, ids, mask):
        table = self.table.value
        chosen = Tensor(np.eye(table.shape[0], dtype="f")[ids.data.ravel()] * mask.data.reshape(-1, 1))
        rows = chosen @ table
        return Tensor(
            rows.data.reshape(*ids.shape, -1), [(rows, lambda grad: Tensor(grad.data.reshape(rows.shape)))]
        )


class Dropout(Module):
    def __call__(self, x):
        if not self.training:
            return x
        if settings.on_draw:
            settings.on_draw(x.data.size)
            return x * 2
        return x * ((generator.random(x.shape) < 0.5) * 2)


class BatchNorm(Module):
    def __init__(self, width):
        self.scale = Variable(np.ones(width, "f"))
        self.mean = Variable(np.zeros(width, "f"), is_weight=False)
        self.variance = Variable(np.ones(width, "f"), is_weight=False)

    def __call__(self, x):
        mean, variance = self.mean.value, self.variance.value
        if self.training:
            mean = x.mean_of_rows()
            variance = ((x - mean) ** 2).mean_of_rows()
            for running, batch in ((self.mean, mean), (self.variance, variance)):
                running.value = Tensor((0.9 * running.value.data + 0.1 * batch.data).astype("f"))
        return (x - mean) * (variance + 1e-5) ** -0.5 * self.scale.value


class SGD:
    """Each optimizer keeps its arrays in `slots`, by the weight's name and the slot's."""

    slot_names = ("momentum",)

    def __init__(self):
        self.slots, self.count = {}, 0

    def direction(self, name, grad):
        self.slots[name, "momentum"] = 0.9 * self.slots.get((name, "momentum"), 0) + grad
        return self.slots[name, "momentum"]


class Adam(SGD):
    slot_names = ("mean", "variance")

    def direction(self, name, grad):
        mean = self.slots[name, "mean"] = 0.9 * self.slots.get((name, "mean"), 0) + 0.1 * grad
        variance = self.slots[name, "variance"] = (
            0.99 * self.slots.get((name, "variance"), 0) + 0.01 * grad**2
        )
        return mean / (1 - 0.9**self.count) / (np.sqrt(variance / (1 - 0.99**self.count)) + 1e-8)
