"""A guest as a Thinc model."""

import copy
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from crossgrad import Model, ShapeError
from crossgrad.embedding import EagerCall, Guest
from crossgrad.plugin import is_differentiable

from .. import _compat, _random
from .shim import StateShim, device_name
from .store import Store


class Embedded(_compat.SelfCopyingModel):
    """A crossgrad model whose weights are this node's parameters.

    Attributes:
        loss_weight: With `add_losses=False`, the factor of `sum(losses)` in your loss. `backprop` reads it.
    """

    loss_weight = 0.0
    _losses: tuple[Any, ...] = ()
    _frozen_later: frozenset[str] = frozenset()

    def __init__(self, guest: Guest) -> None:
        widths = guest.widths
        dims = {} if widths.preserved else {"nI": widths.n_in, "nO": widths.n_out}
        super().__init__(guest.name, _forward, init=_initialize, dims=dims, shims=[StateShim(guest)])
        self._guest = guest
        self._store = Store()
        self._is_attached = self._is_exposed = False
        if guest.build():
            self._attach()

    @property
    def model(self) -> Model:
        """The embedded model."""
        return self._guest.model

    @property
    def losses(self) -> list[Any]:
        """With `add_losses=False`, the guest's own losses in the last call."""
        return list(self._losses)

    @property
    def _shim(self) -> StateShim:
        return next(shim for shim in self.shims if isinstance(shim, StateShim))

    def _attach(self) -> None:
        """List the weights of a guest that now has them. Any that were loaded before replace them."""
        specs, _ = self._guest.specs()
        scalars = {name for name, spec in specs.items() if not spec.shape}
        loaded = self._store.arrays.items()
        self.model.set_params({name: a.reshape(()) if name in scalars else a for name, a in loaded})
        self._store.shapes = {name: spec.shape for name, spec in specs.items()}
        for name, array in self.model.get_params().items():
            self.set_param(name, self.ops.xp.asarray(np.atleast_1d(array)))
        if self._shim.waiting:
            self._shim.from_bytes(self._shim.waiting)
        self._link()

    def _link(self) -> None:
        self._store.serve(self)
        self._guest.link(self, self._store, {name: name for name in self._store.shapes})
        self._is_attached, self._is_exposed = True, self._guest.is_exposed

    def get_param(self, name: str) -> Any:
        # The guest may have left its old memory, and torch frees that in `share_memory_`.
        if name in self._store.borrowed and self._is_attached:
            self._sync(name)
        return super().get_param(name)

    def has_grad(self, name: str) -> bool:
        return super().has_grad(name) and name in self._store.shapes and name not in self._frozen_later

    def _note_frozen(self, reached: Collection[str]) -> None:
        """Thinc keeps a gradient of zeros after a step, so momentum would move a weight frozen since."""
        has_grad = super().has_grad
        idle = frozenset(name for name in self._store.shapes if name not in reached and has_grad(name))
        self._frozen_later = idle and idle & self._guest.frozen

    def set_param(self, name: str, value: Any) -> None:
        if value is None:
            super().set_param(name, value)
            return
        if self._is_attached and name not in self._store.shapes and self._set_former_param(name, value):
            return
        self._require_fit(name, value)
        if self._is_attached and value is not self._store.arrays[name]:
            self._take_in_earlier_write(name)
        self._store.arrays[name] = value
        super().set_param(name, value)
        if self._is_attached:
            self._pass_on(name)

    def _set_former_param(self, old: str, value: Any) -> bool:
        """Set a weight by the name that the first release's files have for it, if it is such a name."""
        former = self._guest.former_variables()
        if former is None or old not in former.names:
            return False
        is_scalar = value.shape == (1,) and not tuple(former.arrays[old].shape)
        self.model.set_params(former.upgrade({old: value.reshape(()) if is_scalar else value}))
        self._shim.loads_former_file = True
        return True

    def _require_fit(self, name: str, value: Any) -> None:
        shape = self._store.shapes.get(name)
        if self._is_attached and (shape is None or value.shape != (shape or (1,))):
            has = f"no weight {name!r}" if shape is None else f"{name!r} of shape {shape}"
            raise ShapeError(f"{self.name!r} has {has}, and was given one of shape {value.shape}")

    def _sync(self, name: str) -> None:
        self._guest.sync({name: self._store.read([name])[0]})

    def _take_in_earlier_write(self, name: str) -> None:
        """Found later, a write to the native model would outlast the value that is about to be set."""
        if self._is_exposed:
            self._sync(name)

    def _pass_on(self, name: str) -> None:
        """Write through at once, since users may read the native model without asking crossgrad."""
        self._store.assignments[name] += 1
        shim = self._shim
        is_constrained_step = name in shim.stepping and self.has_grad(name)
        if self._is_exposed or is_constrained_step or self._guest.has_other_hosts:
            self._sync(name)
        if is_constrained_step:
            shim.stepping -= {name}
            self._guest.constrain([name])

    def to_dict(self) -> dict[str, Any]:
        self._guest.sync()
        return super().to_dict()

    def _make_copy(self) -> "Embedded":
        copied = Embedded(self._guest.with_model(self.model.copy()))
        copied.name, copied.loss_weight = self.name, self.loss_weight
        copied.attrs.update(copy.deepcopy(self.attrs))
        dims = _compat.dim_table(copied)
        dims.clear()
        dims.update(_compat.dim_table(self))
        if not copied._is_attached:
            copied.from_dict(self.to_dict())
        for name in self.grad_names:
            copied.set_grad(name, self.get_grad(name).copy())
        return copied

    def __getstate__(self) -> Any:
        self._guest.sync()  # The copy's link starts from two sides that agree.
        return super().__getstate__()

    def __setstate__(self, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
        attributes, slots = state
        for name, value in (attributes | slots).items():
            setattr(self, name, value)
        if self._is_attached and self._has_former_names():
            for name in self._store.shapes:
                super().set_param(name, None)
            self._store, self._is_attached = Store(), False
            self._attach()
        elif self._is_attached:
            self._link()

    def _has_former_names(self) -> bool:
        if self._guest.former_variables() is None:
            return False
        weights, _ = self._guest.specs()
        return weights.keys() != self._store.shapes.keys()


def _initialize(node: Embedded, X: Any = None, Y: Any = None) -> None:
    if not node._is_attached:
        node.model.initialize(X, Y)
        node._attach()
    if node.has_dim("nI") is None and getattr(X, "ndim", 0) > 1 and is_differentiable(X.dtype):
        node.set_dim("nI", X.shape[-1])
    if node.has_dim("nO") is None:
        output: Any = None if X is None else node.predict(X)
        width = output.shape[-1] if getattr(output, "ndim", 0) > 1 else node._guest.widths.n_out
        if width:
            node.set_dim("nO", width)


def _forward(node: Embedded, X: Any, is_train: bool) -> tuple[Any, Callable[[Any], Any]]:
    if not node._is_attached:
        node.model.initialize(X)
        node._attach()
    guest, ops = node._guest, node.ops
    device, weights = device_name(ops.device_type, ops.device_id), node._store.arrays
    call = EagerCall(guest, (X,), {}, weights, train=is_train, generator=_random, device=device)
    inputs, names = call.operands[: call.input_count], call.names
    needs_gradient = [isinstance(x, ops.xp.ndarray) for x in inputs] + [True] * len(names)
    Y, losses = call.nest(call.forward(call.operands, needs_gradient, record=is_train)), []
    if not guest.add_losses:
        Y, losses = Y
        node._losses = tuple(losses)

    def backprop(dY: Any) -> Any:
        node._shim.stepping = frozenset()  # The last step has left those that had no gradient.
        if not guest.add_losses:
            dY = dY, [ops.xp.full_like(loss, node.loss_weight) for loss in losses]
        grads = call.backward(call.match(dY))
        dX = [
            _missing_gradient(ops, x, path) if grad is None else grad
            for x, grad, path in zip(inputs, grads, call.structure.paths(), strict=False)
        ]
        of_weights = zip(names, grads[len(inputs) :], strict=True)
        reached = {name: grad for name, grad in of_weights if grad is not None}
        node._note_frozen(reached)
        for name, grad in reached.items():
            node.inc_grad(name, grad)
        return call.structure.unflatten(dX) if inputs else []

    return Y, backprop


def _missing_gradient(ops: Any, x: Any, path: tuple[Any, ...]) -> Any:
    """Thinc's combinators expect an array even for integers."""
    if path and path[-1] in _compat.LAYOUT_FIELDS and not is_differentiable(x.dtype):
        return x  # The gradient of a Ragged or a Padded has the same lengths.
    return ops.xp.zeros_like(x) if isinstance(x, ops.xp.ndarray) else None
