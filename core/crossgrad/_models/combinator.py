"""What the models that are made of other models have in common."""

from __future__ import annotations

import functools
import textwrap
from collections.abc import Sequence
from typing import Any, ClassVar

from .._kernel.errors import ArgumentError, CrossgradError, NotSupportedError, with_context
from .._training.layer import WrappedLayer
from .._training.layer_set import LayerSet
from .._training.model_pass import Backward, Pass
from .model import Model, as_model
from .running import run_wiring
from .wiring import Combination, Kind, Wiring, leaves_of


class NotOneLayerError(NotSupportedError, AttributeError):
    """A combination of models was asked for what only a single wrapped model has."""


class Combinator(Model):
    """A model that is made of other models. What each kind does with them is in `Flow.walk`."""

    _kind: ClassVar[Kind]
    _axis = -1

    def __init__(self, models: list[Model]) -> None:
        self._models = models
        # Kept, because a pickle with a cycle asks for them while the models are still being restored.
        self._distinct = list(LayerSet((leaf.prefix, leaf.layer) for leaf in leaves_of(self._wiring())))

    @property
    def _layer(self) -> WrappedLayer:  # type: ignore[override]
        raise NotOneLayerError(
            f"a {self._kind} has no single native object or framework. Ask one of its `layers`."
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("convert_inputs", "convert_outputs"):
            raise NotOneLayerError(f"a {self._kind} has no {name} of its own. Set it on one of its `layers`.")
        super().__setattr__(name, value)

    @property
    def name(self) -> str:
        return self._kind

    @property
    def layers(self) -> list[Model]:
        return list(self._models)

    def _wiring(self, prefix: str = "") -> Wiring:
        parts = []
        for index, model in enumerate(self._models):
            parts.append(model._wiring(f"{prefix}{index}."))
        return Combination(self._kind, prefix, parts, self._axis)

    @functools.cached_property
    def _wiring_to_run(self) -> Wiring:
        """Made once, which is safe for running: a leaf's `run` looks its converters up in each call."""
        return self._wiring()

    def _members(self) -> list[tuple[str, WrappedLayer]]:
        return self._distinct

    def _is_plain(self) -> bool:
        return False

    def _run(self, X: Any, run: Pass, prefix: str) -> tuple[Any, Backward | None]:
        assert not prefix, "the outermost combinator runs all the leaves"
        return run_wiring(self._wiring_to_run, X, run)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        state.pop("_wiring_to_run", None)
        return state

    def __repr__(self) -> str:
        rows = "".join(f"{index}: {model!r}\n" for index, model in enumerate(self._models))
        if self._axis != -1:
            rows += f"axis={self._axis}\n"
        return f"{self._kind}(\n{textwrap.indent(rows, '  ')})"


def as_models(layers: Sequence[Any], kind: Kind) -> list[Model]:
    """Wrap those of a combinator's arguments that are not yet models."""
    if not layers:
        raise ArgumentError(f"a {kind} needs at least one layer")
    wrapped: dict[int, Model] = {}  # by id, so that a native object given twice is one layer
    for index, layer in enumerate(layers):
        if id(layer) not in wrapped:
            try:
                wrapped[id(layer)] = as_model(layer)
            except CrossgradError as error:
                context = f"cannot chain layer {index}" if kind == "chain" else f"layer {index} of {kind}"
                raise with_context(error, context) from error.__cause__
    return [wrapped[id(layer)] for layer in layers]
