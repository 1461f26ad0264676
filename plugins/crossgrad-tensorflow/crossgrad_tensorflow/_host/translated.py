"""A translated model as a Keras layer."""

import math
from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from crossgrad import NotSupportedError
from crossgrad.graph import Blueprint, Program, Runner
from crossgrad.keras_support import load_variables, plain, save_variables, variable_name
from crossgrad.plugin import NDArray, Spec, convert, is_float, map_arrays, numpy_dtype, to_numpy

from .. import _table
from .._compat.hosting import HostLayer, in_recompute_grad
from .._compat.keras2 import refuse_as_host
from .._compat.randomness import state_of
from .mixed_precision import mixed_table
from .nesting import as_tensor
from .randomness import make_generator, next_key


@keras.saving.register_keras_serializable("crossgrad")
class Translated(HostLayer):
    """A model made of TensorFlow's own operations, whose weights and state are this layer's weights.

    Under a mixed-precision policy, its products and its outputs are in the policy's compute dtype.

    Attributes:
        seed_generator: Gives a seed to each call that draws.
    """

    def __init__(
        self,
        program: Program,
        params: dict[str, tf.Tensor],
        state: dict[str, tf.Tensor],
        name: str | None = None,
        dtype: str | None = None,
    ) -> None:
        super().__init__(name=name, dtype=dtype, autocast=False)
        self._is_in_functional_model = False
        with tf.init_scope(), keras.name_scope(self.name):
            variables = {key: _weight(key, value, key not in program.frozen) for key, value in params.items()}
            self.embedded = variables | {key: _state(key, value) for key, value in state.items()}
            self.seed_generator = make_generator()
            self._parts = _Parts(program, list(state))
        self.add_to_checkpoints({f"embedded.{key}": variable for key, variable in self.embedded.items()})
        self.built = True

    @property
    def named_variables(self) -> dict[str, keras.Variable]:
        """The Keras variable for each of the model's names. `embedded` is another name for it."""
        return self.embedded

    # Copying, saving and loading

    def __reduce__(self) -> tuple[Any, ...]:
        params = {key: to_numpy(variable) for key, variable in self.embedded.items()}
        state = {key: params.pop(key) for key in self._parts.state_names}
        trained = {key for key, variable in self.embedded.items() if variable.trainable}
        arguments = self._parts.program, params, state, self.name, self.dtype_policy.name
        return _unpickle, (arguments, self.trainable, trained, state_of(self.seed_generator).numpy())

    def get_config(self) -> dict[str, Any]:
        specs = {key: Spec(tuple(each.shape), numpy_dtype(each.dtype)) for key, each in self.embedded.items()}
        state = {key: specs.pop(key) for key in self._parts.state_names}
        return {
            "name": self.name,
            "trainable": self.trainable,
            "dtype": self.dtype_policy.name,
            "trained": [key for key, variable in self.embedded.items() if variable.trainable],
            # As one string, in which Keras looks for no objects to build.
            "program": Blueprint(self._parts.program, specs, state).to_json(),
            # Keras prints the config if it does not know this class, which is when the advice is needed.
            "how_to_load": "Call crossgrad_tensorflow.register_layers() before keras.models.load_model.",
        }

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "Translated":
        program, params, state = Blueprint.from_json(config["program"])
        layer = cls(program, _unloaded(params), _unloaded(state), config["name"], config["dtype"])
        _set_trainable(layer, config["trainable"], set(config["trained"]))
        return layer

    def save_own_variables(self, store: Any) -> None:
        save_variables(self.embedded, store)

    def load_own_variables(self, store: Any) -> None:
        load_variables(self._parts.program.name, self.embedded, store)

    def optional_checkpoint_state(self) -> tf.Variable:
        return state_of(self.seed_generator)

    # Calling

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def call(self, inputs: Any, *args: Any, training: bool | None = None, **kwargs: Any) -> Any:
        refuse_as_host(self, inputs)
        parts = self._parts
        narrow = self.compute_dtype if self.compute_dtype != self.variable_dtype else None
        runner, constants = parts.prepared(narrow)
        # As in Keras's own batch norm, a frozen layer keeps its statistics and uses them.
        train = bool(training) and (self.trainable or not parts.state_names)
        variables = {key: tf.convert_to_tensor(variable.value) for key, variable in self.embedded.items()}
        key = self._take_key() if runner.draws_in(train=train) else None
        output, new_state = runner(
            (inputs, *args), kwargs, variables, constants, train=train, convert=as_tensor, key=key
        )
        for name, value in new_state.items():
            self.embedded[name].assign(value)
        if narrow is not None:
            output = map_arrays(lambda y: tf.cast(y, narrow) if y.dtype == tf.float32 else y, output)
        return plain(output) if self._is_in_functional_model else output

    def _take_key(self) -> tf.Tensor:
        if in_recompute_grad():
            raise NotSupportedError(
                f"the translated {self._parts.program.name!r} draws random numbers, and tf.recompute_grad "
                "does not restore any generator, so the gradient would be that of other draws. Call the "
                "layer outside the recomputed function, or turn its dropout off."
            )
        key = tf.cast(next_key(self.seed_generator), tf.int64)
        self.seed_generator.next()
        return key

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        self._is_in_functional_model = True
        # A layer's own method would use `compute_output_shape`, which knows no dtypes.
        return keras.Operation.compute_output_spec(self, *args, **kwargs)

    def compute_output_shape(self, input_shape: Any) -> Any:
        """The inputs' dtypes are not given, so they are taken from the first sample."""
        first = self._parts.program.variants[0]
        specs = first.arguments.unflatten([x.dtype.name for x in first.graph.body.inputs])
        shapes = tuple(input_shape) if isinstance(input_shape, tf.TensorShape) else input_shape
        inputs = keras.tree.map_structure_up_to(
            specs, lambda dtype, shape: keras.KerasTensor(shape, dtype), specs, shapes
        )
        outputs = keras.Operation.compute_output_spec(self, inputs)
        return keras.tree.map_structure(lambda y: y.shape, outputs)


class _Parts:
    """Holds what Keras must not see, since it would search it for variables and wrap its containers."""

    def __init__(self, program: Program, state_names: list[str]) -> None:
        self.program, self.state_names = program, state_names
        self._prepared: dict[str | None, tuple[Runner, list[tf.Tensor]]] = {}

    def prepared(self, narrow: str | None) -> tuple[Runner, list[tf.Tensor]]:
        """Return a runner that computes products in a narrower dtype, if one is given, and its constants."""
        if narrow not in self._prepared:
            with tf.init_scope():
                runner = Runner(self.program, _table if narrow is None else mixed_table(narrow))
                self._prepared[narrow] = runner, convert(runner.constants, "tensorflow", copy=True)
        return self._prepared[narrow]


def _weight(name: str, value: tf.Tensor, trainable: bool) -> keras.Variable:
    return keras.Variable(
        value, dtype=value.dtype.name, trainable=trainable, autocast=False, name=variable_name(name)
    )


def _state(name: str, value: tf.Tensor) -> keras.Variable:
    """Under a distribution strategy, replicas average their statistics, as in Keras's own batch norm."""
    aggregation = "mean" if value.dtype.is_floating else "only_first_replica"
    return keras.Variable(
        value,
        dtype=value.dtype.name,
        trainable=False,
        autocast=False,
        aggregation=aggregation,
        name=variable_name(name),
    )


def _unloaded(specs: Mapping[str, Spec]) -> dict[str, tf.Tensor]:
    """A translation has no initializers. NaN shows up values that were never loaded, and zeros would not."""
    return {
        key: tf.fill(shape, tf.cast(math.nan if is_float(dtype) else 0, dtype.name))
        for key, (shape, dtype) in specs.items()
    }


def _set_trainable(layer: Translated, is_trainable: bool, trained: set[str]) -> None:
    layer.trainable = is_trainable
    for key, variable in layer.embedded.items():
        variable.trainable = key in trained


def _unpickle(
    arguments: tuple[Any, ...], is_trainable: bool, trained: set[str], generator_state: NDArray
) -> Translated:
    program, params, state, name, policy = arguments
    layer = Translated(program, convert(params, "tensorflow"), convert(state, "tensorflow"), name, policy)
    _set_trainable(layer, is_trainable, trained)
    state_of(layer.seed_generator).assign(generator_state)
    return layer
