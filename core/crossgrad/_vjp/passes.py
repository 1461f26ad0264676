"""One pass of a `VjpHandle`: the forward run, and the pullback or replay that gives its gradients.

A `vjp` wants a gradient for every output, and gives one to every primal. Zeros cannot stand in for either
kind of missing gradient: a zero times an idle output's infinite slope is NaN, and a weight with a gradient of
zero decays. So only outputs that have a gradient are differentiated, and the framework says what they reach.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from typing import Any, NamedTuple

from .._kernel.arrays import same_bytes
from .._kernel.contract import Wanted
from .._kernel.convert import export, to_numpy
from .._kernel.discovery import get_framework
from .._kernel.errors import NotSupportedError, PluginError, StateError, type_name
from .._kernel.loading import hooks_named
from .._kernel.tree import ONE_ARRAY, Structure, constants_of, flatten, is_array, role_of, show_path
from .._training.rounding import close_in_each_element
from .autodiff import Autodiff, dtype_of
from .handle import VjpHandle

# An input is known by its position, and a variable by its name.
Key = int | str


class _Run(NamedTuple):
    """What one call of the model gave."""

    outputs: list[Any]
    structure: Structure
    changed: dict[str, Any]


class VjpPass:
    """One forward pass, with all that it started from, so that it can be repeated. It is the residuals."""

    def __init__(
        self,
        autodiff: Autodiff,
        handle: VjpHandle,
        inputs: list[Any],
        structure: Structure,
        train: bool,
        wanted: Wanted | None,
    ) -> None:
        self._autodiff = autodiff
        self._handle = handle
        self._call = structure
        self._mode = handle.mode(train)
        self._wanted = wanted
        self._n_inputs = len(inputs)
        variables = handle.variables()
        self._weight_names, self._state_names = list(variables.params), list(variables.state)
        self._start: dict[Key, Any] = dict(enumerate(inputs))
        self._start.update(variables.params.items())
        self._start.update(variables.state.items())

        self._sources: list[Key] = []
        if wanted:
            self._sources += [position for position, is_wanted in enumerate(wanted.inputs) if is_wanted]
        if wanted and wanted.weights:
            self._sources += [name for name in variables.params if name not in variables.frozen]
        self._hooks = hooks_named(autodiff.framework)
        self._random_state = self._hooks.get_random_state(handle) if self._sources else {}

        self._reached: set[Key] = set()
        self._outputs: list[Any] = []
        self._structure = ONE_ARRAY
        self._pullback: Callable[[list[Any]], Sequence[Any]] | None = None
        self._recorded: list[int] = []  # the positions of the outputs that the pullback takes

    # Forward

    def forward(self) -> tuple[list[Any], Structure]:
        """Run the model, and keep its new state."""
        run = self._run_and_record() if self._sources and self._autodiff.has_pullback else self._run_plainly()
        if self._wanted and (new := [name for name in run.changed if name not in self._start]):
            raise StateError(
                f"the model made the variables {new} while it ran, too late for this pass's gradients. "
                "Call model.initialize(X) before training it."
            )
        self._outputs, self._structure = run.outputs, run.structure
        return list(run.outputs), run.structure

    def _run_plainly(self) -> _Run:
        # The model may write to its state and inputs, which a replay still needs.
        writable: list[Key] = [*self._state_names, *range(self._n_inputs if self._sources else 0)]
        run = self._run(self._start | self._autodiff.protected({key: self._start[key] for key in writable}))
        self._handle.keep(run.changed)
        return run

    def _run_and_record(self) -> _Run:
        # A pullback reads its arrays later, so it must share none that the user or another pass can write to.
        values = self._autodiff.protected(self._start)
        run = self._record(values)
        written_in_place = {
            name: values[name]
            for name in self._weight_names
            if values[name] is not self._start[name]
            and not same_bytes(*export([values[name], self._start[name]]))
        }
        if written_in_place:
            self._handle.assign(self._autodiff.protected(written_in_place))
        self._handle.keep(self._autodiff.protected(run.changed))
        return run

    def _run(self, values: Mapping[Key, Any]) -> _Run:
        call = self._call.unflatten([values[position] for position in range(self._n_inputs)])
        variables = {name: values[name] for name in (*self._weight_names, *self._state_names)}
        output, changed = self._handle.run(variables, call, self._mode)
        return _Run(*flatten(output), changed)

    def _run_traced(self, values: Mapping[Key, Any], primals: Sequence[Any]) -> _Run:
        if not is_array(primals[0]):
            raise PluginError(
                f"the {self._autodiff.framework} plugin's `vjp` traces with a {type_name(primals[0])}, which "
                "crossgrad does not know as an array. Add that class to the plugin's `array_types`."
            )
        traced = dict(zip(self._sources, primals, strict=True))
        if watch := self._autodiff.watch:
            for key, array in traced.items():
                # The framework's graph keeps this function. It must not keep the pass, which keeps the graph.
                traced[key] = watch(array, functools.partial(_note_gradient, self._reached, key))
        run = self._run({**values, **traced})
        self._refuse_traced_containers(run.structure)
        return run

    def _refuse_traced_containers(self, structure: Structure) -> None:
        """A framework may trace a list or dict with a class of its own, which would pass for a constant."""
        package = get_framework(self._autodiff.framework).plugin.module
        for path, value in constants_of(structure).items():
            if isinstance(value, Sized) and f"{type(value).__module__}.".startswith(f"{package}."):
                raise NotSupportedError(
                    f"{show_path('Y', path)} is a {type_name(value)}, which crossgrad does not open, so its "
                    "arrays would get no gradient. Return them in a plain list, tuple or dict."
                )

    def _record(self, values: Mapping[Key, Any]) -> _Run:
        """Run the model under `vjp`, and keep the pullback."""
        runs: list[_Run] = []
        others: list[int] = []  # the positions of the integer and boolean outputs

        def function(*primals: Any) -> tuple[list[Any], list[Any]]:
            run = self._run_traced(values, primals)
            runs.append(run)
            # An array of another framework than the traced ones is a constant, and `vjp` need not see it.
            own = [index for index, y in enumerate(run.outputs) if role_of(y) is role_of(primals[0])]
            self._recorded = [index for index in own if self._autodiff.is_inexact(run.outputs[index])]
            others.extend(index for index in own if index not in self._recorded)
            # A `vjp` may refuse a function without outputs, so a primal stands in.
            outputs = [run.outputs[index] for index in self._recorded] or [primals[0]]
            return outputs, [*run.changed.values(), *(run.outputs[index] for index in others)]

        outputs, self._pullback, extras = self._autodiff.vjp(function, [values[key] for key in self._sources])
        traced = runs.pop()
        n_changed = len(traced.changed)
        plain = dict(enumerate(traced.outputs))
        plain.update(zip(self._recorded, outputs, strict=False))
        plain.update(zip(others, extras[n_changed:], strict=True))
        changed = dict(zip(traced.changed, extras[:n_changed], strict=True))
        return _Run(list(plain.values()), traced.structure, changed)

    # Backward

    def backward(self, grads: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        """Answer the `backward` hook."""
        autodiff = self._autodiff
        positions = self._recorded if autodiff.has_pullback else range(len(grads))
        given = {index: grads[index] for index in positions if grads[index] is not None}
        found = {}
        if given and self._sources:
            cotangents = {index: autodiff.across_conventions(grad) for index, grad in given.items()}
            for key, grad in zip(self._sources, self._differentiate(cotangents), strict=True):
                if self._is_reached(key, grad):
                    found[key] = autodiff.across_conventions(autodiff.cast(grad, dtype_of(self._start[key])))
        input_grads = [found.get(position) for position in range(self._n_inputs)]
        return input_grads, {name: found[name] for name in self._weight_names if name in found}

    def _differentiate(self, cotangents: dict[int, Any]) -> Sequence[Any]:
        """Return what `vjp` gives each source, from those outputs alone."""
        if self._pullback and (self._autodiff.skips_unreached or len(cotangents) == len(self._recorded)):
            return self._pullback([cotangents.get(index) for index in self._recorded])
        self._pullback = None  # frees the first graph before a second is made
        return self._replay(cotangents)

    def _replay(self, cotangents: dict[int, Any]) -> Sequence[Any]:
        """Run the model again as it first ran, under `vjp`, and drop what it changes."""
        autodiff = self._autodiff
        values = autodiff.protected(self._start)
        primals = [values[key] for key in self._sources]

        def function(*primals: Any) -> list[Any]:
            run = self._run_traced(values, primals)
            if run.structure.paths() != self._structure.paths():
                raise self._replay_differs("has other outputs")
            return [run.outputs[index] for index in cotangents]

        with self._first_draws():
            if autodiff.has_pullback:
                outputs, pullback, _ = autodiff.vjp(lambda *primals: (function(*primals), []), primals)
                grads = pullback(list(cotangents.values()))
            else:
                outputs, grads = autodiff.vjp(function, primals, list(cotangents.values()))
        for index, output in zip(cotangents, outputs, strict=True):
            if not _equal_up_to_rounding(self._outputs[index], output):
                raise self._replay_differs(f"gives another {show_path('Y', self._structure.paths()[index])}")
        return grads

    @contextlib.contextmanager
    def _first_draws(self) -> Iterator[None]:
        """Rewind the generators to where the forward pass found them, for the length of a block."""
        if not self._random_state:
            yield
            return
        present = self._hooks.get_random_state(self._handle)
        self._hooks.set_random_state(self._handle, self._random_state)
        try:
            yield
        finally:
            self._hooks.set_random_state(self._handle, present)

    def _replay_differs(self, how: str) -> Exception:
        return NotSupportedError(
            f"its gradients need a second run of the model, and that run {how}. Keep whatever changes "
            "between calls in the model's state, and draw only from the generators that the "
            f"{self._autodiff.framework} plugin's `get_random_state` hook covers."
        )

    def _is_reached(self, key: Key, grad: Any) -> bool:
        """Return whether any differentiated output depends on a source, even with a slope of zero."""
        if grad is None:
            return False
        if self._autodiff.watch:
            return key in self._reached
        if self._autodiff.skips_unreached or to_numpy(grad).any():
            return True
        source = f"the weight {key!r}" if isinstance(key, str) else f"input {key}"
        raise NotSupportedError(
            f"{source} has a gradient of zero, and the {self._autodiff.framework} plugin cannot tell whether "
            "it was used, on which weight decay and momentum depend. Its author can pass `watch` or "
            "`skips_unreached` to `VjpHooks`."
        )


def _note_gradient(reached: set[Key], key: Key, grad: Any) -> Any:
    if grad is not None:
        reached.add(key)
    return grad


def _equal_up_to_rounding(first: Any, second: Any) -> bool:
    """Compare to half the digits, since a framework may use other kernels while it differentiates."""
    if tuple(first.shape) != tuple(second.shape):
        return False
    if same_bytes(*export([first, second])):
        return True
    import ml_dtypes  # slow to import, so it waits for first use

    tolerance = float(ml_dtypes.finfo(dtype_of(first)).eps) ** 0.5  # type: ignore[no-untyped-call]
    return close_in_each_element(to_numpy(first), to_numpy(second), tolerance)
