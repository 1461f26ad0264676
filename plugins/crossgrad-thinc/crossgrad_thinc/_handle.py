"""A wrapped Thinc model, and the names of its weights."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

from thinc.compat import cupy

from crossgrad import NotSupportedError
from crossgrad.plugin import Handle, Variables

Node = Any  # a thinc.api.Model, whose own array types do not admit NumPy's


class _Owner:
    """Stands for one parameter of one node, which Thinc has no object for."""


# By the node's parameter store, since a node cannot be weakly referenced.
_owners: weakref.WeakKeyDictionary[object, dict[str, _Owner]] = weakref.WeakKeyDictionary()


def walk(node: Node, prefix: str = "") -> Iterator[tuple[str, Node]]:
    """Yield each use of a node, parents first, with the prefix of its names, such as `"layers.0."`."""
    yield prefix, node
    for index, child in enumerate(node.layers):
        yield from walk(child, f"{prefix}layers.{index}.")


def on_gpu(index: int | None) -> contextlib.AbstractContextManager[Any]:
    """Make a GPU current, since Thinc computes on whichever is. None stands for the CPU."""
    return contextlib.nullcontext() if index is None else cupy.cuda.Device(index)


class ThincHandle(Handle):
    """A model, with a cached list of its weights.

    Attributes:
        nodes: The distinct nodes, in the order of `Model.walk`.
        places: For each weight's name, its node and its name there.
        shims: The distinct shims, each after the prefix of its names.
        initialized: Whether `initialize` has run. A parameter that it left unset is optional.
    """

    native: Node

    def __init__(self, native: Node) -> None:
        super().__init__(native)
        self.initialized = False
        self.warned = False
        self._outline: list[Any] = []
        self.refresh()

    def refresh(self) -> None:
        """Notice nodes and parameters that were added, removed or allocated."""
        outline = [
            (node, *node.layers, *node.shims, *[(key, node.has_param(key)) for key in node.param_names])
            for node in self.native.walk()
        ]
        if outline == self._outline:
            return
        self.nodes: list[Node] = [entry[0] for entry in outline]
        self._find_shims()
        self.places: dict[str, tuple[Node, str]] = {}
        self._aliases: dict[str, str] = {}
        self._unset = False
        first_names: dict[tuple[Node, str], str] = {}
        for prefix, node in walk(self.native):
            for key in node.param_names:
                if not node.has_param(key):
                    self._unset = True
                elif (first := first_names.setdefault((node, key), prefix + key)) == prefix + key:
                    self.places[first] = node, key
                else:
                    self._aliases[prefix + key] = first
        self._owners = {
            name: _owners.setdefault(node._params, {}).setdefault(key, _Owner())
            for name, (node, key) in self.places.items()
        }
        self._outline = outline

    def _find_shims(self) -> None:
        """Accept the shims that show their state, as that of an embedded model does."""
        first: dict[int, tuple[str, Any]] = {}
        for prefix, node in walk(self.native):
            for shim in node.shims:
                if not (hasattr(shim, "get_state") and hasattr(shim, "set_state")):
                    raise NotSupportedError(
                        f"the Thinc layer {node.name!r} holds a {type(shim).__name__}, whose weights "
                        "Thinc does not show, so they would not be trained or saved. Put the model inside it "
                        'in a cg.chain, or make the layer with cg.embed(model, "thinc").'
                    )
                first.setdefault(id(shim), (prefix, shim))
        self.shims = list(first.values())

    @property
    def built(self) -> bool:
        return self.initialized or not self._unset

    def gpu_index(self) -> int | None:
        """Return the GPU that the weights are on, or None for the CPU."""
        ops = self.native.ops
        if ops.device_type == "cpu":
            return None
        # Thinc's own calls leave `device_id` at 0, whichever GPU they choose.
        weights = (node.get_param(key) for node, key in self.places.values() if node.has_param(key))
        return next((weight.device.id for weight in weights), ops.device_id)

    def variables(self) -> Variables:
        self.refresh()
        params = {name: node.get_param(key) for name, (node, key) in self.places.items()}
        state = {
            prefix + key: array for prefix, shim in self.shims for key, array in shim.get_state().items()
        }
        return Variables(params, state, owners=self._owners, aliases=self._aliases, built=self.built)
