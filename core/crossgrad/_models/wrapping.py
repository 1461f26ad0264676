"""Checks the arguments of `wrap`, and finds the plugin for the object."""

from typing import Any

from .._kernel.discovery import get_framework, model_owners, usable_frameworks
from .._kernel.errors import ArgumentError, ArgumentTypeError, NotSupportedError, type_name
from .._kernel.framework import Framework
from .._kernel.loading import hooks_of
from .._training.layer import Options, WrappedLayer, adapt
from .._training.scaler import GradScaler


def make_layer(
    native: Any, framework: str | None, name: str | None, params: Any, state: Any, options: Options
) -> WrappedLayer:
    _check_options(options)
    if isinstance(native, type):
        raise ArgumentTypeError(f"cannot wrap the class {native.__qualname__}. Wrap an instance of it.")
    owner, handle = adapt(native, params, options.compile, _candidates(native, framework), state)
    if options.mixed_precision and not owner.plugin.mixed_precision:
        raise NotSupportedError(
            f"the {owner.name} plugin cannot compute in mixed precision. Wrap this layer without it; "
            "other layers of a chain can still use it."
        )
    if options.mixed_precision and (reason := getattr(handle, "why_no_mixed_precision", None)):
        raise NotSupportedError(f"this model cannot be wrapped with mixed precision: {reason}.")
    default_name = getattr(native, "__name__", None)
    return WrappedLayer(owner, handle, str(name or default_name or type(native).__name__), options)


def _candidates(native: Any, framework: str | None) -> list[Framework]:
    """Return the frameworks to offer the object to, in order."""
    if framework is not None:
        named = get_framework(framework)
        named.check()
        owners = model_owners(native)
        if named.plugin.backend and named not in owners:
            named = _backend_of(named)
        if front_ends := [each for each in owners if each.plugin.backend and _backend_of(each) is named]:
            return front_ends
        if owners and named not in owners:
            raise ArgumentTypeError(
                f"a {type_name(native)} is a {owners[0].name} model, not a {framework} one. Leave "
                f"`framework` out, or use cg.embed(model, {framework!r}) to get a {framework} layer."
            )
        return [named]
    owners = model_owners(native)
    if owners:
        return owners
    installed = ", ".join(each.name for each in usable_frameworks())
    if callable(native):
        advice = "A function needs its framework named: cg.wrap(fn, framework=...)."
    else:
        advice = "Wrap a framework's model, or install the plugin for its framework."
    raise ArgumentTypeError(f"no plugin owns a {type_name(native)}; installed: {installed}. {advice}")


def _backend_of(framework: Framework) -> Framework:
    assert framework.plugin.backend is not None
    hooks_of(framework)  # this explains a library that is missing or cannot be imported
    return get_framework(framework.plugin.backend())


def _check_options(options: Options) -> None:
    if not isinstance(options.compile, bool) and options.compile != "auto":
        raise ArgumentError(f"compile must be 'auto', True or False, not {options.compile!r}")
    precision = options.mixed_precision
    if not isinstance(precision, bool) and precision not in ("float16", "bfloat16"):
        raise ArgumentError(
            f"mixed_precision must be True, False, 'float16' or 'bfloat16', not {precision!r}"
        )
    if not isinstance(options.grad_scaler, GradScaler | bool | None):
        raise ArgumentTypeError(
            f"grad_scaler must be a cg.GradScaler, not a {type_name(options.grad_scaler)}"
        )
    for argument, signature in (
        ("optimizer", "native -> native optimizer"),
        ("serialize", "native -> bytes"),
        ("deserialize", "(native, data, device) -> native"),
    ):
        value = getattr(options, argument)
        if value is not None and not callable(value):
            raise ArgumentTypeError(f"{argument} must be a function, {signature}, not a {type_name(value)}")
