"""What a plugin's author supplies, and the helpers that the checks share."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NoReturn

import numpy as np
import pytest

from .. import ArgumentTypeError, Model, wrap
from .._kernel.discovery import get_framework
from .._kernel.loading import hooks_of
from ..plugin import NDArray, to_numpy

CAPABILITIES = {
    "functions": "wrapping a function; the models that default to one are then skipped unless overridden",
    "dropout": "a layer that draws random numbers in training",
    "random_state": "saving and restoring the state of those draws",
    "batch_norm": "a layer with running statistics",
    "embedding": "integer and boolean inputs",
    "in_place": "a model that writes to its input",
    "scalar_weights": "0-d weights",
    "freezing": "frozen weights",
    "shared_natives": "two wrappers that train one native object",
    "native_optimizer": "wrap(optimizer=...)",
    "native_files": "a weights file of the framework's own",
    "copy": "model.copy()",
    "pickle": "pickling a model",
    "resize": "resize_input and resize_output",
    "mixed_precision": "computing in float16 and bfloat16",
    "threads": "use from several threads",
    "complex_gradients": "gradients of complex inputs and weights",
    "submodule_modes": "a training flag on each part of a model",
    "lazy_layers": "weights that wait for a first input",
    "own_losses": "a loss that a layer adds itself, such as a regularizer",
    "constraints": "a constraint on a weight's values",
    "unconvertible_arrays": "arrays that are sparse or ragged, or hold strings",
}

# Starts the reason of each skip that `lacks` asks for, and that `skips` therefore need not list.
_DECLARED = "the suite declares that the plugin lacks"


def expect(condition: object, advice: str) -> None:
    if not condition:
        raise AssertionError(advice)


@contextlib.contextmanager
def expecting(kind: type[Exception], advice: str) -> Iterator[list[Exception]]:
    """Fail with the advice unless the block raises that kind of error, which then goes into the list."""
    caught: list[Exception] = []
    try:
        yield caught
    except kind as error:
        caught.append(error)
    except Exception as error:
        raise AssertionError(f"{advice}\nGot {error!r}.") from error
    expect(caught, f"{advice}\nNothing was raised.")


@contextlib.contextmanager
def expecting_no_error(advice: str) -> Iterator[None]:
    """Give the advice for an error in the block, since the error alone would not say which hook is wrong."""
    try:
        yield
    except Exception as error:
        raise AssertionError(f"{advice}\nGot {error!r}.") from error


def expect_close(actual: Any, expected: Any, advice: str, tolerance: float = 1e-5) -> None:
    expect(actual is not None, f"{advice}\nGot None in place of an array.")
    found, wanted = to_numpy(actual), np.asarray(expected)
    expect(found.shape == wanted.shape, f"{advice}\nGot shape {found.shape}, expected {wanted.shape}.")
    wide = np.complex128 if "c" in (found.dtype.kind, wanted.dtype.kind) else np.float64
    try:
        np.testing.assert_allclose(
            found.astype(wide), wanted.astype(wide), rtol=10 * tolerance, atol=tolerance, equal_nan=False
        )
    except AssertionError as difference:  # the advice goes first, where pytest's summary shows it
        raise AssertionError(f"{advice}{difference}") from None


def expect_same(actual: Mapping[str, NDArray], expected: Mapping[str, NDArray], advice: str) -> None:
    expect(actual.keys() == expected.keys(), f"{advice}\nGot {sorted(actual)}, expected {sorted(expected)}.")
    for name, value in expected.items():
        expect_close(actual[name], value, f"{advice}\n{name!r} differs.", tolerance=0)


def variables_of(model: Model) -> dict[str, NDArray]:
    return {**model.get_params(), **model.get_state()}


def sample(*shape: int, seed: int = 0) -> NDArray:
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def step(model: Model, optimizer: Any, X: Any) -> None:
    """Take one step on half the squared output."""
    Y, backprop = model.begin_update(X)
    backprop(Y)
    model.finish_update(optimizer)


class Dense:
    """A wrapped dense layer, beside the same layer in float64 NumPy."""

    def __init__(self, model: Model, weight: NDArray, bias: NDArray) -> None:
        self.model = model
        self.weight, self.bias = weight.astype(np.float64), bias.astype(np.float64)
        params = model.get_params()
        advice = "get_variables must list the dense layer's weight and bias, and nothing else, as params"
        expect(sorted(map(np.ndim, params.values())) == [1, 2], f"{advice}; got {list(params)}")
        self.bias_name, self.weight_name = sorted(params, key=lambda name: params[name].ndim)
        self.transposed = params[self.weight_name].shape != weight.shape

    def named(self, weight: NDArray, bias: NDArray) -> dict[str, NDArray]:
        return {self.weight_name: weight.T if self.transposed else weight, self.bias_name: bias}

    def output(self, X: NDArray) -> NDArray:
        return np.tanh(X @ self.weight + self.bias)

    def gradients(self, X: NDArray, dY: NDArray) -> tuple[NDArray, NDArray, NDArray]:
        """Return the gradients of the input, the weight and the bias."""
        inner = dY * (1 - self.output(X) ** 2)
        return inner @ self.weight.T, X.T @ inner, inner.sum(axis=0)

    def expect_grads(self, weight: NDArray, bias: NDArray, advice: str, tolerance: float = 1e-5) -> None:
        grads = self.model.get_grads()
        for name, expected in self.named(weight, bias).items():
            expect_close(grads[name], expected, advice, tolerance)

    def expect_params(self, advice: str) -> None:
        params = self.model.get_params()
        for name, expected in self.named(self.weight, self.bias).items():
            expect_close(params[name], expected, advice)


def _recurrent(params: Any, x: Any, state: Any) -> Any:
    h, c = state
    c = c * params["gate"] + x
    h = c * h
    return h * params["gate"], (h, c)


def _partly_used(params: Any, x: Any) -> Any:
    return x * params["scale"]


def _tied(params: Any, x: Any) -> Any:
    return x * params["weight"] * params["weight"]


def _own_weight(params: Any, x: Any) -> Any:
    return params["weight"]


def _identity(x: Any) -> Any:
    return x


def _in_place(x: Any) -> Any:
    x *= 2
    return x * x


def _two_outputs(params: Any, x: Any) -> Any:
    return x * params["a"], x * params["b"]


def _product(params: Any, x: Any) -> Any:
    return x * params["weight"]


def _repeated(params: Any, x: Any, unused: Any) -> Any:
    y = x * params["weight"]
    return y, y


def _with_ids(params: Any, x: Any, ids: Any) -> Any:
    return ids, x * params["weight"]


class Kit:
    """What every suite is told.

    Attributes:
        framework: The plugin's name.
        device: The device to test on.
        lacks: What the framework cannot do, from `CAPABILITIES`. Those checks are skipped.
        lacks_dtypes: The names of the dtypes that it cannot hold. Converting one must raise.
        skips: The names of the checks that skip although `lacks` and `device` do not say so. Once this is
            set, a check fails if it skips and is not listed, or is listed and passes.
    """

    framework: str
    device = "cpu"
    lacks: Collection[str] = ()
    lacks_dtypes: Collection[str] = ()
    skips: Collection[str] | None = None
    _capabilities: Mapping[str, str] = CAPABILITIES

    @pytest.fixture(autouse=True)
    def _hold_to_the_listed_skips(self, request: pytest.FixtureRequest) -> None:
        # A fixture does not see how its test ends, so the test itself is wrapped.
        if self.skips is not None:
            test = request.node
            unknown = [name for name in self.skips if not hasattr(self, name.partition("[")[0])]
            expect(not unknown, f"`skips` names {unknown}, and there is no such check")
            is_listed = test.name in self.skips or test.originalname in self.skips
            test.obj = _held_to_its_listing(test.obj, test.name, is_listed=is_listed)

    def require(self, *capabilities: str) -> None:
        """Skip the running check if the plugin lacks any of these."""
        unknown = set(self.lacks) - set(self._capabilities)
        expect(not unknown, f"`lacks` names {sorted(unknown)}; choose from {list(self._capabilities)}")
        for capability in capabilities:
            if capability in self.lacks:
                self._skip_as_declared(capability)

    def _skip_as_declared(self, lacking: str) -> NoReturn:
        pytest.skip(f"{_DECLARED} {lacking}")

    def _require_hook(self, name: str) -> None:
        if name not in hooks_of(get_framework(self.framework)).implemented:
            pytest.skip(f"{self.framework} has no `{name}` hook")

    def _not_supplied(self, signature: str, capability: str) -> NoReturn:
        """Skip, and do not fail, for a factory that suites written for an earlier kit cannot have."""
        self.require(capability)
        pytest.skip(f'supply `{signature}`, or add "{capability}" to `lacks`')


def _held_to_its_listing(check: Callable[..., None], name: str, *, is_listed: bool) -> Callable[..., None]:
    @functools.wraps(check)
    def held(*args: Any, **kwargs: Any) -> None:
        try:
            check(*args, **kwargs)
        except pytest.skip.Exception as skip:
            if is_listed or str(skip.msg).startswith(_DECLARED):
                raise
            pytest.fail(f"{name!r} skips and is not in `skips`: {skip.msg}", pytrace=False)
        if is_listed:
            pytest.fail(f"{name!r} passes. Remove it from `skips`", pytrace=False)

    return held


class ModelKit(Kit):
    """The small float32 models that the checks run. Each returns what `wrap` takes.

    Supply `dense`, and either supply `dropout`, `batch_norm`, `embedding`, `freeze` and
    `native_optimizer` or list them in `lacks`. The checks of `modes`, `mixed_modes`, `freeze_bias`,
    `native_adam`, `lazy_dense`, `regularized` and `constrained` skip until you supply them. The other
    models default to plain functions.
    """

    def wrap(self, native: Any, **options: Any) -> Model:
        """Wrap a native model, a `(function, params)` pair, or `(function, params, state)`."""
        if isinstance(native, tuple):
            native, *variables = native
            options |= zip(("params", "state"), variables, strict=False)
        return wrap(native, framework=self.framework, device=self.device, **options)

    def dense(self, weight: NDArray, bias: NDArray) -> Any:
        """Return `x -> tanh(x @ weight + bias)`, with these values. It may store `weight` transposed."""
        raise NotImplementedError("supply `dense(self, weight, bias)`")

    def dropout(self) -> Any:
        """Return dropout with rate 0.5."""
        raise NotImplementedError('supply `dropout(self)`, or add "dropout" to `lacks`')

    def batch_norm(self, width: int) -> Any:
        """Return fresh batch normalization whose running mean moves a tenth of the way in each step."""
        raise NotImplementedError('supply `batch_norm(self, width)`, or add "batch_norm" to `lacks`')

    def embedding(self, table: NDArray) -> Any:
        """Return `(ids, mask) -> table[ids] * mask[..., None]`, for integer ids and a boolean mask."""
        raise NotImplementedError('supply `embedding(self, table)`, or add "embedding" to `lacks`')

    def freeze(self, model: Model) -> None:
        """Freeze every weight of a wrapped `dense`, in the framework's own way."""
        raise NotImplementedError('supply `freeze(self, model)`, or add "freezing" to `lacks`')

    def native_optimizer(self, native: Any) -> Any:
        """Return the framework's own SGD for `native`, with learning rate 0.1 and momentum 0.9."""
        raise NotImplementedError(
            'supply `native_optimizer(self, native)`, or add "native_optimizer" to `lacks`'
        )

    def modes(self, model: Model) -> object:
        """Return the flags of the framework and of `model.native` that no call may leave changed."""
        return None

    def mixed_modes(self) -> Any:
        """Return a model in training mode that runs two dropout layers, of which one is in inference mode."""
        self._not_supplied("mixed_modes(self)", "submodule_modes")

    def freeze_bias(self, model: Model) -> None:
        """Freeze only the bias of a wrapped `dense`."""
        self._not_supplied("freeze_bias(self, model)", "freezing")

    def native_adam(self, native: Any) -> Any:
        """Return the framework's own Adam for `native`, with learning rate 0.1. It counts its steps."""
        self._not_supplied("native_adam(self, native)", "native_optimizer")

    def lazy_dense(self, n_out: int) -> Any:
        """Return a dense layer whose weights wait for a first input."""
        self._not_supplied("lazy_dense(self, n_out)", "lazy_layers")

    def regularized(self, weight: NDArray) -> Any:
        """Return `x -> x * weight`, which adds the loss `sum(weight ** 2)` itself."""
        self._not_supplied("regularized(self, weight)", "own_losses")

    def constrained(self, weight: NDArray) -> Any:
        """Return `x -> x * weight`, with a constraint that sets the weight's negative entries to 0."""
        self._not_supplied("constrained(self, weight)", "constraints")

    def _function(self, function: Callable[..., Any], **params: NDArray) -> Any:
        self.require("functions")
        return function, params or None

    def recurrent(self, gate: NDArray) -> Any:
        """Return `(x, (h, c)) -> (h2 * gate, (h2, c2))`, where `c2 = c * gate + x` and `h2 = c2 * h`."""
        return self._function(_recurrent, gate=gate)

    def partly_used(self, scale: NDArray, unused: NDArray) -> Any:
        """Return `x -> x * scale`, which also has the weight `unused`."""
        return self._function(_partly_used, scale=scale, unused=unused)

    def tied(self, weight: NDArray) -> Any:
        """Return `x -> x * weight * weight`, at best as two sublayers that hold the one weight."""
        return self._function(_tied, weight=weight)

    def own_weight(self, weight: NDArray) -> Any:
        """Return `x -> weight`, the very array."""
        return self._function(_own_weight, weight=weight)

    def identity(self) -> Any:
        """Return `x -> x`, the very array, with no weights."""
        return self._function(_identity)

    def in_place(self) -> Any:
        """Return a model that does `x *= 2`, then returns `x * x`."""
        return self._function(_in_place)

    def two_outputs(self, a: NDArray, b: NDArray) -> Any:
        """Return `x -> (x * a, x * b)`."""
        return self._function(_two_outputs, a=a, b=b)

    def product(self, weight: NDArray) -> Any:
        """Return `x -> x * weight`. The weight may be complex."""
        return self._function(_product, weight=weight)

    def repeated(self, weight: NDArray) -> Any:
        """Return `(x, unused) -> (y, y)`, the very array twice, where `y = x * weight`."""
        return self._function(_repeated, weight=weight)

    def with_ids(self, weight: NDArray) -> Any:
        """Return `(x, ids) -> (ids, x * weight)`, for integer ids."""
        return self._function(_with_ids, weight=weight)

    def _wrap_function(self, function: Callable[..., Any], **options: Any) -> Model:
        """Wrap a function that no other kind of model could stand in for, such as a closure."""
        self.require("functions")
        try:
            model = wrap(function, framework=self.framework, device=self.device, **options)
        except ArgumentTypeError:
            pytest.skip(f"the `adapt` hook of {self.framework} declines plain functions")
        if model.framework != self.framework:
            pytest.skip(f"{self.framework} leaves plain functions to {model.framework}")
        return model

    def _dense(self, n_in: int = 4, n_out: int = 3, seed: int = 0, **options: Any) -> Dense:
        weight, bias = sample(n_in, n_out, seed=seed) * n_in**-0.5, sample(n_out, seed=seed) * 0.1
        return Dense(self.wrap(self.dense(weight.copy(), bias.copy()), **options), weight, bias)

    def _batch_norm(self, width: int = 4) -> Model:
        self.require("batch_norm")
        return self.wrap(self.batch_norm(width)).initialize(sample(5, width))

    def _dropout(self) -> Model:
        self.require("dropout")
        return self.wrap(self.dropout())
