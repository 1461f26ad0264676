"""Finding private names, so that a missing one fails only the code that needs it."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

from crossgrad import NotSupportedError
from crossgrad.keras_support import private_attribute, require_attributes
from crossgrad.plugin import missing_api, private_api

__all__ = ["optional_api", "private_attribute", "private_function", "require_attributes"]


def optional_api(framework: ModuleType, name: str) -> Any:
    """Return what a dotted name stands for, or None if it is gone. The caller must have a fallback."""
    try:
        return private_api(framework, name, "run faster")
    except NotSupportedError:
        return None


def private_function(framework: ModuleType, name: str, purpose: str) -> Callable[..., Any]:
    """Return a private function. If it is gone, return one that raises the error when it is called."""

    def missing(*args: Any, **kwargs: Any) -> NoReturn:
        raise missing_api(framework, name, purpose)

    return optional_api(framework, name) or missing
