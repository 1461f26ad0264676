"""The insides of Keras 2, which is the optional package `tf_keras`.

Nothing here imports it. One of its objects can exist only once the user has.
"""

import collections
import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import deepcopy
from types import FrameType
from typing import Any

import tensorflow as tf

from crossgrad import NotSupportedError
from crossgrad.plugin import private_api

from .lookup import private_attribute, require_attributes

# Attributes that are neither parts of a layer nor settings.
BOOKKEEPING = {
    "_auto_config", "_build_input_shape", "_called", "_captured_weight_regularizer", "_checkpoint",
    "_compiled_trainable_state", "_dropout_mask_cache", "_inbound_nodes_value", "_input_coordinates",
    "_input_layers", "_layer_call_argspecs", "_losses", "_metrics", "_nodes_by_depth",
    "_non_trainable_weights", "_obj_reference_counts_dict", "_outbound_nodes_value", "_output_coordinates",
    "_output_layers", "_output_mask_cache", "_output_shape_cache", "_output_tensor_cache", "_predict_counter",
    "_recurrent_dropout_mask_cache", "_saved_model_arg_spec", "_saved_model_inputs_spec",
    "_steps_per_execution", "_test_counter", "_train_counter", "_trainable_weights", "_updates", "built",
    "compiled_loss", "compiled_metrics", "history", "optimizer", "predict_function", "stop_training",
    "test_function", "train_function", "train_tf_function",
}  # fmt: skip

# These lead to sublayers, or have names that a layer's author may use too.
MAY_HOLD_SETTINGS = {"_self_tracked_trackables", "history", "optimizer"}

_COMPILED_FUNCTIONS = ("train_function", "test_function", "predict_function", "train_tf_function")
# The two ways to draw that matter here: through `tf.random`, whose state is hidden, and through a generator.
_HIDDEN, _VISIBLE = "legacy_stateful", "stateful"


def _module() -> Any:
    return sys.modules.get("tf_keras")


@functools.cache
def _api(name: str, purpose: str) -> Any:
    return private_api(_module(), f"tf_keras.src.{name}", purpose)


def _attribute(owner: Any, name: str, purpose: str) -> Any:
    return private_attribute(_module(), owner, name, purpose)


def _is_a(value: Any, dotted_class: str) -> bool:
    kind = _module()
    for name in dotted_class.split("."):
        kind = getattr(kind, name, None)
    return isinstance(kind, type) and issubclass(type(value), kind)


def is_layer(value: Any) -> bool:
    return _is_a(value, "layers.Layer")


def is_normalization(layer: Any) -> bool:
    return _is_a(layer, "layers.Normalization")


def is_legacy_optimizer(value: Any) -> bool:
    return _is_a(value, "optimizers.legacy.Optimizer")


def is_optimizer(value: Any) -> bool:
    return _is_a(value, "optimizers.Optimizer")


def is_loss_scaler(value: Any) -> bool:
    return _is_a(value, "mixed_precision.LossScaleOptimizer")


def is_built(optimizer: Any) -> bool:
    return getattr(optimizer, "_built", False)  # `build` adds the attribute


def is_sequential(layer: Any) -> bool:
    return _is_a(layer, "Sequential")


def graph_layers(layer: Any) -> list[Any]:
    """Return the layers of a Sequential or functional model in order, and none for any other layer."""
    return layer.layers if is_sequential(layer) or getattr(layer, "_is_graph_network", False) else []


def shape_built_for(layer: Any) -> Any:
    """A Sequential without an `Input` builds its graph again whenever a call does not fit this shape."""
    return vars(layer).get("_inferred_input_shape")


# Weights


def _children(layer: Any) -> list[tf.Module]:
    flatten = _attribute(layer, "_flatten_modules", "find a layer's weights")
    children = flatten(include_self=False, recursive=False)
    return [child for child in children if not _is_a(child, "metrics.Metric")]


def stores_of(layer: Any) -> dict[str, list[Any]]:
    """Return a layer's own variables and sublayers, each list under its public name."""
    purpose = "find a layer's weights"
    _attribute(layer, "_update_trackables", purpose)()  # takes in what was appended to its lists
    return {
        "weights": _attribute(layer, "_trainable_weights", purpose),
        "non_trainable_weights": _attribute(layer, "_non_trainable_weights", purpose),
        "layers": _children(layer),
    }


def live_lists(layer: Any) -> list[list[Any]]:
    """Return the lists that change when a layer gets a variable, a sublayer or a regularizer."""
    names = ("_trainable_weights", "_non_trainable_weights", "_self_tracked_trackables", "_callable_losses")
    return [_attribute(layer, name, "find a layer's weights") for name in names]


def weights_of(layer: tf.Module, *, only_trained: bool) -> Iterator[tf.Variable]:
    """Yield what is in `weights` or `trainable_weights`. Those raise if any part is not built yet."""
    if not is_layer(layer):
        yield from layer.trainable_variables if only_trained else layer.variables
    elif layer.trainable or not only_trained:
        stores = stores_of(layer)
        yield from stores["weights"]
        yield from () if only_trained else stores["non_trainable_weights"]
        for child in stores["layers"]:
            yield from weights_of(child, only_trained=only_trained)


# Losses


def penalties_of(layer: Any) -> list[Callable[[], tf.Tensor | None]]:
    """Return a function for each of the layer's own weight regularizers, and other losses without inputs."""
    return _attribute(layer, "_callable_losses", "collect the losses that a layer adds")


def added_losses(layer: Any) -> list[Any]:
    """Return the list that this thread's calls fill. An outermost call replaces it with an empty one."""
    return _attribute(layer, "_eager_losses", "collect the losses that a layer adds")


# Random draws


def seed(value: int) -> None:
    if (module := _module()) is not None:
        module.utils.set_random_seed(value)


def is_drawer(value: Any) -> bool:
    """Return whether it is the object through which a layer draws, as for dropout."""
    return _module() is not None and type(value) is _api("backend.RandomGenerator", "find random state")


def generator_of(drawer: Any) -> tf.random.Generator | None:
    """Return the generator behind a layer's draws, or None if they are the same in every call.

    By default there is none, and the state of the draws is hidden. Such a layer is given one here, in a slot
    that it does not read, and uses it only inside `running`.
    """
    names = ["_create_seed", "_maybe_init", "_rng_type", "_seed"]
    require_attributes(_module(), drawer, names, "find random state")
    drawer._maybe_init()
    if drawer._generator is None and drawer._rng_type == _HIDDEN:
        seed = drawer._create_seed(drawer._seed)
        with tf.init_scope():
            # TensorFlow would track an assigned attribute, and put it in the user's checkpoints.
            vars(drawer)["_generator"] = tf.random.Generator.from_seed(seed, tf.random.Algorithm.AUTO_SELECT)
    return drawer._generator


def has_seed(drawer: Any) -> bool:
    return _attribute(drawer, "_seed", "apply cg.seed") is not None


@contextlib.contextmanager
def running(drawers: Iterable[Any]) -> Iterator[None]:
    """Make these layers draw from their generators, and hide the mode and casts of any calling layer."""
    purpose = "keep a model apart from the layer that calls it"
    callers_context = _api("engine.base_layer_utils.call_context", purpose)()
    contexts = _api("engine.base_layer_utils._call_context", purpose)
    casting = _api("mixed_precision.autocast_variable.enable_auto_cast_variables", purpose)
    switched = [drawer for drawer in drawers if drawer._rng_type == _HIDDEN]
    try:
        contexts.call_context = type(callers_context)()
        for drawer in switched:
            vars(drawer)["_rng_type"] = _VISIBLE
        with casting(None):
            yield
    finally:
        contexts.call_context = callers_context
        for drawer in switched:
            vars(drawer)["_rng_type"] = _HIDDEN


# As a host, which tf_keras cannot be


def not_a_host(name: str) -> NotSupportedError:
    return NotSupportedError(
        f"{name!r} is a Keras 3 layer, and a tf_keras (Keras 2) model would not train it. Build the model "
        "with `import keras`, since TF_USE_LEGACY_KERAS=1 makes tf.keras mean tf_keras. Its tf_keras parts "
        "can be guests: cg.embed(part, 'tensorflow')."
    )


def refuse_as_host(layer: Any, inputs: Any) -> None:
    """Raise if tf_keras is building a model with this Keras 3 layer, or training one. Inference is right."""
    if _module() is None:
        return
    purpose = "refuse tf_keras as a host"
    context = _api("engine.base_layer_utils.call_context", purpose)()
    is_training = context.in_call and (context.training or (_any_tape_is_open() and layer.trainable_weights))
    symbolic = _api("engine.keras_tensor.KerasTensor", purpose)
    if is_training or any(isinstance(x, symbolic) for x in tf.nest.flatten(inputs)):
        raise not_a_host(layer.name)


def _any_tape_is_open() -> bool:
    return private_api(tf, "tensorflow.python.eager.record.could_possibly_record", "notice training")()


def is_own_code(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").startswith("tf_keras.")


# Copying and moving


def forget_compiled_functions(layer: Any) -> None:
    """Make a model's `fit` and its like trace again."""
    attributes = vars(layer)
    attributes.update((name, None) for name in _COMPILED_FUNCTIONS if name in attributes)


def is_node(value: Any) -> bool:
    return _module() is not None and type(value) is _api("engine.node.Node", "copy a model")


def fill_copies(originals: Sequence[Any], memo: dict[int, Any]) -> None:
    """Give the empty copies of some layers and nodes, which are in `memo`, their attributes."""
    for original in originals:
        copy = memo[id(original)]
        if is_node(original):
            vars(copy).update(deepcopy(vars(original), memo))
            continue
        # A layer's state leaves out its locks and caches, and `__setstate__` makes new ones.
        state = original.__getstate__()
        state.update((name, None) for name in (*_COMPILED_FUNCTIONS, "_checkpoint") if name in state)
        state["_losses"] = []  # symbolic tensors, left over from building a functional model
        copy.__setstate__(deepcopy(state, memo))


def reindex_copies(originals: Sequence[Any], memo: dict[int, Any]) -> None:
    """Point what still refers to the originals at the copies. Tensors are routed by their ids."""

    def renamed(key: str) -> str:
        return str(id(memo[int(key)])) if int(key) in memo else key

    for original in originals:
        copy = memo[id(original)]
        if "_checkpoint" in vars(copy):
            vars(copy)["_checkpoint"] = tf.train.Checkpoint(root=weakref.ref(copy))
        if is_node(copy):
            names = ["flat_input_ids", "flat_output_ids", "_keras_inputs_ids_and_indices"]
            require_attributes(_module(), copy, names, "copy a model")
            copy.flat_input_ids = list(map(renamed, copy.flat_input_ids))
            copy.flat_output_ids = list(map(renamed, copy.flat_output_ids))
            places = copy._keras_inputs_ids_and_indices
            copy._keras_inputs_ids_and_indices = [(renamed(key), index) for key, index in places]
        elif counts := vars(copy).get("_tensor_usage_count"):
            vars(copy)["_tensor_usage_count"] = collections.Counter(
                {renamed(key): count for key, count in counts.items()}
            )
