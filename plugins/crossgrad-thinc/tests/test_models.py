import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from thinc import api as thinc

import crossgrad as cg


def sample(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def step(model, optimizer, X):
    Y, backprop = model.begin_update(X)
    backprop(Y)
    model.finish_update(optimizer)


def mlp():
    return thinc.chain(thinc.Relu(5, 4), thinc.Linear(2, 5)).initialize()


def test_widths_come_from_the_sample_the_labels_and_the_neighbours():
    model = cg.chain(thinc.chain(thinc.Relu(5), thinc.Linear()), thinc.Dropout(0.1), thinc.Linear(nI=6))
    model.initialize(sample(3, 4), np.array([0, 2, 1]))
    shapes = {name: weight.shape for name, weight in model.get_params().items() if name.endswith("W")}
    assert shapes == {"0.layers.0.W": (5, 4), "0.layers.1.W": (6, 5), "2.W": (3, 6)}
    model = cg.chain(cg.Linear(7, n_in=3), thinc.Linear(2)).initialize()
    assert model.get_params()["1.W"].shape == (2, 7)


def test_building_keeps_existing_weights_and_a_failure_changes_nothing():
    trained, lazy = thinc.Linear(5, 4).initialize(), thinc.Linear()
    before = trained.get_param("W").copy()
    model = cg.wrap(thinc.chain(trained, lazy))
    with pytest.raises(cg.CrossgradError, match="nO"):
        model.initialize(sample(3, 4))
    assert lazy.has_dim("nI") is None
    assert_array_equal(trained.get_param("W"), before)
    assert model.initialize(sample(3, 4), sample(3, 2)).predict(sample(3, 4)).shape == (3, 2)
    assert_array_equal(trained.get_param("W"), before)


def test_the_first_pass_builds_a_lazy_model():
    assert cg.wrap(thinc.Linear(2)).predict(np.ones((3, 4))).shape == (3, 2)


def test_the_model_s_own_gradients_are_neither_read_nor_changed():
    native, X, dY = thinc.Linear(2, 4).initialize(), sample(3, 4), sample(3, 2)
    native.inc_grad("b", np.float32([7, 8]))
    model = cg.wrap(native)
    model.begin_update(X)[1](dY)
    assert_allclose(model.get_grads()["b"], dY.sum(axis=0), 1e-6)
    assert (native.grad_names, native.get_grad("b").tolist()) == (("b",), [7, 8])


def test_a_list_of_arrays_is_one_input():
    native, Xs = thinc.with_array(mlp()), [sample(3, 4), sample(1, 4, seed=1)]
    Ys, backprop = cg.wrap(native).begin_update(Xs)
    dXs = backprop([Ys[0], None])
    expected, native_backprop = native.begin_update(Xs)
    assert_allclose(Ys[1], expected[1])
    assert_allclose(dXs[0], native_backprop([expected[0], 0 * expected[1]])[0])
    assert_array_equal(dXs[1], np.zeros((1, 4)))


def test_ragged_batches_pass_between_layers():
    first, second = thinc.with_array(mlp()), thinc.reduce_mean()
    X = thinc.Ragged(sample(5, 4), np.int32([2, 3]))
    Y, backprop = cg.chain(first, second).begin_update(X)
    expected, native_backprop = thinc.chain(first, second).begin_update(X)
    assert_allclose(Y, expected)
    assert_allclose(backprop(Y).data, native_backprop(expected).data)


def test_token_ids_train_an_embedding():
    native = thinc.chain(
        thinc.with_array(thinc.Embed(3, 6, column=0)), thinc.list2ragged(), thinc.reduce_sum()
    )
    ids = [np.array([[1], [2]]), np.array([[2]])]
    model = cg.wrap(native).initialize(ids)
    assert model.begin_update(ids)[1](np.ones((2, 3))) == [None, None]
    assert model.get_grads()["layers.0.layers.0.layers.1.E"][:, 0].tolist() == [0, 1, 2, 0, 0, 0]


def test_a_node_shared_by_two_layers_is_updated_once():
    shared, X = thinc.Linear(4, 4).initialize(), sample(3, 4)
    twin = shared.copy()
    step(cg.chain(shared, thinc.chain(shared, thinc.noop())), cg.SGD(0.1, weight_decay=1.0), X)
    Y, backprop = thinc.chain(twin, twin).begin_update(X)
    backprop(Y)
    assert_allclose(shared.get_param("W"), 0.9 * twin.get_param("W") - 0.1 * twin.get_grad("W"), 1e-4, 1e-6)


def test_a_shim_is_refused_also_when_added_later():
    native = mlp()
    model = cg.wrap(native)
    native.layers[0].shims.append(thinc.Shim(object()))
    with pytest.raises(cg.NotSupportedError, match=r"cg\.chain"):
        model.predict(sample(3, 4))
    with pytest.raises(cg.NotSupportedError, match="Shim"):
        cg.wrap(native)


def test_softmax_s_missing_jacobian_gets_a_warning():
    with pytest.warns(cg.CrossgradWarning, match="logits"):
        cg.wrap(thinc.Softmax(2, 4)).begin_update(sample(3, 4))


def test_a_thinc_optimizer_and_its_schedule_match_thinc_s_loop_and_rewind():
    def make_optimizer(_=None):
        return thinc.Adam(thinc.decaying(0.1, 0.5))

    native, X, shared = mlp(), sample(3, 4), cg.SGD(0.0)
    twin, optimizer = native.copy(), make_optimizer()
    model = cg.wrap(native, optimizer=make_optimizer)
    saved = []
    for _ in range(4):
        step(model, shared, X)
        saved.append(model.to_bytes(optimizer=shared))
        Y, backprop = twin.begin_update(X)
        backprop(Y)
        twin.finish_update(optimizer)
        optimizer.step_schedules()
    assert_array_equal(model.predict(X), twin.predict(X))
    for resumed in (model, cg.wrap(mlp(), optimizer=make_optimizer)):
        resumed.from_bytes(saved[1], optimizer=shared)
        step(resumed, shared, X)
        step(resumed, shared, X)
        assert_array_equal(resumed.predict(X), twin.predict(X))


def test_a_copy_has_its_own_ids_and_keeps_references():
    native = mlp()
    native.set_ref("head", native.layers[1])
    twin = cg.wrap(native).copy().native
    assert twin.get_ref("head") is twin.layers[1]
    assert {node.id for node in twin.walk()}.isdisjoint(node.id for node in native.walk())


def test_files_are_thinc_s_own(tmp_path):
    first, second, X, path = mlp(), mlp(), sample(3, 4), tmp_path / "model"
    first.to_disk(path)
    assert_array_equal(cg.wrap(mlp()).from_disk(path).predict(X), first.predict(X))
    cg.wrap(second).to_disk(path, format="native")
    assert_array_equal(mlp().from_disk(path).predict(X), second.predict(X))
    with pytest.raises(cg.CheckpointError, match="nodes"):
        cg.wrap(thinc.Linear(2, 4).initialize()).from_disk(path)


def test_a_branch_is_not_resized():
    native = thinc.concatenate(thinc.Linear(2, 4), thinc.Linear(2, 4)).initialize(sample(3, 4))
    with pytest.raises(cg.NotSupportedError, match="branches"):
        cg.wrap(native).resize_output(5)
