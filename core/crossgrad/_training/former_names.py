"""What the `former_names` hook returns."""

import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from .._kernel.arrays import NDArray
from .._kernel.errors import CrossgradWarning

_SHOWN = 20


class FormerNames(NamedTuple):
    """What the first release stored of a model whose variables have other names now.

    Attributes:
        variables: Today's name for each name that it had, in its order. None for those in `unlisted`.
        weights: Those of its names that were weights. The others were state.
        aliases: Its further names, each mapped to its first.
        random_state: Today's name for each of its names of random state.
        unlisted: The live arrays that it stored and that are neither weights nor state now, by its names.
        write_unlisted: Assigns values, of the right shapes and dtypes, to some of those.
    """

    variables: Mapping[str, str | None]
    weights: Collection[str]
    aliases: Mapping[str, str]
    random_state: Mapping[str, str]
    unlisted: Mapping[str, Any]
    write_unlisted: Callable[[Mapping[str, NDArray]], None]


def warn_of_unstored(what: str, names: list[str], stacklevel: int) -> None:
    if names:
        more = f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else ""
        warnings.warn(
            f"An earlier crossgrad wrote {what}, and never stored {', '.join(map(repr, names[:_SHOWN]))}"
            f"{more}. These keep their values. Save the model again to store them too.",
            CrossgradWarning,
            stacklevel=stacklevel + 1,
        )
