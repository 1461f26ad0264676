"""Any `Model` behind calls shaped like the hooks, for a plugin whose own handles stand for Models."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ._kernel.arrays import NDArray
from ._kernel.contract import NativeOptimizer, Spec, Variables, Wanted, Widths
from ._kernel.convert import export, export_named, to_numpy
from ._kernel.errors import NotSupportedError
from ._kernel.rules import Rule, Slots, Step, Stepper
from ._kernel.tree import Structure, flatten
from ._models.flat_pass import FlatPass
from ._models.initialize import initialize
from ._models.model import Internals, Model
from ._models.widths import outer_widths
from ._training.arrangement import Arrangement
from ._training.caller import detached_copy
from ._training.layer import WrappedLayer
from ._training.layer_set import LayerSet, arrays_of
from ._training.steppers import create_stepper

if TYPE_CHECKING:
    from ._graph.data import Value
    from ._graph.tracer import Tracer

__all__ = ["Backward", "Driver"]

Backward = Callable[[Sequence[Any], float], tuple[list[Any], dict[str, Any]]]
_SEED_STRIDE = 1_000_003  # layers with generators of their own must not draw alike
_SPLIT_ADVICE = "Such a chain cannot run as one layer. Split it, and chain the parts."


class Driver:
    """Offers a model, which may be a chain or have converters, as one layer.

    Each method does what the hook of its name does, through the hooks of the model's own plugins.
    Names are those of `model.get_params()`. Arrays may be any framework's. Those given are copied before
    the model sees them, and results are not. The caller keeps the gradients, the step count and the
    loss scale.

    Attributes:
        model: The model. Resize and copy it through its own methods.
        framework: The frameworks of its layers, joined by `+`.
        customized: Which of `"optimizer"`, `"serialize"` and `"deserialize"` were given to `wrap`.

    Raises:
        NotSupportedError: It is a chain whose layers cannot be treated alike.
    """

    def __init__(self, model: Model) -> None:
        self.model = model
        self._internals = Internals(model)
        self._layers = self._internals.layers
        self.framework = "+".join(dict.fromkeys(layer.framework.name for _, layer in self._layers))
        self.customized = [
            option
            for option in ("optimizer", "serialize", "deserialize")
            if any(getattr(layer.options, option) for _, layer in self._layers)
        ]
        if self._layers.unchained is None:
            self._require_layers_alike()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        Driver.__init__(self, self.model)  # older pickles hold other private attributes

    def _require_layers_alike(self) -> None:
        for prefix, layer in self._layers:
            label = layer.label(prefix)
            if layer.options.serialize or layer.options.deserialize:
                raise NotSupportedError(f"{label} has its own way to serialize. {_SPLIT_ADVICE}")
            if "optimizer" in self.customized and not layer.options.optimizer:
                variables = layer.variables()
                if variables.params or not variables.built:
                    raise NotSupportedError(
                        f"{label} has no native optimizer, and another layer has one. {_SPLIT_ADVICE}"
                    )

    def forward(
        self, X: Any, train: bool, wanted: Wanted | None, *, repeated: bool = False
    ) -> tuple[Any, Backward | None]:
        """Return the output and, if gradients are wanted, `backward(grads, loss_scale)`.

        That takes and returns what the `backward` hook does. Its lists follow `flatten`'s order.
        `own_loss` takes it as the residuals. `repeated` leaves out the losses that depend on weights alone:
        pass `not counts_now(handle)`.
        """
        if wanted is None and not next(iter(self._layers.prefixes)).framework.plugin.mutable:
            X = detached_copy(X)  # otherwise the model would borrow the caller's arrays
        flat_pass = FlatPass(
            self._internals, X, train=train, wanted=wanted, losses=wanted is not None, repeated=repeated
        )
        return flat_pass.take_output(), None if wanted is None else _Recorded(flat_pass, self._layers)

    def own_loss(self, backward: Backward) -> float | None:
        """Return the sum of the layers' own losses in a pass, or None if they have none."""
        assert isinstance(backward, _Recorded)
        losses = backward.flat_pass.run.losses
        return sum(float(to_numpy(loss)) for loss in losses) if losses else None

    @property
    def hides_losses(self) -> bool:
        """Whether a backward pass may add a loss that `own_loss` leaves out."""
        return any(leaf.why_losses_are_hidden() for leaf in self._internals.leaves)

    def constrain(self, names: Sequence[str]) -> dict[str, Any]:
        """Return the values that their constraints give those of the named weights that have one."""
        return self._layers.constrained_values(names)

    def get_variables(self) -> Variables:
        """Return the weights and state, with a weight that layers share under its first name."""
        if layer := self._layers.unchained:
            return layer.variables()
        index = self._layers.index()
        return Variables(
            params=arrays_of(index.params),
            state=arrays_of(index.state),
            frozen={name for name, entry in index.params.items() if entry.frozen},
            aliases=index.aliases,
            built=self._layers.first_unbuilt() is None,
        )

    def set_variables(self, values: Mapping[str, Any]) -> None:
        """Overwrite some weights or state with arrays of their shapes and dtypes."""
        for layer, part in self._layers.scatter(values).items():
            layer.write(export_named(part))

    def get_widths(self) -> Widths:
        """Return the widths that the model takes and gives."""
        return outer_widths(self._internals.wiring)

    def initialize(self, X: Any, widths: Widths) -> None:
        """Build what is lazy, from a sample, which may be None, and the neighbours' widths."""
        initialize(self._internals.wiring, X, widths.n_in, widths.n_out)

    def create_slots(self, name: str, arrays: Mapping[str, Any]) -> Slots:
        """Return slots for a weight, with copies of `arrays` in its framework and on its device."""
        layer = next(layer for prefix, layer in self._layers if name.startswith(prefix))
        return Slots(_copied_into(layer, arrays))

    def create_optimizer(self, rule: Rule, names: Sequence[str], slots: Sequence[Slots]) -> Stepper:
        """Return a stepper on slots from `create_slots`."""
        positions = self._layers.scatter({name: position for position, name in enumerate(names)})
        steppers = {
            layer: create_stepper(layer, rule, list(own), [slots[position] for position in own.values()])
            for layer, own in positions.items()
        }

        def stepper(grads: Sequence[Any], step: Step) -> None:
            for layer, own in positions.items():
                own_grads = {name: grads[position] for name, position in own.items()} if grads else {}
                steppers[layer](list(_copied_into(layer, own_grads).values()), step)

        return stepper

    def native_optimizer(self) -> NativeOptimizer:
        """Return the layers' own optimizers as one, with fresh state. The model must be built."""
        for _, layer in self._layers:
            layer.forget_native_optimizer()
        return _NativeOptimizers(self._layers.where(lambda layer: layer.options.optimizer))

    def reseed(self, value: int) -> None:
        """Make the layers' next random draws a function of `value` alone."""
        for index, (_, layer) in enumerate(self._layers):
            layer.hooks.reseed(layer.handle, (value + index * _SEED_STRIDE) % 2**31)

    def get_random_state(self) -> dict[str, NDArray]:
        """Return each layer's random state, with its prefix."""
        return self._layers.gather(lambda layer: layer.hooks.get_random_state(layer.handle))

    def set_random_state(self, state: Mapping[str, NDArray]) -> None:
        """Restore what `get_random_state` gave."""
        for layer, part in self._layers.scatter(state).items():
            layer.hooks.set_random_state(layer.handle, part)

    def trace(self, X: Any, request: Mapping[str, Any]) -> dict[str, Any]:
        """Trace the model on a sample for `trace_through`, and return the graph as plain values and arrays.

        Raises:
            TranslationError: With every cause.
        """
        from ._graph.data import Value
        from ._graph.serde import graph_to_data, length_from_data, length_to_data
        from ._models.tracing import trace_model

        hints = request["hints"]
        inputs = [
            Value(tuple(length_from_data(length, hints) for length in shape), array.dtype)
            for shape, array in zip(request["shapes"], export(flatten(X)[0]), strict=True)
        ]
        graph, structure, drawn = trace_model(self._internals, X, inputs, hints, train=request["train"])
        data, arrays = graph_to_data(graph)
        positions = structure.unflatten([np.array(position) for position in range(len(graph.outputs))])
        return {"graph": data, "arrays": arrays, "positions": positions, "drawn": length_to_data(drawn)}

    @staticmethod
    def trace_through(
        send: Callable[[dict[str, Any]], Mapping[str, Any]],
        tracer: Tracer,
        inputs: Sequence[Value],
        train: bool,
    ) -> tuple[list[Value], Structure]:
        """Do what the `trace` hook does, for a driver that may be in another process.

        `send(request)` must return that driver's `trace(X, request)`, where `X` holds the hook's samples.
        Requests and answers hold only plain values and NumPy arrays, in containers.
        """
        from ._graph.serde import graph_from_data, length_from_data, length_to_data
        from ._graph.sizes import Size, substitute

        # A graph's inputs have symbols for lengths, so each distinct expression becomes one.
        free = dict.fromkeys(length for x in inputs for length in x.shape if isinstance(length, Size))
        sizes = {f"s{position}": length for position, length in enumerate(free)}
        symbols: dict[Any, Size] = {length: Size.symbol(name) for name, length in sizes.items()}
        hints = {name: tracer.hint(length) for name, length in sizes.items()}
        shapes = [[length_to_data(symbols.get(length, length)) for length in x.shape] for x in inputs]
        answer = send({"shapes": shapes, "hints": hints, "train": train})

        drawn = tracer.count_draws() + substitute(length_from_data(answer["drawn"], hints), sizes)
        outputs = tracer.inline(graph_from_data(answer["graph"], answer["arrays"]), inputs)
        tracer.drawn_elsewhere += (
            drawn - tracer.count_draws()
        )  # the graph has lost the draws that nothing uses
        positions, structure = flatten(answer["positions"])
        return [outputs[int(position)] for position in positions], structure

    @contextlib.contextmanager
    def fix_draws(self) -> Iterator[Callable[[], int]]:
        """Fix every layer's draws. Entering gives a function that returns their count so far."""
        with contextlib.ExitStack() as stack:
            contexts = (layer.hooks.fix_draws(layer.handle) for _, layer in self._layers)
            counters = [stack.enter_context(context) for context in contexts if context is not None]
            yield lambda: sum(counter.count for counter in counters)

    def serialize(self) -> dict[str, Any]:
        """Return the layers' parts of a checkpoint."""
        from ._checkpoint.save import contents_of

        return arrays_of(contents_of(self._layers).entries)

    def deserialize(self, arrays: Mapping[str, Any]) -> None:
        """Load some of what `serialize` gave."""
        for layer, part in self._layers.scatter(arrays).items():
            layer.hooks.deserialize(layer.handle, _copied_into(layer, part))

    def custom_serialize(self) -> bytes:
        """Return what the function given as `wrap(serialize=...)` does."""
        from ._checkpoint import custom_part_of

        return custom_part_of(self._layers)

    def custom_deserialize(self, data: bytes) -> None:
        """Load bytes through the function given as `wrap(deserialize=...)`."""
        from ._checkpoint import custom_part_as_checkpoint

        self.model.from_bytes(custom_part_as_checkpoint(data))

    def read_native(self, path: Path) -> Mapping[str, Any] | None:
        """Read the framework's own weights file. A chain has none."""
        layer = self._layers.unchained
        return None if layer is None else layer.hooks.read_native(layer.handle, path)

    def arrange_stored(self, stored: Mapping[str, Spec]) -> Arrangement | None:
        """Return how the model takes the tensors of its own library's file. A chain declines."""
        layer = self._layers.unchained
        return None if layer is None else layer.hooks.arrange_stored(layer.handle, stored)

    def write_native(self, path: Path) -> None:
        """Write the framework's own weights file."""
        layer = self._layers.unchained
        if layer is None:
            raise NotSupportedError("a chain has no native file. Save it in crossgrad's format.")
        layer.hooks.write_native(layer.handle, path)


def _copied_into(layer: WrappedLayer, arrays: Mapping[str, Any]) -> dict[str, Any]:
    return layer.admit(export_named(arrays))


class _Recorded:
    """The backward pass of `Driver.forward`."""

    def __init__(self, flat_pass: FlatPass, layers: LayerSet) -> None:
        self.flat_pass = flat_pass
        self._layers = layers

    def __call__(self, grads: Sequence[Any], loss_scale: float) -> tuple[list[Any], dict[str, Any]]:
        input_grads, weight_grads = self.flat_pass.backward(grads, loss_scale)
        return input_grads, self._layers.with_full_names(weight_grads)


class _NativeOptimizers:
    """The native optimizers of several layers, as one."""

    def __init__(self, layers: LayerSet) -> None:
        self._layers = layers

    def step(self, grads: Mapping[str, Any]) -> None:
        for layer, part in self._layers.scatter(grads).items():
            layer.ensure_native_optimizer().step(_copied_into(layer, part))

    def get_state(self) -> dict[str, Any]:
        return self._layers.gather(lambda layer: layer.ensure_native_optimizer().get_state())

    def set_state(self, state: Mapping[str, NDArray]) -> None:
        for layer, part in self._layers.scatter(state).items():
            layer.ensure_native_optimizer().set_state(part)
