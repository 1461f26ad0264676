"""The test matrix. `./dev`, tox and CI all run these sessions.

Tests run against built wheels, never the source tree. uv installs by hard links, so that many environments
cost little more than one.
"""

import contextlib
import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import zipfile
from dataclasses import dataclass, field
from pathlib import Path

import nox

ROOT = Path(__file__).parent
ENVS = ROOT / ".envs"

# uv installs no bytecode. If none is cached either, every new process compiles its frameworks again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

nox.needs_version = ">=2025.10.16"
nox.options.default_venv_backend = "uv"
nox.options.download_python = "never"
nox.options.envdir = str(ENVS)
nox.options.reuse_venv = "yes"

INTEL = platform.machine().lower() in ("x86_64", "amd64")
LINUX = sys.platform == "linux"
# MXNet needs NumPy 1, which has no wheel for Python 3.13, and has none itself for Windows or Apple silicon.
WITH_MXNET = sys.version_info < (3, 13) and (LINUX or (sys.platform == "darwin" and INTEL))
TENSORFLOW = "tensorflow-cpu" if LINUX and INTEL else "tensorflow"
TORCH = "torch==2.13.0"
NO_TESTS = 5  # pytest's status when nothing is selected

# Each set maps a module, as `pytest.mark.needs` names it, to the requirement that provides it.
PINNED = {
    "numpy": "numpy==1.26.4",
    "torch": TORCH,
    "tensorflow": f"{TENSORFLOW}==2.21.0",
    "keras": "keras==3.15.1",
    "jax": "jax==0.7.1",
    "mxnet": "mxnet==1.9.1",
}
MODERN = {
    "numpy": "numpy==2.4.*",
    "torch": TORCH,
    "tensorflow": f"{TENSORFLOW}==2.22.*",
    "keras": "keras==3.16.*",
    "jax": "jax==0.10.*",
    "flax": "flax==0.12.*",
    "thinc": "thinc==10.*",
}
KERAS_2 = {"tf_keras": "tf_keras==2.22.*"}
JAX_LIBRARIES = {"haiku": "dm-haiku", "orbax": "orbax-checkpoint"}
SPACY = {"spacy": "spacy==3.8.*", "thinc": "thinc==8.3.*"}
DEMO = {"sklearn": "scikit-learn", "matplotlib": "matplotlib", "tqdm": "tqdm"}
ONNX = {"onnxscript": "onnxscript", "onnxruntime": "onnxruntime"}
PLUGINS = sorted(path.name.removeprefix("crossgrad-") for path in ROOT.glob("plugins/crossgrad-*"))


def pick(versions, *modules):
    return {module: versions[module] for module in modules}


def latest(*modules):
    return {module: module for module in modules}


TOOLS = latest("pytest", "hypothesis", "scipy", "safetensors", "hatchling", "pip")
CORE_DEPENDENCIES = ("numpy", "pluggy", "catalogue", "ml_dtypes", "array_api_compat")


@dataclass
class Env:
    """An environment of the matrix.

    Attributes:
        about: What `./dev list` says.
        packages: Requirements by module.
        plugins: The plugins to install.
        leaves_to: Other environments. A test that one of those can run is left out here.
        mxnet_worker: Whether to make a second environment, for a Gluon block in isolation.
        keras_backend: What Keras runs on, if not TensorFlow. Only the tests of crossgrad-keras then run.
    """

    about: str
    packages: dict[str, str] = field(default_factory=dict)
    plugins: tuple[str, ...] = ()
    leaves_to: tuple[str, ...] = ("core",)
    mxnet_worker: bool = False
    keras_backend: str | None = None

    @property
    def has(self):
        plugins = [f"crossgrad_{name}" for name in self.plugins]
        worker = ["mxnet_worker"] if self.mxnet_worker else []
        return sorted({*CORE_DEPENDENCIES, *TOOLS, *self.packages, *plugins, *worker})


def alone(plugin, packages):
    return Env(f"crossgrad-{plugin} with only its own framework.", packages, (plugin,))


def keras_on(backend):
    """The other framework is there as a foreign host and guest."""
    return Env(
        f"crossgrad-keras with Keras on {backend}, and without TensorFlow.",
        pick(MODERN, "keras", "jax", "torch") | latest("h5py", "optax"),
        ("keras", "jax", "torch"),
        leaves_to=("core", "jax", "torch"),
        keras_backend=backend,
    )


# Tests of one framework run once for each version of it, and tests that cross frameworks run in both sets.
# The longest come first, so that sessions run side by side end together.
MATRIX = {
    "pinned": Env(
        "Every framework in one process, on NumPy 1.26.",
        PINNED | DEMO | ONNX | latest("optax", "h5py", "ruff"),
        ("torch", "tensorflow", "mxnet", "jax", "keras", "isolate"),
        leaves_to=("core", "torch", "mxnet", "isolate"),
    ),
    "modern": Env(
        "Everything but MXNet, on NumPy 2.",
        MODERN
        | KERAS_2
        | DEMO
        | ONNX
        | JAX_LIBRARIES
        | latest("transformers", "accelerate", "optax", "equinox", "pandas", "autograd", "h5py", "ruff"),
        ("torch", "tensorflow", "jax", "keras", "thinc", "isolate"),
        leaves_to=("core", "torch", "tensorflow", "jax", "thinc", "isolate"),
        mxnet_worker=WITH_MXNET,
    ),
    "tensorflow": alone("tensorflow", pick(MODERN, "tensorflow", "keras") | latest("h5py")),
    "jax": alone("jax", pick(MODERN, "jax")),
    "torch": alone("torch", pick(MODERN, "torch")),
    "keras-jax": keras_on("jax"),
    "keras-torch": keras_on("torch"),
    "mxnet": alone("mxnet", pick(PINNED, "mxnet", "numpy")),
    "isolate": alone("isolate", {}),
    "spacy": Env(
        "spaCy 3.8 and its Thinc, with TensorFlow.",
        SPACY | pick(MODERN, "tensorflow", "keras") | latest("h5py") | pick(DEMO, "sklearn", "tqdm"),
        ("thinc", "tensorflow"),
        leaves_to=("core", "tensorflow"),
    ),
    "thinc": alone("thinc", pick(MODERN, "thinc")),
    "cupy": alone("cupy", {}),
    "cupy-cuda": Env("crossgrad-cupy with CuPy installed.", {"cupy": "cupy-cuda12x"}, ("cupy",)),
    "core": Env("The core alone.", leaves_to=()),
}
UNAVAILABLE = {*(() if WITH_MXNET else ("pinned", "mxnet")), *(() if LINUX else ("cupy-cuda",))}
AVAILABLE = {name: env for name, env in MATRIX.items() if name not in UNAVAILABLE}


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


def torch_wheel(session):
    """Return a requirement for torch's CPU build, which pip fetches once: uv does not read pip's settings."""
    if not LINUX:
        return TORCH  # only on Linux is the default build a CUDA one
    folder = ENVS / "downloads" / f"{TORCH.replace('==', '-')}-{sys.implementation.cache_tag}"
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            download = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", f"{scratch}/wheel"]
            if subprocess.run([*download, f"{TORCH}+cpu"]).returncode:
                session.warn(
                    f"pip finds no CPU build of {TORCH}, so this takes the default one, of several GB. "
                    "To avoid that, set PIP_EXTRA_INDEX_URL to PyTorch's index of CPU builds."
                )
                return TORCH
            # Another session may have got there first.
            with contextlib.suppress(OSError):
                Path(scratch, "wheel").rename(folder)
    return str(next(folder.glob("*.whl")))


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


def new_environment(session, folder):
    uv(session, "venv", "-q", "--allow-existing", "--python", sys.executable, folder)
    return python_in(folder)


def prepare(session, env):
    install(session, TOOLS | env.packages, env.plugins)
    if env.mxnet_worker:
        worker = new_environment(session, ENVS / f"{session.name}-mxnet-worker")
        install(session, MATRIX["mxnet"].packages, ("mxnet", "isolate"), worker)
        session.env["CROSSGRAD_TEST_MXNET_PYTHON"] = worker


def run_tests(session, env, *args):
    prepare(session, env)
    session.env["CROSSGRAD_TEST_HAS"] = " ".join(env.has)
    # Tests that someone picks for a session run in it, unless `./dev test` gives the choice to every session.
    shared = bool(os.environ.get("CROSSGRAD_TEST_ALL_SESSIONS"))
    if shared or not session.posargs:
        others = [AVAILABLE[name].has for name in env.leaves_to if name in AVAILABLE]
        session.env["CROSSGRAD_TEST_ELSEWHERE"] = json.dumps(others)
    if not UNAVAILABLE:
        session.env["CROSSGRAD_TEST_MATRIX"] = json.dumps([each.has for each in MATRIX.values()])
    session.env["KERAS_BACKEND"] = env.keras_backend or "tensorflow"
    if "jax" in env.packages and len(env.plugins) > 1:
        # These tests compile thousands of tiny programs and run each once. JAX's own session optimises.
        session.env["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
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


def source_path():
    return os.pathsep.join([str(ROOT / "core"), *(str(source_of(f"crossgrad-{name}")) for name in PLUGINS)])


@nox.session
def types(session):
    """Run mypy on the source of the core and of every plugin, and on a call of each of their hooks."""
    install(
        session,
        MODERN | DEMO | JAX_LIBRARIES | latest("equinox", "pytest", "safetensors") | {"mypy": "mypy==2.5.*"},
        (),
    )
    session.run("mypy", *session.posargs)
    calls = Path(session.create_tmp(), "hook_calls.py")
    calls.write_text(session.run("python", ROOT / "tools" / "hook_calls.py", silent=True))
    session.run("mypy", calls, env={"MYPYPATH": source_path()})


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
    packages, plugins = demo_set(session)
    install(session, packages | DEMO, plugins)
    with session.chdir(session.invoked_from):
        session.run("crossgrad", "demo", *session.posargs)


@nox.session(default=False)
@nox.parametrize("name", [nox.param(name, id=name) for name in ("modern", "pinned") if name in AVAILABLE])
def bench(session, name):
    """Run benchmarks/run.py in both sets, since Thinc and MXNet cannot share one."""
    prepare(session, MATRIX[name])
    session.run("python", ROOT / "benchmarks" / "run.py", *session.posargs)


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
    # TensorFlow and JAX would each take most of the memory for themselves.
    session.env.update(TF_FORCE_GPU_ALLOW_GROWTH="true", XLA_PYTHON_CLIENT_PREALLOCATE="false")
    # Newer GPUs round float32 products to 10 bits by default, which the tests' tolerances do not allow.
    session.env.update(NVIDIA_TF32_OVERRIDE="0", JAX_DEFAULT_MATMUL_PRECISION="highest")
    # The plugin asks for tensorflow-cpu, which would overwrite the CUDA build.
    overrides = Path(session.create_tmp(), "overrides.txt")
    overrides.write_text("tensorflow-cpu; sys_platform == 'never'\n")
    session.env.update(UV_TORCH_BACKEND="cu126", UV_OVERRIDE=str(overrides))
    run_tests(session, Env("", modern.packages | cuda, (*modern.plugins, "cupy"), ()), "-m", "gpu")
