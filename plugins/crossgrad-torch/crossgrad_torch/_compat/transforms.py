"""What the plugin needs to know about `torch.func`, and about the older `vmap` inside `torch.autograd`."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from crossgrad import NotSupportedError
from crossgrad.plugin import private_api

_OLD_VMAP_LEVEL = 1
# Each of torch's exceptions takes longer than a needless gradient does.
_MAX_REFUSALS = 4


@functools.cache
def _find(name: str) -> Any:
    return private_api(torch, name, "run an embedded model under torch.func or vectorize=True")


# Every call asks these. Should one be missing, the answer is no, so that plain calls still work.
_functorch = getattr(torch._C, "_functorch", None)
are_transforms_active: Callable[[], bool] = getattr(torch._C, "_are_functorch_transforms_active", bool)
is_wrapped: Callable[[Tensor], bool] = getattr(_functorch, "is_functorch_wrapped_tensor", lambda _: False)
_is_batched_the_old_way = getattr(_functorch, "is_legacy_batchedtensor", lambda _: False)
keeps_graph: Callable[[], bool] = getattr(torch._C._autograd, "_get_current_graph_task_keep_graph", bool)
_count_dispatch_modes = getattr(torch._C, "_len_torch_dispatch_stack", int)


def are_any_wrapped(arrays: Sequence[Any]) -> bool:
    """Return whether any is a transform's tensor. Those outlive the transform, as in the result of `vjp`."""
    return any(isinstance(x, Tensor) and is_wrapped(x) for x in arrays)


def outside_transforms() -> contextlib.AbstractContextManager[Any]:
    """Return a context for reading plain tensors. Under a transform, even a view of one has no memory."""
    return _find("torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack")()


def _interpreters() -> list[Any]:
    return _find("torch._functorch.pyfunctorch.retrieve_all_functorch_interpreters")()


def vmap_randomness() -> set[str]:
    """Return the `randomness` argument of each `vmap` that is running."""
    return {each.randomness() for each in _interpreters() if hasattr(each, "randomness")}


def is_functionalizing() -> bool:
    return any(each.key().name == "Functionalize" for each in _interpreters())


def is_making_fx() -> bool:
    """Return whether `make_fx` is recording operations, as it does for `torch.func.linearize`."""
    if not _count_dispatch_modes():
        return False
    return _find("torch._C._get_dispatch_mode")(_find("torch._C._TorchDispatchModeKey").PROXY) is not None


def is_followed(tensor: Tensor) -> bool:
    """Return whether a transform or autograd may ask for a derivative with respect to a tensor."""
    while is_wrapped(tensor):
        if _find("torch._C._functorch.is_gradtrackingtensor")(tensor):
            return True
        tensor = _find("torch._C._functorch.get_unwrapped")(tensor)
    return tensor.requires_grad and torch.is_grad_enabled()


def when_graph_is_freed(callback: Callable[[], None]) -> None:
    """Have the running backward pass call a function at its end, unless it retains the graph."""
    if not keeps_graph():
        torch.autograd.Variable._execution_engine.queue_callback(callback)


def asked_for(ctx: Any, first: int = 0) -> list[bool]:
    """Return, for each argument of a custom function, whether the running backward pass may use its gradient.

    `needs_input_grad` also counts those that `inputs=` leaves out. It is the answer if torch cannot tell,
    and for the arguments before `first`.
    """
    asked = list(ctx.needs_input_grad)
    try:
        will_run = torch._C._will_engine_execute_node
        if not will_run(ctx):  # it is being called by hand
            return asked
        nodes = [node for node, _ in ctx.next_functions if node is not None]
        numbered = list(zip(compress(range(len(asked)), asked), nodes, strict=True))
    except (AttributeError, RuntimeError, TypeError, ValueError):
        return asked
    refusals = 0
    for position, node in numbered:
        try:
            asked[position] = position < first or will_run(node)
        except RuntimeError:  # it is a leaf that `torch.autograd.grad` was asked for
            refusals += 1
            if refusals == _MAX_REFUSALS:
                break
    return asked


def old_batch_positions(arrays: Sequence[Any]) -> list[int]:
    """Return which arrays hide a batch, as those from `vectorize=True` and `is_grads_batched=True` do."""
    return [i for i, x in enumerate(arrays) if isinstance(x, Tensor) and _is_batched_the_old_way(x)]


def show_batch(tensor: Tensor) -> Tensor:
    """Return such a tensor with its batch as the first axis."""
    shown = _find("torch._remove_batch_dim")(tensor, _OLD_VMAP_LEVEL, 0, 0)
    if _is_batched_the_old_way(shown):
        raise NotSupportedError("an embedded model cannot run under vectorize=True twice. Use torch.func.")
    return shown


def hide_batch(tensor: Tensor) -> Tensor:
    return _find("torch._add_batch_dim")(tensor, 0, _OLD_VMAP_LEVEL)


@contextlib.contextmanager
def outside_old_vmap() -> Iterator[None]:
    """Allow random draws, which that `vmap` forbids and a replay needs."""
    _find("torch._C._vmapmode_decrement_nesting")()
    try:
        yield
    finally:
        _find("torch._C._vmapmode_increment_nesting")()
