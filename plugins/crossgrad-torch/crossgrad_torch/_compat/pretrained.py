"""The rules by which transformers' `from_pretrained` names and converts a file's tensors.

They differ for each architecture and each release, and transformers has no public way to apply them to a
model that exists.
"""

import copy
import re
import sys
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import torch

from crossgrad.plugin import missing_api, private_api

_PURPOSE = "name a file's tensors as from_pretrained does"
_LOADING = "transformers.core_model_loading"


class Target(NamedTuple):
    """Where a stored tensor goes. `pattern` names the converter that takes it, if one does."""

    name: str
    pattern: str | None


class _KeysLeftOver:
    """What transformers' filter of missing and unexpected keys works on."""

    def __init__(self, missing: Iterable[str], unexpected: Iterable[str]) -> None:
        self.missing_keys, self.unexpected_keys = set(missing), set(unexpected)


def is_pretrained(module: Any) -> bool:
    """Return whether this is a model of transformers, which is not imported for the question."""
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(module, modeling.PreTrainedModel)


def has_loading_rules() -> bool:
    """Return False before transformers 5, which has its rules inside `from_pretrained`."""
    return int(re.split(r"\D", sys.modules["transformers"].__version__)[0]) >= 5


def _api(name: str) -> Any:
    return private_api(sys.modules["transformers"], name, _PURPOSE)


class LoadingRules:
    """One model's rules."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._own = model.state_dict(keep_vars=True)
        self._rename = _api(f"{_LOADING}.rename_source_key")
        transforms = _api("transformers.conversion_mapping.get_model_conversion_mapping")(model)
        converter_class = _api(f"{_LOADING}.WeightConverter")
        self._converters = [each for each in transforms if isinstance(each, converter_class)]
        self._renamings = [each for each in transforms if not isinstance(each, converter_class)]

    def targets(self, stored: Iterable[str]) -> dict[str, Target]:
        """Return each tensor's target, in the order in which converters expect their tensors."""
        prefix, found = self._model.base_model_prefix, {}
        for name in sorted(stored, key=_api(f"{_LOADING}.dot_natural_key")):
            found[name] = Target(*self._rename(name, self._renamings, self._converters, prefix, self._own))
            if found[name].name not in self._own and name in self._own:
                found[name] = Target(name, None)
        return found

    def convert(self, targets: Mapping[str, Target], tensors: Iterable[torch.Tensor]) -> dict[str, Any]:
        """Return the variables that the tensors of one target give."""
        name, pattern = next(iter(targets.values()))
        matching = [each for each in self._converters if pattern in each.source_patterns]
        converter = copy.deepcopy(matching[-1])  # it collects its tensors in itself
        for (stored, target), tensor in zip(targets.items(), tensors, strict=True):
            converter.add_tensor(name, stored, target.pattern, tensor)
        results = converter.convert(name, model=self._model, config=self._model.config)
        return {key: value[0] if isinstance(value, list) else value for key, value in results.items()}

    def worth_reporting(
        self, missing: Collection[str], unexpected: Collection[str]
    ) -> tuple[set[str], set[str]]:
        """Return those of the missing and of the unexpected names that `from_pretrained` would report."""
        method = "_adjust_missing_and_unexpected_keys"
        left_over = _KeysLeftOver(missing, unexpected)
        try:
            getattr(self._model, method)(left_over)
        except (AttributeError, TypeError) as error:
            raise missing_api(sys.modules["transformers"], f"PreTrainedModel.{method}", _PURPOSE) from error
        return left_over.missing_keys, left_over.unexpected_keys
