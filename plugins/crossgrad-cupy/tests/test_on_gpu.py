"""What needs a GPU. Run with `./dev test-gpu`."""

import gc
import subprocess
import sys

import numpy as np
import pytest

import crossgrad as cg
from crossgrad.testing import ArrayConformance
from crossgrad_cupy import current_allocator, use_allocator

pytestmark = [pytest.mark.gpu, pytest.mark.needs("cupy")]
MIB = 2**20


def sample(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


class TestCupy(ArrayConformance):
    framework = "cupy"
    device = "gpu"


def test_built_in_layers_train_on_the_gpu_as_on_the_cpu():
    import cupy

    on_cpu = cg.chain(cg.Linear(8, n_in=4), cg.Relu(), cg.Dropout(0.25), cg.Linear(3, n_in=8))
    on_gpu = on_cpu.copy().to_gpu()
    for model, X in ((on_cpu, sample(5, 4)), (on_gpu, cupy.asarray(sample(5, 4)))):
        cg.seed(0)
        optimizer = cg.Adam(0.1, max_grad_norm=0.5, averages=True)
        for _ in range(3):
            Y, backprop = model.begin_update(X)
            assert type(Y) is type(backprop(Y)) is type(X)
            model.finish_update(optimizer)
    assert on_gpu.device == "gpu:0"
    for name, value in on_gpu.get_params().items():
        np.testing.assert_allclose(value, on_cpu.get_params()[name], atol=1e-4)


@pytest.mark.parametrize("batch", [(), (2,)])
def test_a_matrix_that_cannot_be_factored_raises(batch):
    ops = cg.get_ops("cupy")
    indefinite, singular = (
        cg.convert(np.tile(np.array(rows, "f"), (*batch, 1, 1)), "cupy")
        for rows in ([[1, 2], [2, 1]], [[1, 2], [2, 4]])
    )
    with pytest.raises(cg.ArgumentError, match="not positive definite"):
        ops.cholesky(indefinite)
    with pytest.raises(cg.ArgumentError, match="singular"):
        ops.inv(singular)
    with pytest.raises(cg.ArgumentError, match="singular"):
        ops.solve(singular, indefinite)


def test_a_seed_reaches_every_gpu():
    import cupy

    def draws(seed):
        cg.seed(seed)
        with cupy.cuda.Device(cupy.cuda.runtime.getDeviceCount() - 1):
            return cupy.random.random(8).tolist()

    assert draws(1) == draws(1) != draws(2)


@pytest.mark.parametrize("kind", ["csr_matrix", "csr_array"])
def test_a_sparse_array_is_refused_by_name(kind):
    import cupy
    from cupyx.scipy import sparse

    with pytest.raises(cg.ConversionError, match=f"{kind} is no dense array"):
        cg.convert(getattr(sparse, kind)(cupy.eye(3)), "numpy")


@pytest.mark.needs("torch")
def test_arrays_cross_to_torch_shared_where_that_is_safe():
    import cupy

    array = cupy.asarray(sample(6, 4))
    assert cg.convert(array, "torch", copy=False).data_ptr() == array.data.ptr
    for view in (array[::-1], array.T, array[:1][::-1], cupy.broadcast_to(array[0], (6, 4))):
        np.testing.assert_array_equal(cg.convert(view, "torch").cpu().numpy(), view.get())
    with pytest.raises(cg.ConversionError, match="layout"):
        cg.convert(array[::-1], "torch", copy=False)


@pytest.mark.needs("torch")
def test_torch_waits_for_work_on_cupys_stream():
    import cupy

    with cupy.cuda.Stream(non_blocking=True):
        array = cupy.zeros(64 * MIB, np.float32)
        for _ in range(100):
            array += 1
        tensor = cg.convert(array, "torch")
    assert tensor.min().item() == 100


@pytest.mark.needs("torch")
def test_allocations_show_in_torchs_counters_and_outlive_the_block():
    import cupy
    import torch

    gc.collect()
    before = torch.cuda.memory_allocated()
    with use_allocator("torch"):
        assert current_allocator() == "torch"
        view = cupy.full(16 * MIB, 7, np.uint8)[1:]
    assert current_allocator() == "cupy"
    assert torch.cuda.memory_allocated() - before >= 16 * MIB
    torch.zeros(16 * MIB, dtype=torch.uint8, device="cuda")
    assert (view.get() == 7).all()
    del view
    assert torch.cuda.memory_allocated() == before


@pytest.mark.needs("tensorflow")
def test_allocations_show_in_tensorflows_counters():
    import cupy
    import tensorflow as tf

    def used():
        return tf.config.experimental.get_memory_info("GPU:0")["current"]

    with use_allocator("tensorflow"):
        before = used()
        array = cupy.full(16 * MIB, 7, np.uint8)
        assert used() - before >= 16 * MIB
    tf.zeros(4 * MIB) + 1
    assert (array.get() == 7).all()
    del array
    assert used() - before < MIB


@pytest.mark.needs("torch")
def test_a_plain_call_lasts_and_an_exception_restores():
    try:
        use_allocator("torch")
        with pytest.raises(ZeroDivisionError), use_allocator("cupy"):
            assert current_allocator() == "cupy"
            raise ZeroDivisionError
        assert current_allocator() == "torch"
    finally:
        use_allocator("cupy")


@pytest.mark.needs("torch")
@pytest.mark.parametrize(("allocator", "warnings"), [("cupy", 1), ("torch", 0)])
def test_two_pools_get_one_warning(allocator, warnings):
    source = (
        "import cupy, torch, crossgrad as cg, crossgrad_cupy\n"
        f"crossgrad_cupy.use_allocator({allocator!r})\n"
        "model = cg.wrap(torch.nn.Linear(3, 2), device='gpu')\n"
        "for _ in range(3): assert isinstance(model.predict(cupy.ones((4, 3))), cupy.ndarray)"
    )
    done = subprocess.run(
        [sys.executable, "-W", "always", "-c", source],
        capture_output=True,
        text=True,
        timeout=300,
        check=True,
    )
    assert done.stderr.count("CuPy and torch each keep a pool") == warnings
