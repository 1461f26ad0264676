"""A guest as a Keras layer."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import keras
import tensorflow as tf

from crossgrad import Model, NotSupportedError, keras_support
from crossgrad.embedding import Guest
from crossgrad.plugin import NDArray

from .._compat.hosting import ObservedLayer, in_xla
from .._compat.keras2 import refuse_as_host
from .._compat.randomness import state_of
from .call import GuestCall
from .nesting import as_tensor
from .randomness import make_generator
from .weights import GuestState, VariableStore, cannot_export, make_variables


@keras.saving.register_keras_serializable("crossgrad")
class Embedded(ObservedLayer):
    """A crossgrad model whose weights and state are this layer's weights.

    Args:
        guest: The guest.
        name: The layer's name.
        trainable: As for any layer.
        order: The order of the weights, if it must be that of a saved optimizer's state.

    Attributes:
        seed_generator: Gives a seed to each training call in which a guest of another framework draws.
    """

    def __init__(
        self, guest: Guest, name: str | None = None, trainable: bool = True, *, order: Sequence[str] = ()
    ) -> None:
        super().__init__(name=name, autocast=False)
        self.supports_jit = False
        self._guest = guest
        self._is_in_functional_model = False
        self._has_trained = False
        with tf.init_scope(), keras.name_scope(self.name):
            variables, state_names = make_variables(guest, order)
            self.seed_generator = make_generator()
        self._n_weights = len(variables) - len(state_names)
        self.embedded = dict(variables)
        named = variables | _under_former_names(guest, variables)
        self.add_to_checkpoints({f"embedded.{key}": variable for key, variable in named.items()})
        guest.link(self, VariableStore(), variables)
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

    def take_first_training_call(self) -> bool:
        """Return True only the first time."""
        is_first = not self._has_trained
        if is_first:
            self._has_trained = True
        return is_first

    # Copying, saving and loading

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self._guest, self.name, self.trainable, state_of(self.seed_generator).numpy())

    def get_config(self) -> dict[str, Any]:
        return keras_support.layer_config(keras, self, self._guest)

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "Embedded":
        guest = keras_support.guest_for_config(keras, config, "tensorflow", Embedded)
        return cls(guest, config["name"], config["trainable"], order=config["order"])

    def refuse_export(self) -> NoReturn:
        raise cannot_export(self._guest)

    def sync_guest(self) -> None:
        if tf.executing_eagerly():
            self._guest.sync()

    def after_copying(self) -> None:
        self._guest.link(self, VariableStore(), self.embedded)

    def optional_checkpoint_state(self) -> tf.Variable:
        return state_of(self.seed_generator)

    def save_own_variables(self, store: Any) -> None:
        self._guest.sync()
        keras_support.save_variables(self.embedded, store)

    def load_own_variables(self, store: Any) -> None:
        # An earlier write to the native model is taken in now. Found later, it would undo the load.
        self._guest.sync()
        keras_support.load_guests_variables(self._guest, self.embedded, store)

    # Calling

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def call(self, inputs: Any, *args: Any, training: bool | None = None, **kwargs: Any) -> Any:
        refuse_as_host(self, inputs)
        if in_xla():
            raise NotSupportedError(
                f"{self._guest.name!r} is embedded, and runs in Python, so XLA cannot compile it. "
                "Pass jit_compile=False to compile() or to tf.function, or use cg.translate."
            )
        arrays, structure = self._guest.flatten((inputs, *args), kwargs)
        tensors = list(map(as_tensor, arrays))
        state = list(self.embedded)[self._n_weights :]
        # As in Keras's own batch norm, a frozen layer keeps its statistics and uses them.
        train = bool(training) and (self.trainable or not state)
        moved = state if train else []
        call = GuestCall(self, self._guest, tensors, structure, train=train, moved=moved)
        outputs, output_structure, new_state = call.run()
        if moved:
            assigned = [
                _assign(self.embedded[key], value) for key, value in zip(moved, new_state, strict=True)
            ]
            with tf.control_dependencies(assigned):
                outputs = [tf.identity(y) for y in outputs]
        output = output_structure.unflatten(outputs)
        if not self._guest.add_losses:
            output, losses = output
            for loss in losses:
                self.add_loss(loss)
        return keras_support.plain(output) if self._is_in_functional_model else output

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        self._is_in_functional_model = True
        # A layer's own method would use `compute_output_shape`, which knows no dtypes.
        return keras.Operation.compute_output_spec(self, *args, **kwargs)

    def compute_output_shape(self, input_shape: Any) -> Any:
        """The inputs' dtypes are not given, so they are taken to be floats, or else integers such as ids."""

        if isinstance(input_shape, tf.TensorShape):
            input_shape = tuple(input_shape)
        was_in_model = self._is_in_functional_model
        try:
            return keras_support.output_shape(
                keras, self.compute_output_spec, input_shape, self.compute_dtype
            )
        finally:
            self._is_in_functional_model = was_in_model


def _under_former_names(guest: Guest, variables: Mapping[str, keras.Variable]) -> dict[str, Any]:
    """`tf.train.Checkpoint` skips a name that it does not find, so the first release's are kept too."""
    former = guest.former_variables()
    if former is None:
        return {}
    renamed = {old: variables[name] for old, name in former.names.items() if name and old not in variables}
    return renamed | {old: each for old, each in former.unlisted.items() if isinstance(each, tf.Variable)}


def _unpickle(guest: Guest, name: str, trainable: bool, generator_state: NDArray) -> Embedded:
    layer = Embedded(guest, name, trainable)
    state_of(layer.seed_generator).assign(generator_state)
    return layer


def _assign(variable: GuestState, value: Any) -> tf.Tensor:
    """Assign, and return a tensor that later operations can wait for."""
    variable.assign_from_pass(value)
    return tf.convert_to_tensor(variable.value)
