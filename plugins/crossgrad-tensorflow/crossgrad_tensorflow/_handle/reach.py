"""Which of Keras's and TensorFlow's own objects hold settings that a trace takes as constants."""

import keras
import tensorflow as tf

from crossgrad.keras_support import BOOKKEEPING, HOLDERS_OF_SETTINGS, LEADS_TO_PARTS
from crossgrad.plugin import Reach

from .._compat import keras2
from .._compat.variables import is_tracking_attribute, plain_container

_ENTERED = {f"{package}.{name}" for package in ("keras", "tf_keras") for name in HOLDERS_OF_SETTINGS}


def _is_bookkeeping(owner: object, name: str) -> bool:
    if isinstance(owner, keras.Layer):
        return name not in LEADS_TO_PARTS and (name in BOOKKEEPING or is_tracking_attribute(name))
    if keras2.is_layer(owner):
        is_own = name in keras2.BOOKKEEPING or is_tracking_attribute(name)
        return is_own and name not in keras2.MAY_HOLD_SETTINGS
    return isinstance(owner, tf.Module | keras.Variable) and is_tracking_attribute(name)


REACH = Reach(
    libraries=("tensorflow", "keras", "tf_keras"),
    entered={"tensorflow.Module", *_ENTERED},
    is_bookkeeping=_is_bookkeeping,
    unwrap=plain_container,
)
