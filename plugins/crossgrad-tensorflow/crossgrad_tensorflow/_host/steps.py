"""Follows a Keras optimizer's steps: writes them through to the guest, and applies the guest's constraints.

An optimizer writes straight to the variables' storage. The only thing that it calls afterwards is each
stepped variable's constraint, whose result it assigns. It has made all its updates before the first of those.
"""

import weakref
from typing import Any

import keras
import tensorflow as tf

from crossgrad import NotSupportedError
from crossgrad.embedding import Guest

from .._arrays import same_buffer
from .._compat.hosting import in_xla
from .._compat.storage import read_all
from .._compat.variables import storage_of
from .callbacks import callback, holding

DONE = tf.TensorSpec((), tf.bool)

# For each graph being traced: whose guest was last brought up to date, and the graph's size at that point.
_up_to_date: weakref.WeakKeyDictionary[tf.Graph, tuple["Steps", int]] = weakref.WeakKeyDictionary()


class Steps:
    """Gives a guest all of a step's results at once, when the first of its weights reports the step."""

    def __init__(self, guest: Guest, variables: dict[str, keras.Variable]) -> None:
        self.guest = guest
        self.variables = variables
        # What an eager step has written through, for the weights that have yet to report it.
        self._written: dict[str, tf.Tensor] = {}

    def follow(self, name: str) -> tf.Tensor:
        """Finish a weight's step on both sides, and return the value that it then holds."""
        guest, storage = self.guest, storage_of(self.variables[name])
        is_constrained = name in guest.constrained

        def constrain() -> list[bool]:
            guest.constrain([name])
            return [True]

        if tf.executing_eagerly():
            with holding(guest):
                self._write_through(name)
                if is_constrained:
                    constrain()
            return read_all([storage])[0]
        if not in_xla():
            self._trace_write_through()
            if is_constrained:
                # Callbacks run in the order in which they were traced.
                callback(guest, constrain, [], like=[DONE], may_assign=self.variables.values())
        elif is_constrained:
            raise NotSupportedError(
                f"the constraint on {name!r} of the embedded {guest.name!r} runs in Python, so XLA cannot "
                "compile the optimizer's step. Pass jit_compile=False."
            )
        value = tf.convert_to_tensor(storage)
        graph = tf.compat.v1.get_default_graph()
        _up_to_date[graph] = self, graph.version
        return value

    def _write_through(self, name: str) -> None:
        written = self._written.pop(name, None)
        if written is None or not same_buffer(written, read_all([storage_of(self.variables[name])])[0]):
            values = dict(
                zip(self.variables, read_all(list(map(storage_of, self.variables.values()))), strict=True)
            )
            self.guest.sync(values)
            self._written = {key: value for key, value in values.items() if key != name}

    def _trace_write_through(self) -> None:
        graph = tf.compat.v1.get_default_graph()
        if _up_to_date.get(graph) == (self, graph.version):  # no operation has been added since
            return

        def write_through(*values: tf.Tensor) -> list[bool]:
            self.guest.sync(dict(zip(self.variables, values, strict=True)))
            return [True]

        variables = self.variables.values()
        values = [tf.convert_to_tensor(storage_of(variable)) for variable in variables]
        callback(self.guest, write_through, values, like=[DONE], may_assign=variables)


class AfterStep(keras.constraints.Constraint):  # type: ignore[misc]
    """The constraint of an embedded weight. It leaves the value alone unless the guest has a constraint."""

    def __init__(self, steps: Steps, name: str) -> None:
        self._steps = steps
        self._name = name
        self._result: tf.Tensor | None = None

    def __call__(self, weight: Any) -> tf.Tensor:
        variable = self._steps.variables[self._name]
        if weight is variable or weight is storage_of(variable):
            self._result = self._steps.follow(self._name)
            return self._result
        if self._name in self._steps.guest.constrained:
            raise NotSupportedError(
                f"the constraint on {self._name!r} is the embedded {self._steps.guest.name!r}'s own, and "
                "applies only to that weight. Call it on the variable itself."
            )
        return tf.convert_to_tensor(weight)

    def has_just_returned(self, value: tf.Tensor) -> bool:
        """Return whether the weight is being assigned this constraint's result, which it already holds."""
        result, self._result = self._result, None
        return value is result
