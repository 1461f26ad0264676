from crossgrad.testing.ops import OpsConformance


class TestOps(OpsConformance):
    framework = "jax"
    float64 = False
