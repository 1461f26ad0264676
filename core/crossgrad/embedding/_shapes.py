"""Finding a guest's output shapes for a host that traces: from the user, its framework or a dummy batch."""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from .._kernel.arguments import arguments_of
from .._kernel.arrays import numpy_dtype
from .._kernel.contract import Spec
from .._kernel.errors import ArgumentTypeError, CrossgradError, NotSupportedError, with_context
from .._kernel.tree import Structure, flatten
from .._models.leaf import Leaf
from .._models.merging import joined_spec, sum_spec
from .._models.model import Internals, Model
from .._models.nested_flow import NestedFlow
from .._training.layer_pass import call_structure, input_dtypes
from ._dummy import DummyRuns
from ._signature import Signature

# Lengths to try for axes of unknown length: for the first axis, and for the others.
Sizes = tuple[int, int]
_TRACED_SIZES = ((2, 2), (3, 3), (4, 4), (6, 6), (2, 32), (3, 64), (2, 224), (3, 256), (2, 1024), (3, 4096))
# A dummy batch really runs, so it stays small. Both trials of a pair have to work.
_DUMMY_SIZES = (((2, 32), (3, 64)), ((4, 4), (6, 6)), ((2, 224), (3, 256)), ((2, 1024), (3, 1280)))


def stated_signature(
    output_shapes: Callable[..., Any], specs: Sequence[Spec], structure: Structure
) -> Signature:
    """Return what the user's `output_shapes` function says."""
    args, kwargs = arguments_of(structure, specs)
    try:
        stated = output_shapes(*args, **kwargs)
        outputs, output_structure = flatten(stated, leaf_type=Spec)
        if not outputs or not all(isinstance(spec, Spec) for spec in outputs):
            raise ArgumentTypeError(
                f"it must return a crossgrad.embedding.Spec for each array, not {stated!r}"
            )
        return Signature([_normalized(spec) for spec in outputs], output_structure, late_state=True)
    except Exception as error:
        raise with_context(error, "output_shapes failed") from error


def _normalized(spec: Spec) -> Spec:
    dtype: Any = spec.dtype
    shape = tuple(None if length is None else int(length) for length in spec.shape)
    return Spec(shape, numpy_dtype(dtype) if isinstance(dtype, str) else np.dtype(dtype))


def find_signature(model: Model, specs: Sequence[Spec], structure: Structure, train: bool) -> Signature:
    """Return what the model gives for such inputs, and leave no trace of finding out."""

    def find() -> Signature:
        return _traced_signature(Internals(model), specs, structure, train) or _dummy_signature(
            model, specs, structure, train
        )

    # Frameworks keep track of tracing for each thread, so a new one is outside every trace.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(contextvars.copy_context().run, find).result()


def _sized(specs: Sequence[Spec], sizes: Sizes) -> list[Spec]:
    first, other = sizes
    return [
        Spec(tuple((other if axis else first) if n is None else n for axis, n in enumerate(shape)), dtype)
        for shape, dtype in specs
    ]


def _traced_signature(
    model: Internals, specs: Sequence[Spec], structure: Structure, train: bool
) -> Signature | None:
    """Ask the layers' frameworks. Return None if one of them cannot tell without values."""
    for leaf in model.leaves:
        if leaf.has_converters or leaf.is_overridden or "trace_shapes" not in leaf.layer.hooks.implemented:
            return None
    trace = functools.cache(lambda inputs: _trace(model, inputs, structure, train))
    signature = trace(tuple(specs))
    if signature is not None or not any(None in spec.shape for spec in specs):
        return signature

    def successes(trials: Iterable[Sizes]) -> Iterable[Signature]:
        return filter(None, (trace(tuple(_sized(specs, sizes))) for sizes in trials))

    # Small lengths show that `x[:, :16]` varies, and a large one that a pooled length does.
    smallest = [signature for _, signature in zip(range(2), successes(_TRACED_SIZES), strict=False)]
    if len(smallest) < 2:
        return None
    return _merge([*smallest, next(iter(successes(reversed(_TRACED_SIZES))))])


def _trace(model: Internals, specs: Sequence[Spec], structure: Structure, train: bool) -> Signature | None:
    aliases = model.layers.index().aliases
    written: list[str] = []

    def trace_leaf(leaf: Leaf, X: Any) -> Any:
        layer, (given, nesting) = leaf.layer, flatten(X, leaf_type=Spec)
        with layer.lock:
            placement = layer.hooks.get_placement(layer.handle)
            dtypes = input_dtypes([spec.dtype for spec in given], placement)
            inputs = [Spec(spec.shape, dtype) for spec, dtype in zip(given, dtypes, strict=True)]
            call = call_structure(layer, nesting, placement)
            precision = layer.precision(placement.device)
            shapes = layer.hooks.trace_shapes(layer.handle, inputs, call, train, precision)
        if shapes is None:
            raise NotSupportedError(f"the shapes of {leaf.label} cannot be traced")
        names = [model.layers.prefixes[layer] + key for key in shapes.written]
        written.extend(aliases.get(name, name) for name in names)
        return shapes.structure.unflatten(shapes.outputs)

    flow = NestedFlow(trace_leaf, sum_spec, joined_spec, array_type=Spec)
    try:
        outputs, output_structure = flatten(flow.walk(model.wiring, structure.unflatten(specs)), Spec)
    except Exception:  # whatever is wrong with the model or its input, the dummy batch then reports it
        return None
    return Signature(outputs, output_structure, late_state=False, written=tuple(dict.fromkeys(written)))


def _dummy_signature(model: Model, specs: Sequence[Spec], structure: Structure, train: bool) -> Signature:
    varies = any(None in spec.shape for spec in specs)
    runs = DummyRuns(model, structure, train)
    errors = []
    # Ones suit masks and lengths, and zeros suit the ids of a table with one row.
    for fill in (1, 0):
        for trials in _DUMMY_SIZES if varies else [[(0, 0)]]:
            try:
                signatures = [runs.signature(_sized(specs, sizes), fill) for sizes in trials]
            except CrossgradError as error:
                errors.append(error)
            else:
                return _merge(signatures)
    context = (
        f"cannot find the output shapes of {model.name!r}. Its framework cannot trace it, so state them with "
        "cg.embed(output_shapes=...). It also fails on ones and on zeros"
    )
    raise with_context(errors[0], context) from errors[0]


def _merge(signatures: list[Signature]) -> Signature:
    """Leave open each length on which the trials disagree."""
    if len({tuple(len(spec.shape) for spec in each.outputs) for each in signatures}) > 1:
        raise NotSupportedError(
            "the number or rank of the embedded model's outputs depends on its input's length, which a "
            "traced graph cannot express. Give the input a fixed shape, or run eagerly."
        )
    outputs = []
    for trials in zip(*[each.outputs for each in signatures], strict=True):
        axes = zip(*[spec.shape for spec in trials], strict=True)
        shape = tuple(lengths[0] if len(set(lengths)) == 1 else None for lengths in axes)
        outputs.append(Spec(shape, trials[0].dtype))
    return signatures[0]._replace(outputs=outputs)
