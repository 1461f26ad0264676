"""A crossgrad plugin for the `autograd` package. This module must not import the framework."""

from crossgrad.plugin import Plugin

plugin = Plugin(
    module="autograd",
    hooks=("crossgrad_autograd.hooks:vjp_hooks", "crossgrad_autograd.hooks", "crossgrad_autograd.host"),
    array_types=("autograd.numpy.numpy_boxes.ArrayBox",),
)
