"""What the plugin needs from Flax NNX beyond its documented API."""

import functools
import operator
from collections.abc import Iterable, Mapping
from typing import Any

import flax
from flax import nnx

from crossgrad.plugin import missing_api


def attributes_of(node: nnx.Pytree) -> Mapping[str, Any]:
    """Return a live view of a module's attributes in the order of definition, which NNX's own walks sort.

    The handle compares what it finds here with `nnx.split`, and refuses a module whose variables it misses.
    """
    return vars(node)


_SLOT = "_raw_value"


@functools.cache
def _has_slot() -> bool:
    """Return whether a variable keeps its value where we expect it. The public methods are much slower."""
    marker = object()
    return getattr(nnx.Variable(marker), _SLOT, None) is marker


def raw_values(variables: Iterable[Any]) -> list[Any]:
    return list(map(operator.attrgetter(_SLOT) if _has_slot() else nnx.Variable.get_raw_value, variables))


def set_raw_values(variables: Mapping[str, Any], values: Mapping[str, Any]) -> None:
    """Put each value into the variable of that name.

    Flax checks that a variable belongs to the current trace, which takes a tenth of a training step.
    That always holds here, so the value goes straight to its place unless a subclass has its own way.
    """
    usual_setter = nnx.Variable.set_raw_value if _has_slot() else None
    for name, value in values.items():
        variable = variables[name]
        if type(variable).set_raw_value is usual_setter:
            object.__setattr__(variable, _SLOT, value)
        else:
            variable.set_raw_value(value)


def _flags_of(layer: nnx.Module) -> dict[str, bool]:
    return {name: value for name, value in vars(layer).items() if isinstance(value, bool)}


@functools.cache
def _training_flags() -> dict[str, bool]:
    """Return the attributes that `Module.train()` sets, with their values.

    Flax has no list of them, so they are read off its own layers, and a new name is followed.
    """
    batch_norm = nnx.eval_shape(lambda: nnx.BatchNorm(1, rngs=nnx.Rngs(0)))
    found: dict[str, bool] = {}
    layers: list[Any] = [nnx.Dropout(0.5), batch_norm]
    for layer in layers:
        layer.eval()
        in_inference = _flags_of(layer)
        layer.train()
        switched = {
            name: value for name, value in _flags_of(layer).items() if value != in_inference.get(name)
        }
        if not switched:
            flag = f"the flag that train() and eval() set on nnx.{type(layer).__name__}"
            raise missing_api(flax, flag, "switch a module between training and inference")
        found |= switched
    return found


def set_mode(module: Any, nodes: Iterable[Any], *, train: bool) -> None:
    """Put a module, whose parts are `nodes`, into inference or training mode.

    Training sets only the flags that are None, so that a part in eval mode stays frozen.
    `Module.train()` would overwrite them all.
    """
    flags = _training_flags()  # in either mode, since it also checks that eval() has an effect
    if not train:
        module.eval()
        return
    for node in nodes:
        if isinstance(node, nnx.Module):
            for name, value in flags.items():
                if getattr(node, name, value) is None:
                    setattr(node, name, value)
