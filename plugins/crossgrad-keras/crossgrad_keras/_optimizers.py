"""Steps a model's variables: with the back end's steppers and optimizers, or with one of Keras's."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras

from crossgrad.keras_support import build_optimizer, loss_scaler_refusal, restore_optimizer
from crossgrad.plugin import (
    AverageRule,
    NativeOptimizer,
    NDArray,
    Rule,
    Slots,
    Step,
    Stepper,
    hookimpl,
    is_float,
    numpy_dtype,
)

from ._backend import HOOKS, NAME, backend
from ._compat import state_of
from ._handle import KerasHandle, constrain, storages


class _Weights:
    """Some of a model's weights as those of a function, which the back end's plugin can step."""

    def __init__(self, handle: KerasHandle, variables: Mapping[str, keras.Variable]) -> None:
        self._handle = handle
        self._variables = variables
        function = HOOKS.adapt(lambda weights: None, storages(self._variables), False)
        assert function is not None
        self.function = function

    @contextlib.contextmanager
    def stepping(self, names: Sequence[str]) -> Iterator[None]:
        """Afterwards the named variables have the function's new values, within their constraints."""
        backend().lend(self.function, self._variables)
        yield
        backend().take_back(self.function, {name: self._variables[name] for name in names})
        if constrained := constrain(self._handle, names):
            self._handle.write(constrained, in_place=True)


@hookimpl
def create_optimizer(
    handle: KerasHandle, rule: Rule, names: Sequence[str], slots: Sequence[Slots]
) -> Stepper:
    params = handle.parts().params
    weights = _Weights(handle, {name: params[name] for name in names})
    backends_stepper = HOOKS.create_optimizer(weights.function, rule, names, slots)
    moved = () if isinstance(rule, AverageRule) else names

    def stepper(grads: Sequence[Any], step: Step) -> None:
        with weights.stepping(moved):
            backends_stepper(grads, step)

    return stepper


@hookimpl
def gradient_norm(arrays: Sequence[Any]) -> float:
    return HOOKS.gradient_norm(arrays)


class _KerasOptimizer:
    def __init__(self, handle: KerasHandle, optimizer: keras.Optimizer) -> None:
        self._handle = handle
        self._optimizer = optimizer
        # Frozen weights are included, because a Keras optimizer cannot take on a weight once it is built.
        params = handle.parts().params
        self._weights = {name: each for name, each in params.items() if is_float(numpy_dtype(each.dtype))}
        with handle.running():
            self._state = build_optimizer(optimizer, self._weights, is_built=optimizer.built)

    def step(self, grads: Mapping[str, Any]) -> None:
        # Some optimizers on torch write to the gradients.
        copies = list(map(backend().snapshot, grads.values()))
        with self._handle.running():
            self._optimizer.apply(copies, [self._weights[name] for name in grads])

    def get_state(self) -> dict[str, keras.Variable]:
        return self._state

    def set_state(self, state: Mapping[str, NDArray]) -> None:
        with self._handle.running():
            restore_optimizer(self._optimizer, self._state, state)


class _BackendsOptimizer:
    """An optimizer of torch's, or an optax transformation."""

    def __init__(self, handle: KerasHandle, optimizer: Any) -> None:
        parts = handle.parts()
        variables = parts.params
        if NAME == "torch":  # there `native.parameters()` lists every variable, random state too
            variables = parts.found | {name: state_of(each) for name, each in parts.generators.items()}
        self._weights = _Weights(handle, variables)
        self._optimizer = HOOKS.adapt_optimizer(self._weights.function, optimizer)

    def step(self, grads: Mapping[str, Any]) -> None:
        with self._weights.stepping(list(grads)):
            self._optimizer.step(grads)

    def get_state(self) -> Mapping[str, Any]:
        return self._optimizer.get_state()

    def set_state(self, state: Mapping[str, NDArray]) -> None:
        self._optimizer.set_state(state)


@hookimpl
def adapt_optimizer(handle: KerasHandle, optimizer: Any) -> NativeOptimizer:
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        raise loss_scaler_refusal()
    if isinstance(optimizer, keras.Optimizer):
        return _KerasOptimizer(handle, optimizer)
    return _BackendsOptimizer(handle, optimizer)
