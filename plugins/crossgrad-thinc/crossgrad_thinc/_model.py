"""The hooks that build a Thinc model, run it, and read and set its variables."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
from thinc.api import CupyOps, Model, NumpyOps, Relu
from thinc.backends import ParamServer
from thinc.compat import cupy, has_cupy_gpu

from crossgrad import ArgumentTypeError, CrossgradError, CrossgradWarning, NotSupportedError
from crossgrad.plugin import (
    Compile,
    NDArray,
    Placement,
    Precision,
    Structure,
    Variables,
    Wanted,
    Widths,
    convert,
    flatten,
    hookimpl,
    is_array,
    is_differentiable,
    is_float,
)

from ._handle import Node, ThincHandle, on_gpu


class Residuals(NamedTuple):
    backprop: Callable[[Any], Any]
    outputs: list[Any]
    output_structure: Structure
    input_structure: Structure
    wanted: Wanted


@hookimpl
def adapt(native: Any, params: Any, compile: Compile) -> ThincHandle | None:
    if not isinstance(native, Model) or params is not None:
        return None
    if compile is True:
        raise NotSupportedError("Thinc has no compiler. Leave `compile` out.")
    return ThincHandle(native)


def _argument(inputs: list[Any], structure: Structure) -> Any:
    args, kwargs = structure.unflatten(inputs)
    if len(args) != 1 or kwargs:
        raise ArgumentTypeError("a Thinc model takes one argument. Put several inputs in a tuple or a list.")
    return args[0]


def _build(handle: ThincHandle, X: Any, Y: Any) -> None:
    """Run Thinc's `initialize`, which draws every weight anew, and put back those that existed."""
    params = {(node, key): node.maybe_get_param(key) for node in handle.nodes for key in node.param_names}
    dims = [dict(node._dims) for node in handle.nodes]
    try:
        with on_gpu(handle.gpu_index()):
            handle.native.initialize(X=X, Y=Y)
    except BaseException:
        for node, before in zip(handle.nodes, dims, strict=True):
            node._dims = before
        for (node, key), array in params.items():
            node.set_param(key, array)
        raise
    for (node, key), array in params.items():
        if array is not None:
            node.set_param(key, array)
    handle.initialized = True
    handle.refresh()


@hookimpl
def initialize(
    handle: ThincHandle, inputs: list[Any] | None, structure: Structure | None, widths: Widths
) -> bool:
    handle.refresh()
    if handle.built:
        return True
    ops, X, Y = handle.native.ops, None, None
    lazy = [node for node in handle.nodes if not all(map(node.has_param, node.param_names))]
    with on_gpu(handle.gpu_index()):
        if inputs is not None and structure is not None:
            X = _argument(inputs, structure)
        elif widths.n_in and any(node.has_dim("nI") is None for node in lazy):
            X = ops.alloc2f(1, widths.n_in)
        if widths.n_out and any(node.has_dim("nO") is None for node in lazy):
            Y = ops.alloc2f(1, widths.n_out)
    _build(handle, X, Y)
    return True


def _warn_of_softmax(handle: ThincHandle) -> None:
    handle.warned = True
    if any(node.name == "softmax" and node.has_param("W") for node in handle.nodes):
        warnings.warn(
            "Thinc's Softmax layer skips the softmax in its backward pass: it takes the gradient of the "
            "logits, such as `probabilities - one_hot`. Any other gradient trains it wrongly. With "
            "cg.cross_entropy use Linear; for true gradients use chain(Linear(), softmax_activation()).",
            CrossgradWarning,
            stacklevel=1,
        )


@hookimpl
def forward(
    handle: ThincHandle,
    inputs: list[Any],
    structure: Structure,
    train: bool,
    wanted: Wanted | None,
    precision: Precision,
) -> tuple[list[Any], Structure, Residuals | None]:
    handle.refresh()
    with on_gpu(handle.gpu_index()):
        if not handle.built:
            _build(handle, _argument([array.copy() for array in inputs], structure), None)
        if wanted and not handle.warned:
            _warn_of_softmax(handle)
        Y, backprop = handle.native(_argument(inputs, structure), is_train=train)
    outputs, output_structure = flatten(Y)
    return (
        outputs,
        output_structure,
        wanted and Residuals(backprop, outputs, output_structure, structure, wanted),
    )


@contextlib.contextmanager
def _empty_gradients(nodes: list[Node]) -> Iterator[None]:
    """Set the gradients that the nodes have summed aside. Thinc has no public way to remove one."""
    summed = [node._params._grads for node in nodes]
    for node in nodes:
        node._params._grads = {}
    try:
        yield
    finally:
        for node, grads in zip(nodes, summed, strict=True):
            node._params._grads = grads


def _gradient_at(dX: Any, path: tuple[Any, ...]) -> Any:
    """Return the array at a path, or None: layers give `[]` or None for what has no gradient."""
    for key in path:
        if dataclasses.is_dataclass(dX):
            dX = getattr(dX, key, None)
        elif isinstance(dX, Mapping):
            dX = dX.get(key)
        else:
            dX = dX[key] if dX is not None and len(dX) else None
    return dX if is_array(dX) else None


@hookimpl
def backward(
    handle: ThincHandle, residuals: Residuals, grads: list[Any], loss_scale: float
) -> tuple[list[Any], dict[str, Any]]:
    wanted = residuals.wanted
    if all(grad is None for grad in grads):
        return [None] * len(wanted.inputs), {}
    with on_gpu(handle.gpu_index()), _empty_gradients(handle.nodes):
        # Thinc wants the whole of dY: zeros for no gradient, and a Ragged's own lengths.
        filled = [
            dy if dy is not None else handle.native.ops.xp.zeros_like(y) if is_differentiable(y.dtype) else y
            for y, dy in zip(residuals.outputs, grads, strict=True)
        ]
        dX = residuals.backprop(residuals.output_structure.unflatten(filled))
        found = {
            name: node.get_grad(key).astype(node.get_param(key).dtype, copy=False)
            for name, (node, key) in handle.places.items()
            if wanted.weights and node.has_grad(key)
        }
    paths = residuals.input_structure.paths()  # each starts with ("args", 0)
    return [
        _gradient_at(dX, path[2:]) if flag else None for path, flag in zip(paths, wanted.inputs, strict=True)
    ], found


@hookimpl
def get_variables(handle: ThincHandle) -> Variables:
    return handle.variables()


@hookimpl
def set_variables(handle: ThincHandle, values: Mapping[str, Any]) -> bool:
    for name, value in values.items():
        if name in handle.places:
            node, key = handle.places[name]
            node.set_param(key, value)
    for prefix, shim in handle.shims:
        if state := {key: values[prefix + key] for key in shim.get_state() if prefix + key in values}:
            shim.set_state(state)
    return True


@hookimpl
def get_placement(handle: ThincHandle) -> Placement:
    weights = [node.get_param(key) for node, key in handle.places.values() if node.has_param(key)]
    dtypes = tuple(dict.fromkeys(weight.dtype for weight in weights if is_float(weight.dtype)))
    index = handle.gpu_index()
    device = "cpu" if index is None else f"gpu:{index}"
    return Placement(device, dtypes if dtypes or handle.built else (np.dtype(np.float32),))


@hookimpl
def list_devices() -> list[str]:
    if not has_cupy_gpu:
        return ["cpu"]
    try:
        convert((), "cupy")  # only that plugin can pass CuPy's arrays in and out
    except CrossgradError:
        return ["cpu"]
    return ["cpu", *(f"gpu:{index}" for index in range(cupy.cuda.runtime.getDeviceCount()))]


@hookimpl
def to_device(handle: ThincHandle, device: str) -> bool:
    """Move as Thinc's `to_gpu` does, which would also cast weights to float32 and send shims to GPU 0."""
    index = None if device == "cpu" else int(device.removeprefix("gpu:"))
    ops: Any = NumpyOps() if index is None else CupyOps(device_id=index)
    handle.refresh()

    def moved(array: Any) -> Any:
        if index is not None and not isinstance(array, np.ndarray):
            # CuPy copies on the target's stream, which waits for no other device's.
            array.device.synchronize()
        copy = ops.asarray(array)
        if index is not None:
            copy.device.synchronize()  # before the source is released
        return copy

    with on_gpu(index):
        for node in handle.nodes:
            node.ops = ops
            for key in node.param_names:
                if node.has_param(key):
                    node.set_param(key, moved(node.get_param(key)))
                if node.has_grad(key):
                    node.set_grad(key, moved(node.get_grad(key)))
    for _, shim in handle.shims:
        shim.to_device(ops.device_type, ops.device_id)
    return True


@hookimpl
def reseed(handle: ThincHandle, value: int) -> bool:
    np.random.seed(value)
    if (index := handle.gpu_index()) is not None:
        with on_gpu(index):
            cupy.random.seed(value)
    return True


@hookimpl
def get_random_state(handle: ThincHandle) -> dict[str, NDArray]:
    """Thinc draws from NumPy's global generator."""
    _, key, *rest = np.random.get_state()
    return {"key": np.array(key), "rest": np.array(rest, np.float64)}


@hookimpl
def set_random_state(handle: ThincHandle, state: Mapping[str, NDArray]) -> bool:
    position, has_gauss, gauss = state["rest"]
    np.random.set_state(("MT19937", state["key"], int(position), int(has_gauss), float(gauss)))
    return True


@hookimpl
def copy(handle: ThincHandle, memo: dict[int, Any]) -> ThincHandle:
    """Copy deeply, since `Model.copy` drops references, and renew the ids that Thinc's optimizers go by."""
    twin = ThincHandle(deepcopy(handle.native, memo))
    for node in twin.nodes:
        params = {key: node.get_param(key) for key in node.param_names if node.has_param(key)}
        node.id = Model(node.name, node._func).id
        node._params.__dict__.update(
            vars(ParamServer({(node.id, key): array for key, array in params.items()}))
        )
    twin.initialized = handle.initialized
    return twin


@hookimpl
def demo_stage(n_in: int, n_out: int) -> Node:
    return Relu(n_out, n_in).initialize()


@hookimpl
def embed(guest: Any) -> Node:
    from ._embed import make_layer

    return make_layer(guest)
