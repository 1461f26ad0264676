"""The private APIs that this plugin uses, apart from those in `crossgrad.keras_support`."""

import contextlib
import warnings
from collections.abc import Callable, Iterable
from types import ModuleType, SimpleNamespace
from typing import Any

import keras

from crossgrad import CrossgradWarning, keras_support
from crossgrad.keras_support import intercepting, private_attribute, require_attributes
from crossgrad.plugin import private_api

_EMBEDDING = "embed a model in Keras"
_REMAT = "get the right gradient under keras.remat"
_NOT_RECOMPUTED = (
    "This model asks for a function to be recomputed in the backward pass, as keras.remat does. A second "
    "run can give a wrong gradient, so crossgrad runs it once, and no memory is saved. If memory is short, "
    "add up the gradients of smaller batches."
)

# What a layer keeps for Keras and for torch.
BOOKKEEPING = keras_support.BOOKKEEPING | {"_loss_ids", "_modules", "_torch_params", "_tracker"}


def is_bookkeeping(owner: object, name: str) -> bool:
    """Return whether no trace depends on an attribute. A variable's value is passed in each call."""
    if isinstance(owner, keras.Variable):
        return name in ("_value", "kept")
    return isinstance(owner, keras.Layer) and name in BOOKKEEPING and name not in keras_support.LEADS_TO_PARTS


def storage_of(variable: keras.Variable) -> Any:
    """Return the array behind a variable, or None. The public `value` may be a cast or a stand-in."""
    return private_attribute(keras, variable, "_value", "read and update Keras's weights")


def assign_now(variable: keras.Variable, value: Any) -> None:
    """Overwrite a variable, also inside a caller's stateless scope, which would swallow `assign`."""
    private_attribute(keras, variable, "_direct_assign", "update Keras's weights")(value)


def replace_storage(variable: keras.Variable, value: Any) -> None:
    """Make a variable hold this very array."""
    storage_of(variable)
    variable._value = value


def state_of(generator: keras.random.SeedGenerator) -> keras.Variable:
    """Return the variable that holds a generator's state. Keras does not document it."""
    return private_attribute(keras, generator, "state", "save and restore random state")


def sublayers_of(layer: keras.Layer) -> list[keras.Layer]:
    """Return a layer's own sublayers, in the order in which it got them."""
    return private_attribute(keras, layer, "_layers", "name a layer's weights")


def submodules_of(layer: keras.Layer) -> dict[str, Any]:
    """Return the live table in which torch keeps the attributes that are modules. JAX has none."""
    return vars(layer).get("_modules", {})


def forget_torch_parameters(layer: keras.Layer) -> None:
    """Have a layer list its variables anew when torch next asks for its parameters."""
    submodules_of(layer).pop("_torch_params", None)


def has_mask(array: Any) -> bool:
    """Return whether a layer has attached a mask to the array. No public API reads it."""
    get = private_api(
        keras, "keras.src.backend.common.masking.get_keras_mask", "warn when a mask would be lost"
    )
    return get(array) is not None


def replace_loss(
    scope: keras.StatelessScope, layers: Iterable[keras.Layer], position: int, loss: Any
) -> None:
    """Replace a loss that a scope has collected, also in the `losses` of the layer that added it."""
    for layer in layers:
        own = private_attribute(keras, layer, "_loss_ids", _REMAT)
        if id(scope.losses[position]) in own:
            own.remove(id(scope.losses[position]))
            own.add(id(loss))
    scope.losses[position] = loss


def in_stateless_scope() -> bool:
    return private_api(keras, "keras.src.backend.common.stateless_scope.in_stateless_scope", _EMBEDDING)()


def in_symbolic_scope() -> bool:
    """Return whether Keras is running the caller only to build layers and find shapes."""
    return private_api(keras, "keras.src.backend.common.symbolic_scope.in_symbolic_scope", _EMBEDDING)()


class _CountingSeed(int):
    """Keras's record of its last seed, with a count that the next `set_random_seed` so drops."""

    uses = 0


_NEVER_SEEDED = _CountingSeed()


def calls_since_seeding() -> int:
    """Return how often this has been called since `keras.utils.set_random_seed`, which has no hook."""
    seed = private_api(keras, "keras.src.utils.rng_utils.get_random_seed", _EMBEDDING)()
    if seed is None:
        seed = _NEVER_SEEDED
    elif not isinstance(seed, _CountingSeed):
        seed = _CountingSeed(seed)
        name = private_api(keras, "keras.src.utils.rng_utils.GLOBAL_RANDOM_SEED", _EMBEDDING)
        private_api(keras, "keras.src.backend.common.global_state.set_global_attribute", _EMBEDDING)(
            name, seed
        )
    seed.uses += 1
    return seed.uses - 1


def allow_any_positional_argument(layer: keras.Layer) -> None:
    require_attributes(keras, layer, ["_allow_non_tensor_positional_args"], _EMBEDDING)
    layer._allow_non_tensor_positional_args = True


class ObservedVariable(keras.Variable):  # type: ignore[misc]
    """A variable that is told of assignments. Keras has no public hook for that."""

    _is_made = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        require_attributes(keras, keras.Variable, ["_direct_assign"], _EMBEDDING)
        super().__init__(*args, **kwargs)
        self._is_made = True

    def after_assignment(self) -> None:
        raise NotImplementedError

    def _direct_assign(self, value: Any) -> None:
        if not self._is_made:  # on JAX the first value is assigned too
            super()._direct_assign(value)
        elif value is not self._value:
            super()._direct_assign(value)
            self.after_assignment()


def choosing_torch_generators(choose: Callable[[Any], bool]) -> contextlib.AbstractContextManager[None]:
    """Have this thread's draws use torch's global generator where `choose(seed)` is true.

    Otherwise Keras seeds a new generator for each draw, from the values in a `SeedGenerator`.
    """
    purpose = "translate a Keras model that draws random numbers"
    module = private_api(keras, "keras.src.backend.torch.random", purpose)

    def generator_for(original: Callable[[Any], Any], seed: Any) -> Any:
        return None if choose(seed) else original(seed)

    return intercepting(keras, module, "torch_seed_generator", generator_for, purpose)


def without_torch_recomputation(torch: ModuleType) -> contextlib.AbstractContextManager[None]:
    """Have this thread's checkpoints keep what the backward pass needs, so that none runs again."""

    def keep_tensors(original: Any, *args: Any, **kwargs: Any) -> contextlib.AbstractContextManager[None]:
        warnings.warn(_NOT_RECOMPUTED, CrossgradWarning, stacklevel=1)
        return contextlib.nullcontext()

    module = private_api(torch, "torch.utils.checkpoint", _REMAT)
    return intercepting(torch, module, "_checkpoint_hook", keep_tensors, _REMAT)


def rewriting_checkpoints(
    jax: ModuleType, rewrite: Callable[[Any], tuple[Callable[..., Any], Callable[[Any], Any]]]
) -> contextlib.AbstractContextManager[None]:
    """Have this thread's checkpoints trace another function, and pass its result through a second one.

    `rewrite(function)` returns those two. The first must be new each time, since JAX reuses a function's
    trace, with the weights and the mode that it had then.
    """

    def trace(original: Callable[..., Any], function: Any, *args: Any, **kwargs: Any) -> Any:
        rewritten, finish = rewrite(function)
        *traced, tree = original(rewritten, *args, **kwargs)
        return *traced, SimpleNamespace(unflatten=lambda leaves: finish(tree.unflatten(leaves)))

    module = private_api(jax, "jax._src.ad_checkpoint", _REMAT)
    return intercepting(jax, module, "_trace_to_jaxpr", trace, _REMAT)
