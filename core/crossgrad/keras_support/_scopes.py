"""Keras's thread-local state, through which a layer passes settings to the layers that it calls.

A wrapped model may be called from inside a Keras layer, and must not inherit that layer's training flag,
casts or stateless scope. No public API leaves those scopes, or replaces the global seed generator.
"""

import contextlib
import functools
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from .._compat.private_api import missing_api, private_api

_MODULE = "keras.src.backend.common.global_state"
_PURPOSE = "keep a model apart from the Keras layer that calls it"
_SCOPE_COUNT = 3  # the call context, the autocast scope and the stateless scope


@functools.cache
def _accessors(keras: ModuleType) -> tuple[Any, Any]:
    get = private_api(keras, f"{_MODULE}.get_global_attribute", _PURPOSE)
    return get, private_api(keras, f"{_MODULE}.set_global_attribute", _PURPOSE)


@functools.cache
def scope_names(keras: ModuleType) -> tuple[str, ...]:
    """Return the names of the scopes, found by watching which entries are set only while a layer runs.

    Names written out here would stop matching, with no error, if Keras changed them.
    """
    state = vars(private_api(keras, f"{_MODULE}.GLOBAL_STATE_TRACKER", _PURPOSE))
    during_call: dict[str, Any] = {}

    class Probe(keras.Layer):  # type: ignore[misc,name-defined]
        def call(self, nothing: None) -> None:
            during_call.update(state)

    callers_state = dict(state)
    state.clear()
    try:
        probe = Probe(dtype="mixed_float16")  # only a mixed policy opens the autocast scope
        with keras.StatelessScope():
            probe(None)
        names = [name for name, value in during_call.items() if value is not None and state.get(name) is None]
    finally:
        state.clear()
        state.update(callers_state)
    if len(names) < _SCOPE_COUNT:
        raise missing_api(keras, f"the call, autocast and stateless scopes in {_MODULE}", _PURPOSE)
    return tuple(names)


@functools.cache
def _generator_name(keras: ModuleType) -> str:
    purpose = "give each model random state of its own"
    return private_api(keras, "keras.src.random.seed_generator.GLOBAL_SEED_GENERATOR", purpose)


def global_seed_generator(keras: ModuleType) -> Any:
    """Return the generator that `keras.random` draws from when it is given no seed, if there is one yet."""
    get, _ = _accessors(keras)
    return get(_generator_name(keras))


@contextlib.contextmanager
def outside_callers_scopes(keras: ModuleType, generator: Any) -> Iterator[None]:
    """Hide the scopes of any calling layer, and make `generator` the global seed generator."""
    get, set_ = _accessors(keras)
    own = dict.fromkeys(scope_names(keras)) | {_generator_name(keras): generator}
    callers = {name: get(name) for name in own}
    try:
        for name, value in own.items():
            set_(name, value)
        yield
    finally:
        for name, value in callers.items():
            set_(name, value)
