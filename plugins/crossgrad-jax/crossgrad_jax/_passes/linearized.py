"""The forward and backward pass as two functions, either of which can be compiled.

The forward pass linearizes the model and returns the residuals. The backward pass transposes that
linear map, for just the outputs that have a gradient. Unlike `jax.vjp` with zeros for the others,
this tells which weights take part, and no `0 * inf` from an idle output can reach them.
"""

import functools
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from crossgrad import NotSupportedError
from crossgrad.plugin import (
    Derivative,
    Outcome,
    Precision,
    Structure,
    Wanted,
    convert,
    flatten,
    is_differentiable,
)

from .._arrays import conjugate, is_key
from .._compat.jax import KEEP_ROUNDING, used_inputs
from .._handle.base import Arrays, JaxHandle
from .._joined import SMALL, Joined, Part, Shapes, groups_of, join
from .pass_key import PassKey, drawing_from
from .transforms import JaxTransforms

_type_of: Callable[..., jax.ShapeDtypeStruct] = jax.ShapeDtypeStruct
_Origin = tuple[int, int | None]  # which array, and which row if it is a stack


def _jit(function: Callable[..., Any], precision: Precision) -> Callable[..., Any]:
    return jax.jit(function, compiler_options=KEEP_ROUNDING if precision else None)


@jax.tree_util.register_static
class Trace:
    """What one trace of the forward pass found out besides arrays. `jit` returns it with every result.

    Attributes:
        structure: The output's structure.
        changed: The names of the state that the pass moves.
        reassigned: The names of the weights that the pass sets. If there are any, the moved state is
            followed by their new values, and by an array that says which of them kept their old ones.
        draws: Whether the results depend on the key. None until someone has found that out.
        draws_in_ops: Whether portable operations draw from the key.
        is_reusable: False if the model has changed Python values, so that this trace fits one call alone.
        sources: What is differentiated: weights by name, then inputs by position.
        source_types: Their shapes and dtypes.
        differentiable: The positions of the outputs that can have a gradient.
        linear: The linear map without its residuals.
        origins: Where each residual is among the pass's weights, inputs and new residuals.
        result_count: How many results a derivative has.
    """

    structure: Structure
    changed: list[str]
    reassigned: list[str]
    sources: list[str | int]
    source_types: list[jax.ShapeDtypeStruct]
    differentiable: list[int]
    linear: Any
    origins: list[_Origin]
    result_count: int

    def __init__(self, compiled: bool, precision: Precision) -> None:
        self.compiled = compiled
        self.precision = precision
        self.draws: bool | None = None
        self.draws_in_ops = False
        self.is_reusable = True
        self.transposes: dict[tuple[tuple[int, ...], bool], Callable[..., Any]] = {}


@jax.tree_util.register_static
class _Reached:
    """The sources that a backward pass gives a gradient, and where those are among its results.

    Attributes:
        shapes: For each result, the shapes of the gradients in it.
        places: For each source, the position of its result, and its own within that.
    """

    def __init__(self, sources: list[str | int], grads: list[Any], groups: Sequence[Sequence[int]]) -> None:
        self.shapes: list[Shapes] = [tuple(grads[index].shape for index in group) for group in groups]
        places = {index: (at, row) for at, group in enumerate(groups) for row, index in enumerate(group)}
        self.places = {source: places[index] for index, source in enumerate(sources)}

    def gradients(self, results: list[Any]) -> dict[Any, Any]:
        joined = list(map(Joined, results, self.shapes))
        return {
            source: results[at] if len(self.shapes[at]) == 1 else Part(joined[at], row)
            for source, (at, row) in self.places.items()
        }


class Residuals(NamedTuple):
    trace: Trace
    arrays: list[Any]
    n_inputs: int

    @property
    def is_reusable(self) -> bool:
        # Outside `jit`, a custom gradient may donate its residuals, which deletes them.
        return self.trace.compiled


def _cast(array: Any, source: Any, target: Any) -> Any:
    return array.astype(target) if array.dtype == source else array


def _as_jax(array: Any) -> Any:
    return array if isinstance(array, jax.Array) else convert(array, "jax", copy=True)


def _has_gradient(array: Any) -> bool:
    return not is_key(array) and is_differentiable(array.dtype)


def make_forward(
    handle: JaxHandle,
    structure: Structure,
    train: bool,
    wanted: Wanted | Derivative | None,
    precision: Precision,
    *,
    jit: bool,
) -> Callable[..., Any]:
    """Return `(weights, state, inputs, key or its data) -> (trace, outputs, moved state, new residuals)`.

    For a `Derivative`, the inputs are its operands, with None for one that the model holds itself. Its
    results take the place of the residuals: see `derivative_results`.
    """
    names, state_names = list(handle.weights), [*handle.state, *handle.streams]
    may_move = set(state_names if train else handle.streams)
    sources: list[str | int] = []
    if isinstance(wanted, Wanted):
        sources += [name for name in names if wanted.weights and name not in handle.frozen]
        sources += [index for index, flag in enumerate(wanted.inputs) if flag]

    def run(
        trace: Trace, values: dict[Any, Any], state: Arrays, key_data: Any
    ) -> tuple[list[Any], list[Any]]:
        """Call the model. `values` has the weights by name and the inputs by position."""
        given = values
        if precision:
            values = {place: _cast(array, np.float32, precision) for place, array in values.items()}
        weights = {name: values[name] for name in names}
        inputs = [values[index] for index in range(len(values) - len(names))]
        args, kwargs = structure.unflatten(inputs)
        # A key that is already wrapped comes from a translation, which does not follow these draws.
        pass_key = None if key_data is None or is_key(key_data) else PassKey(key_data)
        with drawing_from(pass_key):
            output, after = handle.call(weights, state, args, kwargs, _wrapped(handle, key_data), train)
        if pass_key is not None:
            trace.draws_in_ops = pass_key.is_used
            handle.hides_draws |= pass_key.is_bypassed
        arrays, trace.structure = flatten(output)
        _refuse_hidden_arrays(trace.structure, len(arrays))
        outputs = [_as_jax(array) for array in arrays]
        if precision:
            outputs = [_cast(array, jnp.dtype(precision), np.float32) for array in outputs]
        trace.changed = [name for name in after if name in may_move and after[name] is not state[name]]
        # A transformation such as `nnx.remat` puts every weight back, so only values tell a real change.
        trace.reassigned = [name for name in names if name in after and after[name] is not values[name]]
        same = [jnp.array_equal(after[name], values[name], equal_nan=True) for name in trace.reassigned]
        moved = [_like(after[name], state[name]) for name in trace.changed]
        if same:
            moved += [_written(name, after[name], values[name], given[name]) for name in trace.reassigned]
            moved.append(jnp.stack(same))
        return outputs, moved

    def derive(trace: Trace, derivative: Derivative, held: Arrays, operands: list[Any], key_data: Any) -> Any:
        def run_on(inputs: list[Any], variables: Arrays) -> Outcome:
            current = held | variables
            values: dict[Any, Any] = {name: current[name] for name in names} | dict(enumerate(inputs))
            outputs, moved = run(trace, values, {name: current[name] for name in state_names}, key_data)
            return Outcome(outputs, trace.structure, extras=moved)

        positions = dict(enumerate(derivative.names, derivative.input_count))
        operands = [held[positions[at]] if x is None else x for at, x in enumerate(operands)]
        results, outcome = derivative.apply(run_on, JaxTransforms(), operands)
        present = {at: result for at, result in enumerate(results) if result is not None}
        trace.result_count = len(results)
        packed = _packed(list(present), list(present.values()), len(present) if jit else 0)
        return trace, outcome.outputs, list(outcome.extras), packed

    def forward(weights: list[Any], state: list[Any], inputs: list[Any], key_data: Any) -> Any:
        trace = Trace(compiled=jit, precision=precision)
        if isinstance(wanted, Derivative):
            held = dict(zip([*names, *state_names], [*weights, *state], strict=True))
            return derive(trace, wanted, held, inputs, key_data)
        trace.sources = sources
        values: dict[Any, Any] = dict(zip(names, weights, strict=True)) | dict(enumerate(inputs))
        named_state = dict(zip(state_names, state, strict=True))
        if not sources:
            return trace, *run(trace, values, named_state, key_data), []

        def differentiated(*primals: Any) -> Any:
            differentiated_values = values | dict(zip(sources, primals, strict=True))
            outputs, moved = run(trace, differentiated_values, named_state, key_data)
            trace.differentiable = [index for index, array in enumerate(outputs) if _has_gradient(array)]
            return [outputs[index] for index in trace.differentiable], (outputs, moved)

        primals = [values[source] for source in sources]
        trace.source_types = [_type_of(array.shape, array.dtype) for array in primals]
        _, linear, (outputs, moved) = jax.linearize(differentiated, *primals, has_aux=True)
        residuals, trace.linear = jax.tree.flatten(linear)
        packed, trace.origins = _pack(residuals, [*weights, *inputs], stack=jit)
        return trace, outputs, moved, packed

    def guarded_forward(*arguments: Any) -> Any:
        """`jit` traces again for each new shape, so the guard is inside it."""
        with handle.guard.tracing(structure) as attempt:
            results = forward(*arguments)
        results[0].is_reusable = attempt.is_reusable
        return results

    return _jit(guarded_forward, precision) if jit else forward


def _wrapped(handle: JaxHandle, key_data: Any) -> Any:
    """Return the key for a model that asks for one."""
    if key_data is None or not handle.requests.wants_key:
        return None
    return key_data if is_key(key_data) else jax.random.wrap_key_data(key_data, impl="threefry2x32")


def _pack(residuals: list[Any], known: list[Any], stack: bool) -> tuple[list[Any], list[_Origin]]:
    """Return few arrays that hold the residuals, and where each residual is in `known` followed by them.

    Each result of `jit` costs microseconds, so small ones of one shape are stacked. Weights and
    inputs are left out, because it would copy them.
    """
    origins: dict[int, _Origin] = {id(array): (index, None) for index, array in enumerate(known)}
    new = {id(array): array for array in residuals if id(array) not in origins}
    groups: dict[Any, list[Any]] = {}
    for identity, array in new.items():
        is_small = stack and isinstance(array, jax.Array) and array.size <= SMALL and not is_key(array)
        groups.setdefault(jax.typeof(array) if is_small else identity, []).append(array)
    packed = []
    for index, group in enumerate(groups.values(), len(known)):
        is_stack = len(group) > 1
        packed.append(jnp.stack(group) if is_stack else group[0])
        for row, array in enumerate(group):
            origins[id(array)] = (index, row if is_stack else None)
    return packed, [origins[id(residual)] for residual in residuals]


def _like(new: Any, old: Any) -> Any:
    """Keep state in its dtype, whatever the precision of the pass."""
    return new if is_key(old) else jnp.asarray(new, old.dtype)


def _written(name: str, new: Any, used: Any, old: Any) -> Any:
    """Return a weight as the pass has left it. `used` is `old` in the precision of the pass."""
    if jnp.shape(new) != old.shape:
        raise NotSupportedError(
            f"the module changes the shape of its weight {name!r} from {old.shape} to {jnp.shape(new)} while "
            "it runs. Give the weight its final shape before wrapping the module."
        )
    if used is old:
        return _like(new, old)
    return jnp.where(new == used, old, _like(new, old))  # what it has not touched keeps all its digits


def _refuse_hidden_arrays(structure: Structure, count: int) -> None:
    without_arrays = structure.unflatten([None] * count)
    if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(without_arrays)):
        raise NotSupportedError(
            "the output holds arrays inside a custom pytree node. "
            "Return them in tuples, lists, dicts or dataclasses."
        )


def _transpose(
    treedef: Any,
    origins: list[_Origin],
    sources: list[str | int],
    types: list[jax.ShapeDtypeStruct],
    given: tuple[int, ...],
    arrays: list[Any],
    grads: list[Any],
    *,
    joins: bool,
    inputs_only: bool,
) -> tuple[_Reached, list[Any]]:
    """Pull the gradients of the outputs at the positions `given` back to the sources that they reach."""
    residuals = [arrays[index] if row is None else arrays[index][row] for index, row in origins]
    linear = jax.tree.unflatten(treedef, residuals)

    def selected(*tangents: Any) -> list[Any]:
        outputs = linear(*tangents)
        return [outputs[index] for index in given]

    used = used_inputs(jax.make_jaxpr(selected)(*types).jaxpr)
    if inputs_only:  # `jit` then drops the work for the others
        used = [is_used and isinstance(source, int) for source, is_used in zip(sources, used, strict=True)]
    found = jax.linear_transpose(selected, *types)([conjugate(grad) for grad in grads])
    reached, found = list(compress(sources, used)), list(map(conjugate, compress(found, used)))
    n_joinable = sum(isinstance(source, str) for source in reached) if joins else 0  # the weights come first
    return _packed(reached, found, n_joinable)


def _packed(keys: list[Any], arrays: list[Any], n_joinable: int) -> tuple[_Reached, list[Any]]:
    """Join the small ones among the first few arrays, since each result of `jit` costs microseconds."""
    groups = [*groups_of(arrays[:n_joinable]), *((index,) for index in range(n_joinable, len(arrays)))]
    return _Reached(keys, arrays, groups), [join([arrays[index] for index in group]) for group in groups]


def derivative_results(trace: Trace, packed: Any) -> list[Any]:
    reached, arrays = packed
    found = reached.gradients(arrays)
    return [found.get(position) for position in range(trace.result_count)]


def run_backward(residuals: Residuals, grads: Sequence[Any], *, inputs_only: bool) -> dict[Any, Any]:
    """Return the gradients of the weights, by name, and of the inputs, by position."""
    trace = residuals.trace
    if not trace.sources:
        return {}
    given = tuple([index for index, output in enumerate(trace.differentiable) if grads[output] is not None])
    if not given:
        return {}
    transpose = trace.transposes.get((given, inputs_only))
    if transpose is None:
        traced = trace.linear, trace.origins, trace.sources, trace.source_types
        transpose = functools.partial(
            _transpose, *traced, given, joins=trace.compiled, inputs_only=inputs_only
        )
        if trace.compiled:
            transpose = _jit(transpose, trace.precision)
        trace.transposes[given, inputs_only] = transpose
    reached, found = transpose(residuals.arrays, [grads[trace.differentiable[index]] for index in given])
    wait_for(found, trace)
    return reached.gradients(found)


def wait_for(arrays: list[Any], trace: Trace) -> None:
    """Raise a pass's error now, before its results are stored. For a compiled call, one result tells."""
    for array in arrays[:1] if trace.compiled else arrays:
        array.block_until_ready()
