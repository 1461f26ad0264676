"""Opens saved models for `crossgrad port`."""

from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

import crossgrad as cg

from ._compat.variables import freeze
from ._handle.saved_variables import by_own_names
from ._host import translated  # noqa: F401  (a file may hold a translated layer)


def open_keras(path: Path, weights: Path | None) -> keras.Layer:
    model = keras.models.load_model(path, compile=False, safe_mode=True)
    if weights is not None:
        model.load_weights(weights)
    return model


def open_saved_model(path: Path, weights: Path | None) -> cg.Model:
    """Return the serving signature as a function of its variables. It has no training mode."""
    if weights is not None:
        raise cg.ArgumentError("a SavedModel has its weights in its own folder, so leave --weights out")
    loaded = tf.saved_model.load(str(path.parent))
    signature = _signature_of(loaded)
    _freeze_untrained(loaded)
    names = list(signature.structured_input_signature[1])

    def saved_model(_: Any, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) == len(names) == 1 and not kwargs:
            kwargs = {names[0]: args[0]}
        elif args or set(kwargs) != set(names):
            raise cg.ArgumentError(f"the SavedModel takes {names}. Give several as an .npz with those names.")
        outputs = signature(**kwargs)
        return next(iter(outputs.values())) if len(outputs) == 1 else outputs

    saved_model.owner = loaded  # type: ignore[attr-defined]  # its functions work only while it lives
    return cg.wrap(
        saved_model, framework="tensorflow", params=by_own_names(signature.variables), compile=False
    )


def _freeze_untrained(loaded: Any) -> None:
    """Freezing a Keras layer leaves no mark on its `tf.Variable`s. Only the saved model's lists show it."""
    if hasattr(loaded, "variables") and hasattr(loaded, "trainable_variables"):
        trained = set(map(id, loaded.trainable_variables))
        for variable in loaded.variables:
            if id(variable) not in trained:
                freeze(variable)


def _signature_of(loaded: Any) -> Any:
    signatures = dict(loaded.signatures)
    if "serving_default" in signatures:
        return signatures["serving_default"]
    if len(signatures) != 1:
        raise cg.ArgumentError(
            f"the SavedModel has no 'serving_default' among its signatures, {list(signatures)}. Save it with "
            "one, or give a module:factory."
        )
    return next(iter(signatures.values()))
