"""A wrapped layer, module or function, and what is cached for it."""

import contextvars
import math
import weakref
from typing import Any

import keras
import tensorflow as tf

from crossgrad.keras_support import forget_compiled_functions, has_been_called
from crossgrad.plugin import (
    BoundedCache,
    Compile,
    FunctionParams,
    Handle,
    Placement,
    PythonParts,
    Requests,
    TraceGuard,
    Variables,
)

from .._arrays import is_differentiable, to_numpy_dtype
from .._compat import keras2, loaded
from .._compat.copying import deep_copy
from .._compat.devices import device_name, tf_device
from .._compat.randomness import state_of
from .._compat.variables import storage_of
from .generator import new_generator
from .parts import Parts, is_layer, is_loaded
from .reach import REACH
from .saved_draws import Redrawing, SeededDraws
from .saved_model import MODE_NAMES, SavedCall
from .stateful import StatefulFunction

MAX_CACHED_TRACES = 32
# Set in a thread that TensorFlow's own threads may be waiting for. A graph would then wait for them in turn.
must_run_eagerly = contextvars.ContextVar("must_run_eagerly", default=False)


def _make_variable(tensor: tf.Tensor) -> tf.Variable:
    with tf.device(tensor.device):
        return tf.Variable(tensor, trainable=is_differentiable(tensor))


def _mode_positions(native: Any) -> dict[str, float]:
    """Return the parameters that take the mode, each with how many arguments come before it.

    That is infinite if it can only be passed by keyword.
    """
    if is_layer(native):
        # Every Keras layer accepts it, and hands it on to its sublayers.
        return {"training": Requests(native.call).positions.get("training", math.inf)}
    positions = Requests(native.__call__ if isinstance(native, tf.Module) else native).positions
    return {name: positions[name] for name in MODE_NAMES if name in positions}


def _has_run_natively(native: Any) -> bool:
    return is_layer(native) and native.built and has_been_called(native)


class TensorFlowHandle(Handle):
    """A wrapped layer, module or function.

    Attributes:
        traces_passes: False with `compile=False`, and once tracing has failed.
        traces: The traced passes, keyed by everything that they take as constant.
        derivatives: The same for higher derivatives, with a flag for those that have no trace.
        guard: Watches the Python values that those traces take as constants.
        eager_modes: The values of `train` with which an eager pass has built the layers that it uses.
        fingerprint: What that key has besides Python values: the variables, and which are trained.
        generator: Stands in for Keras's global seed generator while the model runs.
        awaits_seed: Whether `cg.seed` has been called since the model's generators were last set.
        hides_draws: Whether a trace has random operations with a state that cannot be read.
        device_without_variables: Where the model computes if no variable decides that.
        has_run: Whether a forward pass has succeeded, which builds whatever is lazy.
        saved_call: Calls the native object, if that is a loaded SavedModel or one of its functions.
        stateful: Calls it, if it is a function with state.
        redrawing: Controls the random draws of any SavedModel that it holds.
        swapped_in: The tensor that `swap_variables` last gave each variable.
    """

    def __init__(self, native: Any, params: Any, compile: Compile, seed: int, state: Any = None) -> None:
        self.function_params = None
        if params is not None:
            kinds = (tf.Variable, keras.Variable)
            self.function_params = FunctionParams(
                params, "tensorflow", _make_variable, kinds, allow_empty=state is not None
            )
        super().__init__(native, self.function_params and self.function_params.tree())
        self.stateful = None
        if state is not None:
            weight_names = self.function_params.arrays if self.function_params else ()
            self.stateful = StatefulFunction(native, state, weight_names)
            self.function_state = self.stateful.state.tree()
        self.saved_call = SavedCall(native) if is_loaded(native) and params is None else None
        self.compile = compile
        self.traces_passes = compile is not False
        self.mode_positions = _mode_positions(self.saved_call.function if self.saved_call else native)
        self.traces: BoundedCache[Any, Any] = BoundedCache(MAX_CACHED_TRACES)
        self.derivatives: BoundedCache[Any, Any] = BoundedCache(2 * MAX_CACHED_TRACES)
        self.guard = TraceGuard(REACH, self._python_parts, insists=compile is True)
        self.eager_modes: set[bool] = set()
        self.generator = new_generator(seed)
        self.redrawing: Redrawing = SeededDraws(self.generator)
        self.awaits_seed = False
        self.hides_draws = False
        self.has_run = False
        self.swapped_in: dict[str, weakref.ref[tf.Tensor]] = {}
        self.has_warned_of_strays = self.has_warned_of_masks = False
        self.device_without_variables = "cpu"
        self.refresh()

    @property
    def may_run_graphs(self) -> bool:
        return self.traces_passes and not must_run_eagerly.get()

    def copy(self, memo: dict[int, Any], *, shares_saved_models: bool = False) -> "TensorFlowHandle":
        """A SavedModel is slow to copy and has no Python state, so a copy that never runs may share it."""
        members = [each for saved in self.parts().saved_models for each in saved.members]
        if members := [each for each in members if id(each) not in memo]:
            with tf.device(tf_device(self.placement().device)):
                copies = members if shares_saved_models else loaded.copies_of(members)
            memo.update(zip(map(id, members), copies, strict=True))
        with tf.init_scope():
            native, params, state = deep_copy((self.native, self.params, self.function_state), memo)
            copied = TensorFlowHandle(native, params, self.compile, seed=0, state=state)
            state_of(copied.generator).assign(state_of(self.generator))
        copied.traces_passes = self.traces_passes
        copied.has_run = self.has_run
        copied.device_without_variables = self.device_without_variables
        copied.refresh()
        return copied

    def refresh(self) -> None:
        """Read the model again."""
        weights = self.function_params.arrays if self.function_params else {}
        parts = Parts(self.native, weights, self.stateful.state.arrays if self.stateful else {})
        self._parts: Parts = parts
        self.why_no_mixed_precision = parts.why_no_mixed_precision()
        # Traces keep their variables alive, so these ids are not reused while they are in a key.
        resources = tuple(id(storage.handle) for storage in parts.storages())
        self.fingerprint = frozenset([*parts.settings.items(), tuple(parts.trained), resources])
        self._placement = self._find_placement(parts.variables)

    def _python_parts(self) -> PythonParts:
        return PythonParts({"self": self.native, "params": self.params})

    def _find_placement(self, variables: Variables) -> Placement:
        weights = list(map(storage_of, variables.params.values()))
        storages = weights or list(map(storage_of, variables.state.values()))
        device = device_name(storages[0].device) if storages else self.device_without_variables
        dtypes = dict.fromkeys(to_numpy_dtype(weight.dtype) for weight in weights if weight.dtype.is_floating)
        unpacks = self.saved_call.unpacks_inputs if self.saved_call else not is_layer(self.native)
        return Placement(device, tuple(dtypes), unpacks_inputs=unpacks)

    def forget_traces(self) -> None:
        self.traces.clear()
        self.derivatives.clear()
        self.refresh()

    def note_new_storage(self) -> None:
        """Drop our traces and Keras's own, since they hold variables that have been replaced."""
        forget_compiled_functions(keras, self.parts().layers.values())
        for layer in self.parts().keras2_layers:
            keras2.forget_compiled_functions(layer)
        self.redrawing = SeededDraws(self.generator)
        self.forget_traces()

    def storages(self) -> list[tf.Variable]:
        return [*self.parts().storages(), state_of(self.generator)]

    def parts(self) -> Parts:
        if not self._parts.is_current():
            self.refresh()
        return self._parts

    def variables(self) -> Variables:
        self.parts()
        return self.last_variables()

    def last_variables(self) -> Variables:
        """Return the variables as `parts` last found them, without looking at the model again."""
        variables = self._parts.variables
        if not variables.built and (self.has_run or _has_run_natively(self.native)):
            return variables._replace(built=True)  # a layer that is still unbuilt after a call is unused
        return variables

    def placement(self) -> Placement:
        if not self._placement.dtypes:
            self.parts()  # a lazy model may have got its weights since
        return self._placement
