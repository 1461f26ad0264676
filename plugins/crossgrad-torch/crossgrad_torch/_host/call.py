"""One call of the layer, and the node that stands for it in torch's graph."""

import contextlib
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils.module_tracker import ModuleTracker

from crossgrad import NotSupportedError
from crossgrad.embedding import Guest, GuestFunction
from crossgrad.plugin import Wanted

from .. import _compat
from .._arrays import device_name, to_numpy_dtype
from .._compat.transforms import asked_for, keeps_graph, outside_transforms
from .._sparse import to_sparse_rows
from .operation import Operation, is_transformed, keep, kept, likes_of, refuse_make_fx
from .store import is_distributed

# It is never entered, and serves only to ask whether a backward pass is running.
_tracker = ModuleTracker()
_UNWATCHED = contextlib.nullcontext()


def next_seed() -> int:
    """Return a seed that the generator's state decides, without moving the generator."""
    return zlib.crc32(torch.get_rng_state().numpy().data) >> 1


def use_up_seed() -> None:
    torch.rand((), device="cpu")


def _has_tangent(x: object) -> bool:
    return isinstance(x, torch.Tensor) and forward_ad.unpack_dual(x).tangent is not None  # type: ignore[no-untyped-call]


def device_of_call(arrays: Sequence[Any]) -> str:
    any_tensor = next((x for x in arrays if isinstance(x, torch.Tensor)), None)
    return "cpu" if any_tensor is None else device_name(any_tensor.device)


def _safe_from_fsdp(inputs: Sequence[Any]) -> Sequence[Any]:
    """Copy the inputs that FSDP may free. A guest that held their memory would make that fail."""
    if not is_distributed():
        return inputs
    return [x.clone() if isinstance(x, torch.Tensor) and _compat.may_view_parameter(x) else x for x in inputs]


class HostCall:
    """One call of the layer, with all that its derivatives need.

    It does not refer to the layer, whose `losses` keep it alive.

    Attributes:
        guest: The layer's guest.
        names: The names of the weights.
        train: The layer's mode.
        takes_seed: Whether the guest has parts that do not draw from torch's generator by themselves.
        dtype: What floating-point outputs are cast to, if anything.
        sparse_names: Called after any gradient, for the weights whose gradients must be sparse.
    """

    def __init__(
        self,
        guest: Guest,
        names: list[str],
        *,
        train: bool,
        takes_seed: bool,
        dtype: torch.dtype | None,
        sparse_names: Callable[[], set[str]],
    ) -> None:
        self.guest = guest
        self.names = names
        self.train = train
        self.takes_seed = takes_seed
        self.dtype = dtype
        self.sparse_names = sparse_names
        self.wanted: Wanted | None = None

    def run(self, args: Any, kwargs: Any, weights: list[torch.Tensor]) -> Any:
        refuse_make_fx(self.guest)
        inputs, self.structure = self.guest.flatten(args, kwargs)
        self.device = device_of_call([*inputs, *weights])
        arrays = [*_safe_from_fsdp(inputs), *weights]
        flags = [False] * len(arrays)
        if torch.is_grad_enabled():
            flags = [isinstance(x, torch.Tensor) and x.requires_grad for x in arrays]
        if _compat.may_have_tangents():
            flags = [flag or _has_tangent(x) for flag, x in zip(flags, arrays, strict=True)]
        count = self.input_count = len(inputs)
        if any(flags):
            self.wanted = Wanted(tuple(flags[:count]), any(flags[count:]))
            outputs = _FirstOrder.apply(self, *arrays)  # type: ignore[no-untyped-call]
        else:
            outputs = self.forward(arrays[:count])
        return self.call.output_structure.unflatten(self.cast(outputs))

    def cast(self, outputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        if self.dtype is None:
            return outputs
        return [y.to(self.dtype) if y.is_floating_point() else y for y in outputs]

    def operation(self) -> Operation:
        """Return the pass that has run, for every derivative but a plain backward pass."""
        function = GuestFunction.of_call(self.guest, self.call, self.names, live=True)
        with outside_transforms():
            return Operation(self.guest, function, self.frozen_operands(), afterwards=self.sparse_names)

    def frozen_operands(self) -> dict[int, str]:
        frozen = self.guest.frozen
        return {
            position: name for position, name in enumerate(self.names, self.input_count) if name in frozen
        }

    def forward(self, inputs: Sequence[Any]) -> list[torch.Tensor]:
        guest = self.guest
        # The generator moves only if the guest uses the seed, so that other guests leave it alone.
        seed = next_seed() if self.train and self.takes_seed else None
        with self.watching_draws():
            outputs, self.call = guest.forward(
                inputs, self.structure, self.train, self.wanted, seed=seed, foreign_only=True
            )
        if seed is not None and self.call.drew_foreign_numbers():
            use_up_seed()
        if self.call.hid_draws:
            self.refuse_if_recomputed()
        return guest.adopt(outputs, self.device)

    # A forward pass inside a backward pass is checkpointing, which restores only torch's generators.

    def watching_draws(self) -> contextlib.AbstractContextManager[None]:
        if self.train or not (self.takes_seed and _tracker.is_bw):
            return _UNWATCHED
        return self.guest.refusing_draws(
            f"torch's checkpointing ran the embedded {self.guest.name!r} again, and it draws random numbers "
            "in eval mode, where it takes no seed. Call its train(), or keep it outside the checkpointed "
            "block.",
            foreign_only=True,
        )

    def refuse_if_recomputed(self) -> None:
        if self.takes_seed and _tracker.is_bw:
            raise NotSupportedError(
                f"torch's checkpointing ran the embedded {self.guest.name!r} again, and it draws random "
                "numbers that no seed decides. Keep this layer outside the checkpointed block."
            )


class _FirstOrder(torch.autograd.Function):
    """The guest as one node of torch's graph. Its arrays are the inputs, then the weights."""

    @staticmethod
    def forward(ctx: Any, host_call: HostCall, *arrays: Any) -> tuple[torch.Tensor, ...]:
        inputs = arrays[: host_call.input_count]
        outputs = host_call.forward(inputs)
        ctx.host_call, ctx.weights = host_call, arrays[len(inputs) :]
        ctx.specs = [(x.shape, x.dtype, x.device) if isinstance(x, torch.Tensor) else None for x in arrays]
        keep(ctx, inputs)
        ctx.set_materialize_grads(False)
        if _compat.may_have_tangents():
            ctx.for_tangents = inputs, likes_of(outputs)
        return tuple(outputs)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> tuple[Any, ...]:
        inputs, likes = vars(ctx).pop("for_tangents")
        return ctx.host_call.operation().tangents([*inputs, *ctx.weights], tangents, likes)

    @staticmethod
    def backward(ctx: Any, *output_grads: Any) -> tuple[Any, ...]:
        host_call = ctx.host_call
        call, guest = host_call.call, host_call.guest
        refuse_make_fx(guest)
        if is_transformed(output_grads):
            operation = host_call.operation()
            # As in a plain backward pass, a weight that is frozen in the guest alone gets no gradient.
            asked = asked_for(ctx, first=1 + host_call.input_count)[1:]
            needed = [flag and i not in operation.constants for i, flag in enumerate(asked)]
            return None, *operation.gradients([*kept(ctx), *ctx.weights], output_grads, needed)
        inputs = [] if call.has_residuals else kept(ctx)  # Without residuals, the guest runs on them again.
        positions, grads = _needed(
            call.backward(output_grads, inputs, will_repeat=keeps_graph()),
            host_call.names,
            ctx.needs_input_grad,
        )
        tensors = _as_tensors(guest, grads, [ctx.specs[index] for index in positions])
        results: list[Any] = [None] * len(ctx.specs)
        for index, tensor in zip(positions, tensors, strict=True):
            results[index] = tensor
        for name in host_call.sparse_names():
            index = host_call.input_count + host_call.names.index(name)
            if results[index] is not None:
                results[index] = to_sparse_rows(results[index])
        return None, *results


def _needed(
    found: tuple[list[Any], dict[str, Any]], names: list[str], needs_input_grad: Sequence[bool]
) -> tuple[list[int], list[Any]]:
    """Return the positions of the arrays that need a gradient and have one, and those gradients."""
    of_inputs, of_weights = found
    grads = [*of_inputs, *map(of_weights.get, names)]
    positions = [
        index for index, grad in enumerate(grads) if grad is not None and needs_input_grad[index + 1]
    ]
    return positions, [grads[index] for index in positions]


def _as_tensors(guest: Guest, grads: list[Any], specs: list[Any]) -> list[torch.Tensor]:
    """Return gradients as tensors, each with the dtype and device of its spec. It empties the list."""
    dtypes, devices = [], []
    for index, (shape, dtype, device) in enumerate(specs):
        guest.check_gradient(grads[index], shape)
        dtypes.append(to_numpy_dtype(dtype))
        devices.append(device)
    tensors = guest.adopt_and_release(grads, dtypes)
    return [x if x.device == device else x.to(device) for x, device in zip(tensors, devices, strict=True)]
