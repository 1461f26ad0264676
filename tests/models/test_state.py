"""Functions with state, Linen modules and Haiku functions, against their own frameworks."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from support.networks import needing
from support.stateful_guests import KINDS, WIDTH, stateful_guest, train_natively
from support.translation import assert_same, run_in_host

import crossgrad as cg

BATCHES = list(np.random.default_rng(0).normal(size=(4, 16, 4)).astype("f"))
HEAD = np.random.default_rng(1).normal(size=(WIDTH, 2)).astype("f")
X, LR = BATCHES[-1], 0.002
FRAMEWORKS = [needing("torch"), needing("jax")]


def variables_of(model):
    return model.get_params() | model.get_state()


def step(model, optimizer, batch):
    Y, backprop = model.begin_update(batch)
    backprop(Y)
    model.finish_update(optimizer)
    return Y


def assert_trained_as_natively(kind, model, outputs):
    masks = [2 * (np.asarray(Y) != 0).astype("f") for Y in outputs]
    assert 0.7 < np.mean(masks) < 1.3
    assert len({mask.tobytes() for mask in masks}) == len(masks)
    expected, prediction = train_natively(kind, BATCHES, masks, HEAD, LR)
    assert_allclose(model.predict(X), prediction, atol=1e-4)
    found = variables_of(model)
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        assert_allclose(found[name], value, atol=1e-4, err_msg=name)


@pytest.mark.parametrize("kind", KINDS)
def test_it_trains_in_a_chain_as_in_its_own_framework(kind):
    outputs = []

    def recording(model, pair, is_train):
        outputs.append(cg.convert(pair[1], "numpy", copy=True))
        return outputs[-1], lambda dY: dY

    guest, head = stateful_guest(kind, convert_outputs=recording), cg.Linear(2, n_in=WIDTH)
    for batch in BATCHES:
        head.set_params({"weight": HEAD.T, "bias": np.zeros(2)})
        step(cg.chain(guest, head), cg.SGD(LR), batch)
    assert_trained_as_natively(kind, guest, outputs)


@pytest.mark.needs("torch")
@pytest.mark.parametrize("kind", KINDS)
def test_it_trains_in_torch_as_in_its_own_framework(kind):
    import torch

    guest, outputs = stateful_guest(kind), []
    layer = cg.embed(guest, "torch")
    optimizer = torch.optim.SGD(layer.parameters(), LR)
    for batch in BATCHES:
        Y = layer(torch.tensor(batch))
        optimizer.zero_grad()
        ((Y @ torch.tensor(HEAD)) ** 2 / 2).sum().backward()
        optimizer.step()
        outputs.append(Y.detach())
    assert_trained_as_natively(kind, guest, outputs)


@pytest.mark.needs("jax")
@pytest.mark.parametrize("kind", KINDS)
def test_it_trains_in_jax_as_in_its_own_framework(kind):
    import jax

    guest, outputs = stateful_guest(kind), []
    f = cg.embed(guest, "jax")

    def loss(params, state, key, batch):
        Y, state = f.train(params, state, key, batch)
        return ((Y @ HEAD) ** 2 / 2).sum(), (Y, state)

    params, state, gradient = f.params, f.state, jax.jit(jax.grad(loss, has_aux=True))
    for index, batch in enumerate(BATCHES):
        grads, (Y, state) = gradient(params, state, jax.random.key(index), batch)
        params = {name: weight - LR * grads[name] for name, weight in params.items()}
        outputs.append(Y)
    f.params, f.state = params, state
    assert_trained_as_natively(kind, guest, outputs)


@pytest.mark.needs("tensorflow")
@pytest.mark.parametrize("kind", [KINDS[0], KINDS[3]])  # Haiku's names hold slashes, and Keras's may not
def test_it_trains_in_keras_as_in_its_own_framework(kind):
    import keras
    import tensorflow as tf

    guest, outputs = stateful_guest(kind), []
    layer, optimizer = cg.embed(guest, "tensorflow"), keras.optimizers.SGD(LR)
    for batch in BATCHES:
        with tf.GradientTape() as tape:
            outputs.append(layer(tf.constant(batch), training=True))
            loss = tf.reduce_sum((outputs[-1] @ HEAD) ** 2) / 2
        optimizer.apply(tape.gradient(loss, layer.trainable_weights), layer.trainable_weights)
    assert_trained_as_natively(kind, guest, outputs)


@pytest.mark.parametrize("kind", KINDS)
def test_it_resumes_exactly_and_copies_its_state(kind):
    model, optimizer = stateful_guest(kind), cg.Adam(0.01)
    step(model, optimizer, BATCHES[0])
    saved, twin, then = model.to_bytes(optimizer=optimizer), model.copy(), variables_of(model)
    expected = [step(model, optimizer, batch) for batch in BATCHES]
    assert_equal(variables_of(twin), then)

    optimizer = cg.Adam(0.01)
    resumed = stateful_guest(kind, seed=1).from_bytes(saved, optimizer=optimizer)
    assert_array_equal([step(resumed, optimizer, batch) for batch in BATCHES], expected)
    assert_equal(variables_of(resumed), variables_of(model))


@pytest.mark.needs("torch", "jax")
@pytest.mark.parametrize("kind", KINDS)
def test_it_translates_with_its_state_and_dropout(kind):
    host = "jax" if kind == "torch" else "torch"
    model, batch = stateful_guest(kind), np.concatenate(BATCHES)
    translated = cg.translate(model, host, X)
    (Y,), *_ = run_in_host(translated, host, batch, train=True)
    expected, _ = model.begin_update(batch)
    assert 0.35 < (Y == 0).mean() < 0.65
    kept_by_both = Y * expected != 0
    assert_allclose(Y[kept_by_both], expected[kept_by_both], atol=1e-4)
    assert_same(translated, host, model, batch)  # Inference uses the state that has just moved.


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_pickle_and_a_replaced_function_keep_the_state(framework):
    model = stateful_guest(framework, serialize=pickle.dumps, deserialize=_unpickled)
    step(model, cg.SGD(LR), X)
    before = variables_of(model)
    assert before["steps"] == 1
    assert_equal(variables_of(pickle.loads(pickle.dumps(model))), before)
    assert_equal(variables_of(model.from_bytes(model.to_bytes())), before)


def _unpickled(native, data, device):
    return pickle.loads(data)


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("params", [None, {}])
def test_only_training_keeps_state_and_no_gradient_passes_through_it(framework, params):
    def delay(given, state, x):
        assert given == params
        return x * state, x

    first = np.ones(3, "f")
    model = cg.wrap(delay, framework=framework, params=params, state=first)
    x = np.array([2, 3, 4], "f")
    model.predict(x)
    model.begin_update(x, train=False)
    _, earlier = model.begin_update(x)
    Y, later = model.begin_update(x + 1)
    assert_array_equal(Y, x * (x + 1))
    assert_array_equal([later(first), earlier(first)], [x, first])
    assert_equal(model.get_state(), {"state": x + 1})
    assert_array_equal(first, 1)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_state_with_the_paths_of_weights_gets_a_prefix(framework):
    def swapping(params, state, x):
        return x * params[0] + state[0], [state[1], state[0]]

    model = cg.wrap(swapping, framework=framework, params=[np.ones((), "f")], state=[2.0, 3.0])
    assert [model.begin_update(np.zeros((), "f"))[0] for _ in range(3)] == [2, 3, 2]
    assert model.get_state() == {"state.0": 3, "state.1": 2}


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda state, x: x[:2], r"must return \(output, new_state\), not a"),
        (lambda state, x: (x, {"mean": x[0]}), r"lacks state\['steps'\]"),
        (lambda state, x: (x, state | {"more": x}), r"adds state\['more'\]"),
        (lambda state, x: (x, state | {"name": "b"}), r"changes state\['name'\]"),
        (lambda state, x: (x, state | {"mean": x}), r"shape of state\['mean'\] from \(4,\) to \(16, 4\)"),
        (lambda state, x: (x, state | {"mean": x[0], "steps": 0.5}), "Start it as a float"),
    ],
)
def test_a_wrong_new_state_is_refused_and_changes_nothing(framework, result, message):
    state = {"mean": np.zeros(4, "f"), "steps": 0, "name": "a"}
    model = cg.wrap(lambda _, state, x: result(state, x), framework=framework, state=state)
    with pytest.raises(cg.CrossgradError, match=message):
        model.begin_update(X)
    assert_equal(model.get_state(), {"mean": np.zeros(4), "steps": 0})


@pytest.mark.needs("torch")
def test_state_is_arrays_and_belongs_to_a_function():
    import torch

    with pytest.raises(cg.ArgumentTypeError, match="holds its own state"):
        cg.wrap(torch.nn.Linear(2, 2), state={})
    with pytest.raises(cg.ArgumentTypeError, match=r"state\['seen'\] is a set"):
        cg.wrap(_unpickled, framework="torch", state={"seen": set()})


def test_a_plugin_without_the_hook_refuses_state():
    with pytest.raises(cg.NotSupportedError, match="numpy plugin cannot wrap a function with `state`"):
        cg.wrap(lambda params, state, x: (x, state), framework="numpy", state={"mean": X})
