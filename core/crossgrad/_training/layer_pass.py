"""One layer's forward and backward pass: nested values are flattened, arrays converted, and hooks called."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._kernel.arithmetic import scaled
from .._kernel.arrays import DType, NDArray, Portable, is_differentiable, is_float, on_cpu, private_copy
from .._kernel.contract import Placement, Wanted
from .._kernel.convert import admit, export, export_tree
from .._kernel.errors import ShapeError, StateError, with_context
from .._kernel.tree import ONE_ARGUMENT, ONE_ARRAY, Structure, flatten, show_path
from .layer import WrappedLayer
from .model_pass import Backward, Pass, all_finite
from .penalties import COUNTED
from .snapshots import Snapshot


def admit_inputs(
    layer: WrappedLayer,
    exported: list[Portable],
    structure: Structure,
    placement: Placement,
    *,
    private: bool,
) -> tuple[list[Any], Structure]:
    """Return inputs in the layer's framework, device and float dtype, and the structure of the call."""
    dtypes = input_dtypes([array.dtype for array in exported], placement)
    inputs = admit(exported, layer.framework, placement.device, private=private, dtypes=dtypes)
    return inputs, call_structure(layer, structure, placement)


def input_dtypes(given: list[DType], placement: Placement) -> list[DType]:
    """Return the dtypes in which inputs enter a layer. Floats take one that its weights have."""
    own = placement.dtypes
    return [own[0] if own and dtype not in own and is_float(dtype) else dtype for dtype in given]


def call_structure(layer: WrappedLayer, structure: Structure, placement: Placement) -> Structure:
    unpacks = placement.unpacks_inputs
    return structure.as_call(layer.framework.plugin.unpacks_inputs if unpacks is None else unpacks)


def _forward_failure(error: Exception, label: str, inputs: Sequence[Portable]) -> Exception:
    shown = [f"{array.dtype} {array.shape}" for array in inputs[:4]]
    if len(inputs) > 4:
        shown.append("...")
    advice = "Check that this layer takes such an input: the model's, or the previous layer's output."
    return with_context(error, f"{label} failed on {', '.join(shown) or 'no arrays'}", advice)


def predict_array(layer: WrappedLayer, X: NDArray) -> Any:
    """Do what `run_layer` and `Caller` would for one NumPy array, or return None if that needs a cast.

    The general way would add a quarter to a tiny model's prediction, and even `admit` about 3%.
    """
    hooks = layer.hooks
    try:
        device, float_dtypes, _ = hooks.get_placement(layer.handle)
        if X.dtype not in float_dtypes or layer.options.mixed_precision:
            return None
        inputs = hooks.convert_inputs([private_copy(X, X.dtype, layer.framework.plugin)], device, True)
        with layer.lock:
            outputs, structure, _ = hooks.forward(layer.handle, inputs, ONE_ARGUMENT, False, None, None)
        exported = export_tree(outputs, structure, "Y")
    except Exception as error:
        raise _forward_failure(error, layer.label(), [X]) from error
    if structure is ONE_ARRAY and type(exported[0]) is np.ndarray:
        return exported[0].copy()
    return structure.unflatten([np.array(on_cpu(array), order="C") for array in exported])


def run_layer(layer: WrappedLayer, X: Any, run: Pass, prefix: str) -> tuple[Any, Backward | None]:
    """Return the layer's native output, not yet copied, and the function from its gradient to `X`'s."""
    exported: list[Portable] = []
    try:
        arrays, structure = flatten(X)
        exported = export_tree(arrays, structure, "X")
        placement = layer.hooks.get_placement(layer.handle)
        # The model may write to a mutable input, and the caller to one that a backward pass will read.
        private = run.record or layer.framework.plugin.mutable
        inputs, call = admit_inputs(layer, exported, structure, placement, private=private)
        precision = layer.precision(placement.device) if layer.options.mixed_precision else None
        # A layer's own loss comes with its residuals, so it records even if the rest of the pass does not.
        reports_loss = run.losses is not None and "own_loss" in layer.hooks.implemented
        wanted = _wanted(run, exported) if run.record or reports_loss else None
        with layer.lock:
            has_state = (run.record or run.train) and _enter_layer(layer, run, prefix)
            token = COUNTED.set(run.counted)
            try:
                outputs, output_structure, residuals = layer.hooks.forward(
                    layer.handle, inputs, call, run.train, wanted, precision
                )
            finally:
                COUNTED.reset(token)
            inference_state = Snapshot.of_state(layer) if has_state and not run.train else None
            if reports_loss:
                run.add_loss(layer.hooks.own_loss(layer.handle, residuals))
        Y = output_structure.unflatten(outputs)
        if not run.record:
            return Y, None
        output_types = [(y.shape, y.dtype) for y in export_tree(outputs, output_structure, "Y")]
    except Exception as error:
        raise _forward_failure(error, layer.label(prefix), exported) from error
    unused_residuals = [residuals]
    run.is_repeatable &= getattr(residuals, "is_reusable", False) is True

    def backward(dY: Any) -> Any:
        scaler = layer.scaler if run.use_scalers else None
        scale = scaler.scale if scaler else run.loss_scale
        try:
            grads = _admit_grads(layer, dY, output_structure, output_types, placement.device)
            if not unused_residuals:
                raise StateError("its backward pass has already run. Call begin_update again.")
            if scaler:
                grads = [None if grad is None else scaled(grad, scale) for grad in grads]
            with layer.lock:
                kept = unused_residuals[0] if run.keeps_residuals else unused_residuals.pop()
                found = _call_backward(layer, (kept, grads, scale, not run.weight_grads), inference_state)
            input_grads, weight_grads = _unscale(layer, *found, scale, run) if scaler else found
        except Exception as error:
            raise with_context(error, f"backprop failed in {layer.label(prefix)}") from error
        run.grads.append((layer, weight_grads))
        return structure.mirror(input_grads)

    return Y, backward


def _wanted(run: Pass, inputs: list[Portable]) -> Wanted:
    needed = run.record and run.input_grads
    return Wanted(tuple([needed and is_differentiable(x.dtype) for x in inputs]), run.weight_grads)


def _enter_layer(layer: WrappedLayer, run: Pass, prefix: str) -> bool:
    """Note in the pass that the layer is about to run. Return whether it has any state."""
    run.visited.append((prefix, layer))
    state = layer.track_weights().state
    if state and run.train:
        run.state_before.append(Snapshot(layer, state))
    return bool(state)


def _call_backward(
    layer: WrappedLayer, arguments: tuple[Any, list[Any], float, bool], inference_state: Snapshot | None
) -> tuple[list[Any], dict[str, Any]]:
    if inference_state is None:
        return layer.hooks.backward(layer.handle, *arguments)
    # In inference mode a backward pass reads the running statistics, which may have moved since the forward.
    current_state = Snapshot.of_state(layer)
    try:
        inference_state.restore_what_fits()
        return layer.hooks.backward(layer.handle, *arguments)
    finally:
        current_state.restore_what_fits()


def _admit_grads(
    layer: WrappedLayer,
    dY: Any,
    structure: Structure,
    output_types: list[tuple[tuple[int, ...], DType]],
    device: str,
) -> list[Any]:
    """Return, for each output, its checked gradient as a private array of the layer's, or None."""
    positions, arrays, dtypes = [], [], []
    for position, grad in enumerate(structure.match(dY, "dY")):
        _, dtype = output_types[position]
        if grad is not None and is_differentiable(dtype):
            positions.append(position)
            arrays.append(grad)
            dtypes.append(dtype)
    exported = export(arrays)
    for position, grad in zip(positions, exported, strict=True):
        shape, dtype = output_types[position]
        if grad.shape != shape or (grad.dtype.kind == "c" and dtype.kind != "c"):
            name = show_path("dY", structure.paths()[position])
            raise ShapeError(
                f"{name} has shape {grad.shape} ({grad.dtype}), and the output it belongs to has shape "
                f"{shape} ({dtype}). Pass a gradient like the output; this backprop can still be called."
            )
    admitted = admit(exported, layer.framework, device, private=True, dtypes=dtypes)
    grads: list[Any] = [None] * len(output_types)
    for position, grad in zip(positions, admitted, strict=True):
        grads[position] = grad
    return grads


def _unscale(
    layer: WrappedLayer, input_grads: list[Any], weight_grads: dict[str, Any], scale: float, run: Pass
) -> tuple[list[Any], dict[str, Any]]:
    """Return the gradients without the scaler's factor. If any has overflowed, note that and return none."""
    run.scaled_layers.append(layer)
    with np.errstate(invalid="ignore", over="ignore"):
        input_grads = [None if grad is None else scaled(grad, 1 / scale) for grad in input_grads]
        weight_grads = {name: scaled(grad, 1 / scale) for name, grad in weight_grads.items()}
    every_grad = [grad for grad in input_grads if grad is not None] + list(weight_grads.values())
    if all_finite(layer, every_grad):
        return input_grads, weight_grads
    run.overflowed_layers.append(layer)
    return [None] * len(input_grads), {}
