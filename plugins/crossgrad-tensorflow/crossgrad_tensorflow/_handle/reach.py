"""Which of Keras's and TensorFlow's own objects hold settings that a trace takes as constants."""

from crossgrad.plugin import Reach

from .._compat.layers import BOOKKEEPING, LEADS_TO_PARTS
from .._compat.variables import is_tracking_attribute, plain_container

_IGNORED = BOOKKEEPING - LEADS_TO_PARTS
_CLASSES = ("Layer", "Variable", "Regularizer", "Constraint", "Loss")

REACH = Reach(
    libraries=("tensorflow", "keras", "tf_keras"),
    entered={
        "tensorflow.Module",
        *(f"{keras}.{name}" for keras in ("keras", "tf_keras") for name in _CLASSES),
    },
    is_bookkeeping=lambda name: name in _IGNORED or is_tracking_attribute(name),
    unwrap=plain_container,
)
