"""The private APIs that tracing uses. They are the ones that `torch.export` is built from.

Only `cg.translate` imports this, so a missing one stops nothing else.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from crossgrad.plugin import missing_api, private_api

_PURPOSE = "trace a model"

# An overload such as `torch.ops.aten.add.Tensor`.
Operator = Any


@functools.cache
def _api(name: str) -> Any:
    return private_api(torch, name, _PURPOSE)


def _member(owner: Any, name: str) -> Any:
    try:
        return getattr(owner, name)
    except AttributeError:
        raise missing_api(torch, f"{type(owner).__name__}.{name}", _PURPOSE) from None


# Seeing operators


def dispatch_mode(handle: Callable[[Operator, Any, dict[str, Any]], Any]) -> Any:
    """Return a context in which `handle(operator, args, kwargs)` runs in place of each operator."""

    class Mode(_api("torch.utils._python_dispatch.TorchDispatchMode")):  # type: ignore[misc]
        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # True would import torch's compiler, which takes seconds.

        def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return handle(operator, args, kwargs or {})

    return Mode()


def without_autograd() -> Any:
    """Return a context in which a dispatch mode sees operators whole. Autograd would take `linear` apart."""
    return _api("torch._C._AutoDispatchBelowADInplaceOrView")()


def without_function_modes() -> Any:
    return _api("torch._C.DisableTorchFunction")()


def without_dispatch_modes() -> Any:
    return _api("torch.utils._python_dispatch._disable_current_modes")()


def as_if_exporting() -> Any:
    """Return a context in which libraries skip their checks of values, as they do for `torch.export`."""
    return _api("torch._export.utils._compiling_state_context")()


def is_in_backward_pass() -> bool:
    return _api("torch._C._current_graph_task_id")() != -1


class Schema(NamedTuple):
    """What an operator declares.

    Attributes:
        name: Such as "aten.add".
        overload: Such as "Tensor".
        names: Those of its positional arguments.
        defaults: Their default values.
        written: The arguments that it writes to.
    """

    name: str
    overload: str
    names: list[str]
    defaults: list[Any]
    written: list[str]


@functools.cache
def schema_of(operator: Operator) -> Schema:
    schema = _member(operator, "_schema")
    positional = [argument for argument in schema.arguments if not argument.kwarg_only]
    return Schema(
        schema.name.replace("::", "."),
        schema.overload_name or "default",
        [argument.name for argument in positional],
        [argument.default_value for argument in positional],
        [each.name for each in schema.arguments if each.alias_info and each.alias_info.is_write],
    )


def is_composite(operator: Operator) -> bool:
    """Return whether autograd itself sees an operator as the others that `operator.decompose` calls."""
    return _member(operator, "_can_decompose")()


def compiler_decomposition(operator: Operator) -> Callable[..., Any] | None:
    """Return what torch's compiler writes in place of an operator. Its gradient may differ at ties."""
    return _api("torch._decomp.decomposition_table").get(operator)


def tensor_of_sizes(*args: Any, **kwargs: Any) -> Tensor:
    """Do what `torch.tensor` does, without fixing the free sizes among the data."""
    return _api("torch._refs.tensor")(*args, **kwargs)


# Free sizes


class Fakes:
    """Makes tensors without values, whose lengths may be symbols, and records what is assumed of those."""

    def __init__(self) -> None:
        self._shapes = _api("torch.fx.experimental.symbolic_shapes.ShapeEnv")(
            allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False, duck_shape=False
        )
        self.mode = _api("torch._subclasses.fake_tensor.FakeTensorMode")(
            shape_env=self._shapes, allow_non_fake_inputs=True
        )

    @contextlib.contextmanager
    def computing(self) -> Iterator[None]:
        # Some operators take symbols only in the versions that are written in Python.
        with _api("torch._dispatch.python.enable_python_dispatcher")(), self.mode:
            yield

    def symbol(self, name: str, hint: int) -> torch.SymInt:
        source = _api("torch._dynamo.source.ConstantSource")(name)
        kind = _api("torch.fx.experimental.symbolic_shapes.DimDynamic").DYNAMIC
        symbol = self._shapes.create_symbol(hint, source, dynamic_dim=kind)
        return self._shapes.create_symintnode(symbol, hint=hint, source=source)

    def guards(self) -> list[Any]:
        """Return each SymPy relation that has been assumed."""
        deferred = _member(self._shapes, "deferred_runtime_asserts").values()
        found = [*_member(self._shapes, "guards"), *(each for group in deferred for each in group)]
        return [each.expr for each in found]

    def replacements(self) -> dict[Any, Any]:
        """Return the expression that each symbol has been found equal to."""
        return _member(self._shapes, "replacements")

    def range_of(self, symbol: Any) -> tuple[Any, Any]:
        bounds = _member(self._shapes, "var_to_range")[symbol]
        return bounds.lower, bounds.upper


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, _api("torch._subclasses.fake_tensor.FakeTensor"))


def expression_of(number: torch.SymInt | torch.SymFloat | torch.SymBool) -> Any:
    return _member(number.node, "expr")


def needs_values(error: Exception) -> bool:
    """Return whether an operator failed on fake tensors because its result's shape depends on values."""
    names = ("DynamicOutputShapeException", "DataDependentOutputException")
    return isinstance(error, tuple(_api(f"torch._subclasses.fake_tensor.{name}") for name in names))


# Custom gradients and hooks

_interception_lock = threading.RLock()


@contextlib.contextmanager
def intercepting_functions(apply: Callable[..., Any]) -> Iterator[None]:
    """Call `apply(cls, *args)` in place of each `autograd.Function` that this thread applies.

    The base class is changed, and not `Function`, because a model may hold a bound `MyFunction.apply`.
    """
    base, thread = _api("torch.autograd.function._SingleLevelFunction"), threading.get_ident()

    def intercept(cls: type, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread:
            return apply(cls, *args, **kwargs)
        return super(base, cls).apply(*args, **kwargs)

    with _interception_lock:
        before = vars(base).get("apply")
        base.apply = classmethod(intercept)
        try:
            yield
        finally:
            if before is None:
                del base.apply
            else:
                base.apply = before


def is_hook_carrier(function: type) -> bool:
    """Return whether an `autograd.Function` is the identity to which torch attaches a module's hooks."""
    return function is _api("torch.nn.modules._functions.BackwardHookFunction")


def is_input_saver(function: type) -> bool:
    """Return whether an `autograd.Function` only holds a checkpoint's inputs, as one does in torch 2.10."""
    return (function.__module__, function.__name__) == ("torch.utils.checkpoint", "_NoopSaveInputs")


def has_backward_hooks(module: nn.Module) -> bool:
    names = ("backward_hooks", "backward_pre_hooks")
    of_all_modules = (_api(f"torch.nn.modules.module._global_{name}") for name in names)
    return any(_member(module, f"_{name}") for name in names) or any(of_all_modules)


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(_member(tensor, "_backward_hooks") or _member(tensor, "_post_accumulate_grad_hooks"))


def is_batch_norm_forward(code: Any) -> bool:
    return code is nn.BatchNorm1d.forward.__code__


def is_guessing_causality(code: Any) -> bool:
    """Return whether this code only asks if a transformer's mask is causal, to choose a quicker kernel."""
    return code is _api("torch.nn.modules.transformer._detect_is_causal_mask").__code__


def is_validating_distribution(code: Any) -> bool:
    """Return whether this code only raises if a distribution's parameters or samples are out of range."""
    base = torch.distributions.Distribution
    return code is base.__init__.__code__ or code is _member(base, "_validate_sample").__code__
