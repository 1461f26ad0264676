"""One call of an embedded model: run at once, or put into a graph as Python callbacks."""

from collections.abc import Callable, Mapping
from itertools import compress
from typing import Any, TypeVar

import keras
import numpy as np
import tensorflow as tf

from crossgrad import CrossgradError, ShapeError, StateError
from crossgrad.embedding import Guest, GuestFunction, Site, Spec
from crossgrad.plugin import Portable, Structure, Wanted, convert

from .._arrays import is_differentiable, to_numpy_dtype, to_tf_dtype
from .._compat.hosting import has_tangents, is_watched
from .callbacks import Tensors, callback, holding, spread, untraced
from .gradients import Backward, Operation
from .randomness import Draws, next_key, seed_of
from .weights import GuestState

# The outputs, how they are nested, and the new value of each state variable.
Result = tuple[Tensors, Structure, list[Any]]
T = TypeVar("T")

_TOKEN = tf.TensorSpec((), tf.int64)


class GuestCall:
    """One call of an `Embedded` layer.

    Attributes:
        names: The names of the layer's weights, and then of its state.
        moved: The names of the state, if this call moves it.
        values: The tensor for each name.
        trained: For each name, whether it needs a gradient.
        sources: All that the outputs depend on: the inputs, and then `values`.
        is_pushed: Whether a forward-mode derivative is being taken.
    """

    def __init__(
        self,
        layer: keras.Layer,
        guest: Guest,
        inputs: Tensors,
        structure: Structure,
        *,
        train: bool,
        moved: list[str],
    ) -> None:
        self.layer = layer
        self.guest = guest
        self.inputs = inputs
        self.structure = structure
        self.train = train
        self.moved = moved
        self.names = list(layer.embedded)
        self.variables = list(layer.embedded.values())
        self.trained = [layer.trainable and variable.trainable for variable in self.variables]
        self.generator = layer.seed_generator
        self.draws = Draws(guest, train=train)

    def run(self) -> Result:
        is_eager = tf.executing_eagerly()
        if is_eager:
            # A replay starts from `values`, so they must include any write to the native model.
            with holding(self.guest):
                self.guest.sync()
        else:
            # The gradient of a branch can reach only the branch's own tensors.
            self.inputs = list(map(tf.identity, self.inputs))
        self.values = [tf.convert_to_tensor(variable.value) for variable in self.variables]
        self.sources = [*self.inputs, *self.values]
        self.is_pushed = has_tangents(self.sources)
        return self._run_eagerly() if is_eager else self._trace()

    def _forward(self, run: Callable[[Wanted | None], T], wanted: Wanted | None) -> T:
        """Run the pass. The first training pass of a guest without variables is recorded in any case.

        Only then can its plugin warn of weights that it uses and does not hold. As a model's first layer,
        such a guest is never asked for a gradient.
        """
        if self.train and wanted is None and not self.names and self.layer.take_first_training_call():
            try:
                return run(Wanted((False,) * len(self.inputs), weights=True))
            except CrossgradError as error:  # it need not be differentiable
                if isinstance(error, Warning):
                    raise
        with self.draws.in_inference():
            return run(wanted)

    def _gradient_tensors(
        self, of_inputs: list[Any], of_weights: Mapping[str, Portable], sources: Tensors
    ) -> list[Any]:
        """Convert the guest's gradients to a tensor of each source's dtype, or None."""
        guest, reached = self.guest, [grad is not None for grad in of_inputs]
        pairs = list(compress(zip(of_inputs, sources, strict=False), reached))
        checked = [guest.check_gradient(grad, tuple(x.shape)) for grad, x in pairs]
        tensors = spread(guest.adopt(checked, None, [to_numpy_dtype(x.dtype) for _, x in pairs]), reached)

        has_grad = [
            trained and name in of_weights for name, trained in zip(self.names, self.trained, strict=True)
        ]
        grads = [of_weights[name] for name in compress(self.names, has_grad)]
        # A weight's gradient is made for this call, and TensorFlow will not write to it, so it is borrowed.
        is_on_cpu = all(isinstance(grad, np.ndarray) for grad in grads)
        borrowed = convert(grads, "tensorflow") if is_on_cpu else guest.adopt(grads, None)
        weights = compress(sources[len(of_inputs) :], has_grad)
        cast = [
            grad if grad.dtype is weight.dtype else tf.cast(grad, weight.dtype)
            for grad, weight in zip(borrowed, weights, strict=True)
        ]
        return tensors + spread(cast, has_grad)

    # Eagerly

    def _run_eagerly(self) -> Result:
        guest = self.guest
        values = dict(zip(self.names, self.values, strict=True))
        inputs_watched = tuple(is_differentiable(x) and is_watched([x]) for x in self.inputs)
        weights_watched = is_watched(list(compress(self.values, self.trained)))
        is_followed = weights_watched or any(inputs_watched) or self.is_pushed
        wanted = Wanted(inputs_watched, weights_watched) if is_followed else None
        with holding(guest):
            seed = seed_of(next_key(self.generator)) if self.train else None
            own_draws = self.draws.before_pass()
            portable, call = self._forward(
                lambda wanted: guest.forward(
                    self.inputs,
                    self.structure,
                    self.train,
                    wanted,
                    values=values,
                    seed=seed,
                    foreign_only=True,
                ),
                wanted,
            )
            outputs = guest.adopt(portable, device=None)
            new_state = guest.state() if self.moved else {}
            if self.train:
                drew = call.drew_foreign_numbers()
                self.draws.after_pass(own_draws, drew=drew or call.hid_draws)
                if drew:
                    self.generator.next()

        def backward(grads: list[Any]) -> list[Any]:
            if not tf.executing_eagerly():  # `tape.jacobian` traces the backward pass of an eager call
                return self._trace_eager_backward(
                    operation, backward, grads, [*inputs_watched, *self.trained]
                )
            is_taped_again = is_watched(self.sources)
            with holding(guest):
                found = call.backward(grads, self.inputs, values, will_repeat=is_taped_again)
                return self._gradient_tensors(*found, self.sources)

        if wanted is not None:
            function = GuestFunction.of_call(guest, call, self.names, live=False)
            able = [*map(is_differentiable, self.inputs), *self.trained]
            operation = Operation(guest, function, self.sources, able)
            outputs = operation.attach(outputs, backward)
        return outputs, call.output_structure, [new_state[name] for name in self.moved]

    def _trace_eager_backward(
        self, operation: Operation, backward: Backward, grads: list[Any], asked: list[bool]
    ) -> list[Any]:
        """Put an eager backward pass into the current graph. `asked` flags the sources that get gradients."""
        given = [grad is not None for grad in grads]

        def run(*tensors: tf.Tensor) -> Tensors:
            return _filled(backward(spread(tensors[len(self.sources) :], given)), self.sources, asked)

        return operation.backward_callback(run, grads, asked)

    # In a graph

    def _trace(self) -> Result:
        guest, n_inputs = self.guest, len(self.inputs)
        if any(x.shape.rank is None for x in self.inputs):
            raise ShapeError(
                f"the embedded {guest.name!r} got a tensor of unknown rank. Set it with tf.ensure_shape."
            )
        specs = list(map(_spec_of, self.inputs))
        with untraced(guest):
            site = Site(guest, specs, self.structure, self.train, foreign_only=True)
            # Reading these may run the guest on a dummy batch.
            output_specs = [tf.TensorSpec(y.shape, to_tf_dtype(y.dtype)) for y in site.outputs]

        left_out = self._leave_out_frozen()

        # The graph keeps `self`, and so the layer and its link to the guest, alive.
        def forward(key: tf.Tensor, *sources: tf.Tensor) -> list[Any]:
            values = dict(zip(self.names, sources[n_inputs:], strict=True))
            seed = seed_of(key) if self.train else None
            if self.train and left_out and (thawed := left_out - guest.frozen):
                raise StateError(
                    f"{min(thawed)!r} of the embedded {guest.name!r} was frozen when this graph was traced, "
                    "so it would not train. Compile the model again, or make a new tf.function."
                )

            def run(wanted: Wanted | None) -> Any:
                usual, site.wanted = site.wanted, wanted
                try:
                    return site.forward(sources[:n_inputs], values, seed)
                finally:
                    site.wanted = usual

            own_draws = self.draws.before_pass()
            token, outputs, new_state = self._forward(run, site.wanted)
            drew = self.train and site.drew_foreign_numbers
            self.draws.after_pass(own_draws, drew=drew or site.hid_draws)
            advance = np.array([0, drew], to_numpy_dtype(key.dtype))
            arrays = [np.array(token, np.int64), advance, *outputs, *(new_state[name] for name in self.moved)]
            return guest.adopt(arrays, device=None)

        asked = [*map(is_differentiable, self.inputs), *self.trained]

        def gradient_of_copy(operands: Tensors, results: Tensors, grads: list[Any]) -> list[Any]:
            self._keep_residuals(site, asked)
            its_key, *sources = operands
            found = operation.gradients_at([*sources, its_key, results[0]], grads[2 : 2 + len(output_specs)])
            return [None, *found[: len(sources)]]

        key = next_key(self.generator)
        state = [self.values[self.names.index(name)] for name in self.moved]
        # The token tells the backward callback which forward call's residuals to use.
        token, advance, *results = callback(
            guest,
            forward,
            [key, *self.sources],
            like=[_TOKEN, key, *output_specs, *state],
            gradient=gradient_of_copy,
            may_assign=self.variables,
        )
        if self.train:
            self.generator.state.assign_add(advance)
        outputs, new_state = results[: len(output_specs)], results[len(output_specs) :]
        variables = {name: _spec_of(value) for name, value in zip(self.names, self.values, strict=True)}
        function = GuestFunction.of_site(site, variables, seed_of).with_receipt(len(self.sources) + 1)
        operation = Operation(guest, function, [*self.sources, key, token], [*asked, False, False])

        def backward(grads: list[Any]) -> list[Any]:
            return self._trace_backward(site, operation, grads, asked)

        if self.is_pushed:  # the forward callback must keep what a replay starts from
            site.wanted = Wanted(inputs=(False,) * n_inputs, weights=False)
        if any(asked) or self.is_pushed:
            outputs = operation.attach(outputs, backward)
        return outputs, site.output_structure, new_state

    def _leave_out_frozen(self) -> set[str]:
        """Ask for no gradient of the weights that were frozen in the guest alone, and return their names.

        A graph would give them zeros, and weight decay or momentum would then move them.
        """
        left_out = self.guest.frozen.intersection(compress(self.names, self.trained))
        pairs = zip(self.names, self.trained, strict=True)
        self.trained = [trained and name not in left_out for name, trained in pairs]
        return left_out

    def _keep_residuals(self, site: Site, asked: list[bool]) -> None:
        """Only a backward pass shows that the forward callback must keep them. It has not run yet."""
        with self.guest.lock:
            site.wanted = Wanted(inputs=tuple(asked[: len(self.inputs)]), weights=any(self.trained))

    def _trace_backward(
        self, site: Site, operation: Operation, grads: list[Any], asked: list[bool]
    ) -> list[Any]:
        """Add the backward pass of a traced call. `asked` flags the sources that get gradients."""
        n_inputs, n_sources = len(self.inputs), len(self.sources)
        self._keep_residuals(site, asked)
        given = [grad is not None for grad in grads]

        def run(*tensors: tf.Tensor) -> Tensors:
            key, token, *rest = tensors[n_sources:]
            sources, output_grads = list(tensors[:n_sources]), spread(rest, given)
            values = dict(zip(self.names, sources[n_inputs:], strict=True))
            seed = seed_of(key) if self.train else None
            found = site.backward(int(token), output_grads, sources[:n_inputs], values, seed)
            return _filled(self._gradient_tensors(*found, sources), sources, asked)

        # The backward pass gives the layer any state that has moved since the forward pass.
        # The gradient of a loop has a graph of its own, which cannot capture variables.
        is_same_graph = tf.compat.v1.get_default_graph() is operation.operands[-1].graph
        state = [each for each in self.variables if is_same_graph and isinstance(each, GuestState)]
        return operation.backward_callback(run, grads, asked, may_assign=state)


def _spec_of(tensor: tf.Tensor) -> Spec:
    return Spec(tuple(tensor.shape), to_numpy_dtype(tensor.dtype))


def _filled(grads: list[Any], sources: Tensors, asked: list[bool]) -> Tensors:
    """Return the gradients that a graph has asked for, with zeros for the sources that got none."""
    pairs = compress(zip(grads, sources, strict=True), asked)
    return [tf.zeros_like(source) if grad is None else grad for grad, source in pairs]
