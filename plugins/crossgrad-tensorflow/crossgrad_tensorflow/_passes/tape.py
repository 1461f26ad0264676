"""One call of a model under a gradient tape. The same code runs eagerly and while tracing."""

import contextlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from crossgrad import CrossgradWarning, NotSupportedError
from crossgrad.keras_support import LOST_MASK
from crossgrad.plugin import Precision, Structure, Wanted, flatten, type_name

from .._compat import keras2
from .._compat.graphs import tapes_running
from .._compat.layers import mask_of
from .._compat.recomputing import without_recomputation
from .._compat.repeating import Blocks
from .._compat.scopes import outside_callers_scopes
from .._compat.variables import frozen_keras_storages
from .._handle.handle import TensorFlowHandle
from .._handle.losses import fresh_losses, own_loss
from .._handle.parts import VARIABLE, Parts, is_layer
from .precision import computing_in, lowered

# The gradients of the inputs, with None where there is none, and those of the weights by name.
Gradients = tuple[list[Any], dict[str, Any]]


class Request(NamedTuple):
    """The arguments of `forward` besides the arrays, and what `claim_penalties` has returned."""

    structure: Structure
    train: bool
    wanted: Wanted | None
    precision: Precision
    counted: frozenset[int] = frozenset()


def _call(handle: TensorFlowHandle, inputs: Sequence[tf.Tensor], request: Request) -> Any:
    args, kwargs = request.structure.unflatten(inputs)
    if handle.params is not None:
        args = (handle.params, *args)
    if is_layer(handle.native) or handle.saved_call is not None:
        # Keras looks for tensors inside dicts, but not inside other mappings.
        args = [dict(arg) if isinstance(arg, Mapping) else arg for arg in args]
    elif request.precision:
        args, kwargs = lowered((args, kwargs), request.precision)
    if handle.stateful is not None:
        params, *args = (None, *args) if handle.params is None else args
        return handle.stateful(params, args, kwargs, train=request.train)
    modes = {name: request.train for name, position in handle.mode_positions.items() if len(args) <= position}
    kwargs = {**modes, **kwargs}
    model, parts = handle.saved_call or handle.native, handle.parts()
    with contextlib.ExitStack() as stack:
        if parts.saved_models:
            stack.enter_context(handle.redrawing.active())
        if parts.keras2_layers:
            stack.enter_context(keras2.running(parts.drawers))
            model = _without_autograph(model)
        return model(*args, **kwargs)


def _without_autograph(model: Callable[..., Any]) -> Callable[..., Any]:
    """tf_keras would rewrite each layer's `call`, even in a trace that has AutoGraph off."""
    return tf.autograph.experimental.do_not_convert(lambda *args, **kwargs: model(*args, **kwargs))


def _as_output(array: Any, request: Request) -> tf.Tensor:
    if not isinstance(array, tf.Tensor | VARIABLE):
        raise NotSupportedError(
            f"it returned a {type_name(array)}, and only a dense TensorFlow tensor can carry a gradient"
        )
    tensor = tf.convert_to_tensor(array)
    if request.precision and tensor.dtype == request.precision:
        return tf.cast(tensor, tf.float32)
    return tf.identity(tensor)  # so that an output is never an input, or another output


class Recording:
    """A forward pass that has run, or has been traced, and can give its gradients.

    Attributes:
        loss: The model's own loss, if it has one and the pass was recorded.
    """

    loss: tf.Tensor | None = None

    def __init__(self, handle: TensorFlowHandle, inputs: Sequence[tf.Tensor], request: Request) -> None:
        wanted, parts = request.wanted, handle.parts()
        self._blocks = Blocks()
        # While tracing, gradients are asked for once for each set of outputs that gets one.
        self.tape = tf.GradientTape(persistent=not tf.executing_eagerly())
        with outside_callers_scopes(handle.generator), contextlib.ExitStack() as stack:
            stack.enter_context(fresh_losses(handle, parts))
            stack.enter_context(tapes_running())  # the model may use a tape of its own, even to predict
            if wanted is not None:
                stack.enter_context(self.tape)
                self.inputs = [x if flag else None for x, flag in zip(inputs, wanted.inputs, strict=True)]
                self.watched_inputs = [x for x in self.inputs if x is not None]
                self.tape.watch([*self.watched_inputs, *parts.trained.values()])
            will_train = wanted is not None and (wanted.weights or any(wanted.inputs))
            stack.enter_context(without_recomputation(self._blocks, warn=will_train))
            casting = (
                computing_in(request.precision, parts) if request.precision else contextlib.nullcontext()
            )
            try:
                with casting:
                    arrays, self.structure = flatten(_call(handle, inputs, request))
            finally:
                parts = handle.parts()
            _warn_of_masks(handle, arrays)
            self.outputs = [_as_output(array, request) for array in arrays]
            if wanted is not None:
                self.weights = parts.trained if wanted.weights else {}
                self.loss = own_loss(handle, parts, request.counted)
                _warn_of_strays(handle, parts, self.tape.watched_variables())

    def backward(self, grads: Sequence[tf.Tensor | None], loss_scale: Any, *, inputs_only: bool) -> Gradients:
        """With a `loss_scale` of None, the model's own loss is left out."""
        targets = [y for y, grad in zip(self.outputs, grads, strict=True) if grad is not None]
        target_grads = [grad for grad in grads if grad is not None]
        if self.loss is not None and loss_scale is not None:
            targets.append(self.loss)
            target_grads.append(tf.cast(loss_scale, self.loss.dtype))
        weights = {} if inputs_only else self.weights
        sources = [*weights.values(), *self.watched_inputs]
        if not targets or not sources:
            return [None] * len(self.inputs), {}
        with tapes_running():  # a custom gradient may use a tape of its own
            found = self.tape.gradient(targets, sources, output_gradients=target_grads)
        tensors = self._blocks.repeat([None if grad is None else dense(grad) for grad in found])
        of_weights = {name: grad for name, grad in zip(weights, tensors, strict=False) if grad is not None}
        rest = iter(tensors[len(weights) :])
        of_inputs = [None if x is None else next(rest) for x in self.inputs]
        return of_inputs, of_weights


def dense(grad: tf.Tensor | tf.IndexedSlices) -> tf.Tensor:
    if isinstance(grad, tf.IndexedSlices):  # convert_to_tensor does the same, but warns of large ones
        return tf.math.unsorted_segment_sum(grad.values, grad.indices, grad.dense_shape[0])
    return grad


def _warn_of_masks(handle: TensorFlowHandle, outputs: Sequence[Any]) -> None:
    if handle.has_warned_of_masks:
        return
    try:
        if all(mask_of(y) is None for y in outputs):
            return
        message = LOST_MASK
    except NotSupportedError as error:  # only this warning depends on reading masks, so the pass goes on
        message = str(error)
    handle.has_warned_of_masks = True
    warnings.warn(message, CrossgradWarning, stacklevel=1)


def _warn_of_strays(handle: TensorFlowHandle, parts: Parts, used: Sequence[tf.Variable]) -> None:
    """Warn of trainable variables that the model has used but does not hold."""
    if handle.has_warned_of_strays:
        return
    own = set(map(id, parts.storage_by_name.values()))
    strays = {id(variable): variable for variable in used if id(variable) not in own}
    if not strays:
        return
    handle.has_warned_of_strays = True
    for frozen in frozen_keras_storages():
        strays.pop(frozen, None)
    if strays:
        warnings.warn(
            f"This TensorFlow layer uses {len(strays)} variable(s) that are not its own, such as "
            f"{next(iter(strays.values())).name!r}, and they will not be trained or saved. Make them "
            "attributes of a Keras layer or a tf.Module, pass them in `params`, or set trainable=False.",
            CrossgradWarning,
            stacklevel=1,
        )
