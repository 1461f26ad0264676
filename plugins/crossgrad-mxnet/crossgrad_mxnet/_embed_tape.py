"""A Python function as a node on MXNet's tape.

`autograd.Function` does this too, but it drops the gradients of all inputs after the first that
needs none, and those that are to be added (`grad_req="add"`).
"""

import ctypes
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from ._arrays import mx

# From the outputs' gradients to those of the inputs, with None for zeros. It must not raise.
Backward = Callable[[list[Any]], list[Any]]

_NULL, _ADD = 0, 3
_nodes: dict[int, tuple[Backward, Any]] = {}
_keys = itertools.count(1)


def _backward(n_outputs: int, n_inputs: int, handles: Any, requests: Any, is_train: int, key: int) -> bool:
    arrays = [mx.nd.NDArray(ctypes.c_void_p(handle)) for handle in handles[: n_outputs + n_inputs]]
    grads = _nodes[key][0](arrays[:n_outputs])
    for target, grad, request in zip(arrays[n_outputs:], grads, requests[:n_inputs], strict=True):
        if request == _ADD:
            if grad is not None:
                target += grad.as_nd_ndarray().as_in_context(target.context)
        elif request != _NULL:
            target[:] = 0 if grad is None else grad.as_nd_ndarray()
    return True


def _delete(key: int, nodes: Any = _nodes) -> bool:
    del nodes[key]
    return True


_FUNCTIONS = mx.autograd.Function._bwd_functype(_backward), mx.autograd.Function._del_functype(_delete)
_Callback = ctypes.CFUNCTYPE(ctypes.c_int)
_CALLBACKS = (_Callback * 2)(*(ctypes.cast(function, _Callback) for function in _FUNCTIONS))


def record(inputs: Sequence[Any], outputs: Sequence[Any], backward: Backward) -> None:
    """Put fresh `outputs` on the tape. `backward` runs on another thread, and goes with the graph."""
    key = next(_keys)
    contexts = (ctypes.c_void_p * 2)(key, key)
    callbacks = mx.base.MXCallbackList(2, _CALLBACKS, contexts)
    _nodes[key] = backward, callbacks  # MXNet keeps a pointer to it
    handles = mx.base.c_handle_array
    mx.base.check_call(
        mx.base._LIB.MXCustomFunctionRecord(
            len(inputs), handles(inputs), len(outputs), handles(outputs), ctypes.byref(callbacks)
        )
    )
