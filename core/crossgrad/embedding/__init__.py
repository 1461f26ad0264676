"""A model as another framework's own kind of layer.

`embed` is for users. The rest is for a plugin's `embed` hook, which gets a `Guest`. An eager host subclasses
`PureLayer` or `MutableLayer`, and adds only a custom gradient around an `EagerCall`. Other hosts put one
around `Guest.forward`, or around a `Site` where the framework traces. A `GuestFunction` gives all further
derivatives.
"""

from collections.abc import Callable
from typing import Any

from .._kernel.contract import Spec
from .._kernel.discovery import get_framework, require_host_name
from .._kernel.errors import ArgumentTypeError, type_name
from .._kernel.loading import hooks_of
from .._models.model import as_model
from ._call import Call
from ._derivatives.function import GuestFunction
from ._eager_call import EagerCall, HostGenerator
from ._former import FormerVariables
from ._guest import Guest
from ._mutable_layer import MutableLayer
from ._own_losses import require_reachable_losses
from ._pure_layer import PureLayer
from ._site import Site
from ._store import SharingStore, Store

__all__ = [
    "Call",
    "EagerCall",
    "FormerVariables",
    "Guest",
    "GuestFunction",
    "HostGenerator",
    "MutableLayer",
    "PureLayer",
    "SharingStore",
    "Site",
    "Spec",
    "Store",
    "embed",
]


def embed(
    model: Any, host: str, *, output_shapes: Callable[..., Any] | None = None, add_losses: bool = True
) -> Any:
    """Return a model as a layer of the `host` framework, to be trained by that framework's own loop.

    Args:
        model: A `cg.Model`, or a native model, which is wrapped. The result has it as `.model`.
        host: `"torch"`, `"tensorflow"`, `"keras"`, `"mxnet"`, `"thinc"` or `"jax"`.
        output_shapes: For a host that traces. It is called like the layer, with a `crossgrad.embedding.Spec`
            for each array, and returns `Spec`s nested like the output. By default the model's framework
            is asked.
        add_losses: Whether each training pass adds the model's own losses, such as regularizers, to the
            gradients. If False, add the host's scalars in `layer.losses` to your loss yourself.

    Returns:
        A `torch.nn.Module`, a Keras layer, a Gluon block, a Thinc model or a pure JAX function.

    Examples:
        >>> layer = cg.embed(cg.Linear(2, n_in=3), "torch")
        >>> layer(torch.ones(4, 3)).sum().backward()
        >>> layer.bias.grad
        tensor([4., 4.])
    """
    require_host_name(host)
    if output_shapes is not None and not callable(output_shapes):
        raise ArgumentTypeError(
            f"output_shapes must be a function from Specs to Specs, not a {type_name(output_shapes)}"
        )
    if not isinstance(add_losses, bool):
        raise ArgumentTypeError(f"add_losses must be True or False, not {add_losses!r}")
    hooks = hooks_of(get_framework(host))
    guest = Guest(as_model(model), host, output_shapes=output_shapes, add_losses=add_losses)
    if not add_losses:
        require_reachable_losses(guest.internals)
    return hooks.embed(guest)
