"""Adapting a block or function, and reading, setting and moving its variables."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from crossgrad import NotSupportedError
from crossgrad.plugin import Compile, Placement, Variables, hookimpl

from ._arrays import context_of, mx, paused, wait
from ._handle import MXNetHandle, track
from ._passes import settle


@hookimpl
def adapt(native: Any, params: Any, compile: Compile) -> MXNetHandle | None:
    if not callable(native) or (isinstance(native, mx.gluon.Block) and params is not None):
        return None
    if compile is True:
        if not isinstance(native, mx.gluon.HybridBlock):
            raise NotSupportedError("MXNet can compile only a HybridBlock. Leave `compile=True` out.")
        if not native._active:
            native.hybridize()
    return MXNetHandle(native, params)


@hookimpl
def get_variables(handle: MXNetHandle) -> Variables:
    settle(handle)
    return handle.parts().variables


@hookimpl
def get_placement(handle: MXNetHandle) -> Placement:
    return handle.parts().placement


@hookimpl
def set_variables(handle: MXNetHandle, values: Mapping[str, Any]) -> bool:
    arrays = handle.parts().arrays
    with paused():
        for name, value in values.items():
            if value.size:
                value.as_nd_ndarray().copyto(arrays[name].as_nd_ndarray())
    wait(arrays[name] for name in values)
    return True


@hookimpl
def to_device(handle: MXNetHandle, device: str) -> bool:
    context = context_of(device)
    with mx.autograd.pause():
        for parameter in handle.parts().parameters.values():
            if parameter._data is not None or parameter._deferred_init:
                parameter.reset_ctx(context)
    if given := handle.function_params:
        with paused():
            moved = {name: array.copyto(context) for name, array in given.arrays.items()}
        given.arrays = {
            name: array if name in given.frozen else track(array) for name, array in moved.items()
        }
    handle.idle_device = device
    handle.forget_parts()
    wait(handle.parts().arrays.values())
    return True


@hookimpl
def copy(handle: MXNetHandle, memo: dict[int, Any]) -> MXNetHandle:
    settle(handle)
    parts = handle.parts()
    # Compiled graphs cannot be copied, and are rebuilt when needed. A Trainer stays with the original.
    for _, block in parts.blocks:
        memo[id(getattr(block, "_cached_op", None))] = None
    for parameter in parts.parameters.values():
        memo.setdefault(id(parameter._trainer), None)
        with paused():  # deepcopy would lose 0-d arrays
            for array in (*(parameter._data or ()), *(parameter._grad or ())):
                memo.setdefault(id(array), array.copy())
    return MXNetHandle(deepcopy(handle.native, memo), handle.params)


@hookimpl
def demo_stage(n_in: int, n_out: int) -> Any:
    block = mx.gluon.nn.Dense(n_out, "relu", in_units=n_in)
    block.initialize(mx.init.Xavier())
    block.hybridize()
    return block


@hookimpl
def embed(guest: Any) -> Any:
    from ._embed import make_layer

    return make_layer(guest)
