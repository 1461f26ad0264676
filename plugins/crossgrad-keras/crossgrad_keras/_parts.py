"""What a Keras model holds, as the core sees it."""

from collections.abc import Mapping
from typing import Any

import keras

from crossgrad import NotSupportedError
from crossgrad.keras_support import ModelParts
from crossgrad.plugin import is_differentiable, is_float, numpy_dtype

from ._compat import BOOKKEEPING, storage_of, sublayers_of, submodules_of


class Parts(ModelParts):
    """A model's layers and variables at one moment.

    Attributes:
        params: The weights, frozen ones too.
        trained: Those of them that are not frozen.
        frozen: The others.
        state: The variables that are no weights.
        dtypes: The distinct floating-point dtypes of the weights.
        is_built: False while a layer waits for its first input to make its weights.
    """

    def __init__(self, root: keras.Layer) -> None:
        super().__init__(keras)
        self._unmade: list[keras.Variable] = []
        self.visit(root, "")
        self.params = self.weights()
        dtypes = {name: numpy_dtype(weight.dtype) for name, weight in self.params.items()}
        self.trained = {
            name: weight
            for name, weight in self.params.items()
            if weight.trainable and is_differentiable(dtypes[name])
        }
        self.frozen = {name: weight for name, weight in self.params.items() if name not in self.trained}
        self.state = {name: variable for name, variable in self.found.items() if name not in self.params}
        self.dtypes = tuple(dict.fromkeys(filter(is_float, dtypes.values())))
        self.is_built = not self.waits_for_weights()
        self._trainable_flags = self._flags()

    def _flags(self) -> list[bool]:
        return [variable.trainable for variable in self.found.values()]

    def is_current(self) -> bool:
        """Return whether the model still holds the same objects, with the same weights frozen."""
        is_same = self.holds_the_same() and self._flags() == self._trainable_flags
        return is_same and all(storage_of(variable) is None for variable in self._unmade)

    def exists(self, variable: keras.Variable) -> bool:
        if storage_of(variable) is None:
            self._unmade.append(variable)
        return storage_of(variable) is not None

    def enter(self, owner: keras.Layer, name: str) -> None:
        super().enter(owner, name)
        self.watch(submodules_of(owner).values())
        if isinstance(owner, keras.layers.TorchModuleWrapper) and list(owner.module.buffers()):
            raise NotSupportedError(
                f"the torch module in {name or owner.name!r} has buffers, which Keras does not list, so they "
                "would be neither saved nor restored. Put cg.embed(module, 'keras') in its place."
            )

    def attributes_of(self, owner: keras.Layer) -> Mapping[str, Any]:
        # torch keeps sublayers apart from other attributes. A shared layer goes by its first name, so the
        # order of assignment is recovered from the order in which the owner got its sublayers.
        attributes = {**submodules_of(owner), **super().attributes_of(owner)}
        kept = [(key, value) for key, value in attributes.items() if key not in BOOKKEEPING]
        if not submodules_of(owner):
            return dict(kept)
        positions = {id(layer): position for position, layer in enumerate(sublayers_of(owner))}
        return dict(sorted(kept, key=lambda item: _first_position(item[1], positions)))


def _first_position(value: Any, positions: Mapping[int, int]) -> int:
    """Return the position of the first sublayer that a value is or holds, or one after the last."""
    if isinstance(value, list | tuple | dict):
        children = value.values() if isinstance(value, dict) else value
        return min((_first_position(child, positions) for child in children), default=len(positions))
    return positions.get(id(value), len(positions))
