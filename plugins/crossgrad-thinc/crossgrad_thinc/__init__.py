"""Thinc for crossgrad. Importing this module does not import Thinc."""

from crossgrad.plugin import Plugin, wrapper_for

ThincWrapper = wrapper_for("thinc")

plugin = Plugin(
    module="thinc",
    hooks=(
        "crossgrad_thinc._model",
        "crossgrad_thinc._optimizers",
        "crossgrad_thinc._files",
        "crossgrad_thinc._resize",
    ),
    model_types=("thinc.model.Model",),
    unpacks_inputs=False,
    strided=False,
    layers={"ThincWrapper.v1": ThincWrapper},
)
