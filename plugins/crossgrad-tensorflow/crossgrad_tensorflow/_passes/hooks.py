"""The hooks that build a layer, module or function, and run it forward and backward."""

import keras
import tensorflow as tf

from crossgrad.keras_support import build_for_width
from crossgrad.plugin import Precision, Shapes, Spec, Structure, Wanted, Widths, hookimpl

from .._compat.devices import tf_device
from .._handle.handle import TensorFlowHandle
from .._handle.losses import claim_penalties
from .._handle.seeding import apply_pending_seed
from . import dispatch
from .graphs import Residuals
from .shapes import find_shapes
from .tape import Gradients, Recording, Request


@hookimpl
def forward(
    handle: TensorFlowHandle,
    inputs: list[tf.Tensor],
    structure: Structure,
    train: bool,
    wanted: Wanted | None,
    precision: Precision,
) -> dispatch.Result:
    apply_pending_seed(handle)
    parts = handle.parts()  # the rest of this pass counts on their being current
    counted = frozenset() if wanted is None else claim_penalties(handle, parts)
    result = dispatch.run(handle, inputs, Request(structure, train, wanted, precision, counted))
    if wanted is not None and isinstance(result[2], Recording):
        claim_penalties(handle, handle.parts())  # an eager pass may have built weights that have some
    handle.has_run = True
    return result


@hookimpl
def backward(
    handle: TensorFlowHandle,
    residuals: Recording | Residuals,
    grads: list[tf.Tensor | None],
    loss_scale: float,
    inputs_only: bool,
) -> Gradients:
    if not isinstance(residuals, Recording):
        return residuals.backward(grads, loss_scale, inputs_only=inputs_only)
    with tf.init_scope(), tf.device(tf_device(handle.placement().device)):
        scale = tf.constant(loss_scale, tf.float64) if loss_scale else None
        return residuals.backward(grads, scale, inputs_only=inputs_only)


@hookimpl
def own_loss(residuals: Recording | Residuals) -> tf.Tensor | None:
    return residuals.loss


@hookimpl
def trace_shapes(
    handle: TensorFlowHandle, inputs: list[Spec], structure: Structure, train: bool, precision: Precision
) -> Shapes | None:
    return find_shapes(handle, inputs, Request(structure, train, wanted=None, precision=precision))


@hookimpl
def initialize(handle: TensorFlowHandle, inputs: list[tf.Tensor] | None, widths: Widths) -> bool:
    native = handle.native
    if inputs is None and widths.n_in and isinstance(native, keras.Layer) and not handle.variables().built:
        with tf.device(tf_device(handle.placement().device)):
            build_for_width(keras, native, widths.n_in)
    return True
