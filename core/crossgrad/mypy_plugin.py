"""A mypy plugin that checks each `@hookimpl` function against its hook's spec.

A hook may take any of its spec's arguments, which no type can express. To switch this on, add
`plugins = ["crossgrad.mypy_plugin"]` to mypy's settings.
"""

from __future__ import annotations

from collections.abc import Callable

from mypy import errorcodes
from mypy.checker import TypeChecker
from mypy.messages import format_type
from mypy.nodes import ARG_POS, CallExpr, Context, Decorator, Expression, FuncDef, NameExpr, RefExpr, StrExpr
from mypy.plugin import MethodContext, Plugin
from mypy.subtypes import is_subtype
from mypy.types import CallableType, Instance, Type, get_proper_type

from ._kernel.errors import suggest
from ._kernel.hooks import HOOK_NAMES

_SPECS = "crossgrad.hookspecs"


class _HookChecker(Plugin):
    def get_method_hook(self, fullname: str) -> Callable[[MethodContext], Type] | None:
        is_marker = fullname.startswith("pluggy.") and fullname.endswith(".HookimplMarker.__call__")
        return self._on_marker_call if is_marker else None

    def _on_marker_call(self, call: MethodContext) -> Type:
        if not _is_hookimpl(call.context):
            return call.default_return_type
        if not call.args[0]:
            # Calling `hookimpl(wrapper=True)` a marker brings mypy back here, with the function.
            return call.type
        if function := _function_under(call):
            self._check(call, function, _options_of(call.context))
        return call.default_return_type

    def _check(self, call: MethodContext, function: FuncDef, options: dict[str | None, Expression]) -> None:
        specname = options.get("specname")
        hook = specname.value if isinstance(specname, StrExpr) else function.name
        if hook not in HOOK_NAMES:
            if not _is_true(options.get("optionalhook")):
                call.api.fail(f'crossgrad has no hook "{hook}".{suggest(hook, HOOK_NAMES)}', function)
            return
        symbol = self.lookup_fully_qualified(f"{_SPECS}.{hook}")
        assert symbol and isinstance(symbol.node, Decorator)
        spec, signature = symbol.node.func.type, get_proper_type(call.arg_types[0][0])
        assert isinstance(spec, CallableType)
        if not isinstance(signature, CallableType):  # an untyped decorator has hidden it
            return
        _check_arguments(call, hook, function, signature, spec)
        # A wrapper is a generator, whose type says little of the result.
        is_wrapper = _is_true(options.get("wrapper")) or _is_true(options.get("hookwrapper"))
        if not is_wrapper and not is_subtype(signature.ret_type, spec.ret_type):
            returned, expected = _shown(call, signature.ret_type), _shown(call, spec.ret_type)
            message = f'The hook "{hook}" must return {expected}, not {returned}'
            call.api.fail(message, function, code=errorcodes.RETURN_VALUE)


def _check_arguments(
    call: MethodContext, hook: str, function: FuncDef, signature: CallableType, spec: CallableType
) -> None:
    offered = {str(name): kind for name, kind in zip(spec.arg_names, spec.arg_types, strict=True)}
    is_method = bool(function.info) and not function.is_static
    arguments = function.arguments[1:] if is_method else function.arguments
    declared = dict(zip(signature.arg_names, signature.arg_types, strict=True))
    for argument in arguments:
        name = argument.variable.name
        if argument.kind != ARG_POS:
            if name in offered:
                message = f'The hook "{hook}" only gets "{name}" as a positional argument without a default'
                call.api.fail(message, argument, code=errorcodes.CALL_ARG)
        elif name not in offered:
            message = f'The hook "{hook}" has no argument "{name}".{suggest(name, offered)}'
            call.api.fail(message, argument, code=errorcodes.CALL_ARG)
        elif name in declared and not _accepts(name, declared[name], offered[name]):
            given, taken = _shown(call, offered[name]), _shown(call, declared[name])
            message = f'The hook "{hook}" gets "{name}" as {given}, not {taken}'
            call.api.fail(message, argument, code=errorcodes.ARG_TYPE)


def _accepts(name: str, declared: Type, given: Type) -> bool:
    if name != "handle":
        return is_subtype(given, declared)
    # A plugin only ever gets its own kind of handle, so it may ask for a subclass or a protocol.
    kind = get_proper_type(declared)
    is_protocol = isinstance(kind, Instance) and kind.type.is_protocol
    return is_protocol or is_subtype(declared, given) or is_subtype(given, declared)


def _function_under(call: MethodContext) -> FuncDef | None:
    """Return the function or method that this call decorates."""
    assert isinstance(call.api, TypeChecker)
    for _, symbol, _ in call.api.tree.local_definitions():
        if isinstance(symbol.node, Decorator) and call.context in symbol.node.decorators:
            return symbol.node.func
    return None


def _is_hookimpl(decorator: Context) -> bool:
    """Tell crossgrad's marker from another project's, such as pytest's."""
    marker = decorator.callee if isinstance(decorator, CallExpr) else decorator
    return isinstance(marker, RefExpr) and marker.fullname == f"{_SPECS}.hookimpl"


def _options_of(decorator: Context) -> dict[str | None, Expression]:
    if isinstance(decorator, CallExpr):
        return dict(zip(decorator.arg_names, decorator.args, strict=True))
    return {}


def _is_true(option: Expression | None) -> bool:
    return isinstance(option, NameExpr) and option.fullname == "builtins.True"


def _shown(call: MethodContext, kind: Type) -> str:
    return format_type(kind, call.api.options)


def plugin(version: str) -> type[Plugin]:
    return _HookChecker
