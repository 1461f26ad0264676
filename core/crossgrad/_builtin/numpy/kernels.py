"""The arithmetic of the built-in layers, on NumPy's arrays or on those that stand in for them on a GPU."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..._kernel.arrays import DType, NDArray, is_float, overlay
from ..._kernel.contract import Side, Widths
from ..._kernel.convert import admit, to_numpy
from ..._kernel.discovery import get_framework
from ..._kernel.errors import NotSupportedError, ShapeError, StateError

# Takes the output's gradient; returns the input's and the weights'.
Gradient = Callable[[Any], tuple[Any, dict[str, Any]]]

generator = np.random.default_rng()


class Owner:
    """Stands for one weight, whose array is replaced in every step."""


class Kernel:
    """The native object of a built-in layer."""

    def __init__(self) -> None:
        self.params: dict[str, Any] = {}
        self.owners: dict[str, Owner] | None = None
        self.device = "cpu"
        self.widths = Widths(preserved=True)

    @property
    def built(self) -> bool:
        return True

    def place(self, array: NDArray) -> Any:
        return admit([array], get_framework("numpy"), self.device, private=False)[0]

    def build(self, widths: Widths) -> None:
        """Create the weights, if there are any to create and the widths are now known."""

    def resize(self, side: Side, width: int) -> None:
        raise NotSupportedError("it has no weights")

    def __call__(self, x: Any, train: bool) -> tuple[Any, Gradient]:
        raise NotImplementedError


class LinearKernel(Kernel):
    def __init__(self, n_in: int | None, n_out: int | None, dtype: DType) -> None:
        super().__init__()
        self.widths = Widths(n_in, n_out)
        self.dtype = dtype
        self.build(self.widths)

    @property
    def built(self) -> bool:
        return bool(self.params)

    def _fresh(self, n_in: int, n_out: int) -> dict[str, NDArray]:
        limit = math.sqrt(6 / (n_in + n_out))
        weight = generator.uniform(-limit, limit, (n_out, n_in))
        return {"weight": weight.astype(self.dtype), "bias": np.zeros(n_out, self.dtype)}

    def build(self, widths: Widths) -> None:
        n_in, n_out = self.widths.n_in or widths.n_in, self.widths.n_out or widths.n_out
        if n_in and n_out and not self.built:
            self.params = {name: self.place(array) for name, array in self._fresh(n_in, n_out).items()}
            self.owners = {name: Owner() for name in self.params}
            self.widths = Widths(n_in, n_out)

    def resize(self, side: Side, width: int) -> None:
        n_out, n_in = self.params["weight"].shape
        self.dtype = self.params["weight"].dtype  # a host that shares the weights may have cast them
        n_in, n_out = (width, n_out) if side == "input" else (n_in, width)
        fresh = self._fresh(n_in, n_out)
        self.params = {name: self.place(overlay(to_numpy(self.params[name]), fresh[name])) for name in fresh}
        self.widths = Widths(n_in, n_out)

    def __call__(self, x: Any, train: bool) -> tuple[Any, Gradient]:
        if not self.built:
            self.build(Widths(x.shape[-1] if x.ndim else None))
        if not self.built:
            raise StateError(
                "its output width is unknown. Give it, as in cg.Linear(10), or call model.initialize(X, Y)."
            )
        weight = self.params["weight"]
        if x.shape[-1:] != weight.shape[1:]:
            raise ShapeError(
                f"it takes inputs whose last axis is {weight.shape[1]} wide, not shape {x.shape}"
            )
        if x.dtype.kind in "biu":
            x = x.astype(weight.dtype)

        def gradient(dy: Any) -> tuple[Any, dict[str, Any]]:
            rows = dy.reshape(-1, weight.shape[0])
            grads = {"weight": rows.T @ x.reshape(-1, weight.shape[1]), "bias": rows.sum(axis=0)}
            # A complex input gives complex sums, and the weights are real.
            real_grads = {name: grad.real.astype(weight.dtype, copy=False) for name, grad in grads.items()}
            return dy @ weight, real_grads

        return x @ weight.T + self.params["bias"], gradient


class ReluKernel(Kernel):
    def __call__(self, x: Any, train: bool) -> tuple[Any, Gradient]:
        y = np.maximum(x, x.dtype.type(0))
        return y, lambda dy: (np.where(y > 0, dy, dy.dtype.type(0)), {})


class DropoutKernel(Kernel):
    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    def draw_kept(self, shape: tuple[int, ...]) -> NDArray:
        return generator.random(shape, np.float32) >= self.rate

    def __call__(self, x: Any, train: bool) -> tuple[Any, Gradient]:
        if not train or self.rate == 0:
            return x, lambda dy: (dy, {})
        mask = self.place(self.draw_mask(x.shape, x.dtype))
        return x * mask, lambda dy: (dy * mask, {})

    def draw_mask(self, shape: tuple[int, ...], dtype: DType) -> NDArray:
        scaled = self.draw_kept(shape) * (1 / (1 - self.rate))
        return np.asarray(scaled, dtype if is_float(dtype) else np.float32)
