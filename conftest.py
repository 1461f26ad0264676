"""Chooses the tests that this environment is meant to run.

`CROSSGRAD_TEST_HAS` lists the modules that the environment is meant to have. A test that needs any other is
deselected, and one whose listed module is missing fails. Unset, it stands for whatever is installed.
"""

import importlib.util
import os
from pathlib import Path

import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
PLUGINS = Path(__file__).parent / "plugins"


def has(module):
    listed = os.environ.get("CROSSGRAD_TEST_HAS")
    if listed is None:
        return importlib.util.find_spec(module) is not None
    return module in listed.replace(",", " ").split()


@pytest.fixture(scope="session", name="has")
def has_fixture():
    return has


def pytest_ignore_collect(collection_path):
    if collection_path.parent == PLUGINS and not has(collection_path.name.replace("-", "_")):
        return True
    return None


def pytest_collection_modifyitems(config, items):
    wants_gpu = "gpu" in config.option.markexpr
    kept, dropped = [], []
    for item in items:
        needs = [module for mark in item.iter_markers("needs") for module in mark.args]
        runs = all(map(has, needs)) and (wants_gpu or not item.get_closest_marker("gpu"))
        (kept if runs else dropped).append(item)
    config.hook.pytest_deselected(items=dropped)
    items[:] = kept
