"""Carries a `torch.autograd.Function` into the graph, with its own backward."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from crossgrad import ShapeError
from crossgrad.graph import Value, lower, op
from crossgrad.plugin import is_float

from .._compat import tracing as compat
from .recorder import Recorder


class _Context(FunctionCtx):
    """What a function's methods get as `ctx`."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.saved_tensors: tuple[Tensor, ...] = ()
        self.without_gradient: tuple[Tensor, ...] = ()

    def save_for_backward(self, *tensors: Tensor) -> None:
        self.saved_tensors = tensors

    def mark_non_differentiable(self, *args: Tensor) -> None:
        self.without_gradient = args


class CustomFunctions:
    """Applies custom functions in a trace."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def apply(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        recorder = self._recorder
        if compat.is_hook_carrier(function):  # The module's hook has been refused.
            return args
        with recorder.unseen():
            has_gradient = [isinstance(x, Tensor) and recorder.tensors.has_gradient(x) for x in args]
        needed = tuple(flag and torch.is_grad_enabled() for flag in has_gradient)
        application = _Application(recorder, function, args, kwargs, needed)
        if function.__name__ == "CheckpointFunction":
            recorder.refuse("reentrant checkpointing hides gradients. Pass use_reentrant=False")
        elif any(needed) and not compat.is_input_saver(function):
            try:
                with recorder.tracer.at(recorder.places.current()):
                    return application.with_own_gradient()
            except (ShapeError, RuntimeError, AttributeError, TypeError) as error:
                reason = str(error).strip().partition("\n")[0]
                recorder.refuse(f"the autograd.Function {function.__name__} cannot be traced: {reason}")
        with torch.no_grad():
            return application.run_forward(args)[0]


class _Application:
    """One call of a custom function."""

    def __init__(
        self,
        recorder: Recorder,
        function: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        needed: tuple[bool, ...],
    ) -> None:
        self._recorder, self._function = recorder, function
        self._args, self._kwargs, self._needed = args, kwargs, needed
        self._positions = [position for position, x in enumerate(args) if isinstance(x, Tensor)]
        self._device = args[self._positions[0]].device if self._positions else torch.device("cpu")

    def run_forward(self, args: Sequence[Any]) -> tuple[Any, _Context]:
        function, context = self._function, _Context(self._needed)
        if function.setup_context is torch.autograd.Function.setup_context:
            return function.forward(context, *args, **self._kwargs), context
        result = function.forward(*args, **self._kwargs)
        function.setup_context(context, tuple(args), result)
        return result, context

    def with_own_gradient(self) -> Any:
        arrays = self._read([self._args[position] for position in self._positions])
        values = iter(lower.custom_gradient(self._forward, self._backward, arrays))
        outputs = []
        for output in _as_tuple(self._result):
            if isinstance(output, Tensor):
                value = next(values)
                has_gradient = not any(output is each for each in self._without_gradient)
                with self._recorder.unseen():
                    value = value if has_gradient else op.stop_gradient(value)
                    output = self._recorder.tensors.new(value, self._device, has_gradient=has_gradient)
            outputs.append(output)
        return tuple(outputs) if isinstance(self._result, tuple) else outputs[0]

    def _forward(self, *arrays: Value) -> list[Value]:
        with self._own_scope(arrays) as args, torch.no_grad():
            self._result, context = self.run_forward(args)
            self._without_gradient = context.without_gradient
            return self._read([y for y in _as_tuple(self._result) if isinstance(y, Tensor)])

    def _backward(self, arrays: list[Value], grads: list[Value]) -> list[Value | None]:
        # What the forward saves is computed again, and in grad mode, so that second derivatives reach it.
        with self._own_scope(arrays) as args:
            result, context = self.run_forward(args)
            given = iter(self._new(grads))
            output_grads = [next(given) if isinstance(y, Tensor) else None for y in _as_tuple(result)]
            is_vjp = self._function.backward is torch.autograd.Function.backward
            backward = self._function.vjp if is_vjp else self._function.backward
            found = _as_tuple(backward(context, *output_grads))
            return [
                _summed_to(x, self._read([found[position]])[0])
                if self._needed[position] and found[position] is not None
                else None
                for x, position in zip(arrays, self._positions, strict=True)
            ]

    @contextlib.contextmanager
    def _own_scope(self, arrays: Sequence[Value]) -> Iterator[list[Any]]:
        """Yield the arguments, with these values for the tensors. Nothing from outside may be written."""
        tensors, args = self._recorder.tensors, list(self._args)
        outer = tensors.scope
        try:
            tensors.scope = object()
            for position, tensor in zip(self._positions, self._new(arrays), strict=True):
                args[position] = tensor
            tensors.scope = object()
            yield args
        finally:
            tensors.scope = outer

    def _new(self, values: Sequence[Value]) -> list[Tensor]:
        with self._recorder.unseen():
            return [self._recorder.tensors.new(value, self._device) for value in values]

    def _read(self, tensors: Sequence[Tensor]) -> list[Value]:
        with self._recorder.unseen():
            return list(map(self._recorder.tensors.read, tensors))


def _as_tuple(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def _summed_to(x: Value, grad: Value) -> Value:
    """Autograd sums a gradient over the axes along which its input was broadcast."""
    extra = grad.ndim - x.ndim
    axes = [
        axis for axis, n in enumerate(grad.shape) if axis < extra or (x.shape[axis - extra] == 1 and n != 1)
    ]
    return op.sum(grad, axes=axes) if axes and is_float(grad.dtype) else grad
