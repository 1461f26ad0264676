"""`HostConformance` passes two correct hosts, and each of its checks catches a broken one with advice."""

import numpy as np
import pytest
from support import numpy_hosts
from support.numpy_hosts import Generator, Mutable, MutableKit, Pure, PureKit, Store

import crossgrad as cg
from crossgrad.embedding import EagerCall, Guest
from crossgrad.plugin import map_arrays
from crossgrad.testing import HostConformance
from crossgrad.testing._host import guest_frameworks, guests
from crossgrad.testing._host.trial import X


class TestMutableLayer(MutableKit, HostConformance):
    pass


class TestPureLayer(PureKit, HostConformance):
    pass


# A fault is a class, the name of a method, and a function that replaces it and is given the real one first.


def result_of(owner, method, change):
    return owner, method, lambda real, *args, **kwargs: change(real(*args, **kwargs))


def without(owner, method):
    return owner, method, lambda real, *args, **kwargs: None


def each_gradient(change):
    return result_of(EagerCall, "backward", lambda grads: [None if g is None else change(g) for g in grads])


def calling(change):
    """The layer passes on other arguments or another mode than it was given."""

    def call(real, layer, args, kwargs, *, train):
        args, kwargs, train = change(args, kwargs, train)
        return real(layer, args, kwargs, train=train)

    return Mutable, "call", call


def keeping_calls(use):
    """The layer keeps its calls, and a backward pass takes the one that `use` picks."""
    calls = []

    def backprop_of(real, call):
        calls.append(call)
        return lambda dY: real(use(call, calls))(dY)

    return numpy_hosts, "backprop_of", backprop_of


def filling_in(value):
    def backward(real, call, grads):
        shapes = [shape for shape in call._output_shapes if shape != (len(X),)]
        return real(
            call, [np.full(s, value, "f") if g is None else g for g, s in zip(grads, shapes, strict=True)]
        )

    return EagerCall, "backward", backward


def running_again(when):
    """The backward pass runs the guest anew, on whatever variables and draws it has by then."""

    def backward(real, call, grads):
        call.count = getattr(call, "count", 0) + 1
        if call.count >= when:
            numpy_hosts.run_on_tape(call)
        return real(call, grads)

    return EagerCall, "backward", backward


def hiding_errors(method):
    def hide(real, *args, **kwargs):
        try:
            return real(*args, **kwargs)
        except ValueError:
            raise RuntimeError("the callback failed") from None

    return EagerCall, method, hide


def only_in_training(real, call, operands, needs_gradient):
    outputs = real(call, operands, needs_gradient)
    call.specs = call.specs if call.train else [None] * len(operands)
    return outputs


def with_aliases(real, kit, layer):
    variables = real(kit, layer)
    return variables | {alias: variables[name] for alias, name in layer.guest.aliases.items()}


def stepping_frozen_weights(real, kit, layer, X, dY, lr):
    for variable in layer.weights.values():
        variable.array *= 1 if variable.trainable else 1 - lr
    real(kit, layer, X, dY, lr)


def passing_own_values(real, guest, *args, **kwargs):
    """The host overwrites the model with the values that it started from."""
    guest.model.set_params(vars(guest).setdefault("first", guest.model.get_params()))
    return real(guest, *args, **kwargs)


def with_new_guest(real, layer, *args, **kwargs):
    layer.guest = layer.guest.with_model(layer.model)
    return real(layer, *args, **kwargs)


def assigning(real, layer, params, *args):
    layer.params = params
    return real(layer, params, *args)


def embedding_a_copy_the_second_time(real, kit, model):
    is_second, kit.has_embedded = getattr(kit, "has_embedded", False), True
    return real(kit, model.copy() if is_second else model)


def listing_only_what_is_built(real, kit, model):
    layer = real(kit, cg.Relu())
    layer.guest = Guest(model, "numpy")
    return layer


def training_whenever_recording(real, kit, layer, X, train):
    return real(kit, layer, X, True)


def one_backward_pass_for_each_output(real, call, grads):
    alone = [[g if i == j else None for j, g in enumerate(grads)] for i in range(len(grads))]
    parts = [real(call, each) for each in alone if any(g is not None for g in each)]
    found = [[g for g in of_operand if g is not None] for of_operand in zip(*parts, strict=True)]
    return [sum(each) if each else None for each in found]


def recording_only_if(condition):
    """The host leaves a call out of its graph unless `condition` holds of its inputs and weights."""

    def forward(real, call, operands, needs_gradient):
        outputs = real(call, operands, needs_gradient)
        if not condition(call.specs[: call.input_count], call.specs[call.input_count :]):
            call.specs = [None] * len(operands)
        return outputs

    return EagerCall, "forward", forward


def keeping_the_guests_gradients(real, call, grads):
    found = []
    call._gradients = lambda grads: found.append(EagerCall._gradients(call, grads)) or found[0]
    private = real(call, grads)
    return [*found[0][0], *private[call.input_count :]]


def moving_state_in_the_backward_pass(real, kit, layer, X, train):
    before = layer.model.get_state()
    Y, backprop = real(kit, layer, X, train)
    after = layer.model.get_state()
    layer.model.set_params(before)
    return Y, lambda dY: (backprop(dY), layer.model.set_params(after))[0]


def nesting_like_the_first_call(real, call, outputs):
    call._output_structure = vars(call.guest).setdefault("first", call._output_structure)
    return real(call, outputs[: len(call._output_structure.paths())])


def with_the_models_state(real, layer, params, state, *args):
    return real(layer, params, layer.state, *args)


def syncing_only_after_a_load(real, kit, source, target, folder):
    for name, value in kit.variables(source).items():
        kit.assign(target, name, value)
    target.sync()


UNLINKED = without(Guest, "link")
CONSTANT_GRADIENT = MutableKit, "second_derivative", lambda real, kit, *args: kit.gradient(*args)

# For each check, a fault and a part of the advice that it must get.
FAULTS = {
    "outputs_are_the_hosts_arrays_at_any_batch_size": (
        result_of(Mutable, "call", lambda y: np.resize(y, X.shape)),
        "must return the guest's output",
    ),
    "gradients_reach_inputs_and_weights": (each_gradient(lambda g: g / len(X)), "what the call's `backward`"),
    "inference_mode_has_gradients_too": ((EagerCall, "forward", only_in_training), "not on its mode"),
    "recording_does_not_switch_to_training_mode": (
        (MutableKit, "begin_update", training_whenever_recording),
        "not from whether it records",
    ),
    "weights_get_gradients_when_no_input_has_one": (
        recording_only_if(lambda inputs, weights: any(inputs)),
        "when only the weights do",
    ),
    "inputs_get_gradients_when_every_weight_is_frozen": (
        recording_only_if(lambda inputs, weights: any(weights) or not weights),
        "when only the inputs do",
    ),
    "each_mode_nests_its_output_in_its_own_way": (
        (EagerCall, "nest", nesting_like_the_first_call),
        "`call.output_structure`",
    ),
    "gradients_do_not_share_the_guests_buffers": (
        (EagerCall, "backward", keeping_the_guests_gradients),
        "overwritten a gradient",
    ),
    "state_moves_without_a_backward_pass": (
        (MutableKit, "begin_update", moving_state_in_the_backward_pass),
        "when a training call returns",
    ),
    "a_pure_call_uses_the_given_state": ((Pure, "train", with_the_models_state), "not on the model's"),
    "own_losses_count_once_for_several_outputs": (
        (EagerCall, "backward", one_backward_pass_for_each_output),
        "call it once",
    ),
    "loading_what_the_host_already_holds_undoes_a_native_write": (
        (MutableKit, "save_and_load", syncing_only_after_a_load),
        "before it too",
    ),
    "several_arguments_arrive_in_order": (calling(lambda a, k, t: (a[::-1], k, t)), "in their order"),
    "keyword_arguments_arrive": (calling(lambda a, k, t: ((*k.values(), *a), {}, t)), "keyword arguments"),
    "a_plain_value_beside_arrays_arrives": (calling(lambda a, k, t: (a[0][:2], k, t)), "its plain values"),
    "nested_and_integer_values_keep_their_places": (
        result_of(Mutable, "call", lambda output: list(output.values())),
        "nested as the guest's is",
    ),
    "outputs_keep_their_dtypes": (
        result_of(Mutable, "call", lambda output: map_arrays(lambda y: y.astype("f"), output)),
        "do not cast them",
    ),
    "an_output_without_a_gradient_adds_nothing": (filling_in(1), "None or zeros for an output"),
    "an_unused_weight_gets_no_gradient_at_all": (filling_in(0), "weight decay would move it"),
    "float64_keeps_its_digits": (each_gradient(lambda g: g.astype("f").astype("d")), "keep the dtype"),
    "complex_gradients_follow_the_hosts_convention": (each_gradient(np.conj), "their conjugates"),
    "outputs_do_not_share_the_guests_buffers": (
        (EagerCall, "adopt_outputs", lambda real, call, outputs: list(outputs)),
        "`guest.adopt`",
    ),
    "waiting_passes_get_their_own_gradients_in_any_order": (
        keeping_calls(lambda own, calls: calls[-1]),
        "keep its own call",
    ),
    "a_layer_that_a_model_uses_twice_gets_the_sum_of_its_gradients": (
        result_of(EagerCall, "backward", lambda grads: [grads[0], *(2 * g for g in grads[1:])]),
        "the one gradient",
    ),
    "the_guest_runs_once_for_each_call_in_the_hosts_mode": (running_again(1), "need not replay"),
    "state_moves_once_for_each_training_call": (calling(lambda a, k, t: (a, k, True)), "in no other"),
    "a_second_backward_pass_sees_the_first_state_and_moves_nothing": (
        running_again(2),
        "values of that pass",
    ),
    "a_backward_pass_after_a_step_is_right_or_refused": (running_again(1), "its own forward pass, or raise"),
    "an_error_in_the_forward_pass_keeps_its_message": (hiding_errors("forward"), "with its message"),
    "an_error_in_the_backward_pass_keeps_its_message": (hiding_errors("backward"), "with its message"),
    "a_pure_call_uses_the_given_weights_and_leaves_the_model_alone": (
        (Pure, "train", assigning),
        "must not change the model",
    ),
    "variables_are_named_as_in_the_model": (
        result_of(Guest, "variables", lambda both: (both[0], {})),
        "each weight and the state",
    ),
    "a_tied_weight_is_one_variable": ((MutableKit, "variables", with_aliases), "tied weight once"),
    "steps_equal_plain_sgd_and_reach_the_native_object_at_once": (
        without(Mutable, "after_step"),
        "`guest.sync()` after a step",
    ),
    "a_frozen_weight_stays": ((MutableKit, "step", stepping_frozen_weights), "no step may move them"),
    "a_write_to_the_native_object_reaches_the_host": ((Guest, "forward", passing_own_values), "was lost"),
    "the_models_own_calls_reach_the_host": (without(Store, "write"), "after `model.set_params`"),
    "a_write_to_the_hosts_variable_reaches_the_model": (UNLINKED, "`guest.link`"),
    "the_steps_of_a_model_that_is_embedded_twice_all_count": (
        (MutableKit, "embed", embedding_a_copy_the_second_time),
        "`guest.held()`",
    ),
    "loading_replaces_weights_and_state_in_the_native_object": (
        without(Mutable, "sync"),
        "before the host saves",
    ),
    "a_lazy_guest_is_built_or_told_how_to_be": (
        (MutableKit, "embed", listing_only_what_is_built),
        "has no weights to list",
    ),
    "dropout_has_one_mask_for_both_passes_and_none_in_inference": (running_again(1), "mask of its own"),
    "the_hosts_seed_alone_decides_the_masks": (without(Generator, "next_seed"), "follow the host's seed"),
    "a_guest_that_draws_nothing_leaves_the_hosts_generator_alone": (
        (Generator, "next_seed", lambda real, generator: generator.use_up_seed() or real(generator)),
        "only if the call's `drew_foreign_numbers()`",
    ),
    "own_losses_are_added_in_full_with_one_warning": ((Mutable, "call", with_new_guest), "warned 2 times"),
    "own_losses_count_as_much_as_the_user_says": (
        (EagerCall, "backward", lambda real, call, grads: real(call, [grads[0], None])),
        "give the user both, with gradients",
    ),
    "a_constraint_follows_each_step": (without(Guest, "constrain"), "`guest.constrain(names)`"),
    "what_a_guest_writes_to_its_weight_reaches_the_host": (without(Store, "write"), "wrote to its weight"),
    "a_second_derivative_is_right_or_refused": (CONSTANT_GRADIENT, "for a constant"),
    "a_second_derivative_through_the_loss_is_right": (CONSTANT_GRADIENT, "`GuestFunction`"),
    "residuals_do_not_pile_up": (keeping_calls(lambda own, calls: own), "still alive"),
    "the_last_write_outlives_the_layer": (UNLINKED, "after the layer has gone"),
    "a_copy_trains_alone": (
        (Mutable, "__setstate__", lambda real, layer, state: vars(layer).update(state)),
        "linked to the copy's own variables",
    ),
}


def test_every_check_has_a_fault():
    assert {f"test_{name}" for name in FAULTS} == {
        name for name in dir(HostConformance) if name[:5] == "test_"
    }


@pytest.mark.filterwarnings("ignore::crossgrad.CrossgradWarning")
@pytest.mark.parametrize("check", FAULTS)
def test_a_broken_host_is_caught_and_told_what_to_fix(check, monkeypatch):
    (owner, method, broken), advice = FAULTS[check]
    real = getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *args, **kwargs: broken(real, *args, **kwargs))
    suite = TestPureLayer() if owner is Pure else TestMutableLayer()
    with guest_frameworks.installed(), pytest.raises(AssertionError) as caught:
        getattr(suite, f"test_{check}")()
    assert advice in str(caught.value)


def test_a_missing_method_is_named():
    with guest_frameworks.installed(), pytest.raises(NotImplementedError, match="must define `predict`"):
        HostConformance.predict(TestPureLayer(), None)


@pytest.fixture
def embed_purely():
    with guest_frameworks.installed():
        yield lambda native: Pure(Guest(cg.wrap(native, framework=guest_frameworks.COPYING), "numpy"))


@pytest.mark.parametrize("make", [guests.Clipping, guests.Constrained])
def test_a_pure_loop_carries_writes_and_constraints_in_its_state_until_it_assigns(embed_purely, make):
    layer, twin = embed_purely(make()), make()
    params, state = layer.params, layer.state
    for seed in range(3):
        (Y, state), (expected, pullback) = layer.train(params, state, seed, X), twin(True, X)
        np.testing.assert_allclose(Y, expected, atol=1e-5)
        _, grads = numpy_hosts.backprop_of(numpy_hosts.tape.pop())(X)
        params = {name: params[name] - 0.1 * grads[name] for name in params}
        twin.step(pullback([X])[1], 0.1)
    np.testing.assert_allclose(layer(params | state, X), twin(False, X)[0], atol=1e-5)
    layer.params, layer.state = params, state
    np.testing.assert_allclose(layer.model.get_params()["weight"], twin.params["weight"], atol=1e-5)


def test_bad_arguments_of_a_pure_layer_are_named(embed_purely):
    layer = embed_purely(guests.Dense())
    with pytest.raises(cg.ArgumentTypeError, match=r"Call f\(f.params, X\)"):
        layer(X)
    with pytest.raises(cg.ArgumentError, match=r"no weight called 'wieght'.*'weight'"):
        layer({"wieght": X}, X)
    with pytest.raises(cg.ShapeError, match=r"'bias' has shape \(4,\)"):
        layer({"bias": X}, X)
    with pytest.raises(cg.ArgumentTypeError, match="integer seed"):
        layer.train(layer.params, layer.state, X)
    with pytest.raises(cg.ArgumentError, match="'bias' is in both `params` and `state`"):
        layer.train(layer.params, layer.params | layer.state, 0, X)
    with pytest.raises(cg.ArgumentTypeError):
        layer.params = X


def test_a_linked_variable_cannot_be_replaced():
    """The guest would go on with the old one, while the optimizer trained the new one."""
    layer = MutableKit().embed(cg.Linear(2, n_in=3))
    with pytest.raises(TypeError, match="item assignment"):
        layer.weights["bias"] = numpy_hosts.Variable(np.ones(2, "f"), trainable=True)
