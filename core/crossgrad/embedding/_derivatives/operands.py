"""A host's portable operands as arrays that a guest's pass takes, without a trip to the CPU."""

from typing import Any

import numpy as np

from ..._kernel.arrays import DType, Portable
from ..._kernel.convert import admit
from ..._training.layer_set import LayerSet


def as_operand(array: Portable, layers: LayerSet, dtype: DType | None = None) -> Any:
    """Return a device array in the framework of the first layer on its device, and any other as NumPy's.

    It is not left in the host's framework, which may be unable to compute while it is calling back.
    """
    dtype = array.dtype if dtype is None else dtype
    if not isinstance(array, np.ndarray):
        for _, layer in layers:
            if layer.device == array.device:
                return admit([array], layer.framework, array.device, private=False, dtypes=[dtype])[0]
        array = array.to_numpy()
    return array.astype(dtype, copy=False)
