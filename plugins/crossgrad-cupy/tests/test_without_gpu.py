"""What a machine without a GPU can show. Each test runs in a process that may see none."""

import os
import subprocess
import sys
import textwrap

import pytest

import crossgrad as cg
import crossgrad_cupy

FAILURES = """
    import numpy as np
    import crossgrad as cg, crossgrad_cupy

    for call in (lambda: cg.convert(np.ones(2), "cupy"), lambda: crossgrad_cupy.use_allocator("torch")):
        try:
            call()
        except cg.PluginError as error:
            print(error)
    model = cg.Linear(2, n_in=3)
    try:
        model.to_gpu()
    except cg.DeviceError as error:
        print(error)
    print(model.device, model.predict(np.ones((4, 3))).shape)
"""


def run(source):
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(source)],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def has_driver():
    return os.path.exists("/proc/driver/nvidia/version") or os.path.exists("/dev/dxg")


def test_errors_say_what_is_missing_and_the_cpu_still_works(has):
    converting, allocating, moving, working = run(FAILURES)
    if not has("cupy"):
        expected = ["CuPy is not installed", "crossgrad-cupy[cuda12]"]
    else:
        expected = ["finds no GPU"] if has_driver() else ["CuPy is installed", "no NVIDIA driver"]
    assert all(part in message for part in expected for message in (converting, allocating))
    assert "present: cpu" in moving
    assert working == "cpu (4, 2)"


def test_a_user_of_numpy_imports_neither_cupy_nor_torch():
    source = """
        import sys
        import numpy as np
        import crossgrad as cg, crossgrad_cupy

        cg.seed(0)
        model = cg.Linear(2)
        Y, backprop = model.begin_update(np.ones((4, 3)))
        backprop(Y)
        model.finish_update(cg.Adam(max_grad_norm=1.0))
        print(sorted({"cupy", "torch", "tensorflow"} & set(sys.modules)))
    """
    assert run(source) == ["[]"]


def test_an_unknown_allocator_gets_the_nearest_name():
    with pytest.raises(cg.ArgumentError, match="Did you mean 'torch'"):
        crossgrad_cupy.use_allocator("pytorch")


@pytest.mark.needs("cupy")
def test_current_allocator_tells_cupys_pool_from_any_other():
    import cupy

    assert crossgrad_cupy.current_allocator() == "cupy"
    with cupy.cuda.using_allocator(cupy.cuda.MemoryPool().malloc):
        assert crossgrad_cupy.current_allocator() == "other"
    assert crossgrad_cupy.current_allocator() == "cupy"
