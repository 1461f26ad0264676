"""Keeps triton from ending the process beside TensorFlow 2.21.

Each holds its own build of LLVM, and that TensorFlow offers its build to every library that is loaded later.
triton 3.7 takes it, and crashes. triton comes with torch's CUDA build, and torch imports it unasked, as when
it makes an optimizer.
"""

import contextlib
import ctypes
import os
import sys
import warnings
from importlib import metadata
from importlib.machinery import PathFinder
from pathlib import Path

from crossgrad import CrossgradWarning

_FIRST_THAT_CRASHES = (3, 7)


def keep_triton_from_crashing() -> None:
    """Load triton's library now, bound to its own LLVM. Its Python package finds it already loaded."""
    if sys.platform != "linux" or "triton" in sys.modules or not _tensorflow_shares_llvm():
        return
    library = _library_at_risk()
    if library is None:
        return
    # If the library cannot be loaded, torch finds that out for itself and does without it.
    with contextlib.suppress(OSError):
        if "tensorflow" not in sys.modules:
            ctypes.CDLL(library)
        elif not _is_malloc_replaced():
            # The library then prefers its own symbols, and its dependencies', to those of the process.
            ctypes.CDLL(library, os.RTLD_DEEPBIND)
        else:
            _hide_triton()


def _tensorflow_shares_llvm() -> bool:
    """Return whether the installed TensorFlow has the module that makes its symbols global."""
    spec = PathFinder.find_spec("tensorflow")
    folders = spec.submodule_search_locations if spec else None
    return any(Path(folder, "python/pywrap_dlopen_global_flags.py").exists() for folder in folders or ())


def _library_at_risk() -> str | None:
    try:
        triton = metadata.distribution("triton")
    except metadata.PackageNotFoundError:
        return None
    version = tuple(map(int, triton.version.split(".")[:2]))
    return str(triton.locate_file("triton/_C/libtriton.so")) if version >= _FIRST_THAT_CRASHES else None


def _is_malloc_replaced() -> bool:
    """With an allocator such as tcmalloc, RTLD_DEEPBIND would have one allocator free the other's memory."""
    in_use, standard = (ctypes.CDLL(name).malloc for name in (None, "libc.so.6"))
    return ctypes.cast(in_use, ctypes.c_void_p).value != ctypes.cast(standard, ctypes.c_void_p).value


def _hide_triton() -> None:
    sys.modules["triton"] = None  # type: ignore[assignment]
    warnings.warn(
        "triton would crash after this version of TensorFlow, so it is switched off, and torch.compile "
        "cannot compile for a GPU. Import triton before TensorFlow and Keras, or install TensorFlow 2.22.",
        CrossgradWarning,
        stacklevel=1,
    )
