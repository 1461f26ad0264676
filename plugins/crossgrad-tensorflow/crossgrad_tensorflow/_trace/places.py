"""Says where in a model one of TensorFlow's operations comes from."""

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

import keras
import tensorflow as tf

from crossgrad.graph import BlockCall, Place, calls_at

from .._compat.interception import DISPATCHER

_PLUGIN = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARIES = tuple(os.path.dirname(module.__file__) + os.sep for module in (tf, keras))
_KERAS_2 = f"{os.sep}tf_keras{os.sep}"
_STANDARD_LIBRARY = os.path.dirname(os.__file__)
# Where a model's call begins. Frames beyond it belong to whoever called `translate`.
_ENTRY = os.path.join(_PLUGIN, "_passes", "tape.py")


def place_of(operation: tf.Operation, outer: str, layer_kinds: Mapping[str, str]) -> Place:
    """Return the path of its Keras layer and the line of the user's that made it, as far as they are known.

    `outer` is the place of the call, branch or loop that it is in, and `layer_kinds` has the class of each of
    the model's layers by its name.
    """
    scope, line = operation.name.rpartition("/")[0], source_line(operation.traceback or ())
    calls = list(calls_at(outer))
    for part in scope.split("/"):
        # TensorFlow numbers a scope each time that it is entered again.
        if kind := layer_kinds.get(re.sub(r"_\d+$", "", part)) or layer_kinds.get(part):
            calls.append(BlockCall(kind, part))
    if line:
        return Place(f"{scope} ({line})" if scope else line, calls)
    return Place(outer or scope or operation.name, calls)


def source_line(frames: Iterable[Any]) -> str:
    """Return the innermost line of the model's own code in a traceback, or "" if it has none."""
    for frame in reversed(list(frames)):
        path = frame.filename
        if path == _ENTRY:
            break
        is_standard = os.path.dirname(path) == _STANDARD_LIBRARY
        is_ours = path.startswith(_PLUGIN) or path == DISPATCHER.__file__
        if not (is_standard or is_ours or _KERAS_2 in path or path.startswith(_LIBRARIES)):
            return f"{os.path.basename(path)}:{frame.lineno}"
    return ""
