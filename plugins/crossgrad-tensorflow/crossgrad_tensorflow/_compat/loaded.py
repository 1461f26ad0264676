"""The objects and functions that `tf.saved_model.load` makes, whose classes are private."""

import shutil
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from .lookup import private_attribute

_AUTO_TRACKABLE = tf.__internal__.tracking.AutoTrackable
_LOADER = "tensorflow.python.saved_model.load"
_PURPOSE = "run a SavedModel"


def is_object(value: Any) -> bool:
    """Return whether it is a loaded model or a part of one. A TensorFlow 1 model is of the base class."""
    kind = type(value)
    return kind is _AUTO_TRACKABLE or (issubclass(kind, _AUTO_TRACKABLE) and kind.__module__ == _LOADER)


def is_function(value: Any) -> bool:
    """Return whether it is a loaded function or signature: a graph with no Python behind it."""
    return type(value).__name__ in ("RestoredFunction", "_WrapperFunction", "WrappedFunction") and (
        type(value).__module__.startswith("tensorflow.")
    )


def is_signature(value: Any) -> bool:
    return isinstance(value, tf.types.experimental.ConcreteFunction)


def traces_of(function: Any) -> list[Any]:
    """Return the concrete functions that were saved for a function, one for each kind of call."""
    if is_signature(function):
        return [function]
    return private_attribute(tf, function, "concrete_functions", _PURPOSE)


def generator_state(part: Any) -> tf.Variable | None:
    """Return the state of a `tf.random.Generator`, which is loaded as a plain object, or None."""
    state = vars(part).get("_state_var")
    return state if isinstance(state, tf.Variable) else None


def is_seed_state(variable: tf.Variable) -> bool:
    """Return whether it was the state of a `keras.random.SeedGenerator`. Only its name is saved."""
    is_pair_of_integers = variable.shape == (2,) and variable.dtype.is_integer
    return is_pair_of_integers and variable.name.endswith("seed_generator_state:0")


# Copying. A loaded function is bound to its variables for good, so a copy is saved and loaded again.


def _save(objects: Sequence[Any]) -> dict[str, bytes]:
    holder = _AUTO_TRACKABLE()
    holder.objects = list(objects)
    with tempfile.TemporaryDirectory() as folder, tf.init_scope():
        tf.saved_model.save(holder, folder, signatures={})
        files = (path for path in Path(folder).rglob("*") if path.is_file())
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def _load(files: dict[str, bytes]) -> list[Any]:
    folder = Path(tempfile.mkdtemp(prefix="crossgrad-"))
    try:
        for name, data in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
        with tf.init_scope():
            objects = list(tf.saved_model.load(folder).objects)
    except BaseException:
        shutil.rmtree(folder)
        raise
    # Assets, such as a vocabulary, may be read for as long as the model lives.
    shutil.rmtree(folder / "variables")
    weakref.finalize(objects[0], shutil.rmtree, folder, ignore_errors=True)
    return objects


def copies_of(objects: Sequence[Any]) -> list[Any]:
    """Return a copy of each loaded object, function and variable. The copies are linked as they are."""
    return _load(_save(objects))


def _unpickle(files: dict[str, bytes]) -> Any:
    return _load(files)[0]


def allow_pickling(model: Any) -> None:
    """Let a loaded model be pickled. The loader has made a class for it alone, so no other is touched."""
    kind: Any = type(model)
    if kind is not _AUTO_TRACKABLE:
        kind.__reduce__ = lambda self: (_unpickle, (_save([self]),))
