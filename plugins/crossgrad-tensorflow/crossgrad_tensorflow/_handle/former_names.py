"""The names that the first release gave, which knew neither tf_keras nor SavedModels.

It took a layer of tf_keras for a plain `tf.Module`. So it stored a model's step counters, and of a sequential
or functional model only the layers that an attribute leads to. It did not look inside a loaded model.
"""

from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from crossgrad.keras_support import ModelParts
from crossgrad.plugin import FormerNames, NDArray

from .._compat.randomness import state_of
from .._compat.variables import is_tracking_attribute, storage_of
from .parts import Parts


class _FormerParts(ModelParts):
    def __init__(self, root: Any, today: Parts) -> None:
        super().__init__(keras)
        self.variable_types, self.generator_types = today.variable_types, today.generator_types
        self.owner_types = today.owner_types
        self.visit(root, "")

    def exists(self, variable: Any) -> bool:
        return storage_of(variable) is not None

    def attributes_of(self, owner: Any) -> Mapping[str, Any]:
        attributes = super().attributes_of(owner)
        return {key: attributes[key] for key in attributes if not is_tracking_attribute(key)}


def find_former_names(root: Any, today: Parts) -> FormerNames:
    former = _FormerParts(root, today)
    names = {id(variable): name for name, variable in today.found.items()}
    generators = {id(state_of(generator)): name for name, generator in today.generators.items()}
    weights = former.weights()
    unlisted = {old: storage_of(each) for old, each in former.found.items() if id(each) not in names}

    def write_unlisted(values: Mapping[str, NDArray]) -> None:
        with tf.init_scope():
            for old, value in values.items():
                unlisted[old].assign(value)

    return FormerNames(
        variables={old: names.get(id(variable)) for old, variable in (weights | former.found).items()},
        weights=weights.keys(),
        aliases=former.aliases,
        random_state={
            old: generators.get(id(state_of(each)), old) for old, each in former.generators.items()
        },
        unlisted=unlisted,
        write_unlisted=write_unlisted,
    )
