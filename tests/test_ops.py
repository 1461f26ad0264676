from crossgrad.testing.ops import OpsConformance


class TestNumpy(OpsConformance):
    framework = "numpy"
    autodiff = False
