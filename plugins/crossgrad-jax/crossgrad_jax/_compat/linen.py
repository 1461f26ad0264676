"""What the plugin needs of Flax Linen and Linen does not promise."""

import re

from crossgrad import NotSupportedError


def missing_stream(error: Exception) -> str:
    """Return the name of the random stream that an `InvalidRngError` asks for."""
    found = re.search(r'needs PRNG for "(.*)"', str(error))
    if found is None:
        raise NotSupportedError(
            "cannot tell from this Flax error which random stream the module needs. Wrap a function that "
            "takes `key` and passes `rngs` to `module.apply`."
        ) from error
    return found[1]


def written_collection(error: Exception) -> str:
    """Return the name of the collection that a `ModifyScopeVariableError` was raised for."""
    found = re.search(r'collection "(.*)" is immutable', str(error))
    if found is None:
        raise NotSupportedError(
            "cannot tell from this Flax error which collection the module writes to. Wrap a function with "
            "`state=` that passes `mutable` to `module.apply`."
        ) from error
    return found[1]
