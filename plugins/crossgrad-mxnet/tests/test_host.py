"""Gluon as a host, with MXNet and built-in guests."""

import gc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose

import crossgrad as cg
from crossgrad_mxnet import import_mxnet

mx = import_mxnet()
nn = mx.gluon.nn
X = np.sin(np.arange(24, dtype="f")).reshape(6, 4)


def network(seed=0):
    block = nn.Sequential()
    block.add(nn.Dense(4, "tanh", in_units=4), nn.BatchNorm(momentum=0.5, in_channels=4))
    block.initialize()
    block[0].weight.set_data(mx.nd.array(np.random.default_rng(seed).normal(size=(4, 4))))
    return block


def close(actual, expected):
    for a, b in zip(*cg.convert([list(actual), list(expected)], "numpy"), strict=True):
        assert_allclose(a, b, rtol=1e-3, atol=1e-4)


def values(block):
    return [each.data() for each in block.collect_params().values()]


def function(fn, **options):
    return cg.embed(cg.wrap(fn, framework="mxnet", **options), "mxnet")


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_trainer_with_accumulation_and_parameter_files_equal_native(tmp_path):
    native, twin = network(), network()
    layer = cg.embed(native, "mxnet")
    layer.initialize()
    for block in (layer, twin):
        block.collect_params().setattr("grad_req", "add")
        trainer = mx.gluon.Trainer(block.collect_params(), "adam", {"learning_rate": 0.05})
        for _ in range(2):
            for batch in (X, X[:4] * 2):
                with mx.autograd.record():
                    loss = block(mx.nd.array(batch)).sin()
                loss.backward()
            trainer.step(2)
            block.collect_params().zero_grad()
    close(values(native), values(twin))
    layer.save_parameters(str(tmp_path / "a.params"))
    other = network(1)
    loaded = cg.embed(other, "mxnet")
    loaded.load_parameters(str(tmp_path / "a.params"))
    close(values(other), values(twin))
    close([loaded(mx.nd.array(X))], [twin(mx.nd.array(X))])


def test_every_input_that_wants_a_gradient_gets_it():
    def lookup(params, constant, ids, x):
        hidden = mx.nd.take(params["table"], ids) * x * constant
        return hidden.argmax(1).astype("int32"), hidden, hidden * 2

    layer, table = function(lookup, params={"table": X}), mx.nd.array(X)
    table.attach_grad()
    results = []
    for call in (layer, lambda *args: lookup({"table": table}, *args)):
        x = mx.nd.array(X)
        x.attach_grad("add")
        for _ in range(2):
            with mx.autograd.record():
                best, hidden, _ = call(mx.nd.array(X + 1), mx.nd.array([0, 1, 1, 5, 2, 2], dtype="int32"), x)
            hidden.backward()
        results.append([best, x.grad])
    close(*results)
    close([each.grad() for each in layer.collect_params().values()], [table.grad])


def test_freezing_and_a_retained_graph():
    model = cg.chain(cg.Linear(4, n_in=4), cg.Dropout(0.5))
    layer = cg.embed(model, "mxnet")
    layer.collect_params().setattr("grad_req", "null")
    x = mx.nd.array(X)
    x.attach_grad()
    with mx.autograd.record():
        y = layer(x)
    for _ in range(2):
        y.backward(retain_graph=True)
        close([x.grad], [2 * (y.asnumpy() != 0) @ model.get_params()["0.weight"]])


def test_an_error_in_the_backward_pass_stops_the_step(capsys):
    def refuse(dY):
        raise ValueError("no gradient today")

    native = network()
    model = cg.wrap(native, convert_outputs=lambda model, pair, is_train: (pair[1], refuse))
    layer, before = cg.embed(model, "mxnet"), model.get_params()
    trainer = mx.gluon.Trainer(layer.collect_params(), "sgd")
    with mx.autograd.record():
        y = layer(mx.nd.array(X))
    y.backward()
    with pytest.raises(ValueError, match="no gradient today"):
        trainer.step(1)
    close(model.get_params().values(), before.values())
    assert "no gradient today" in capsys.readouterr().err


def test_a_block_that_has_drawn_before_gets_the_masks_of_a_new_one():
    """A block finds out in its first call that its guest draws, and takes its seeds another way after it."""
    block, masks = cg.embed(cg.Dropout(0.5), "mxnet"), []
    for _ in range(2):
        mx.random.seed(0)
        with mx.autograd.record():
            masks.append([block(mx.nd.ones((64, 4))).asnumpy() for _ in range(2)])
    np.testing.assert_array_equal(*masks)
    assert (masks[0][0] != masks[0][1]).any()


def test_residuals_go_with_the_graph():
    kept = []

    def remember(model, pair, is_train):
        marker = np.ones(1)
        kept.append(weakref.ref(marker))
        return pair[1], lambda dY: dY * marker[0]

    layer = function(mx.nd.sin, convert_outputs=remember)
    x = mx.nd.array(X)
    x.attach_grad()
    with mx.autograd.record():
        y = layer(x)
    assert kept[0]() is not None
    del y
    mx.nd.waitall()
    gc.collect()
    assert kept[0]() is None


def test_saving_and_loading_notice_a_write_to_the_native_block(tmp_path):
    native, path = network(0), str(tmp_path / "host.params")
    host = nn.Sequential()
    host.add(cg.embed(native, "mxnet"))
    native[0].weight.set_data(mx.nd.ones((4, 4)))
    host.save_parameters(path)
    assert_allclose(mx.nd.load(path)["0.0.weight"].asnumpy(), 1)

    native[0].weight.set_data(mx.nd.zeros((4, 4)))
    host.load_parameters(path)
    assert_allclose(native[0].weight.data().asnumpy(), 1)


def test_a_0d_input_gets_its_gradient():
    ops = cg.get_ops("mxnet")
    layer = cg.embed(cg.wrap(lambda x: x * x, framework="mxnet"), "mxnet")
    assert ops.to_numpy(ops.grad(layer)(ops.asarray(3.0))) == 6


@pytest.mark.parametrize("grad_req", ["add", "null"])
def test_statistics_are_right_while_backward_passes_are_still_running(grad_req):
    layer, twin = cg.embed(network(), "mxnet"), network()
    for block in (layer, twin):
        block.collect_params().setattr("grad_req", grad_req)
    for repeat in range(15):
        for block in (layer, twin):
            for step in range(3):
                x = mx.nd.array(X * (repeat + step))
                x.attach_grad()
                with mx.autograd.record():
                    y = block(x)
                y.backward()
            x.grad.wait_to_read()
        close([layer.model.get_state()["1.running_var"]], [twin[1].running_var.data()])
