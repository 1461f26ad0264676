"""Sessions that install crossgrad as its users do."""

import json
import os
import shutil
import sys
import tempfile
import zipfile
from pathlib import Path

import nox

from .environments import distributions, new_environment, requirements, source_of, uv
from .matrix import DEMO, MODERN, PINNED, PLUGINS, ROOT, UNAVAILABLE, WITH_MXNET, pick


def demo_set(session):
    """Return the demo's packages and plugins."""
    if WITH_MXNET:
        return pick(PINNED, "numpy", "torch", "tensorflow", "keras", "mxnet"), (
            "torch",
            "tensorflow",
            "mxnet",
        )
    session.warn("MXNet cannot be installed for this Python, so this uses the modern set, without it.")
    return pick(MODERN, "numpy", "torch", "tensorflow", "keras"), ("torch", "tensorflow")


def check_demo(session, python, plugins):
    """Run the installed command in an empty folder, which it must leave empty."""
    with tempfile.TemporaryDirectory() as folder, session.chdir(folder):
        output = session.run(Path(python).with_name("crossgrad"), "demo", external=True, silent=True)
        print(output)
        accuracy = float(output.partition("test accuracy: ")[2].split()[0])
        if f"stages: {', '.join(plugins)}\n" not in output or accuracy < 0.95 or os.listdir():
            session.error("the demo lacks a stage, is below 0.95 or left a file behind")


def git_requirement(name):
    """Return what installs a distribution as it was last committed."""
    url = f"git+{ROOT.as_uri()}"
    return f"{name} @ {url}" if name == "crossgrad" else f"{name} @ {url}#subdirectory=plugins/{name}"


def require_git(session):
    if not (shutil.which("git") and (ROOT / ".git").exists()):
        session.skip("this is not a git checkout")


@nox.session(name="git-plugins", python=False)
def git_plugins(session):
    """Install each plugin from a git URL with only its own framework, and see that it loads."""
    require_git(session)
    for name in (name for name in PLUGINS if name not in UNAVAILABLE):
        with tempfile.TemporaryDirectory() as folder, session.chdir(folder):
            python = new_environment(session, "env")
            # A plugin must bring its framework. torch is named only to get its CPU build.
            builds = pick(MODERN, name) if name == "torch" else {}
            plugins = [name, "jax"] if name == "keras" else [name]  # Keras needs a back end
            wanted = [*requirements(session, builds), *map(git_requirement, distributions(plugins))]
            # Without --no-sources, uv takes a plugin with dynamic dependencies for part of a workspace.
            uv(session, "pip", "install", "-q", "--no-sources", "--python", python, *wanted)
            command = python, "-m", "crossgrad", "plugins", "--json"
            variables = {"KERAS_BACKEND": "jax" if name == "keras" else "tensorflow"}
            listing = session.run(*command, env=variables, external=True, silent=True)
            errors = {row["name"]: row["error"] for row in json.loads(listing)}
            # Without an extra to choose a CUDA version there is no CuPy, which the plugin must say.
            failed = {each for each, error in errors.items() if error}
            if set(errors) != {"numpy", *plugins} or failed != {"cupy"}.intersection(plugins):
                session.error(f"crossgrad-{name} alone gives {errors}")


@nox.session(name="git-demo", python=False)
def git_demo(session):
    """Install from a git URL with pip, outside the checkout, and run the demo there."""
    require_git(session)
    packages, plugins = demo_set(session)
    with tempfile.TemporaryDirectory() as folder, session.chdir(folder):
        python = new_environment(session, Path(folder, "env"))
        uv(session, "pip", "install", "-q", "-p", python, "pip", *requirements(session, packages | DEMO))
        core, *others = map(git_requirement, distributions(plugins))
        core = core.replace("crossgrad", "crossgrad[demo]", 1)
        session.run(python, "-m", "pip", "install", "-q", "--no-compile", core, *others, external=True)
        check_demo(session, python, plugins)


@nox.session
def dist(session):
    """Build and check every sdist and wheel, in dist/, and run the demo from them outside the checkout."""
    session.install("twine")
    output = ROOT / "dist"
    shutil.rmtree(output, ignore_errors=True)
    for name in distributions(PLUGINS):
        # Each wheel is built from its sdist, which proves the sdist whole.
        uv(session, "build", "-q", "--python", sys.executable, "-o", output, source_of(name))
    session.run("twine", "--no-color", "check", "--strict", *sorted(output.glob("crossgrad*")))
    wheels = {path.name.partition("-")[0].replace("_", "-"): path for path in output.glob("*.whl")}
    for name, wheel in wheels.items():
        with zipfile.ZipFile(wheel) as archive:
            if not {"py.typed", "LICENSE"} <= {Path(each).name for each in archive.namelist()}:
                session.error(f"the wheel of {name} lacks py.typed or its licence")
    packages, plugins = demo_set(session)
    with tempfile.TemporaryDirectory() as folder:
        python = new_environment(session, folder)
        core, *others = (wheels[name] for name in distributions(plugins))
        wanted = [*requirements(session, packages), f"{core}[demo]", *others]
        uv(session, "pip", "install", "-q", "--python", python, *wanted)
        check_demo(session, python, plugins)
