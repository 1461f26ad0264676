"""The public API for plugin authors. The hooks themselves are specified in `crossgrad.hookspecs`."""

from ._compat.cuda import cuda_driver
from ._compat.private_api import missing_api, private_api
from ._kernel.arrays import (
    DeviceArray,
    DType,
    NDArray,
    Portable,
    aligned_empty,
    device_of,
    is_differentiable,
    is_float,
    numpy_dtype,
    on_cpu,
    on_host,
    overlay,
)
from ._kernel.cache import BoundedCache
from ._kernel.contract import (
    Compile,
    Handle,
    NativeOptimizer,
    Placement,
    Precision,
    Shapes,
    Side,
    Spec,
    Variables,
    Wanted,
    Widths,
)
from ._kernel.convert import convert, export, to_numpy
from ._kernel.declaration import API_VERSION, Plugin
from ._kernel.errors import suggest, type_name, with_context
from ._kernel.function_params import FunctionParams
from ._kernel.loading import hooks_named
from ._kernel.rules import AdamRule, AverageRule, Rule, SGDRule, Slots, Step, Stepper
from ._kernel.tree import ONE_ARRAY, Structure, flatten, is_array, map_arrays
from ._models.model import wrapper_for
from ._models.python_snapshot import PythonSnapshot
from ._models.trace_guard import PythonParts, StandIn, TraceGuard
from ._models.watched_values import Reach, Untraceable
from ._old_paths import keep_old_paths
from ._training.arrangement import Arrangement, Conversion
from ._training.derivative import Derivative, Outcome, Transforms
from ._training.forks import refuse_after_fork
from ._training.former_names import FormerNames
from ._training.function_state import FunctionState, Requests
from ._training.penalties import counts_now
from ._vjp.handle import VjpHandle
from ._vjp.hooks import VjpHooks
from ._vjp.modules import ModuleParts, Modules
from .driver import Driver
from .hookspecs import hookimpl

__all__ = [
    "API_VERSION",
    "ONE_ARRAY",
    "AdamRule",
    "Arrangement",
    "AverageRule",
    "BoundedCache",
    "Compile",
    "Conversion",
    "DType",
    "Derivative",
    "DeviceArray",
    "Driver",
    "FormerNames",
    "FunctionParams",
    "FunctionState",
    "Handle",
    "ModuleParts",
    "Modules",
    "NDArray",
    "NativeOptimizer",
    "Outcome",
    "Placement",
    "Plugin",
    "Portable",
    "Precision",
    "PythonParts",
    "PythonSnapshot",
    "Reach",
    "Requests",
    "Rule",
    "SGDRule",
    "Shapes",
    "Side",
    "Slots",
    "Spec",
    "StandIn",
    "Step",
    "Stepper",
    "Structure",
    "TraceGuard",
    "Transforms",
    "Untraceable",
    "Variables",
    "VjpHandle",
    "VjpHooks",
    "Wanted",
    "Widths",
    "aligned_empty",
    "convert",
    "counts_now",
    "cuda_driver",
    "device_of",
    "export",
    "flatten",
    "hookimpl",
    "hooks_named",
    "is_array",
    "is_differentiable",
    "is_float",
    "keep_old_paths",
    "map_arrays",
    "missing_api",
    "numpy_dtype",
    "on_cpu",
    "on_host",
    "overlay",
    "private_api",
    "refuse_after_fork",
    "suggest",
    "to_numpy",
    "type_name",
    "with_context",
    "wrapper_for",
]
