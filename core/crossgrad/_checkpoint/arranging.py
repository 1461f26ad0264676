"""A file's tensors as the model's own library would name and shape them, such as transformers."""

from __future__ import annotations

import functools
from collections.abc import Callable

from .._kernel.arrays import NDArray, numpy_dtype
from .._kernel.contract import Spec
from .._kernel.errors import CheckpointError
from .._training.arrangement import Arrangement, Conversion
from .._training.layer import WrappedLayer
from .container import TensorType
from .reader import ArraySource, Source


def arranged(source: Source, layer: WrappedLayer) -> Source:
    """Return the source as the layer's plugin arranges it, or as it is if the plugin declines."""
    specs = {
        name: Spec(tensor_type.shape, numpy_dtype(tensor_type.dtype))
        for name, tensor_type in source.types.items()
        if tensor_type.storable
    }
    arrangement = layer.hooks.arrange_stored(layer.handle, specs)
    return source if arrangement is None else _ArrangedSource(source, arrangement)


class _ArrangedSource(Source):
    """Keeps the stored tensors' order, and only the latest conversion's results."""

    def __init__(self, stored: Source, arrangement: Arrangement) -> None:
        super().__init__({})
        self.optional = arrangement.optional
        self._stored = stored
        self._readers: dict[str, Callable[[], NDArray]] = {}
        self._origins: dict[str, str] = {}
        self._latest: tuple[Conversion, Source] | None = None
        self._positions = {name: position for position, name in enumerate(stored.types)}
        conversion_of = {name: each for each in arrangement.conversions for name in each.sources}
        for name, tensor_type in stored.types.items():
            conversion = conversion_of.get(name)
            if conversion is None and name not in arrangement.ignored:
                read = functools.partial(stored.read, name)
                self._add(arrangement.renamed.get(name, name), tensor_type, read, origin=name)
            elif conversion is not None and name == conversion.sources[0]:
                for result, spec in conversion.results.items():
                    read = functools.partial(self._read_converted, conversion, result)
                    self._add(result, TensorType.of(spec), read, origin=name)

    def _add(self, name: str, tensor_type: TensorType, read: Callable[[], NDArray], origin: str) -> None:
        if name in self.types:
            raise CheckpointError(
                f"its tensors {self._origins[name]!r} and {origin!r} both stand for {name!r}. Remove one."
            )
        self.types[name], self._readers[name], self._origins[name] = tensor_type, read, origin

    def _read_converted(self, conversion: Conversion, name: str) -> NDArray:
        if self._latest is None or self._latest[0] is not conversion:
            self._latest = None
            in_order = sorted(conversion.sources, key=self._positions.__getitem__)
            arrays = {source: self._stored.read(source) for source in in_order}
            results = conversion.run([arrays[source] for source in conversion.sources])
            self._latest = conversion, ArraySource(results)
        return self._latest[1].read(name)

    def read(self, name: str) -> NDArray:
        return self._readers[name]()

    def check_unchanged(self) -> None:
        self._stored.check_unchanged()
