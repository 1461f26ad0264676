"""The hooks that plugins implement. These docstrings are the contract.

Seven hooks are essential, and come first. Those for optimizers, devices and serde have defaults that work
on a CPU, and the rest add optional features.

Each framework has its own plugin manager, so a hook only sees its own framework's handles. An
implementation may take any subset of the arguments. Returning None declines, and the core's default
answers instead, so a hook that works in place returns True. A hook leaves modes, flags and thread
counts as it found them, also when it raises.

A *portable* array is a `numpy.ndarray` if the data is on the CPU, and a `DeviceArray` otherwise.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pluggy

if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence
    from contextlib import AbstractContextManager
    from pathlib import Path

    from ._kernel.arrays import NDArray, Portable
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
    from ._kernel.rules import Rule, Slots, Stepper
    from ._kernel.tree import Structure

hookimpl = pluggy.HookimplMarker("crossgrad")
_hookspec = pluggy.HookspecMarker("crossgrad")(firstresult=True)


# The seven essential hooks: with these alone, a framework's models train.


@_hookspec
def convert_outputs(arrays: Sequence[Any]) -> list[Portable] | None:
    """Make this framework's arrays portable, without copying where that is possible.

    The results hold the values that `print` shows, are detached from any graph, and are fully
    computed. A view that nobody may write to must be flagged read-only. Raise `ConversionError`
    for strings and for ragged or sparse arrays; the core adds the position.

    Default: the arrays are NumPy's.
    """


@_hookspec
def convert_inputs(arrays: Sequence[Portable], device: str | None, for_model: bool) -> list[Any] | None:
    """Turn portable arrays into this framework's, with the same shapes, dtypes and values.

    The core has already copied whatever the `Plugin` declaration says cannot be borrowed, and
    whatever must be private, so borrow the buffer. Copy another framework's `DeviceArray` if its
    `needs_own_copy` says so. Raise `ConversionError`, naming the dtype, for
    one that the framework lacks.

    Args:
        arrays: The arrays.
        device: Where the results must be. None leaves each where it is.
        for_model: True unless `cg.convert` is calling. Integers that fit may then be narrowed, if
            the framework lacks their dtype.

    Default: the arrays are NumPy's.
    """


@_hookspec
def adapt(native: Any, params: Any, compile: Compile) -> Handle | None:
    """Return a handle for a model or a function, or decline. Called by `cg.wrap`.

    Args:
        native: The user's object, to be trained in place.
        params: None, or a function's weights, as arrays of any framework: see `FunctionParams`.
        compile: True to trace or raise, False to run eagerly, `"auto"` to do what is fastest and gives
            the eager answer. A `TraceGuard` tells when a trace does.
    """


@_hookspec
def forward(
    handle: Handle,
    inputs: list[Any],
    structure: Structure,
    train: bool,
    wanted: Wanted | None,
    precision: Precision,
) -> tuple[list[Any], Structure, Any] | None:
    """Run the handle once, building it first if it is lazy. Return `(*flatten(output), residuals)`.

    The residuals are whatever `backward` needs. They belong to this call alone, and dropping them
    frees them. The core copies the outputs before anyone can write to them, and never runs one
    handle in two threads at once.

    Args:
        handle: What `adapt` returned.
        inputs: This framework's arrays, on the handle's device. If the framework is mutable they
            are private, and the model may write to them.
        structure: `args, kwargs = structure.unflatten(inputs)`.
        train: Training mode: dropout is on and running statistics move.
        wanted: The gradients that `backward` must give. None if it will not be called.
        precision: The dtype to compute in. Weights stay as they are, and outputs in that dtype
            are returned as float32.
    """


@_hookspec
def backward(
    handle: Handle, residuals: Any, grads: list[Any], loss_scale: float, inputs_only: bool
) -> tuple[list[Any], dict[str, Any]] | None:
    """Return the gradients of the inputs, as a list, and of the weights, by name.

    Called at most once for a `forward`, unless `residuals.is_reusable` is True. It may repeat that pass only
    with the same variables, mode and draws, and without moving state or generators. An input that is not
    wanted or not used gets None. A weight that is frozen, or that none of `grads` reaches, is left out.
    Gradients are dense and support `+`, and `*` by a float. The core never writes to them. Complex gradients
    follow torch's convention.

    Args:
        handle: What `adapt` returned.
        residuals: What `forward` returned.
        grads: For each output, a private array of its shape and dtype, or None. All may be None.
        loss_scale: The factor that `grads` carry. A loss that the layer adds itself, such as a
            regularizer, must be multiplied by it. It may be 0. Take this argument only if there can
            be such a loss, and then also implement `own_loss`. See `counts_now`.
        inputs_only: True if the weights' gradients will not be used this time, so they may be left out.
    """


@_hookspec
def get_variables(handle: Handle) -> Variables | None:
    """Return the weights and state as they are now, without copying. Called in every step.

    Names follow the model's structure, never the order in which its parts were created.

    Default: there are none.
    """


@_hookspec
def set_variables(handle: Handle, values: Mapping[str, Any]) -> bool | None:
    """Overwrite some weights or state in the native object, and return True.

    The core has checked names, shapes and dtypes. The values are this framework's arrays, on the
    handle's device, and are private, so the handle may keep them.
    """


# Optimizers.


@_hookspec
def create_optimizer(
    handle: Handle, rule: Rule, names: Sequence[str], slots: Sequence[Slots]
) -> Stepper | None:
    """Return a function `(grads, step)` that applies `rule` to the named weights, in place.

    It must give what `rule.apply` gives, and not write to `grads`. `slots[i].arrays` holds the
    state of `names[i]`, as arrays of this framework. The function keeps them current, and may
    replace them with anything that `convert_outputs` reads. Another function may share the slots.
    The core reuses the function until the weights' owners, the placement or the slots are replaced.

    Default: `rule.apply` on NumPy, through the variables.
    """


@_hookspec
def adapt_optimizer(handle: Handle, optimizer: Any) -> NativeOptimizer | None:
    """Adapt what the function given as `wrap(optimizer=...)` returned. The handle is built by then."""


@_hookspec
def gradient_norm(arrays: Sequence[Any]) -> float | None:
    """Return the 2-norm of all the arrays together, for clipping and to detect overflow.

    Sum in float32 or wider. The result is infinite or NaN if any element is.

    Default: on NumPy.
    """


# Devices.


@_hookspec
def get_placement(handle: Handle) -> Placement | None:
    """Return the handle's device and dtypes. Called before every `forward`, so keep it quick.

    Default: read from the variables.
    """


@_hookspec
def list_devices() -> list[str] | None:
    """Return the devices that are present, as `"cpu"`, `"gpu:N"` and `"mps"`.

    Default: the CPU.
    """


@_hookspec
def to_device(handle: Handle, device: str) -> bool | None:
    """Move the weights and state to one of `list_devices()`, and return True.

    The core moves gradients and the shared optimizer's state. A native optimizer's state is
    restored afterwards with `set_state`.

    Default: CPU only.
    """


@_hookspec
def full_precision() -> AbstractContextManager[Any] | None:
    """Return a context in which a GPU multiplies with all of float32, and not in TF32. Checks run in it."""


# Serde: saving, loading and copying.


@_hookspec
def serialize(handle: Handle) -> Mapping[str, Any] | None:
    """Return the handle's part of a checkpoint: arrays of any framework, by name, not copied.

    Weights and state go under their own names. Loading checks a file against these names, shapes and dtypes.

    Default: the weights and the state.
    """


@_hookspec
def deserialize(handle: Handle, arrays: Mapping[str, Any]) -> bool | None:
    """Load some of what `serialize` gave, checked and converted as for `set_variables`. Return True.

    Default: `set_variables`.
    """


@_hookspec
def read_native(handle: Handle, path: Path) -> Mapping[str, Any] | None:
    """Read the framework's own weights file, or decline if its content is something else.

    Return arrays of any framework under the variables' names, with entries that match nothing
    under the file's names. Do not change the handle, and never run code from the file.
    """


@_hookspec
def arrange_stored(handle: Handle, stored: Mapping[str, Spec]) -> Any:
    """Return an `Arrangement` if the model's library names or shapes a file's tensors otherwise than it does.

    Called before a file or folder that crossgrad did not write is loaded into this handle alone.
    """


@_hookspec
def former_names(handle: Handle) -> Any:
    """Return `FormerNames` if the first release found or named this model's variables otherwise."""


@_hookspec
def write_native(handle: Handle, path: Path) -> bool | None:
    """Write the framework's own weights file to `path`, whatever its suffix, and return True."""


@_hookspec
def copy(handle: Handle, memo: dict[int, Any]) -> Handle | None:
    """Return a handle on an independent copy of the model. `memo` is `copy.deepcopy`'s.

    Default: `adapt` on deep copies of `handle.native`, `handle.params` and `handle.function_state`.
    """


# Optional: functions with state.


@_hookspec
def adapt_with_state(native: Any, params: Any, state: Any, compile: Compile) -> Handle | None:
    """Do what `adapt` does, for `cg.wrap(..., state=state)`. See `FunctionState`.

    A function is called as `native(params, state, *args)`. Only a training pass keeps its new state.
    """


# Optional: lazy layers and resizing.


@_hookspec
def get_widths(handle: Handle) -> Widths | None:
    """Return the widths that the handle is sure of, from which its neighbours infer theirs.

    Default: unknown.
    """


@_hookspec
def initialize(
    handle: Handle, inputs: list[Any] | None, structure: Structure | None, widths: Widths
) -> bool | None:
    """Build what is lazy, and leave existing weights and state alone. Called by `model.initialize`.

    Only needed where a `forward` in inference mode, which follows if there is a sample, is not enough.

    Args:
        handle: What `adapt` returned.
        inputs: A sample, as for `forward`, or None.
        structure: As for `forward`, or None.
        widths: What the neighbouring layers and the sample's labels suggest.
    """


@_hookspec
def resize(handle: Handle, side: Side, width: int) -> bool | None:
    """Resize the first (`"input"`) or last (`"output"`) linear layer in place, and return True.

    Weights keep their names, and the entries that remain keep their values and positions: see
    `overlay`. The core resizes the optimizer's state to match. If the model cannot be resized,
    raise `NotSupportedError` with the reason, before changing anything.
    """


# Optional: random draws.


@_hookspec
def seed(value: int) -> bool | None:
    """Seed the framework's global generators. Called by `cg.seed`, or on loading after it."""


@_hookspec
def reseed(handle: Handle, value: int) -> bool | None:
    """Make the handle's next random draws a function of `value` (below 2**31) alone, and return True.

    Called before each training pass under a host that passes keys, so keep it quick. Touch only
    what `set_random_state` puts back.

    Default: `seed`, if the handle has random state.
    """


@_hookspec
def get_random_state(handle: Handle) -> Mapping[str, NDArray] | None:
    """Return a copy of all that decides the handle's next random draws, such as dropout masks.

    Default: nothing, for a framework that draws nothing or hides its state.
    """


@_hookspec
def set_random_state(handle: Handle, state: Mapping[str, NDArray]) -> bool | None:
    """Restore what `get_random_state` gave, perhaps in another process, and return True."""


# Optional: being a guest of `cg.embed`.


@_hookspec
def swap_variables(handle: Handle, values: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """Make some weights or state use these arrays, without copying. Return the arrays that they used before.

    The native objects that hold them stay the same, with their ties and hooks, and a backward pass that
    is waiting must still work once the arrays that it ran on have been swapped in again. The core uses this
    to run a model on a host's values, and to let a mutable host and guest share memory. When sharing, a
    value may have another floating-point dtype than the variable, which then takes that dtype.

    Default: the values are copied out and in. Nothing is shared, and a pure host replays each pass.
    """


@_hookspec
def trace_shapes(
    handle: Handle, inputs: list[Spec], structure: Structure, train: bool, precision: Precision
) -> Shapes | None:
    """Return the shapes that `forward` would give, without computing on values or changing anything.

    Decline, or raise, if the framework cannot tell. If an input has a length of None, the core then tries
    a few lengths in its place. Implement this only if running statistics move in `forward`.

    Default: the core runs a copy of the model on a dummy batch.
    """


@_hookspec
def own_loss(handle: Handle, residuals: Any) -> Any:
    """Return the sum of the losses that `backward` would add for this pass, as a 0-d array.

    Called right after `forward`. Decline if there are none.
    """


@_hookspec
def derive(
    handle: Handle,
    derivative: Any,
    arrays: list[Any],
    structure: Structure,
    train: bool,
    precision: Precision,
) -> tuple[list[Any], Any] | None:
    """Give a higher or forward derivative, or a mapped pass, as `derivative.apply(run, transforms, arrays)`.

    `transforms` are the framework's `Transforms`. `run(inputs, variables)` calls the model as `forward`
    would, with the same draws, and returns an `Outcome`. Raise for a backward pass that cannot be
    differentiated, and never give a zero in its place. If a mapped call raises, the core loops. At order 0,
    move the state and the random state as `forward` does, and raise if the examples would move them apart.

    Args:
        handle: What `adapt` returned. It holds copies of its variables, which the model may write to.
        derivative: A `Derivative`.
        arrays: The operands. A variable that is not mapped is the very array that `get_variables` gives, so
            `run` may leave it where it is. The others are private.
        structure: As for `forward`.
        train: Training mode.
        precision: As for `forward`.

    Default: only first gradients pass through the layer, and `vmap` loops.
    """


@_hookspec
def constrain(handle: Handle, names: Sequence[str]) -> Mapping[str, Any] | None:
    """Return the values that their constraints give those of the named weights that have one.

    Do not write them. The core calls this after a host's optimizer has stepped the weights.
    """


# Optional: being a source or a host of `cg.translate`. The types are those of `crossgrad.graph`.


@_hookspec
def trace(
    handle: Handle, tracer: Any, inputs: list[Any], samples: list[Any], structure: Structure, train: bool
) -> tuple[list[Any], Structure] | None:
    """Add what `forward` does to a graph, by calling the functions in `crossgrad.graph.op` and `lower`.

    Return the outputs as `Value`s, and their structure as `forward` gives it. The graph's gradients must be
    those of `backward`, also at ties. Tell `tracer.refuse` of whatever the graph cannot do faithfully, hooks
    and branches on values among it. Where the model decides something by a free size, ask the tracer, which
    then records a condition. If this refuses or raises, the core tries again with fewer free sizes.

    The core itself looks for state that is kept in Python, writes to weights, own losses and constraints. It
    compares the result with `forward` and `backward`, also with each free size at 1, and afterwards restores
    the handle's state and random state.

    Args:
        handle: What `adapt` returned. It is built.
        tracer: An active `Tracer`, which gives the variables and takes the new state.
        inputs: A `Value` for each input. A length in its shape is an integer or any `Size`.
        samples: Inputs as for `forward`, whose lengths are the tracer's hints.
        structure: As for `forward`.
        train: Training mode.
    """


@_hookspec
def fix_draws(handle: Handle) -> AbstractContextManager[Any] | None:
    """Return a context in which `forward` and `backward` draw nothing, so that a graph can be checked.

    Dropout that `trace` turns into `op.dropout` keeps every element, and still scales it. Any other draw
    gives the value that `trace` passes as `fixed`. Entering gives a `Drawn`, whose count goes up by the size
    of each draw. Do this without the help of `trace`, or the check would prove nothing.

    Default: nothing is fixed, which suits a model that draws nothing.
    """


@_hookspec
def op_table() -> Any:
    """Return this framework's `Table` of the graph's operations."""


@_hookspec
def host_program(program: Any, params: dict[str, Any], state: dict[str, Any]) -> Any:
    """Return a layer of this framework that runs a `Program` with a `Runner`. Called by `cg.translate`.

    `params` and `state` are private arrays of this framework, named as in the model. The layer is called as
    the one that `embed` returns is, and gives them the same names.
    """


@_hookspec
def porter() -> Any:
    """Return this framework's `Porter`, with which `cg.port` writes a translation as source code."""


# Optional: hosting other models, portable operations and the demo.


@_hookspec
def embed(guest: Any) -> Any:
    """Return a layer of this framework that runs `guest`, a `crossgrad.embedding.Guest`.

    Called by `cg.embed`.
    """


@_hookspec
def array_ops() -> Any:
    """Return this framework's primitives, from which the core composes `cg.get_ops(...)`."""


@_hookspec
def demo_stage(n_in: int, n_out: int) -> Any:
    """Return a small native model or `Model`, a hidden layer with its activation, for `crossgrad demo`."""
