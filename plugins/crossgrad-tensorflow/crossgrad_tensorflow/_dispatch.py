"""Decides for each forward pass whether to reuse a trace, make one, or run eagerly."""

from typing import Any

import tensorflow as tf

from crossgrad import NotSupportedError
from crossgrad.plugin import Structure

from ._devices import tf_device
from ._graphs import Trace, warn_of_fallback
from ._handle import TensorFlowHandle
from ._tape import Recording, Request

Result = tuple[list[Any], Structure, Any]

# More than this means that something changes in every call, and tracing would cost more than it saves.
MAX_TRACES = 32


class _Family:
    """The traces that differ only in the shapes that they take."""

    def __init__(self) -> None:
        self.by_shapes: dict[Any, Trace] = {}
        self.general: Trace | None = None
        self.needs_known_shapes = False

    def find(self, inputs: list[tf.Tensor], shapes: Any) -> Trace | None:
        trace = self.by_shapes.get(shapes)
        if trace is None and self.general is not None and self.general.fits(inputs):
            return self.general
        return trace

    def relaxed(self, inputs: list[tf.Tensor]) -> list[tf.TensorSpec] | None:
        """Return specs that leave open each axis that has varied, and the batch axis."""
        if not self.by_shapes or self.needs_known_shapes:
            return None
        known = self.general or next(iter(self.by_shapes.values()))
        specs = []
        for spec, x in zip(known.specs, inputs, strict=True):
            sizes = spec.shape.most_specific_compatible_shape(x.shape).as_list()
            specs.append(tf.TensorSpec([None, *sizes[1:]] if len(sizes) > 1 else sizes, x.dtype))
        return specs


def _eagerly(handle: TensorFlowHandle, inputs: list[tf.Tensor], request: Request) -> Result:
    with tf.init_scope(), tf.device(tf_device(handle.placement().device)):
        recording = Recording(handle, inputs, request)
    return recording.outputs, recording.structure, recording


def _key(handle: TensorFlowHandle, inputs: list[tf.Tensor], shapes: Any, request: Request) -> Any:
    return handle.fingerprint, request, *map(len, shapes), *[x._datatype_enum() for x in inputs]


def run(handle: TensorFlowHandle, inputs: list[tf.Tensor], request: Request) -> Result:
    if not handle.variables().built:
        if request.precision is None:
            return _eagerly(handle, inputs, request)
        # Layers that do not exist yet cannot be given a policy.
        _eagerly(handle, inputs, Request(request.structure, False, None, None))
    if handle.compile is False:
        return _eagerly(handle, inputs, request)
    shapes = tuple([x._shape_tuple() for x in inputs])
    try:
        family = handle.traces.get(_key(handle, inputs, shapes, request))
    except (TypeError, ValueError) as error:
        return _fall_back(
            handle, inputs, request, f"an argument cannot be compared with earlier ones ({error})"
        )
    trace = family and family.find(inputs, shapes)
    if trace is not None:
        return trace.forward(inputs)
    if handle.traces_made >= MAX_TRACES:
        if handle.compile == "auto":
            reason = (
                f"it has been traced {MAX_TRACES} times. A Python number among its arguments or attributes "
                "keeps changing (make it an array), or it needs a fixed shape (use tf.shape)."
            )
            return _fall_back(handle, inputs, request, reason)
        handle.forget_traces()
    return _trace_and_run(handle, inputs, shapes, request, family or _Family())


def _trace_and_run(
    handle: TensorFlowHandle, inputs: list[tf.Tensor], shapes: Any, request: Request, family: _Family
) -> Result:
    """Try open shapes, then exact ones. A trace is kept only once it has run, so a bad input leaves none."""
    exact, relaxed = list(map(tf.TensorSpec.from_tensor, inputs)), family.relaxed(inputs)
    parts = handle.parts()
    weights = set(map(id, parts.trained.values()))
    with tf.init_scope():
        before = [(each, each.read_value()) for each in parts.storages() if id(each) not in weights]
        for specs in [exact] if relaxed is None else [relaxed, exact]:
            try:
                trace = Trace(handle, specs, request)
                result = trace.forward(inputs)
            except Exception as error:
                failure = error
                for variable, value in before:
                    variable.assign(value)
                continue
            if specs is exact:
                family.by_shapes[shapes] = trace
                family.needs_known_shapes |= relaxed is not None
            else:
                family.general = trace
            handle.traces[_key(handle, inputs, shapes, request)] = family
            handle.traces_made += 1
            return result
    if handle.compile is True:
        raise failure
    lines = [line.strip() for line in str(failure).splitlines() if line.strip()]
    return _fall_back(handle, inputs, request, f"{type(failure).__name__}: {' '.join(lines[:2])}")


def _fall_back(handle: TensorFlowHandle, inputs: list[tf.Tensor], request: Request, reason: str) -> Result:
    if handle.compile is True:
        raise NotSupportedError(f"it cannot be traced: {reason}. Pass compile=False.")
    result = _eagerly(handle, inputs, request)  # if this fails too, the fault is not in tracing
    warn_of_fallback(f"The TensorFlow layer {_name(handle.native)!r}", reason)
    handle.compile = False
    handle.traces.clear()
    return result


def _name(native: Any) -> str:
    return getattr(native, "__name__", type(native).__name__)
