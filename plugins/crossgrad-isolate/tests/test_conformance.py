import pytest

import crossgrad as cg
from crossgrad.testing import ArrayConformance, Conformance


class TestArrays(ArrayConformance):
    framework = "isolate"


@pytest.mark.needs("torch")
class TestIsolatedTorch(Conformance):
    """Each model is a factory and its arguments, built in the worker with the options that `wrap` gets."""

    framework = "isolate"
    lacks = ("pickle",)
    memory_steps = 1500  # test_lifetime.py watches the worker's memory

    @pytest.fixture(autouse=True)
    def _worker(self, remote):
        self.remote = remote

    def wrap(self, native, optimizer=None, grad_scaler=None, **options):
        if not isinstance(native, tuple):
            return cg.wrap(native)
        factory, kwargs = native
        if callable(factory):
            factory, kwargs = "kit_function", {"function": factory.__name__, "params": kwargs}
        if optimizer:
            options["native_optimizer"] = True
        if grad_scaler:
            options["scale"] = grad_scaler.scale
        return self.remote(f"torch_guests:{factory}", **kwargs, **options)

    def dense(self, weight, bias):
        return "dense", {"weight": weight, "bias": bias}

    def dropout(self):
        return "dropout", {}

    def batch_norm(self, width):
        return "batch_norm", {"width": width}

    def embedding(self, table):
        return "embedding", {"table": table}

    def freeze(self, model):
        self.remote("torch_guests:freeze_last_dense")
