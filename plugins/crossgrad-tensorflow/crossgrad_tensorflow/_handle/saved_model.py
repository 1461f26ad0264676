"""Decides which of a loaded SavedModel's functions is the model, and how it is called."""

import inspect
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from crossgrad import ArgumentError, NotSupportedError

from .._compat import loaded

# The parameters that take the mode: Keras's name, and Sonnet's.
MODE_NAMES = ("training", "is_training")
# Keras 2 saves this beside `__call__`. It also returns the activity losses and those of `add_loss`.
_WITH_LOSSES = "call_and_return_all_conditional_losses"


def _signature_of(model: Any) -> Any:
    signatures = dict(vars(model).get("signatures", {}))
    if "serving_default" in signatures:
        return signatures["serving_default"]
    if len(signatures) == 1:
        return next(iter(signatures.values()))
    functions = [f"loaded.{name}" for name, value in vars(model).items() if loaded.is_function(value)]
    functions += [f"loaded.signatures[{name!r}]" for name in signatures]
    advice = "Save it with a tf.function that has an input_signature."
    if functions:
        advice = f"Wrap one of {', '.join(functions)}, with framework='tensorflow'."
    raise ArgumentError(f"this SavedModel has no __call__, no `serve` and no default signature. {advice}")


def _has_traces(function: Any) -> bool:
    return loaded.is_function(function) and bool(loaded.traces_of(function))


def _holds_tensors(argument: Any) -> bool:
    return any(isinstance(leaf, tf.TypeSpec) for leaf in tf.nest.flatten(argument))


def _takes_one_container(call: tuple[Any, Any]) -> bool:
    args, kwargs = call
    with_tensors = list(filter(_holds_tensors, [*args, *kwargs.values()]))
    return len(with_tensors) == 1 and tf.nest.is_nested(with_tensors[0])


class SavedCall:
    """Calls a loaded model, or one of its functions or signatures.

    Attributes:
        function: The model's `__call__`, or else the `serve` of an export, or else its default signature.
        unpacks_inputs: False if a list or a dict of inputs is the function's one argument.
        added_losses: What calls have returned beside their outputs. Empty it before a call.
    """

    def __init__(self, native: Any) -> None:
        self._native = self.function = native
        self._is_whole_model = loaded.is_object(native)
        if self._is_whole_model:
            candidates = [vars(native).get(name) for name in (_WITH_LOSSES, "__call__", "serve")]
            self.function = next(filter(_has_traces, candidates), None) or _signature_of(native)
        self._returns_losses = self.function is vars(native).get(_WITH_LOSSES)
        self.added_losses: list[tf.Tensor] = []
        self._calls = [trace.structured_input_signature for trace in loaded.traces_of(self.function)]
        self.unpacks_inputs = not (self._is_whole_model and any(map(_takes_one_container, self._calls)))

    def penalties(self) -> list[Callable[[], tf.Tensor]]:
        """Return a function for each weight regularizer, as Keras 2 and TensorFlow Hub list them."""
        return list(vars(self._native).get("regularization_losses", ()))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if loaded.is_signature(self.function):
            return self._call_signature(args, kwargs)
        for name in MODE_NAMES:
            self._require_saved_mode(name, kwargs.get(name))
        output = self.function(*args, **kwargs)
        if self._returns_losses:
            output, losses = output
            self.added_losses += losses
        return output

    def _call_signature(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._is_whole_model:
            return self.function(*args, **kwargs)
        names = list(self.function.structured_input_signature[1])
        if len(args) == len(names) == 1 and not kwargs:
            kwargs = {names[0]: args[0]}
        elif args:
            raise ArgumentError(f"its signature takes {names}, in no order. Give a dict with those keys.")
        outputs = self.function(**kwargs)
        # A signature always returns a dict, which the next layer of a chain would not take.
        return next(iter(outputs.values())) if len(outputs) == 1 else outputs

    def _require_saved_mode(self, name: str, training: Any) -> None:
        if not isinstance(training, bool):
            return
        signature = inspect.signature(self.function)
        modes = [signature.bind(*args, **kwargs).arguments.get(name) for args, kwargs in self._calls]
        if all(isinstance(mode, bool) and mode != training for mode in modes):
            raise NotSupportedError(
                f"it was saved only for {name}={not training}. Save it with a trace of each mode, or run "
                f"it in that mode by passing cg.ArgsKwargs((X,), {{{name!r}: {not training}}})."
            )
