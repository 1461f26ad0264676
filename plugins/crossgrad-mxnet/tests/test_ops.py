from crossgrad.testing.ops import OpsConformance


class TestOps(OpsConformance):
    framework = "mxnet"
