"""Checkpoints and native files of the model in the worker."""

import functools
from collections.abc import Mapping
from pathlib import Path

from crossgrad.plugin import Arrangement, Conversion, NDArray, Spec, hookimpl, numpy_dtype

from ._handle import RemoteHandle
from ._parent.worker import Ref


@hookimpl
def serialize(handle: RemoteHandle) -> Mapping[str, NDArray]:
    return handle.native.ask("call_driver", method="serialize", arguments=[])


@hookimpl
def deserialize(handle: RemoteHandle, arrays: Mapping[str, NDArray]) -> bool:
    handle.native.change("call_driver", method="deserialize", arguments=[dict(arrays)])
    return True


@hookimpl
def read_native(handle: RemoteHandle, path: Path) -> Mapping[str, NDArray] | None:
    return handle.native.ask("read_native", path=str(path.absolute()))


@hookimpl
def arrange_stored(handle: RemoteHandle, stored: Mapping[str, Spec]) -> Arrangement | None:
    remote = handle.native
    ref = Ref(remote.worker)
    described = [[name, list(spec.shape), spec.dtype.name] for name, spec in stored.items()]
    answer = remote.ask("arrange_stored", key=ref.key, stored=described)
    if answer is None:
        return None

    def run(position: int, arrays: list[NDArray]) -> Mapping[str, NDArray]:
        return remote.ask("run_conversion", key=ref.key, position=position, arrays=arrays)

    renamed, described_conversions, ignored, optional = answer
    conversions = []
    for position, (sources, results) in enumerate(described_conversions):
        specs = {name: Spec(tuple(shape), numpy_dtype(dtype)) for name, shape, dtype in results}
        conversions.append(Conversion(sources, specs, functools.partial(run, position)))
    return Arrangement(renamed, conversions, set(ignored), set(optional))


@hookimpl
def write_native(handle: RemoteHandle, path: Path) -> bool:
    handle.native.ask("write_native", path=str(path.absolute()))
    return True
