"""Two habits of NVIDIA's libraries that must be turned off at times."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch

from crossgrad.plugin import hookimpl


class _WithoutCudnn(contextlib.ContextDecorator):
    """Turns cuDNN off. The setting is the whole process's, so the last thread to leave puts it back."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._was_enabled = torch.backends.cudnn.enabled
                torch.backends.cudnn.enabled = False
            self._users += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                torch.backends.cudnn.enabled = self._was_enabled


# cuDNN's RNNs have no backward pass in inference mode, and no second derivative in either mode.
without_cudnn = _WithoutCudnn()


def _put_back(products: Any, precision: str) -> None:
    """A setting that has followed `torch.backends.fp32_precision` reads like it, and must follow it again."""
    products.fp32_precision = "none"
    if products.fp32_precision != precision:
        products.fp32_precision = precision


@contextlib.contextmanager
def _without_tf32() -> Iterator[None]:
    backends: Any = torch.backends
    both_products = backends.cuda.matmul, backends.mkldnn.matmul
    # cuDNN has settings for TF32 too, but once they have been set, nothing brings back their defaults.
    with without_cudnn, contextlib.ExitStack() as stack:
        for products in both_products:
            stack.callback(_put_back, products, products.fp32_precision)
        # torch has an older setting too, and whatever reads it raises unless it agrees with the newer ones.
        with contextlib.suppress(RuntimeError):
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        for products in both_products:
            products.fp32_precision = "ieee"
        yield


@hookimpl
def full_precision() -> contextlib.AbstractContextManager[None]:
    return _without_tf32()
