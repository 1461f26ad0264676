"""The versions that are tested, and the environments that hold them."""

import platform
import sys
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).parents[2]
ENVS = ROOT / ".envs"

INTEL = platform.machine().lower() in ("x86_64", "amd64")
LINUX = sys.platform == "linux"
# MXNet needs NumPy 1, which has no wheel for Python 3.13, and has none itself for Windows or Apple silicon.
WITH_MXNET = sys.version_info < (3, 13) and (LINUX or (sys.platform == "darwin" and INTEL))
TENSORFLOW = "tensorflow-cpu" if LINUX and INTEL else "tensorflow"
TORCH = "torch==2.13.0"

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
        leaves_slow_to: The same, for tests that are marked `slow`.
        mxnet_worker: Whether to make a second environment, for a Gluon block in isolation.
        keras_backend: What Keras runs on, if not TensorFlow. Only the tests of crossgrad-keras then run.
    """

    about: str
    packages: dict[str, str] = field(default_factory=dict)
    plugins: tuple[str, ...] = ()
    leaves_to: tuple[str, ...] = ("core",)
    leaves_slow_to: tuple[str, ...] = ()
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
# Those marked `slow` run once.
# The longest come first, so that sessions run side by side end together.
MATRIX = {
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
    "pinned": Env(
        "Every framework in one process, on NumPy 1.26.",
        PINNED | DEMO | ONNX | latest("optax", "h5py", "ruff"),
        ("torch", "tensorflow", "mxnet", "jax", "keras", "isolate"),
        leaves_to=("core", "torch", "mxnet", "isolate"),
        leaves_slow_to=("modern",),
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
