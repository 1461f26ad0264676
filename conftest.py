"""Chooses the tests that this environment is meant to run, and prepares it for those that need a GPU.

`CROSSGRAD_TEST_HAS` lists the modules that the environment is meant to have. A test that needs any other is
deselected, and one whose listed module is missing fails. Unset, it stands for whatever is installed.
"""

import importlib.util
import os
from pathlib import Path

import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
PLUGINS = Path(__file__).parent / "plugins"
GPU_SETTINGS = {
    # TensorFlow and JAX would each take most of the memory for themselves.
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    # Newer GPUs round float32 products to 10 bits (TF32), which the tests' tolerances do not allow.
    "NVIDIA_TF32_OVERRIDE": "0",
    "JAX_DEFAULT_MATMUL_PRECISION": "highest",
}


def has(module):
    listed = os.environ.get("CROSSGRAD_TEST_HAS")
    if listed is None:
        return importlib.util.find_spec(module) is not None
    return module in listed.replace(",", " ").split()


@pytest.fixture(scope="session", name="has")
def has_fixture():
    return has


@pytest.fixture(
    params=[
        pytest.param("gpu:0", marks=pytest.mark.gpu, id="gpu"),
        pytest.param("cpu", marks=pytest.mark.stand_in, id="stand-in"),
    ]
)
def gpu(request, monkeypatch):
    """A GPU's name. The test also runs with the CPU standing in for one, which proves its own logic."""
    if request.param == "cpu":
        from support.devices import stand_in_for_a_gpu

        stand_in_for_a_gpu(request, monkeypatch, needs_of(request.node))
    return request.param


def wants_gpu(config):
    return "gpu" in config.option.markexpr


def needs_of(item):
    return {module for mark in item.iter_markers("needs") for module in mark.args}


def can_run(item):
    needs, is_stand_in = needs_of(item), item.get_closest_marker("stand_in")
    if item.get_closest_marker("gpu"):
        if is_stand_in or not wants_gpu(item.config):
            return False
        if "thinc" in needs:  # Its arrays are CuPy's there.
            needs.add("cupy")
    if is_stand_in and "cupy" in needs:  # CuPy has no arrays on the CPU.
        return False
    return all(map(has, needs))


def pytest_configure(config):
    if wants_gpu(config):
        for name, value in GPU_SETTINGS.items():
            os.environ.setdefault(name, value)


def pytest_ignore_collect(collection_path):
    if collection_path.parent == PLUGINS and not has(collection_path.name.replace("-", "_")):
        return True
    return None


def pytest_collection_modifyitems(config, items):
    kept, dropped = [], []
    for item in items:
        (kept if can_run(item) else dropped).append(item)
    config.hook.pytest_deselected(items=dropped)
    items[:] = kept
