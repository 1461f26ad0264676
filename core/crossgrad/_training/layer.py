"""One wrapped native object: its handle, its variables and what training keeps for it."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import deepcopy
from typing import Any, NamedTuple, Protocol

from .._kernel.arithmetic import sum_by_name
from .._kernel.arrays import DType, Portable
from .._kernel.cache import BoundedCache
from .._kernel.contract import Compile, Handle, NativeOptimizer, Precision, Variables
from .._kernel.convert import admit
from .._kernel.discovery import get_framework
from .._kernel.errors import ArgumentTypeError, CrossgradError, NotSupportedError, type_name, with_context
from .._kernel.framework import Framework
from .._kernel.loading import hooks_of
from .optimizers import Optimizer
from .scaler import GradScaler
from .weight_records import WEIGHT_RECORDS, WeightRecord, mark_changed

_MAX_CACHED_STEPPERS = 16


class Options(NamedTuple):
    """The arguments of `wrap` that outlive it."""

    compile: Compile = "auto"
    mixed_precision: bool | str = False
    grad_scaler: GradScaler | bool | None = None
    optimizer: Callable[[Any], Any] | None = None
    serialize: Callable[[Any], bytes] | None = None
    deserialize: Callable[[Any, bytes, str], Any] | None = None


class HostLink(Protocol):
    """Keeps an embedded layer's variables equal to its host's."""

    def pull(self) -> None:
        """Bring the host's values into the guest. Called before the guest is read or run."""

    def push(self) -> None:
        """Bring the guest's values into the host. Called after the guest has changed."""


class _OwnOptimizer(NamedTuple):
    """A layer's native optimizer, and the weights that it was made for."""

    optimizer: NativeOptimizer
    records: Mapping[str, WeightRecord]


def adapt(
    native: Any, params: Any, compile: Compile, candidates: list[Framework], state: Any = None
) -> tuple[Framework, Handle]:
    """Return the first of the frameworks that accepts the native object, and its handle."""
    for framework in candidates:
        try:
            hooks = hooks_of(framework)
            if state is None:
                handle = hooks.adapt(native, params, compile)
            else:
                handle = hooks.adapt_with_state(native, params, state, compile)
        except CrossgradError:
            raise
        except Exception as error:
            raise with_context(error, f"{framework.name} cannot wrap this {type_name(native)}") from error
        if handle is not None:
            return framework, handle
    names = " or ".join(framework.name for framework in candidates)
    if state is not None:
        if not any("adapt_with_state" in hooks_of(framework).implemented for framework in candidates):
            raise NotSupportedError(
                f"the {names} plugin cannot wrap a function with `state`: it has no `adapt_with_state` hook. "
                "Leave `state` out, or use another framework."
            )
        raise ArgumentTypeError(
            f"the {names} plugin cannot wrap a {type_name(native)} with `state`, which is for functions. "
            "A model holds its own state."
        )
    raise ArgumentTypeError(
        f"the {names} plugin cannot wrap a {type_name(native)}{'' if params is None else ' with params'}. "
        "Give it one of that framework's models, or a function."
    )


def function_state_of(handle: Handle) -> Any:
    """Return the `state` to adapt a handle's native object with. A handle need not subclass `Handle`."""
    return getattr(handle, "function_state", None)


class WrappedLayer:
    """What stands behind a `Model` that wraps one native object.

    Other modules read its attributes, and change them only through its methods.

    Attributes:
        records: The record of each weight, by name, as of the last `track_weights`.
        grads: The summed gradients that wait for `finish_update`, by name.
        overflowed: Whether a scaled gradient has overflowed since the last update.
        links: One for each host that this layer is embedded in.
        is_borrowing: Whether other arrays stand in for its variables now, which hosts must not see.
        lock: Held around the hooks that run or change the native object.
    """

    def __init__(
        self,
        framework: Framework,
        handle: Handle,
        name: str,
        options: Options,
        default_scaler: GradScaler | None = None,
    ) -> None:
        self.framework = framework
        self.hooks = hooks_of(framework)
        self.handle = handle
        self.name = name
        self.options = options
        self.records: Mapping[str, WeightRecord] = {}
        self.grads: dict[str, Any] = {}
        self.overflowed = False
        self.links: tuple[HostLink, ...] = ()
        self.is_borrowing = False
        self.lock = threading.RLock()
        self._tracked_owners: Mapping[str, object] | None = None
        self._steppers: weakref.WeakKeyDictionary[Optimizer, Any] = weakref.WeakKeyDictionary()
        self._own_optimizer: _OwnOptimizer | None = None
        self._default_scaler = default_scaler or GradScaler()

    def label(self, prefix: str = "") -> str:
        """Name the layer for a message. `prefix` is its place in a chain, such as `"1."`."""
        place = f"{prefix[:-1]} " if prefix else ""
        return f"layer {place}({self.name!r}, {self.framework.name})"

    # Variables

    def variables(self) -> Variables:
        """Return the weights and state as they are now."""
        return self.hooks.get_variables(self.handle)

    def track_weights(self) -> Variables:
        """Bring `records` up to date with the native object, and return its variables.

        Users may add or replace a native weight at any time, so call this before using `records` or
        `grads`. It drops the waiting gradient of a weight that has been replaced.
        """
        variables = self.hooks.get_variables(self.handle)
        owners, before = variables.owners, self.records
        if owners is None:
            if before.keys() != variables.params.keys():
                self.records = {name: before.get(name) or WeightRecord() for name in variables.params}
        elif owners is not self._tracked_owners:
            self.records = {name: WEIGHT_RECORDS.record_of(owners[name]) for name in variables.params}
            replaced = {name for name, record in before.items() if self.records.get(name) is not record}
            self.grads = {name: grad for name, grad in self.grads.items() if name not in replaced}
            self._tracked_owners = owners
        return variables

    @property
    def device(self) -> str:
        return self.hooks.get_placement(self.handle).device

    def admit(
        self, arrays: Mapping[str, Portable], dtypes: list[DType] | None = None, *, private: bool = True
    ) -> dict[str, Any]:
        """Return portable arrays in this layer's framework and on its device, by default as copies."""
        admitted = admit(list(arrays.values()), self.framework, self.device, private=private, dtypes=dtypes)
        return dict(zip(arrays, admitted, strict=True))

    def write(
        self, arrays: Mapping[str, Portable], dtypes: list[DType] | None = None, *, private: bool = True
    ) -> None:
        """Set variables whose names and shapes have been checked, casting to `dtypes` if given."""
        if arrays:
            with self.lock:
                self.hooks.set_variables(self.handle, self.admit(arrays, dtypes, private=private))
                self.track_weights()
                self.mark_changed(arrays)

    @contextlib.contextmanager
    def borrowing(self, arrays: dict[str, Any]) -> Iterator[None]:
        """Use these arrays in place of the layer's own for a block, which leaves its results in the dict."""
        with self.lock:
            own = self.hooks.swap_variables(self.handle, arrays)
            was_borrowing, self.is_borrowing = self.is_borrowing, True
            try:
                yield
            finally:
                self.is_borrowing = was_borrowing
                arrays.update(self.hooks.swap_variables(self.handle, own))

    def mark_changed(self, names: Iterable[str]) -> None:
        """Make waiting backward passes stale, if any of the names is a weight's."""
        mark_changed(self.records[name] for name in names if name in self.records)

    def changed_since(self, time: int) -> bool:
        """Return whether any weight has been marked as changed after that `tick`."""
        return any(record.changed_at > time for record in self.records.values())

    def replace_handle(self, handle: Handle) -> None:
        """Stand for another native object, whose weights have the same names."""
        self.handle = handle
        self._tracked_owners = None

    def save_point(self) -> Callable[[], None]:
        """Return a function that brings back the present handle, records and native optimizer."""
        saved = self.handle, self.records, self._tracked_owners, self._own_optimizer

        def restore() -> None:
            self.handle, self.records, self._tracked_owners, self._own_optimizer = saved

        return restore

    # Gradients

    def add_grads(self, grads: dict[str, Any]) -> None:
        with self.lock:
            self.grads = sum_by_name(self.grads, grads)

    def replace_grads(self, grads: dict[str, Any]) -> None:
        self.grads = grads

    def note_overflow(self) -> None:
        self.overflowed = True

    def clear_grads(self) -> None:
        self.grads, self.overflowed = {}, False

    # Mixed precision

    def precision(self, device: str) -> Precision:
        choice = self.options.mixed_precision
        if choice is True:
            return "bfloat16" if device == "cpu" else "float16"
        return choice or None  # type: ignore[return-value]

    @property
    def scaler(self) -> GradScaler | None:
        chosen = self.options.grad_scaler
        if chosen is None and self.options.mixed_precision:
            chosen = self.precision(self.device) == "float16"
        return self._default_scaler if chosen is True else chosen or None

    @contextlib.contextmanager
    def in_full_precision(self) -> Iterator[None]:
        options = self.options
        self.options = options._replace(mixed_precision=False)
        try:
            yield
        finally:
            self.options = options

    # Optimizers

    def stepper_cache(self, optimizer: Optimizer) -> BoundedCache[Any, Any]:
        """Return where a step keeps the steppers that it has made for this layer and optimizer."""
        cache = self._steppers.get(optimizer)
        if cache is None:
            cache = self._steppers[optimizer] = BoundedCache(_MAX_CACHED_STEPPERS)
        return cache

    def forget_steppers(self) -> None:
        """Call this when weights or slots are replaced, since steppers hold on to the old ones."""
        self._steppers.clear()

    @property
    def native_optimizer(self) -> NativeOptimizer | None:
        """The layer's own optimizer, if it has been made yet."""
        return self._own_optimizer.optimizer if self._own_optimizer else None

    def ensure_native_optimizer(self) -> NativeOptimizer:
        """Return the optimizer that `wrap(optimizer=...)` makes. It is made late, after lazy weights."""
        if self._own_optimizer is None:
            assert self.options.optimizer is not None
            try:
                params = self.handle.params
                optimizer = self.options.optimizer(self.handle.native if params is None else params)
            except Exception as error:
                advice = "`optimizer=` takes a function from the native model to a native optimizer."
                raise with_context(error, f"cannot create the optimizer of {self.label()}", advice) from error
            adapted = self.hooks.adapt_optimizer(self.handle, optimizer)
            self.track_weights()
            self._own_optimizer = _OwnOptimizer(adapted, self.records)
        return self._own_optimizer.optimizer

    def forget_native_optimizer(self) -> None:
        self._own_optimizer = None

    def replaced_since_native_optimizer(self, name: str) -> bool:
        """Return whether the native optimizer holds an older weight under that name."""
        held = self._own_optimizer.records if self._own_optimizer else {}
        return name in held and held[name] is not self.records[name]

    # Hosts. The tuple is replaced and never edited, so a loop over it is safe while a link ends.

    def add_link(self, link: HostLink) -> None:
        self.links = (*self.links, link)

    def remove_link(self, link: HostLink) -> None:
        self.links = tuple(other for other in self.links if other is not link)

    # Copying

    def _settings(self) -> tuple[str, Options, GradScaler]:
        return self.name, self.options, self._default_scaler

    def _ingredients(self) -> tuple[Any, Any, Any]:
        """Return the native object, `params` and `state` that `wrap` would make this layer from."""
        return self.handle.native, self.handle.params, function_state_of(self.handle)

    def __reduce__(self) -> tuple[Any, ...]:
        # Hook callers and traced functions cannot be pickled, so the native object is adapted anew.
        native, params, state = self._ingredients()
        return _unpickle, (self.framework.name, native, params, self._settings(), state)

    def __deepcopy__(self, memo: dict[int, Any]) -> WrappedLayer:
        handle = self.hooks.copy(self.handle, memo)
        if handle is None:
            native, params, state = deepcopy(self._ingredients(), memo)
            _, handle = adapt(native, params, self.options.compile, [self.framework], state)
        return WrappedLayer(self.framework, handle, *deepcopy(self._settings(), memo))


def _unpickle(
    framework_name: str,
    native: Any,
    params: Any,
    settings: tuple[str, Options, GradScaler],
    state: Any = None,
) -> WrappedLayer:
    name, options, default_scaler = settings
    framework, handle = adapt(native, params, options.compile, [get_framework(framework_name)], state)
    return WrappedLayer(framework, handle, name, options, default_scaler)
