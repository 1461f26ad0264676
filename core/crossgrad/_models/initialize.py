"""Building lazy layers, with widths inferred from a sample and from neighbouring layers."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._kernel.arrays import is_differentiable, on_cpu
from .._kernel.convert import export, export_tree
from .._kernel.errors import with_context
from .._kernel.tree import flatten, is_array
from .._training.caller import detached_copy
from .._training.layer_pass import admit_inputs
from .._training.model_pass import Pass
from .._training.snapshots import Snapshot
from .leaf import Leaf
from .nested_flow import NestedFlow
from .widths import NestedWidth, Use, WidthInference
from .wiring import Wiring


def label_width(Y: Any) -> NestedWidth:
    """Return the output width that a sample of targets implies: their own, or the number of classes."""
    if isinstance(Y, list) and all(isinstance(label, int) for label in Y):
        Y = np.array(Y, int)
    if isinstance(Y, tuple | list):
        return tuple(map(label_width, Y))
    if not is_array(Y):
        return None
    (targets,) = export([Y])
    if 0 in targets.shape:
        return None
    if is_differentiable(targets.dtype):
        return targets.shape[-1] if len(targets.shape) > 1 else 1
    labels = on_cpu(targets)
    is_table = labels.ndim == 2 and labels.shape[1] > 1
    is_one_hot = is_table and labels.min() == 0 and (labels.sum(axis=1) == 1).all()
    return labels.shape[1] if is_one_hot else int(labels.max()) + 1


def initialize(wiring: Wiring, X: Any, n_in: NestedWidth = None, n_out: NestedWidth = None) -> None:
    """Build the layers in order. The sample `X` may be None. The widths are the whole model's."""
    inference = WidthInference(wiring, n_in, n_out)
    if X is None:
        for use in inference.uses:
            _build(inference, use, None)
        return
    uses = iter(inference.uses)

    def build_and_run(leaf: Leaf, X: Any) -> Any:
        _build(inference, next(uses), (X,))
        return _output_of(leaf, X)

    NestedFlow(build_and_run).walk(wiring, X)


def _build(inference: WidthInference, use: Use, sample: tuple[Any] | None) -> None:
    """Build one layer. `sample` holds its input, which may itself be None."""
    leaf, layer = use.leaf, use.leaf.layer
    inputs = call = None
    try:
        if sample and is_array(sample[0]) and (shape := getattr(sample[0], "shape", ())):
            inference.observe_input(use, int(shape[-1]))
        widths = inference.around(use)
        was_built = layer.variables().built
        if sample and not was_built:
            arrays, structure = flatten(leaf.arguments_for(sample[0]))
            exported = export_tree(arrays, structure, "X")
            placement = layer.hooks.get_placement(layer.handle)
            inputs, call = admit_inputs(layer, exported, structure, placement, private=True)
            widths = widths._replace(n_in=exported[0].shape[-1] if exported and exported[0].shape else None)
        layer.hooks.initialize(layer.handle, inputs, call, widths)
    except Exception as error:
        raise with_context(error, f"cannot initialize {leaf.label}") from error
    if not was_built:
        for each in inference.uses:
            if each.leaf.layer is layer:
                inference.ask_layer(each)


def _output_of(leaf: Leaf, X: Any) -> Any:
    state = Snapshot.of_state(leaf.layer)  # a stateful RNN moves its state in inference too
    try:
        Y, _ = leaf.run(X, Pass(train=False, record=False))
        return detached_copy(Y)
    finally:
        state.restore_what_fits()
