"""Building the model in the worker, and running it forward and backward."""

from typing import Any, NamedTuple

import numpy as np

from crossgrad.plugin import NDArray, Structure, Wanted, Widths, counts_now, flatten, hookimpl

from ._handle import RemoteHandle
from ._parent.worker import Ref


class Residuals(NamedTuple):
    """A recorded pass in the worker, and the sum of the model's own losses in it."""

    ref: Ref
    own_loss: float | None


@hookimpl
def initialize(
    handle: RemoteHandle, inputs: list[NDArray] | None, structure: Structure | None, widths: Widths
) -> bool:
    X = None if structure is None or inputs is None else structure.original.unflatten(inputs)
    handle.native.change("initialize", X=X, widths=widths)
    return True


@hookimpl
def forward(
    handle: RemoteHandle, inputs: list[NDArray], structure: Structure, train: bool, wanted: Wanted | None
) -> tuple[list[Any], Structure, Residuals | None]:
    ref = None if wanted is None else Ref(handle.native.worker)
    results = handle.native.change(
        "forward",
        X=structure.original.unflatten(inputs),
        train=train,
        wanted=wanted and list(wanted),
        key=ref and ref.key,
        repeated=wanted is not None and not counts_now(handle.native),
    )
    return *flatten(results["Y"]), None if ref is None else Residuals(ref, results["own_loss"])


@hookimpl
def own_loss(residuals: Residuals) -> NDArray | None:
    return None if residuals.own_loss is None else np.array(residuals.own_loss)


@hookimpl
def backward(
    handle: RemoteHandle, residuals: Residuals, grads: list[NDArray | None], loss_scale: float
) -> tuple[list[Any], dict[str, Any]]:
    input_grads, weight_grads, layout = handle.native.change(
        "backward", key=residuals.ref.key, grads=grads, loss_scale=float(loss_scale)
    )
    residuals.ref.disown()  # The worker has dropped them.
    handle.native.remember_layout(layout)
    return input_grads, weight_grads
