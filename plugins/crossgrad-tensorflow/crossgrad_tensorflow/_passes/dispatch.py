"""Decides for each forward pass whether to reuse a trace, make one, or run eagerly."""

import contextlib
from collections.abc import Hashable

import tensorflow as tf

from crossgrad.plugin import BoundedCache, Structure, Untraceable

from .._compat import keras2
from .._compat.devices import tf_device
from .._compat.storage import assign_all, read_all
from .._compat.tensors import StaticShape, dtype_key, static_shape
from .._handle.handle import MAX_CACHED_TRACES, TensorFlowHandle
from .graphs import Residuals, Trace
from .tape import Recording, Request
from .unknown_lengths import refusing_unknown_lengths
from .validity import stop_tracing, trace_key

Result = tuple[list[tf.Tensor], Structure, Recording | Residuals]
Shapes = tuple[StaticShape, ...]  # one for each input; None leaves an axis open

_ADVICE = "If it reads x.shape or ops.shape(x) where sizes vary, use tf.shape(x)."


def _covers(pattern: Shapes, shapes: Shapes) -> bool:
    for allowed, shape in zip(pattern, shapes, strict=True):
        for size, found in zip(allowed, shape, strict=True):
            if size is not None and size != found:
                return False
    return True


def _merged(first: Shapes, second: Shapes) -> Shapes:
    """Return the pattern that leaves open each axis in which the two differ."""
    return tuple(
        tuple(a if a == b else None for a, b in zip(one, other, strict=True))
        for one, other in zip(first, second, strict=True)
    )


def _with_open_batch(shapes: Shapes) -> Shapes:
    return tuple((None, *shape[1:]) if len(shape) > 1 else shape for shape in shapes)


class _TraceFamily:
    """The traces that differ only in the shapes that they take.

    An axis is left open only if the model's code does not read its length.
    Keras cannot check an axis that is open, and a wrong width might then broadcast. So apart from the
    batch axis, one is opened only after the model has accepted two sizes for it.

    Attributes:
        traces: The traces, by their patterns of shapes.
        accepted: The pattern that covers all the shapes that have been traced.
        untraceable: The patterns for which tracing has failed.
    """

    def __init__(self) -> None:
        self.traces: BoundedCache[Shapes, Trace] = BoundedCache(MAX_CACHED_TRACES)
        self.accepted: Shapes | None = None
        self.untraceable: set[Shapes] = set()

    def find(self, shapes: Shapes) -> Trace | None:
        for pattern, trace in self.traces.items():
            if _covers(pattern, shapes):
                return trace
        return None

    def candidates(self, shapes: Shapes) -> list[Shapes]:
        """Return the patterns worth tracing for these shapes, the most general first."""
        general = [_with_open_batch(shapes)]
        if self.accepted is not None and _covers(self.accepted, shapes):
            general.insert(0, self.accepted)
        patterns = [pattern for pattern in general if pattern not in self.untraceable]
        return list(dict.fromkeys([*patterns, shapes]))

    def add(self, pattern: Shapes, trace: Trace, failed: list[Shapes]) -> None:
        self.traces[pattern] = trace
        self.accepted = _merged(self.accepted or pattern, _with_open_batch(pattern))
        self.untraceable.update(failed)


def _eagerly(handle: TensorFlowHandle, inputs: list[tf.Tensor], request: Request) -> Result:
    with tf.init_scope(), tf.device(tf_device(handle.placement().device)):
        recording = Recording(handle, inputs, request)
    return recording.outputs, recording.structure, recording


def _has_layers_to_build(handle: TensorFlowHandle, request: Request) -> bool:
    """The user's `build` runs once, so it must see real sizes and may keep no tensor of a trace."""
    if request.train in handle.eager_modes or handle.compile is True:
        return False
    unbuilt = [layer for layer in handle.parts().layers.values() if not layer.built]
    return any(not type(layer).__module__.startswith("keras.") for layer in unbuilt)


def run(handle: TensorFlowHandle, inputs: list[tf.Tensor], request: Request) -> Result:
    if not handle.last_variables().built:
        if request.precision is None:
            return _eagerly(handle, inputs, request)
        # Layers that do not exist yet cannot be given a mixed policy, so a plain call builds them first.
        _eagerly(handle, inputs, Request(request.structure, train=False, wanted=None, precision=None))
    validity = trace_key(handle, request.structure)
    if validity is None:
        return _eagerly(handle, inputs, request)
    shapes = tuple(map(static_shape, inputs))
    call = request, *map(len, shapes), *map(dtype_key, inputs)
    family = handle.traces.get((validity, call))
    trace = family and family.find(shapes)
    if trace is not None:
        handle.guard.count_reuse()
        return trace.forward(inputs)
    if _has_layers_to_build(handle, request):
        result = _eagerly(handle, inputs, request)
        handle.eager_modes.add(request.train)
        return result
    try:
        handle.guard.count_new_trace(_ADVICE)
    except Untraceable as error:
        return _fall_back(handle, inputs, request, str(error))
    return _trace_and_run(handle, inputs, request, call, family or _TraceFamily())


def _what_is_built(handle: TensorFlowHandle) -> object:
    """Return a value that changes when Keras builds something, which cannot be undone."""
    parts = handle.parts()
    flags = [layer.built for layer in (*parts.layers.values(), *parts.keras2_layers)]
    return len(handle.storages()), flags, list(map(keras2.shape_built_for, parts.keras2_layers))


def _new_trace(
    handle: TensorFlowHandle, inputs: list[tf.Tensor], pattern: Shapes, request: Request
) -> tuple[Trace, bool]:
    """Return a trace, and whether later calls may use it too."""
    specs = [tf.TensorSpec(shape, x.dtype) for shape, x in zip(pattern, inputs, strict=True)]
    insists = handle.compile is True
    # If the user insists, a length that depends on values is None, as in any `tf.function`.
    is_guarded = not insists or any(None in shape for shape in pattern)
    lengths = refusing_unknown_lengths(allow_tensors=insists) if is_guarded else contextlib.nullcontext()
    built = _what_is_built(handle)
    with handle.guard.tracing(request.structure) as attempt, lengths:
        try:
            trace = Trace(handle, specs, request)
        finally:
            attempt.may_undo = not insists and _what_is_built(handle) == built
    return trace, attempt.is_reusable


def _trace_and_run(
    handle: TensorFlowHandle, inputs: list[tf.Tensor], request: Request, call: Hashable, family: _TraceFamily
) -> Result:
    """Try each candidate pattern. A trace is kept only once it has run, so a bad input leaves none behind."""
    storages, candidates = handle.storages(), family.candidates(tuple(map(static_shape, inputs)))
    if any(saved.needs_real_sizes for saved in handle.parts().saved_models):
        candidates = candidates[-1:]
    with tf.init_scope():
        # A graph that fails halfway may have moved running statistics, random state or even weights.
        before = read_all(storages)
        for index, pattern in enumerate(candidates):
            try:
                trace, is_reusable = _new_trace(handle, inputs, pattern, request)
                result = trace.forward(inputs)
            except Untraceable:
                return _eagerly(handle, inputs, request)
            except Exception as error:
                failure = error
                assign_all(storages, before)
                continue
            if is_reusable:
                family.add(pattern, trace, failed=candidates[:index])
                handle.parts()  # the key is read again, since tracing may have made variables
                handle.traces[trace_key(handle, request.structure), call] = family
            return result
    if handle.compile is True:
        raise failure
    return _fall_back(handle, inputs, request, failure)


def _fall_back(
    handle: TensorFlowHandle, inputs: list[tf.Tensor], request: Request, reason: str | Exception
) -> Result:
    result = _eagerly(handle, inputs, request)  # if this fails too, the fault is not in tracing
    stop_tracing(handle, reason)
    return result
