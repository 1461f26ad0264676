"""In the worker: the models, and what the parent may ask of them. The parent chooses each object's key."""

import contextlib
import functools
import importlib
import inspect
import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import crossgrad as cg
from crossgrad.plugin import Driver, Rule, Step, Wanted, Widths, numpy_dtype, suggest

from .errors import describe

_SCALER_SETTINGS = ("scale", "growth_factor", "backoff_factor", "growth_interval")
# The core in the worker's environment may be older than this file.
_CORE_HAS_LOSSES_AND_CONSTRAINTS = hasattr(Driver, "constrain")
_CORE_COUNTS_LOSSES_ONCE = "repeated" in inspect.signature(Driver.forward).parameters
_CORE_TRACES = hasattr(Driver, "trace")
_CORE_ARRANGES = hasattr(Driver, "arrange_stored")


def _find(factory: str) -> Callable[..., Any]:
    module_name, _, name = factory.partition(":")
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise cg.PluginError(
                f"{module_name} imports {error.name}, which is not installed for {sys.executable}. "
                "Install it there."
            ) from error
        raise cg.PluginError(
            f"there is no module {module_name!r} in {os.getcwd()} or installed for {sys.executable}. "
            "Run from the folder that holds it, or install it there."
        ) from error
    try:
        found: Any = functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        raise cg.ArgumentError(f"{module_name} has no {name!r}.{suggest(name, dir(module))}") from None
    if not callable(found):
        raise cg.ArgumentTypeError(f"{factory} is no function. Name one that returns the model.")
    return found


class Models:
    """The objects that the parent has keys for. Each method is one kind of request."""

    def __init__(self) -> None:
        self.objects: dict[int, Any] = {}

    def notice(self, freed: Iterable[int] = (), seed: int | None = None) -> None:
        """Act on what comes along with a call, and has no answer."""
        for key in freed:
            self.objects.pop(key, None)
        if seed is not None:
            cg.seed(seed)

    def build(self, key: int, factory: str, kwargs: dict[str, Any], first_seed: int | None) -> dict[str, Any]:
        function = _find(factory)
        self.notice(seed=first_seed)  # This follows the import, since only loaded frameworks are seeded.
        try:
            built = function(**kwargs)
            if built is None:
                raise cg.ArgumentTypeError(f"{factory} returned None. It must return the model.")
            model = built if isinstance(built, cg.Model) else cg.wrap(built)
        except (cg.NoPluginError, cg.PluginError) as error:
            raise type(error)(
                f"{error} That is in the worker: install with `{sys.executable} -m pip`."
            ) from error
        driver = self.objects[key] = Driver(model)
        scaler = model.grad_scaler
        return {
            "name": model.name,
            "framework": driver.framework,
            "customized": driver.customized,
            "hides_losses": not _CORE_HAS_LOSSES_AND_CONSTRAINTS or driver.hides_losses,
            "scaler": scaler and [getattr(scaler, setting) for setting in _SCALER_SETTINGS],
        }

    def copy(self, model: int, key: int) -> None:
        self.objects[key] = Driver(self.objects[model].model.copy())

    def call_driver(self, model: int, method: str, arguments: list[Any]) -> Any:
        """Call a method of the driver that needs nothing but its arguments."""
        return getattr(self.objects[model], method)(*arguments)

    def forward(
        self, model: int, X: Any, train: bool, wanted: list[Any] | None, key: int | None, repeated: bool
    ) -> Any:
        driver = self.objects[model]
        options = {"repeated": repeated} if _CORE_COUNTS_LOSSES_ONCE else {}
        Y, backward = driver.forward(X, train, wanted and Wanted(*wanted), **options)
        if key is None:
            return {"Y": Y}
        self.objects[key] = backward
        return {"Y": Y, "own_loss": driver.own_loss(backward) if _CORE_HAS_LOSSES_AND_CONSTRAINTS else None}

    def backward(self, model: int, key: int, grads: list[Any], loss_scale: float) -> Any:
        input_grads, weight_grads = self.objects.pop(key)(grads, loss_scale)
        return [input_grads, weight_grads, self.layout(model)]  # The layout saves the update a call.

    def constrain(self, model: int, names: list[str]) -> dict[str, Any]:
        return self.objects[model].constrain(names) if _CORE_HAS_LOSSES_AND_CONSTRAINTS else {}

    def trace(self, model: int, X: Any, request: dict[str, Any]) -> dict[str, Any]:
        """Return the driver's answer, or why there is none. An exception would lose the list of causes."""
        if not _CORE_TRACES:
            cause = (
                f"it runs in a worker whose crossgrad is too old to trace models. Upgrade that with "
                f"`{sys.executable} -m pip`, and its plugins with it"
            )
            return {"causes": [cause], "failure": None}
        try:
            return {"answer": self.objects[model].trace(X, request)}
        except cg.TranslationError as error:
            failure = error.__cause__
            return {
                "causes": error.causes,
                "failure": describe(failure) if isinstance(failure, Exception) else None,
            }

    def fix_draws(self, model: int, key: int) -> None:
        """Keep the model's draws fixed until `release_draws`."""
        stack = contextlib.ExitStack()
        count = stack.enter_context(self.objects[model].fix_draws()) if _CORE_TRACES else lambda: 0
        self.objects[key] = stack, count

    def count_draws(self, model: int, key: int) -> int:
        return int(self.objects[key][1]())

    def release_draws(self, model: int, key: int) -> int:
        count = self.count_draws(model, key)
        self.objects.pop(key)[0].close()
        return count

    def layout(self, model: int) -> list[Any]:
        params, state, frozen, _, aliases, built = self.objects[model].get_variables()
        return [list(params), list(state), list(frozen), dict(aliases), built]

    def values(self, model: int, part: str) -> dict[str, Any]:
        return dict(getattr(self.objects[model].get_variables(), part))

    def initialize(self, model: int, X: Any, widths: Widths) -> None:
        self.objects[model].initialize(X, widths)

    def resize(self, model: int, side: str, width: int) -> None:
        getattr(self.objects[model].model, f"resize_{side}")(width)

    def read_native(self, model: int, path: str) -> dict[str, Any] | None:
        arrays = self.objects[model].read_native(Path(path))
        return None if arrays is None else dict(arrays)

    def arrange_stored(self, model: int, key: int, stored: list[Any]) -> list[Any] | None:
        """Return the driver's arrangement as plain values. Its conversions stay here, under the key."""
        if not _CORE_ARRANGES:
            return None
        from crossgrad.plugin import Spec  # an older core lacks it

        specs = {name: Spec(tuple(shape), numpy_dtype(dtype)) for name, shape, dtype in stored}
        arrangement = self.objects[model].arrange_stored(specs)
        if arrangement is None:
            return None
        self.objects[key] = arrangement.conversions
        conversions = []
        for sources, results, _ in arrangement.conversions:
            described = [[name, list(spec.shape), spec.dtype.name] for name, spec in results.items()]
            conversions.append([list(sources), described])
        return [dict(arrangement.renamed), conversions, list(arrangement.ignored), list(arrangement.optional)]

    def run_conversion(self, model: int, key: int, position: int, arrays: list[Any]) -> dict[str, Any]:
        return dict(self.objects[key][position].run(arrays))

    def write_native(self, model: int, path: str) -> None:
        self.objects[model].write_native(Path(path))

    def create_slots(self, model: int, slots: list[tuple[int, str, dict[str, Any]]]) -> None:
        for key, name, arrays in slots:
            self.objects[key] = self.objects[model].create_slots(name, arrays)

    def read_slots(self, model: int, key: int) -> dict[str, Any]:
        return dict(self.objects[key].arrays)

    def create_optimizer(self, model: int, key: int, rule: Rule, names: list[str], slots: list[int]) -> None:
        self.objects[key] = self.objects[model].create_optimizer(
            rule, names, [self.objects[each] for each in slots]
        )

    def step(self, model: int, key: int, grads: list[Any], step: list[float]) -> None:
        self.objects[key](grads, Step(*step))

    def adapt_optimizer(self, model: int, key: int) -> None:
        self.objects[key] = self.objects[model].native_optimizer()

    def native_optimizer(self, model: int, key: int, method: str, arguments: list[Any]) -> Any:
        return getattr(self.objects[key], method)(*arguments)
