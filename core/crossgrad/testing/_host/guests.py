"""The kit's guests: small layers with explicit gradients, so that they also run without a host."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ...plugin import NDArray, aligned_empty
from .._base import sample

WIDTH = 4
# From a gradient or None for each output array, to one for each input array and to the weights' by name.
Pullback = Callable[[Sequence[Any]], tuple[list[Any], dict[str, NDArray]]]


class Owner:
    """Stands for one weight, whose array may be replaced."""


class Layer:
    """A native model. Calling it gives its output and a pullback.

    Attributes:
        params: The weights.
        state: What a training pass moves.
        frozen: The names of the weights that get no gradient.
        aliases: The further names of tied weights, each mapped to the first.
        modes: The mode of each pass that has run.
        pullbacks: A weak reference to the pullback of each.
        key: Decides the next random draws. None if there are none.
    """

    key: int | None = None

    def __init__(self, **params: NDArray) -> None:
        self.params = params
        self.state: dict[str, NDArray] = {}
        self.frozen: set[str] = set()
        self.aliases: dict[str, str] = {}
        self.owners = {name: Owner() for name in params}
        self.modes: list[bool] = []
        self.pullbacks: list[weakref.ref[Pullback]] = []

    def __call__(self, *args: Any, **kwargs: Any) -> tuple[Any, Pullback]:
        """The first argument is whether the pass is in training mode."""
        raise NotImplementedError

    def own_loss(self) -> tuple[NDArray, dict[str, NDArray]] | None:
        """Return the layer's own loss and its gradients, if it has one."""
        return None

    def constrained(self) -> dict[str, NDArray]:
        """Return what its constraints make of the weights that have one."""
        return {}

    def step(self, grads: Mapping[str, NDArray], lr: float) -> None:
        """Take a step of plain SGD."""
        for name in grads.keys() - self.frozen:
            self.params[name] = self.params[name] - lr * grads[name]
        self.params.update(self.constrained())


class Dense(Layer):
    """`gain * tanh(x @ weight + bias)`, with a 0-d gain. Complex gradients follow torch's convention."""

    def __init__(self, dtype: Any = np.float32, seed: int = 0) -> None:
        weight = values(WIDTH, WIDTH, seed=seed, dtype=dtype) / 4
        bias = values(WIDTH, seed=seed, dtype=dtype) / 4
        super().__init__(weight=weight, bias=bias, gain=np.array(1.25 + seed, dtype))

    def __call__(self, train: bool, x: NDArray) -> tuple[Any, Pullback]:
        weight, gain = self.params["weight"], self.params["gain"]
        hidden = np.tanh(x @ weight + self.params["bias"])

        def pullback(grads: Sequence[Any]) -> tuple[list[Any], dict[str, NDArray]]:
            (dy,) = grads
            inner = dy * np.conj(gain * (1 - hidden**2))
            of_gain = np.asarray((dy * np.conj(hidden)).sum())
            of_weights = {"weight": np.conj(x).T @ inner, "bias": inner.sum(axis=0), "gain": of_gain}
            return [inner @ np.conj(weight).T], of_weights

        return gain * hidden, pullback


class Tied(Dense):
    """A dense layer whose weight has a second name, and which has a weight that it never uses."""

    def __init__(self) -> None:
        super().__init__()
        self.aliases = {"same_weight": "weight"}
        self.params["spare"], self.owners["spare"] = sample(3), Owner()


class Constrained(Dense):
    """A dense layer whose weight must not be negative."""

    def constrained(self) -> dict[str, NDArray]:
        return {"weight": np.maximum(self.params["weight"], 0)}


class Regularized(Dense):
    """A dense layer whose own loss is half the sum of its squared weight."""

    def own_loss(self) -> tuple[NDArray, dict[str, NDArray]]:
        weight = self.params["weight"]
        return np.asarray((weight**2).sum() / 2), {"weight": weight}


class Forked(Regularized):
    """A regularized layer that gives both `y` and `2 * y`."""

    def __call__(self, train: bool, x: NDArray) -> tuple[Any, Pullback]:
        y, pullback = super().__call__(train, x)
        return (y, 2 * y), lambda grads: pullback(
            [sum(k * g for k, g in enumerate(grads, 1) if g is not None)]
        )


class Auxiliary(Dense):
    """A dense layer that has a second output in training."""

    def __call__(self, train: bool, x: NDArray) -> tuple[Any, Pullback]:
        y, pullback = super().__call__(train, x)
        return (y, np.zeros_like(y)) if train else y, lambda grads: pullback(grads[:1])


class Clipping(Dense):
    """A dense layer that writes to its own weight before each training pass, as a maximum norm does."""

    def __call__(self, train: bool, x: NDArray) -> tuple[Any, Pullback]:
        if train:
            self.params["weight"][...] = self.params["weight"].clip(-0.2, 0.2)
        return super().__call__(train, x)


class Failing(Dense):
    """A dense layer that raises `message` in the pass that `fails_in` names."""

    message = "the guest refuses this batch"
    fails_in: str | None = None

    def __call__(self, train: bool, x: NDArray) -> tuple[Any, Pullback]:
        # A tracing host may first try the layer on a constant batch.
        if self.fails_in == "forward" and x.std() > 0:
            raise ValueError(self.message)
        y, pullback = super().__call__(train, x)
        return y, self._refuse if self.fails_in == "backward" else pullback

    def _refuse(self, grads: Sequence[Any]) -> Any:
        raise ValueError(self.message)


class Lookup(Layer):
    """A layer with nested and integer inputs and outputs. Each output reaches other inputs and weights."""

    def __init__(self) -> None:
        super().__init__(table=sample(6, WIDTH), scale=sample(WIDTH), spare=sample(3))

    def __call__(self, train: bool, pair: Sequence[NDArray], ids: NDArray) -> tuple[Any, Pullback]:
        (a, b), table, scale = pair, self.params["table"], self.params["scale"]

        def pullback(grads: Sequence[Any]) -> tuple[list[Any], dict[str, NDArray]]:
            _, of_rows, of_scaled, of_total = grads
            of_a, of_b, of_weights = None, None, {}
            if of_rows is not None:
                of_a, of_weights["table"] = of_rows * table[ids], np.zeros_like(table)
                np.add.at(of_weights["table"], ids, of_rows * a)
            if of_scaled is not None:
                of_b, of_weights["scale"] = of_scaled * scale, (of_scaled * b).sum(axis=0)
            if of_total is not None:
                of_a = of_total + (np.zeros_like(a) if of_a is None else of_a)
            return [of_a, of_b, None], of_weights

        return {"next": ids + 1, "rows": table[ids] * a, "scaled": (b * scale, np.asarray(a.sum()))}, pullback


class Embedding(Layer):
    """The rows of a table. Its only input is integers."""

    def __init__(self) -> None:
        super().__init__(table=sample(6, WIDTH))

    def __call__(self, train: bool, ids: NDArray) -> tuple[Any, Pullback]:
        table = self.params["table"]
        one_hot = np.eye(len(table), dtype=table.dtype)[ids]
        return table[ids], lambda grads: ([None], {"table": one_hot.T @ grads[0]})


class Difference(Layer):
    """`a - factor * b`, which shows the order in which its arguments arrive."""

    def __call__(self, train: bool, a: NDArray, b: NDArray, factor: float = 2.0) -> tuple[Any, Pullback]:
        return a - factor * b, lambda grads: ([grads[0], -factor * grads[0]], {})


class Recycling(Layer):
    """`2 * x`. Its output and gradient are in buffers that the next pass overwrites.

    They are aligned, so any framework could borrow them.
    """

    def __init__(self, like: NDArray) -> None:
        super().__init__()
        self.output, self.gradient = (aligned_empty(like.shape, like.dtype, 64) for _ in range(2))

    def __call__(self, train: bool, x: NDArray) -> tuple[Any, Pullback]:
        y = np.multiply(x, 2, out=self.output)
        return y, lambda grads: ([np.multiply(grads[0], 2, out=self.gradient)], {})


class Centering(Layer):
    """`scale * (x - mean)`. A training pass then moves the running mean, and counts itself."""

    def __init__(self, seed: int = 0) -> None:
        super().__init__(scale=sample(WIDTH, seed=seed))
        self.state = {"mean": sample(WIDTH, seed=seed + 1), "count": np.array(seed, np.int32)}

    def __call__(self, train: bool, x: NDArray) -> tuple[Any, Pullback]:
        centered, scale = x - self.state["mean"], self.params["scale"]
        if train:
            self.state["mean"] += centered.mean(axis=0) / 2
            self.state["count"] += 1
        return scale * centered, lambda grads: ([grads[0] * scale], {"scale": (grads[0] * centered).sum(0)})


class Dropout(Layer):
    """In training, it drops half of the elements and doubles the rest."""

    key = 0

    def __call__(self, train: bool, x: NDArray) -> tuple[Any, Pullback]:
        mask = np.ones_like(x)
        if train:
            generator = np.random.default_rng(self.key)
            mask *= 2 * generator.integers(2, size=x.shape)
            self.key = int(generator.integers(2**31))
        return x * mask, lambda grads: ([grads[0] * mask], {})


def values(*shape: int, seed: int, dtype: Any) -> NDArray:
    """Return distinct values that use all of a dtype: its imaginary part, and its last digits."""
    real, imaginary = np.random.default_rng([seed, *shape]).normal(size=(2, *shape))
    return (real + 0.25j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)
