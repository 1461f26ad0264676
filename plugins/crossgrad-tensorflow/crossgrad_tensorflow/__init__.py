"""TensorFlow and Keras for crossgrad. Importing this module imports neither."""

import sys

from crossgrad.plugin import Plugin, keep_old_paths, wrapper_for

keep_old_paths(
    {
        "crossgrad_tensorflow._embed": "crossgrad_tensorflow._host.layer",
        "crossgrad_tensorflow._embed:_Weight": "crossgrad_tensorflow._host.weights:GuestWeight",
    }
)

TensorFlowWrapper = wrapper_for("tensorflow")


def register_layers() -> None:
    """Make crossgrad's layers known to `keras.models.load_model`. This imports TensorFlow."""
    from ._host import layer, translated  # noqa: F401


def _computes_with_tensorflow(value: object) -> bool:
    keras = sys.modules.get("keras")
    if keras is None or not isinstance(value, keras.Layer | keras.Variable):
        return True
    return keras.backend.backend() == "tensorflow"


plugin = Plugin(
    module="tensorflow",
    hooks=(
        "crossgrad_tensorflow._arrays",
        "crossgrad_tensorflow._handle.hooks",
        "crossgrad_tensorflow._passes.hooks",
        "crossgrad_tensorflow._passes.derivatives",
        "crossgrad_tensorflow._passes.on_demand",
        "crossgrad_tensorflow._optimizers.rules",
        "crossgrad_tensorflow._optimizers.native",
        "crossgrad_tensorflow._random",
        "crossgrad_tensorflow._files",
        "crossgrad_tensorflow._resize",
        "crossgrad_tensorflow._trace.hooks",
        "crossgrad_tensorflow._translation",
    ),
    array_types=(
        "tensorflow.Tensor",
        "tensorflow.Variable",
        "keras.Variable",
        # Claimed so that they are refused by name, and not passed through as constants.
        "tensorflow.SparseTensor",
        "tensorflow.RaggedTensor",
        "tensorflow.IndexedSlices",
    ),
    model_types=(
        "keras.Layer",
        "tf_keras.layers.Layer",
        "tensorflow.Module",
        "tensorflow.__internal__.tracking.AutoTrackable",  # all that a loaded SavedModel's class derives from
    ),
    claims=_computes_with_tensorflow,
    install="pip install tensorflow-cpu",
    mutable=False,
    alignment=64,
    strided=False,
    mixed_precision=True,
    layers={"TensorFlowWrapper.v1": TensorFlowWrapper},
    # It grows whenever a layer is given a list, as a recurrent cell is for its dropout masks.
    bookkeeping=("_tracked",),
)
