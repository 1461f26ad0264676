"""A pytest session for each environment of the matrix."""

import json
import os
import shutil
from pathlib import Path

import nox

from .environments import find_python, prepare
from .matrix import AVAILABLE, MATRIX, PINNED, UNAVAILABLE, Env, pick

NO_TESTS = 5  # pytest's status when nothing is selected
# XLA's older code generator compiles a small program in half the time, and one thread is enough for it.
QUICK_XLA_FLAGS = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"


def modules_of(names):
    return json.dumps([AVAILABLE[name].has for name in names if name in AVAILABLE])


def collect_less_garbage(session):
    """Speed up every process of the environment, including those that tests start."""
    folder = Path(session.virtualenv.location)
    site_packages = next(folder.glob("[Ll]ib/**/site-packages"))
    shutil.copy(Path(__file__).with_name("collect_less_garbage.pth"), site_packages)


def run_tests(session, env, *args):
    prepare(session, env)
    session.env["CROSSGRAD_TEST_HAS"] = " ".join(env.has)
    # Tests that someone picks for a session run in it, unless `./dev test` gives the choice to every session.
    shared = bool(os.environ.get("CROSSGRAD_TEST_ALL_SESSIONS"))
    if shared or not session.posargs:
        session.env["CROSSGRAD_TEST_ELSEWHERE"] = modules_of(env.leaves_to)
        session.env["CROSSGRAD_TEST_SLOW_ELSEWHERE"] = modules_of(env.leaves_slow_to)
    if not UNAVAILABLE:
        session.env["CROSSGRAD_TEST_MATRIX"] = json.dumps([each.has for each in MATRIX.values()])
    session.env["KERAS_BACKEND"] = env.keras_backend or "tensorflow"
    if "jax" in env.packages:
        args = ("-p", "jax_compilation_plugin", *args)
    # A framework's own session keeps the settings that users have, for compiling and for exiting.
    if len(env.plugins) > 1:
        collect_less_garbage(session)
        session.env["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
        session.env["CROSSGRAD_TEST_XLA_FLAGS"] = QUICK_XLA_FLAGS
    if env.keras_backend:
        args = ("-o", "testpaths=plugins/crossgrad-keras", *args)
    scratch = Path(session.virtualenv.location)
    session.env["HYPOTHESIS_STORAGE_DIRECTORY"] = str(scratch / "hypothesis")
    options = ["-q", "-p", "matrix_plugin", "-o", f"cache_dir={scratch / 'pytest'}", *args, *session.posargs]
    session.run("pytest", *options, success_codes=[0, NO_TESTS] if shared and session.posargs else [0])


def add_tests(name, env, python=None):
    def tests(session):
        run_tests(session, env)

    tests.__doc__ = env.about
    nox.session(name=name, python=python, tags=["pytest"])(tests)


for name, env in AVAILABLE.items():
    if name != "core":
        add_tests(name, env)

for version in ("3.11", "3.12", "3.13"):
    if python := find_python(version):
        oldest = pick(PINNED, "numpy") if version == "3.11" else {}
        env = Env(f"The core alone, on Python {version}.", oldest, leaves_to=())
        # Without the dot, or tox would look for that interpreter itself.
        add_tests(f"core-{version.replace('.', '')}", env, python)
