"""What the plugin needs of Haiku and Haiku does not promise."""

from collections.abc import Callable
from typing import Any

from crossgrad import NotSupportedError


def original_function(transformed: Any) -> Callable[..., Any]:
    """Return the function that was transformed."""
    function: Callable[..., Any] | None = getattr(transformed.init, "_original_fn", None)
    if function is None:
        raise NotSupportedError(
            "cannot find the function that Haiku has transformed, to see which arguments it binds. Wrap a "
            "function of your own that calls `apply`."
        )
    return function
