"""On JAX, Keras's variables are the arguments of an embedded pure function."""

import contextlib
import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np

import crossgrad as cg
from crossgrad.embedding import Guest, Spec
from crossgrad.keras_support import outside_callers_scopes, variable_name
from crossgrad.plugin import Structure

from .._backend import backend
from .._compat import ObservedVariable, in_stateless_scope, replace_storage, storage_of
from .bridge import Bridge

_OFFSET = ":offset"  # after a weight's name, in the state that an embedded function returns


class _Variable(ObservedVariable):
    """A variable that passes assignments on to the guest.

    Attributes:
        kept: A copy of its value. While `fit` runs, Keras takes the variable's own array and donates it.
    """

    def __init__(self, guest: Guest, name: str, value: jax.Array, spec: Spec, *, trainable: bool) -> None:
        super().__init__(value, trainable=trainable, autocast=False, name=variable_name(name))
        self._guest, self._name_in_model, self._guests_dtype = guest, name, spec.dtype
        self.keep()

    def keep(self) -> None:
        # JAX narrows 64-bit integers, such as a count of batches, and the guest must get them back wide.
        value = storage_of(self)
        is_narrowed = value.dtype != self._guests_dtype
        with backend().eagerly():
            self.kept = np.array(value, self._guests_dtype) if is_narrowed else jnp.copy(value)

    def after_assignment(self) -> None:
        self.keep()
        self._guest.take_assigned({self._name_in_model: self.kept})


class _Store:
    """How the core reads and writes the variables."""

    def read(self, variables: Sequence[_Variable]) -> list[Any]:
        return [variable.kept for variable in variables]

    def write(self, variable: _Variable, value: jax.Array) -> None:
        with backend().eagerly():
            replace_storage(variable, jax.device_put(value, getattr(variable.kept, "sharding", None)))
        variable.keep()


class _Offset(ObservedVariable):
    """What a guest has written to a weight during `fit`, which lets only the optimizer change weights.

    Calls use weight plus offset. When Keras gives the variables their values back, it is added for good.
    """

    def __init__(self, weight: keras.Variable) -> None:
        dtype = keras.backend.result_type(weight.dtype, "float32")
        super().__init__("zeros", weight.shape, dtype, trainable=False, autocast=False, name="offset")
        self._weight = weight

    def after_assignment(self) -> None:
        offset = storage_of(self)
        replace_storage(self, jnp.zeros_like(offset))
        _add_offset(self._weight, offset)


def _add_offset(weight: keras.Variable, offset: jax.Array) -> None:
    weight.assign(weight.value.astype(offset.dtype) + offset)


class _Constraint:
    """The guest's constraint on a weight, as an operation that `jit` can hold."""

    def __init__(self, guest: Guest, name: str) -> None:
        project = cg.wrap(functools.partial(guest.projected, name), framework="numpy", name="constraint")
        self._project = cg.embed(project, "jax", output_shapes=_unchanged)
        self._arguments = guest, name

    def __reduce__(self) -> tuple[Any, ...]:
        return _Constraint, self._arguments

    def __call__(self, weight: Any) -> jax.Array:
        return self._project({}, keras.ops.convert_to_tensor(weight))


def _unchanged(spec: Spec) -> Spec:
    return spec


class JaxBridge(Bridge):
    def __init__(self, guest: Guest) -> None:
        super().__init__(guest)
        # The function holds no variables, so they are linked to the model on their own.
        self._linked = guest
        self._offsets: dict[str, _Offset] = {}
        weights, state = guest.variables()
        specs = operator.or_(*guest.specs())
        held, frozen = guest.held(state=True), guest.frozen
        self.weights, self.state = {}, {}
        for name, value in (weights | state).items():
            variable = held.get(name)
            if variable is None:
                trains = name in weights and name not in frozen
                variable = _Variable(guest, name, value, specs[name], trainable=trains)
                if name in guest.constrained:
                    variable.constraint = _Constraint(guest, name)
            (self.weights if name in weights else self.state)[name] = variable

    def link(self, layer: keras.Layer) -> None:
        self._linked.link(layer, _Store(), self.weights | self.state)

    def expect_calls(self, specs: Sequence[Spec], structure: Structure) -> None:
        with contextlib.suppress(cg.CrossgradError):  # the guest may never be trained on such inputs
            for name in self.guest.probe(specs, structure, train=True).written:
                if name not in self._offsets:
                    with outside_callers_scopes(keras, None), backend().eagerly():
                        self._offsets[name] = _Offset(self.weights[name])

    def hidden_variables(self) -> list[keras.Variable]:
        return list(self._offsets.values())

    def call(
        self, layer: keras.Layer, args: Sequence[Any], kwargs: Mapping[str, Any], *, train: bool
    ) -> tuple[Any, list[Any]]:
        weights = {name: variable.value for name, variable in self.weights.items()}
        state = {name: variable.value for name, variable in self.state.items()}
        state |= {name + _OFFSET: variable.value for name, variable in self._offsets.items()}
        if train:
            output, state = self.embedded.train(weights, state, layer.seed_generator.next(), *args, **kwargs)
            for name, variable in self.state.items():
                variable.assign(state[name])
            for name in self.weights:
                if name + _OFFSET in state:
                    self._keep_write(name, state[name + _OFFSET], args, kwargs)
        else:
            output = self.embedded(weights | state, *args, **kwargs)
        return (output, []) if self.guest.add_losses else output

    def _keep_write(
        self, name: str, offset: jax.Array, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        if not in_stateless_scope():
            _add_offset(self.weights[name], offset)
        elif name in self._offsets:
            self._offsets[name].assign(offset)
        # A weight with a constraint has an offset even if the guest writes nothing to it.
        elif name not in self.guest.constrained or name in self._written_by(args, kwargs):
            raise cg.NotSupportedError(
                f"the embedded {self.guest.name!r} writes to its weight {name!r}, and this stateless call "
                "has no variable to carry that. Call the model on a keras.Input first."
            )

    def _written_by(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[str, ...]:
        arrays, structure = self.guest.flatten(args, kwargs)
        return self.guest.probe([Spec(x.shape, x.dtype) for x in arrays], structure, train=True).written
