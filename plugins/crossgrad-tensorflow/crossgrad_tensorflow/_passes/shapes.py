"""Finds a model's output shapes, and the weights that it assigns, from a trace that never runs."""

import tensorflow as tf

from crossgrad.plugin import Shapes, Spec

from .._arrays import to_numpy_dtype, to_tf_dtype
from .._compat.graphs import written_resources
from .._handle.handle import TensorFlowHandle
from .tape import Recording, Request


def find_shapes(handle: TensorFlowHandle, inputs: list[Spec], request: Request) -> Shapes | None:
    if not handle.variables().built:
        return None
    # Tracing runs the model's Python code, which may count calls or fill a cache. The copy shares the
    # variables' buffers.
    copy = handle.copy({}, shares_saved_models=True)
    copy.has_warned_of_masks = True  # the real pass will warn
    structures = []

    def forward(*tensors: tf.Tensor) -> list[tf.Tensor]:
        recording = Recording(copy, tensors, request)
        structures.append(recording.structure)
        return recording.outputs

    specs = [tf.TensorSpec(shape, to_tf_dtype(dtype)) for shape, dtype in inputs]
    with tf.init_scope():
        concrete = tf.function(forward, autograph=False).get_concrete_function(*specs)
    outputs = concrete.structured_outputs
    has_open_input = any(None in spec.shape for spec in inputs)
    if not all(_is_known_enough(y.shape, batch_may_vary=has_open_input) for y in outputs):
        return None
    parts, written = copy.parts(), set(map(id, written_resources(concrete)))
    return Shapes(
        outputs=[Spec(tuple(y.shape), to_numpy_dtype(y.dtype)) for y in outputs],
        structure=structures[-1],
        written=[
            name for name in parts.variables.params if id(parts.storage_by_name[name].handle) in written
        ],
    )


def _is_known_enough(shape: tf.TensorShape, *, batch_may_vary: bool) -> bool:
    """TensorFlow also leaves open a length that it merely cannot infer, as after a reshape to `[n, -1]`.

    The host's next layer may need that length, and the core finds it by asking again with fixed ones.
    """
    return shape.rank is not None and (shape[1:] if batch_may_vary else shape).is_fully_defined()
