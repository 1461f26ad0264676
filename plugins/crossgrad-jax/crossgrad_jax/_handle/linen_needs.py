"""Finds out which random streams and mutable collections a Linen module needs, by running it."""

from collections.abc import Callable, Collection
from typing import Any

from flax import errors

from .._compat.linen import missing_stream, written_collection


class Needs:
    """What `Module.apply` must be given in one mode. It only grows, and the module runs again when it has.

    A module may take `has_rng` or `is_mutable_collection` for its mode. So their answers follow the mode,
    and not what some other part of the module, or an earlier call, has needed.

    Attributes:
        streams: The random streams to give it.
        written: The collections that it writes to even in inference.
    """

    def __init__(self, *, train: bool) -> None:
        self._train = train
        self.streams = {"dropout"} if train else set()
        self.written: set[str] = set()

    def learn_from(
        self, error: Exception, streams: Collection[str], mutable: Collection[str], state: Collection[str]
    ) -> bool:
        """Add what an error asks for. Return False if the run, with `streams` and `mutable`, had it all."""
        if isinstance(error, errors.ModifyScopeVariableError):
            name = written_collection(error)
            self.written.add(name)
            return name in state and name not in mutable
        name = missing_stream(error)
        # A lifted transform such as `linen.scan` may hide a stream. Flax then draws from "params".
        self.streams.add("params" if name in streams else name)
        return self.streams != set(streams)

    def listen(self, method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        """Run a module's method, for `linen.intercept_methods`, and hear what the module asks for."""
        module = context.module
        if module.scope is None or module.is_initializing() or "make_rng" in vars(module):
            return method(*args, **kwargs)
        stand_ins = self._stand_ins_for(module)
        vars(module).update(stand_ins)
        try:
            return method(*args, **kwargs)
        finally:
            for name in stand_ins:
                del vars(module)[name]

    def _stand_ins_for(self, module: Any) -> dict[str, Callable[..., Any]]:
        kind = type(module)

        def make_rng(name: str = "params") -> Any:
            # Given "params", Flax raises for no other stream but draws from that, which a scan may not split.
            self.streams.add(name)
            return kind.make_rng(module, name)

        def has_rng(name: str) -> bool:
            if not self._train or name == "params":  # having "params" is taken to mean `init`
                return False
            self.streams.add(name)
            return bool(kind.has_rng(module, name))

        def is_mutable_collection(col: str) -> bool:
            return self._train and kind.is_mutable_collection(module, col)

        return {"make_rng": make_rng, "has_rng": has_rng, "is_mutable_collection": is_mutable_collection}
