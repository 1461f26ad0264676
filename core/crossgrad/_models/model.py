"""`Model`, the object that users train."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import os
from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from typing import Any, Literal, Self

import numpy as np

from .._kernel.arrays import NDArray
from .._kernel.contract import Compile, Side
from .._kernel.convert import numpy_copies, to_numpy
from .._kernel.devices import parse_device
from .._kernel.errors import ArgumentTypeError, StateError, with_context
from .._kernel.tree import ArgsKwargs
from .._training.assignment import Assignment, assign, assign_with_hosts, check_assignments
from .._training.caller import Caller, detached_copy
from .._training.interrupts import delays_interrupts, held, uninterrupted
from .._training.layer import Options, WrappedLayer
from .._training.layer_pass import predict_array, run_layer
from .._training.layer_set import LayerSet, arrays_of
from .._training.model_pass import Backward, Pass
from .._training.moving import move_layers
from .._training.optimizers import Averages, Optimizer
from .._training.scaler import GradScaler
from .._training.settings import checked_count, checked_flag
from .._training.step import finish_update
from .converters import convert_to_arguments, convert_to_output, run_converted
from .initialize import initialize, label_width
from .leaf import Leaf
from .resizing import resize_wiring
from .wiring import Wiring, leaves_of
from .wrapping import make_layer

Converter = Callable[["Model", Any, bool], tuple[Any, Callable[[Any], Any]]]


def default_convert_inputs(model: Model, X: Any, is_train: bool) -> tuple[ArgsKwargs, Backward]:
    """Return `X` as the layer's arguments, in its framework, and the function that gives `dX`."""
    return convert_to_arguments(model._layer, X)


def default_convert_outputs(model: Model, pair: tuple[Any, Any], is_train: bool) -> tuple[Any, Backward]:
    """Return the native output in the kind of array that `X` is, and the function that converts `dY`."""
    return convert_to_output(*pair)


class Model:
    """A trainable model in any framework. Make one with `cg.wrap`, or a combinator such as `cg.chain`.

    A subclass is made with its own `wrap`, which runs its `__init__` if that needs no arguments. A chain
    runs a subclass's `predict` and `begin_update`, on the previous layer's kind of array, and no other
    method that it overrides.

    Attributes:
        convert_inputs: The input converter in use.
        convert_outputs: The output converter in use.

    Examples:
        One training step:

        >>> model = cg.chain(torch.nn.Linear(4, 8), cg.Relu(), cg.Linear(3, n_in=8))
        >>> X, labels = np.eye(4), [0, 1, 2, 2]
        >>> logits, backprop = model.begin_update(X)
        >>> loss, d_logits = cg.cross_entropy(logits, labels)
        >>> dX = backprop(d_logits)
        >>> model.finish_update(cg.SGD(0.01))
        >>> cg.cross_entropy(model.predict(X), labels)[0] < loss
        True
    """

    convert_inputs: Converter = staticmethod(default_convert_inputs)
    convert_outputs: Converter = staticmethod(default_convert_outputs)
    _layer: WrappedLayer

    def __init__(self) -> None:
        if type(self) is Model:
            raise ArgumentTypeError("make a model with cg.wrap(native) or cg.chain(...)")

    @classmethod
    def wrap(
        cls,
        native: Any,
        *,
        framework: str | None = None,
        name: str | None = None,
        params: Any = None,
        state: Any = None,
        convert_inputs: Converter | None = None,
        convert_outputs: Converter | None = None,
        optimizer: Callable[[Any], Any] | None = None,
        compile: Compile = "auto",
        mixed_precision: bool | Literal["float16", "bfloat16"] = False,
        grad_scaler: GradScaler | bool | None = None,
        serialize: Callable[[Any], bytes] | None = None,
        deserialize: Callable[[Any, bytes, str], Any] | None = None,
        device: str | None = None,
    ) -> Self:
        """Return a model that trains a framework's own model or function in place.

        Args:
            native: The model, whose type tells its framework, or a function.
            framework: The framework's name. A function needs it.
            name: What messages call this layer. By default, the name of its class.
            params: A function's weights, as a dict of arrays. It is then called as `fn(params, *args)`.
            state: A function's running statistics and the like. It is then called as
                `fn(params, state, *args)`, and returns `(Y, new_state)`. Only training keeps the new state.
            convert_inputs: `(model, X, is_train) -> (ArgsKwargs, reverse)`, where `reverse` maps an
                `ArgsKwargs` of gradients to `dX`.
            convert_outputs: `(model, (X, native_output), is_train) -> (Y, reverse)`, where `reverse`
                maps `dY` to gradients shaped like the native output.
            optimizer: A function from the native model, or from a function's `params`, to a native
                optimizer. That then steps this layer in place of the shared rule. Clipping and
                averages still apply.
            compile: `"auto"` traces where that pays and falls back to eager, True traces or raises,
                and False runs eagerly.
            mixed_precision: `"float16"`, `"bfloat16"`, or True for float16 on a GPU and bfloat16 on a CPU.
            grad_scaler: A `GradScaler`, or False for none. By default float16 gets one.
            serialize: `(native) -> bytes`, in place of this layer's part of a checkpoint.
            deserialize: `(native, data, device) -> native`, which reads that part.
            device: Where to move the model. By default it stays where it is.

        Examples:
            >>> model = cg.wrap(torch.nn.Linear(4, 2))
            >>> model
            Linear (torch, cpu, 10 weights)
            >>> model.predict(np.ones((3, 4))).shape
            (3, 2)
        """
        if isinstance(native, Model):
            raise ArgumentTypeError(
                "this is already a crossgrad Model. Use it as it is, or wrap its `.native`."
            )
        options = Options(compile, mixed_precision, grad_scaler, optimizer, serialize, deserialize)
        model = cls.__new__(cls)
        if cls.__init__ is not Model.__init__ and _needs_no_arguments(cls):
            cls.__init__(model)
        model._layer = make_layer(native, framework, name, params, state, options)
        converters = {"convert_inputs": convert_inputs, "convert_outputs": convert_outputs}
        for attribute, converter in converters.items():
            if converter is not None:
                if not callable(converter):
                    raise ArgumentTypeError(f"{attribute} must be a function of (model, value, is_train)")
                setattr(model, attribute, converter)
        return model if device is None else model.to_device(device)

    @property
    def native(self) -> Any:
        """The wrapped object."""
        self._layer_set.pull_from_hosts()
        return self._layer.handle.native

    @property
    def name(self) -> str:
        """What messages call this model."""
        return self._layer.name

    @property
    def framework(self) -> str:
        """The name of the wrapped object's framework."""
        return self._layer.framework.name

    @property
    def layers(self) -> list[Model]:
        """A combinator's layers. A wrapped model has none."""
        return []

    @property
    def device(self) -> str:
        """Where the weights are. For a chain that spans devices, their names joined by `+`."""
        return "+".join(dict.fromkeys(layer.device for _, layer in self._layer_set))

    @property
    def grad_scaler(self) -> GradScaler | None:
        """The gradient scaler in use, if any. For a chain, the first among its layers."""
        return next((layer.scaler for _, layer in self._layer_set if layer.scaler), None)

    # How a model is put together. A combinator overrides `_wiring`, `_members`, `_run` and `_is_plain`.

    def _wiring(self, prefix: str = "") -> Wiring:
        """Return the wrapped models, and how they are connected."""
        run = functools.partial(self._run_as_part, prefix)
        converters = self.convert_inputs, self.convert_outputs
        has_converters = converters != (default_convert_inputs, default_convert_outputs)
        is_overridden = (type(self).predict, type(self).begin_update) != (Model.predict, Model.begin_update)
        return Leaf(prefix, self._layer, run, self._arguments_for, has_converters, is_overridden)

    def _members(self) -> list[tuple[str, WrappedLayer]]:
        return [("", self._layer)]

    @functools.cached_property
    def _layer_set(self) -> LayerSet:
        return LayerSet(self._members())

    def _is_plain(self) -> bool:
        """Return whether this is one layer, with no converter and no host."""
        return (
            self.convert_inputs is default_convert_inputs
            and self.convert_outputs is default_convert_outputs
            and not self._layer.links
        )

    def _arguments_for(self, X: Any) -> Any:
        if self.convert_inputs is default_convert_inputs:
            return X
        return self.convert_inputs(self, X, False)[0]

    def _run(self, X: Any, run: Pass, prefix: str) -> tuple[Any, Backward | None]:
        """Return the output in whatever framework made it, not yet copied, and its backward function."""
        before = after = None
        if self.convert_inputs is not default_convert_inputs:
            before = functools.partial(self.convert_inputs, self)
        if self.convert_outputs is not default_convert_outputs:
            after = functools.partial(self.convert_outputs, self)
        if before is None and after is None:
            return run_layer(self._layer, X, run, prefix)
        run.is_repeatable = False  # a converter's reverse is called once
        return run_converted(self._layer, before, after, X, run, prefix)

    def _run_as_part(self, prefix: str, X: Any, run: Pass) -> tuple[Any, Backward | None]:
        """Like `_run`, but go through `predict` or `begin_update` if a subclass overrides it."""
        if run.record and type(self).begin_update is not Model.begin_update:
            return self._run_own_begin_update(X, run, prefix)
        if not run.record and type(self).predict is not Model.predict:
            return self.predict(detached_copy(X)), None
        return self._run(X, run, prefix)

    def _run_own_begin_update(self, X: Any, run: Pass, prefix: str) -> tuple[Any, Backward]:
        layers = self._layer_set
        run.is_repeatable = False
        run.visited += [(prefix + own_prefix, layer) for own_prefix, layer in layers]
        Y, backprop = self.begin_update(detached_copy(X), train=run.train)

        def backward(dY: Any) -> Any:
            # `backprop` gives its gradients straight to the layers, but they belong to the larger pass.
            with layers.diverting_grads() as diverted:
                dX = backprop(detached_copy(dY))
            run.grads += diverted.items()
            return dX

        return Y, backward

    @delays_interrupts
    def initialize(self, X: Any = None, Y: Any = None) -> Self:
        """Build lazy layers, inferring widths from a sample and from neighbours, and return the model.

        Existing weights and state never change. Integer labels in `Y` count classes from 0.
        For a model that gives a tuple, `Y` is a tuple too.
        """
        self._layer_set.pull_from_hosts()
        initialize(self._wiring(), X, n_out=label_width(Y))
        return self

    @delays_interrupts
    def predict(self, X: Any) -> Any:
        """Return the output in inference mode, in the kind of array that went in."""
        if type(X) is np.ndarray and self._is_plain():
            Y = predict_array(self._layer, X)
            if Y is not None:
                return Y
        self._layer_set.pull_from_hosts()
        caller = Caller(X)
        native_output, _ = self._run(X, Pass(train=False, record=False), "")
        return caller.outputs(native_output)

    @delays_interrupts
    def begin_update(self, X: Any, train: bool = True) -> tuple[Any, Callable[[Any], Any]]:
        """Return the output in training mode, and `backprop`.

        `backprop(dY)` adds to the weights' gradients and returns `dX`. It may be called once, before
        the weights change. `train=False` gives gradients in inference mode.

        Examples:
            >>> model = cg.wrap(lambda p, x: p["w"] * x, framework="torch", params={"w": np.array(3.0)})
            >>> Y, backprop = model.begin_update(np.array([1.0, 2.0]))
            >>> backprop(np.ones(2))
            array([3., 3.])
            >>> model.get_grads()
            {'w': array(3.)}
        """
        layers = self._layer_set.pull_from_hosts()
        caller, run = Caller(X), Pass(train=checked_flag("train", train), record=True)
        try:
            native_output, backward = self._run(X, run, "")
            Y = caller.outputs(native_output)
        except BaseException:
            run.restore_state()
            raise
        if run.state_before:
            layers.push_to_hosts()

        def backprop(dY: Any) -> Any:
            nonlocal backward
            if backward is None:
                raise StateError("backprop was called twice. It may be called once; run begin_update again.")
            layers.pull_from_hosts()
            run.start_backward()
            dX = backward(dY)
            backward = None
            run.check_overflow()
            dX = caller.gradients(None if run.overflowed_layers else dX)
            run.commit()
            if run.state_before:  # some frameworks move their statistics only in the backward pass
                layers.push_to_hosts()
            return dX

        return Y, held(backprop)

    @uninterrupted
    def finish_update(self, optimizer: Optimizer | None = None) -> None:
        """Take one step on the summed gradients, then clear them.

        `optimizer` may be left out if every layer with weights has a native one.
        """
        layers = self._layer_set.pull_from_hosts()
        finish_update(layers, optimizer)
        layers.push_to_hosts()

    def clear_grads(self) -> None:
        """Drop the summed gradients without a step."""
        self._layer_set.clear_grads()

    @delays_interrupts
    def get_params(self) -> dict[str, NDArray]:
        """Return a NumPy copy of every weight, frozen ones too. A tied weight has its first name only."""
        with self._layer_set.pull_from_hosts().locked():
            return numpy_copies(arrays_of(self._layer_set.index().params))

    @delays_interrupts
    def get_state(self) -> dict[str, NDArray]:
        """Return a NumPy copy of every variable that is no weight, such as running statistics."""
        with self._layer_set.pull_from_hosts().locked():
            return numpy_copies(arrays_of(self._layer_set.index().state))

    @delays_interrupts
    def get_grads(self) -> dict[str, NDArray]:
        """Return a NumPy copy of each weight's summed gradient: zeros for a weight that has none."""
        return self._layer_set.copy_grads()

    @uninterrupted
    def set_params(self, mapping: Mapping[str, Any] | Averages) -> None:
        """Set some or all weights or state by name, or set the weights to `optimizer.averages`."""
        layers = self._layer_set.pull_from_hosts()
        assign(check_assignments(layers, mapping))
        layers.push_to_hosts()

    @contextlib.contextmanager
    def use_params(self, mapping: Mapping[str, Any] | Averages) -> Iterator[Self]:
        """Set weights as `set_params` does for the length of a `with` block, then restore them.

        Examples:
            >>> model = cg.Linear(1, n_in=2)
            >>> with model.use_params({"bias": [7.0]}):
            ...     model.predict(np.zeros((1, 2))).item()
            7.0
            >>> model.predict(np.zeros((1, 2))).item()
            0.0
        """
        layers = self._layer_set.pull_from_hosts()
        assignments = check_assignments(layers, mapping)
        originals: list[Assignment] = [(entry, to_numpy(entry.array).copy()) for entry, _ in assignments]
        try:
            assign_with_hosts(layers, assignments)
            yield self
            assign_with_hosts(layers, originals)
        except BaseException:  # Ctrl-C could cut a `finally` short before it had restored anything
            assign_with_hosts(layers, originals)
            raise

    # The checkpoint package is imported on first use, to keep `import crossgrad` quick.

    @delays_interrupts
    def to_bytes(self, *, optimizer: Optimizer | None = None) -> bytes:
        """Return a checkpoint: weights and state, and with `optimizer` all that an exact resume needs.

        Examples:
            >>> saved, other = cg.Linear(2, n_in=3), cg.Linear(2, n_in=3)
            >>> other.from_bytes(saved.to_bytes())
            Linear (numpy, cpu, 8 weights)
            >>> np.array_equal(other.get_params()["weight"], saved.get_params()["weight"])
            True
        """
        from .._checkpoint import to_bytes

        return to_bytes(self._layer_set, optimizer)

    @delays_interrupts
    def to_disk(
        self,
        path: str | os.PathLike[str],
        *,
        optimizer: Optimizer | None = None,
        format: Literal["crossgrad", "native"] = "crossgrad",
    ) -> None:
        """Write a checkpoint. An older file at `path` is replaced only once the new one is whole.

        `format="native"` writes a single wrapped model's weights in its framework's own format.
        """
        from .._checkpoint import to_disk

        to_disk(self._layer_set, path, optimizer, format)

    @delays_interrupts
    def from_bytes(self, data: bytes, *, optimizer: Optimizer | None = None, strict: bool = True) -> Self:
        """Load a checkpoint into this model and optimizer, and return the model. See `from_disk`."""
        from .._checkpoint import from_bytes

        from_bytes(self._layer_set, data, optimizer, strict)
        return self

    @delays_interrupts
    def from_disk(
        self, path: str | os.PathLike[str], *, optimizer: Optimizer | None = None, strict: bool = True
    ) -> Self:
        """Load a checkpoint, a framework's own weights file or a Hugging Face folder, and return the model.

        Nothing changes unless the file is whole and fits. `strict=False` loads what matches and
        lists the rest in one warning.
        """
        from .._checkpoint import from_disk

        from_disk(self._layer_set, path, optimizer, strict)
        return self

    @uninterrupted
    def to_device(self, device: str) -> Self:
        """Move weights, gradients and optimizer state to `"cpu"`, `"gpu"`, `"gpu:N"` or `"mps"`."""
        move_layers(self._layer_set.pull_from_hosts(), parse_device(device))
        return self

    def to_cpu(self) -> Self:
        """Move the model to the CPU."""
        return self.to_device("cpu")

    def to_gpu(self, index: int = 0) -> Self:
        """Move the model to a GPU."""
        return self.to_device(f"gpu:{index}")

    def resize_output(self, n: int) -> Self:
        """Give the last linear layer `n` outputs, keeping trained weights and their optimizer state."""
        return self._resize("output", n)

    def resize_input(self, n: int) -> Self:
        """Give the first linear layer `n` inputs, keeping trained weights and their optimizer state."""
        return self._resize("input", n)

    @uninterrupted
    def _resize(self, side: Side, n: int) -> Self:
        self._layer_set.pull_from_hosts()
        resize_wiring(self._wiring(), side, checked_count("n", n))
        return self

    @delays_interrupts
    def copy(self) -> Self:
        """Return a model with its own copy of the weights and state, and no gradients or optimizer state."""
        try:
            return deepcopy(self)
        except Exception as error:
            advice = "Build a second model and load this one's to_bytes() into it."
            raise with_context(error, f"cannot copy {self.name!r}", advice) from error

    def __getstate__(self) -> dict[str, Any]:
        self._layer_set.pull_from_hosts()
        return {key: value for key, value in vars(self).items() if key != "_layer_set"}

    def __repr__(self) -> str:
        variables = self._layer.variables()
        count = sum(math.prod(array.shape) for array in variables.params.values())
        size = f"{count:,} weights" if variables.built else "not built"
        name = self.name if self.name.isprintable() else repr(self.name)
        return f"{name} ({self.framework}, {self.device}, {size})"


wrap = Model.wrap


def as_model(native: Any) -> Model:
    return native if isinstance(native, Model) else wrap(native)


class Internals:
    """The one way into a `Model` for the features that are built on it.

    Users subclass `Model`, so what they need not know is kept out of its public names and offered here.

    Attributes:
        layers: The model's wrapped layers.
        run: Runs it on an input as part of a pass. Returns the output, not yet copied, and the backward
            function if the pass records.
    """

    def __init__(self, model: Model) -> None:
        self.layers = model._layer_set
        self._model = model
        self.run = functools.partial(model._run_as_part, "")

    @property
    def wiring(self) -> Wiring:
        """The model's leaves, and how they are connected."""
        return self._model._wiring()

    @property
    def leaves(self) -> list[Leaf]:
        """The leaves in the order in which they run. One's output need not be the next one's input."""
        return list(leaves_of(self.wiring))


def _needs_no_arguments(kind: type) -> bool:
    try:
        inspect.signature(kind).bind()
    except TypeError:
        return False
    return True


def wrapper_for(framework: str) -> Callable[..., Model]:
    """Return `wrap` fixed to one framework, with `model` as its first argument, for `Plugin.layers`."""

    def wrapper(model: Any, **options: Any) -> Model:
        return wrap(model, framework=framework, **options)

    signature = inspect.signature(wrap)
    native, *options = [each for each in signature.parameters.values() if each.name != "framework"]
    parameters = [native.replace(name="model"), *options]
    wrapper.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return wrapper
