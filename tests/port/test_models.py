"""Real models are ported, and then predict and train without crossgrad or their own framework."""

import numpy as np
import pytest
from support.networks import dense, dense_weights
from support.porting import assert_clean, assert_trains_alone_like, functions_in

import crossgrad as cg

pytestmark = [pytest.mark.needs("ruff"), pytest.mark.slow]


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype("f")


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "ported"


@pytest.mark.needs("mxnet", "torch")
def test_gluons_resnet_18(folder):
    from crossgrad_mxnet import import_mxnet

    mx = import_mxnet()
    mx.random.seed(0)
    native = mx.gluon.model_zoo.vision.resnet18_v1(classes=10)
    native.initialize(mx.init.Xavier())
    model = cg.wrap(native)
    cg.port(model, "torch", folder, normal(4, 3, 48, 48))
    # A unit on a kink gives another gradient in one of the two, which changes the step.
    assert_trains_alone_like(model, "torch", folder, normal(6, 3, 48, 48), tolerance=0.05)
    assert_clean(folder)
    assert (folder / "model.py").read_text().count("\n") < 500
    functions = functions_in(folder)
    assert functions[0] == "res_net_v1"
    # There are eight blocks, with a shortcut or without, and twenty batch norms.
    assert [sum(kind in name for name in functions) for kind in ("basic_block_v1", "batch_norm")] == [2, 1]


@pytest.mark.needs("tensorflow", "torch")
def test_a_keras_application(folder):
    import keras

    keras.utils.set_random_seed(0)
    native = keras.applications.MobileNet(
        (48, 48, 3), alpha=0.25, dropout=0.0, weights=None, classes=10, classifier_activation=None
    )
    norms = [layer for layer in native.layers if isinstance(layer, keras.layers.BatchNormalization)]
    for momentum in (0.9, 0.0):  # with its first statistics, every activation would vanish
        native(normal(16, 48, 48, 3), training=True)
        for layer in norms:
            layer.momentum = 0.9 - momentum
    model = cg.wrap(native, compile=False)
    cg.port(model, "torch", folder, normal(4, 48, 48, 3))
    assert_trains_alone_like(model, "torch", folder, normal(6, 48, 48, 3), tolerance=0.05)
    assert_clean(folder)
    assert sum("batch_normalization" in name for name in functions_in(folder)) == 1


@pytest.mark.needs("flax", "torch")
def test_a_flax_model(folder):
    from flax import nnx

    class Residual(nnx.Module):
        def __init__(self, rngs):
            self.conv, self.norm = nnx.Conv(4, 4, (3, 3), rngs=rngs), nnx.BatchNorm(4, rngs=rngs)

        def __call__(self, x):
            return x + nnx.gelu(self.norm(self.conv(x)))

    class Classifier(nnx.Module):
        def __init__(self, rngs):
            self.blocks, self.head = nnx.List([Residual(rngs) for _ in range(3)]), nnx.Linear(4, 3, rngs=rngs)

        def __call__(self, x):
            for block in self.blocks:
                x = block(x) / 2
            return self.head(x.mean((1, 2)))

    model = cg.wrap(Classifier(nnx.Rngs(0)))
    cg.port(model, "torch", folder, normal(3, 6, 6, 4))
    assert_trains_alone_like(model, "torch", folder, normal(5, 6, 6, 4))
    assert_clean(folder)
    blocks = {"classifier", "residual", "conv_layer", "batch_norm_layer", "linear_layer"}
    assert set(functions_in(folder)) == blocks


@pytest.mark.needs("torch", "tensorflow", "mxnet", "jax")
def test_a_chain_of_four_frameworks(folder):
    frameworks = enumerate(["mxnet", "tensorflow", "jax", "torch"])
    model = cg.chain(*(dense(name, *dense_weights(4, 4, seed)) for seed, name in frameworks))
    cg.port(model, "torch", folder, normal(3, 4))
    assert_trains_alone_like(model, "torch", folder, normal(7, 4))
    assert_clean(folder)


@pytest.mark.parametrize("host", [pytest.param(x, marks=pytest.mark.needs(x)) for x in ("jax", "tensorflow")])
@pytest.mark.needs("torch")
def test_a_torch_transformer(host, folder):
    import torch
    from torch import nn

    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, activation="gelu", batch_first=True)
    encoder = nn.TransformerEncoder(layer, 3, enable_nested_tensor=False)
    model = cg.wrap(nn.Sequential(nn.Embedding(20, 8), encoder, nn.Linear(8, 5)))
    sample, other = (np.random.default_rng(0).integers(20, size=(batch, 6)) for batch in (2, 5))
    cg.port(model, host, folder, sample)
    assert_trains_alone_like(model, host, folder, other)
    assert_clean(folder)
    assert functions_in(folder).count("transformer_encoder_layer") == 1
