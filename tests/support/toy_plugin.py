"""A small NumPy framework, and a plugin for it with a fault that can be switched on."""

import numpy as np

from crossgrad.plugin import ONE_ARRAY, AdamRule, Handle, Plugin, Variables, hookimpl

plugin = Plugin(module="numpy", hooks=(__name__,))
fault = None
settings = {"training": False}
rng = np.random.default_rng(0)


class Dense:
    def __init__(self, weight, bias):
        self.params, self.state = {"weight": weight, "bias": bias}, {}

    def __call__(self, x):
        weight = self.params["weight"]
        y = np.tanh(x @ weight + self.params["bias"])
        if fault == "aliased output":
            buffer = vars(self).setdefault(f"buffer {y.shape}", y)
            buffer[...] = y
            y = buffer

        def gradient(dy):
            inner = dy * (1 - y * y)
            return inner @ weight.T, {"weight": x.T @ inner, "bias": inner.sum(0)}

        return y, gradient


class Dropout:
    def __init__(self):
        self.params, self.state = {}, {}

    def __call__(self, x):
        mask = (rng.random(x.shape) > 0.5).astype("f") * 2 if settings["training"] else 1
        return x * mask, lambda dy: (dy * mask, {})


class BatchNorm:
    def __init__(self, width):
        self.params, self.state = {}, {"mean": np.zeros(width, "f")}

    def __call__(self, x):
        if not settings["training"]:
            return x - self.state["mean"], lambda dy: (dy, {})
        self.state["mean"] = 0.9 * self.state["mean"] + 0.1 * x.mean(0)
        y = (x - x.mean(0)) / x.std(0)
        return y, lambda dy: ((dy - dy.mean(0) - y * (dy * y).mean(0)) / x.std(0), {})


@hookimpl
def adapt(native):
    return Handle(native)


@hookimpl
def forward(handle, inputs, train):
    before, settings["training"] = settings["training"], train
    try:
        y, gradient = handle.native(*inputs)
    finally:
        if fault != "leaked mode":
            settings["training"] = before
    return [y], ONE_ARRAY, (gradient, inputs, train)


@hookimpl
def backward(handle, residuals, grads):
    if fault == "second forward pass":
        residuals = forward(handle, *residuals[1:])[2]
    if grads[0] is None:
        return [None], {}
    input_grad, weight_grads = residuals[0](grads[0])
    return [input_grad], weight_grads


@hookimpl
def get_variables(handle):
    return Variables(handle.native.params, {} if fault == "lost running mean" else handle.native.state)


@hookimpl
def set_variables(handle, values):
    for name, value in values.items():
        (handle.native.params if name in handle.native.params else handle.native.state)[name] = value
    return True


@hookimpl
def create_optimizer(handle, rule, names, slots):
    if fault != "wrong epsilon" or not isinstance(rule, AdamRule):
        return None

    def stepper(grads, step):
        misplaced = AdamRule(rule.beta1, rule.beta2, rule.eps / step.bias2**0.5)  # where Keras adds it
        for name, grad, kept in zip(names, grads, slots, strict=True):
            params = handle.native.params
            params[name], arrays = misplaced.apply(params[name], grad, list(kept.arrays.values()), step)
            kept.arrays.update(zip(rule.slot_names, arrays, strict=True))

    return stepper
