"""How a host layer runs a program: it finds the graph that fits a call, and runs that with its table."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from .._graph.plan import Plan
from .._graph.rewriting import draws
from .._graph.table import Table
from .._kernel.arrays import DType, NDArray, is_float, numpy_dtype
from .._kernel.errors import ArgumentError, ArgumentTypeError, NotSupportedError, ShapeError
from .._kernel.tree import ONE_ARRAY, Structure, constants_of, field_names_of, show_path
from ._program import Program, ShapeTest, Variant, flatten_call, order_within
from ._sharing import shared_outputs


class _Prepared:
    """A variant with all that can be worked out before a call."""

    def __init__(self, variant: Variant, plan: Plan, positions: Mapping[int, int]) -> None:
        self.variant, self.plan, graph = variant, plan, plan.graph
        self.fits = ShapeTest(graph)
        self.dtypes = [plan.host_dtype(x.dtype) for x in graph.body.inputs]
        self.variable_names = list(graph.variables)
        self.constant_positions = [positions[id(array)] for array in graph.constants.values()]
        self.output_count = len(graph.outputs)
        self.shared_outputs = shared_outputs(graph)
        self.draws = draws(graph.body)

    def gives_the_same_as(self, other: _Prepared) -> bool:
        ours, theirs = self.plan.graph, other.plan.graph
        kinds = [[(y.ndim, y.dtype) for y in graph.body.outputs] for graph in (ours, theirs)]
        return (
            kinds[0] == kinds[1]
            and ours.updated == theirs.updated
            and self.variant.output == other.variant.output
        )


class _Option(NamedTuple):
    """A graph that may fit a call. It does if the host finds the open tests true when it runs."""

    prepared: _Prepared
    inputs: list[Any]
    sizes: dict[str, Any]
    open_tests: list[Any]


class Runner:
    """Runs a program with a host's table.

    Args:
        program: The program.
        table: The host's operations.
        dtypes: Other dtypes to compute in, by those that they replace, as after a cast of the layer.
        copy: Copies an array, in a host whose arrays can be written to. No output then shares memory with an
            input, a variable, a constant or another output.
        enforce: For a host whose tracer may forget a test of sizes once `choose` has made it. Gets a graph's
            results, its inputs and its test of shapes, if it has conditions or axes that must agree, and
            returns results that fail unless the inputs fit. The test takes the shapes, a `minimum` and a
            `maximum`, and returns the free lengths and the truth values that must all hold.

    Attributes:
        constants: The arrays that the graphs hold. A host converts them once, and passes them to each call.
        draws: Whether any call draws random numbers.
    """

    def __init__(
        self,
        program: Program,
        table: Table,
        dtypes: Mapping[DType, DType] | None = None,
        *,
        copy: Callable[[Any], Any] | None = None,
        enforce: Callable[[list[Any], list[Any], Callable[..., Any]], list[Any]] | None = None,
    ) -> None:
        self._program, self._table, self._copy, self._enforce = program, table, copy, enforce
        plans = [Plan(variant.graph, table, dtypes) for variant in program.variants]
        by_id = {id(array): array for plan in plans for array in plan.graph.constants.values()}
        positions = {key: position for position, key in enumerate(by_id)}
        prepared = [_Prepared(*pair, positions) for pair in zip(program.variants, plans, strict=True)]
        inference = [each for each in prepared if not each.variant.train]
        training = [each for each in prepared if each.variant.train] or inference
        # These are dicts because torch 2.10's compiler cannot index a list with a bool.
        self._by_mode = {False: inference, True: training}
        self._updated = {
            train: sorted({name for each in mode for name in each.plan.graph.updated})
            for train, mode in self._by_mode.items()
        }
        # Made now, since a host's compiler may not be able to follow code that builds strings.
        self._what_fits = {train: self._describe_fits(train) for train in (False, True)}
        self.constants: list[NDArray] = list(by_id.values())
        self.draws = any(each.draws for each in prepared)
        self._needs_key = self.draws and table.new_key(0) is not None

    def updated(self, *, train: bool) -> list[str]:
        """Return the state that a call in this mode may change."""
        return self._updated[train]

    def draws_in(self, *, train: bool) -> bool:
        """Return whether a call in this mode may draw random numbers."""
        return any(each.draws for each in self._by_mode[train])

    def what_fits(self, *, train: bool) -> str:
        """Return a sentence for messages, which lists the inputs that this mode takes."""
        return self._what_fits[train]

    def __call__(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        variables: Mapping[str, Any],
        constants: Sequence[Any],
        *,
        train: bool,
        convert: Callable[[Any], Any],
        key: Any = None,
        device: Any = None,
    ) -> tuple[Any, dict[str, Any]]:
        """Return the output, and the new value of the state that has changed.

        Args:
            args: The positional arguments of the host layer's call.
            kwargs: Its keyword arguments.
            variables: The weights and the state, as the host's arrays.
            constants: This runner's `constants`, as the host's arrays.
            train: Whether the host is in training mode.
            convert: Returns an input, which may be any framework's array, as the host's.
            key: What draws come from, if the table needs a key.
            device: What the table's functions get as `device`.
        """
        arrays, structure = flatten_call(args, kwargs)
        arrays = [convert(x) for x in arrays]
        options = self._options(arrays, structure, train, may_cast=False)
        options = options or self._options(arrays, structure, train, may_cast=True)
        if not options:
            raise self._mismatch(arrays, structure, train)
        first = options[0].prepared
        if options[0].open_tests:
            # The host will choose when it runs, and can do so only among graphs that give the same things.
            branches = [
                (option.open_tests, functools.partial(self._run, option, variables, constants, key, device))
                for option in options
                if option.prepared.gives_the_same_as(first)
            ]
            results = self._table.choose(branches, self._what_fits[train])
        else:
            results = self._run(options[0], variables, constants, key, device)
        new_state = dict(zip(first.plan.graph.updated, results[first.output_count :], strict=True))
        return first.variant.output.unflatten(results[: first.output_count]), new_state

    def _run(
        self, option: _Option, variables: Mapping[str, Any], constants: Sequence[Any], key: Any, device: Any
    ) -> list[Any]:
        prepared = option.prepared
        if prepared.draws and self._needs_key and key is None:
            raise NotSupportedError(
                f"{self._program.name!r} draws random numbers in inference mode too, and this call has no "
                "key. Translate it with train=False and call the training method, which then runs that mode."
            )
        pairs = zip(option.inputs, prepared.dtypes, strict=True)
        arrays = [x if x.dtype == dtype else self._table.cast(x, dtype=dtype) for x, dtype in pairs]
        arrays += [variables[name] for name in prepared.variable_names]
        arrays += [constants[position] for position in prepared.constant_positions]
        results = prepared.plan(arrays, option.sizes, key, device)
        if self._copy is not None:
            for position in prepared.shared_outputs:
                results[position] = self._copy(results[position])
        if self._enforce is not None and prepared.fits.limits_free_axes:
            results = self._enforce(results, option.inputs, prepared.fits)
        return results

    def _options(
        self, arrays: list[Any], structure: Structure, train: bool, *, may_cast: bool
    ) -> list[_Option]:
        """Return the graphs that may fit, up to one that surely does."""
        options, table = [], self._table
        for each in self._by_mode[train]:
            inputs = _in_order(arrays, structure, each.variant.arguments)
            if inputs is None:
                continue
            if [x.dtype for x in inputs] != each.dtypes and not (may_cast and self._can_cast(inputs, each)):
                continue
            fit = each.fits([table.shape_of(x) for x in inputs], table.smaller, table.larger)
            if fit is not None:
                sizes, open_tests = fit
                options.append(_Option(each, inputs, sizes, open_tests))
                if not open_tests:
                    break
        return options

    def _can_cast(self, inputs: list[Any], prepared: _Prepared) -> bool:
        """Floats take the model's dtype, as they do in the source. Integers are never narrowed."""
        for x, dtype in zip(inputs, prepared.dtypes, strict=True):
            given, wanted = (numpy_dtype(self._table.dtype_name(each)) for each in (x.dtype, dtype))
            widens = (given.name, wanted.name) == ("int32", "int64")
            if given != wanted and not widens and not (is_float(given) and is_float(wanted)):
                return False
        return True

    def _describe_fits(self, train: bool) -> str:
        accepted = []
        for each in self._by_mode[train]:
            graph = each.variant.graph
            where = "".join(f", where {condition}" for condition in graph.conditions)
            accepted.append(_describe(each.variant.arguments, list(map(repr, graph.body.inputs))) + where)
        limits = "".join(f"\n{limit}" for limit in self._program.limits)
        return (
            f"the translation of {self._program.name!r} takes {'; or '.join(dict.fromkeys(accepted))}. "
            f"For any other input, add a sample like it to cg.translate.{limits}"
        )

    def _mismatch(self, arrays: list[Any], structure: Structure, train: bool) -> Exception:
        """Return the error for the first thing that fits no graph: the nesting, the dtypes or the shapes."""
        ordered = [
            (_in_order(arrays, structure, each.variant.arguments), each) for each in self._by_mode[train]
        ]
        castable = [self._can_cast(inputs, each) for inputs, each in ordered if inputs is not None]
        kind = ShapeError if any(castable) else ArgumentTypeError if castable else ArgumentError
        shown = [f"{self._table.dtype_name(x.dtype)}{list(x.shape)}" for x in arrays]
        return kind(f"the input is {_describe(structure, shown)}, and {self._what_fits[train]}")


def _in_order(arrays: list[Any], given: Structure, expected: Structure) -> list[Any] | None:
    if given is expected or given == expected:
        return arrays
    order = order_within(given, expected)
    return None if order is None else [arrays[position] for position in order]


def _describe(structure: Structure, arrays: list[str]) -> str:
    if structure == ONE_ARRAY:
        return arrays[0]
    parts = dict(zip(structure.paths(), arrays, strict=True))
    parts |= {path: repr(value) for path, value in constants_of(structure).items()}
    parts |= {path: f"named tuple ({', '.join(names)})" for path, names in field_names_of(structure).items()}
    return ", ".join(f"{show_path('X', path)} = {part}" for path, part in parts.items()) or "empty"
