"""The conformance kit: pytest suites that a plugin's author subclasses. It needs the `testing` extra."""

from ._arrays import ArrayConformance
from ._base import CAPABILITIES, ModelKit
from ._derivatives import DerivativeChecks
from ._hardware import DeviceChecks
from ._load import LoadChecks
from ._passes import PassChecks
from ._saving import SavingChecks
from ._training import TrainingChecks

__all__ = ["CAPABILITIES", "ArrayConformance", "Conformance", "ModelKit"]


class Conformance(
    ArrayConformance, PassChecks, DerivativeChecks, TrainingChecks, SavingChecks, DeviceChecks, LoadChecks
):
    """Every check for a plugin that trains models. Subclass it as `TestSomething`.

    Set `framework`, supply the models that `ModelKit` describes, and list in `lacks` and
    `lacks_dtypes` what the framework cannot do. A plugin for arrays alone subclasses
    `ArrayConformance` instead.
    """
