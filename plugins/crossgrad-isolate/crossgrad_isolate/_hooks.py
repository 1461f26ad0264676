"""The hooks. Each passes its work on to the same hook of the guest's own plugin, in the worker."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from crossgrad import ArgumentError
from crossgrad.plugin import (
    Handle,
    NDArray,
    Placement,
    Portable,
    Rule,
    Side,
    Slots,
    Step,
    Stepper,
    Structure,
    Variables,
    Wanted,
    Widths,
    flatten,
    hookimpl,
    on_host,
)

from ._remote import Fetched, Remote
from ._worker import Ref, living

_ANYTHING = Placement()  # the worker casts inputs and moves them to the guest's device
_seeds: Iterator[int] | None = None


class RemoteHandle(Handle):
    native: Remote

    @property
    def framework(self) -> str:
        """What a checkpoint records, so that it is the same as without isolation."""
        return self.native.framework


@hookimpl
def convert_inputs(arrays: Sequence[Portable], for_model: bool) -> list[NDArray]:
    # A model's arrays are copied on their way to the worker, and once is enough.
    return [on_host(array) if for_model else on_host(array).copy() for array in arrays]


@hookimpl
def adapt(native: Any, params: Any) -> RemoteHandle | None:
    return RemoteHandle(native) if isinstance(native, Remote) and params is None else None


@hookimpl
def forward(
    handle: RemoteHandle, inputs: list[NDArray], structure: Structure, train: bool, wanted: Wanted | None
) -> tuple[list[Any], Structure, Ref | None]:
    residuals = None if wanted is None else Ref(handle.native.worker)
    Y = handle.native.change(
        "forward",
        X=structure.original.unflatten(inputs),
        train=train,
        wanted=wanted and list(wanted),
        key=residuals and residuals.key,
    )
    return *flatten(Y), residuals


@hookimpl
def backward(
    handle: RemoteHandle, residuals: Ref, grads: list[NDArray | None], loss_scale: float
) -> tuple[list[Any], dict[str, Any]]:
    input_grads, weight_grads, layout = handle.native.change(
        "backward", key=residuals.key, grads=grads, loss_scale=float(loss_scale)
    )
    residuals.disown()
    handle.native.learn(layout)
    return input_grads, weight_grads


@hookimpl
def get_variables(handle: RemoteHandle) -> Variables:
    return handle.native.variables()


@hookimpl
def set_variables(handle: RemoteHandle, values: Mapping[str, NDArray]) -> bool:
    handle.native.change("direct", same_names=True, method="set_variables", arguments=[dict(values)])
    return True


@hookimpl
def get_placement() -> Placement:
    return _ANYTHING


@hookimpl
def get_widths(handle: RemoteHandle) -> Widths:
    return handle.native.read("direct", method="get_widths", arguments=[])


@hookimpl
def initialize(
    handle: RemoteHandle, inputs: list[NDArray] | None, structure: Structure | None, widths: Widths
) -> bool:
    X = None if structure is None or inputs is None else structure.original.unflatten(inputs)
    handle.native.change("initialize", X=X, widths=widths)
    return True


class _RemoteSlots(Fetched):
    """One weight's optimizer state, which stays in the worker until a checkpoint reads it."""

    def __init__(self, remote: Remote, names: Sequence[str]) -> None:
        ref = self.ref = Ref(remote.worker)
        super().__init__(names, lambda: remote.fetch("read_slots", key=ref.key))


def _hand_over(remote: Remote, names: Sequence[str], slots: Sequence[Slots]) -> list[Ref]:
    """Move to the worker the slots that are not there yet, and return what it calls each."""
    held: list[Any] = [kept.arrays for kept in slots]
    new = []
    for index, (name, arrays) in enumerate(zip(names, held, strict=True)):
        if not isinstance(arrays, _RemoteSlots):
            held[index] = _RemoteSlots(remote, list(arrays))
            new.append([held[index].ref.key, name, arrays])
    remote.read("create_slots", slots=new)
    for kept, arrays in zip(slots, held, strict=True):
        kept.arrays = arrays
    return [arrays.ref for arrays in held]


@hookimpl
def create_optimizer(
    handle: RemoteHandle, rule: Rule, names: Sequence[str], slots: Sequence[Slots]
) -> Stepper:
    # The guest's own stepper gives the very bits that it would without isolation, and the weights stay put.
    remote = handle.native
    ref, keys = Ref(remote.worker), [each.key for each in _hand_over(remote, names, slots)]
    remote.change("create_optimizer", same_names=True, key=ref.key, rule=rule, names=list(names), slots=keys)

    def stepper(grads: Sequence[NDArray], step: Step) -> None:
        remote.change("step", same_names=True, key=ref.key, grads=list(grads), step=list(step))

    return stepper


class _RemoteOptimizer:
    def __init__(self, remote: Remote) -> None:
        self.remote = remote
        self.ref = Ref(remote.worker)
        remote.read("adapt_optimizer", key=self.ref.key)

    def _call(self, method: str, *arguments: Any) -> Any:
        return self.remote.change(
            "native_optimizer", same_names=True, key=self.ref.key, method=method, arguments=arguments
        )

    def step(self, grads: Mapping[str, NDArray]) -> None:
        self._call("step", dict(grads))

    def get_state(self) -> Mapping[str, NDArray]:
        return self._call("get_state")

    def set_state(self, state: Mapping[str, NDArray]) -> None:
        self._call("set_state", dict(state))


@hookimpl
def adapt_optimizer(handle: RemoteHandle, optimizer: Any) -> _RemoteOptimizer:
    if optimizer is not handle.native:
        raise ArgumentError(
            "a native optimizer must live beside its model. Have the factory return "
            "cg.wrap(native, optimizer=...)."
        )
    return _RemoteOptimizer(handle.native)


@hookimpl
def seed(value: int) -> bool:
    global _seeds
    _seeds = itertools.count(value)
    for worker in list(living):
        worker.seed = value
    return True


def next_seed() -> int | None:
    """Return a new worker's seed. Each has its own, so that two calls of a factory differ."""
    return None if _seeds is None else next(_seeds) % 2**32


@hookimpl
def reseed(handle: RemoteHandle, value: int) -> bool:
    handle.native.read("direct", method="reseed", arguments=[int(value)])
    return True


@hookimpl
def get_random_state(handle: RemoteHandle) -> Mapping[str, NDArray]:
    return handle.native.read("direct", method="get_random_state", arguments=[])


@hookimpl
def set_random_state(handle: RemoteHandle, state: Mapping[str, NDArray]) -> bool:
    handle.native.read("direct", method="set_random_state", arguments=[dict(state)])
    return True


@hookimpl
def serialize(handle: RemoteHandle) -> Mapping[str, NDArray]:
    return handle.native.read("direct", method="serialize", arguments=[])


@hookimpl
def deserialize(handle: RemoteHandle, arrays: Mapping[str, NDArray]) -> bool:
    handle.native.change("direct", method="deserialize", arguments=[dict(arrays)])
    return True


@hookimpl
def read_native(handle: RemoteHandle, path: Path) -> Mapping[str, NDArray] | None:
    return handle.native.read("read_native", path=str(path.absolute()))


@hookimpl
def write_native(handle: RemoteHandle, path: Path) -> bool:
    handle.native.read("write_native", path=str(path.absolute()))
    return True


@hookimpl
def resize(handle: RemoteHandle, side: Side, width: int) -> bool:
    handle.native.change("resize", side=side, width=width)
    return True
