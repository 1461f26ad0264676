"""Variables for JAX, whose traces cannot see side effects.

A trace runs in a frame that holds the values of the variables it uses. They go in as extra
arguments and come out as extra results. Which variables those are is learnt by tracing.
"""

import operator
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import jax
import numpy as np

from crossgrad import StateError

from .._compat.jax import graph_of
from .._passes.pass_key import current_pass_key

Flat = list[Any]


@jax.tree_util.register_pytree_node_class
class Variable:
    """A mutable cell that holds a JAX array, and stands in for it in arithmetic."""

    __array_priority__ = 200

    def __init__(
        self, value: Any, trainable: bool = True, name: str | None = None, copied: bool = False
    ) -> None:
        self._value = value
        self._copied = copied  # True for the copy that JAX makes of an argument, which is read-only
        self.trainable = trainable
        self.name = name

    def read(self) -> Any:
        frame = None if self._copied else _frame.get()
        return self._value if frame is None else frame.read(self)

    def write(self, value: Any) -> None:
        frame = _frame.get()
        if self._copied or (frame is None and isinstance(value, jax.core.Tracer)):
            raise StateError(
                "JAX's own transforms cannot update a variable. Use ops.function, ops.grad and ops.scan "
                "instead of jax.jit, jax.grad and jax.lax.scan."
            )
        if frame is None:
            self._value = value
        else:
            frame.write(self, value)

    def tree_flatten(self) -> tuple[Flat, tuple[bool, str | None]]:
        return [self.read()], (self.trainable, self.name)

    @classmethod
    def tree_unflatten(cls, details: tuple[bool, str | None], values: Flat) -> "Variable":
        return cls(values[0], *details, copied=True)

    def __jax_array__(self) -> Any:
        return self.read()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        return np.array(self.read(), dtype)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.read(), name)

    def __getitem__(self, index: Any) -> Any:
        return self.read()[index]

    def __iter__(self) -> Any:
        return iter(self.read())

    def __float__(self) -> float:
        return float(self.read())

    def __neg__(self) -> Any:
        return -self.read()

    def __repr__(self) -> str:
        return f"Variable({self._value!r}, name={self.name!r})"


def _define(name: str) -> None:
    function = getattr(operator, name)

    def method(a: Any, b: Any) -> Any:
        return function(*[x.read() if isinstance(x, Variable) else x for x in (a, b)])

    setattr(Variable, f"__{name}__", method)
    setattr(Variable, f"__r{name}__", lambda self, other: method(other, self))


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "lt", "le", "gt", "ge"):
    _define(_name)


class _KeyOfPass(Variable):
    """The key data of the wrapped model that is running. As a variable, it goes through loops and traces."""

    def __init__(self) -> None:
        self._copied = False

    @property
    def _value(self) -> Any:
        pass_key = current_pass_key.get()
        assert pass_key is not None
        return pass_key.data

    def write(self, value: Any) -> None:
        frame, pass_key = _frame.get(), current_pass_key.get()
        if frame is not None:
            frame.write(self, value)
        elif pass_key is not None:
            pass_key.data, pass_key.is_used = value, True


KEY_OF_PASS = _KeyOfPass()


def _current_graph() -> object:
    return graph_of(jax.lax.iota(np.int32, 0))


def reaches_key_of_pass() -> bool:
    """Return whether `KEY_OF_PASS` can be used here. JAX's own traces would keep one value of it."""
    frame, pass_key = _frame.get(), current_pass_key.get()
    if pass_key is None or (frame is not None and frame.pass_key is not pass_key):
        return False
    return _current_graph() is (pass_key.graph if frame is None else frame.graph)


class _Discovered(BaseException):
    """A trace met new variables and must start again. It is no Exception, so user code does not catch it."""


class _Frame:
    """The values that variables have inside one trace."""

    def __init__(self, carrier: "Carrier", values: Flat) -> None:
        self.carrier = carrier
        self.outer = _frame.get()
        self.pass_key = current_pass_key.get() if carrier.carries_key else None
        self.graph = _current_graph() if carrier.carries_key else None
        self.values = dict(zip(carrier.variables, values, strict=False))

    def read(self, variable: Variable) -> Any:
        if variable not in self.values:
            self.carrier.variables.setdefault(variable, False)
            self.values[variable] = variable._value if self.outer is None else self.outer.read(variable)
        return self.values[variable]

    def write(self, variable: Variable, value: Any) -> None:
        self.carrier.variables[variable] = True
        self.values[variable] = value


_frame: ContextVar[_Frame | None] = ContextVar("crossgrad_jax_frame", default=None)


def in_frame() -> bool:
    return _frame.get() is not None


class Carrier:
    """Carries variables through one transform."""

    def __init__(self) -> None:
        self.variables: dict[Variable, bool] = {}  # and whether each is assigned
        self.carries_key = reaches_key_of_pass()

    def inside(self, values: Flat, fn: Callable[..., Any], *args: Any) -> tuple[Flat, Any]:
        """Call `fn` with the variables set to `values`. Return their new values and its result."""
        frame = _Frame(self, values)
        token = _frame.set(frame)
        try:
            result = fn(*args)
        finally:
            _frame.reset(token)
        if len(self.variables) > len(values):
            raise _Discovered(self)
        return list(frame.values.values()), result

    def outside(self, transform: Callable[[Flat], tuple[Flat, Any]]) -> Any:
        """Call a transform that takes the values and gives what `inside` does. Store the new values."""
        while True:
            try:
                values, result = transform([variable.read() for variable in self.variables])
                break
            except _Discovered as discovery:
                if discovery.args[0] is not self:
                    raise
        for (variable, assigned), value in zip(self.variables.items(), values, strict=True):
            if assigned:
                variable.write(jax.lax.stop_gradient(value) if isinstance(value, jax.core.Tracer) else value)
        return result
