"""What Keras keeps privately on layers, models and optimizers."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import keras

from .lookup import private_attribute, private_function, require_attributes

# A layer's lists of what it holds, each with the name for an entry that no attribute leads to.
# The public lists mix in the sublayers' entries, and are built anew each time that they are read.
_STORES = {
    "_trainable_variables": "weights",
    "_non_trainable_variables": "non_trainable_weights",
    "_seed_generators": "seed_generators",
    "_layers": "layers",
}

# Attributes that are neither parts of a layer nor settings. If Keras renames one, it is taken for a setting
# or for a further name of a sublayer. That may cost a trace, and changes no result.
BOOKKEEPING = {
    *_STORES, "_called", "_compiled_trainable_state", "_functional", "_inbound_nodes", "_losses",
    "_losses_override", "_metrics", "_nodes_by_depth", "_operations", "_operations_by_depth",
    "_outbound_nodes", "_parent_path", "_path", "_tracked", "built", "predict_function", "stop_training",
    "test_function", "train_function", "_dropout_mask", "_recurrent_dropout_mask",
}  # fmt: skip

# Those of them without which some sublayers and regularizers could not be found.
LEADS_TO_PARTS = {"_layers", "_trainable_variables"}

# Where a model caches the traces of `fit`, `evaluate` and `predict`.
COMPILED_FUNCTIONS = ("train_function", "test_function", "predict_function")

_WEIGHTLESS_FAMILIES = (
    "activation", "core.activation", "core.identity", "core.lambda", "core.masking", "merging", "pooling",
    "regularization", "reshaping",
)  # fmt: skip
_WEIGHTLESS_MODULES = tuple(
    f"{package}.src.layers.{family}" for package in ("keras", "tf_keras") for family in _WEIGHTLESS_FAMILIES
)

# Returns the mask that a layer has attached to a tensor, or None. No public API reads it.
mask_of = private_function(
    keras, "keras.src.backend.common.masking.get_keras_mask", "warn when an output's mask would be lost"
)


def stores_of(layer: keras.Layer) -> dict[str, list[Any]]:
    """Return the live lists of a layer's own variables, seed generators and sublayers, by a public name."""
    purpose = "find a layer's weights"
    return {label: private_attribute(keras, layer, name, purpose) for name, label in _STORES.items()}


def own_weights(layer: keras.Layer) -> list[keras.Variable]:
    """Return the layer's own variables that were made trainable, including those frozen since."""
    return private_attribute(keras, layer, "_trainable_variables", "tell a layer's weights from its state")


def own_losses(layer: keras.Layer) -> list[Any]:
    """Return the live list that `add_loss` fills. The public `losses` is a copy, with regularizers added."""
    return private_attribute(keras, layer, "_losses", "collect the losses that a layer adds")


def has_been_called(layer: keras.Layer) -> bool:
    """Return whether the layer has run. If Keras does not say, a partly built model waits for a sample."""
    return getattr(layer, "_called", False)


def never_has_weights(layer: keras.Layer) -> bool:
    """Return whether building the layer would add no weights, judging by where Keras defines it.

    If those modules move, such a layer waits for a sample as any other does.
    """
    in_weightless_module = type(layer).__module__.startswith(_WEIGHTLESS_MODULES)
    return in_weightless_module and type(layer).__name__ != "PReLU"


def dtype_policy_attribute(layer: keras.Layer) -> str:
    """Return the attribute that holds the policy. The public setter also rewrites policy maps."""
    require_attributes(keras, layer, ["_dtype_policy"], "run a Keras layer in mixed precision")
    return "_dtype_policy"


def forget_compiled_functions(model: keras.Model) -> None:
    """Make `fit` and its like trace again. The public way, `compile`, also replaces the optimizer."""
    require_attributes(keras, model, COMPILED_FUNCTIONS, "drop a model's traces when its weights move")
    for name in COMPILED_FUNCTIONS:
        setattr(model, name, None)


@contextlib.contextmanager
def recording_slots(optimizer: keras.Optimizer) -> Iterator[list[tuple[Any, str | None, keras.Variable]]]:
    """Yield a list that gets `(weight, slot name, variable)` for each slot that the optimizer makes.

    Keras does not keep which weight a slot is for, so this intercepts the method that makes them. A slot
    that is made in another way is not listed, and checkpoints name it by its position.
    """
    slots: list[tuple[Any, str | None, keras.Variable]] = []
    add = optimizer.add_variable_from_reference

    def add_and_record(*args: Any, **kwargs: Any) -> Any:
        variable = add(*args, **kwargs)
        # Keras 3 and tf_keras give the first two parameters different names.
        given = inspect.signature(add).bind(*args, **kwargs)
        given.apply_defaults()
        weight, name, *_ = *given.args, None
        slots.append((weight, name, variable))
        return variable

    vars(optimizer)["add_variable_from_reference"] = add_and_record
    try:
        yield slots
    finally:
        del vars(optimizer)["add_variable_from_reference"]


def may_call_python_for_rate(optimizer: keras.Optimizer) -> bool:
    """Return False only if the learning rate is known to be a variable or a schedule.

    The public `learning_rate` gives the current value, whatever it comes from.
    """
    if not hasattr(optimizer, "_learning_rate"):
        return True
    rate = optimizer._learning_rate
    return callable(rate) and not isinstance(rate, keras.optimizers.schedules.LearningRateSchedule)
