"""The session that holds the lowest versions in the pyproject files to their word."""

import tempfile
from importlib import metadata
from pathlib import Path

import nox
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from .environments import cpu_build, find_python, new_environment, torch_wheel, uv
from .matrix import ROOT

OLDEST_PYTHON = find_python("3.11")
OLDEST_TORCH = "torch==2.10.0"

# One package's lowest version may need more than another's lowest, so they take three environments.
# Each has what to install, and the tests that lean most on those libraries.
GROUPS = [
    (
        [".[demo,port,testing]", "./plugins/crossgrad-torch"],
        [
            "tests/config/test_registry.py",
            "tests/checkpoint/test_dtypes.py",
            "tests/checkpoint/test_format.py",
            "tests/ops/test_array_api.py",
            "tests/cli/test_cli.py",
            "plugins/crossgrad-torch/tests/test_ops.py",
        ],
    ),
    (
        [".", "./plugins/crossgrad-tensorflow", "./plugins/crossgrad-keras", "./plugins/crossgrad-jax"],
        ["plugins/crossgrad-tensorflow/tests/test_archives.py"],
    ),
    (
        [".", "./plugins/crossgrad-thinc", "./plugins/crossgrad-jax[flax,haiku,equinox,optax]"],
        [
            "plugins/crossgrad-thinc/tests/test_models.py",
            "plugins/crossgrad-jax/tests/test_equinox.py",
            "plugins/crossgrad-jax/tests/test_linen.py",
            "plugins/crossgrad-jax/tests/test_host_modules.py",
        ],
    ),
]


def floors_reached(environment):
    """Return, for each lowest version that crossgrad's packages there declare, whether it is installed."""
    folders = [str(path) for path in Path(environment).glob("**/site-packages")]
    installed = {canonicalize_name(each.name): each for each in metadata.distributions(path=folders)}
    ours = [each for name, each in installed.items() if name.startswith("crossgrad")]
    reached = {}
    for requirement in (Requirement(line) for each in ours for line in each.requires):
        name = canonicalize_name(requirement.name)
        for bound in requirement.specifier:
            if bound.operator == ">=" and name in installed:
                floor = Version(bound.version).release
                reached[f"{name}{bound}"] = Version(installed[name].version).release[: len(floor)] == floor
    return reached


def lowest(session):
    """Test the lowest declared version of each dependency that has a CPU build."""
    oldest_torch = cpu_build(OLDEST_TORCH)
    session.env["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # The tests run each tiny program once.
    declared, tested = set(), set()
    for sources, tests in GROUPS:
        with tempfile.TemporaryDirectory() as folder, session.chdir(ROOT):
            python = new_environment(session, folder, OLDEST_PYTHON)
            torch = [oldest_torch or torch_wheel(session)] if "./plugins/crossgrad-torch" in sources else []
            install = "pip", "install", "-q", "--no-sources", "-p", python
            uv(session, *install, "--resolution=lowest-direct", *sources, *torch)
            uv(session, *install, "pytest", "hypothesis", "scipy", "safetensors")
            reached = floors_reached(folder)
            declared |= set(reached)
            tested |= {floor for floor, is_reached in reached.items() if is_reached}
            options = "-q", "-p", "no:cacheprovider", "-k", "not orbax"  # which is slow, and no dependency
            session.run(python, "-m", "pytest", *options, *tests, external=True)
    untested = declared - tested
    if not oldest_torch:
        session.warn(f"pip finds no CPU build of {OLDEST_TORCH}, so torch was not at its lowest version.")
        untested = {floor for floor in untested if not floor.startswith("torch>=")}
    if untested:
        session.error(f"no environment had the lowest version of {', '.join(sorted(untested))}")


# The oldest releases have no wheels for later versions of Python.
if OLDEST_PYTHON:
    nox.session(lowest, python=False)
