"""Keras's thread-local state, through which a layer passes settings to the layers that it calls."""

import copy
import functools
from collections.abc import Mapping
from typing import Any

import keras

from crossgrad import keras_support
from crossgrad.plugin import private_api

global_seed_generator = functools.partial(keras_support.global_seed_generator, keras)
outside_callers_scopes = functools.partial(keras_support.outside_callers_scopes, keras)


def _state() -> Any:
    return private_api(keras, "keras.src.backend.common.global_state", "repeat a recomputed function")


def current_scopes() -> dict[str, Any]:
    """Return copies of the scopes, since each layer that is called changes the mode that they hold."""
    return {name: copy.copy(_state().get_global_attribute(name)) for name in keras_support.scope_names(keras)}


def set_scopes(scopes: Mapping[str, Any]) -> None:
    """Use what `current_scopes` has returned, until the enclosing `outside_callers_scopes` ends."""
    for name, scope in scopes.items():
        _state().set_global_attribute(name, copy.copy(scope))
