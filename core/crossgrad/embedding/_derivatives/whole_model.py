"""Steps applied to a whole model: by its framework if it is one layer, and by the chain rule otherwise."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._kernel.arrays import NDArray
from ..._kernel.contract import Spec
from ..._kernel.tree import Structure, flatten
from ..._models.leaf import Leaf
from ..._models.merging import add_arrays, joined_spec, sum_spec
from ..._models.model import Internals
from ..._models.nested_flow import NestedFlow
from ..._training.derivative import Derivative, Outcome, compose
from ..._training.penalties import Counted
from . import stand_ins
from .boxes import BoxTransforms, Node, first_example
from .hook import Results
from .nodes import Use
from .stand_ins import node_in_host


class _Held(NamedTuple):
    """Marks an array or a box, so that it is found in a nested value."""

    array: Any


def _spec(array: Any) -> Spec:
    return Spec(array.shape, array.dtype)


class WholeModel:
    """One evaluation of a derivative. The model must hold the variables' values, or their first example.

    Args:
        model: The model.
        structure: What its inputs are nested in.
        derivative: What is asked for, with the model's full names.
        host: The host's name.
        train: Training mode.
    """

    def __init__(
        self, model: Internals, structure: Structure, derivative: Derivative, *, host: str, train: bool
    ) -> None:
        self._model = model
        self._structure = structure
        self._derivative = derivative
        self._host = host
        self._train = train
        self._counted: Counted = {}

    def evaluate(self, arrays: Sequence[NDArray]) -> tuple[Results, Outcome]:
        """Return the results, and the outputs of the first example."""
        wiring, steps = self._model.wiring, self._derivative.steps
        if isinstance(wiring, Leaf):
            use = self._use(wiring, self._structure, self._derivative, is_alone=True)
            return use.evaluate(steps, arrays), use.outcome
        transforms = BoxTransforms(self._add, first=node_in_host(self._host, stand_ins.first, 2))
        results, _ = compose(self._walk, steps, transforms)(arrays)
        return results, self._outcome

    def _use(self, leaf: Leaf, structure: Structure, derivative: Derivative, *, is_alone: bool) -> Use:
        return Use(
            leaf,
            structure,
            derivative,
            host=self._host,
            train=self._train,
            counted=self._counted,
            is_alone=is_alone,
        )

    def _walk(self, operands: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        count, returns_loss = self._derivative.input_count, self._derivative.losses == "return"
        variables = dict(zip(self._derivative.names, operands[count:], strict=False))
        variables |= {alias: variables[first] for alias, first in self._model.layers.index().aliases.items()}
        losses: list[Any] = []
        flow = NestedFlow(
            run_leaf=functools.partial(self._run_leaf, variables, losses),
            add_arrays=lambda y, x: _Held(self._add(y.array, x.array)),
            join_arrays=lambda parts, axis: _Held(self._join([part.array for part in parts], axis)),
            array_type=_Held,
        )
        Y = flow.walk(self._model.wiring, self._structure.unflatten(list(map(_Held, operands[:count]))))
        held, structure = flatten(Y, _Held)
        outputs = [each.array for each in held]
        self._outcome = Outcome(list(map(first_example, outputs)), structure)
        if returns_loss:
            outputs.append(functools.reduce(self._add, losses) if losses else None)
        return outputs, []

    def _run_leaf(self, variables: Mapping[str, Any], losses: list[Any], leaf: Leaf, X: Any) -> Any:
        held, structure = flatten(X, _Held)
        prefix, own = self._model.layers.prefixes[leaf.layer], leaf.layer.variables()
        names = tuple(name for name in (*own.params, *own.state) if prefix + name in variables)
        derivative = dataclasses.replace(self._derivative, input_count=len(held), names=names)
        use = self._use(leaf, structure, derivative, is_alone=False)
        results = Node(use.evaluate)(
            [*(x.array for x in held), *(variables[prefix + name] for name in names)]
        )
        if derivative.losses == "return" and (loss := results.pop()) is not None:
            losses.append(loss)
        return use.outcome.structure.unflatten(list(map(_Held, results)))

    def _add(self, first: Any, second: Any) -> Any:
        if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
            return np.asarray(add_arrays(first, second))
        dtype = sum_spec(_spec(first), _spec(second)).dtype
        return node_in_host(self._host, stand_ins.add, 2, dtype=dtype.name)([first, second])[0]

    def _join(self, parts: list[Any], axis: int) -> Any:
        dtype = joined_spec(list(map(_spec, parts)), axis).dtype
        return node_in_host(self._host, stand_ins.join, len(parts), axis=axis, dtype=dtype.name)(parts)[0]
