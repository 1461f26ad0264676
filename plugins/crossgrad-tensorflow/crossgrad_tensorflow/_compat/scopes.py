"""Keras's thread-local state, through which a layer passes settings to the layers that it calls."""

import functools

import keras

from crossgrad import keras_support

global_seed_generator = functools.partial(keras_support.global_seed_generator, keras)
outside_callers_scopes = functools.partial(keras_support.outside_callers_scopes, keras)
