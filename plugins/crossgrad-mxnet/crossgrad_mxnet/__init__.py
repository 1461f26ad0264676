"""MXNet and Gluon for crossgrad. Importing this module does not import MXNet."""

from crossgrad.plugin import Plugin, wrapper_for

from ._import import import_mxnet

__all__ = ["MXNetWrapper", "import_mxnet", "plugin"]

MXNetWrapper = wrapper_for("mxnet")

plugin = Plugin(
    module="mxnet",
    hooks=(
        "crossgrad_mxnet._arrays",
        "crossgrad_mxnet._model",
        "crossgrad_mxnet._passes",
        "crossgrad_mxnet._optimizers",
        "crossgrad_mxnet._random",
        "crossgrad_mxnet._files",
        "crossgrad_mxnet._resize",
    ),
    array_types=("mxnet.ndarray.ndarray.NDArray",),
    model_types=("mxnet.gluon.block.Block",),
    install='pip install mxnet==1.9.1 "numpy<2" setuptools',
    strided=False,
    # MXNet gives a borrowed buffer back from its own threads, which aborts once Python is exiting.
    borrows=False,
    layers={"MXNetWrapper.v1": MXNetWrapper},
)
