"""`cg.translate`: traces a model with as many free sizes as it allows, and checks each graph."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._graph.simplify import simplify
from .._graph.sizes import Condition, Size, without_implied
from .._kernel.arrays import NDArray, on_cpu
from .._kernel.convert import admit, export_tree, numpy_copies
from .._kernel.discovery import get_framework, require_host_name
from .._kernel.errors import ArgumentTypeError, ConversionError, TranslationError, type_name, with_context
from .._kernel.framework import Framework
from .._kernel.loading import hooks_of
from .._kernel.tree import Structure, flatten
from .._models.model import Internals, Model, as_model
from .._models.tracing import Trace, sample_dtypes, trace_model
from .._training.exactness import full_precision
from .._training.layer_set import arrays_of
from ._cases import Case, Freedom, Symbols
from ._checker import Checker, Witness
from ._observing import Source
from ._program import Program, ShapeTest, Variant, flatten_call, order_within


def translate(model: Any, host: str, *samples: Any, train: bool = True) -> Any:
    """Return a new model that is made of the host's own operations, and is checked against its source.

    Args:
        model: A `cg.Model` or a native model. It is left as it was, except that lazy layers are built.
        host: `"torch"`, `"tensorflow"` or `"jax"`.
        *samples: Inputs, each an `X`. The first axis of each array is free, and so is any axis in which the
            samples differ.
        train: If False, only inference mode is translated, and the result ignores the host's mode.

    Returns:
        A `torch.nn.Module`, a Keras layer or a pure JAX function, called as those of `cg.embed` are. It has
        its own copy of the weights and state, under the model's names.

    Raises:
        TranslationError: The model does something that the result would not.

    Examples:
        >>> layer = cg.translate(cg.Linear(2, n_in=3), "torch", np.ones((5, 3)))
        >>> layer(torch.ones(4, 3)).sum().backward()
        >>> layer.bias.grad
        tensor([4., 4.])
    """
    check_arguments(host, samples, train)
    framework = get_framework(host)
    return host_layer(framework, *checked_program(model, framework, samples, train))


def check_arguments(host: str, samples: Sequence[Any], train: bool) -> None:
    require_host_name(host)
    if not samples:
        raise ArgumentTypeError("a translation needs a sample input, as in cg.translate(model, 'jax', X)")
    if not isinstance(train, bool):
        raise ArgumentTypeError(f"train must be True or False, not {train!r}")


def checked_program(
    model: Any, host: Framework, samples: Sequence[Any], train: bool, witness: Witness | None = None
) -> tuple[Program, dict[str, NDArray], dict[str, NDArray]]:
    """Return a model's program, and copies of its weights and its state."""
    hooks_of(host).op_table()  # raises at once if it cannot be a host
    model = as_model(model)
    try:
        return _Translation(model, host, samples).run(train, witness)
    except TranslationError as error:
        raise TranslationError(error.causes, f"{model.name!r} to {host.name}") from error.__cause__
    except ConversionError as error:
        raise with_context(error, f"cannot translate {model.name!r} to {host.name}") from error
    finally:
        _show_progress("")


def host_layer(
    host: Framework, program: Program, params: dict[str, NDArray], state: dict[str, NDArray]
) -> Any:
    """Return the host's layer for a program. This empties both dicts."""
    return hooks_of(host).host_program(program, _move_to(host, params), _move_to(host, state))


def _move_to(host: Framework, arrays: dict[str, NDArray]) -> dict[str, Any]:
    """Empty a dict of private arrays into the host, one by one, so that there is no second set."""
    return {name: admit([arrays.pop(name)], host, None, private=True)[0] for name in list(arrays)}


def _show_progress(text: str) -> None:
    if sys.stderr is not None and sys.stderr.isatty():
        print(f"\r\x1b[K{text[:79]}", end="", file=sys.stderr, flush=True)


class _Translation:
    """One run of `translate`."""

    def __init__(self, model: Model, host: Framework, samples: Sequence[Any]) -> None:
        self._name, self._host = model.name, host
        self._model = Internals(model)
        if self._model.layers.pull_from_hosts().first_unbuilt():
            model.initialize(samples[0])
        self._source = Source(self._model)
        self._samples = list(map(self._as_case, samples))
        self._limits: dict[str, None] = {}

    def _as_case(self, X: Any) -> Case:
        arrays, structure = flatten(X)
        if not arrays:
            raise ArgumentTypeError(f"a sample must be an array or hold some, and this is a {type_name(X)}")
        exported = export_tree(arrays, structure, "X")
        dtypes = sample_dtypes(self._model.wiring, [x.dtype for x in exported])
        copies = [np.array(on_cpu(x), dtype, order="C") for x, dtype in zip(exported, dtypes, strict=True)]
        return Case(copies, structure, is_sample=True)

    def run(
        self, train: bool, witness: Witness | None
    ) -> tuple[Program, dict[str, NDArray], dict[str, NDArray]]:
        layers = self._model.layers
        with layers.locked():
            index = layers.index()
            params, state = numpy_copies(arrays_of(index.params)), numpy_copies(arrays_of(index.state))
            frozen = frozenset(name for name, entry in index.params.items() if entry.frozen)
            # Some models write to their weights as they run, which is only found out later.
            with layers.keeping_variables(layers.scatter(params)):
                for sample in self._samples:
                    self._source.run(sample, train=False)
                self._checker = Checker(self._source, self._host, params, state, frozen, witness)
                variants = self._variants((False, True) if train else (False,))
        return Program(self._name, variants, frozen, index.aliases, list(self._limits)), params, state

    def _variants(self, modes: Sequence[bool]) -> list[Variant]:
        variants: list[Variant] = []
        failures: list[TranslationError] = []
        for samples in _alike(self._samples):
            freedom = Freedom(samples, self._source.accepts)
            choices = list(freedom.choices())
            arguments = flatten_call((samples[0].X,), {})[1]
            for train in modes:
                try:
                    traces = self._freest_traces(freedom, choices, train)
                    variants += [Variant(train, arguments, each.graph, each.structure) for each in traces]
                except TranslationError as error:
                    failures.append(error)
        if failures:
            causes = dict.fromkeys(cause for failure in failures for cause in failure.causes)
            raise TranslationError(causes) from failures[0].__cause__
        return variants

    def _freest_traces(self, freedom: Freedom, choices: Sequence[Symbols], train: bool) -> list[Trace]:
        *freer, fixed = choices
        for symbols in freer:
            try:
                return self._traces(symbols, freedom.cases(symbols), train)
            except TranslationError as error:
                self._limits[f"Not every axis could be left free: {error.causes[0]}."] = None
        return self._traces(fixed, freedom.cases(fixed), train)

    def _traces(self, symbols: Symbols, cases: Sequence[Case], train: bool) -> list[Trace]:
        """Return checked graphs for the cases that the source accepts, the narrowest first."""
        traces: list[Trace] = []
        accepted = [case for case in cases if self._source.accepts(case, train=train)]
        if not accepted:
            self._source.run(cases[0], train=train)
        mode = "training" if train else "inference"
        for case in accepted:
            _show_progress(f"crossgrad: checking {mode} mode on {case}")
            if self._is_covered(traces, case, symbols, train):
                continue
            try:
                _show_progress(f"crossgrad: tracing {mode} mode on {case}")
                trace = trace_model(self._model, case.X, *case.values(symbols), train=train)
                trace = trace._replace(graph=simplify(trace.graph))
                _show_progress(f"crossgrad: checking {mode} mode on {case}")
                if problems := self._differences(trace, case, train):
                    raise TranslationError(problems)
                traces.insert(0, trace)
            except TranslationError as error:
                if case.is_sample or not traces:
                    raise
                self._limits[f"It does not take {case}: {error.causes[0]}."] = None
        rejected = [case for case in cases if not any(case is each for each in accepted)]
        return [self._without_rejected_ones(trace, rejected, mode) for trace in traces]

    def _differences(self, trace: Trace, case: Case, train: bool) -> list[str]:
        with full_precision([self._host, *(layer.framework for _, layer in self._model.layers)]):
            return self._checker.differences(trace, case, train=train)

    def _without_rejected_ones(self, trace: Trace, rejected: Sequence[Case], mode: str) -> Trace:
        """A batch norm raises for a single value, where its graph would go on and store a variance of NaN."""
        for case in rejected:
            fit = ShapeTest(trace.graph)(case.shapes)
            if fit is not None and set(fit[0].values()) == {1}:
                self._limits[f"In {mode} mode the source itself rejects {case}."] = None
                return _unless_all_one(trace, list(fit[0]))
        return trace

    def _is_covered(self, traces: list[Trace], case: Case, symbols: Symbols, train: bool) -> bool:
        """Check the graph that would run on a case. If it is wrong only where a size is 1, rule that out."""
        for position, trace in enumerate(traces):
            if (fit := ShapeTest(trace.graph)(case.shapes)) is None:
                continue
            problems = self._differences(trace, case, train)
            if not problems and not self._hides_a_condition(trace, fit[0], case, symbols, train):
                return True
            # Tracers take a free size for larger than 1, so a branch on that goes unnoticed.
            ones = [name for name, length in fit[0].items() if length == 1]
            if not ones:
                raise TranslationError(problems)
            traces[position] = _unless_all_one(trace, ones)
        return False

    def _hides_a_condition(
        self, trace: Trace, sizes: dict[str, int], case: Case, symbols: Symbols, train: bool
    ) -> bool:
        """Return whether the source asks more of the free sizes once some are 1, as `n * m > 3` does."""
        if 1 not in sizes.values() or set(sizes.values()) == {1}:
            return False
        try:
            narrower = trace_model(self._model, case.X, *case.values(symbols), train=train)
        except TranslationError:
            return True
        known = without_implied(trace.graph.conditions)
        return without_implied([*known, *narrower.graph.conditions]) != known


def _unless_all_one(trace: Trace, symbols: Sequence[str]) -> Trace:
    """Return a trace that holds only where at least one of some free axes is longer than 1."""
    excess = sum(Size.symbol(name) - 1 for name in symbols)
    conditions = (*trace.graph.conditions, Condition(excess - 1, ">="))  # type: ignore[arg-type]
    return trace._replace(graph=dataclasses.replace(trace.graph, conditions=conditions))


def _alike(samples: Sequence[Case]) -> list[list[Case]]:
    """Group the samples that differ only in their arrays' lengths and values."""
    groups: list[list[Case]] = []
    for sample in samples:
        for group in groups:
            if (same := _like(sample, group[0].structure)) and _kinds(same) == _kinds(group[0]):
                group.append(same)
                break
        else:
            groups.append([sample])
    return groups


def _like(sample: Case, structure: Structure) -> Case | None:
    order = order_within(sample.structure, structure)
    return None if order is None else Case([sample.arrays[i] for i in order], structure, is_sample=True)


def _kinds(case: Case) -> list[tuple[int, Any]]:
    return [(array.ndim, array.dtype) for array in case.arrays]
