"""Calling one framework's hooks, with the signatures that `hookspecs` gives them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar

import pluggy

from .. import hookspecs

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

HOOK_NAMES = tuple(name for name, value in vars(hookspecs).items() if hasattr(value, "crossgrad_spec"))


class Hooks:
    """One framework's hooks as plain functions. mypy checks each call against the hook's spec.

    Args:
        manager: Holds the framework's own implementations and those of the extensions.
        defaults: Has a method for each hook that the core answers when nobody else does.
        implemented: The hooks that the framework's own plugin implements, with the arguments that they take.
    """

    def __init__(
        self, manager: pluggy.PluginManager, defaults: object, implemented: Mapping[str, set[str]]
    ) -> None:
        self.implemented = implemented
        manager.register(defaults)

        def may_decline(spec: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
            return _as_function(getattr(manager.hook, spec.__name__), defaults)

        def always_answers(spec: Callable[Arguments, Result | None]) -> Callable[Arguments, Result]:
            """Leave None out of the result's type, since the default answers or raises."""
            assert hasattr(defaults, spec.__name__)
            return _as_function(getattr(manager.hook, spec.__name__), defaults)

        self.convert_outputs = always_answers(hookspecs.convert_outputs)
        self.convert_inputs = always_answers(hookspecs.convert_inputs)
        self.adapt = may_decline(hookspecs.adapt)
        self.forward = always_answers(hookspecs.forward)
        self.backward = always_answers(hookspecs.backward)
        self.get_variables = always_answers(hookspecs.get_variables)
        self.set_variables = always_answers(hookspecs.set_variables)

        self.adapt_with_state = may_decline(hookspecs.adapt_with_state)
        self.create_optimizer = always_answers(hookspecs.create_optimizer)
        self.adapt_optimizer = always_answers(hookspecs.adapt_optimizer)
        self.gradient_norm = always_answers(hookspecs.gradient_norm)

        self.get_placement = always_answers(hookspecs.get_placement)
        self.list_devices = always_answers(hookspecs.list_devices)
        self.to_device = always_answers(hookspecs.to_device)
        self.full_precision = may_decline(hookspecs.full_precision)

        self.serialize = always_answers(hookspecs.serialize)
        self.deserialize = always_answers(hookspecs.deserialize)
        self.read_native = may_decline(hookspecs.read_native)
        self.arrange_stored = may_decline(hookspecs.arrange_stored)
        self.former_names = may_decline(hookspecs.former_names)
        self.write_native = always_answers(hookspecs.write_native)
        self.copy = may_decline(hookspecs.copy)

        self.get_widths = always_answers(hookspecs.get_widths)
        self.initialize = may_decline(hookspecs.initialize)
        self.resize = always_answers(hookspecs.resize)
        self.seed = may_decline(hookspecs.seed)
        self.reseed = may_decline(hookspecs.reseed)
        self.get_random_state = always_answers(hookspecs.get_random_state)
        self.set_random_state = may_decline(hookspecs.set_random_state)
        self.swap_variables = always_answers(hookspecs.swap_variables)
        self.trace_shapes = may_decline(hookspecs.trace_shapes)
        self.own_loss = may_decline(hookspecs.own_loss)
        self.derive = may_decline(hookspecs.derive)
        self.constrain = may_decline(hookspecs.constrain)
        self.trace = may_decline(hookspecs.trace)
        self.fix_draws = may_decline(hookspecs.fix_draws)
        self.op_table = always_answers(hookspecs.op_table)
        self.host_program = always_answers(hookspecs.host_program)
        self.porter = always_answers(hookspecs.porter)
        self.embed = always_answers(hookspecs.embed)
        self.array_ops = always_answers(hookspecs.array_ops)
        self.demo_stage = may_decline(hookspecs.demo_stage)


def _as_function(caller: pluggy.HookCaller, defaults: object) -> Callable[..., Any]:
    """Return a function with the spec's arguments that calls the hook.

    A call through pluggy costs several microseconds, so a hook with one implementation is called directly.
    """
    assert caller.spec is not None
    names = caller.spec.argnames
    default, others = None, []
    for implementation in caller.get_hookimpls():
        if implementation.plugin is defaults:
            default = _taking_all_arguments(implementation, names)
        else:
            others.append(implementation)

    if not others:
        return default or (lambda *args, **kwargs: None)
    if len(others) > 1 or others[0].wrapper or others[0].hookwrapper:
        return lambda *args, **kwargs: caller(**dict(zip(names, args, strict=False)), **kwargs)
    only = _taking_all_arguments(others[0], names)
    if default is None:
        return only

    def falling_back(*args: Any, **kwargs: Any) -> Any:
        result = only(*args, **kwargs) if kwargs else only(*args)  # passing on an empty dict takes time
        return default(*args, **kwargs) if result is None else result

    return falling_back


def _taking_all_arguments(implementation: pluggy.HookImpl, names: tuple[str, ...]) -> Callable[..., Any]:
    """Adapt an implementation, which may take any of the spec's arguments in any order."""
    function = implementation.function
    if implementation.argnames == names:
        return function
    positions = [names.index(name) for name in implementation.argnames]

    def picking_arguments(*args: Any, **kwargs: Any) -> Any:
        if kwargs:
            args = (*args, *[kwargs[name] for name in names[len(args) :]])
        return function(*[args[position] for position in positions])

    return picking_arguments
