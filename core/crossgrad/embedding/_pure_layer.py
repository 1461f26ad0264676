"""A ready-made layer for an eager host that passes the weights in each call."""

from __future__ import annotations

import abc
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._kernel.arrays import NDArray, Portable
from .._kernel.contract import Wanted
from .._kernel.convert import numpy_copies
from .._kernel.errors import ArgumentError, ArgumentTypeError, ShapeError, suggest, type_name
from .._kernel.tree import Structure, is_array
from .._models.model import Model
from ._call import Gradients
from ._eager_call import EagerCall
from ._guest import Guest
from ._site import Site

# The optimizer owns the weights, so what a guest writes to one is kept in the state, as an offset from it.
_OFFSET = ":offset"


class PureLayer(abc.ABC):
    """A guest as a pure function of its weights and state. Supply `apply`.

    Calls never change the model. `f.params, f.state = params, state` writes trained values back.
    With `add_losses=False`, each call gives `(output, losses)` in place of `output`.

    Args:
        guest: What the `embed` hook was given.
    """

    def __init__(self, guest: Guest) -> None:
        guest.specs()  # raises for a lazy model
        guest.require_separate_weights()
        self.guest = guest

    @abc.abstractmethod
    def apply(self, call: EagerCall) -> Sequence[Any]:
        """Return the results of `call.forward` on `call.operands`, with `call.backward` as their gradient."""

    def unpack(self, value: Any) -> Any:
        """Return a value with plain containers, if the host traces a whole tuple or dict as one object."""
        return value

    @property
    def model(self) -> Model:
        """The embedded model."""
        return self.guest.model

    @property
    def params(self) -> dict[str, Any]:
        """A copy of the model's weights, keyed as in `get_params()`."""
        return _adopted(self.guest, self.model.get_params())

    @params.setter
    def params(self, values: Mapping[str, Any]) -> None:
        self._assign(values)

    @property
    def state(self) -> dict[str, Any]:
        """A copy of the model's state, keyed as in `get_state()`. Assign to it after `params`."""
        return _adopted(self.guest, self.model.get_state())

    @state.setter
    def state(self, values: Mapping[str, Any]) -> None:
        self._assign(values)

    @property
    def trainable(self) -> dict[str, bool]:
        """Whether each of `params` is to be trained: it is not frozen in the model now."""
        frozen = self.guest.frozen
        return {name: name not in frozen for name in self.guest.specs()[0]}

    def __call__(self, params: Mapping[str, Any], /, *args: Any, **kwargs: Any) -> Any:
        """Return the output in inference mode. `params` may hold state too; what it lacks is the model's."""
        call = self._new_call([params], args, kwargs, seed=None)
        return call.nest(self.apply(call))

    def train(
        self, params: Mapping[str, Any], state: Mapping[str, Any], seed: int, /, *args: Any, **kwargs: Any
    ) -> tuple[Any, dict[str, Any]]:
        """Return the output in training mode and the new state. `seed` decides the random draws."""
        if not isinstance(seed, int | np.integer):
            raise ArgumentTypeError(
                f"f.train(params, state, seed, *args) needs an integer seed, not a {type_name(seed)}"
            )
        call = self._new_call([params, state], args, kwargs, seed=int(seed))
        return call.nest(self.apply(call)), _adopted(self.guest, call.new_state)

    def _new_call(
        self, parts: Sequence[Any], args: Sequence[Any], kwargs: Mapping[str, Any], seed: int | None
    ) -> _PureEagerCall:
        variables = self._complete(parts)
        args, kwargs = self.unpack((args, kwargs))
        return _PureEagerCall(self.guest, args, kwargs, variables, train=seed is not None, seed=seed)

    def _complete(self, parts: Sequence[Any]) -> dict[str, Any]:
        """Return every weight and state variable, and any offsets."""
        weights, state = self.guest.specs()
        given: dict[str, Any] = {}
        for part in map(self.unpack, parts):
            if not isinstance(part, Mapping) or not all(map(is_array, part.values())):
                raise ArgumentTypeError(
                    f"the weights and the state must be flat dicts of arrays, and this {type_name(part)} is "
                    "not. Call f(f.params, X), or f.train(f.params, f.state, seed, X)."
                )
            if twice := weights.keys() & given.keys() & part.keys():
                raise ArgumentError(
                    f"the weight {min(twice)!r} is in both `params` and `state`, and only one of the two "
                    "could be used and get a gradient. Leave it out of `state`."
                )
            given.update(part)
        specs = weights | state | {name + _OFFSET: spec for name, spec in weights.items()}
        for name, value in given.items():
            if name not in specs:
                raise ArgumentError(f"the model has no weight called {name!r}.{suggest(name, specs)}")
            if tuple(value.shape) != specs[name].shape:
                raise ShapeError(
                    f"{name!r} has shape {specs[name].shape}, and the value given for it has {value.shape}"
                )
        if not weights.keys() <= given.keys():
            given = self.params | given
        return given if state.keys() <= given.keys() else self.state | given

    def _assign(self, values: Mapping[str, Any]) -> None:
        """Write to the model. Each offset is added to its weight, which then gets its constraint."""
        given, offsets = _split_offsets(values) if isinstance(values, Mapping) else (values, {})
        if offsets:
            weights = self.model.get_params() | numpy_copies(given)
            given = weights | {name: weights[name] + offset for name, offset in numpy_copies(offsets).items()}
        self.model.set_params(given)
        self.guest.constrain(offsets)


class _PureEagerCall(EagerCall):
    """A call on copies of the variables that it is given. Its operands end with those, and their offsets."""

    new_state: dict[str, NDArray]

    def _run(
        self, operands: Sequence[Any], wanted: Wanted | None, *, record: bool
    ) -> tuple[Sequence[Portable], Structure]:
        guest = self.guest
        weights, state = guest.specs()
        specs = weights | state
        # They are copied because an optimizer may write to its arrays before a replay.
        copies = numpy_copies(dict(zip(self.names, operands[self.input_count :], strict=True)))
        given, offsets = _split_offsets(copies)
        used = given | {name: given[name] + offset for name, offset in offsets.items()}
        self._values = {name: np.asarray(used[name], spec.dtype) for name, spec in specs.items()}

        # A constraint follows an optimizer's step, and a weight has no offset until training has begun.
        with_constraint = set(guest.constrained) - guest.frozen
        site = self._site = Site(guest, (), self.structure, self.train, restore=True)
        site.wanted, site.constrained = wanted, sorted(with_constraint.intersection(offsets))
        self._token, outputs, written = site.forward(self._inputs, self._values, self._fixed_seed())

        offsets = {name: np.zeros_like(given[name]) for name in sorted(with_constraint)} | offsets
        offsets |= {name: _difference(written[name], given[name]) for name in weights if name in written}
        self.new_state = {name: written[name] for name in state if name in written}
        self.new_state |= {name + _OFFSET: offset for name, offset in offsets.items()}
        return outputs, site.output_structure

    def _fixed_seed(self) -> int | None:
        assert not callable(self._seed)
        return self._seed

    def _gradients(self, grads: Sequence[Any]) -> Gradients:
        return self._site.backward(self._token, grads, self._inputs, self._values, self._fixed_seed())


def _adopted(guest: Guest, arrays: Mapping[str, NDArray]) -> dict[str, Any]:
    return dict(zip(arrays, guest.adopt(list(arrays.values()), None), strict=True))


def _split_offsets(values: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the variables among the values, and the offsets under their weights' names."""
    offsets = {name.removesuffix(_OFFSET): value for name, value in values.items() if name.endswith(_OFFSET)}
    return {name: value for name, value in values.items() if not name.endswith(_OFFSET)}, offsets


def _difference(written: NDArray, weight: NDArray) -> NDArray:
    """Return an offset in at least 32 bits. An infinite element that stays, as in a mask, gives zero."""
    dtype = np.promote_types(weight.dtype, np.float32)
    return np.subtract(
        written, weight, out=np.zeros(weight.shape, dtype), where=written != weight, dtype=dtype
    )
