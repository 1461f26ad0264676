"""Any `GuestFunction` as a JAX primitive, whose derivatives and whose `vmap` are that primitive again.

`jax.custom_vjp` would allow no forward mode.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from crossgrad import NotSupportedError
from crossgrad.embedding import GuestFunction, Spec
from crossgrad.plugin import NDArray, Portable, is_differentiable

from .._arrays import conjugate
from .._compat.jax import vary_over, varying_axes, varying_like
from .callback import call_at_once, call_from_cpu, call_from_gpu, call_through_cpu
from .values import jax_dtype

_guest: Any = Primitive("crossgrad_guest")
_guest.multiple_results = True


def _specs_of(arrays: Sequence[Any], positions: Sequence[int]) -> list[Spec]:
    return [Spec(arrays[position].shape, arrays[position].dtype) for position in positions]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Operation:
    """A derivative of a guest. The pass itself is a subclass.

    Attributes:
        function: What it computes.
        specs: The shapes and dtypes of one example's results, if they are known from the start.
        constants: The positions of the operands that have no derivative, such as frozen weights.
        examples: The axes that `vmap` has put before those shapes.
        linearizes: For a forward derivative, the operation that it belongs to, with its sources and targets.
    """

    function: GuestFunction
    specs: Sequence[Spec]
    constants: Collection[int]
    examples: tuple[int, ...] = ()
    linearizes: tuple["Operation", Sequence[int], Sequence[int]] | None = None

    def __repr__(self) -> str:
        return "guest"

    def bind(self, operands: Sequence[Any]) -> list[Any]:
        """Apply the operation, under whatever transforms are running.

        Under `shard_map` all operands come to vary over the same axes. JAX then sums the gradient of one that
        the devices share, as it does for its own operations.
        """
        return _guest.bind(*vary_over(varying_axes(operands), operands), operation=self)

    def result_specs(self) -> list[Spec]:
        return [Spec((*self.examples, *spec.shape), spec.dtype) for spec in self.specs]

    # JAX's caches hold a callable weakly. They would keep anything else alive, and its residuals with it.
    def __call__(self, arrays: Sequence[Portable]) -> Sequence[Portable | None]:
        return self.function.on_devices(arrays)

    def mapped(self, sources: Sequence[int], size: int) -> Self:
        function, examples = self.function.mapped(sources), (size, *self.examples)
        return dataclasses.replace(self, function=function, examples=examples, linearizes=None)

    def for_derivatives(self, sources: Sequence[int], operands: Sequence[Any]) -> "Differentiable":
        """Apply the operation, knowing that derivatives with respect to `sources` will follow."""
        results = self.bind(operands)
        return Differentiable(self, list(operands), results, len(results))


class Differentiable(NamedTuple):
    """An operation that has been applied.

    Attributes:
        operation: What its derivatives are taken of.
        operands: The operands of that.
        results: The results.
        differentiable_count: How many of the results, from the first on, may have a derivative.
    """

    operation: Operation
    operands: list[Any]
    results: list[Any]
    differentiable_count: int


def _run(operation: Operation, arrays: Sequence[Portable]) -> list[Portable]:
    """Return the results, with zeros where there are none."""
    results = [None] * len(operation.result_specs()) if 0 in operation.examples else operation(arrays)
    if all(result is not None for result in results):
        return list(results)  # type: ignore[arg-type]
    pairs = zip(results, operation.result_specs(), strict=True)
    return [_zeros(spec) if result is None else result for result, spec in pairs]


def _zeros(spec: Spec) -> NDArray:
    return np.broadcast_to(np.zeros((), spec.dtype), spec.shape)  # type: ignore[arg-type]


def _evaluate(*arrays: Any, operation: Operation) -> list[jax.Array]:
    dtypes = [spec.dtype for spec in operation.specs]
    return call_at_once(functools.partial(_run, operation), arrays, dtypes)


def _result_types(*operands: Any, operation: Operation) -> list[Any]:
    types = [jax.core.ShapedArray(spec.shape, jax_dtype(spec.dtype)) for spec in operation.result_specs()]
    return [varying_like(operands[-1], each) for each in types]


def _in_graph(call_back: Callable[..., Any], *operands: Any, operation: Operation) -> list[jax.Array]:
    # Only here is it certain that this will run: a forward derivative may be traced just to be transposed.
    operation.function.require_supported()
    return call_back(functools.partial(_run, operation), operands, operation.result_specs())


def _lower_to(call_back: Callable[..., Any], platform: str | None) -> None:
    rule = mlir.lower_fun(functools.partial(_in_graph, call_back), multiple_results=True)
    mlir.register_lowering(_guest, rule, platform)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, operation: Operation) -> tuple[Any, Any]:
    moving = [type(each) is not ad.Zero and is_differentiable(each.dtype) for each in tangents]
    moved = [position for position, flag in enumerate(moving) if flag]
    applied = operation.for_derivatives(moved, primals)
    results, constants = applied.results, applied.operation.constants
    sources = [position for position in moved if position not in constants]
    targets = [i for i in range(applied.differentiable_count) if is_differentiable(results[i].dtype)]
    found: dict[int, Any] = {}
    if sources and targets:
        forward = Operation(
            applied.operation.function.forward(sources, targets),
            _specs_of(results, targets),
            constants,
            linearizes=(applied.operation, sources, targets),
        )
        operands = [*applied.operands, *(tangents[source] for source in sources)]
        found = dict(zip(targets, forward.bind(operands), strict=True))
    return results, [found[i] if i in found else _no_tangent(y) for i, y in enumerate(results)]


def _no_tangent(array: Any) -> Any:
    return ad.Zero(jax.typeof(array).to_tangent_aval())


def _transpose(grads: Sequence[Any], *operands: Any, operation: Operation) -> list[Any]:
    """The transpose of a forward derivative is the backward pass. That of any linear function is its own."""
    if operation.function.is_pass:
        raise NotSupportedError("an embedded model is not known to be linear. Use jax.vjp.")
    unknown = [position for position, x in enumerate(operands) if isinstance(x, ad.UndefinedPrimal)]
    given = [position for position, grad in enumerate(grads) if type(grad) is not ad.Zero]
    if not given:
        return [None] * len(operands)
    types = [x.aval if isinstance(x, ad.UndefinedPrimal) else x for x in operands]
    base, all_sources, all_targets = operation.linearizes or (operation, (), ())
    count = len(operands) - len(all_sources)
    if operation.linearizes and unknown[0] >= count:
        function = base.function.reverse(
            [all_sources[position - count] for position in unknown], [all_targets[i] for i in given]
        )
        primals = operands[:count]
    else:
        function = operation.function.reverse(unknown, given)
        primals = tuple(jnp.zeros(x.shape, x.dtype) if i in unknown else x for i, x in enumerate(types))
    backward = Operation(function, _specs_of(types, unknown), operation.constants)
    results = backward.bind([*primals, *(conjugate(grads[position]) for position in given)])
    found = dict(zip(unknown, map(conjugate, results), strict=True))
    return [found.get(position) for position in range(len(operands))]


def _vmap(operands: Sequence[Any], axes: Sequence[int | None], *, operation: Operation) -> tuple[Any, Any]:
    sources = [position for position, axis in enumerate(axes) if axis is not None]
    moved = [jnp.moveaxis(x, axis, 0) if axis else x for x, axis in zip(operands, axes, strict=True)]
    results = operation.mapped(sources, len(moved[sources[0]])).bind(moved)
    return results, [0] * len(results)


_guest.def_impl(_evaluate)
_guest.def_abstract_eval(_result_types)
_lower_to(call_from_cpu, "cpu")
_lower_to(call_from_gpu, "cuda")
_lower_to(call_through_cpu, platform=None)
ad.primitive_jvps[_guest] = _jvp
ad.primitive_transposes[_guest] = _transpose
batching.primitive_batchers[_guest] = _vmap
