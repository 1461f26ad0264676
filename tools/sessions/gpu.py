"""The sessions for a machine with a GPU, which may have no network, and their rehearsal on a CPU."""

import re
import shutil
import sys
import tempfile
import tomllib
from pathlib import Path

import nox

from .environments import distributions, new_environment, requirements, source_of, uv
from .matrix import MATRIX, MODERN, PLUGINS, ROOT, TENSORFLOW, TORCH, Env, latest, pick
from .matrix_tests import run_tests

# The core's dependencies that are compiled for one platform. A GPU machine has its own.
COMPILED = ("numpy", "ml_dtypes")
# A test for a GPU has the mark of that name, or takes the fixture.
FOR_A_GPU = re.compile(r"mark\.gpu\b|def \w+\((self, )?gpu\b")


@nox.session(default=False)
def gpu(session):
    """Run the tests marked `gpu`, on CUDA 12 builds of every framework that has one."""
    if not shutil.which("nvidia-smi"):
        session.error("the GPU tests need an NVIDIA GPU, and nvidia-smi is not on the PATH")
    cuda = {
        "torch": f"{TORCH}+cu126",
        "tensorflow": MODERN["tensorflow"].replace(TENSORFLOW, "tensorflow[and-cuda]"),
        "jax": MODERN["jax"].replace("jax", "jax[cuda12]"),
        "cupy": "cupy-cuda12x",
    }
    modern = MATRIX["modern"]
    # The plugin asks for tensorflow-cpu, which would overwrite the CUDA build.
    overrides = Path(session.create_tmp(), "overrides.txt")
    overrides.write_text("tensorflow-cpu; sys_platform == 'never'\n")
    session.env.update(UV_TORCH_BACKEND="cu126", UV_OVERRIDE=str(overrides))
    run_tests(session, Env("", modern.packages | cuda, (*modern.plugins, "cupy"), ()), "-m", "gpu")


def pack_wheels(session, folder):
    # An isolated model's arrays cross on the CPU, so that plugin has no GPU tests.
    for name in distributions(name for name in PLUGINS if name != "isolate"):
        uv(session, "build", "-q", "--wheel", "--python", sys.executable, "-o", folder, source_of(name))
    (folder / ".gitignore").unlink(missing_ok=True)  # uv's, which would keep the wheels from being copied
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    pure = [each for each in dependencies if not each.startswith(COMPILED)]
    download = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--only-binary=:all:"]
    session.run(*download, "--platform=any", "-d", folder, *pure, external=True)


def files_to_pack():
    yield from (ROOT / name for name in ("conftest.py", "pyproject.toml"))
    yield from ROOT.glob("benchmarks/*.py")
    yield from ROOT.glob("tests/support/*.py")
    for path in (*ROOT.glob("tests/**/test_*.py"), *ROOT.glob("plugins/*/tests/test_*.py")):
        if FOR_A_GPU.search(path.read_text(encoding="utf-8")):
            yield path
            yield from path.parent.glob("conftest.py")


def pack(session, folder):
    if folder.exists() and any(folder.iterdir()):
        if not ((folder / "run.py").exists() and any(folder.glob("wheels/crossgrad-*.whl"))):
            session.error(f"{folder} holds something other than an earlier pack. Name another folder.")
        shutil.rmtree(folder)
    with tempfile.TemporaryDirectory() as scratch:  # so that a failed download leaves no half of a pack
        pack_wheels(session, Path(scratch))
        shutil.copytree(scratch, folder / "wheels")
    (folder / "wheels").chmod(0o755)
    shutil.copy(ROOT / "tools" / "run_gpu_pack.py", folder / "run.py")
    for path in files_to_pack():
        target = folder / path.relative_to(ROOT)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, target)


@nox.session(name="gpu-pack", python=False, default=False)
def gpu_pack(session):
    """Pack all that the GPU tests and benchmarks need, apart from the frameworks, into a folder."""
    if len(session.posargs) > 1:
        session.error("--pack takes one folder at most")
    folder = Path(session.invoked_from, *session.posargs) if session.posargs else ROOT / "build" / "gpu-pack"
    pack(session, folder)
    print(f"Copy {folder} to the machine with the GPU, and run there: python {folder.name}/run.py")


@nox.session(name="gpu-offline", python=False)
def gpu_offline(session):
    """Run the pack of GPU tests in an environment with only torch, JAX and pytest, and without a GPU."""
    with tempfile.TemporaryDirectory() as scratch:
        python, folder = new_environment(session, Path(scratch, "env")), Path(scratch, "pack")
        packages = pick(MODERN, "numpy", "torch", "jax") | latest("pytest")
        uv(session, "pip", "install", "-q", "--python", python, *requirements(session, packages))
        pack(session, folder)
        hidden = {"CUDA_VISIBLE_DEVICES": "", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}

        def run(*args, status):
            options = {"env": hidden, "external": True, "silent": True, "success_codes": [status]}
            print(output := session.run(python, folder / "run.py", *args, **options))
            return output

        output = run("--tb=line", status=1)
        expected = (
            "found torch",
            "found jax",
            "tensorflow",
            "has no device 'gpu:0'",
            "no framework sees a GPU",
        )
        if lacking := [part for part in expected if part not in output]:
            session.error(f"without a GPU, the pack's output lacks {lacking}")
        # The sessions of the matrix run every stand-in, so a few will do here.
        run("--stand-in", "-k", "test_a_host_trains_an_embedded_guest", status=0)
