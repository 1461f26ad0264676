"""The hooks that follow from a framework's `vjp`."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from typing import Any, get_args

from .._kernel.contract import Compile, Variables, Wanted
from .._kernel.errors import ArgumentError, NotSupportedError
from .._kernel.tree import Structure
from ..hookspecs import hookimpl
from .autodiff import Autodiff, ComplexGradients, Watch, has_inexact_numpy_dtype
from .handle import FunctionHandle, VjpHandle
from .modules import ModuleHandle, Modules
from .passes import VjpPass


class VjpHooks:
    """The hooks for wrapping, both passes and variables, made from a framework's `vjp`.

    Name an instance in `Plugin.hooks`, as `"module:name"`. Functions then train, with `params` and `state`,
    and so do the `modules`. The framework runs one pass at a time. If its arrays are `mutable`, a pullback
    gets copies of the weights, so that writing to a weight later changes no gradient.

    The backward pass runs the model a second time if `vjp` has no pullback, or if some outputs have no
    gradient and the pullback cannot skip them. This replay has the first run's inputs, variables and modes,
    and its draws if the plugin has `get_random_state` and `set_random_state`. It moves no state and no
    generator. If its outputs differ by more than rounding, `backward` raises.

    A weight or input that no gradient reaches gets none, and one whose gradient is zero gets that zero. A
    plain `vjp` gives zeros for both, so pass `watch` or `skips_unreached`. With neither, `backward` raises
    when it meets a gradient that is all zeros.

    Args:
        framework: The plugin's name.
        vjp: `vjp(function, primals) -> (outputs, pullback, extras)`. `function(*primals)` returns two lists
            of arrays: the outputs, and extras that are not differentiated. `vjp` returns both as arrays
            that are no longer traced. `pullback(cotangents)` returns a gradient for each primal.
        has_pullback: False for `vjp(function, primals, cotangents) -> (outputs, gradients)`, where
            `function(*primals)` returns only the list of outputs.
        watch: `watch(array, note)` returns the array's value, with a custom gradient that returns
            `note(gradient)`. If the framework runs that although no gradient has arrived, skip `note`.
        skips_unreached: True if `vjp` gives None for a primal that no gradient reaches, as a tape does. Its
            pullback must then take None for an output without a gradient.
        complex_gradients: `"torch"` if the gradient of `abs(z) ** 2` is `2 * z`, and `"conjugate"` if it is
            the conjugate of that, as in JAX. With None, complex gradients raise.
        is_inexact: Tells whether an array, which may be traced, holds floating-point or complex numbers.
            Needed unless its `dtype` is NumPy's.
        modules: The framework's module class, if it has one.
    """

    def __init__(
        self,
        framework: str,
        vjp: Callable[..., Any],
        *,
        has_pullback: bool = True,
        watch: Watch | None = None,
        skips_unreached: bool = False,
        complex_gradients: ComplexGradients | None = None,
        is_inexact: Callable[[Any], bool] = has_inexact_numpy_dtype,
        modules: Modules | None = None,
    ) -> None:
        if complex_gradients not in (*get_args(ComplexGradients), None):
            raise ArgumentError(
                f"complex_gradients must be 'torch', 'conjugate' or None, not {complex_gradients!r}"
            )
        self._autodiff = Autodiff(
            framework, vjp, has_pullback, watch, skips_unreached, complex_gradients, is_inexact
        )
        self._modules = modules
        # Handles may share modules, which hold traced arrays during a pass, and they share the generators.
        self._lock = threading.RLock()

    def _is_module(self, native: Any) -> bool:
        return self._modules is not None and isinstance(native, self._modules.base)

    def _refuse_compiling(self, compile: Compile) -> None:
        if compile is True:
            raise NotSupportedError(
                f"the {self._autodiff.framework} plugin cannot compile a model. Leave `compile` out."
            )

    @hookimpl
    def adapt(self, native: Any, params: Any, compile: Compile) -> VjpHandle | None:
        self._refuse_compiling(compile)
        if self._modules and self._is_module(native):
            with self._lock:
                return ModuleHandle(self._autodiff, native, self._modules) if params is None else None
        return FunctionHandle(self._autodiff, native, params) if callable(native) else None

    @hookimpl
    def adapt_with_state(self, native: Any, params: Any, state: Any, compile: Compile) -> VjpHandle | None:
        self._refuse_compiling(compile)
        if self._is_module(native) or not callable(native):
            return None
        return FunctionHandle(self._autodiff, native, params, state)

    @hookimpl
    def forward(
        self, handle: VjpHandle, inputs: list[Any], structure: Structure, train: bool, wanted: Wanted | None
    ) -> tuple[list[Any], Structure, VjpPass]:
        with self._lock:
            residuals = VjpPass(self._autodiff, handle, inputs, structure, train, wanted)
            return *residuals.forward(), residuals

    @hookimpl
    def backward(self, residuals: VjpPass, grads: list[Any]) -> tuple[list[Any], dict[str, Any]]:
        with self._lock:
            return residuals.backward(grads)

    @hookimpl
    def get_variables(self, handle: VjpHandle) -> Variables:
        with self._lock:
            return handle.variables()

    @hookimpl
    def set_variables(self, handle: VjpHandle, values: Mapping[str, Any]) -> bool:
        with self._lock:
            handle.assign(values)
        return True
