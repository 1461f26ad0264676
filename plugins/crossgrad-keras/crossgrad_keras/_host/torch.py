"""On torch, Keras's variables are the very parameters and buffers of an embedded module."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import torch

from crossgrad.embedding import Guest
from crossgrad.keras_support import variable_name
from crossgrad.plugin import convert, to_numpy

from .._compat import ObservedVariable, in_stateless_scope, storage_of
from .bridge import Bridge

# The variable for each parameter, by the parameter's id. Two would make an optimizer step it twice.
_VARIABLES: weakref.WeakValueDictionary[int, "_Variable"] = weakref.WeakValueDictionary()


class _Variable(ObservedVariable):
    def __init__(self, guest: Guest, name: str, parameter: torch.nn.Parameter, position: int) -> None:
        dtype = keras.backend.standardize_dtype(parameter.dtype)
        trainable = parameter.requires_grad
        # Keras lists parameters for torch by their variables' names, which must differ and have no dot.
        label = f"{variable_name(name).replace('.', '_')}_{position}"
        super().__init__(parameter, dtype=dtype, trainable=trainable, autocast=False, name=label)
        self._guest, self._name_in_model = guest, name

    def after_assignment(self) -> None:
        self._guest.take_assigned({self._name_in_model: storage_of(self)})


class _AfterStep:
    """A constraint is the only thing that Keras's optimizers call once they have stepped a weight."""

    def __init__(self, guest: Guest, name: str) -> None:
        self._guest, self._name = guest, name

    def __call__(self, weight: Any) -> torch.Tensor:
        guest, name, value = self._guest, self._name, keras.ops.convert_to_tensor(weight, weight.dtype)
        if isinstance(weight, keras.Variable) and value is storage_of(weight):
            if guest.must_follow_steps:
                guest.sync({name: value})
                guest.constrain([name])
        elif name in guest.constrained:  # a stateless step, which changes neither side
            return convert(guest.projected(name, to_numpy(value)), "torch").to(value)
        return value


class TorchBridge(Bridge):
    def __init__(self, guest: Guest) -> None:
        super().__init__(guest)
        if (device := keras.ops.zeros(()).device).type != "cpu":
            self.embedded.to(device)
        weights, state = self.guest.specs()
        parameters = dict(self.embedded.named_parameters(remove_duplicate=False))
        self.weights = {
            name: self._weight(name, parameters[name], index) for index, name in enumerate(weights)
        }
        buffers = dict(self.embedded.named_buffers(remove_duplicate=False))
        self.state = {}
        for position, name in enumerate(state, len(weights)):
            # Keras keeps all its variables in parameters, so the buffer becomes one, in the same memory.
            parameter = torch.nn.Parameter(buffers[name], requires_grad=False)
            torch.utils.swap_tensors(buffers[name], parameter)  # type: ignore[no-untyped-call]
            self.state[name] = _Variable(self.guest, name, buffers[name], position)

    def _weight(self, name: str, parameter: torch.nn.Parameter, position: int) -> keras.Variable:
        variable = _VARIABLES.get(id(parameter))
        if variable is None:
            variable = _VARIABLES[id(parameter)] = _Variable(self.guest, name, parameter, position)
            variable.constraint = _AfterStep(self.guest, name)
        return variable

    def link(self, layer: keras.Layer) -> None:
        """The module has done that. Keras clears gradients through a list that it makes on first use."""
        layer.torch_params  # noqa: B018

    def call(
        self, layer: keras.Layer, args: Sequence[Any], kwargs: Mapping[str, Any], *, train: bool
    ) -> tuple[Any, list[Any]]:
        module = self.embedded.train(train)
        if in_stateless_scope():
            state = {name: variable.value.clone() for name, variable in self.state.items()}
            values = {name: variable.value for name, variable in self.weights.items()} | state
            output = torch.func.functional_call(module, values, tuple(args), dict(kwargs))
            for name, variable in self.state.items():
                variable.assign(values[name])
        else:
            output = module(*args, **kwargs)
        return output, [] if self.guest.add_losses else module.losses
