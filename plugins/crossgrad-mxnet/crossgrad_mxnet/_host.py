"""A guest as a Gluon block."""

import functools
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import numpy as np

from crossgrad import Model
from crossgrad.embedding import EagerCall, Guest, Spec
from crossgrad.plugin import Portable, on_cpu, to_numpy

from ._arrays import device_name, dtype_of, paused
from ._compat import gluon
from ._compat.checked import mx
from ._compat.tape import record
from ._handle.base import MXNetHandle
from ._random import may_draw, take_seed

# Its `is_running` is true on MXNet's thread while that runs a guest's backward pass.
_backward_pass = threading.local()


def _with_axis(array: Portable) -> Portable:
    """Return a 0-d array with shape `(1,)`, since classic MXNet has no 0-d arrays."""
    return array if array.shape or mx.is_np_shape() else on_cpu(array).reshape(1)


def _scalar_shape() -> tuple[int, ...]:
    return () if mx.is_np_shape() else (1,)


def _without_axis(array: Any, shape: tuple[Any, ...]) -> Any:
    """Undo `_with_axis` for an array whose shape in the guest is `shape`."""
    return array if shape else to_numpy(array).reshape(())


def _wait_for_backward(parameters: Iterable["_Parameter"]) -> None:
    """`loss.backward()` returns before the guest's backward pass, which may move statistics, has run."""
    for parameter in parameters:
        for grad in parameter.list_grad() if parameter.grad_req != "null" else ():
            grad.wait_to_read()


class _Store:
    """How the core reads and writes the block's parameters."""

    def read(self, variables: Sequence["_Parameter"]) -> list[Any]:
        # A trained weight is ready only after the backward pass, which would then be waiting for itself.
        is_in_backward = getattr(_backward_pass, "is_running", False)
        return [
            None if is_in_backward and each.grad_req != "null" else self._value(each) for each in variables
        ]

    def _value(self, variable: "_Parameter") -> Any:
        _wait_for_backward([variable])
        return _without_axis(variable.list_data()[0], variable.guest_shape)

    def write(self, variable: "_Parameter", value: Any) -> None:
        with paused():
            for array in variable.list_data():
                value.as_nd_ndarray().reshape(array.shape).copyto(array)


class _Watcher:
    """What a block's parameters do around a trainer's step.

    It must not refer to the block, because the link to the guest ends when the block is collected.

    Attributes:
        unreached: The weights that got no gradient in the last backward pass.
    """

    unreached: frozenset[str] = frozenset()

    def __init__(self, guest: Guest) -> None:
        self.guest = guest
        self.is_exposed = guest.is_exposed
        self.errors: list[BaseException] = []

    def raise_errors(self) -> None:
        """Raise what went wrong in a backward pass, which runs on a thread of MXNet's."""
        if self.errors:
            error, self.errors = self.errors[0], []
            raise error

    def after_step(self, names: list[str]) -> None:
        """Bring new values to the native model, which users may read without asking crossgrad."""
        # Momentum or weight decay has moved a weight that was frozen in the guest alone.
        if self.unreached and (frozen := self.unreached & self.guest.frozen):
            self.guest.overwrite_host(frozen)
        if self.is_exposed or self.guest.must_follow_steps:
            self.guest.sync()
            self.guest.constrain(names)


class _WatchedUpdate:
    """A trainer's update that first raises the guests' errors, and afterwards passes the new values on."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.parameters: list[_Parameter] = []

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        _wait_for_backward(self.parameters)
        watchers = dict.fromkeys(parameter.watcher for parameter in self.parameters)
        for watcher in watchers:
            watcher.raise_errors()
        gluon.run_own_update(self.trainer, *args, **kwargs)
        for watcher in watchers:
            stepped = [
                each for each in self.parameters if each.watcher is watcher and each.grad_req != "null"
            ]
            watcher.after_step([each.guest_name for each in stepped])


class _Parameter(gluon.HookedParameter):
    """A parameter that starts with the guest's value."""

    def __init__(
        self, prefix: str, name: str, value: Any, shape: Any, trained: bool, watcher: _Watcher
    ) -> None:
        super().__init__(prefix + name, shape=value.shape, dtype=value.dtype, differentiable=trained)
        self.watcher = watcher
        self.guest_name, self.guest_shape = name, shape
        with mx.autograd.pause():
            self.start_from(value)

    def initialize(self, init: Any = None, ctx: Any = None, *args: Any, force_reinit: bool = False) -> None:
        if force_reinit:
            super().initialize(init, ctx, *args, force_reinit=True)
        elif ctx is not None:
            self.reset_ctx(ctx)

    def joined_trainer(self, trainer: Any) -> None:
        gluon.intercept_update(trainer, _WatchedUpdate(trainer)).parameters.append(self)

    def set_data(self, data: Any) -> None:
        super().set_data(data)
        if self.watcher.is_exposed:
            self.watcher.guest.take_assigned({self.guest_name: _Store().read([self])[0]})


class Embedded(gluon.HookedBlock):
    """A crossgrad model whose weights and state are this block's parameters."""

    _losses: tuple[Any, ...] = ()

    def __init__(self, guest: Guest) -> None:
        super().__init__()
        self._guest = guest
        self._watcher = _Watcher(guest)
        parameters = gluon.registered_parameters(self)
        held, frozen = guest.held(), guest.frozen
        params, state = guest.model.get_params(), guest.model.get_state()
        for name, value in (params | state).items():
            parameter = held.get(name)
            if parameter is None:
                (array,) = guest.adopt([_with_axis(value)], None)
                trained = name in params and name not in frozen
                parameter = _Parameter(self.prefix, name, array, value.shape, trained, self._watcher)
            parameters[name] = parameter
            self.params.update({parameter.name: parameter})
        guest.link(self, _Store(), parameters)

    def __getstate__(self) -> dict[str, Any]:
        self._guest.sync()  # the copy's link starts from two sides that agree
        return {key: value for key, value in vars(self).items() if key != "_losses"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = state
        for parameter in gluon.registered_parameters(self).values():
            if gluon.has_gradient_buffer(parameter):  # a copy of an array is not on the tape
                gluon.put_on_tape(parameter)
        self._guest.link(self, _Store(), gluon.registered_parameters(self))

    @property
    def model(self) -> Model:
        """The embedded model."""
        return self._guest.model

    @property
    def losses(self) -> list[Any]:
        """With `add_losses=False`, the guest's own losses in the last call, to add to the loss."""
        return list(self._losses)

    def __repr__(self) -> str:
        return f"Embedded({self.model!r})"

    def before_saving_or_loading(self) -> None:
        self._guest.sync()  # so that they see what was written to the native model

    def forward(self, *args: Any) -> Any:
        self._watcher.raise_errors()
        guest, train = self._guest, mx.autograd.is_training()
        parameters = gluon.registered_parameters(self)
        inputs = [x for x in guest.flatten(args, {})[0] if isinstance(x, mx.nd.NDArray)]
        context = inputs[0].context if inputs else mx.current_context()
        is_recording = mx.autograd.is_recording()
        trained = [name for name, p in parameters.items() if is_recording and p.grad_req != "null"]
        weights = {name: parameters[name].data(context) for name in trained}
        # A backward pass on MXNet's thread needs the lock. Waiting for one while holding it would deadlock,
        # so the waiting is done first.
        for array in (*inputs, *_Store().read(list(parameters.values()))):
            if isinstance(array, mx.nd.NDArray):
                array.wait_to_read()
        with guest.lock, mx.autograd.pause():
            seed = _seed_for(guest) if train else None
            call = _Call(guest, args, {}, weights, train=train, seed=seed, device=device_name(context))
            needs_gradient = [is_recording and isinstance(x, mx.nd.NDArray) for x in call.operands]
            outputs = call.forward(call.operands, needs_gradient)
        sources = [x for x, spec in zip(call.operands, call.specs, strict=True) if spec]
        if sources and outputs:
            record(sources, outputs, functools.partial(_backward, call, self._watcher))
        output = call.nest(outputs)
        if not guest.add_losses:
            output, losses = output
            self._losses = tuple(losses)
        return output


def _seed_for(guest: Guest) -> int | Callable[[], int] | None:
    """MXNet cannot show a seed without drawing it, so the core draws one only if the guest needs it."""
    own = [handle for handle in guest.handles if isinstance(handle, MXNetHandle)]
    if len(own) == len(guest.handles):
        return None
    # The core may run a pass twice to find that out, and MXNet's own draws could not be undone.
    return take_seed() if any(map(may_draw, own)) else take_seed


class _Call(EagerCall):
    def specs_of(self, operands: Sequence[Any]) -> list[Spec]:
        # The 0-d arrays of `ops` report the shape (), and are (1,) on the tape.
        return [Spec(x.shape or _scalar_shape(), dtype_of(x)) for x in operands]

    def adopt_outputs(self, outputs: Sequence[Portable]) -> list[Any]:
        return super().adopt_outputs(list(map(_with_axis, outputs)))


def _backward(call: _Call, watcher: _Watcher, grads: list[Any]) -> list[Any]:
    """Return the gradients of a call's operands that are on the tape.

    It must not refer to the block, whose `losses` keep it alive in a way that the collector cannot see.
    """
    _backward_pass.is_running = True
    try:
        with call.guest.lock:
            found = call.backward(grads)
    except BaseException as error:
        # MXNet cannot carry an exception to the caller of `backward`, which has long returned.
        watcher.errors.append(error)
        print("".join(traceback.format_exception_only(error)), end="", file=sys.stderr)
        nans = [np.full(cast(Any, spec.shape), np.nan, spec.dtype) for spec in call.specs if spec]
        return call.guest.adopt(nans, None)
    finally:
        _backward_pass.is_running = False
    of_weights = zip(call.names, found[call.input_count :], strict=True)
    watcher.unreached = frozenset(name for name, grad in of_weights if grad is None)
    return [grad for grad, spec in zip(found, call.specs, strict=True) if spec]
