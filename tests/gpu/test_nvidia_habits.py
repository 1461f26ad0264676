"""What NVIDIA's libraries do otherwise than a CPU: they round to TF32, and cuDNN's RNNs lack gradients."""

import copy
import os
import subprocess
import sys
import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.devices import on_device
from support.networks import needing

import crossgrad as cg
from crossgrad._kernel.discovery import get_framework
from crossgrad._kernel.loading import hooks_of

X = np.random.default_rng(0).normal(size=(4, 2, 3)).astype("f")


@pytest.mark.needs("torch")
class TestRnn:
    @pytest.fixture
    def pair(self, gpu):
        """Return an LSTM on the GPU, and its copy on the CPU."""
        import torch

        class Lstm(torch.nn.LSTM):
            def forward(self, x):
                self.may_use_cudnn = torch.backends.cudnn.enabled
                return super().forward(x)[0]

        twin = Lstm(3, 5)
        yield on_device(copy.deepcopy(twin), gpu), twin
        assert torch.backends.cudnn.enabled

    def test_it_has_a_gradient_in_inference_mode(self, pair):
        model, twin = pair
        assert cg.compare(twin, model, X).ok
        assert not model.native.may_use_cudnn

    def test_it_keeps_cudnn_for_training_and_for_prediction(self, pair):
        model, _ = pair
        for run in (model.predict, model.begin_update):
            run(X)
            assert model.native.may_use_cudnn

    @pytest.mark.needs("jax")
    def test_it_has_a_second_derivative(self, pair):
        import jax
        import torch

        model, twin = pair
        layer, x = cg.embed(model, "jax"), torch.tensor(X, requires_grad=True)
        slope = jax.grad(lambda x: layer.train(layer.params, {}, jax.random.key(0), x)[0].sum())
        torch.autograd.grad(twin(x).sum(), x, create_graph=True)[0].sum().backward()
        assert_allclose(jax.grad(lambda x: slope(x).sum())(X), x.grad, atol=1e-4)
        assert not model.native.may_use_cudnn


@pytest.mark.needs("torch")
def test_cudnn_comes_back_after_passes_that_overlap():
    import torch

    first_is_in, second_is_in = threading.Event(), threading.Event()

    class First(torch.nn.GRU):
        def forward(self, x):
            first_is_in.set()
            assert second_is_in.wait(60)
            return x * 2

    class Second(torch.nn.GRU):
        def forward(self, x):
            second_is_in.set()
            thread.join()
            assert not torch.backends.cudnn.enabled
            return x * 2

    thread = threading.Thread(target=lambda: cg.wrap(First(3, 3)).begin_update(X, train=False))
    thread.start()
    assert first_is_in.wait(60)
    cg.wrap(Second(3, 3)).begin_update(X, train=False)
    assert torch.backends.cudnn.enabled


def allows_tf32(framework):
    if framework == "torch":
        import torch

        cudnn = torch.backends.cudnn
        # Each `allow_tf32` raises if torch's older and newer flags disagree.
        return torch.backends.cuda.matmul.allow_tf32 or (cudnn.allow_tf32 and cudnn.enabled)
    if framework == "jax":
        import jax

        return jax.config.jax_default_matmul_precision != "highest"
    import tensorflow as tf

    return tf.config.experimental.tensor_float_32_execution_enabled()


@pytest.mark.parametrize("framework", list(map(needing, ("torch", "jax", "tensorflow"))))
def test_the_checks_turn_tf32_off_and_on_again_where_there_is_a_gpu(framework, monkeypatch):
    def triple_if_rounding(x):
        return x * (3 if allows_tf32(framework) else 2)

    model = cg.wrap(triple_if_rounding, framework=framework)
    assert_allclose(model.predict(X), 3 * X)
    monkeypatch.setattr(hooks_of(get_framework(framework)), "list_devices", lambda: ["cpu", "gpu:0"])
    assert cg.compare(cg.wrap(lambda x: 2 * x, framework=framework), model, X).ok
    assert_allclose(model.predict(X), 3 * X)


@pytest.mark.needs("torch")
def test_translate_turns_tf32_off_for_its_check(monkeypatch):
    seen = set()

    def double(x):
        seen.add(allows_tf32("torch"))
        return 2 * x

    monkeypatch.setattr(hooks_of(get_framework("torch")), "list_devices", lambda: ["cpu", "gpu:0"])
    cg.translate(cg.wrap(double, framework="torch"), "torch", X, train=False)
    assert False in seen and allows_tf32("torch")


@pytest.mark.needs("torch")
def test_torchs_older_setting_is_turned_off_too():
    import torch

    torch.set_float32_matmul_precision("medium")
    try:
        with hooks_of(get_framework("torch")).full_precision():
            assert not allows_tf32("torch")
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
        torch.backends.cuda.matmul.fp32_precision = torch.backends.mkldnn.matmul.fp32_precision = "none"


@pytest.mark.needs("torch")
@pytest.mark.parametrize("during", ["none", "tf32"])
def test_torchs_general_setting_works_after_a_check_as_before_it(during):
    import torch

    def effect_of_turning_tf32_off():
        backends.fp32_precision = "ieee"
        return [each.fp32_precision for each in (backends.cuda.matmul, backends.cudnn.conv)]

    backends = torch.backends
    try:
        expected = effect_of_turning_tf32_off()
        backends.fp32_precision = during
        with hooks_of(get_framework("torch")).full_precision():
            assert backends.cuda.matmul.fp32_precision == "ieee"
        assert effect_of_turning_tf32_off() == expected
    finally:
        backends.fp32_precision = "none"


CHECKS = """
import copy, sys
import numpy as np, torch
import crossgrad as cg

on_cpu = torch.nn.Sequential(torch.nn.Conv1d(64, 64, 3, padding=1), torch.nn.Linear(64, 64))
on_gpu = cg.wrap(copy.deepcopy(on_cpu), device=sys.argv[1])
X = np.random.default_rng(0).normal(size=(16, 64, 64)).astype("f")
assert (report := cg.compare(on_cpu, on_gpu, X)), report
cg.translate(on_gpu, "jax", X, train=False)
"""


@pytest.mark.needs("torch", "jax")
@pytest.mark.slow
def test_compare_and_translate_pass_with_the_settings_that_users_have(gpu):
    ours = ("NVIDIA_TF32_OVERRIDE", "JAX_DEFAULT_MATMUL_PRECISION")
    env = {name: value for name, value in os.environ.items() if name not in ours}
    command = [sys.executable, "-c", CHECKS, gpu]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
