"""Keeps a model from computing with the None that `x.shape` has for a free axis.

Code such as `if x.shape[0] == 2` or `y[: x.shape[1]]` would run without an error, and wrongly. So the model's
own code gets an object in place of None, which it may unpack and ignore, but not use.
"""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NoReturn

import tensorflow as tf

from crossgrad import NotSupportedError
from crossgrad.graph import Tracer

from .._compat.interception import DISPATCHER, intercepting, intercepting_functions, without_traces

_CAUSE = "it uses a length from x.shape that TensorFlow does not know while tracing. Use tf.shape(x)"
# These know what None means.
_LIBRARIES = {"tensorflow", "keras", "tf_keras", "crossgrad", "crossgrad_tensorflow", "optree", "tree"}
# These only pass a call on.
_FORWARDERS = ("tensorflow.python.autograph.", DISPATCHER.__name__, __name__)

_USES = (
    "__add__", "__bool__", "__eq__", "__float__", "__floordiv__", "__format__", "__ge__", "__gt__",
    "__hash__", "__index__", "__le__", "__lt__", "__mod__", "__mul__", "__ne__", "__neg__", "__pow__",
    "__radd__", "__rfloordiv__", "__rmod__", "__rmul__", "__rpow__", "__rsub__", "__rtruediv__", "__sub__",
    "__truediv__",
)  # fmt: skip


class _FreeLength:
    """A length that raises when it is used. It tells the tracer too, since the model may catch the error."""

    def __init__(self, tracer: Tracer, place: str) -> None:
        self._tracer, self._place = tracer, place

    def __repr__(self) -> str:
        return "<a free length from x.shape>"

    def refuse(self, *operands: Any) -> NoReturn:
        self._tracer.refuse(_CAUSE, self._place)
        raise NotSupportedError(_CAUSE)


for _name in _USES:
    setattr(_FreeLength, _name, _FreeLength.refuse)


def models_line(skipping: str = __name__) -> str | None:
    """Return the line that has called into the module `skipping`, or None if it is a framework's."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith((*_FORWARDERS, skipping)):
        frame = frame.f_back
    if frame is None:
        return None
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    if package in _LIBRARIES or package in sys.stdlib_module_names:
        return None
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


class _Guard:
    """The handlers for `tf.TensorShape`'s methods and for calls of a `tf.function`."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._is_on = True

    def _free_length(self) -> _FreeLength | None:
        line = models_line() if self._is_on else None
        return None if line is None else _FreeLength(self._tracer, line)

    @contextlib.contextmanager
    def _switched_off(self) -> Iterator[None]:
        was_on, self._is_on = self._is_on, False
        try:
            yield
        finally:
            self._is_on = was_on

    def one(self, original: Callable[..., Any], shape: tf.TensorShape, *args: Any) -> Any:
        length = original(shape, *args)
        return self._free_length() if length is None else length

    def listed(self, original: Callable[..., Any], shape: tf.TensorShape) -> list[Any]:
        lengths = list(original(shape))
        if None not in lengths:
            return lengths
        free = self._free_length()
        return [free if length is None else length for length in lengths]

    def iterated(self, original: Callable[..., Any], shape: tf.TensorShape) -> Iterator[Any]:
        return iter(self.listed(original, shape))

    def compared(self, original: Callable[..., Any], shape: tf.TensorShape, other: Any) -> Any:
        if (free := self._free_length()) is not None:
            for each in (shape, other):
                if isinstance(each, tf.TensorShape) and not each.is_fully_defined():
                    free.refuse()
        return original(shape, other)

    def called(self, original: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Trace a function anew. Its cached traces were made unguarded, and gradients rewrite them."""
        # With a signature, it sees the same shapes however the model is run.
        with contextlib.nullcontext() if function.input_signature is None else self._switched_off():
            return original(without_traces(function), *args, **kwargs)


@contextlib.contextmanager
def guarding_free_lengths(tracer: Tracer) -> Iterator[None]:
    guard = _Guard(tracer)
    handlers: dict[str, Callable[..., Any]] = {
        "__getitem__": guard.one,
        "num_elements": guard.one,
        "as_list": guard.listed,
        "__iter__": guard.iterated,
        "__eq__": guard.compared,
        "is_compatible_with": guard.compared,
    }
    with contextlib.ExitStack() as stack:
        for name, handler in handlers.items():
            stack.enter_context(intercepting(tf.TensorShape, name, handler))
        stack.enter_context(intercepting_functions(guard.called))
        yield
