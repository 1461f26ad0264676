"""Finding private attributes, so that a missing one fails only the code that needs it."""

from collections.abc import Iterable
from types import ModuleType
from typing import Any

from .._compat.private_api import missing_api


def private_attribute(framework: ModuleType, owner: object, name: str, purpose: str) -> Any:
    """Return a private attribute of an object, a class or a module, or raise a clear error."""
    try:
        return getattr(owner, name)
    except AttributeError as error:
        kind = owner if isinstance(owner, type | ModuleType) else type(owner)
        raise missing_api(framework, f"{kind.__name__}.{name}", purpose) from error


def require_attributes(framework: ModuleType, owner: object, names: Iterable[str], purpose: str) -> None:
    """Check names before they are set or overridden, which would succeed even if nothing read them."""
    for name in names:
        private_attribute(framework, owner, name, purpose)
