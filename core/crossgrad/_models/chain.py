"""Layers run one after another."""

from typing import Any

from .combinator import Combinator, as_models
from .model import Model


class Chain(Combinator):
    _kind = "chain"


def chain(*layers: Any) -> Model:
    """Return a model in which each layer's output is the next one's `X`.

    What is not yet a `Model` is wrapped. A layer's index prefixes its names, as in `"0.weight"`.

    Examples:
        >>> model = cg.chain(torch.nn.Linear(4, 8), cg.Relu(), cg.Linear(2, n_in=8))
        >>> list(model.get_params())
        ['0.weight', '0.bias', '2.weight', '2.bias']
    """
    return Chain(as_models(layers, "chain"))
