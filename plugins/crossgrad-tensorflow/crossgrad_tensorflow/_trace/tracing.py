"""Traces what `forward` would run as a TensorFlow function, and translates that function's graph."""

import contextlib
import re
import textwrap
import traceback
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from crossgrad.graph import Tracer, Value
from crossgrad.plugin import Structure

from .._arrays import to_tf_dtype
from .._compat.devices import tf_device
from .._compat.reading import captures_of
from .._handle.handle import TensorFlowHandle
from .._passes.tape import Recording, Request
from . import rules  # noqa: F401  (importing them registers them)
from .context import Context
from .dropout import fuse_dropout
from .fixed_draws import draws_in
from .free_lengths import guarding_free_lengths
from .interpreter import GraphFrame
from .items import Untranslatable
from .places import source_line
from .python_effects import PythonEffects

_PYTHON_BRANCH = (
    "it branches or loops in Python on a tensor's value. Choose with tf.where, or with tf.cond if only sizes "
    "decide"
)
_OWN_SEED = (
    "it calls tf.random.set_seed as it runs, and a host's draws would not repeat. Give a stateless draw a "
    "constant seed"
)


def trace_handle(
    handle: TensorFlowHandle, tracer: Tracer, inputs: list[Value], structure: Structure, *, train: bool
) -> tuple[list[Value], Structure]:
    request = Request(structure, train, wanted=None, precision=None)
    effects = PythonEffects()
    with tf.init_scope():
        with _explaining_errors(tracer), guarding_free_lengths(tracer), effects.watching():
            concrete, output_structure = _concrete_function(handle, inputs, request)
        for line in effects.branches:
            tracer.refuse(_PYTHON_BRANCH, line)
        if effects.seedings and draws_in(concrete.graph):
            tracer.refuse(_OWN_SEED, effects.seedings[0])
        context, first_node = Context(handle, tracer), len(tracer.nodes)
        arguments = [*inputs, *map(context.captured, captures_of(concrete))]
        items = GraphFrame(context, concrete.graph, arguments).run(concrete.outputs)
    context.finish()
    try:
        outputs = list(map(context.value, items))
    except Untranslatable as error:
        if str(error):
            tracer.refuse(str(error))
        raise
    fuse_dropout(tracer, first_node, outputs)
    return outputs, output_structure


@contextlib.contextmanager
def _explaining_errors(tracer: Tracer) -> Iterator[None]:
    """Say where code that runs eagerly fails to trace."""
    known_causes = len(tracer.causes)
    try:
        yield
    except Exception as error:
        if len(tracer.causes) == known_causes:
            # Keras puts its own first line before the message, and makes it bold.
            message = re.sub(r"\x1b\[\d+m", "", str(error)).split("Arguments received")[0]
            cause = f"tracing it raised {type(error).__name__}: {textwrap.shorten(message, 300)}"
            if isinstance(error, tf.errors.OperatorNotAllowedInGraphError):
                cause = _PYTHON_BRANCH
            tracer.refuse(cause, source_line(traceback.extract_tb(error.__traceback__)))
            tracer.failure = error
        raise


def _concrete_function(
    handle: TensorFlowHandle, inputs: list[Value], request: Request
) -> tuple[Any, Structure]:
    structures = []

    def forward(*tensors: tf.Tensor) -> list[tf.Tensor]:
        recording = Recording(handle, tensors, request)
        structures.append(recording.structure)
        return recording.outputs

    specs = [
        tf.TensorSpec([n if isinstance(n, int) else None for n in x.shape], to_tf_dtype(x.dtype))
        for x in inputs
    ]
    with tf.device(tf_device(handle.placement().device)):
        return tf.function(forward, autograph=False).get_concrete_function(*specs), structures[-1]
