"""State dicts and pickles of the first release, for a guest whose variables have other names now."""

from typing import Any

import torch
from torch import nn

from crossgrad.embedding import Guest

from .. import _compat
from .store import Slot


def upgrade_state_dict(layer: nn.Module, guest: Guest, state_dict: dict[str, Any], prefix: str) -> None:
    """Rename the layer's entries if they are exactly those of that release, and add those that it lacked."""
    former = guest.former_variables()
    if former is None:
        return
    stored = {key.removeprefix(prefix) for key in state_dict if key.startswith(prefix)}
    if stored != {*former.names, *former.aliases}:
        return
    current = layer.state_dict()
    if stored == current.keys():
        return
    values = former.upgrade({old: state_dict[prefix + old] for old in former.names})
    for old in stored:
        del state_dict[prefix + old]
    aliases = guest.aliases
    state_dict.update(
        (prefix + name, values.get(aliases.get(name, name), own)) for name, own in current.items()
    )
    former.warn_of_unstored()


def take_former_parameters(
    layer: nn.Module, guest: Guest, weight_names: list[str], state_names: list[str]
) -> dict[str, torch.Tensor] | None:
    """Empty a layer that was pickled with that release's names. Return None for any other.

    Its parameters are returned under today's names, since an optimizer in the same pickle may hold them.
    """
    former = guest.former_variables()
    if former is None or {*weight_names, *state_names} != former.names.keys():
        return None
    weights, state = guest.specs()
    if (weight_names, state_names) == (list(weights), list(state)):
        return None
    kept = {
        name: Slot(layer, old, is_weight=True).tensor for old in weight_names if (name := former.names[old])
    }
    for table in (_compat.children_table, _compat.parameters_table, _compat.buffers_table):
        table(layer).clear()
    vars(layer).pop("_own_tensors", None)
    return kept
