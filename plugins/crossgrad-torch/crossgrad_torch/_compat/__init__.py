"""Every private API of torch that the plugin uses, with its public fallback or a clear error.

What runs in every step is looked up once, on import, so that using it costs no extra call.
"""

import contextlib
import functools
import importlib
import inspect
import logging
import operator
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.autograd.function import FunctionCtx

from crossgrad.plugin import AdamRule, missing_api, private_api

from .triton import keep_triton_from_crashing

keep_triton_from_crashing()

# Grad mode and autocast

# The public function builds a context manager in each call, which shows in a small model's time.
set_grad_enabled: Callable[[bool], object] = (
    getattr(torch._C, "_set_grad_enabled", None) or torch.set_grad_enabled
)


def _is_cpu_or_cuda_autocast_enabled() -> bool:
    return torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")


# The public function takes one call for each type of device. Neither form here looks at mps.
is_any_autocast_enabled: Callable[[], bool] = (
    getattr(torch._C, "_is_any_autocast_enabled", None) or _is_cpu_or_cuda_autocast_enabled
)


# Tensors


def _has_no_memory(tensor: Tensor) -> bool:
    return tensor.data_ptr() == 0


# Some gradients, such as that of `sgn`, are zeros without memory. No public method asks for that kind.
is_zero_tensor: Callable[[Tensor], bool] = getattr(Tensor, "_is_zerotensor", None) or _has_no_memory


def standard_gamma(alpha: Tensor, generator: torch.Generator | None) -> Tensor:
    """Draw from a gamma distribution. `torch.distributions.Gamma` takes no generator."""
    draw = getattr(torch, "_standard_gamma", None)
    if draw is None:
        raise missing_api(torch, "torch._standard_gamma", "draw from a gamma distribution")
    return draw(alpha, generator)


def is_refusal_under_vmap(error: RuntimeError) -> bool:
    """Return whether `item()` failed because it ran under `vmap`. Only the message tells.

    If the wording changes, the user gets torch's own error.
    """
    return "vmap" in str(error)


def lacks_graph(error: RuntimeError) -> bool:
    """Return whether autograd was asked for a gradient that nothing has recorded. Only the wording tells."""
    return "does not require grad" in str(error)


def version_of(tensor: Tensor) -> int:
    """Return autograd's count of in-place writes to a tensor."""
    try:
        return tensor._version
    except RuntimeError:  # An inference tensor has no count, and is in no graph.
        return 0
    except AttributeError:
        raise missing_api(torch, "Tensor._version", "notice a step before a backward pass") from None


def may_view_parameter(tensor: Tensor) -> bool:
    """Return False if a tensor is known to be neither a parameter nor a view of one."""
    if not hasattr(tensor, "_base"):
        return True
    return isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter)


def may_have_tangents() -> bool:
    """Return False outside forward-mode differentiation. The public way asks each tensor."""
    return getattr(forward_ad, "_current_level", 0) >= 0


_OPTIMIZER_FILE = inspect.getfile(torch.optim.Optimizer)


def is_optimizer_stepping() -> bool:
    """Return whether any thread is in an optimizer's `step`, and so may be looping over its hooks."""
    stacks = map(traceback.walk_stack, sys._current_frames().values())
    return any(frame.f_code.co_filename == _OPTIMIZER_FILE for stack in stacks for frame, _ in stack)


# Tensors without values


def fake_mode() -> Any:
    """Return a context in which operations give tensors that have a shape, a dtype and a device only."""
    mode = private_api(torch, "torch._subclasses.fake_tensor.FakeTensorMode", "find shapes without values")
    return mode(allow_non_fake_inputs=True)


def is_fake(tensor: Tensor) -> bool:
    kind = private_api(torch, "torch._subclasses.fake_tensor.FakeTensor", "find shapes without values")
    return isinstance(tensor, kind)


@contextlib.contextmanager
def silencing(mode: object) -> Iterator[None]:
    """A fake mode logs a traceback for each shape that an operation refuses, and the core tries several."""
    logger = logging.getLogger(type(mode).__module__)
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


def redirecting_writes(target_for: Callable[[Tensor], Tensor]) -> contextlib.AbstractContextManager[Any]:
    """Send every write to the tensor that a function gives. Version counters miss those through `data`."""
    base = private_api(torch, "torch.utils._python_dispatch.TorchDispatchMode", "see what a pass writes to")

    def redirected(argument: Any, value: Any) -> Any:
        if argument.alias_info is None or not argument.alias_info.is_write or value is None:
            return value
        return target_for(value) if isinstance(value, Tensor) else list(map(target_for, value))

    class Watcher(base):  # type: ignore[misc,valid-type]
        def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            declared = {argument.name: argument for argument in operation._schema.arguments}
            keywords = {name: redirected(declared[name], value) for name, value in (kwargs or {}).items()}
            return operation(*map(redirected, declared.values(), args), **keywords)

    return Watcher()


# Optimizer kernels. Their public form is the optimizer classes, which triple a small model's update time.


def _multi_tensor(method: str) -> Callable[..., Any]:
    """Return torch's kernel that applies a tensor method to lists of tensors, or a loop that does."""

    def loop(tensors: Sequence[Tensor], *arguments: Any, **options: Any) -> list[Tensor]:
        results = []
        for index, tensor in enumerate(tensors):
            own_arguments = [each[index] if isinstance(each, list) else each for each in arguments]
            results.append(getattr(tensor, method)(*own_arguments, **options))
        return results

    return getattr(torch, f"_foreach_{method}", None) or loop


mul_each = _multi_tensor("mul")
mul_each_ = _multi_tensor("mul_")
add_each_ = _multi_tensor("add_")
lerp_each_ = _multi_tensor("lerp_")
copy_each_ = _multi_tensor("copy_")


def fused_adam_(
    weights: list[Tensor],
    grads: list[Tensor],
    means: list[Tensor],
    variances: list[Tensor],
    updates: Tensor,
    rule: AdamRule,
    lr: float,
) -> None:
    """Take a step with the kernel behind `Adam(fused=True)`. Ask `has_fused_adam` first."""
    torch._fused_adam_(
        weights, grads, means, variances, [], [updates] * len(grads),
        lr=lr, beta1=rule.beta1, beta2=rule.beta2, eps=rule.eps,
        weight_decay=0.0, amsgrad=False, maximize=False,
    )  # fmt: skip
    torch.autograd.graph.increment_version(weights)  # The kernel does not tell autograd that it wrote.


@functools.cache
def has_fused_adam() -> bool:
    """Return whether the kernel is there, and takes one small step as expected."""
    weight, grad, mean, variance, updates = (
        torch.tensor(value, dtype=torch.float32, device="cpu") for value in (3.0, 2.0, 0.0, 0.0, 1.0)
    )
    rule = AdamRule(beta1=0.75, beta2=0.75, eps=2.0)
    try:
        fused_adam_([weight], [grad], [mean], [variance], updates, rule, lr=1.0)
    except (AttributeError, TypeError, RuntimeError):
        return False
    return [weight.item(), mean.item(), variance.item()] == [2.5, 0.5, 1.0]


# Autograd's graph


def graph_nodes(outputs: Iterable[Tensor]) -> Iterator[Any]:
    """Yield each node of the graph behind these tensors once."""
    seen = set()
    pending = [output.grad_fn for output in outputs]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            pending += [following for following, _ in node.next_functions]


def leaf_of(node: Any) -> Tensor | None:
    """Return the leaf tensor at which a node ends the graph, or None for a node inside it.

    The public API leads from a tensor to its node, and not back.
    """
    leaf = getattr(node, "variable", None)
    if leaf is None and not node.next_functions:
        raise missing_api(torch, "AccumulateGrad.variable", "see which tensors a gradient would reach")
    return leaf


def raises_in_backward(tensor: Tensor) -> bool:
    """Return whether `once_differentiable` has made a tensor. Only the name of its node tells."""
    return tensor.grad_fn is not None and tensor.grad_fn.name() == "torch::autograd::Error"


def has_gradient_hooks(tensor: Tensor) -> bool:
    """Return False if a tensor is known to have no hook from `register_hook`."""
    return bool(getattr(tensor, "_backward_hooks", True))


def is_reentrant_checkpoint(node: Any) -> bool:
    """Return whether a node hides a checkpointed block. Only the name of its class tells."""
    if not isinstance(node, FunctionCtx):  # The node is one of torch's built-in operations.
        return False
    # Libraries that have copied torch's class use the first name, whatever torch calls its own.
    return type(node).__name__ in ("CheckpointFunctionBackward", _reentrant_checkpoint_name())


@functools.cache
def _reentrant_checkpoint_name() -> str:
    module = importlib.import_module("torch.utils.checkpoint")
    node_class = getattr(getattr(module, "CheckpointFunction", None), "_backward_cls", None)
    if node_class is not None:
        return node_class.__name__
    # Running a checkpoint shows the class too. It comes second since it imports torch's compiler.
    try:
        with torch.enable_grad():
            leaf = torch.zeros(1, device="cpu", requires_grad=True)
            output = module.checkpoint(torch.sin, leaf, use_reentrant=True, preserve_rng_state=False)
    except Exception as error:
        raise missing_api(
            torch,
            "torch.utils.checkpoint.CheckpointFunction",
            "tell custom autograd functions from reentrant checkpointing, which hides gradients",
        ) from error
    return type(output.grad_fn).__name__


# A module's tables. The public iterators take ten times as long, and the public setters refuse names
# such as "model" that a guest's weights may have.

Table = dict[str, Any]


def _table(module: nn.Module, name: str) -> Any:
    table = getattr(module, name, None)
    if table is None:
        raise missing_api(torch, f"nn.Module.{name}", "list a module's weights and notice when they change")
    return table


def children_table(module: nn.Module) -> Table:
    return _table(module, "_modules")


def parameters_table(module: nn.Module) -> Table:
    return _table(module, "_parameters")


def buffers_table(module: nn.Module) -> Table:
    return _table(module, "_buffers")


def unsaved_buffer_names(module: nn.Module) -> set[str]:
    """Return the names of a module's own buffers that `state_dict` leaves out."""
    return _table(module, "_non_persistent_buffers_set")


_children_of = operator.attrgetter("_modules")


class TableSnapshot:
    """What some modules' tables held at one moment, arranged so that a change is quick to see."""

    def __init__(self, modules: list[nn.Module]) -> None:
        # Modules reassign their buffers as they run, so only the number of buffers is watched.
        watched = [*map(children_table, modules), *map(parameters_table, modules)]
        counted = [*watched, *map(buffers_table, modules)]
        self._empty = [table for table in counted if not table]
        self._filled = [table for table in counted if table]
        self._sizes = list(map(len, self._filled))
        self._views = [table.values() for table in watched if table]
        self._contents = list(chain.from_iterable(self._views))
        # Deleting from one of these containers gives it a new table.
        self._containers = [module for module in modules if isinstance(module, nn.Sequential | nn.ModuleList)]
        self._container_tables = list(map(children_table, self._containers))

    def is_current(self) -> bool:
        """Return whether the tables are as they were. This runs in every call, so it has no Python loop."""
        return (
            not any(self._empty)
            and list(map(len, self._filled)) == self._sizes
            and all(map(operator.is_, chain.from_iterable(self._views), self._contents))
            and all(map(operator.is_, map(_children_of, self._containers), self._container_tables))
        )


def has_plain_training_flag(module: nn.Module) -> bool:
    """Return whether `write_training_flags` does all that this module's `train` does.

    Scripted modules keep their flag elsewhere, and some modules do more in `train` than set it.
    """
    return type(module).train is nn.Module.train and "training" in vars(module)


def write_training_flags(attributes: list[dict[str, Any]], train: bool) -> None:
    """Set the flag in each module's `vars`. Assigning it takes longer than a small model's forward pass."""
    for table in attributes:
        table["training"] = train


class StateDictAwareModule(nn.Module):
    """A module that is told before its `state_dict` is read or loaded, also as part of a larger module.

    torch's public hooks are only the fallback. They are stored in each instance, so a module from an
    older pickle lacks them, and the one for loading stays bound to the original in a shallow copy.
    """

    def _before_state_dict(self) -> None:
        raise NotImplementedError

    def _before_loading(self, state_dict: dict[str, Any], prefix: str) -> None:
        """A subclass may change its entries here."""

    def _watch_state_dict(self) -> None:
        """Call this in a new or unpickled module. An override of a method that torch lacks would not run."""
        module: Any = self  # torch has no types for these two methods.
        if not hasattr(nn.Module, "_save_to_state_dict"):
            module.register_state_dict_pre_hook(_announce_state_dict)
        if not hasattr(nn.Module, "_load_from_state_dict"):
            module.register_load_state_dict_pre_hook(_announce_loading)

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._before_state_dict()
        super()._save_to_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        _announce_loading(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _announce_loading(module: StateDictAwareModule, state_dict: Any, prefix: str, *_: Any) -> None:
    module._before_state_dict()
    module._before_loading(state_dict, prefix)


def _announce_state_dict(module: StateDictAwareModule, *_: Any) -> None:
    module._before_state_dict()


class ConversionAwareModule(nn.Module):
    """A module that takes part in `to`, `double` and the like, also as part of a larger module.

    torch has no public hook for this. Without the private one, a cast is noticed in the next call.
    """

    def _converting(self, convert: Callable[[Tensor], Tensor]) -> contextlib.AbstractContextManager[None]:
        raise NotImplementedError

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        with self._converting(fn):
            return super()._apply(fn, *args, **kwargs)  # type: ignore[no-untyped-call]
