"""Telling whether a second run of a model gave the first one's numbers."""

from __future__ import annotations

import numpy as np

from .._kernel.arrays import NDArray


def close_in_each_element(first: NDArray, second: NDArray, relative: float, absolute: float = 0.0) -> bool:
    """Compare each element to a fraction of its own size, or of an ordinary element's. NaN equals NaN."""
    first, second = first.astype(complex), second.astype(complex)
    # An element near zero may be a difference of ordinary ones, and have their error. The largest element is
    # no measure of those, since a mask's -1e9 would then hide every difference.
    magnitudes = np.unique(np.abs(first[np.isfinite(first) & (first != 0)]))
    ordinary = magnitudes[len(magnitudes) // 4] if len(magnitudes) else 0
    return np.allclose(first, second, rtol=relative, atol=relative * ordinary + absolute, equal_nan=True)
