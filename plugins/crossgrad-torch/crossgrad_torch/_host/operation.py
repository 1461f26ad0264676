"""Any `GuestFunction` as a node of torch's graph. Its derivatives and its `vmap` are such nodes too."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch

from crossgrad import NotSupportedError
from crossgrad.embedding import Guest, GuestFunction

from .. import _compat
from .._arrays import is_inexact, to_numpy_dtype
from .._compat import transforms


class Like(NamedTuple):
    """What a derivative of a tensor must be like."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    def zeros(self) -> torch.Tensor:
        return torch.zeros(self.shape, dtype=self.dtype, device=self.device)


def likes_of(arrays: Sequence[Any]) -> list[Like | None]:
    """Return None for an array that has no derivative."""
    return [Like(x.shape, x.dtype, x.device) if is_inexact(x) else None for x in arrays]


def keep(ctx: Any, arrays: Sequence[Any]) -> list[torch.Tensor | None]:
    """Save arrays for the backward pass. torch cannot save an inference tensor or another framework's."""
    saved = [x if isinstance(x, torch.Tensor) and not x.is_inference() else None for x in arrays]
    ctx.unsaved = [x if tensor is None else None for x, tensor in zip(arrays, saved, strict=True)]
    ctx.save_for_backward(*saved)
    return saved


def kept(ctx: Any) -> list[Any]:
    pairs = zip(ctx.saved_tensors, ctx.unsaved, strict=True)
    return [unsaved if saved is None else saved for saved, unsaved in pairs]


def is_transformed(arrays: Sequence[Any]) -> bool:
    """Return whether what is computed from these arrays now may be differentiated or vectorised."""
    is_differentiated = torch.is_grad_enabled() or _compat.may_have_tangents()
    is_vectorised = transforms.are_transforms_active() or bool(transforms.old_batch_positions(arrays))
    return is_differentiated or is_vectorised


def refuse_make_fx(guest: Guest) -> None:
    """It would record what the guest gives as a constant."""
    if transforms.is_making_fx():
        raise NotSupportedError(
            f"{guest.name!r} is embedded, and runs in Python, so torch.func.linearize and make_fx cannot "
            "record it. Use torch.func.jvp, or put cg.translate(layer.model, 'torch', X) in its place."
        )


@dataclasses.dataclass
class Operation:
    """A function of the guest, and what makes tensors of its results.

    Attributes:
        guest: The guest.
        function: The function.
        constants: The names of the operands that the guest gives no derivative for, by position.
        likes: The dtype and device of each result.
        afterwards: Called after each evaluation, also of a derivative.
    """

    guest: Guest
    function: GuestFunction
    constants: Mapping[int, str]
    likes: Sequence[Like | None] = ()
    afterwards: Callable[[], object] | None = None

    def apply(self, arrays: Sequence[Any]) -> Sequence[Any]:
        """Return the results, as part of whatever graph and transforms there are."""
        refuse_make_fx(self.guest)
        if not is_transformed(arrays) and not transforms.are_any_wrapped(arrays):
            return self.evaluate(arrays)  # Nothing would use a node, and making one is slow.
        batched = transforms.old_batch_positions(arrays)
        if not batched:
            return _Node.apply(self, *arrays)  # type: ignore[no-untyped-call]
        shown = [transforms.show_batch(x) if i in batched else x for i, x in enumerate(arrays)]
        with transforms.outside_old_vmap():
            results = self.mapped(batched).apply(shown)
        return [None if result is None else transforms.hide_batch(result) for result in results]

    def evaluate(self, arrays: Sequence[Any]) -> list[torch.Tensor | None]:
        pairs = enumerate(zip(self.function(arrays), self.likes, strict=True))
        if self.afterwards is not None:
            self.afterwards()
        found = {position: (y, like) for position, (y, like) in pairs if y is not None and like is not None}
        dtypes = [to_numpy_dtype(like.dtype) for _, like in found.values()]
        adopted = self.guest.adopt([y for y, _ in found.values()], "cpu", dtypes)
        tensors = {i: tensor.to(found[i][1].device) for i, tensor in zip(found, adopted, strict=True)}
        return [tensors.get(position) for position in range(len(self.likes))]

    def mapped(self, sources: Sequence[int]) -> Self:
        return dataclasses.replace(self, function=self.function.mapped(sources))

    def to_differentiate(
        self, arrays: Sequence[Any], results: Sequence[Any]
    ) -> tuple["Operation", list[Any]]:
        """Return the operation and the operands that derivatives of this one start from."""
        return self, list(arrays)

    def gradients(self, arrays: Sequence[Any], grads: Sequence[Any], needed: Sequence[bool]) -> list[Any]:
        """Return a gradient or None for each of the `needed` flags."""
        sources = [position for position in range(len(arrays))[: len(needed)] if needed[position]]
        targets = [position for position, grad in enumerate(grads) if is_inexact(grad)]
        found: dict[int, Any] = {}
        if sources and targets:
            self._refuse_frozen(sources)
            likes = likes_of([arrays[source] for source in sources])
            backward = self._then(self.function.reverse(sources, targets), likes)
            found = dict(zip(sources, backward.apply([*arrays, *(grads[i] for i in targets)]), strict=True))
        # A loss that is made of gradients alone never reaches the call's own node, to free its residuals.
        transforms.when_graph_is_freed(self.function.release)
        return [found.get(position) for position in range(len(needed))]

    def tangents(
        self, arrays: Sequence[Any], tangents: Sequence[Any], of_results: Sequence[Like | None]
    ) -> tuple[Any, ...]:
        """Return a tangent for each result that can have one. torch takes no None in place of zeros."""
        sources = [position for position, tangent in enumerate(tangents) if is_inexact(tangent)]
        targets = [position for position, like in enumerate(of_results) if like is not None]
        found: dict[int, Any] = {}
        if sources and targets:
            self._refuse_frozen(sources)
            likes = [of_results[target] for target in targets]
            forward = self._then(self.function.forward(sources, targets), likes)
            found = dict(zip(targets, forward.apply([*arrays, *(tangents[i] for i in sources)]), strict=True))
        return tuple(
            like.zeros() if like and found.get(position) is None else found.get(position)
            for position, like in enumerate(of_results)
        )

    def _then(self, function: GuestFunction, likes: Sequence[Like | None]) -> "Operation":
        return Operation(self.guest, function, self.constants, likes, self.afterwards)

    def _refuse_frozen(self, sources: Sequence[int]) -> None:
        for source in sources:
            if name := self.constants.get(source):
                raise NotSupportedError(
                    f"{name!r} is frozen in the embedded {self.guest.name!r}, or is state, so the guest "
                    "gives no derivative for it. Unfreeze it there, or do not differentiate by it."
                )


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(operation: Operation, *arrays: Any) -> tuple[torch.Tensor | None, ...]:
        return tuple(operation.evaluate(arrays))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Any]) -> None:
        ctx.operation, operands = inputs[0].to_differentiate(inputs[1:], output)
        ctx.likes = likes_of(output)
        ctx.save_for_forward(*keep(ctx, operands))
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        return None, *ctx.operation.gradients(kept(ctx), grads, transforms.asked_for(ctx)[1:])

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> tuple[Any, ...]:
        return ctx.operation.tangents(kept(ctx), tangents, ctx.likes)

    @staticmethod
    def vmap(info: Any, axes: Sequence[int | None], operation: Operation, *arrays: Any) -> tuple[Any, Any]:
        sources = [position for position, axis in enumerate(axes[1:]) if axis is not None]
        moved = [x if axis is None else x.movedim(axis, 0) for x, axis in zip(arrays, axes[1:], strict=True)]
        results = tuple(operation.mapped(sources).apply(moved))
        return results, tuple(None if result is None else 0 for result in results)


# torch would work the signature out again in each call.
_Node.forward.__signature__ = inspect.signature(_Node.forward)  # type: ignore[attr-defined]
