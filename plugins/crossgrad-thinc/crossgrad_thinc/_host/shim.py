"""The part of an embedded model that is not among the node's parameters."""

from typing import Any

import numpy as np
import srsly
import thinc.api

from crossgrad import CheckpointError
from crossgrad.embedding import Guest
from crossgrad.plugin import to_numpy

from .. import _compat


class StateShim(thinc.api.Shim):
    """Saves the guest's state, such as running statistics, which Thinc must not take for weights.

    Attributes:
        stepping: The constrained weights that the optimizer is about to step.
        loads_former_file: Whether the weights that Thinc has just loaded had the first release's names.
    """

    stepping: frozenset[str] = frozenset()
    loads_former_file = False

    def __init__(self, guest: Guest) -> None:
        super().__init__(guest)
        self._model: Guest = guest  # Pickles hold the guest under this name.
        self.waiting: bytes | None = None  # This is state that was loaded before a lazy guest was built.

    def copy(self) -> Any:
        # Thinc copies a shim when it copies the node by itself, which it must never do.
        _compat.require_self_copying()
        return super().copy()  # type: ignore[no-untyped-call]

    def finish_update(self, optimizer: Any) -> None:
        """Thinc calls this before it steps the weights, which are the node's."""
        if self._model.is_linked:
            self.stepping = frozenset(self._model.constrained)

    def to_device(self, device_type: str, device_id: int) -> None:
        self._model.model.to_device(device_name(device_type, device_id))

    def get_state(self) -> dict[str, Any]:
        return self._model.model.get_state()

    def set_state(self, values: dict[str, Any]) -> None:
        self._model.model.set_params(values)

    def to_bytes(self) -> bytes:
        state = self.get_state()
        return self.waiting or srsly.msgpack_dumps({name: array.tobytes() for name, array in state.items()})

    def from_bytes(self, data: bytes) -> "StateShim":
        if not self._model.build():
            self.waiting = data
            return self
        self.waiting = None
        saved, state = srsly.msgpack_loads(data), self.get_state()
        is_former, self.loads_former_file = self.loads_former_file or saved.keys() != state.keys(), False
        if is_former and self._load_former(saved):
            return self
        saved_sizes = {name: len(raw) for name, raw in saved.items()}
        if saved_sizes != {name: array.nbytes for name, array in state.items()}:
            raise CheckpointError(
                f"the saved state {list(saved)} does not fit {self._model.name!r}, with {list(state)}"
            )
        self.set_state(
            {name: np.frombuffer(saved[name], old.dtype).reshape(old.shape) for name, old in state.items()}
        )
        return self

    def _load_former(self, saved: dict[str, bytes]) -> bool:
        """Load the state if it is exactly what the first release stored."""
        former = self._model.former_variables()
        if former is None:
            return False
        state = {old: to_numpy(former.arrays[old]) for old in former.state}
        if {old: len(raw) for old, raw in saved.items()} != {old: like.nbytes for old, like in state.items()}:
            return False
        stored = {
            old: np.frombuffer(saved[old], like.dtype).reshape(like.shape) for old, like in state.items()
        }
        self.set_state(former.upgrade(stored))
        former.warn_of_unstored()
        return True


def device_name(device_type: str, device_id: int) -> str:
    return "cpu" if device_type == "cpu" else f"gpu:{device_id}"
