"""What Keras keeps privately on layers, models and optimizers."""

from typing import Any

import keras

from .lookup import private_attribute, private_function

# Returns the mask that a layer has attached to a tensor, or None. No public API reads it.
mask_of = private_function(
    keras, "keras.src.backend.common.masking.get_keras_mask", "warn when an output's mask would be lost"
)


def own_losses(layer: keras.Layer) -> list[Any]:
    """Return the live list that `add_loss` fills. The public `losses` is a copy, with regularizers added."""
    return private_attribute(keras, layer, "_losses", "collect the losses that a layer adds")


def may_call_python_for_rate(optimizer: keras.Optimizer) -> bool:
    """Return False only if the learning rate is known to be a variable or a schedule.

    The public `learning_rate` gives the current value, whatever it comes from.
    """
    if not hasattr(optimizer, "_learning_rate"):
        return True
    rate = optimizer._learning_rate
    return callable(rate) and not isinstance(rate, keras.optimizers.schedules.LearningRateSchedule)
