"""Higher derivatives and mapped passes of a TensorFlow guest: nested tapes, and `tf.vectorized_map`."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from itertools import compress
from typing import Any

import numpy as np
import tensorflow as tf

from crossgrad import NotSupportedError
from crossgrad.plugin import Derivative, Outcome, Precision, Structure, Transforms, Wanted, hookimpl

from .._compat.devices import tf_device
from .._compat.graphs import tapes_running, written_resources
from .._compat.storage import assign_all, read_all
from .._compat.tensors import dtype_key, static_shape
from .._compat.variables import storage_of
from .._handle.handle import TensorFlowHandle
from .._handle.losses import claim_penalties
from .._handle.seeding import apply_pending_seed
from .graphs import Graph
from .precision import is_coarse
from .tape import Recording, Request, dense
from .unknown_lengths import refusing_unknown_lengths
from .validity import trace_key

Tensors = Sequence[Any]
Function = Callable[[Tensors], tuple[list[Any], list[Any]]]


class _Tapes(Transforms):
    """Weights are the model's own variables, so a mapped weight cannot be vectorised."""

    persistent = False

    def vjp(self, function: Function, primals: Tensors) -> tuple[list[Any], Callable[..., Any], list[Any]]:
        with tf.GradientTape(self.persistent, watch_accessed_variables=False) as tape:
            tape.watch(primals)
            results, extras = function(primals)

        def pull_back(grads: Tensors) -> list[Any]:
            cast = [tf.cast(grad, y.dtype) for y, grad in zip(results, grads, strict=True)]
            found = tape.gradient(results, list(primals), output_gradients=cast)
            return [None if grad is None else dense(grad) for grad in found]

        return results, pull_back, extras

    def vmap(self, function: Function, arrays: Tensors) -> tuple[list[Any], list[Any]]:
        return tf.vectorized_map(function, list(arrays), fallback_to_while_loop=False)

    def zeros_like(self, array: Any) -> Any:
        return tf.zeros_like(array)


class _CheckedTapes(_Tapes):
    """Runs eagerly, on the first example alone, and checks each backward pass that is differentiated.

    TensorFlow takes a gradient that was computed outside it, as by `tf.numpy_function`, for a constant.
    """

    persistent = True

    def __init__(self, *, is_coarse: bool) -> None:
        self._is_coarse = is_coarse
        self._depth = 0

    def vjp(self, function: Function, primals: Tensors) -> tuple[list[Any], Callable[..., Any], list[Any]]:
        self._depth += 1
        results, pull_back, extras = super().vjp(function, primals)
        self._depth -= 1

        def checked(grads: Tensors) -> list[Any]:
            if self._depth:
                self._require_followed(pull_back, results)
            return pull_back(grads)

        return results, checked, extras

    def vmap(self, function: Function, arrays: Tensors) -> tuple[list[Any], list[Any]]:
        results, extras = function([array[0] for array in arrays])
        return [tf.stack([y] * len(arrays[0])) for y in results], [x[None] for x in extras]

    def _require_followed(self, pull_back: Callable[..., Any], results: Tensors) -> None:
        """A pullback is linear, so its own pullback must be its transpose, if a tape sees all of it."""
        generator = np.random.default_rng(0)

        def noise(like: Tensors, scale: float) -> list[Any]:
            return [tf.cast(scale * generator.normal(size=tuple(x.shape)), x.dtype) for x in like]

        probes = noise(results, 1e-2)  # small, so that a clipped gradient is linear here
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(probes)
            grads = [grad for grad in pull_back(probes) if grad is not None]
        if not grads:
            return
        weights = noise(grads, 1.0)
        transposed = tape.gradient(grads, probes, output_gradients=weights, unconnected_gradients="zero")
        is_coarse = self._is_coarse or any(x.dtype.size < 4 for x in (*grads, *probes))
        allowed = (1e-1 if is_coarse else 3e-4) * np.sqrt(_dot(grads, grads))
        if abs(_dot(grads, weights) - _dot(list(map(dense, transposed)), probes)) > allowed:
            raise NotSupportedError("part of its backward pass is computed where no tape can follow it")


def _dot(first: Tensors, second: Tensors) -> float:
    pairs = zip(first, second, strict=True)
    return sum(np.vdot(np.asarray(a).astype(complex), np.asarray(b).astype(complex)).real for a, b in pairs)


class _Traced:
    """A derivative as a graph of the operands that are no variables, for their present shapes."""

    def __init__(self, handle: TensorFlowHandle, evaluate: Callable[..., Any], arrays: list[Any]) -> None:
        self._parts = handle.parts()  # keeps alive the objects whose ids are in the handle's fingerprint
        self._is_argument = [not isinstance(x, tf.Variable) for x in arrays]

        def function(*arguments: tf.Tensor) -> list[tf.Tensor]:
            rest = iter(arguments)
            operands = [next(rest) if flag else x for x, flag in zip(arrays, self._is_argument, strict=True)]
            results, outcome = evaluate(_Tapes(), operands)
            self._has_result, self._structure = [y is not None for y in results], outcome.structure
            return [*compress(results, self._has_result), *outcome.outputs]

        specs = [tf.TensorSpec(x.shape, x.dtype) for x in compress(arrays, self._is_argument)]
        self._graph = Graph(function, specs, handle.placement().device)
        self.writes = bool(written_resources(self._graph.concrete))

    def __call__(self, arrays: list[Any]) -> tuple[list[Any], Outcome]:
        returned = iter(self._graph([*compress(arrays, self._is_argument), *self._graph.captured]) or [])
        results = [next(returned) if flag else None for flag in self._has_result]
        return results, Outcome(list(returned), self._structure)


class _Evaluation:
    """One call of `derive`."""

    def __init__(self, handle: TensorFlowHandle, derivative: Derivative, request: Request) -> None:
        self.handle = handle
        self.derivative = derivative
        self.request = request

    def evaluate(self, transforms: Transforms, arrays: list[Any]) -> tuple[list[Any], Outcome]:
        def run(inputs: list[Any], _: object) -> Outcome:
            recording = Recording(self.handle, inputs, self.request)
            return Outcome(recording.outputs, recording.structure, recording.loss)

        with tapes_running():
            return self.derivative.apply(run, transforms, arrays)

    def checked(self, arrays: list[Any]) -> tuple[list[Any], Outcome]:
        tapes = _CheckedTapes(is_coarse=is_coarse(self.handle.parts(), self.request.precision))
        return self.evaluate(tapes, arrays)

    def run(self, arrays: list[Any]) -> tuple[list[Any], Outcome]:
        """The first call of a kind runs eagerly and is checked. Later ones are traced if they may be."""
        handle, derivative = self.handle, self.derivative
        validity = trace_key(handle, self.request.structure)
        if derivative.is_mapped and (validity is None or derivative.mapped_names):
            raise NotSupportedError("TensorFlow vectorises only what it can trace, and no variables")
        tensors = [x for x in arrays if isinstance(x, tf.Tensor)]
        kind = validity, derivative, self.request[1:], *map(static_shape, tensors), *map(dtype_key, tensors)
        if kind not in handle.derivatives:
            if not derivative.is_mapped:
                evaluated = self.checked(arrays)
                handle.derivatives[kind] = validity is not None
                return evaluated
            if not derivative.is_plain_gradient:
                with self.keeping_variables():
                    self.checked(arrays)
            handle.derivatives[kind] = True
        if handle.derivatives[kind] is True:
            handle.derivatives[kind] = self.trace(arrays) or False
        traced = handle.derivatives[kind]
        if traced:
            return traced(arrays)
        if derivative.is_mapped:
            raise NotSupportedError("TensorFlow cannot vectorise it")
        return self.evaluate(_Tapes(), arrays)

    def trace(self, arrays: list[Any]) -> _Traced | None:
        """Return None if a trace would not do what the eager call does."""
        with contextlib.suppress(Exception):
            with self.handle.guard.tracing(self.request.structure) as attempt, refusing_unknown_lengths():
                traced = _Traced(self.handle, self.evaluate, arrays)
            # `vectorized_map` would run an assignment once, for the first example, and say nothing.
            if attempt.is_reusable and not (self.derivative.is_mapped and traced.writes):
                return traced
        return None

    @contextlib.contextmanager
    def keeping_variables(self) -> Iterator[None]:
        storages = self.handle.storages()
        before = read_all(storages)
        try:
            yield
        finally:
            assign_all(storages, before)


@hookimpl
def derive(
    handle: TensorFlowHandle,
    derivative: Derivative,
    arrays: list[Any],
    structure: Structure,
    train: bool,
    precision: Precision,
) -> tuple[list[Any], Outcome]:
    if train and handle.hides_draws:
        raise NotSupportedError(
            "it draws from tf.random or tf.nn.dropout, whose draws cannot be repeated. Use keras.random"
        )
    apply_pending_seed(handle)
    parts, request = handle.parts(), Request(structure, train, None, precision)
    if derivative.losses != "ignore":  # only a pass that is recorded finds its losses
        wanted = Wanted((False,) * derivative.input_count, weights=False)
        request = Request(structure, train, wanted, precision, claim_penalties(handle, parts))
    operands = [x if isinstance(x, tf.Tensor) else storage_of(x) for x in arrays]
    with tf.init_scope(), tf.device(tf_device(handle.placement().device)):
        return _Evaluation(handle, derivative, request).run(operands)
