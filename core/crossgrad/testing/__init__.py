"""The conformance kit: pytest suites that a plugin's author subclasses. It needs the `testing` extra."""

from ._arrays import ArrayConformance
from ._base import CAPABILITIES, ModelKit
from ._declaration import DeclarationChecks
from ._derivatives import DerivativeChecks
from ._functions import FunctionChecks
from ._gradients import GradientChecks
from ._hardware import DeviceChecks
from ._host import HostConformance
from ._host.kit import HOST_CAPABILITIES, HostKit
from ._host.pure_kit import PureHostKit
from ._load import LoadChecks
from ._losses import OwnLossChecks
from ._modes import ModeChecks
from ._optimizers import OptimizerChecks
from ._passes import PassChecks
from ._random import RandomChecks
from ._saving import SavingChecks
from ._training import TrainingChecks
from ._variables import VariableChecks

__all__ = [
    "CAPABILITIES",
    "HOST_CAPABILITIES",
    "ArrayConformance",
    "Conformance",
    "HostConformance",
    "HostKit",
    "ModelKit",
    "PureHostKit",
]


class Conformance(
    ArrayConformance,
    DeclarationChecks,
    PassChecks,
    GradientChecks,
    FunctionChecks,
    ModeChecks,
    RandomChecks,
    OwnLossChecks,
    DerivativeChecks,
    VariableChecks,
    TrainingChecks,
    OptimizerChecks,
    SavingChecks,
    DeviceChecks,
    LoadChecks,
):
    """Every check for a plugin that trains models. Subclass it as `TestSomething`.

    Set `framework`, supply the models that `ModelKit` describes, and list in `lacks` and
    `lacks_dtypes` what the framework cannot do. A plugin for arrays alone subclasses
    `ArrayConformance` instead.
    """
