"""Looks through a forward pass's graph for what would lose a gradient without a word."""

import warnings
from typing import Any

import torch

from crossgrad import CrossgradWarning, NotSupportedError

_INPUT = "_is_crossgrad_input"


def as_input(tensor: torch.Tensor) -> torch.Tensor:
    """Make a layer's input a leaf, marked so that it is recognised in another layer's graph."""
    vars(tensor)[_INPUT] = True
    return tensor.requires_grad_()


def check_graph(outputs: list[Any], own: list[Any]) -> None:
    if not all(isinstance(output, torch.Tensor) for output in outputs):
        raise NotSupportedError("it returned an array that is no torch tensor, which no gradient can pass")
    own_ids, seen, strays = set(map(id, own)), set(), []
    nodes = [output.grad_fn for output in outputs]
    while nodes:
        node = nodes.pop()
        if node is not None and node not in seen:
            seen.add(node)
            if type(node).__name__ == "CheckpointFunctionBackward":
                raise NotSupportedError("reentrant checkpointing hides gradients. Pass use_reentrant=False.")
            leaf = getattr(node, "variable", None)
            if leaf is not None and id(leaf) not in own_ids:
                strays.append(leaf)
            nodes += [following for following, _ in node.next_functions]
    if any(hasattr(leaf, _INPUT) for leaf in strays):
        raise NotSupportedError(
            "it uses another layer's tensor that reached it inside some object, such as a distribution, and "
            "no gradient can go back that way. Pass tensors in tuples, dicts or dataclasses, or detach it."
        )
    if strays:
        warnings.warn(
            f"This torch layer uses {len(strays)} parameter(s) that are not its own, and they will not be "
            "trained or saved. Register them in the module, pass them in `params`, or freeze them with "
            "requires_grad_(False).",
            CrossgradWarning,
            stacklevel=1,
        )
