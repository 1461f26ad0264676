"""The hooks of a plugin that runs the kit's guests."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...plugin import Handle, NDArray, Structure, Variables, Wanted, flatten, hookimpl
from .guests import Layer, Pullback

Residuals = tuple[Pullback, Wanted | None]


@hookimpl
def adapt(native: Any) -> Handle | None:
    return Handle(native) if isinstance(native, Layer) else None


@hookimpl
def forward(
    handle: Handle, inputs: list[Any], structure: Structure, train: bool, wanted: Wanted | None
) -> tuple[list[Any], Structure, Residuals]:
    layer = handle.native
    args, kwargs = structure.unflatten(inputs)
    output, pullback = layer(train, *args, **kwargs)
    layer.modes.append(train)
    layer.pullbacks.append(weakref.ref(pullback))
    return *flatten(output), (pullback, wanted)


@hookimpl
def backward(
    handle: Handle, residuals: Residuals, grads: list[Any], loss_scale: float
) -> tuple[list[Any], dict[str, Any]]:
    (pullback, wanted), layer = residuals, handle.native
    assert wanted is not None
    of_inputs: list[Any] = [None] * len(wanted.inputs)
    of_weights: dict[str, Any] = {}
    if any(grad is not None for grad in grads):
        of_inputs, of_weights = pullback(grads)
    if loss_scale and (own := layer.own_loss()):
        for name, grad in own[1].items():
            of_weights[name] = of_weights.get(name, 0) + loss_scale * grad
    trained = of_weights.keys() - layer.frozen if wanted.weights else ()
    of_inputs = [grad if flag else None for grad, flag in zip(of_inputs, wanted.inputs, strict=True)]
    return of_inputs, {name: of_weights[name] for name in trained}


@hookimpl
def get_variables(handle: Handle) -> Variables:
    layer = handle.native
    return Variables(layer.params, layer.state, layer.frozen, layer.owners, layer.aliases)


@hookimpl
def set_variables(handle: Handle, values: Mapping[str, Any]) -> bool:
    for name, value in values.items():
        holder_of(handle.native, name)[name][...] = value
    return True


def holder_of(layer: Layer, name: str) -> dict[str, NDArray]:
    return layer.params if name in layer.params else layer.state


@hookimpl
def own_loss(handle: Handle) -> NDArray | None:
    own = handle.native.own_loss()
    return own and own[0]


@hookimpl
def constrain(handle: Handle, names: Sequence[str]) -> dict[str, NDArray]:
    return {name: value for name, value in handle.native.constrained().items() if name in names}


@hookimpl
def reseed(handle: Handle, value: int) -> bool:
    if handle.native.key is not None:
        handle.native.key = value
    return True


@hookimpl
def get_random_state(handle: Handle) -> dict[str, NDArray]:
    return {} if handle.native.key is None else {"key": np.array(handle.native.key, np.int64)}


@hookimpl
def set_random_state(handle: Handle, state: Mapping[str, NDArray]) -> bool:
    if state:
        handle.native.key = int(state["key"])
    return True
