"""Seeding CuPy's global generators, of which each GPU has its own."""

from crossgrad.plugin import hookimpl

from ._arrays import cupy


@hookimpl
def seed(value: int) -> bool:
    for index in range(cupy.cuda.runtime.getDeviceCount()):
        with cupy.cuda.Device(index):
            cupy.random.seed(value)
    return True
