"""A wrapped block or function, with a cached list of its parts that notices when they change."""

import functools
import operator
import weakref
from collections.abc import Iterator
from itertools import chain
from typing import Any

from crossgrad import NotSupportedError
from crossgrad.plugin import FunctionParams, Handle, Placement, Variables, is_float, to_numpy

from ._arrays import allocate, device_name, dtype_of, is_degenerate, mx

_STATISTICS = ("running_mean", "running_var", "moving_mean", "moving_var")
_STORAGE = operator.attrgetter("_data", "_grad")


def walk(block: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield a block and all below it, each with the prefix that `save_parameters` gives its weights."""
    yield prefix, block
    for name, child in block._children.items():
        yield from walk(child, f"{prefix}{name}.")


def own_parameters(block: Any) -> dict[str, Any]:
    """Return a block's parameters by attribute, and those that are no attribute by their short name."""
    found = dict(block._reg_params)
    registered = set(found.values())
    for name, parameter in block.params.items():
        if parameter not in registered:
            found.setdefault(name.removeprefix(block.params.prefix), parameter)
    return found


def _is_state(name: str, parameter: Any) -> bool:
    # A norm layer declares the scale or shift that it was told not to learn as it does its statistics.
    fixed = not parameter._differentiable and not name.endswith(("gamma", "beta"))
    return fixed or (parameter.grad_req == "null" and name.endswith(_STATISTICS))


def track(array: Any) -> Any:
    """Make an array a variable of MXNet's tape, with a gradient buffer that takes no memory until used."""
    buffer = allocate(array.shape, dtype_of(array), lazily=True, context=array.ctx)
    mx.autograd.mark_variables([array], [buffer])
    return array


def tape_name(array: Any) -> str:
    return mx.autograd.get_symbol(array).name


def _is_tracked(array: Any) -> bool:
    try:
        return tape_name(array).startswith("var")
    except mx.MXNetError:
        return False


class Parts:
    """A model's blocks, weights and state at one moment.

    It reads Gluon's private tables. `collect_params` names weights by the order of their creation,
    and is too slow for `is_current`, which runs in every call.
    """

    def __init__(self, handle: "MXNetHandle") -> None:
        self.blocks = list(walk(handle.root)) if handle.root is not None else []
        self.parameters: dict[str, Any] = {}
        aliases: dict[str, str] = {}
        first_names: dict[Any, str] = {}
        for prefix, block in self.blocks:
            for key, parameter in own_parameters(block).items():
                first = first_names.setdefault(parameter, prefix + key)
                if first == prefix + key:
                    self.parameters[first] = parameter
                else:
                    aliases[prefix + key] = first
        ready = {name: each for name, each in self.parameters.items() if each._data is not None}
        self.lazy = [each for each in self.parameters.values() if each._data is None]
        for name, parameter in ready.items():
            if len(parameter._data) > 1 or parameter._stype != "default":
                raise NotSupportedError(
                    f"the parameter {name!r} is sparse, or is kept on several devices. Use dense weights "
                    "(sparse_grad=True is fine) on one device."
                )

        state = {name: each.data() for name, each in ready.items() if _is_state(name, each)}
        if handle.function_params:
            self.variables = Variables(handle.function_params.arrays, frozen=handle.function_params.frozen)
        else:
            owners = {name: each for name, each in ready.items() if name not in state}
            self.variables = Variables(
                {name: each.data() for name, each in owners.items()},
                state,
                {name for name, each in owners.items() if each.grad_req == "null"},
                owners,
                {alias: first for alias, first in aliases.items() if first in ready},
                handle.unused.issuperset(self.lazy),
            )
        weights = self.variables.params
        self.arrays = {**weights, **state}
        self.trainable = {name: each for name, each in weights.items() if name not in self.variables.frozen}
        self.degenerate = any(is_degenerate(array.shape) for array in self.arrays.values())
        self.has_filters = any(array.ndim > 2 for array in weights.values())
        self.operators: dict[
            Any, tuple[Any, set[str]]
        ] = {}  # for each hybridized block: its graph, and those in it

        contexts = [array.ctx for array in self.arrays.values()]
        contexts += [each.list_ctx()[0] for each in self.lazy if each._deferred_init]
        dtypes = [dtype_of(each) for each in self.parameters.values() or weights.values()]
        self.placement = Placement(
            device_name(contexts[0]) if contexts else handle.idle_device,
            tuple(dict.fromkeys(filter(is_float, dtypes))),
        )

        tables = [table for _, block in self.blocks for table in (block._children, block._reg_params)]
        self._views = [table.values() for table in tables]
        self._contents = list(chain.from_iterable(self._views))
        self._storage = list(chain.from_iterable(map(_STORAGE, self.parameters.values())))

    def is_current(self) -> bool:
        # Gluon replaces a parameter's lists of arrays when it is built, cast, moved, frozen or thawed.
        storage = chain.from_iterable(map(_STORAGE, self.parameters.values()))
        return (
            self.variables.built
            and list(chain.from_iterable(self._views)) == self._contents
            and all(map(operator.is_, storage, self._storage))
        )

    @functools.cached_property
    def tape_names(self) -> dict[str, str]:
        """What MXNet's tape calls each trainable weight."""
        return {name: tape_name(array) for name, array in self.trainable.items()}


def _trainable(array: Any) -> Any:
    return track(array) if is_float(dtype_of(array)) else array


class MXNetHandle(Handle):
    def __init__(self, native: Any, params: Any) -> None:
        self.function_params = None if params is None else FunctionParams(params, "mxnet", _trainable)
        self.native = native
        self.root = native if isinstance(native, mx.gluon.Block) else None
        self.idle_device = "cpu"  # where a model without arrays computes
        self.unused: set[Any] = set()  # the parameters that a whole forward pass has left deferred
        self.unsettled: weakref.ref[Any] | None = None  # the pass whose statistics have yet to move
        self.warned_of_strays = False
        self._parts: Parts | None = None
        for parameter in self.parts().parameters.values():
            if parameter._grad is not None and not _is_tracked(parameter.data()):
                parameter._init_grad()  # a copied or unpickled parameter is off the tape

    @property
    def params(self) -> Any:
        if self.function_params is None:
            return None
        # MXNet would pickle a 0-d or empty array as one without a value.
        arrays = self.function_params.arrays
        return self.function_params.tree(
            {name: to_numpy(each) if is_degenerate(each.shape) else each for name, each in arrays.items()}
        )

    def parts(self) -> Parts:
        parts = self._parts
        if parts is None or not parts.is_current():
            parts = self._parts = Parts(self)
        return parts

    def forget_parts(self) -> None:
        self._parts = None
