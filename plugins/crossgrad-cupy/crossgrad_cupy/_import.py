"""Imports CuPy, or says which of CuPy, the driver and a GPU is missing."""

import importlib
from typing import Any

from crossgrad import PluginError

INSTALL = 'pip install "./plugins/crossgrad-cupy[cuda12]"'


def import_cupy() -> Any:
    try:
        return importlib.import_module("cupy")
    except ImportError as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "cupy":
            raise PluginError(
                f"CuPy is not installed. Install it for your CUDA version (in a checkout: `{INSTALL}`, or "
                "[cuda13]), then restart Python."
            ) from error
        raise PluginError(f"CuPy is installed, but importing it failed: {error}") from error


def import_cupy_with_gpu() -> Any:
    cupy = import_cupy()
    runtime = cupy.cuda.runtime
    try:
        runtime.getDeviceCount()  # raises, too, where there are none
        return cupy
    except RuntimeError as error:
        cause = error
    # CUDA reports a missing driver as an outdated one. Only the version tells them apart.
    if not runtime.driverGetVersion():
        raise PluginError(
            "CuPy is installed, but this machine has no NVIDIA driver. Install one, or stay on the CPU."
        ) from cause
    raise PluginError(
        f"CuPy and an NVIDIA driver are installed, but CuPy finds no GPU that it can use ({cause}). "
        "Check `nvidia-smi`, CUDA_VISIBLE_DEVICES, and that the driver supports CuPy's CUDA version."
    ) from cause
