"""A pytest plugin that the sessions load, so that every test runs somewhere and few run twice.

Each variable holds a JSON list of environments, each a list of modules. A test that one of
`CROSSGRAD_TEST_ELSEWHERE` can run is deselected, unless it asks the `has` fixture what is installed. So is a
`slow` test that one of `CROSSGRAD_TEST_SLOW_ELSEWHERE` can run. A test that none of `CROSSGRAD_TEST_MATRIX`
can run stops the session.
"""

import importlib.util
import json
import os
from pathlib import Path

import pytest


def plugin_of(path, config):
    """Return, as a set, the package of the plugin whose folder holds the path."""
    plugins = config.rootpath / "plugins"
    return {each.name.replace("-", "_") for each in (path, *path.parents) if each.parent == plugins}


def needs_of(item):
    marked = {module for mark in item.iter_markers("needs") for module in mark.args}
    return marked | plugin_of(item.path, item.config)


def pytest_sessionstart(session):
    config, listed = session.config, set(os.environ["CROSSGRAD_TEST_HAS"].split())
    missing = [name for name in sorted(listed - {"mxnet_worker"}) if not importlib.util.find_spec(name)]
    if missing:
        raise pytest.UsageError(f"this environment is meant to have {', '.join(missing)}, and does not")
    # pytest would collect a path that it was given even if its plugin is not installed.
    config.args = [arg for arg in config.args if plugin_of(Path(arg).absolute(), config) <= listed]


def fits(item, environments):
    return any(map(needs_of(item).issubset, environments))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    matrix = json.loads(os.environ.get("CROSSGRAD_TEST_MATRIX", "[]"))
    for_cpu = [item for item in items if not any(map(item.get_closest_marker, ("gpu", "stand_in")))]
    orphans = [item for item in for_cpu if matrix and not fits(item, matrix)]
    if orphans:
        listing = "".join(f"\n  {item.nodeid} needs {sorted(needs_of(item))}" for item in orphans)
        raise pytest.UsageError(f"no environment of the matrix can run these tests:{listing}")

    elsewhere = json.loads(os.environ.get("CROSSGRAD_TEST_ELSEWHERE", "[]"))
    slow_elsewhere = json.loads(os.environ.get("CROSSGRAD_TEST_SLOW_ELSEWHERE", "[]"))
    kept, dropped = [], []
    for item in items:
        adapts = "has" in getattr(item, "fixturenames", ())
        environments = elsewhere + slow_elsewhere if item.get_closest_marker("slow") else elsewhere
        (dropped if fits(item, environments) and not adapts else kept).append(item)
    config.hook.pytest_deselected(items=dropped)
    items[:] = kept
