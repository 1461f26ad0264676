"""The sessions that `./dev`, tox and CI run. The larger groups of them are in tools/sessions/.

Tests run against built wheels, never the source tree.
"""

import os
import sys
from pathlib import Path

import nox

sys.path.insert(0, str(Path(__file__).parent))

# Importing a module registers its sessions, and they start in that order.
from tools.sessions import gpu, lowest, matrix_tests, packaging  # noqa: F401
from tools.sessions.environments import install, prepare, source_of
from tools.sessions.matrix import AVAILABLE, DEMO, ENVS, JAX_LIBRARIES, MATRIX, MODERN, PLUGINS, ROOT, latest

# uv installs no bytecode. If none is cached either, every new process compiles its frameworks again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

nox.needs_version = ">=2025.10.16"
nox.options.default_venv_backend = "uv"
nox.options.download_python = "never"
nox.options.envdir = str(ENVS)
nox.options.reuse_venv = "yes"


def source_path():
    return os.pathsep.join([str(ROOT / "core"), *(str(source_of(f"crossgrad-{name}")) for name in PLUGINS)])


@nox.session
def types(session):
    """Run mypy on the source of the core and of every plugin, and on hooks with planted mistakes."""
    install(
        session,
        MODERN | DEMO | JAX_LIBRARIES | latest("equinox", "pytest", "safetensors") | {"mypy": "mypy==2.5.*"},
        (),
    )
    session.run("mypy", *session.posargs)


@nox.session
def lint(session):
    """Run ruff, and check the contracts on imports."""
    session.install("ruff==0.17.*", "import-linter>=2.18")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("lint-imports", env={"PYTHONPATH": source_path()})


@nox.session
def docs(session):
    """Build the manual, in site/. A warning fails it."""
    session.install("mkdocs==1.6.*", "mkdocstrings[python]", "ruff")
    session.run("mkdocs", *(session.posargs or ["build", "--strict"]))


@nox.session(default=False)
def demo(session):
    """Run `crossgrad demo`."""
    packages, plugins = packaging.demo_set(session)
    install(session, packages | DEMO, plugins)
    with session.chdir(session.invoked_from):
        session.run("crossgrad", "demo", *session.posargs)


@nox.session(default=False)
@nox.parametrize("name", [nox.param(name, id=name) for name in ("modern", "pinned") if name in AVAILABLE])
def bench(session, name):
    """Run benchmarks/run.py in both sets, since Thinc and MXNet cannot share one."""
    prepare(session, MATRIX[name])
    session.run("python", ROOT / "benchmarks" / "run.py", *session.posargs)
