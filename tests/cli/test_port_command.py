"""`crossgrad port`."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.porting import assert_trains_alone_like, functions_in

import crossgrad as cg
from crossgrad._cli import main

X = np.random.default_rng(0).standard_normal((5, 4)).astype("f")


@pytest.fixture
def port(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    np.save("x.npy", X)

    def run(source, *options, sample=("x.npy",), status=0):
        found = main(["port", source, "--to", "torch", "--sample", *sample, "-o", "ported", *options])
        out, err = capsys.readouterr()
        assert (found, Path("ported").exists()) == (status, status == 0), err
        return err if status else out

    yield run
    sys.modules.pop("factories", None)


def predict(*args, **kwargs):
    return runpy.run_path("ported/model.py")["load"]().eval()(*args, **kwargs).detach().numpy()


def trained_weights():
    model = runpy.run_path("ported/model.py")["load"]()
    return sorted(name for name, weight in model.named_parameters() if weight.requires_grad)


@pytest.mark.needs("torch", "crossgrad_torch")
def test_a_factory_with_a_weights_file(port):
    Path("factories.py").write_text("import crossgrad as cg\ndef make(): return cg.Linear(2, n_in=4)")
    trained = cg.Linear(2, n_in=4)
    trained.to_disk("trained.safetensors")
    out = port("factories:make", "--weights", "trained.safetensors", "--no-train")
    assert "in inference mode, on float32[5, 4]" in out
    assert "Largest error against the source" in out
    assert "in training mode" not in out
    assert_allclose(predict(X), trained.predict(X), atol=1e-5)


@pytest.mark.needs("torch", "crossgrad_isolate", "mxnet_worker")
def test_a_symbol_in_another_environment(port):
    python = os.environ["CROSSGRAD_TEST_MXNET_PYTHON"]
    export = """
import numpy as np
from crossgrad_mxnet import import_mxnet
mx = import_mxnet()
net = mx.gluon.nn.HybridSequential()
net.add(mx.gluon.nn.Dense(6, "tanh"), mx.gluon.nn.BatchNorm(), mx.gluon.nn.Dense(2))
net.initialize(mx.init.Normal(1))
net.hybridize()
np.save("y.npy", net(mx.nd.array(np.load("x.npy"))).asnumpy())
net.export("old")
"""
    subprocess.run([python, "-c", export], check=True)
    port("old-symbol.json", "--python", python)
    assert_allclose(predict(X), np.load("y.npy"), atol=1e-5)
    assert "batch_norm_layer" in functions_in(Path("ported"))


@pytest.mark.needs("torch", "mxnet")
def test_a_symbol_with_two_inputs_and_several_epochs(port):
    from crossgrad_mxnet import import_mxnet

    mx = import_mxnet()

    class Two(mx.gluon.HybridBlock):
        def __init__(self):
            super().__init__()
            self.dense = mx.gluon.nn.Dense(4)

        def hybrid_forward(self, F, first, second):
            return self.dense(second) - first

    net = Two()
    net.initialize()
    net.hybridize()
    np.save("second.npy", X[::-1] * 2)
    expected = net(mx.nd.array(X), mx.nd.array(X[::-1] * 2)).asnumpy()
    net.export("old", epoch=1)
    net.export("old", epoch=2)
    net.save_parameters("gluon.params")
    sample = ["x.npy", "second.npy"]
    assert "old-0001.params, old-0002.params. Name one" in port("old-symbol.json", sample=sample, status=1)
    assert "none of the symbol's" in port("old-symbol.json", "--weights", "gluon.params", status=1)
    port("old-symbol.json", "--weights", "old-0002.params", sample=sample)
    assert_allclose(predict(X, X[::-1] * 2), expected, atol=1e-5)


@pytest.mark.needs("torch", "mxnet")
@pytest.mark.parametrize("by_name", [False, True])
def test_a_checkpoint_of_the_module_api(port, by_name):
    from crossgrad_mxnet import import_mxnet

    mx = import_mxnet()
    bias = mx.sym.var("bias", lr_mult=0)
    hidden = mx.sym.FullyConnected(mx.sym.var("data"), mx.sym.var("weight"), bias, num_hidden=4)
    symbol = mx.sym.LinearRegressionOutput(hidden, name="a")
    weights = {"weight": mx.nd.array(X[:4]), "bias": mx.nd.array(X[4])}
    for epoch in (1, 10000):
        mx.model.save_checkpoint("old", epoch, symbol, weights, {})
    assert "old-0001.params, old-10000.params. Name one" in port("old-symbol.json", status=1)
    os.remove("old-0001.params")
    assert "takes ['data', 'a_label']" in port("old-symbol.json", status=1)

    sample = {"data": X, "a_label": X[::-1] * 2}
    np.save("label.npy", sample["a_label"])
    np.savez("both.npz", **sample)
    port("old-symbol.json", sample=["both.npz"] if by_name else ["x.npy", "label.npy"])
    Y = predict(**sample) if by_name else predict(*sample.values())
    assert_allclose(Y, X @ X[:4].T + X[4], atol=1e-5)
    assert trained_weights() == ["weight"]


@pytest.mark.needs("torch", "tensorflow")
@pytest.mark.slow
def test_a_keras_file_with_regularizers_is_ported_for_inference(port):
    import keras

    dense = keras.layers.Dense(3, kernel_regularizer=keras.regularizers.L2(1), activity_regularizer="l1")
    net = keras.Sequential([keras.Input((4,)), dense])
    net.save("net.keras")
    assert "loss of its own" in port("net.keras", status=1)
    port("net.keras", "--no-train")
    assert_allclose(predict(X), net(X), atol=1e-5)


@pytest.mark.needs("torch", "tensorflow")
@pytest.mark.slow
def test_a_saved_models_frozen_layer_stays_frozen(port):
    import keras

    frozen, last = keras.layers.Dense(4, trainable=False), keras.layers.Dense(2, name="last")
    keras.Sequential([keras.Input((4,)), frozen, last], name="net").export("saved", verbose=False)
    port("saved")
    assert trained_weights() == ["net.last.bias", "net.last.kernel"]


@pytest.mark.needs("torch", "tensorflow")
@pytest.mark.slow
def test_a_saved_model_whose_variables_share_names(port):
    import tensorflow as tf

    module = tf.Module()
    module.weights = [tf.Variable(X[row], name=name) for row, name in enumerate(["w", "w_2", "w"])]
    serve = tf.function(lambda x: (x * module.weights[0] + module.weights[1]) * module.weights[2])
    tf.saved_model.save(module, "saved", serve.get_concrete_function(tf.TensorSpec((None, 4))))
    port("saved")
    assert_allclose(predict(X), serve(X), atol=1e-5)


@pytest.mark.needs("torch", "tensorflow")
def test_a_keras_file(port):
    import keras

    layers = keras.layers
    net = keras.Sequential([keras.Input((4,)), layers.Dense(6, "tanh"), layers.BatchNormalization()])
    net.save("net.keras")
    port("net.keras")
    assert_trains_alone_like(cg.wrap(net), "torch", Path("ported").absolute(), X[:3])


@pytest.mark.needs("torch", "tensorflow")
def test_a_saved_model_with_named_inputs(port):
    import keras

    inputs = {name: keras.Input((4,), name=name) for name in ("left", "right")}
    hidden = keras.layers.BatchNormalization()(keras.layers.Dense(4)(inputs["left"]))
    net = keras.Model(inputs, keras.layers.Dropout(0.5)(hidden) - inputs["right"])
    sample = {"right": X, "left": X[::-1] * 2}
    net(sample, training=True)
    net.export("saved", verbose=False)
    np.savez("both.npz", **sample)
    assert "Give several as an .npz" in port("saved", status=1)
    assert "computes the same in both modes" in port("saved", sample=["both.npz"])
    assert_allclose(predict(**sample), net(sample), atol=1e-5)
    assert len(list(runpy.run_path("ported/model.py")["load"]().parameters())) == 6


@pytest.mark.needs("torch", "crossgrad_torch")
@pytest.mark.parametrize(
    ("source", "sample", "message"),
    [
        ("missing.keras", "x.npy", "neither a file, a folder nor a module:factory"),
        ("missing:make", "x.npy", "No module named 'missing'"),
        ("x.npy", "x.npy", "no installed plugin opens 'x.npy'"),
        ("missing:make", "missing.npy", "No such file"),
        ("missing:make", "objects.npy", "is no array of numbers"),
    ],
)
def test_bad_input(port, source, sample, message):
    np.save("objects.npy", np.array([{}]))
    assert message in port(source, sample=[sample], status=1)
