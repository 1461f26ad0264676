"""What Keras keeps privately on layers, models and generators."""

from collections.abc import Iterable
from types import ModuleType
from typing import Any

from .._compat.private_api import missing_api
from ._lookup import private_attribute, require_attributes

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
    "test_function", "train_function", "_dropout_mask", "_recurrent_dropout_mask", "_build_shapes_dict",
    "_call_has_context_arg", "_loss_ids", "call_signature_parameters",
}  # fmt: skip

# Those of them without which some sublayers and regularizers could not be found.
LEADS_TO_PARTS = {"_layers", "_trainable_variables"}

# Keras's own classes whose attributes a trace takes as constants.
HOLDERS_OF_SETTINGS = ("Layer", "Variable", "Regularizer", "Constraint", "Loss")

# Where a model caches the traces of `fit`, `evaluate` and `predict`.
COMPILED_FUNCTIONS = ("train_function", "test_function", "predict_function")

LOST_MASK = (
    "This layer's output has a Keras mask, which does not leave it: a later layer would count the "
    "padding. Keep the layers that use the mask in one Keras model, or return the mask as an output."
)

_WEIGHTLESS_FAMILIES = (
    "activation", "core.activation", "core.identity", "core.lambda", "core.masking", "merging", "pooling",
    "regularization", "reshaping",
)  # fmt: skip
_WEIGHTLESS_MODULES = tuple(
    f"{package}.src.layers.{family}" for package in ("keras", "tf_keras") for family in _WEIGHTLESS_FAMILIES
)


def stores_of(keras: ModuleType, layer: Any) -> dict[str, list[Any]]:
    """Return the live lists of a layer's own variables, seed generators and sublayers, by a public name."""
    purpose = "find a layer's weights"
    return {label: private_attribute(keras, layer, name, purpose) for name, label in _STORES.items()}


def own_weights(keras: ModuleType, layer: Any) -> list[Any]:
    """Return the layer's own variables that were made trainable, including those frozen since."""
    return private_attribute(keras, layer, "_trainable_variables", "tell a layer's weights from its state")


def has_been_called(layer: Any) -> bool:
    """Return whether the layer has run. If Keras does not say, a partly built model waits for a sample."""
    return getattr(layer, "_called", False)


def never_has_weights(layer: Any) -> bool:
    """Return whether building the layer would add no weights, judging by where Keras defines it.

    If those modules move, such a layer waits for a sample as any other does.
    """
    in_weightless_module = type(layer).__module__.startswith(_WEIGHTLESS_MODULES)
    return in_weightless_module and type(layer).__name__ != "PReLU"


def forget_compiled_functions(keras: ModuleType, layers: Iterable[Any]) -> None:
    """Make `fit` and its like trace again. The public way, `compile`, also replaces the optimizer."""
    for model in layers:
        if isinstance(model, keras.Model):
            require_attributes(
                keras, model, COMPILED_FUNCTIONS, "drop a model's traces when its weights move"
            )
            for name in COMPILED_FUNCTIONS:
                setattr(model, name, None)


def was_made_without_seed(keras: ModuleType, generator: Any) -> bool:
    """Return whether it is a Keras generator for which the user chose no seed."""
    if not isinstance(generator, keras.random.SeedGenerator):
        return False
    try:
        return keras.random.SeedGenerator.get_config(generator)["seed"] is None
    except (AttributeError, KeyError) as error:
        raise missing_api(keras, "the seed in SeedGenerator.get_config()", "apply cg.seed") from error
