"""Train a crossgrad layer that lives in another Python environment."""

from typing import TYPE_CHECKING, Any

from crossgrad.plugin import Plugin

from ._errors import RemoteError, WorkerError, WorkerTimeoutError

if TYPE_CHECKING:
    from ._isolate import Isolated, isolate

__all__ = ["Isolated", "RemoteError", "WorkerError", "WorkerTimeoutError", "isolate", "plugin"]


plugin = Plugin(
    module="crossgrad_isolate",
    hooks=("crossgrad_isolate._hooks",),
    model_types=("crossgrad_isolate._remote.Remote",),
    borrows=False,  # what a model is given is copied to the worker
)


def __getattr__(name: str) -> Any:
    # Every program that uses crossgrad imports this module, and few start a worker.
    if name in ("Isolated", "isolate"):
        from . import _isolate

        return getattr(_isolate, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
