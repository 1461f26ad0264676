"""A wrapped Keras layer, and the hooks that read, write, move and copy it."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras

from crossgrad import StateError
from crossgrad.keras_support import (
    Copier,
    forget_compiled_functions,
    has_been_called,
    outside_callers_scopes,
)
from crossgrad.plugin import Compile, Handle, Placement, Variables, device_of, export, hookimpl, to_numpy

from ._arrays import on_device
from ._backend import backend
from ._compat import assign_now, state_of, storage_of
from ._parts import Parts
from ._seeds import current_seeds


class KerasHandle(Handle):
    """A Keras layer or model. Its variables are the only copy of its weights.

    Attributes:
        generator: Stands in for Keras's global seed generator while the model runs.
        seeds: The source of seeds that the generators were last set from. `cg.seed` makes a new one.
        functions: The model as functions in the hands of the back end's plugin. See `_passes`.
        stand_in: An empty function there, through which the back end's own generator is reached.
        draws_natively: Whether passes leave their draws to the back end's plugin, which has fixed them.
        built_modes: The values of `train` with which a call has built the layers that it uses.
        idle_device: Where the model computes if no variable decides that.
    """

    def __init__(self, native: keras.Layer, compile: Compile) -> None:
        super().__init__(native)
        self.compile = compile
        self.seeds = current_seeds()
        with outside_callers_scopes(keras, None), backend().eagerly():
            self.generator = keras.random.SeedGenerator(self.seeds.randrange(2**31), name="crossgrad")
        self.functions: dict[bool, Any] = {}
        self.stand_in: Handle | None = None
        self.draws_natively = False
        self.built_modes: set[bool] = set()
        self.idle_device = "cpu"
        self._parts = Parts(native)

    def parts(self) -> Parts:
        if not self._parts.is_current():
            self._parts = Parts(self.native)
        return self._parts

    def generators(self) -> dict[str, keras.random.SeedGenerator]:
        """Return the seed generators, by their names in a checkpoint."""
        return {"global": self.generator} | self.parts().generators

    def variables(self) -> Variables:
        parts = self.parts()
        # A layer that is still unbuilt after a call is unused.
        has_run = bool(self.built_modes) or (self.native.built and has_been_called(self.native))
        return Variables(
            params=storages(parts.params),
            state=storages(parts.state),
            frozen=parts.frozen.keys(),
            owners=parts.params,
            aliases=parts.aliases,
            built=parts.is_built or has_run,
        )

    def device(self) -> str:
        first = next(iter(self.parts().found.values()), None)
        return self.idle_device if first is None else device_of(export([first])[0])

    def write(self, values: Mapping[str, Any], *, in_place: bool) -> dict[str, Any]:
        """Give variables other values. Unless they are written in place, return the arrays that they used."""
        parts, before = self.parts(), {}
        # A Normalization computes with tensors derived from its variables, so they must be derived again.
        # That costs a new trace, so it is done only if the values differ.
        normalizations = [
            each for each in parts.layers.values() if isinstance(each, keras.layers.Normalization)
        ]
        statistics = list(map(_bytes_of_weights, normalizations))
        for name, value in values.items():
            if in_place:
                assign_now(parts.found[name], value)
            else:
                before[name] = backend().swap(parts.found[name], value)
        for layer, old in zip(normalizations, statistics, strict=True):
            if _bytes_of_weights(layer) != old:
                with self.running():
                    layer.finalize_state()
        return before

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Run Keras's code on the model's real values, whatever the caller is in the middle of."""
        with (
            outside_callers_scopes(keras, self.generator),
            backend().on_device(self.device()),
            backend().eagerly(),
        ):
            yield

    def note_new_storage(self) -> None:
        """Drop our traces and Keras's own, since they hold arrays or shapes that have been replaced."""
        forget_compiled_functions(keras, self.parts().layers.values())
        self.functions.clear()


def storages(variables: Mapping[Any, keras.Variable]) -> dict[Any, Any]:
    arrays = {name: storage_of(variable) for name, variable in variables.items()}
    if any(array is None for array in arrays.values()):
        raise StateError(
            "Keras has taken the model's weights out of it, as it does on JAX while its own fit, evaluate or "
            "predict runs. Use the model after that call, or in a callback's on_epoch_end."
        )
    return arrays


def _bytes_of_weights(layer: keras.Layer) -> list[bytes]:
    return [to_numpy(weight).tobytes() for weight in layer.weights]


@hookimpl
def adapt(native: Any, params: Any, compile: Compile) -> KerasHandle | None:
    return KerasHandle(native, compile) if isinstance(native, keras.Layer) and params is None else None


@hookimpl
def get_variables(handle: KerasHandle) -> Variables:
    return handle.variables()


@hookimpl
def get_placement(handle: KerasHandle) -> Placement:
    return Placement(handle.device(), handle.parts().dtypes)


@hookimpl
def set_variables(handle: KerasHandle, values: Mapping[str, Any]) -> bool:
    handle.write(values, in_place=True)
    return True


@hookimpl
def swap_variables(handle: KerasHandle, values: Mapping[str, Any]) -> dict[str, Any]:
    return handle.write(values, in_place=False)


@hookimpl
def constrain(handle: KerasHandle, names: Sequence[str]) -> dict[str, Any]:
    weights = handle.parts().params
    constrained = {name: weights[name] for name in names if weights[name].constraint is not None}
    if not constrained:
        return {}
    with handle.running():
        return {
            name: keras.ops.cast(weight.constraint(weight), weight.dtype)
            for name, weight in constrained.items()
        }


@hookimpl
def to_device(handle: KerasHandle, device: str) -> bool:
    variables = [*handle.parts().found.values(), *map(state_of, handle.generators().values())]
    if device != handle.device():
        moved = [on_device(variable, device) for variable in variables]
        for variable, value in zip(variables, moved, strict=True):
            backend().swap(variable, value)
        handle.note_new_storage()
    handle.idle_device = device
    return True


@hookimpl
def copy(handle: KerasHandle, memo: dict[int, Any]) -> KerasHandle:
    with handle.running():
        native, generator = Copier(keras, memo).copy((handle.native, handle.generator))
    copied = KerasHandle(native, handle.compile)
    copied.generator, copied.seeds = generator, handle.seeds
    copied.built_modes, copied.idle_device = set(handle.built_modes), handle.idle_device
    return copied
