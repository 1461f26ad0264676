"""For a plugin's `_compat` module: a clear error when a framework drops something private."""

import pkgutil
from types import ModuleType
from typing import Any

from .._kernel.errors import NotSupportedError


def missing_api(framework: ModuleType, name: str, purpose: str) -> NotSupportedError:
    """Return the error for a private part of a framework that is gone or has changed.

    Args:
        framework: The framework's top-level module.
        name: The part, such as `"Optimizer._update"`.
        purpose: What it is needed for. It completes "crossgrad needs it to ...".
    """
    version = getattr(framework, "__version__", "of unknown version")
    return NotSupportedError(
        f"{framework.__name__} {version} lacks {name}, or has changed it, and crossgrad needs it to "
        f"{purpose}. Upgrade the plugin, or install a version of {framework.__name__} that it is tested with."
    )


def private_api(framework: ModuleType, name: str, purpose: str) -> Any:
    """Import and return what a dotted name stands for, or raise `missing_api`'s error."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise missing_api(framework, name, purpose) from error
