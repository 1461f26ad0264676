"""What the `arrange_stored` hook returns. It is kept out of `_checkpoint`, which loads on first use."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from .._kernel.arrays import NDArray
from .._kernel.contract import Spec


class Conversion(NamedTuple):
    """Variables that are made by joining, splitting or transposing stored tensors.

    Attributes:
        sources: The names of the stored tensors.
        results: The variables that they give, by name.
        run: Takes the tensors in the order of `sources`. Returns the results, as arrays of any framework.
    """

    sources: Sequence[str]
    results: Mapping[str, Spec]
    run: Callable[[list[NDArray]], Mapping[str, Any]]


class Arrangement(NamedTuple):
    """How a model takes the tensors of a file that its own library wrote. Others keep their names.

    Attributes:
        renamed: The variable's name for each of some stored tensors.
        conversions: What is made of several tensors, or by more than a new name.
        ignored: Stored tensors that the model has no use for, and that are no sign of a wrong file.
        optional: Variables that such a file may lack. They then keep their values.
    """

    renamed: Mapping[str, str]
    conversions: Sequence[Conversion] = ()
    ignored: Collection[str] = ()
    optional: Collection[str] = ()
