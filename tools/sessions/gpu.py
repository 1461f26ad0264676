"""The session for a machine with a GPU."""

import shutil
from pathlib import Path

import nox

from .matrix import MATRIX, MODERN, TENSORFLOW, TORCH, Env
from .matrix_tests import run_tests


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
