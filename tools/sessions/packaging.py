"""Sessions that install crossgrad as its users do."""

import json
import os
import re
import shutil
import sys
import tempfile
import zipfile
from pathlib import Path

import nox

from .documented_installs import new_clone
from .environments import distributions, new_environment, source_of, uv
from .matrix import INTEL, LINUX, MODERN, PINNED, PLUGINS, ROOT, WITH_MXNET, pick

TRITON = "triton==3.7.*"  # what the CUDA build of the tested torch brings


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


def check_demo(session, python, plugins, variables=None):
    """Run the installed command in an empty folder, which it must leave empty."""
    with tempfile.TemporaryDirectory() as folder, session.chdir(folder):
        program = Path(python).with_name("crossgrad")
        output = session.run(program, "demo", env=variables, external=True, silent=True)
        print(output)
        if os.listdir():
            session.error("the demo left a file behind")
    stages = [name for name in ("torch", "tensorflow", "mxnet") if name in plugins]
    if f"stages: {', '.join(stages) or 'none (built-in layers only)'}\n" not in output:
        session.error("the demo lacks a stage")
    accuracy = output.partition("test accuracy: ")[2].split()[0]
    if float(accuracy) < 0.95:
        session.error("the demo's accuracy is below 0.95")
    if stages and not re.search(
        rf"for (\d+) of \1 digits\ntest accuracy in {stages[0]}: {accuracy}\n", output
    ):
        session.error("the demo's translated model is missing, or gives other answers")


def check_plugins_load(session, clone, plugins):
    needs_backend = "keras" in plugins and "tensorflow" not in plugins
    backend = next(name for name in ("jax", "torch") if name in plugins) if needs_backend else "tensorflow"
    command = clone.python, "-m", "crossgrad", "plugins", "--json"
    listing = session.run(
        *command, env=clone.variables | {"KERAS_BACKEND": backend}, external=True, silent=True
    )
    rows = {row["name"]: row for row in json.loads(listing)}
    failed = {name: row["error"] for name, row in rows.items() if row["error"]}
    if "cupy" in failed and rows["cupy"]["framework_version"]:
        del failed["cupy"]  # It is installed, and there may be no GPU.
    if set(rows) != {"numpy", *plugins} or failed:
        session.error(f"that gives the plugins {', '.join(rows)}, and these cannot load: {failed}")


@nox.session(name="git-demo", python=False)
def git_demo(session):
    """Run the docs' install commands that have the demo extra, as typed, and the demo after each."""
    with new_clone(session) as clone:
        commands = [command for command in clone.commands() if command.has_demo]
        for part in ("$REPO", "./plugins/crossgrad-torch", "./plugins/crossgrad-mxnet"):
            if not any(part in command.arguments for command in commands):
                session.error(f"the docs have no command with both [demo] and {part}")
        for command in (command for command in commands if command.can_run_here):
            # Isolated builds are slow, and the commands without MXNet already prove them.
            clone.install(command, isolated_builds="mxnet" not in command.plugins)
            # MXNet comes with the older TensorFlow, after which triton crashes unless crossgrad steps in.
            with_triton = LINUX and INTEL and {"mxnet", "tensorflow", "torch"} <= set(command.plugins)
            if with_triton:
                uv(session, "pip", "install", "-q", "-p", clone.python, TRITON)
            check_demo(session, clone.python, command.plugins, clone.variables)
            if with_triton:
                with tempfile.TemporaryDirectory() as cache:
                    program = Path(__file__).with_name("with_triton.py")
                    variables = clone.variables | {"TRITON_CACHE_DIR": cache}
                    # Without -P, packaging.py here would hide the library of that name.
                    session.run(clone.python, "-P", program, env=variables, external=True, silent=True)


@nox.session(name="git-plugins", python=False)
def git_plugins(session):
    """Run the docs' other install commands as typed, and see that each plugin brings its framework."""
    with new_clone(session) as clone:
        commands = [command for command in clone.commands() if not command.has_demo]
        if missing := set(PLUGINS).difference(*(command.plugins for command in commands)):
            session.error(f"the docs have no command that installs {', '.join(sorted(missing))}")
        for command in (command for command in commands if command.can_run_here):
            clone.install(command, isolated_builds=False)
            check_plugins_load(session, clone, command.plugins)


def check_wheel(session, name, wheel):
    with zipfile.ZipFile(wheel) as archive:
        held = set(archive.namelist())
    if not {"py.typed", "LICENSE"} <= {Path(each).name for each in held}:
        session.error(f"the wheel of {name} lacks py.typed or its licence")
    folder = ROOT / "core" if name == "crossgrad" else source_of(name)
    modules = {
        path.relative_to(folder).as_posix() for path in (folder / name.replace("-", "_")).rglob("*.py")
    }
    if missing := modules - held:
        session.error(f"the wheel of {name} lacks {', '.join(sorted(missing))}")


def check_lone_plugins(session, wheels):
    """Without the core, each plugin must say what to do, and refuse a stranger's package of its name."""
    with tempfile.TemporaryDirectory() as folder:
        for version in ("0.1.0", "0.1.9"):
            with zipfile.ZipFile(Path(folder, f"crossgrad-{version}-py3-none-any.whl"), "w") as stranger:
                info = f"crossgrad-{version}.dist-info"
                stranger.writestr(
                    f"{info}/METADATA", f"Metadata-Version: 2.1\nName: crossgrad\nVersion: {version}\n"
                )
                stranger.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\n")
        pip = "python", "-m", "pip", "install", "--dry-run", "--no-index", "--find-links", folder
        for name in distributions(PLUGINS)[1:]:
            output = session.run(*pip, wheels[name], success_codes=[1], silent=True, log=False)
            if not re.search(r"No matching distribution .*install\.core\.from\.clone", output):
                session.error(f"without the core, pip says of {name}:\n{output}")


@nox.session
def dist(session):
    """Build and check every sdist and wheel, in dist/, and run the demo from the core's wheel."""
    session.install("twine", "pip")
    output = ROOT / "dist"
    shutil.rmtree(output, ignore_errors=True)
    for name in distributions(PLUGINS):
        # Each wheel is built from its sdist, which proves the sdist whole.
        uv(session, "build", "-q", "--python", sys.executable, "-o", output, source_of(name))
    session.run("twine", "--no-color", "check", "--strict", *sorted(output.glob("crossgrad*")))
    wheels = {path.name.partition("-")[0].replace("_", "-"): path for path in output.glob("*.whl")}
    for name, wheel in wheels.items():
        check_wheel(session, name, wheel)
    check_lone_plugins(session, wheels)
    with tempfile.TemporaryDirectory() as folder:
        python = new_environment(session, folder)
        uv(session, "pip", "install", "-q", "--python", python, f"{wheels['crossgrad']}[demo]")
        check_demo(session, python, ())
