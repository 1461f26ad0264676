import pytest

from crossgrad.testing.ops import OpsConformance

pytestmark = [pytest.mark.gpu, pytest.mark.needs("cupy")]


class TestOps(OpsConformance):
    framework = "cupy"
    device = "gpu"
    autodiff = False
