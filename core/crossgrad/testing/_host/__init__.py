"""The checks for a host of `cg.embed`."""

from .derivatives import HostDerivativeChecks
from .lifetime import HostLifetimeChecks
from .own_behaviour import HostOwnBehaviourChecks
from .passes import HostPassChecks
from .weights import HostWeightChecks


class HostConformance(
    HostPassChecks, HostWeightChecks, HostOwnBehaviourChecks, HostDerivativeChecks, HostLifetimeChecks
):
    """Every check for a plugin's `embed` hook. Subclass it as `TestSomething`.

    Set `framework`, supply the methods that `HostKit` describes, and list in `lacks` what the host cannot
    do. The guests are small NumPy layers of the kit's own, so no other framework is needed.
    """
