"""CuPy for crossgrad. Importing this module does not import CuPy."""

from crossgrad.plugin import Plugin

from ._allocators import current_allocator, use_allocator
from ._compat import INSTALL

__all__ = ["current_allocator", "plugin", "use_allocator"]

plugin = Plugin(
    module="cupy",
    hooks=("crossgrad_cupy._arrays", "crossgrad_cupy._optimizers", "crossgrad_cupy._random"),
    array_types=("cupy.ndarray", "cupyx.scipy.sparse.spmatrix", "cupyx.scipy.sparse.sparray"),
    install=INSTALL,
    borrows=False,
    numpy_on_gpu=True,
)
