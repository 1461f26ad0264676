"""Train a model from one deep-learning framework inside a model from another."""

import importlib
from typing import TYPE_CHECKING, Any

from ._chain import chain
from ._convert import convert
from ._errors import (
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
)
from ._losses import cross_entropy, mean_squared_error
from ._model import Model, wrap
from ._numpy.layers import Dropout, Linear, Relu
from ._optimizers import SGD, Adam
from ._scaler import GradScaler
from ._seed import seed
from ._tree import ArgsKwargs

if TYPE_CHECKING:
    from ._checkpoint import default_deserialize, default_serialize
    from ._checks.comparison import compare
    from ._checks.gradients import check_gradients
    from ._registry import registry, resolve
    from .embedding import embed
    from .ops import get_ops, use_ops

__version__ = "0.1.0"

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
    "chain",
    "check_gradients",
    "compare",
    "convert",
    "cross_entropy",
    "default_deserialize",
    "default_serialize",
    "embed",
    "get_ops",
    "mean_squared_error",
    "registry",
    "resolve",
    "seed",
    "use_ops",
    "wrap",
]

# Imported on first use, which keeps `import crossgrad` nearly as quick as `import numpy`.
_LAZY = {
    "check_gradients": "._checks",
    "compare": "._checks",
    "default_deserialize": "._checkpoint",
    "default_serialize": "._checkpoint",
    "embed": ".embedding",
    "get_ops": ".ops",
    "registry": "._registry",
    "resolve": "._registry",
    "use_ops": ".ops",
}


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'crossgrad' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(_LAZY[name], __name__), name)
    return globals()[name]
