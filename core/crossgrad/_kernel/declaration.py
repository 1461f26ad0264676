"""What a plugin says about itself before its framework is imported."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

API_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Plugin:
    """A framework plugin. The module that the entry point names holds one, as `plugin`.

    The entry point's name is the framework's name. That module must not import the framework.

    Attributes:
        module: The framework's top-level module, such as `"torch"`.
        hooks: The modules, or `"module:object"`s, that hold the hooks. They are imported on first use.
        api: The plugin API version that the plugin needs.
        array_types: Dotted names of the framework's array classes. Empty if it computes on NumPy arrays.
        model_types: Dotted names of the classes that `cg.wrap` hands to this plugin.
        install: The command that installs the framework, shown when it is missing.
        unpacks_inputs: False if models take several inputs as one list or dict.
        mutable: Whether arrays of this framework can be written to.
        fixed_arrays: Whether each array object keeps its values for good. It does not if `array_types`
            has a class of variables. `cg.embed` then need not look at an array that it has seen.
        alignment: The boundary, in bytes, on which a buffer must start for the framework to borrow it.
        strided: Whether it can borrow a buffer that is not C-contiguous. Negative strides are always copied.
        borrows: False if `convert_inputs` copies every CPU array, so the core need not copy it first.
        mixed_precision: Whether `forward` honours `precision`.
        numpy_on_gpu: Whether its arrays stand in for NumPy's on a GPU, as in the built-in layers.
        layers: Versioned names for `cg.registry.layers`, and their factories.
        bookkeeping: Attributes of its models that the framework changes as they run, and that no result
            depends on. `cg.translate` does not take them for state.
        claims: Says whether an instance of `array_types` or `model_types` is the plugin's, if not all are.
        backend: For a library that computes with another framework, returns that framework's name. It gets
            the library's functions, and the two names mean the same in `cg.wrap`. Its `mutable`,
            `fixed_arrays`, `alignment` and `strided` replace these once the plugin has loaded.
    """

    module: str
    hooks: tuple[str, ...]
    api: int = API_VERSION
    array_types: tuple[str, ...] = ()
    model_types: tuple[str, ...] = ()
    install: str = ""
    unpacks_inputs: bool = True
    mutable: bool = True
    fixed_arrays: bool = False
    alignment: int = 1
    strided: bool = True
    borrows: bool = True
    mixed_precision: bool = False
    numpy_on_gpu: bool = False
    layers: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    bookkeeping: tuple[str, ...] = ()
    claims: Callable[[Any], bool] | None = None
    backend: Callable[[], str] | None = None
