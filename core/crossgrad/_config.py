"""Versioned names for layers, optimizers and the like, and the configs that are built from them."""

from __future__ import annotations

import codecs
import inspect
import os
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import catalogue

from ._kernel.discovery import all_frameworks
from ._kernel.errors import ArgumentError, ArgumentTypeError, ConfigError, suggest, type_name, with_context
from ._models.branches import branch, concatenate, parallel, residual
from ._models.chain import chain
from ._models.layers import Dropout, Linear, Relu
from ._training.optimizers import SGD, Adam
from ._training.scaler import GradScaler

MAX_NESTING = 64

Factory = Callable[..., Any]
Build = Callable[[], Any]


class Table:
    """Factories of one kind, by name."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self._catalogue = catalogue.create("crossgrad", kind)

    def register(self, name: str, *, func: Factory | None = None) -> Any:
        """Register `func` under `name`, in place of any earlier one. Without `func`, return a decorator."""
        if not isinstance(name, str):
            raise ArgumentTypeError(f'give the name first, as in @registry.{self.kind}.register("Name.v1")')
        if func is None:
            return lambda func: self.register(name, func=func)
        if not callable(func):
            raise ArgumentTypeError(f"{name!r} must be a function or a class, not a {type_name(func)}")
        return self._catalogue.register(name, func=func)

    __call__ = register

    def get(self, name: str) -> Factory:
        """Return the factory of that name."""
        known = self.get_all()
        if isinstance(name, str) and name in known:
            return known[name]
        raise ConfigError(
            f"there is no {name!r} in registry.{self.kind}.{suggest(name, known)} "
            f"Known names: {', '.join(known) or 'none'}.{self._advice()}"
        )

    def get_all(self) -> dict[str, Factory]:
        """Return every factory, by name."""
        return dict(sorted(self._catalogue.get_all().items()))

    def __contains__(self, name: str) -> bool:
        return name in self.get_all()

    def _advice(self) -> str:
        return " Import the module that registers a name before using it."


class _Layers(Table):
    """Adds the plugins' layers when asked, so that a plugin may itself import the registry."""

    def get_all(self) -> dict[str, Factory]:
        found = super().get_all()
        for framework in all_frameworks():
            found = {**framework.plugin.layers, **found}
        return dict(sorted(found.items()))

    def _advice(self) -> str:
        return (
            f"{super()._advice()} A plugin's names need that plugin: "
            "`crossgrad plugins` shows which are installed and whether they load."
        )


class Registry:
    """The tables of names that `resolve` reads. Its one instance is `cg.registry`.

    Attributes:
        layers: Factories of models: crossgrad's, or any framework's own.
        optimizers: Factories of optimizers.
        schedules: Factories of functions from the step to a learning rate.
        misc: Anything else, such as converters and gradient scalers.
    """

    def __init__(self) -> None:
        self.layers: Table = _Layers("layers")
        self.optimizers = Table("optimizers")
        self.schedules = Table("schedules")
        self.misc = Table("misc")

    def create(self, kind: str) -> Table:
        """Return the table `registry.<kind>`, adding it if it is new. Configs name it as `"@<kind>"`."""
        if not isinstance(kind, str) or not kind.isidentifier() or hasattr(Registry, kind):
            raise ArgumentError(f"{kind!r} cannot name a table. Use an identifier such as 'datasets'.")
        table: Table = vars(self).setdefault(kind, Table(kind))
        return table


registry = Registry()
registry.layers.register("chain.v1", func=chain)
registry.layers.register("residual.v1", func=residual)
registry.layers.register("branch.v1", func=branch)
registry.layers.register("concatenate.v1", func=concatenate)
registry.layers.register("parallel.v1", func=parallel)
registry.layers.register("Linear.v1", func=Linear)
registry.layers.register("Relu.v1", func=Relu)
registry.layers.register("Dropout.v1", func=Dropout)
registry.optimizers.register("SGD.v1", func=SGD)
registry.optimizers.register("Adam.v1", func=Adam)
registry.misc.register("GradScaler.v1", func=GradScaler)


def resolve(config: Mapping[str, Any] | str | os.PathLike[str]) -> Any:
    """Return the config with each block replaced by the object that it describes.

    A block is a table with a key such as `"@layers"`, whose value is a name in `registry.layers`.
    Its other keys are that factory's arguments, and may hold further blocks. Variadic arguments go
    under the parameter's name or `"*"`. Every name and argument is checked before anything is built.

    Args:
        config: A dict, or the path of a TOML file, nested at most 64 levels deep.

    Examples:
        >>> cg.resolve({"model": {"@layers": "Linear.v1", "n_out": 2, "n_in": 3}})
        {'model': Linear (numpy, cpu, 8 weights)}
    """
    if isinstance(config, str | os.PathLike):
        source, config = os.fsdecode(config), _read_toml(Path(config))
    elif isinstance(config, Mapping):
        source = "the config"
    else:
        raise ArgumentTypeError(f"a config is a dict or the path of a TOML file, not a {type_name(config)}")
    build = _plan(config, source, ())
    return build() if build else dict(config)


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        data = path.read_bytes()
    except (OSError, ValueError) as error:
        advice = "Give the path of a TOML file. For TOML in a string, pass tomllib.loads(text)."
        raise with_context(error, "cannot read the config", advice) from error
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
        config = tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n"))
    except UnicodeError as error:
        raise ConfigError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from error
    except RecursionError:
        raise _too_deep(str(path)) from None
    except ValueError as error:
        raise ConfigError(
            f"{path} is not valid TOML: {error}. "
            'Strings, and keys with @ or *, need quotes, as in "@layers" = "chain.v1".'
        ) from error
    if not config:
        raise ConfigError(f"{path} is empty, so there is nothing to build.")
    return config


def _too_deep(source: str) -> ConfigError:
    return ConfigError(f"{source} contains itself, or is nested more than {MAX_NESTING} levels deep.")


def _references(table: Mapping[Any, Any]) -> list[str]:
    return [key for key in table if isinstance(key, str) and key.startswith("@")]


def _plan(value: Any, source: str, path: tuple[str, ...]) -> Build | None:
    """Check a value, and return what builds it, or None if it holds no block and stays as it is."""
    if not isinstance(value, Mapping) and type(value) not in (list, tuple):
        return None
    if len(path) >= MAX_NESTING:
        raise _too_deep(source)
    keyed = isinstance(value, Mapping)
    children = dict(value) if keyed else dict(enumerate(value))
    plans = {
        key: _plan(child, source, (*path, f".{key}" if keyed else f"[{key}]"))
        for key, child in children.items()
    }

    def built() -> dict[Any, Any]:
        return {key: plan() if plan else children[key] for key, plan in plans.items()}

    if _references(children):
        where = f"{source}, at {''.join(path).removeprefix('.')}" if path else source
        try:
            call = _Call(children)
        except ConfigError as error:
            raise with_context(error, where) from None
        return lambda: call.run(built(), where)
    if not any(plans.values()):
        return None
    return built if keyed else lambda: type(value)(built().values())


class _Call:
    """A block's factory, checked against the block's keys."""

    def __init__(self, block: dict[Any, Any]) -> None:
        reference, *others = _references(block)
        if others:
            raise ConfigError(f"a block names one factory, and this has {reference!r} and {others[0]!r}.")
        tables = {f"@{kind}": table for kind, table in vars(registry).items()}
        if reference not in tables:
            raise ConfigError(
                f"there is no table {reference!r}.{suggest(reference, tables)} Tables: {', '.join(tables)}."
            )
        self.name = block[reference]
        self.factory = tables[reference].get(self.name)
        self.parameters = _parameters_of(self.factory)
        self.keywords = [key for key in block if key != reference]
        self.variadic = self._take_variadic(block)
        self._check_keywords()

    def _take_variadic(self, block: dict[Any, Any]) -> str | None:
        names = [each.name for each in self.parameters if each.kind is each.VAR_POSITIONAL]
        given = [key for key in ("*", *names) if key in block]
        if not given:
            return None
        if not names:
            raise ConfigError(f'{self.name} takes no variadic arguments, so it takes no "*".')
        if len(given) > 1:
            raise ConfigError(f"{self.name} has both {given[0]!r} and {given[1]!r}. Keep one of them.")
        items = block[given[0]]
        if not (type(items) in (list, tuple) or (isinstance(items, Mapping) and not _references(items))):
            raise ConfigError(f"{given[0]!r} of {self.name} must be a list, or a table of named entries.")
        self.keywords.remove(given[0])
        return given[0]

    def _check_keywords(self) -> None:
        names = [each.name for each in self.parameters if each.kind is not each.VAR_KEYWORD]
        takes_any = len(names) < len(self.parameters)
        for key in self.keywords:
            if key not in names and not (takes_any and isinstance(key, str)):
                raise ConfigError(
                    f"{self.name} has no argument {key!r}.{suggest(key, names)} "
                    f"It takes: {', '.join(names) or 'nothing'}."
                )
        for each in self.parameters:
            optional = each.default is not each.empty or each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
            if not optional and each.name not in self.keywords:
                raise ConfigError(f"{self.name} needs the argument {each.name!r}.")

    def run(self, values: dict[Any, Any], where: str) -> Any:
        kwargs = {key: values[key] for key in self.keywords}
        # What comes before the variadic arguments cannot be passed by name.
        args = [
            kwargs.pop(each.name, each.default)
            for each in self.parameters
            if each.kind is each.POSITIONAL_ONLY
            or (self.variadic and each.kind is each.POSITIONAL_OR_KEYWORD)
        ]
        if self.variadic:
            items = values[self.variadic]
            args += items.values() if isinstance(items, Mapping) else items
        try:
            return self.factory(*args, **kwargs)
        except Exception as error:
            raise with_context(error, f"{where}: cannot build {self.name}") from error


def _parameters_of(factory: Factory) -> list[inspect.Parameter]:
    try:
        signature = inspect.signature(factory)
    except (TypeError, ValueError):  # written in C, so it has to check its own arguments
        signature = inspect.signature(lambda *args, **kwargs: None)
    return list(signature.parameters.values())
