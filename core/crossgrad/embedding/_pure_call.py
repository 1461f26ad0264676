"""A call on variables that the host passes in, which leaves the model as it was."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from .._kernel.arrays import Portable
from .._kernel.convert import export_named
from .._training.interrupts import delays_interrupts
from ._call import Call, Gradients
from ._loan import Loan
from ._values import by_layer


def _copy(array: Portable) -> Portable:
    return np.array(array, order="C") if isinstance(array, np.ndarray) else array.astype(array.dtype)


class PureCall(Call):
    """A `Call` that runs on a loan of the host's values, and keeps the loan beside its residuals.

    Attributes:
        constrained: The weights to which the guest's constraints are applied before the pass.
    """

    constrained: Collection[str] = ()
    _loan: Loan | None = None

    def run_on(
        self, inputs: Sequence[Any], values: Mapping[str, Any], *, also: Collection[str]
    ) -> tuple[list[Portable], dict[str, Portable], set[str]]:
        """Return the outputs, the new variables, and the names of the weights that the pass wrote to.

        In training the new variables are the state, those weights, and the weights in `also`.
        """
        given = by_layer(self._layers, values)
        loan = Loan(self._layers, given)
        record = self.wanted is not None and loan.keeps_residuals
        with loan.active():
            self._constrain()
            outputs = self.run(inputs, record=record, keep_state=False)
            if not loan.keeps_residuals:  # an output may be a view of a variable that is about to change back
                outputs = list(map(_copy, outputs))
        if record and loan.keeps_residuals:
            self._loan = loan
        else:
            self.release()
        if not self.train:
            return outputs, {}, set()
        written, arrays = loan.written(given), loan.arrays()
        state = self._layers.gather(lambda layer: dict.fromkeys(layer.variables().state))
        names = [*state, *also, *sorted(written.difference(also))]
        new_variables = export_named({name: arrays[name] for name in names})
        return outputs, {name: _copy(array) for name, array in new_variables.items()}, written

    def _constrain(self) -> None:
        for layer, own in self._layers.scatter(dict.fromkeys(self.constrained)).items():
            if projected := layer.hooks.constrain(layer.handle, list(own)):
                layer.hooks.set_variables(layer.handle, layer.admit(export_named(projected)))

    def release(self) -> None:
        super().release()
        self._loan = None

    def _is_stale(self) -> bool:
        return False

    @delays_interrupts
    def backward(
        self,
        grads: Sequence[Any],
        inputs: Sequence[Any] = (),
        values: Mapping[str, Any] | None = None,
        *,
        will_repeat: bool = False,
        inputs_only: bool = False,
    ) -> Gradients:
        recorded = self._take_residuals()
        loan, self._loan = self._loan, None
        if recorded and loan:
            with loan.active():
                gradients = self._gradients_of(
                    recorded, grads, will_repeat=will_repeat, inputs_only=inputs_only
                )
            if self._recorded and loan.keeps_residuals:
                self._loan = loan
            return gradients
        with self._on_copies(values):
            return self._replay(grads, inputs, inputs_only=inputs_only)

    @contextlib.contextmanager
    def _on_copies(self, values: Mapping[str, Any] | None) -> Iterator[None]:
        with Loan(self._layers, by_layer(self._layers, values or {})).active():
            self._constrain()
            yield
