"""A guest as a Keras layer."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from crossgrad import Model, keras_support
from crossgrad.embedding import Guest, Spec
from crossgrad.plugin import NDArray, map_arrays, numpy_dtype, to_numpy

from .._backend import NAME, backend
from .._compat import (
    allow_any_positional_argument,
    in_stateless_scope,
    in_symbolic_scope,
    state_of,
    storage_of,
)
from .bridge import Bridge
from .seeds import make_generator


def _make_bridge(guest: Guest) -> Bridge:
    if NAME == "jax":
        from .jax import JaxBridge

        return JaxBridge(guest)
    from .torch import TorchBridge

    return TorchBridge(guest)


# The layer for TensorFlow has the same name and config, so a file opens on every back end.
@keras.saving.register_keras_serializable("crossgrad")
class Embedded(keras.Layer, keras_support.HostOfGuest):  # type: ignore[misc]
    """A crossgrad model whose weights and state are this layer's weights.

    Args:
        guest: The guest.
        name: The layer's name.
        trainable: As for any layer.
        order: The order of the weights, if it must be that of a saved optimizer's state.

    Attributes:
        seed_generator: On JAX, it gives a key to each training call. On torch it is None, and the guest's
            draws come from torch's generator, as those of Keras's `Dropout` do.
    """

    def __init__(
        self, guest: Guest, name: str | None = None, trainable: bool = True, *, order: Sequence[str] = ()
    ) -> None:
        super().__init__(name=name, autocast=False)
        allow_any_positional_argument(self)
        self.supports_jit = NAME == "jax"
        self._guest = guest
        self._is_in_functional_model = False
        with keras.name_scope(self.name), backend().eagerly():
            self._bridge = bridge = _make_bridge(guest)
            self.seed_generator = make_generator() if NAME == "jax" else None
        positions = {name: position for position, name in enumerate(order)}
        names = sorted(bridge.weights, key=lambda name: positions.get(name, len(positions)))
        self.embedded = {name: bridge.weights[name] for name in names} | bridge.state
        bridge.link(self)
        self.built = True
        if not trainable:
            self.trainable = False

    @property
    def model(self) -> Model:
        """The embedded model."""
        return self._guest.model

    @property
    def named_variables(self) -> dict[str, keras.Variable]:
        """The Keras variable for each of the model's names. `embedded` is another name for it."""
        return self.embedded

    # Keras reads a model's variables through these two, and a compiled step never runs `call` again. So this
    # is where a write to the native model is taken in.

    @property
    def variables(self) -> list[keras.Variable]:
        self.sync_guest()
        return super().variables + self._bridge.hidden_variables()

    @property
    def weights(self) -> list[keras.Variable]:
        self.sync_guest()
        return super().weights

    def sync_guest(self) -> None:
        is_in_fit = any(storage_of(variable) is None for variable in self.embedded.values())
        if not is_in_fit and not in_stateless_scope():
            self._bridge.guest.sync()

    # Copying, saving and loading

    def after_copying(self) -> None:
        self._bridge.link(self)

    def __reduce__(self) -> tuple[Any, ...]:
        generator = self.seed_generator
        generator_state = None if generator is None else np.array(to_numpy(state_of(generator)))
        return _unpickle, (self._guest, self.name, self.trainable, generator_state)

    def get_config(self) -> dict[str, Any]:
        return keras_support.layer_config(keras, self, self._guest)

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "Embedded":
        guest = keras_support.guest_for_config(keras, config, "keras", Embedded)
        return cls(guest, config["name"], config["trainable"], order=config["order"])

    def save_own_variables(self, store: Any) -> None:
        self.sync_guest()
        keras_support.save_variables(self.embedded, store)

    def load_own_variables(self, store: Any) -> None:
        # An earlier write to the native model is taken in now. Found later, it would undo the load.
        self.sync_guest()
        keras_support.load_variables(self._guest.name, self.embedded, store)

    # Calling

    def call(self, inputs: Any, *args: Any, training: bool | None = None, **kwargs: Any) -> Any:
        if in_symbolic_scope():
            return self._like_output((inputs, *args), kwargs, symbolic=False)
        if NAME == "jax":  # a torch module does this itself
            self.sync_guest()
        # As in Keras's own batch norm, a frozen layer keeps its statistics and uses them.
        train = bool(training) and (self.trainable or not self._bridge.state)
        output, losses = self._bridge.call(self, (inputs, *args), kwargs, train=train)
        for loss in losses:
            self.add_loss(loss)
        return keras_support.plain(output) if self._is_in_functional_model else output

    def compute_output_spec(
        self, inputs: Any, *args: Any, training: bool | None = None, **kwargs: Any
    ) -> Any:
        self._is_in_functional_model = True
        return self._like_output((inputs, *args), kwargs, symbolic=True)

    def compute_output_shape(self, input_shape: Any) -> Any:
        """The inputs' dtypes are not given, so they are taken to be floats, or else integers such as ids."""

        def compute_spec(inputs: Any) -> Any:
            return self._like_output((inputs,), {}, symbolic=True)

        return keras_support.output_shape(keras, compute_spec, input_shape, self.compute_dtype)

    def _like_output(self, args: Sequence[Any], kwargs: Mapping[str, Any], *, symbolic: bool) -> Any:
        """Return `KerasTensor`s or zeros like the output, without running the guest."""
        tensors: dict[int, Any] = {}

        def stand_in(value: Any) -> Any:
            if not isinstance(value, keras.KerasTensor):
                return value
            array = np.empty(0)
            tensors[id(array)] = value
            return array

        arrays, structure = self._guest.flatten(*keras.tree.map_structure(stand_in, (args, dict(kwargs))))
        arrays = [tensors.get(id(array), array) for array in arrays]
        specs = list(map(_spec_of, arrays))
        self._bridge.expect_calls(specs, structure)
        signature = self._bridge.guest.probe(specs, structure, train=False)
        # While it looks for shapes, Keras has one symbol for all the lengths that vary.
        varying = next((n for x in arrays for n in x.shape if not isinstance(n, int)), 1)

        def make(spec: Spec) -> Any:
            if symbolic:
                return keras.KerasTensor(spec.shape, spec.dtype.name)
            return keras.ops.zeros([varying if n is None else n for n in spec.shape], spec.dtype.name)

        # Only arrays tell which parts of the output a functional model can carry.
        placeholders = [np.array(position) for position in range(len(signature.outputs))]
        output = signature.structure.unflatten(placeholders)
        output = output if self._guest.add_losses else output[0]
        if symbolic or self._is_in_functional_model:
            output = keras_support.plain(output)
        return map_arrays(lambda position: make(signature.outputs[int(position)]), output)


def _spec_of(array: Any) -> Spec:
    shape = tuple(length if isinstance(length, int) else None for length in array.shape)
    return Spec(shape, numpy_dtype(keras.backend.standardize_dtype(array.dtype)))


def _unpickle(guest: Guest, name: str, trainable: bool, generator_state: NDArray | None) -> Embedded:
    layer = Embedded(guest, name, trainable)
    if layer.seed_generator is not None and generator_state is not None:
        state_of(layer.seed_generator).assign(generator_state)
    return layer
