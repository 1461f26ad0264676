"""The values that hooks take and return."""

from collections.abc import Collection, Mapping
from types import MappingProxyType
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from .tree import Structure

Compile = bool | Literal["auto"]
Precision = Literal["float16", "bfloat16"] | None
Side = Literal["input", "output"]

_EMPTY: Mapping[str, Any] = MappingProxyType({})


class Handle:
    """A plugin's record of one wrapped object. Subclass it to keep caches or compiled functions.

    Copies and pickles adapt `native`, `params` and `function_state` again, so those must be current.

    Attributes:
        native: The user's model or function, which `model.native` returns.
        params: The function's weights, nested as the user gave them, or None.
        function_state: Its state, likewise. Only a handle from `adapt_with_state` has any.
        hides_losses: Set it if `backward` may add a loss that `own_loss` does not report.
        why_no_mixed_precision: Set it to the reason if this model cannot use it, though its plugin can.
    """

    hides_losses = False
    why_no_mixed_precision: str | None = None
    function_state: Any = None

    def __init__(self, native: Any, params: Any = None) -> None:
        self.native = native
        self.params = params


class Wanted(NamedTuple):
    """The gradients that `backward` will be asked for.

    Attributes:
        inputs: One flag for each input array. Never set for integers or booleans.
        weights: Whether the gradients of the weights that are not frozen are wanted.
    """

    inputs: tuple[bool, ...]
    weights: bool


class Variables(NamedTuple):
    """A handle's weights and state, as live arrays that the core reads and never writes to.

    Attributes:
        params: Every weight, frozen ones too. A tied weight appears once, under its first name.
        state: What else a checkpoint must hold, such as running statistics. Not random state.
        frozen: The names in `params` that must not be trained.
        owners: For each weight, the weakly referenceable object that holds it for good, such as a
            parameter object. Weights with one owner are tied, also across layers. None if no two
            handles can share a weight. Returning the same mapping while nothing changes saves time.
        aliases: The further names of tied weights, each mapped to the first.
        built: False while some weights wait for a first input. Those are left out.
    """

    params: Mapping[str, Any]
    state: Mapping[str, Any] = _EMPTY
    frozen: Collection[str] = ()
    owners: Mapping[str, object] | None = None
    aliases: Mapping[str, str] = _EMPTY
    built: bool = True


class Placement(NamedTuple):
    """Where a handle computes, and in what.

    Attributes:
        device: `"cpu"`, `"gpu:N"` or `"mps"`.
        dtypes: The distinct dtypes of its real floating-point weights, in the weights' order.
            A floating-point input of any other dtype is cast to the first.
        unpacks_inputs: Overrides the plugin's `unpacks_inputs` for this handle, unless None.
    """

    device: str = "cpu"
    dtypes: tuple[np.dtype[Any], ...] = ()
    unpacks_inputs: bool | None = None


class Widths(NamedTuple):
    """The size of the last axis that a handle takes and gives; None where it is unknown.

    Attributes:
        n_in: The input's width.
        n_out: The output's width.
        preserved: True if the output is always as wide as the input, as for an activation.
    """

    n_in: int | None = None
    n_out: int | None = None
    preserved: bool = False


class Spec(NamedTuple):
    """An array's shape, with None for a length that varies, and its dtype."""

    shape: tuple[int | None, ...]
    dtype: np.dtype[Any]

    def fits(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> bool:
        """Return whether an array is of this kind."""
        if dtype != self.dtype or len(shape) != len(self.shape):
            return False
        return shape == self.shape or all(own in (None, n) for own, n in zip(self.shape, shape, strict=True))


class Shapes(NamedTuple):
    """What `forward` would give and do, found without values.

    Attributes:
        outputs: A spec for each output array.
        structure: What they are nested in.
        written: The weights that the pass would write to, as a spectral norm does.
    """

    outputs: list[Spec]
    structure: Structure
    written: Collection[str] = ()


class NativeOptimizer(Protocol):
    """A framework's own optimizer, as the core drives it."""

    def step(self, grads: Mapping[str, Any]) -> None:
        """Update the named weights, and no others. The gradients must not be written to."""

    def get_state(self) -> Mapping[str, Any]:
        """Return all that an exact resume needs, as arrays of any framework.

        Call what is kept for one weight `"<weight's name>/<slot>"`, with no slash in the slot, so
        that the core can resize it with the weight. Encode what is no array as bytes in a uint8 one.
        """

    def set_state(self, state: Mapping[str, np.ndarray[Any, Any]]) -> None:
        """Restore what `get_state` gave, perhaps in another process and before any step.

        Replace all earlier state. Raise `CheckpointError` for that of another kind of optimizer.
        """
