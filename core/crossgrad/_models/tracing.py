"""Traces a model, layer by layer, into one graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._graph import lower
from .._graph import operations as op
from .._graph.data import Graph, Value
from .._graph.definition import same_length
from .._graph.sizes import Length
from .._graph.tracer import Tracer
from .._kernel.arrays import DType, is_float
from .._kernel.convert import export, export_named, export_tree
from .._kernel.errors import TranslationError, type_name
from .._kernel.tree import Structure, constants_of, flatten, show_path
from .._training.caller import detached_copy
from .._training.layer_pass import admit_inputs, input_dtypes
from .._training.layer_set import Index, arrays_of
from .._training.model_pass import Pass
from .._training.snapshots import Snapshot, differing
from .leaf import Leaf
from .merging import add_arrays, join_arrays, promoted
from .model import Internals
from .nested_flow import NestedFlow
from .python_state import PythonState
from .wiring import Wiring, leaves_of, stages_of


class Trace(NamedTuple):
    """A traced model: its graph, what the outputs are nested in, and how many numbers the source draws."""

    graph: Graph
    structure: Structure
    drawn: Length


class _Traced(NamedTuple):
    """An array as the source computes it, and its value in the graph."""

    sample: Any
    value: Value


def sample_dtypes(wiring: Wiring, given: list[DType]) -> list[DType]:
    """Return the dtypes of a graph's inputs, to which every call is cast.

    Floats take the dtype of the first layer that has weights, as they would on reaching it. If the model
    branches before that, an input may also reach other layers or a sum, so it is wide enough for them all.
    """
    for stage in stages_of(wiring):
        placements = [leaf.layer.hooks.get_placement(leaf.layer.handle) for leaf in leaves_of(stage)]
        of_weights = [dtype for placement in placements for dtype in placement.dtypes]
        if of_weights and isinstance(stage, Leaf):
            return input_dtypes(given, placements[0])
        if of_weights:
            # float64 is NumPy's default, and some hosts lack it, so it stays only where weights have it.
            narrowed = [np.dtype(np.float32) if dtype == np.float64 else dtype for dtype in given]
            return [promoted([dtype, *of_weights]) if is_float(dtype) else dtype for dtype in narrowed]
    return given


def trace_model(
    model: Internals, X: Any, inputs: Sequence[Value], hints: Mapping[str, int], *, train: bool
) -> Trace:
    """Trace a built model, and leave it as it was.

    Args:
        model: The model.
        X: An input that it accepts.
        inputs: A value for each array in `X`.
        hints: The length in `X` of each free axis.
        train: Training mode.

    Raises:
        TranslationError: With the causes in every layer.
    """
    layers = model.layers
    with layers.locked(), layers.keeping_variables(), layers.keeping_random_state():
        index = layers.index()
        arrays = export_named(arrays_of(index.params | index.state))
        variables = {name: Value(tuple(array.shape), array.dtype) for name, array in arrays.items()}
        tracer = Tracer(hints, variables)

        def trace_leaf(leaf: Leaf, traced: Any) -> Any:
            pairs, nesting = flatten(traced, leaf_type=_Traced)
            samples, values = [pair.sample for pair in pairs], [pair.value for pair in pairs]
            full_names = _full_names(index, layers.prefixes[leaf.layer])
            with tracer.in_layer(leaf.label, full_names, leaf.layer.name):
                return _paired(*_trace_leaf(tracer, leaf, nesting.unflatten(samples), values, train))

        with tracer.active():
            flow = NestedFlow(trace_leaf, _add, _join, array_type=_Traced)
            pairs, structure = flatten(flow.walk(model.wiring, _paired(X, inputs)), leaf_type=_Traced)
            values = [pair.value for pair in pairs]
            _refuse_opaque_outputs(tracer, structure)
            for name in tracer.new_state.keys() & index.params.keys():
                tracer.refuse(f"it writes to its own weight {name!r}")
        tracer.raise_if_refused()
        return Trace(
            tracer.finish(inputs, values, variables, dict(sorted(tracer.new_state.items()))),
            structure,
            tracer.count_draws(),
        )


def _paired(samples: Any, values: Sequence[Value]) -> Any:
    arrays, structure = flatten(samples)
    return structure.unflatten([_Traced(*pair) for pair in zip(arrays, values, strict=True)])


def _add(output: _Traced, skipped: _Traced) -> _Traced:
    sample = add_arrays(output.sample, skipped.sample)
    # The graph's own addition would broadcast, and the source's does not.
    for lengths in zip(output.value.shape, skipped.value.shape, strict=True):
        same_length(*lengths)
    return _Traced(sample, op.add(*_cast_like(sample, [output, skipped])))


def _join(parts: Sequence[_Traced], axis: int) -> _Traced:
    sample = join_arrays([part.sample for part in parts], axis)
    return _Traced(sample, op.concat(*_cast_like(sample, parts), axis=axis))


def _cast_like(sample: Any, operands: Sequence[_Traced]) -> list[Value]:
    (exported,) = export([sample])
    return [lower.cast(operand.value, exported.dtype) for operand in operands]


def _full_names(index: Index, prefix: str) -> dict[str, str]:
    names = {name: name for name in (*index.params, *index.state)} | index.aliases
    return {name.removeprefix(prefix): full for name, full in names.items() if name.startswith(prefix)}


def _trace_leaf(
    tracer: Tracer, leaf: Leaf, X: Any, inputs: list[Value], train: bool
) -> tuple[Any, list[Value]]:
    """Return the layer's real output and its values. The next layer can be traced even if this is refused."""
    layer = leaf.layer
    Y = _run_and_inspect(tracer, leaf, X, train)
    arrays, structure = flatten(Y)
    expected = [Value(tuple(y.shape), y.dtype) for y in export_tree(arrays, structure, "Y")]
    if leaf.has_converters or leaf.is_overridden:
        tracer.refuse("it has converters or overrides predict or begin_update, and those run in Python")
        return Y, expected
    # The first call may have filled caches. What changes in the calls after it is state.
    before = PythonState(layer.handle.native, layer.framework.plugin)
    known_causes = len(tracer.causes)
    outputs = _call_tracer(tracer, leaf, X, inputs, train, structure)
    leaf.run(X, Pass(train=train, record=False))
    for path in PythonState(layer.handle.native, layer.framework.plugin).changes_since(before):
        tracer.refuse(f"each call changes {path}, and a graph would keep one value of what depends on it")
    if outputs is None or len(tracer.causes) > known_causes:
        return Y, expected
    found = [Value(tuple(map(tracer.hint, y.shape)), y.dtype) for y in outputs]
    if repr(found) != repr(expected):
        tracer.refuse(f"it gives {expected}, and its trace gives {found}")
        return Y, expected
    return Y, outputs


def _call_tracer(
    tracer: Tracer, leaf: Leaf, X: Any, inputs: list[Value], train: bool, expected: Structure
) -> list[Value] | None:
    layer, (arrays, structure) = leaf.layer, flatten(X)
    placement = layer.hooks.get_placement(layer.handle)
    samples, call = admit_inputs(
        layer, export_tree(arrays, structure, "X"), structure, placement, private=True
    )
    inputs = [lower.cast(x, sample.dtype) for x, sample in zip(inputs, export(samples), strict=True)]
    known_causes = len(tracer.causes)
    try:
        traced = layer.hooks.trace(layer.handle, tracer, inputs, samples, call, train)
    except TranslationError as error:
        for cause in error.causes:
            tracer.refuse(cause)
        return None
    except Exception as error:
        if len(tracer.causes) == known_causes:  # otherwise it only follows from what was refused
            first_line = str(error).strip().partition("\n")[0]
            tracer.refuse(f"tracing it raised {type(error).__name__}: {first_line}")
            tracer.failure = error
        return None
    if traced is None:
        tracer.refuse(f"the {layer.framework.name} plugin cannot trace it")
        return None
    outputs, structure = traced
    by_path = dict(zip(structure.paths(), outputs, strict=True))
    if by_path.keys() != set(expected.paths()):
        if len(tracer.causes) == known_causes:
            tracer.refuse(f"its outputs are at {expected.paths()}, and those of its trace at {list(by_path)}")
        return None
    return [by_path[path] for path in expected.paths()]


def _run_and_inspect(tracer: Tracer, leaf: Leaf, X: Any, train: bool) -> Any:
    """Run a layer once, and refuse what it does beside computing its output and its state."""
    layer, run = leaf.layer, Pass(train=train, record=False)
    variables = layer.variables()
    weights = Snapshot(layer, variables.params)
    run.losses = [] if train else None
    try:
        Y = detached_copy(leaf.run(X, run)[0])
        for name in differing(layer, weights.values):
            tracer.refuse(f"it writes to its own weight {name!r}")
    finally:
        weights.restore()
    if layer.options.mixed_precision:
        tracer.refuse(
            "it is wrapped with mixed_precision. Wrap it without, and use the host's own autocasting"
        )
    if train:
        advice = "Remove it, or pass train=False"
        if run.losses:
            tracer.refuse(f"it has a loss of its own, such as a regularizer, which would be lost. {advice}")
        elif not leaf.is_overridden and (reason := leaf.why_losses_are_hidden()):
            tracer.refuse(f"it may have losses of its own, which would be lost: {reason}")
        trained = [name for name in variables.params if name not in variables.frozen]
        for name in layer.hooks.constrain(layer.handle, trained) or ():
            tracer.refuse(f"{name!r} has a constraint, which would be lost. {advice}")
    return Y


def _refuse_opaque_outputs(tracer: Tracer, structure: Structure) -> None:
    for path, value in constants_of(structure).items():
        if not isinstance(value, bool | int | float | str | None):
            tracer.refuse(
                f"{show_path('Y', path)} is a {type_name(value)}, and a graph returns only arrays and plain "
                "values. Leave it out, as use_cache=False does for a cache"
            )
