"""Finds the model's weights in what `torch.save` wrote, which may be a whole training checkpoint."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from crossgrad import CheckpointError
from crossgrad.plugin import type_name

StateDict = Mapping[str, torch.Tensor]

_MAX_DEPTH = 3
_USUAL_KEYS = ("model_state_dict", "state_dict", "model")
_ADVICE = "Save the weights alone: torch.save(module.state_dict(), path)"


def _is_state_dict(value: Mapping[Any, Any]) -> bool:
    return all(isinstance(entry, torch.Tensor) for entry in value.values())


def _nested_state_dicts(
    value: Mapping[Any, Any], depth: int, seen: set[int]
) -> Iterator[tuple[str, StateDict]]:
    """Yield each dict of tensors with its path. An optimizer's has numbers for keys, and is left out."""
    for key, entry in value.items():
        if not isinstance(key, str) or not isinstance(entry, Mapping) or not entry or id(entry) in seen:
            continue
        seen.add(id(entry))
        if _is_state_dict(entry):
            yield key, entry
        elif depth < _MAX_DEPTH:
            for path, found in _nested_state_dicts(entry, depth + 1, seen):
                yield f"{key}/{path}", found


def _shapes(tensors: Mapping[Any, Any]) -> set[tuple[str, tuple[int, ...]]]:
    """Return names and shapes, without the prefixes that DataParallel and torch.compile add."""
    return {
        (str(name).removeprefix("_orig_mod.").removeprefix("module."), tuple(tensor.shape))
        for name, tensor in tensors.items()
        if isinstance(tensor, torch.Tensor)
    }


def find_state_dict(loaded: Any, weights: StateDict) -> StateDict:
    """Return the one dict of tensors that is meant for a model with these weights, or raise."""
    if not isinstance(loaded, Mapping):
        raise CheckpointError(f"it holds a {type_name(loaded)}, not a state_dict")
    if _is_state_dict(loaded):
        return loaded
    own = _shapes(weights)
    found = dict(_nested_state_dicts(loaded, depth=1, seen=set()))
    if not found or own & _shapes(loaded):
        others = [key for key, value in loaded.items() if not isinstance(value, torch.Tensor)]
        raise CheckpointError(f"it is no plain state_dict: {others[:5]} are not tensors. {_ADVICE}")
    paths = [path for path, tensors in found.items() if own <= _shapes(tensors)] or list(found)
    if len(paths) > 1:
        paths = [path for path in paths if path in _USUAL_KEYS] or paths
    if len(paths) > 1:
        raise CheckpointError(
            f"it holds several state_dicts, {paths[:5]}, and nothing says which is this model's. Choose one: "
            "model.set_params(torch.load(path, weights_only=True)[key])"
        )
    return found[paths[0]]
