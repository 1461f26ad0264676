"""`isolate`, and the model that it returns."""

import math
import numbers
import os
import sys
from collections.abc import Mapping
from typing import Any, Self

import crossgrad as cg
from crossgrad.plugin import type_name, with_context

from .remote import Remote
from .worker import Ref, Worker, next_seed


class Isolated(cg.Model):
    """A model that lives in a worker process. Leaving a `with` block closes it."""

    @property
    def _remote(self) -> Remote:
        return self.native

    @property
    def pid(self) -> int:
        """The worker's process id."""
        return self._remote.worker.pid

    @property
    def closed(self) -> bool:
        """Whether the model has been closed, or a call has found its worker dead."""
        return self._remote.closed

    @property
    def timeout(self) -> float | None:
        """The seconds that one call to the worker may take, or None. It can be set."""
        return self._remote.worker.timeout

    @timeout.setter
    def timeout(self, seconds: float | None) -> None:
        self._remote.worker.timeout = _checked_timeout(seconds)

    def close(self) -> None:
        """End the worker, and with it this model and its copies. Closing a copy frees that copy alone."""
        self._remote.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        place = "closed" if self.closed else f"in process {self.pid}"
        name = self.name if self.name.isprintable() else repr(self.name)
        return f"{name} ({self._remote.framework}, {place})"


def isolate(
    factory: str,
    *,
    python: str | os.PathLike[str] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    timeout: float | None = None,
    env: Mapping[str, str] | None = None,
    name: str | None = None,
) -> Isolated:
    """Start a worker process, build a model in it, and return a `Model` that trains that one.

    Args:
        factory: `"module:function"`. The worker imports it from the current directory or its own
            environment. It returns a native model, or a `cg.Model` such as a chain.
        python: The worker's interpreter, by default this one. Its environment needs this version of
            crossgrad and the plugin for the model's framework.
        kwargs: The factory's arguments: plain values and arrays, nested as you like.
        timeout: The seconds after which a worker that has not answered is killed. It applies to each
            call, including the one that imports and runs the factory. None waits for as long as it lives.
        env: Environment variables for the worker, on top of this process's.
        name: What messages call this layer. By default, its name in the worker.

    Raises:
        WorkerError: The worker cannot start, or its environment will not do.
        RemoteError: The factory cannot be imported, or has raised.
        NotSupportedError: This is Windows.
    """
    if sys.platform == "win32":
        raise cg.NotSupportedError(
            f"cannot isolate {factory!r} on Windows: a worker needs the pipes and process groups of Linux "
            "or macOS. Run under WSL, or install the model's framework here and use cg.wrap."
        )
    _check_factory(factory)
    _check_mapping("kwargs", kwargs, object)
    _check_mapping("env", env, str)
    if not isinstance(python, str | os.PathLike | None):
        raise cg.ArgumentTypeError(f"python must be the path of an interpreter, not a {type_name(python)}")
    timeout = _checked_timeout(timeout)
    cg.convert([], "isolate")  # This loads the hooks, so that an earlier cg.seed reaches them.
    interpreter = sys.executable if python is None else os.path.expanduser(os.fsdecode(python))
    worker = None
    try:
        worker = Worker(interpreter, timeout, env or {})
        return build(worker, factory, kwargs or {}, name, next_seed())
    except BaseException as error:
        if worker is not None:
            worker.close()
        if isinstance(error, cg.CrossgradError):
            raise with_context(error, f"cannot isolate {factory!r}") from None
        raise


def build(
    worker: Worker, factory: str, kwargs: Mapping[str, Any], name: str | None, seed: int | None
) -> Isolated:
    """Build a model in a running worker, and wrap it with options that mirror those it has there."""
    ref = Ref(worker)
    found = worker.call("build", key=ref.key, factory=factory, kwargs=dict(kwargs), first_seed=seed)
    worker.has_model = True
    forwarders: dict[str, Any] = {
        "optimizer": _optimizer,
        "serialize": _serialize,
        "deserialize": _deserialize,
    }
    return Isolated.wrap(
        Remote(worker, ref, found["framework"], hides_losses=found["hides_losses"]),
        name=name or found["name"],
        # The scaler lives in this process, so that an overflow skips the step of the whole model.
        grad_scaler=found["scaler"] and cg.GradScaler(*found["scaler"]),
        **{option: forwarders[option] for option in found["customized"]},
    )


def _optimizer(remote: Remote) -> Remote:
    return remote  # `adapt_optimizer` makes the real optimizer, in the worker.


def _serialize(remote: Remote) -> bytes:
    return remote.ask("call_driver", method="custom_serialize", arguments=[])


def _deserialize(remote: Remote, data: bytes, device: str) -> Remote:
    remote.change("call_driver", method="custom_deserialize", arguments=[data])
    return remote


def _check_factory(factory: object) -> None:
    advice = 'Name a function that the worker can import, as "module:function".'
    if not isinstance(factory, str):
        raise cg.ArgumentTypeError(f"a {type_name(factory)} cannot be sent to another process. {advice}")
    module, _, name = factory.partition(":")
    if not all(part.isidentifier() for part in (*module.split("."), *name.split("."))):
        raise cg.ArgumentError(f"{factory!r} names no factory. {advice}")
    if module == "__main__":
        raise cg.ArgumentError(
            f"the worker has a __main__ of its own, so move {name} into a module. {advice}"
        )


def _check_mapping(argument: str, mapping: object, values: type) -> None:
    if mapping is None:
        return
    if not isinstance(mapping, Mapping) or not all(
        isinstance(key, str) and isinstance(value, values) for key, value in mapping.items()
    ):
        expected = "strings to strings" if values is str else "strings"
        raise cg.ArgumentTypeError(f"{argument} must be a dict from {expected}")


def _checked_timeout(seconds: object) -> float | None:
    if seconds is None:
        return None
    if (
        isinstance(seconds, bool)
        or not isinstance(seconds, numbers.Real)
        or not 0 < float(seconds) <= math.inf
    ):
        raise cg.ArgumentError(f"timeout must be a number of seconds above 0, or None, not {seconds!r}")
    return float(seconds)
