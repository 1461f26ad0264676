"""Loading into a model of transformers, whose files name and shape tensors otherwise than the model does."""

import functools
from collections.abc import Mapping

import torch

from crossgrad import CheckpointError
from crossgrad.plugin import Arrangement, Conversion, NDArray, Spec, convert, hookimpl

from .._arrays import to_numpy_dtype
from .._compat.pretrained import LoadingRules, Target, has_loading_rules, is_pretrained
from .._handle import TorchHandle


@hookimpl
def arrange_stored(handle: TorchHandle, stored: Mapping[str, Spec]) -> Arrangement | None:
    if not is_pretrained(handle.native) or not has_loading_rules():
        return None
    rules, variables = LoadingRules(handle.native), handle.variables()
    own = {*variables.params, *variables.state, *variables.aliases}
    renamed: dict[str, str] = {}
    to_convert: dict[str, dict[str, Target]] = {}
    for name, target in rules.targets(stored).items():
        if target.pattern is not None and target.name in own:
            to_convert.setdefault(target.name, {})[name] = target
        elif target.pattern is None:
            renamed[name] = target.name
    conversions = [_conversion(rules, targets, stored) for targets in to_convert.values()]
    unexpected = set(renamed.values()) - own
    required, reported = rules.worth_reporting(missing=own, unexpected=unexpected)
    harmless = unexpected - reported
    ignored = {name for name, target in renamed.items() if target in harmless}
    return Arrangement(renamed, conversions, ignored, optional=own - required)


def _conversion(rules: LoadingRules, targets: Mapping[str, Target], stored: Mapping[str, Spec]) -> Conversion:
    """Find what the tensors convert to without reading them, by a run on tensors that have no values."""
    blanks = [_blank(stored[name]) for name in targets]
    try:
        results = rules.convert(targets, blanks)
    except Exception as error:
        first_name, target = next(iter(targets.items()))
        raise CheckpointError(
            f"transformers cannot make {target.name!r} from {first_name!r} and its like: {error}. "
            "Check that the model has the config that it was saved with."
        ) from error
    specs = {name: Spec(tuple(each.shape), to_numpy_dtype(each.dtype)) for name, each in results.items()}
    return Conversion(list(targets), specs, functools.partial(_run, rules, targets))


def _blank(spec: Spec) -> torch.Tensor:
    shape = [length or 0 for length in spec.shape]
    return torch.empty(shape, dtype=getattr(torch, spec.dtype.name), device="meta")


def _run(
    rules: LoadingRules, targets: Mapping[str, Target], arrays: list[NDArray]
) -> dict[str, torch.Tensor]:
    return rules.convert(targets, convert(arrays, "torch"))
