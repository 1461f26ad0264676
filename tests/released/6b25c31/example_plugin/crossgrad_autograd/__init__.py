"""A crossgrad plugin for the `autograd` package. This module must not import the framework."""

from crossgrad.plugin import Plugin

plugin = Plugin(
    module="autograd",
    hooks=("crossgrad_autograd.hooks",),
    array_types=("autograd.numpy.numpy_boxes.ArrayBox",),
)
