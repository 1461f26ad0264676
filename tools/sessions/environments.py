"""Makes environments. uv installs by hard links, so that many cost little more than one."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from .matrix import ENVS, LINUX, MATRIX, ROOT, TOOLS, TORCH


def find_python(version):
    """Return a working interpreter of that version, or None. pyenv's shims exist for inactive ones too."""
    if version == "{}.{}".format(*sys.version_info):
        return sys.executable
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    installed = sorted(pyenv.glob(f"versions/{version}.*/bin/python"), reverse=True)
    for candidate in filter(None, [shutil.which(f"python{version}"), *installed]):
        if subprocess.run([candidate, "-c", ""], capture_output=True).returncode == 0:
            return str(candidate)
    return None


def python_in(folder):
    return str(Path(folder, "Scripts/python.exe" if os.name == "nt" else "bin/python"))


def python_of(session):
    return python_in(session.virtualenv.location)


def uv(session, *args):
    program = shutil.which("uv", path=Path(sys.executable).parent) or "uv"
    session.run_install(program, *args, external=True, log=False)


def cpu_build(requirement):
    """Return a requirement for the CPU build of one version of torch, or None if pip finds none.

    pip fetches it once, since uv does not read pip's settings.
    """
    if not LINUX:
        return requirement  # only on Linux is the default build a CUDA one
    folder = ENVS / "downloads" / f"{requirement.replace('==', '-')}-{sys.implementation.cache_tag}"
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            download = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", f"{scratch}/wheel"]
            if subprocess.run([*download, f"{requirement}+cpu"], capture_output=True).returncode:
                return None
            # Another session may have got there first.
            with contextlib.suppress(OSError):
                Path(scratch, "wheel").rename(folder)
    return str(next(folder.glob("*.whl")))


def torch_wheel(session):
    """Return a requirement for the tested version of torch, in its CPU build if there is one."""
    if wheel := cpu_build(TORCH):
        return wheel
    session.warn(
        f"pip finds no CPU build of {TORCH}, so this takes the default one, of several GB. "
        "To avoid that, set PIP_EXTRA_INDEX_URL to PyTorch's index of CPU builds."
    )
    return TORCH


def source_of(name):
    return ROOT if name == "crossgrad" else ROOT / "plugins" / name


def distributions(plugins):
    return ["crossgrad", *(f"crossgrad-{name}" for name in plugins)]


def requirements(session, packages):
    return [torch_wheel(session) if each == TORCH else each for each in packages.values()]


def install(session, packages, plugins, python=None):
    """Install packages, and newly built wheels of the core and these plugins."""
    names = distributions(plugins)
    session.log(f"Installing {', '.join([*packages.values(), *names])}")
    with tempfile.TemporaryDirectory() as folder:
        for name in names:
            uv(session, "build", "-q", "--wheel", "--python", sys.executable, "-o", folder, source_of(name))
        wanted = [*requirements(session, packages), *Path(folder).glob("*.whl")]
        anew = [f"--reinstall-package={name}" for name in names]
        options = ["--exact", "-p", python or python_of(session), *anew]
        if "tf_keras" in packages and packages["tensorflow"].startswith("tensorflow-cpu"):
            # tf_keras asks for `tensorflow`, which would overwrite the files of `tensorflow-cpu`.
            overrides = Path(folder, "overrides.txt")
            overrides.write_text("tensorflow; sys_platform == 'never'\n")
            options += ["--override", overrides]
        uv(session, "pip", "install", "-q", *options, *wanted)


def new_environment(session, folder, python=sys.executable):
    uv(session, "venv", "-q", "--allow-existing", "--python", python, folder)
    return python_in(folder)


def prepare(session, env):
    install(session, TOOLS | env.packages, env.plugins)
    if env.mxnet_worker:
        worker = new_environment(session, ENVS / f"{session.name}-mxnet-worker")
        install(session, MATRIX["mxnet"].packages, ("mxnet", "isolate"), worker)
        session.env["CROSSGRAD_TEST_MXNET_PYTHON"] = worker
