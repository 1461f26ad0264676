"""torch's own weights files."""

import pickle
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from crossgrad import CheckpointError, CrossgradWarning
from crossgrad.plugin import hookimpl

from .._handle import TorchHandle
from .state_dicts import find_state_dict

_ZIP = b"PK\x03\x04"
_PICKLE = b"\x80"
_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")


def _is_torch_file(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(512)
    is_zip_format = start.startswith(_ZIP) and b"data.pkl" in start
    is_legacy_format = start.startswith(_PICKLE) and _LEGACY_MAGIC in start[:32]
    return is_zip_format or is_legacy_format


@hookimpl
def read_native(handle: TorchHandle, path: Path) -> Mapping[str, Any] | None:
    if not _is_torch_file(path):
        return None
    try:
        with path.open("rb") as file:  # Given a path, torch would choose a reader by its suffix.
            loaded = torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise CheckpointError(
            "it holds pickled objects besides tensors, and loading those would run code. "
            "Save the weights alone: torch.save(module.state_dict(), path). If you trust their classes, "
            "load it inside `with torch.serialization.safe_globals([...])`."
        ) from error
    except Exception as error:
        raise CheckpointError(f"it is a damaged torch file: {error}") from error
    return find_state_dict(loaded, handle.variables().params)


@hookimpl
def serialize(handle: TorchHandle) -> None:
    """Leave the work to the default, having warned of anything that it will miss."""
    variables = handle.variables()
    known = set(map(id, [*variables.params.values(), *variables.state.values()]))
    missed = [key for key, value in handle.root.state_dict(keep_vars=True).items() if id(value) not in known]
    if missed:
        warnings.warn(
            f"The module's state_dict also has {missed[:5]}, which are no parameters or buffers, and which "
            "crossgrad does not save or load by itself. Use wrap(serialize=..., deserialize=...).",
            CrossgradWarning,
            stacklevel=1,
        )


@hookimpl
def write_native(handle: TorchHandle, path: Path) -> bool:
    variables = handle.variables()
    tensors = {name: tensor.detach() for name, tensor in {**variables.params, **variables.state}.items()}
    with path.open("wb") as file:
        torch.save(handle.root.state_dict() if handle.root is handle.native else tensors, file)
    return True
