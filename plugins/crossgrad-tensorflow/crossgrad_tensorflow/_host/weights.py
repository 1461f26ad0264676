"""The Keras variables that stand for an embedded model's weights and state."""

from collections.abc import Sequence
from typing import Any, NoReturn

import keras
import tensorflow as tf

from crossgrad import NotSupportedError
from crossgrad.embedding import Guest
from crossgrad.keras_support import variable_name

from .._compat.hosting import ObservedVariable, in_xla
from .._compat.storage import read_all
from .._compat.variables import storage_of
from .callbacks import callback, holding
from .steps import DONE, AfterStep, Steps


def cannot_export(guest: Guest) -> NotSupportedError:
    return NotSupportedError(
        f"{guest.name!r} is embedded, and runs in Python, so Keras cannot export it. Put "
        "cg.translate(layer.model, 'tensorflow', X) in its place, which can be exported. To keep it "
        "embedded, use save with a .keras file, or save_weights."
    )


class VariableStore:
    """How the core reads and writes the host's variables."""

    def read(self, variables: Sequence[keras.Variable]) -> Sequence[keras.Variable]:
        return variables

    def write(self, variable: keras.Variable, value: tf.Tensor) -> None:
        with tf.init_scope():
            storage_of(variable).assign(value)


class GuestVariable(ObservedVariable):
    """A variable that keeps up with the native model, which users may read and write directly."""

    _target: tuple[Guest, str]
    _is_exposed = True

    def numpy(self) -> Any:
        """`get_weights` reads variables without asking their layer, so a native write is taken in here."""
        if self._is_exposed and tf.executing_eagerly():
            guest, name = self._target
            with holding(guest):
                guest.sync({name: read_all([storage_of(self)])[0]})
        return super().numpy()

    def _write_through(self, value: tf.Tensor) -> list[bool]:
        guest, name = self._target
        with holding(guest):
            guest.take_assigned({name: value})
        return [True]

    def refuse_export(self) -> NoReturn:
        guest, _ = self._target
        raise cannot_export(guest)


class GuestState(GuestVariable):
    """A running statistic or the like."""

    _comes_from_guest = False

    def attach(self, guest: Guest, name: str) -> None:
        self._target = guest, name

    def assign_from_pass(self, value: Any) -> None:
        """Assign what the guest already holds."""
        self._comes_from_guest = True
        try:
            self.assign(value)
        finally:
            self._comes_from_guest = False

    def already_holds(self, value: tf.Tensor) -> bool:
        return False

    def after_assignment(self, value: tf.Tensor) -> None:
        if not self._comes_from_guest and tf.executing_eagerly():
            self._write_through(value)


class GuestWeight(GuestVariable):
    """A weight, which also passes on an optimizer's steps and what a graph assigns."""

    _after_step: AfterStep | None = None

    def attach(self, steps: Steps, name: str, *, is_exposed: bool) -> None:
        self._target = steps.guest, name
        self._is_exposed = is_exposed
        self._after_step = AfterStep(steps, name)
        if is_exposed or name in steps.guest.constrained:
            self.constraint = self._after_step

    @property
    def constraint(self) -> Any:
        """Steps are followed from the moment that another host holds the weight too."""
        given = super().constraint
        if given is None and self._after_step is not None and self._target[0].has_other_hosts:
            return self._after_step
        return given

    @constraint.setter
    def constraint(self, value: Any) -> None:
        keras.Variable.constraint.fset(self, value)

    def already_holds(self, value: tf.Tensor) -> bool:
        return isinstance(self.constraint, AfterStep) and self.constraint.has_just_returned(value)

    def after_assignment(self, value: tf.Tensor) -> None:
        guest, _ = self._target
        if not (self._is_exposed or guest.has_other_hosts) or in_xla():
            return
        if tf.executing_eagerly():
            self._write_through(value)
        else:
            assigned = tf.convert_to_tensor(storage_of(self))
            callback(guest, self._write_through, [assigned], like=[DONE], may_assign=[self])


def make_variables(guest: Guest, order: Sequence[str]) -> tuple[dict[str, keras.Variable], list[str]]:
    """Return a variable for each weight and then for all state, and the names of the state.

    The names in `order` keep that order. Variables that another layer already holds are shared with it.
    """
    params, state = guest.variables()
    # A graph assigns new state some time after a pass. Meanwhile another layer's copy would undo it.
    held, frozen, is_exposed = guest.held(state=True), guest.frozen, guest.is_exposed
    positions = {name: position for position, name in enumerate(order)}
    variables: dict[str, keras.Variable] = {}
    steps = Steps(guest, variables)
    for name in sorted(params, key=lambda name: positions.get(name, len(positions))):
        if name in held:
            variables[name] = held[name]
            continue
        weight = GuestWeight(
            params[name], trainable=name not in frozen, autocast=False, name=variable_name(name)
        )
        weight.attach(steps, name, is_exposed=is_exposed)
        variables[name] = weight
    # A step leaves state alone, and a graph may have read it before the last pass, so `steps` gets none.
    variables = dict(variables)
    for name, value in state.items():
        if name in held:
            variables[name] = held[name]
            continue
        variables[name] = GuestState(value, trainable=False, autocast=False, name=variable_name(name))
        variables[name].attach(guest, name)
    return variables, list(state)
