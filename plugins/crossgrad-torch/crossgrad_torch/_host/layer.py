"""A guest as a `torch.nn.Module`."""

import contextlib
import functools
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from crossgrad import CrossgradWarning, Model, NotSupportedError, StateError
from crossgrad.embedding import Guest

from .. import _compat
from .._arrays import borrowed_view
from .._compat.transforms import are_transforms_active
from .._handle import TorchHandle
from .._sparse import to_sparse_rows
from .call import HostCall
from .former import take_former_parameters, upgrade_state_dict
from .pure_call import run_purely
from .steps import AFTER_STEP, BEFORE_STEP
from .store import Holder, Slot, SlotStore, Ties, gathering

# What `_link` makes anew, and so is left out of copies and pickles.
_UNSAVED = (
    "_weights", "_slots", "_ties", "_holders", "_last_call", "_sparse_names", "_own_tensors",
    "_torch_handles",
)  # fmt: skip


class Embedded(Holder, _compat.StateDictAwareModule, _compat.ConversionAwareModule):
    """A crossgrad model whose weights are this module's parameters, and whose state is its buffers."""

    # What `to` has cast the layer to, if anything.
    _cast_to: torch.dtype | None = None
    # The weights' dtype when the layer was made or last cast.
    _known_dtype: torch.dtype | None

    def __init__(self, guest: Guest) -> None:
        super().__init__()
        self._guest = guest
        self._register_tensors({})
        self._link()
        self.register_load_state_dict_post_hook(sync_after_loading)  # type: ignore[no-untyped-call]

    def _register_tensors(self, kept: dict[str, torch.Tensor]) -> None:
        """Make a parameter for each weight that has none in `kept`, and a buffer for all state."""
        guest = self._guest
        params, state = guest.variables(borrow=True)
        frozen = guest.frozen
        tensors: dict[str, torch.Tensor] = {
            name: nn.Parameter(value, requires_grad=name not in frozen) for name, value in params.items()
        }
        # A weight that another embedded layer already has a parameter for is tied to that parameter.
        tensors |= {name: slot.tensor for name, slot in guest.held().items()}
        tensors |= {name: kept[name] for name in params if name in kept}
        tensors |= state
        self._weight_names, self._state_names = list(params), list(state)
        first_names = {name: name for name in tensors} | guest.aliases
        for name, first_name in first_names.items():
            if first_name in tensors:
                slot = Slot(self, name, is_weight=first_name in params)
                slot.table[slot.key] = tensors[first_name]

    def _link(self) -> None:
        """Keep this module's tensors and the model's equal from now on."""
        guest = self._guest
        weights = {name: Slot(self, name, is_weight=True) for name in self._weight_names}
        slots = weights | {name: Slot(self, name, is_weight=False) for name in self._state_names}
        self._weights, self._slots = list(weights.values()), list(slots.values())
        for slot in self._slots:
            slot.claim()
        aliases = {alias: first for alias, first in guest.aliases.items() if first in slots}
        self._ties = Ties(self, aliases, weights)
        self._holders = [module for module in self.modules() if module is not self]
        # One thread may predict while another trains, so each has its own losses.
        self._last_call = threading.local()
        self._sparse_names: set[str] = set()
        self._torch_handles = [handle for handle in guest.handles if isinstance(handle, TorchHandle)]
        self._is_all_torch = len(self._torch_handles) == len(guest.handles)
        vars(self).setdefault("_known_dtype", self._weight_dtype())
        guest.link(self, SlotStore(), slots)
        self._watch_state_dict()
        self._watch_steps()

    def __getstate__(self) -> dict[str, Any]:
        self._sync_for_saving()
        state = super().__getstate__()
        return {key: value for key, value in state.items() if key not in _UNSAVED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if (
            kept := take_former_parameters(self, self._guest, self._weight_names, self._state_names)
        ) is not None:
            self._register_tensors(kept)
        self._link()

    def _before_loading(self, state_dict: dict[str, Any], prefix: str) -> None:
        upgrade_state_dict(self, self._guest, state_dict, prefix)

    def _sync_for_saving(self) -> None:
        """Take in any write to the native model, or a save would miss it and it would outlast a load."""
        with contextlib.suppress(StateError):  # A layer that was resized cannot run, but can be saved.
            self._guest.sync()

    def _before_state_dict(self) -> None:
        self._sync_for_saving()

    @property
    def model(self) -> Model:
        """The embedded model."""
        return self._guest.model

    def __repr__(self) -> str:
        return f"Embedded({self.model!r})"

    def gather_to_guest(self) -> None:
        """Make the model and its native object current under FSDP. Every process must call this."""
        with gathering(self._slots):
            self._guest.sync()

    def reset_to_guest(self) -> None:
        """Give the parameters and buffers the guest's values, as after a loader has only allocated them.

        Call it before anything else uses the layer or its model, which would take in the layer's values.
        """
        with gathering(self._slots):
            self._guest.overwrite_host()

    # Casts

    def _weight_dtype(self) -> torch.dtype | None:
        return next((slot.tensor.dtype for slot in self._weights if slot.tensor.is_floating_point()), None)

    def _output_dtype(self) -> torch.dtype | None:
        # FSDP and some loaders give the parameters another dtype without calling `to`.
        dtype = self._weight_dtype()
        return self._cast_to if dtype is self._known_dtype else dtype

    @contextlib.contextmanager
    def _converting(self, convert: Callable[[torch.Tensor], torch.Tensor]) -> Iterator[None]:
        self._sync_for_saving()
        placements = [handle.placement() for handle in self._torch_handles]
        yield
        self._ties.restore()
        for slot in self._slots:
            slot.claim()
        dtype = _dtype_given_by(convert)
        if dtype is None:  # Nothing is taken in now, since `to_empty` leaves no values.
            return
        self._cast_to = dtype
        vars(self)["_known_dtype"] = self._weight_dtype()
        if not self._is_all_torch:
            for slot in self._slots:
                if slot.shard is None and slot.tensor.is_cpu and not slot.tensor.is_shared():  # type: ignore[no-untyped-call]
                    # A NumPy guest is about to use this memory, which `share_memory` would otherwise free.
                    slot.tensor.data = borrowed_view(slot.tensor)
        self._guest.sync()
        for handle, before in zip(self._torch_handles, placements, strict=True):
            if handle.placement() != before or not before.dtypes:
                handle.cast_unsaved_buffers(dtype)

    # Optimizers' steps

    def _watch_steps(self) -> None:
        AFTER_STEP.set(self, is_needed=self._guest.must_follow_steps)
        BEFORE_STEP.set(self, is_needed=any(handle.has_sparse_grads for handle in self._torch_handles))

    def _weights_among(self, ids: set[int]) -> dict[str, torch.Tensor]:
        named = zip(self._weight_names, self._weights, strict=True)
        weights = {
            name: slot.tensor if id(slot.tensor) in ids else slot.own[slot.key] for name, slot in named
        }
        return {name: weight for name, weight in weights.items() if id(weight) in ids}

    def _before_step(self, optimizer: torch.optim.Optimizer, ids: set[int]) -> None:
        """Gradients are dense, which most optimizers need, unless `SparseAdam` steps the weight."""
        for name, weight in self._weights_among(ids).items():
            if isinstance(optimizer, torch.optim.SparseAdam):
                self._sparse_names.add(name)
                if weight.grad is not None and not weight.grad.is_sparse:
                    weight.grad = to_sparse_rows(weight.grad)
            elif name in self._sparse_names:
                self._sparse_names.remove(name)
                if weight.grad is not None:
                    weight.grad = weight.grad.to_dense()

    def _after_step(self, optimizer: torch.optim.Optimizer, ids: set[int]) -> None:
        """Write a step through to the native model, which users may read without asking crossgrad."""
        guest, weights = self._guest, self._weights_among(ids)
        if not weights:
            return
        stepped = [name for name in guest.constrained if name in weights and weights[name].grad is not None]
        # A constraint needs the whole weight. Every process takes the step, so they can gather it.
        with gathering(self._weights if stepped else ()):
            guest.sync()
            guest.constrain(stepped)

    # Calls

    @property
    def losses(self) -> list[torch.Tensor]:
        """With `add_losses=False`, the guest's own losses in this thread's last call, to add to the loss."""
        if self._guest.add_losses:
            names = (name.split(".")[0] for name in (*self._weight_names, *self._state_names))
            return self.__getattr__("losses") if "losses" in names else []  # type: ignore[return-value]
        losses = getattr(self._last_call, "losses", [])
        if losses and self._last_call.skipped_graph and torch.is_grad_enabled():
            raise StateError(
                f"the losses of {self._guest.name!r} would train nothing, because its last training call "
                "recorded no graph, as under no_grad or reentrant checkpointing. Pass use_reentrant=False "
                "to checkpoint, or read them under torch.no_grad()."
            )
        return list(losses)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_exporting() or torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
            raise NotSupportedError(
                f"{self._guest.name!r} is embedded, and runs in Python, so torch cannot export or trace it. "
                "Put cg.translate(layer.model, 'torch', X) in its place, which can be exported."
            )
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._forward)(args, kwargs)  # type: ignore[no-untyped-call]
        return self._forward(args, kwargs)

    def _forward(self, args: Any, kwargs: Any) -> Any:
        guest = self._guest
        weights = [slot.table[slot.key] for slot in self._weights]
        if any(weight.is_meta for weight in weights):
            raise StateError(
                f"the parameters of the embedded {guest.name!r} are on the meta device. Load them, or call "
                "to_empty(device=...) and then reset_to_guest()."
            )
        self._warn_of_other_modes()
        call = HostCall(
            guest,
            self._weight_names,
            train=self.training,
            takes_seed=not self._is_all_torch,
            dtype=self._output_dtype(),
            sparse_names=functools.partial(_sparse_names, weakref.ref(self)),
        )
        if are_transforms_active() or self._has_computed_weights(weights):
            state = [slot.tensor for slot in self._slots[len(weights) :]]
            output = run_purely(call, args, kwargs, weights, dict(zip(self._state_names, state, strict=True)))
        else:
            output = call.run(args, kwargs, weights)
            self._watch_steps()
        if guest.add_losses:
            return output
        output, self._last_call.losses = output
        trains = self.training and any(weight.requires_grad for weight in weights)
        self._last_call.skipped_graph = trains and not torch.is_grad_enabled()
        return output

    def _has_computed_weights(self, weights: list[torch.Tensor]) -> bool:
        is_plain = set(map(type, weights)) <= {nn.Parameter}
        return not is_plain and any(slot.is_computed for slot in self._weights)

    def _warn_of_other_modes(self) -> None:
        """The submodules have the names of the guest's, but only hold its weights."""
        for holder in self._holders:
            if holder.training != self.training:
                name = next((name for name, module in self.named_modules() if module is holder), "")
                warnings.warn(
                    f"train() or eval() on the part {name!r} of the embedded {self._guest.name!r} has no "
                    "effect, since only the whole layer's mode reaches the guest. Set that part's mode in "
                    "the native model.",
                    CrossgradWarning,
                    stacklevel=1,
                )
                return


def _dtype_given_by(convert: Callable[[torch.Tensor], torch.Tensor]) -> torch.dtype | None:
    """Return the floating-point dtype that a function casts to, or None if it keeps dtypes."""
    samples = [torch.empty(0, dtype=dtype, device="cpu") for dtype in (torch.float16, torch.float32)]
    first, second = (convert(sample).dtype for sample in samples)
    return first if first is second and first.is_floating_point else None


def _sparse_names(reference: "weakref.ref[Embedded]") -> set[str]:
    layer = reference()
    if layer is None:
        return set()
    # Only a backward pass shows that a guest has sparse gradients.
    if any(handle.has_sparse_grads for handle in layer._torch_handles):
        BEFORE_STEP.set(layer, is_needed=True)
    return layer._sparse_names


def sync_after_loading(layer: Embedded, incompatible_keys: Any) -> None:
    layer._guest.sync()
