"""Hooks as an outside author might write them, for the `types` session. This file is never run.

Each `type: ignore` marks a mistake that `crossgrad.mypy_plugin` must report: mypy fails on an unused one.
"""

import contextlib
from collections.abc import Generator, Iterable, Iterator, Mapping
from typing import Any, Protocol

import pluggy

from crossgrad import hookspecs
from crossgrad.plugin import Handle, Structure, Variables, Wanted, hookimpl


class OwnHandle(Handle):
    pass


class HasWeights(Protocol):
    weights: dict[str, Any]


# These are right.


@hookimpl
def adapt(params: Any, native: object) -> OwnHandle:
    return OwnHandle(native, params)


@hookimpl
def get_variables(handle: HasWeights) -> Variables:
    return Variables(handle.weights)


@hookimpl(trylast=True)
def set_variables(handle: OwnHandle, values: Iterable[str], own_option: int = 0) -> bool:
    return True


@hookimpl(wrapper=True)
def gradient_norm() -> Generator[None, float, float]:
    return (yield)


@hookimpl(specname="seed")
def seed_generators(value: int) -> None:
    pass


@hookimpl(optionalhook=True)
def hook_of_a_later_release(anything: int) -> None:
    pass


other_projects_marker = pluggy.HookimplMarker("other")


@other_projects_marker
def not_ours(anything: int) -> None:
    pass


# The decorators leave a function's own type as it was.
set_variables(3, [])  # type: ignore[arg-type]

# These are wrong.


@hookimpl
def froward() -> None:  # type: ignore[misc]
    pass


@hookimpl
def forward(
    handle: int,  # type: ignore[arg-type]
    inputs: list[Any],
    structure: Structure,
    training: bool,  # type: ignore[call-arg]
    wanted: Wanted,  # type: ignore[arg-type]
    train: bool = False,  # type: ignore[call-arg]
) -> None:
    pass


@hookimpl
def list_devices() -> str:  # type: ignore[return-value]
    return "cpu"


@hookimpl(wrapper=True)
def backward(gradients: list[Any]) -> Generator[None, Any, Any]:  # type: ignore[call-arg]
    return (yield)


@hookspecs.hookimpl(specname="seed")
def seed_with_text(value: str) -> None:  # type: ignore[arg-type]
    pass


@hookimpl
def to_device(handel, device):  # type: ignore[call-arg, no-untyped-def]
    pass


@hookimpl
@contextlib.contextmanager
def fix_draws(handle: str) -> Iterator[None]:  # type: ignore[arg-type]
    yield


class HooksInAClass:
    @hookimpl
    def serialize(self, handle: OwnHandle) -> Mapping[str, Any]:
        return {}

    @hookimpl
    def resize(self, width: str) -> bool:  # type: ignore[arg-type]
        return True
