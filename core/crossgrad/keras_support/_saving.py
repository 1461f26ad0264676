"""Keras's writer of `.weights.h5` files.

The public `save_weights` exists only on a `keras.Model`, and takes only paths with that suffix.
"""

import inspect
from pathlib import Path
from types import ModuleType
from typing import Any

from .._compat.private_api import missing_api, private_api
from ._lookup import require_attributes

_SAVE_STATE = "keras.src.saving.saving_lib._save_state"
_PURPOSE = "read and write Keras's weights files"


def _store_class(keras: ModuleType) -> Any:
    store_class = private_api(keras, "keras.src.saving.saving_lib.H5IOStore", _PURPOSE)
    require_attributes(keras, store_class, ["make", "close"], _PURPOSE)
    return store_class


def _save(keras: ModuleType, layer: Any, store: Any) -> None:
    save_state = private_api(keras, _SAVE_STATE, _PURPOSE)
    try:
        call = inspect.signature(save_state).bind(
            layer, weights_store=store, assets_store=None, inner_path="", visited_saveables=set()
        )
    except TypeError as error:
        raise missing_api(keras, _SAVE_STATE, _PURPOSE) from error
    save_state(*call.args, **call.kwargs)


def write_weights(keras: ModuleType, layer: Any, path: Path) -> None:
    store = _store_class(keras)(path, mode="w")
    try:
        _save(keras, layer, store)
    finally:
        store.close()


def file_layout(keras: ModuleType, layer: Any) -> dict[str, Any]:
    """Return what Keras would write at each path inside a weights file, without writing one."""
    groups: dict[str, dict[str, Any]] = {}

    class Recorder(_store_class(keras)):  # type: ignore[misc]
        """Takes the place of a file. Keras accepts only subclasses of its own store."""

        def __init__(self) -> None:
            """Open no file."""

        def __bool__(self) -> bool:
            return True

        def make(self, path: str, metadata: Any = None) -> dict[str, Any]:
            return groups.setdefault(f"{path}/vars".lstrip("/"), {})

    _save(keras, layer, Recorder())
    return {f"{group}/{key}": value for group, entries in groups.items() for key, value in entries.items()}
