"""What a plugin declares about its framework's `vjp`, and the work on arrays that follows from that."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import numpy as np

from .._kernel.arrays import DType, device_of, is_differentiable, on_cpu
from .._kernel.convert import admit, export
from .._kernel.discovery import get_framework
from .._kernel.errors import NotSupportedError

ComplexGradients = Literal["torch", "conjugate"]
Watch = Callable[[Any, Callable[[Any], Any]], Any]

Key = TypeVar("Key")


def has_inexact_numpy_dtype(array: Any) -> bool:
    return is_differentiable(np.dtype(array.dtype))


def dtype_of(array: Any) -> DType:
    """Return the dtype of any framework's array, which must not be a traced one."""
    return export([array])[0].dtype


@dataclass(frozen=True)
class Autodiff:
    """One framework's differentiation. `VjpHooks` describes the fields."""

    framework: str
    vjp: Callable[..., Any]
    has_pullback: bool
    watch: Watch | None
    skips_unreached: bool
    complex_gradients: ComplexGradients | None
    is_inexact: Callable[[Any], bool]

    def protected(self, arrays: Mapping[Key, Any]) -> dict[Key, Any]:
        """Return arrays that a model may write to without changing these."""
        framework = get_framework(self.framework)
        if not (arrays and framework.plugin.mutable):
            return dict(arrays)
        copies = admit(export(list(arrays.values())), framework, None, private=True)
        return dict(zip(arrays, copies, strict=True))

    def cast(self, array: Any, dtype: DType) -> Any:
        (portable,) = export([array])
        if portable.dtype == dtype:
            return array
        return admit([portable], get_framework(self.framework), None, private=False, dtypes=[dtype])[0]

    def across_conventions(self, grad: Any) -> Any:
        """Turn one of crossgrad's gradients into the framework's, or back."""
        (portable,) = export([grad])
        if portable.dtype.kind != "c" or self.complex_gradients == "torch":
            return grad
        if self.complex_gradients is None:
            raise NotSupportedError(
                f"the {self.framework} plugin cannot give complex gradients, since it does not say which "
                "convention they follow. Its author can pass `complex_gradients` to `VjpHooks`."
            )
        conjugate = np.asarray(np.conj(on_cpu(portable)))
        return admit([conjugate], get_framework(self.framework), device_of(portable), private=False)[0]
