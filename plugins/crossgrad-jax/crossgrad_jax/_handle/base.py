"""What functions and the modules of every library have in common: named arrays and a pure call."""

import abc
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from crossgrad import NotSupportedError, plugin
from crossgrad.plugin import (
    BoundedCache,
    Compile,
    Handle,
    Placement,
    PythonParts,
    Reach,
    Side,
    TraceGuard,
    Variables,
    Widths,
    flatten,
    is_array,
    is_float,
)

from .._arrays import committed, device_name
from .keys import KeyStream, StreamData

Arrays = dict[str, Any]

_MAX_PROGRAMS = 64
# What matters of an embedded or translated function, for a model that calls one.
_WATCHED_IN_FUNCTIONS = {"Embedded": ("_weights_read_by_traces",), "Translated": ("_params", "_state")}


def _is_bookkeeping(owner: Any, name: str) -> bool:
    kind = type(owner)
    watched = (
        _WATCHED_IN_FUNCTIONS.get(kind.__name__) if kind.__module__.startswith("crossgrad_jax.") else None
    )
    return watched is not None and name not in watched


_REACH = Reach(
    libraries=("jax", "jaxlib", "flax", "equinox", "haiku", "optax"),
    entered=(
        *("flax.Module", "flax.Pytree", "flax.Variable", "equinox.Module"),
        *("jax.custom_vjp", "jax.custom_jvp"),
        *("crossgrad_jax.Variable", "crossgrad_jax.PureFunction"),
    ),
    is_bookkeeping=_is_bookkeeping,
)
_KEY_NAMES = ("key", "rng")


def path_name(path: Sequence[Any]) -> str:
    return jax.tree_util.keystr(tuple(path), simple=True, separator=".")


class Requests(plugin.Requests):
    """The parameters by which a callable asks for a random key and for the mode."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self.wants_key = any(name in self.positions for name in _KEY_NAMES)

    def fill(self, args: Sequence[Any], kwargs: Mapping[str, Any], key: Any, train: bool) -> dict[str, Any]:
        """Return `kwargs` with what the callable asks for and the caller has not given."""
        return self.keywords(args, kwargs, train, dict.fromkeys(_KEY_NAMES, key))


class JaxHandle(Handle, abc.ABC):
    """A model as three flat dicts of arrays and a pure function of them.

    Attributes:
        weights: The weights by name. Like the next two, it is replaced and never changed in place.
        state: Running statistics and the like.
        streams: The model's own random streams.
        counted_streams: Those of them that move by a count. Any other is a key, which may never move.
        form: A token for everything else that a trace depends on. A new one means tracing again.
        programs: The compiled passes.
        guard: Watches the Python values that they take as constants.
        hides_draws: Whether a pass has drawn in a way that no key decides.
        intercept: If set, it is called in place of each forward program, with the function that runs one.
    """

    def __init__(self, compile: Compile, requests: Requests) -> None:
        self.compile = compile
        self.requests = requests
        self.keys = KeyStream()
        self.stream_data = StreamData()
        self.weights: Arrays = {}
        self.state: Arrays = {}
        self.streams: Arrays = {}
        self.counted_streams: frozenset[str] = frozenset()
        self._fixed_keys: set[str] = set()
        # For each key that a seed has replaced: the new one, and the model's own.
        self._displaced: dict[str, tuple[Any, Any]] = {}
        self.frozen: frozenset[str] = frozenset()
        self.form: Hashable = None
        self.programs: BoundedCache[Hashable, Callable[..., Any]] = BoundedCache(_MAX_PROGRAMS)
        self.guard = TraceGuard(_REACH, self.python_parts, insists=compile is True)
        self.hides_draws = False
        self.intercept: Callable[..., Any] | None = None
        self.idle_device = "cpu"  # where a model without arrays computes
        self._placement: Placement | None = None

    @abc.abstractmethod
    def call(
        self, weights: Arrays, state: Arrays, args: Sequence[Any], kwargs: Arrays, key: Any, train: bool
    ) -> tuple[Any, Arrays]:
        """Return the output, and the variables that the call may have set. `state` holds the streams too."""

    def refresh(self) -> None:
        """Notice what the user has changed in the native object."""

    def python_parts(self) -> PythonParts:
        """Return what leads to the Python values that `call` reads. It must hold none of the weights."""
        arrays, structure = flatten(self.params)
        leaves = jax.tree.leaves(structure.unflatten([None] * len(arrays)))
        return PythonParts({"self": self.native, "params": [leaf for leaf in leaves if not is_array(leaf)]})

    def write(self, values: Mapping[str, Any]) -> None:
        """Replace some weights, state or streams."""
        if values.keys() <= self.weights.keys():
            self.weights = {**self.weights, **values}
        else:
            self.weights, self.state, self.streams = (
                {name: values.get(name, old) for name, old in group.items()}
                for group in (self.weights, self.state, self.streams)
            )

    def write_stepped(self, weights: Mapping[str, Any]) -> None:
        """Like `write`, for an update of weights that the core has only just read."""
        self.write(weights)

    def restart_streams(self, fresh: Arrays) -> None:
        """Replace the streams, except for keys that passes have been seen only to read."""
        fresh = {name: value for name, value in fresh.items() if name not in self._fixed_keys}
        self._displaced = {
            name: (fresh[name], self.streams[name]) for name in fresh.keys() - self.counted_streams
        }
        self.write(fresh)

    def put_back_fixed_keys(self, moved: Collection[str]) -> bool:
        """Undo `restart_streams` for the keys that a pass has not moved. Return whether there were any.

        Such a key is part of the model, as that of fixed random features is. The pass must then run again.
        """
        self._fixed_keys.difference_update(moved)
        displaced, self._displaced = self._displaced, {}
        own = {
            name: old
            for name, (fresh, old) in displaced.items()
            if name not in moved and self.streams.get(name) is fresh
        }
        if own:
            self._fixed_keys.update(own)
            self.write(own)
        return bool(own)

    def swap(self, values: Mapping[str, Any]) -> Arrays:
        """Replace some weights or state, and return the arrays that they held."""
        self.refresh()
        weights, state = self.weights, self.state
        before = {name: weights[name] if name in weights else state[name] for name in values}
        self.write(values)
        return before

    def variables(self) -> Variables:
        return Variables(self.weights, self.state, self.frozen)

    def nest(self, values: Arrays) -> Any:
        """Nest one value for each weight in the way that the user nested the weights."""
        return values

    def placement(self) -> Placement:
        if self._placement is None:
            anchor = next(iter((self.weights or self.state or self.streams).values()), None)
            dtypes = dict.fromkeys(each.dtype for each in self.weights.values() if is_float(each.dtype))
            device = self.idle_device if anchor is None else device_name(anchor)
            self._placement = Placement(device, tuple(dtypes))
        return self._placement

    def move(self, device: str) -> None:
        arrays = self.weights | self.state | self.streams
        self.write({name: committed(array, device) for name, array in arrays.items()})
        self.idle_device, self._placement = device, None
        self.stream_data = StreamData()

    def widths(self) -> Widths:
        return Widths()

    def resize(self, side: Side, width: int) -> None:
        raise NotSupportedError(
            "a function does not say which of its weights form a linear layer. Wrap it again with new params."
        )

    def read_file(self, path: Path) -> Arrays | None:
        """Return the variables in the library's own file, or None if it has none or this is not one."""
        return None

    def write_file(self, path: Path) -> bool:
        raise NotSupportedError(
            "JAX and Flax have no single-file format of their own. Leave `format` out: the default is a "
            "plain safetensors file."
        )
