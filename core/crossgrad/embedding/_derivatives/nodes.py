"""One use of a layer, as a function that its own framework can give any steps."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ..._kernel.arrays import NDArray, is_float
from ..._kernel.discovery import get_framework
from ..._kernel.errors import CrossgradError
from ..._kernel.loading import hooks_of
from ..._kernel.tree import Structure, flatten
from ..._models.leaf import Leaf
from ..._training.derivative import Derivative, Outcome, Step
from ..._training.layer import WrappedLayer
from ..._training.layer_set import LayerSet
from ..._training.model_pass import Pass
from ..._training.penalties import COUNTED, Counted
from ..._training.snapshots import RandomSnapshot, Snapshot
from .._loan import Loan
from .._witness import require_same_pass, witness_of
from .hook import Results, as_numpy, call_derive, refusal
from .stand_ins import derive_built_in, is_built_in


def require_derivable(leaf: Leaf, host: str) -> None:
    """Raise if it is plain without running the layer that only its backward pass is to be had."""
    framework = get_framework(host) if is_built_in(leaf.layer) else leaf.layer.framework
    if leaf.has_converters:
        raise refusal(leaf.label, "its converter has a hand-written reverse, which has no derivative")
    if leaf.is_overridden:
        raise refusal(leaf.label, "its class overrides predict or begin_update")
    if "derive" not in hooks_of(framework).implemented:
        raise refusal(leaf.label, f"the {framework.name} plugin gives first gradients only")


class Use:
    """One use of a layer in a pass. Its operands are its inputs, and then the variables in `names`.

    The layer must hold the values of those variables, or of their first example. Every evaluation runs the
    layer again, from the variables and the random state that the first one started from.

    Args:
        leaf: The layer.
        structure: What its inputs are nested in.
        derivative: What to ask its plugin for, apart from the steps.
        host: The host's name.
        train: Training mode.
        counted: The pass's record of the regularizers that it has added.
        is_alone: Whether this is the whole model, and so is evaluated only once.

    Attributes:
        outcome: What the first evaluation gave for the first example.
    """

    outcome: Outcome

    def __init__(
        self,
        leaf: Leaf,
        structure: Structure,
        derivative: Derivative,
        *,
        host: str,
        train: bool,
        counted: Counted,
        is_alone: bool,
    ) -> None:
        self._leaf = leaf
        self._layer = leaf.layer
        self._structure = structure
        self._derivative = derivative
        self._host = host
        self._train = train
        self._counted = counted
        self._is_alone = is_alone
        self._start: tuple[Snapshot, RandomSnapshot, Counted] | None = None

    def evaluate(self, steps: tuple[Step, ...], arrays: Sequence[NDArray]) -> Results:
        layer = self._layer
        if self._start is None:
            if not self._is_alone:
                variables = Snapshot.of_state(layer, and_weights=layer.variables().params)
                self._start = variables, RandomSnapshot([layer]), dict(self._counted)
            results, self.outcome = self._run(steps, arrays, self._counted)
            return results
        with self._from_the_start() as counted:
            results, outcome = self._run(steps, arrays, counted)
        expected, found = witness_of(self.outcome.outputs), witness_of(outcome.outputs)
        require_same_pass(layer.name, expected, found, is_coarse=is_coarse([layer], outcome.outputs))
        return results

    @contextlib.contextmanager
    def _from_the_start(self) -> Iterator[Counted]:
        assert self._start is not None
        variables, random_state, counted = self._start
        alone = LayerSet([("", self._layer)])
        with Loan(alone, {self._layer: variables.values}).active(), alone.keeping_random_state():
            random_state.restore()
            yield dict(counted)

    def _run(
        self, steps: tuple[Step, ...], arrays: Sequence[NDArray], counted: Counted
    ) -> tuple[Results, Outcome]:
        if not steps:
            return self._forward(arrays, counted)
        derivative = dataclasses.replace(self._derivative, steps=steps)
        layer = self._layer
        token = COUNTED.set(counted)
        try:
            if is_built_in(layer):
                return derive_built_in(self._host, layer, derivative, arrays, self._structure, self._train)
            return call_derive(layer, derivative, arrays, self._structure, self._train)
        except Exception as error:
            reason = str(error) if isinstance(error, CrossgradError) else f"{type(error).__name__}: {error}"
            raise refusal(self._leaf.label, reason.rstrip(". \n")) from error
        finally:
            COUNTED.reset(token)

    def _forward(self, arrays: Sequence[NDArray], counted: Counted) -> tuple[Results, Outcome]:
        run = Pass(train=self._train, record=False, use_scalers=False)
        run.counted = counted
        returns_loss = self._derivative.losses == "return"
        run.losses = [] if returns_loss else None
        Y, _ = self._leaf.run(self._structure.unflatten(arrays[: self._derivative.input_count]), run)
        native_outputs, structure = flatten(Y)
        outputs = [np.array(y) for y in as_numpy(native_outputs)]
        losses = as_numpy(run.losses or [None]) if returns_loss else []
        return [*outputs, *losses], Outcome(outputs, structure)


def is_coarse(layers: Iterable[WrappedLayer], outputs: Sequence[NDArray]) -> bool:
    """Return whether any of the layers computes in 16 bits, where the order of a sum shows."""
    dtypes = [y.dtype for y in outputs]
    for layer in layers:
        if layer.options.mixed_precision:
            return True
        dtypes += layer.hooks.get_placement(layer.handle).dtypes
    return any(is_float(dtype) and dtype.itemsize < 4 for dtype in dtypes)
