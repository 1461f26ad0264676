"""Resizing a model whose layers need not be in a straight line."""

from .._kernel.contract import Side
from .._kernel.errors import NotSupportedError
from .._training.resizing import resize_model
from .leaf import Leaf
from .wiring import Wiring, leaves_of, stages_of


def resize_wiring(wiring: Wiring, side: Side, width: int) -> None:
    """Resize the outermost layer with weights, if it alone decides the width on that side."""
    stages = list(stages_of(wiring))
    for stage in reversed(stages) if side == "output" else stages:
        has_weights = any(map(_has_weights, leaves_of(stage)))
        if isinstance(stage, Leaf):
            if has_weights:
                break
        elif has_weights or stage.kind != "residual":
            advice = (
                "its input and output must stay equally wide. Add a linear layer outside it"
                if stage.kind == "residual"
                else "each of its layers has a width of its own. Resize the ones that you mean, in `layers`"
            )
            raise NotSupportedError(f"cannot resize the {side} of {stage.label}: {advice}.")
    resize_model([(leaf.prefix, leaf.layer) for leaf in leaves_of(wiring)], side, width)


def _has_weights(leaf: Leaf) -> bool:
    variables = leaf.layer.variables()
    return bool(variables.params) or not variables.built
