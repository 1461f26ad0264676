"""Warns of a Linen module that is wrapped as a plain function, which knows neither its state nor its mode."""

import functools
import sys
import warnings
from collections.abc import Mapping
from typing import Any

from crossgrad import CrossgradWarning

from .base import Requests


def warn_of_bare_apply(function: Any, params: Any) -> None:
    collections = set(params) if isinstance(params, Mapping) and "params" in params else set()
    is_partial = isinstance(function, functools.partial)
    method = function.func if is_partial else function
    module = getattr(method, "__self__", None)
    is_apply = isinstance(module, getattr(sys.modules.get("flax.linen"), "Module", ()))
    problems = []
    if state := (collections - {"params"} if is_apply else collections & {"batch_stats"}):
        problems.append(f"{', '.join(sorted(map(repr, state)))} will be trained by gradient, like weights")
    if is_apply and not is_partial and Requests(module).keywords((), {}, train=True):  # type: ignore[arg-type]
        problems.append("the module is never told that it is training, so its dropout may be off")
    if problems:
        warnings.warn(
            f"A Flax Linen module is wrapped as a plain function, so {', and '.join(problems)}. "
            "Wrap the module itself: cg.wrap(module, params=variables)",
            CrossgradWarning,
            stacklevel=1,
        )
