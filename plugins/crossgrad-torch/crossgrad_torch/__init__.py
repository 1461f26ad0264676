"""PyTorch for crossgrad. Importing this module does not import torch."""

import sys

from crossgrad.plugin import Plugin, keep_old_paths, wrapper_for

keep_old_paths(
    {
        "crossgrad_torch._embed": "crossgrad_torch._host.layer",
        "crossgrad_torch._embed:_sync_after_loading": "crossgrad_torch._host.layer:sync_after_loading",
    }
)

PyTorchWrapper = wrapper_for("torch")


def _is_no_keras_layer(value: object) -> bool:
    """Keras on torch makes modules, but they take their mode as an argument and name their own weights."""
    return not isinstance(value, getattr(sys.modules.get("keras"), "Layer", ()))


plugin = Plugin(
    module="torch",
    hooks=(
        "crossgrad_torch._arrays",
        "crossgrad_torch._cudnn",
        "crossgrad_torch._handle",
        "crossgrad_torch._passes",
        "crossgrad_torch._derivatives",
        "crossgrad_torch._shapes",
        "crossgrad_torch._optimizers",
        "crossgrad_torch._random",
        "crossgrad_torch._files.native",
        "crossgrad_torch._files.pretrained",
        "crossgrad_torch._resize",
        "crossgrad_torch._trace.hooks",
        "crossgrad_torch._translation",
    ),
    array_types=("torch.Tensor",),
    model_types=("torch.nn.Module",),
    claims=_is_no_keras_layer,
    mixed_precision=True,
    layers={"PyTorchWrapper.v1": PyTorchWrapper},
)
