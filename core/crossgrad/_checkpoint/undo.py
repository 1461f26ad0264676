"""Puts a model back as it was when a load fails half way."""

from __future__ import annotations

import contextlib
import functools
import tempfile
from collections.abc import Callable, Iterator, Mapping
from types import TracebackType
from typing import Any, Self

from .._kernel.arrays import NDArray
from .._kernel.convert import admit, to_numpy
from .._training.interrupts import uninterrupted
from .._training.layer import WrappedLayer
from .container import TensorType
from .reader import bytes_of, empty

# The most that is held at once, apart from one larger tensor: of old values, and again of new ones.
_BUDGET = 2**23

Readers = Mapping[str, Callable[[], NDArray]]


def _batches(readers: Readers) -> Iterator[dict[str, NDArray]]:
    """Yield one dict again and again, emptied in between so that its arrays are freed."""
    batch: dict[str, NDArray] = {}
    size = 0
    for name, read in readers.items():
        batch[name] = read()
        size += batch[name].nbytes
        if size >= _BUDGET:
            yield batch
            batch.clear()
            size = 0
    if batch:
        yield batch


def adopt(layer: WrappedLayer, arrays: Mapping[str, NDArray], device: str) -> dict[str, Any]:
    """Return new arrays, which nothing else holds, as the layer's framework's."""
    admitted = admit(list(arrays.values()), layer.framework, device, private=False) if arrays else []
    return dict(zip(arrays, admitted, strict=True))


def assign(layer: WrappedLayer, readers: Readers) -> None:
    """Load arrays through the `deserialize` hook, a few at a time."""
    device = layer.device
    try:
        for batch in _batches(readers):
            layer.hooks.deserialize(layer.handle, adopt(layer, batch, device))
    finally:
        layer.mark_changed(readers)


class Undo:
    """A context that, if its block raises, runs the steps given to it in reverse order.

    Old values past a few megabytes wait in a nameless temporary file, so that a large model is not
    in memory twice. Where that file cannot be written they stay in memory.
    """

    def __init__(self) -> None:
        self._steps: list[Callable[[], object]] = []
        self._held = 0
        self._file: Any = None
        self._can_spill = True

    def __enter__(self) -> Self:
        return self

    @uninterrupted
    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            while error is not None and self._steps:
                try:
                    self._steps.pop()()
                except Exception as failure:
                    error.add_note(f"Putting the model back failed too, so it may have changed: {failure!r}")
        finally:
            self._steps.clear()
            if self._file is not None:
                with contextlib.suppress(OSError):
                    self._file.close()

    def add(self, step: Callable[..., object], *args: Any) -> None:
        self._steps.append(functools.partial(step, *args))

    def set(self, target: object, attribute: str, value: Any) -> None:
        self.add(setattr, target, attribute, getattr(target, attribute))
        setattr(target, attribute, value)

    def keep(self, arrays: Mapping[str, Any]) -> Readers:
        """Copy arrays of any frameworks, and return for each a function that gives the copy."""
        return {name: self._keep(to_numpy(array)) for name, array in arrays.items()}

    def _keep(self, array: NDArray) -> Callable[[], NDArray]:
        if self._can_spill and self._held + array.nbytes > _BUDGET:
            try:
                return self._spill(array)
            except OSError:
                self._can_spill = False
        self._held += array.nbytes
        copy = array.copy()
        return lambda: copy

    def _spill(self, array: NDArray) -> Callable[[], NDArray]:
        if self._file is None:
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (closed on exit)
        tensor_type, start = TensorType.of(array), self._file.seek(0, 2)
        data = bytes_of(array.astype(array.dtype.newbyteorder("="), "C", copy=False))
        while data:
            data = data[self._file.write(data) :]

        def read() -> NDArray:
            copy = empty(tensor_type)
            self._file.seek(start)
            rest = bytes_of(copy)
            while rest and (count := self._file.readinto(rest)):
                rest = rest[count:]
            return copy

        return read
