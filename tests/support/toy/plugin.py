"""A right plugin for the toy framework, with every hook that the kit checks. `faults` edits this text."""

import contextlib
import json
import zipfile
from copy import deepcopy
from typing import NamedTuple

import numpy as np

import crossgrad as cg
from crossgrad.graph import Drawn
from crossgrad.plugin import (
    FunctionParams,
    FunctionState,
    Handle,
    Outcome,
    Placement,
    Plugin,
    Shapes,
    Spec,
    Transforms,
    Variables,
    Widths,
    counts_now,
    flatten,
    hookimpl,
    numpy_dtype,
    overlay,
)
from support.toy import nn
from support.toy.autodiff import SparseTensor, Tensor, gradients

plugin = Plugin(
    module="support.toy.nn",
    hooks=(__name__,),
    array_types=("support.toy.autodiff.Tensor",),
    model_types=("support.toy.nn.Module",),
    mixed_precision=True,
)


# Arrays.


@hookimpl
def convert_outputs(arrays):
    if any(isinstance(array, SparseTensor) for array in arrays):
        raise cg.ConversionError("a sparse tensor has no dense buffer")
    return [array.data for array in arrays]


@hookimpl
def convert_inputs(arrays):
    if any(array.dtype == np.int8 for array in arrays):
        raise cg.ConversionError("toy has no int8")
    return [Tensor(array) for array in arrays]


# Handles and their variables.


class Function(nn.Module):
    def __init__(self, function, params, state):
        self.function = function
        self.weights = None if params is None else FunctionParams(params, "toy", nn.Variable)
        self.state = None if state is None else FunctionState(state, "toy")
        self.named = dict(self.weights.arrays) if self.weights else {}
        for name, array in self.state.arrays.items() if self.state else ():
            self.named[name] = nn.Variable(array, is_weight=False)
        for name in self.weights.frozen if self.weights else ():
            self.named[name].trainable = False

    def variables(self):
        return self.named.items()

    def tree(self, part):
        return part and part.tree({name: variable.value for name, variable in self.named.items()})

    def __call__(self, *args, **kwargs):
        if self.state is None:
            return self.function(*[self.tree(self.weights)] * bool(self.weights), *args, **kwargs)
        result = self.function(self.tree(self.weights), self.tree(self.state), *args, **kwargs)
        output, new_state = self.state.split(result, lambda array: True)
        for name in new_state if self.training else ():
            self.named[name].value = Tensor(new_state[name].data)
        return output


class ToyHandle(Handle):
    device = "cpu"

    def __init__(self, native, module):
        self.native, self.module = native, module
        self.is_function = isinstance(module, Function)

    @property
    def params(self):
        return self.module.tree(self.module.weights) if self.is_function else None

    @property
    def function_state(self):
        return self.module.tree(self.module.state) if self.is_function else None

    def first_names(self):
        names = {}
        for name, variable in self.module.variables():
            names.setdefault(variable, name)
        return names

    @property
    def named(self):
        return {name: variable for variable, name in self.first_names().items()}


@hookimpl
def adapt(native, params):
    if isinstance(native, nn.Module):
        return ToyHandle(native, native)
    return ToyHandle(native, Function(native, params, None)) if callable(native) else None


@hookimpl
def adapt_with_state(native, params, state):
    return ToyHandle(native, Function(native, params, state))


@hookimpl
def get_variables(handle):
    built = {name: variable for name, variable in handle.named.items() if variable.value is not None}
    owners = {name: variable for name, variable in built.items() if variable.is_weight}
    first = handle.first_names()
    return Variables(
        params={name: variable.value for name, variable in owners.items()},
        state={name: variable.value for name, variable in built.items() if not variable.is_weight},
        frozen=[name for name, variable in owners.items() if not variable.trainable],
        owners=owners,
        aliases={name: first[each] for name, each in handle.module.variables() if name != first[each]},
        built=len(built) == len(first),
    )


@hookimpl
def set_variables(handle, values):
    for name, value in values.items():
        handle.named[name].value = value
    return True


@hookimpl
def swap_variables(handle, values):
    before = {name: handle.named[name].value for name in values}
    for name in values:
        handle.named[name].value = values[name]
    return before


@hookimpl
def constrain(handle, names):
    constrained = [name for name in names if handle.named[name].is_non_negative]
    return {name: Tensor(np.maximum(handle.named[name].value.data, 0)) for name in constrained}


@hookimpl
def get_widths(handle):
    if isinstance(handle.module, nn.Dense) and handle.module.weight.value is not None:
        return Widths(*handle.module.weight.value.shape)
    return None


@hookimpl
def initialize(handle, inputs):
    if inputs and isinstance(handle.module, nn.Dense):
        handle.module.build(inputs[0].shape[-1])
    return True


@hookimpl
def resize(handle, side, width):
    if not isinstance(handle.module, nn.Dense):
        raise cg.NotSupportedError("only a Dense can be resized")
    weight, bias = handle.module.weight, handle.module.bias
    n_in, n_out = weight.value.shape
    n_in, n_out = (width, n_out) if side == "input" else (n_in, width)
    for variable, shape in ((weight, (n_in, n_out)), (bias, (n_out,))):
        variable.value = Tensor(overlay(variable.value.data, np.full(shape, 0.1, "f")))
    return True


@hookimpl
def demo_stage(n_in, n_out):
    return nn.Dense(np.ones((n_in, n_out), "f"), np.zeros(n_out, "f"))


# Devices. The GPU is only a name: it shows that a move is reported and keeps the values.


@hookimpl
def list_devices():
    return ["cpu", "gpu:0"]


@hookimpl
def to_device(handle, device):
    handle.device = device
    return True


@hookimpl
def full_precision():
    return contextlib.nullcontext()


@hookimpl
def get_placement(handle):
    dtypes = [weight.dtype for weight in get_variables(handle).params.values() if weight.dtype.kind == "f"]
    return Placement(handle.device, tuple(dict.fromkeys(dtypes)))


# Passes.


class Residuals(NamedTuple):
    outputs: list
    inputs: list  # None for each that is not wanted
    weights: dict
    loss: Tensor | None
    is_reusable = True


@contextlib.contextmanager
def in_mode(module, train, precision):
    flags, precision_before = {part: part.training for part in module.modules()}, nn.settings.precision
    for part in flags:
        part.training = train
    nn.settings.precision = precision and numpy_dtype(precision)
    try:
        yield
    finally:
        nn.settings.precision = precision_before
        for part, flag in flags.items():
            part.training = flag


def run(handle, inputs, structure, train, precision):
    args, kwargs = structure.unflatten(inputs)
    with in_mode(handle.module, train, precision):
        outputs, nesting = flatten(handle.module(*args, **kwargs))
    return [y.astype("f") if precision and y.dtype == numpy_dtype(precision) else y for y in outputs], nesting


def penalty(handle):
    variables = [each for each in handle.named.values() if each.has_penalty and counts_now(each)]
    losses = [(each.value**2).sum_to(()) for each in variables]
    return sum(losses[1:], losses[0]) if losses else None


@hookimpl
def forward(handle, inputs, structure, train, wanted, precision):
    initialize(handle, inputs)
    trained = {name: each.value for name, each in handle.named.items() if each.is_weight and each.trainable}
    outputs, nesting = run(handle, inputs, structure, train, precision)
    if wanted is None:
        return outputs, nesting, None
    sources = [x if is_wanted else None for x, is_wanted in zip(inputs, wanted.inputs, strict=True)]
    return outputs, nesting, Residuals(outputs, sources, trained if wanted.weights else {}, penalty(handle))


@hookimpl
def own_loss(residuals):
    return residuals.loss


@hookimpl
def backward(handle, residuals, grads, loss_scale, inputs_only):
    outputs, inputs, weights, loss = residuals
    seeded = [(y, dy.conj()) for y, dy in zip(outputs, grads, strict=True) if dy is not None]
    if loss is not None:
        seeded.append((loss, Tensor(np.float32(loss_scale))))
    if inputs_only:
        weights = {}
    found = [grad and Tensor(grad.data.conj()) for grad in gradients(seeded, [*inputs, *weights.values()])]
    input_grads, weight_grads = found[: len(inputs)], dict(zip(weights, found[len(inputs) :], strict=True))
    return input_grads, {name: grad for name, grad in weight_grads.items() if grad is not None}


@hookimpl
def trace_shapes(handle, inputs, structure, train, precision):
    ones = [Tensor(np.ones(spec.shape, spec.dtype)) for spec in inputs]
    outputs, nesting = run(handle, ones, structure, False, precision)
    return Shapes([Spec(y.shape, y.dtype) for y in outputs], nesting)


class ToyTransforms(Transforms):
    def vjp(self, function, primals):
        watched = [x.alias() for x in primals]
        results, extras = function(watched)
        return results, lambda grads: gradients(zip(results, grads, strict=True), watched), extras

    def vmap(self, function, arrays):
        examples = [function([x[row] for x in arrays]) for row in range(arrays[0].shape[0])]
        return tuple(
            [Tensor(np.stack([y.data for y in column])) for column in zip(*part, strict=True)]
            for part in zip(*examples, strict=True)
        )

    def zeros_like(self, array):
        return Tensor(np.zeros_like(array.data))


@hookimpl
def derive(handle, derivative, arrays, structure, train, precision):
    state, draws, new_states = get_variables(handle).state, get_random_state(), set()

    def run_on(inputs, variables):
        # `vmap` loops, so each example starts afresh.
        set_variables(handle, state)
        set_random_state(draws)
        own = swap_variables(handle, variables)
        try:
            return Outcome(*run(handle, inputs, structure, train, precision))
        finally:
            new_states.add(b"".join(x.data.tobytes() for x in get_variables(handle).state.values()))
            swap_variables(handle, own)

    answer = derivative.apply(run_on, ToyTransforms(), arrays)
    if not derivative.order and len(new_states) > 1:
        raise cg.NotSupportedError("the examples move the state apart")
    return answer


# Optimizers.


@hookimpl
def create_optimizer(handle, rule, names, slots):
    def stepper(grads, step):
        for index, (name, kept) in enumerate(zip(names, slots, strict=True)):
            variable, grad = handle.named[name], grads[index].data if grads else None
            old = [kept.arrays[slot].data for slot in rule.slot_names]
            weight, new = rule.apply(variable.value.data, grad, old, step)
            variable.value = Tensor(np.asarray(weight, variable.value.dtype))
            kept.arrays.update(zip(rule.slot_names, map(Tensor, new), strict=True))

    return stepper


@hookimpl
def gradient_norm(arrays):
    return float(np.sqrt(sum(np.sum(np.abs(array.data).astype(float) ** 2) for array in arrays)))


class OwnOptimizer:
    def __init__(self, handle, optimizer):
        self.handle, self.optimizer = handle, optimizer

    def step(self, grads):
        self.optimizer.count += 1
        for name, grad in grads.items():
            variable = self.handle.named[name]
            variable.value = Tensor(variable.value.data - 0.1 * self.optimizer.direction(name, grad.data))

    def get_state(self):
        slots = {f"{name}/{slot}": array for (name, slot), array in self.optimizer.slots.items()}
        return slots | {"count": np.array(self.optimizer.count)}

    def set_state(self, state):
        slots = {tuple(key.split("/")): np.array(array) for key, array in state.items() if key != "count"}
        if any(slot not in self.optimizer.slot_names for _, slot in slots):
            raise cg.CheckpointError("this is the state of another kind of optimizer")
        self.optimizer.slots = slots
        self.optimizer.count = int(state["count"])


@hookimpl
def adapt_optimizer(handle, optimizer):
    return OwnOptimizer(handle, optimizer)


# Files and copies.


@hookimpl
def serialize(handle):
    return {name: variable.value for name, variable in handle.named.items()}


@hookimpl
def deserialize(handle, arrays):
    return set_variables(handle, arrays)


@hookimpl
def write_native(handle, path):
    with path.open("wb") as file:
        np.savez(file, **{name: each.value.data for name, each in handle.named.items()})
    return True


@hookimpl
def read_native(handle, path):
    if not zipfile.is_zipfile(path):
        return None
    with np.load(path) as file:
        return dict(file)


@hookimpl
def copy(handle, memo):
    module = deepcopy(handle.module, memo)
    return ToyHandle(handle.native if handle.is_function else module, module)


# Random draws.


@hookimpl
def seed(value):
    nn.generator.bit_generator.state = np.random.PCG64(value).state
    return True


@hookimpl
def reseed(value):
    return seed(value)


@hookimpl
def get_random_state():
    text = json.dumps(nn.generator.bit_generator.state).ljust(256)
    return {"generator": np.frombuffer(text.encode(), np.uint8)}


@hookimpl
def set_random_state(state):
    nn.generator.bit_generator.state = json.loads(state["generator"].tobytes())
    return True


@hookimpl
def fix_draws():
    @contextlib.contextmanager
    def fixed():
        drawn = Drawn()
        nn.settings.on_draw = lambda size: setattr(drawn, "count", drawn.count + size)
        try:
            yield drawn
        finally:
            nn.settings.on_draw = None

    return fixed()
