"""Notices when a model's own code reads a length that a trace does not know.

`x.shape` has None for an open axis, and for one whose length depends on values. Code such as `h[:n]` or
`if n is None` then runs without an error, and differently from the eager call. So any such read counts,
whatever is done with it. TensorFlow and Keras themselves are trusted to know what None means.
"""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import tensorflow as tf

from crossgrad import NotSupportedError

from .._compat.interception import (
    DISPATCHER,
    intercepting,
    intercepting_functions,
    saved_shapes,
    symbolic_tensor_class,
    without_traces,
)

_LIBRARIES = {"tensorflow", "keras", "tf_keras", "crossgrad", "crossgrad_tensorflow", "optree", "tree"}
# The modules that only pass a call on, and the libraries' functions that hand what they read to their caller.
_FORWARDING_MODULES = ("tensorflow.python.autograph.", tf.TensorShape.__module__, DISPATCHER.__name__)
_FORWARDING_FUNCTIONS = {
    "<genexpr>", "<listcomp>", "_ConstantValue", "_shape_as_list", "_shape_tuple", "checked",
    "compute_output_shape", "constant_value", "error_handler", "int_shape", "op_dispatch_handler", "sizes",
}  # fmt: skip

# Members of `tf.TensorShape` that show an unknown length if they give None, and those that always may.
_PARTS = ("__getitem__", "rank")
_WHOLES = (
    "__bool__", "__eq__", "__iter__", "__repr__", "__str__", "as_list", "as_proto", "dims",
    "is_compatible_with", "is_fully_defined", "num_elements",
)  # fmt: skip

# These stay the originals while the class's members are intercepted.
_is_known, _rank_of = tf.TensorShape.is_fully_defined, tf.TensorShape.rank.fget


class _Watcher:
    """The handlers for `tf.TensorShape`'s members and for calls of a `tf.function`."""

    def __init__(self, *, allow_tensors: bool) -> None:
        self._allows_tensors = allow_tensors
        self._is_on = True
        self.error: NotSupportedError | None = None  # it is kept, since the model may catch it

    def _forwards(self, module: str, function: str) -> bool:
        package = module.partition(".")[0]
        if module == __name__ or module.startswith(_FORWARDING_MODULES) or package in sys.stdlib_module_names:
            return True
        if function == "shape" and package in _LIBRARIES and package != "tensorflow":
            return not self._allows_tensors  # `ops.shape` gives a tensor where the eager call gets an int
        return package in _LIBRARIES and function in _FORWARDING_FUNCTIONS

    def _refuse_if_the_model_reads(self) -> None:
        frame: FrameType | None = sys._getframe() if self._is_on else None
        while frame is not None and self._forwards(_module_of(frame), frame.f_code.co_name):
            frame = frame.f_back
        if frame is not None and _module_of(frame).partition(".")[0] not in _LIBRARIES:
            self._refuse(f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}")

    def _refuse(self, reader: str) -> None:
        self.error = NotSupportedError(
            f"{reader} reads a length that TensorFlow does not know while tracing. Use tf.shape(x) there."
        )
        raise self.error

    def part(self, original: Callable[..., Any], shape: tf.TensorShape, *args: Any) -> Any:
        length = original(shape, *args)
        if length is None:
            self._refuse_if_the_model_reads()
        return length

    def whole(self, original: Callable[..., Any], shape: tf.TensorShape, *args: Any, **kwargs: Any) -> Any:
        # Keras compares shapes with one of unknown rank, to see whether they have a rank.
        others = [each for each in args if isinstance(each, tf.TensorShape) and _rank_of(each) is not None]
        if not all(map(_is_known, [shape, *others])):
            self._refuse_if_the_model_reads()
        return original(shape, *args, **kwargs)

    def ndim(self, original: Callable[..., Any], tensor: tf.Tensor) -> Any:
        if _rank_of(tensor.shape) is None:
            self._refuse_if_the_model_reads()
        return original(tensor)

    def called(self, original: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
        tensors = [each for each in tf.nest.flatten((args, kwargs)) if isinstance(each, tf.Tensor)]
        if self._is_on and function.input_signature is None and not all(_is_known(x.shape) for x in tensors):
            if len(saved_shapes(function)) > 1:
                self._refuse("a function that was saved for several shapes")
            # A trace that it already has was not watched.
            return original(without_traces(function), *args, **kwargs)
        # The eager call would trace it for the same shapes.
        was_on, self._is_on = self._is_on, False
        try:
            return original(function, *args, **kwargs)
        finally:
            self._is_on = was_on


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


@contextlib.contextmanager
def refusing_unknown_lengths(*, allow_tensors: bool = False) -> Iterator[None]:
    """Raise if the model reads an unknown length in this block.

    With `allow_tensors`, `keras.ops.shape` may give it a tensor for one.
    """
    watcher = _Watcher(allow_tensors=allow_tensors)
    with contextlib.ExitStack() as stack:
        for names, handler in ((_PARTS, watcher.part), (_WHOLES, watcher.whole)):
            for name in names:
                stack.enter_context(intercepting(tf.TensorShape, name, handler))
        stack.enter_context(intercepting(symbolic_tensor_class(), "ndim", watcher.ndim))
        stack.enter_context(intercepting_functions(watcher.called))
        yield
    if watcher.error is not None:
        raise watcher.error
