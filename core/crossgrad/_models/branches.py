"""Layers that run beside each other, or beside their own input."""

import operator
from typing import Any

from .._kernel.errors import ArgumentError, ArgumentTypeError
from .._kernel.tree import MAX_DEPTH
from .combinator import Combinator, as_models
from .model import Model


class _Branching(Combinator):
    def __init__(self, models: list[Model]) -> None:
        self._depth = 1 + max(map(_branching_depth, models))
        if self._depth > MAX_DEPTH:
            raise ArgumentError(
                f"residual, branch, concatenate and parallel nest at most {MAX_DEPTH} levels deep. "
                "Put blocks that follow each other in one chain."
            )
        super().__init__(models)


def _branching_depth(model: Model) -> int:
    if isinstance(model, _Branching):
        return model._depth
    return max(map(_branching_depth, model.layers), default=0)


class Residual(_Branching):
    _kind = "residual"


class Branch(_Branching):
    _kind = "branch"


class Parallel(_Branching):
    _kind = "parallel"


class Concatenate(_Branching):
    _kind = "concatenate"

    def __init__(self, models: list[Model], axis: int) -> None:
        self._axis = axis
        super().__init__(models)


def residual(layer: Any) -> Model:
    """Return a model that gives `X + layer(X)`. The shapes must be equal, and nothing is broadcast.

    What is not yet a `Model` is wrapped. The layer's names get the prefix `"0."`.

    Examples:
        >>> cg.residual(cg.Relu()).predict(np.array([-1.0, 2.0]))
        array([-1.,  4.])
    """
    return Residual(as_models([layer], "residual"))


def branch(*layers: Any) -> Model:
    """Return a model that gives `X` to each layer, and returns the tuple of their outputs.

    What is not yet a `Model` is wrapped. A layer's index prefixes its names, as in `"0.weight"`.

    Examples:
        >>> heads = cg.branch(torch.nn.Linear(4, 3), cg.Linear(1))
        >>> [Y.shape for Y in heads.predict(np.ones((5, 4)))]
        [(5, 3), (5, 1)]
    """
    return Branch(as_models(layers, "branch"))


def concatenate(*layers: Any, axis: int = -1) -> Model:
    """Return a model that gives `X` to each layer, and joins their outputs along an axis.

    What is not yet a `Model` is wrapped. A layer's index prefixes its names, as in `"0.weight"`.

    Examples:
        >>> cg.concatenate(torch.nn.Linear(4, 3), cg.Linear(1)).predict(np.ones((5, 4))).shape
        (5, 4)
    """
    if isinstance(axis, bool) or not hasattr(type(axis), "__index__"):
        raise ArgumentTypeError(f"axis must be an integer, not {axis!r}")
    return Concatenate(as_models(layers, "concatenate"), operator.index(axis))


def parallel(*layers: Any) -> Model:
    """Return a model that gives the i-th entry of `X` to the i-th layer, and returns the tuple of outputs.

    What is not yet a `Model` is wrapped. A layer's index prefixes its names, as in `"0.weight"`.

    Examples:
        >>> towers = cg.parallel(torch.nn.Linear(4, 3), cg.Linear(3))
        >>> [Y.shape for Y in towers.predict((np.ones((5, 4)), np.ones((5, 7))))]
        [(5, 3), (5, 3)]
    """
    return Parallel(as_models(layers, "parallel"))
