"""Train a model from one deep-learning framework inside a model from another."""

import importlib
from typing import TYPE_CHECKING, Any

from . import _old_paths  # noqa: F401 (lets old pickles load)
from ._kernel.convert import convert
from ._kernel.errors import (
    ArgumentError,
    ArgumentTypeError,
    CheckpointError,
    ConfigError,
    ConversionError,
    CrossgradError,
    CrossgradWarning,
    DeviceError,
    NoPluginError,
    NotSupportedError,
    PluginError,
    ShapeError,
    StateError,
    TranslationError,
)
from ._kernel.seed import seed
from ._kernel.tree import ArgsKwargs
from ._models.branches import branch, concatenate, parallel, residual
from ._models.chain import chain
from ._models.layers import Dropout, Linear, Relu
from ._models.model import Model, wrap
from ._models.serde import default_deserialize, default_serialize
from ._training.losses import cross_entropy, mean_squared_error
from ._training.optimizers import SGD, Adam
from ._training.scaler import GradScaler
from ._version import __version__ as __version__

if TYPE_CHECKING:
    from ._config import registry, resolve
    from ._diagnostics.comparison import compare
    from ._diagnostics.gradients import check_gradients
    from ._port import port
    from .embedding import embed
    from .graph import translate
    from .ops import get_ops, use_ops

__all__ = [
    "SGD",
    "Adam",
    "ArgsKwargs",
    "ArgumentError",
    "ArgumentTypeError",
    "CheckpointError",
    "ConfigError",
    "ConversionError",
    "CrossgradError",
    "CrossgradWarning",
    "DeviceError",
    "Dropout",
    "GradScaler",
    "Linear",
    "Model",
    "NoPluginError",
    "NotSupportedError",
    "PluginError",
    "Relu",
    "ShapeError",
    "StateError",
    "TranslationError",
    "branch",
    "chain",
    "check_gradients",
    "compare",
    "concatenate",
    "convert",
    "cross_entropy",
    "default_deserialize",
    "default_serialize",
    "embed",
    "get_ops",
    "mean_squared_error",
    "parallel",
    "port",
    "registry",
    "residual",
    "resolve",
    "seed",
    "translate",
    "use_ops",
    "wrap",
]

# Imported on first use, which keeps `import crossgrad` nearly as quick as `import numpy`.
_LAZY = {
    "check_gradients": "._diagnostics",
    "compare": "._diagnostics",
    "embed": ".embedding",
    "get_ops": ".ops",
    "port": "._port",
    "registry": "._config",
    "resolve": "._config",
    "translate": ".graph",
    "use_ops": ".ops",
}


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'crossgrad' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(_LAZY[name], __name__), name)
    return globals()[name]
