"""`get_ops` on a GPU. Each plugin's own tests run the same checks on the CPU, or for CuPy on a GPU."""

import pytest

from crossgrad.testing.ops import OpsConformance

pytestmark = pytest.mark.gpu


@pytest.mark.needs("torch")
class TestTorch(OpsConformance):
    framework = "torch"
    device = "gpu"


@pytest.mark.needs("jax")
class TestJax(OpsConformance):
    framework = "jax"
    device = "gpu"
    float64 = False


@pytest.mark.needs("tensorflow")
class TestTensorFlow(OpsConformance):
    framework = "tensorflow"
    device = "gpu"
