"""Two habits of NVIDIA's libraries that must be turned off at times."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from crossgrad.plugin import hookimpl


@contextlib.contextmanager
def _setting(owner: Any, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextlib.contextmanager
def without_cudnn() -> Iterator[None]:
    """cuDNN's RNNs have no backward pass in inference mode, and no second derivative in either mode."""
    with _setting(torch.backends.cudnn, "enabled", False):
        yield


@contextlib.contextmanager
def _without_tf32() -> Iterator[None]:
    cudnn: Any = torch.backends.cudnn
    products = torch.backends.cuda.matmul
    with contextlib.ExitStack() as stack:
        if products.fp32_precision == "tf32":
            stack.enter_context(_setting(products, "fp32_precision", "ieee"))
        if "tf32" in (cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision):
            # torch has an older flag too, and `cudnn.flags` raises unless that agrees with the newer ones.
            for kind in (cudnn.conv, cudnn.rnn):
                stack.callback(setattr, kind, "fp32_precision", kind.fp32_precision)
            stack.callback(setattr, cudnn, "allow_tf32", True)
            cudnn.allow_tf32 = False
            cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = "ieee"
        yield


@hookimpl
def full_precision() -> contextlib.AbstractContextManager[None]:
    return _without_tf32()
