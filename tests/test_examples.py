"""A quick form of each example learns, and the pretrained models' gradients match torch's own."""

import importlib
import re
import sys
from pathlib import Path

import numpy as np
import pytest

import crossgrad as cg

pytestmark = pytest.mark.slow
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture(autouse=True)
def in_examples(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parent.parent / "examples")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run(monkeypatch, capfd):
    def run(name, steps):
        """Return the figures that the example prints, by their labels."""
        monkeypatch.setattr(sys, "argv", [name, f"--steps={steps}"])
        importlib.import_module(name).main()
        found = re.findall(r"^([a-z ]+): ([\d.]+)$", capfd.readouterr().out, re.MULTILINE)
        return {label: float(value) for label, value in found}

    return run


@pytest.mark.needs("transformers", "torch", "tensorflow")
def test_minilm_learns_under_keras(run):
    figures = run("minilm_in_keras", 12)
    assert figures["test accuracy"] > 0.9
    assert figures["the torch weights moved by"] > 5e-4


@pytest.mark.needs("transformers", "torch", "jax", "tqdm")
def test_minilm_learns_with_a_jax_head_and_opens_in_transformers(run):
    figures = run("minilm_with_jax_head", 6)
    assert figures["test accuracy"] > 0.9
    assert figures["plain transformers differs by"] < 1e-5


@pytest.mark.needs("transformers", "torch", "jax", "flax", "optax", "sklearn", "tqdm")
def test_resnet_learns_under_optax(run):
    assert run("resnet_in_optax", 25)["test accuracy"] > 0.6


@pytest.mark.needs("torch", "jax", "matplotlib", "tqdm")
def test_the_controller_learns_to_raise_the_pendulum(run):
    figures = run("pendulum", 60)
    assert figures["final angle after training"] < 0.1 < 1 < figures["final angle before training"]
    assert Path("pendulum.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.needs("torch", "tensorflow", "sklearn", "tqdm")
def test_the_towers_learn_to_match_halves(run):
    figures = run("two_towers", 150)
    assert figures["matched before training"] < 0.15 < 0.4 < figures["matched after training"]


@pytest.mark.needs("torch", "jax", "matplotlib", "tqdm")
def test_the_network_learns_the_oscillation_from_its_equation(run):
    figures = run("oscillator", 300)
    assert figures["largest error after training"] < 0.05 < 0.5 < figures["largest error before training"]
    assert Path("oscillator.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.needs("torch", "mxnet", "tqdm")
def test_the_lstm_learns_a_class_added_halfway(run):
    figures = run("lstm_with_gluon_head", 400)
    assert min(figures["test accuracy"], figures["accuracy on the new class"]) > 0.9


@pytest.mark.needs("spacy", "tensorflow", "tqdm")
def test_spacy_trains_saves_and_reloads_a_keras_layer(run):
    figures = run("keras_in_spacy", 60)
    assert figures["test accuracy"] > 0.9
    assert figures["the reloaded pipeline differs by"] == 0


def assert_gradients_match(found, module):
    expected = {
        name: weight.grad.numpy() for name, weight in module.named_parameters() if weight.grad is not None
    }
    scale = max(np.abs(grad).max() for grad in expected.values())
    assert scale > 0
    for name, grad in found.items():
        np.testing.assert_allclose(grad, expected.pop(name, 0), rtol=1e-3, atol=1e-5 * scale, err_msg=name)
    assert not expected


def minilm_in_torch(weight, bias):
    """Return tokens, the encoder, and its logits under that head, with the gradients of their squares."""
    import torch
    from transformers import AutoModel, AutoTokenizer

    texts = ["We read about the storm.", "Soup."]
    tokens = AutoTokenizer.from_pretrained(MINILM)(texts, padding=True, return_tensors="pt")
    encoder, mask = AutoModel.from_pretrained(MINILM), tokens["attention_mask"][..., None]
    pooled = (encoder(**tokens).last_hidden_state * mask).sum(1) / mask.sum(1)
    logits = pooled @ torch.tensor(weight) + torch.tensor(bias)
    (logits**2 / 2).sum().backward()
    return cg.convert(tokens, "numpy"), encoder, logits.detach().numpy()


@pytest.mark.needs("transformers", "torch", "tensorflow")
def test_minilm_under_keras_matches_torch():
    import tensorflow as tf
    from transformers import AutoModel

    model = importlib.import_module("minilm_in_keras").build(AutoModel.from_pretrained(MINILM))
    tokens, twin, expected = minilm_in_torch(*model.layers[-1].get_weights())
    (layer,) = [layer for layer in model.layers if hasattr(layer, "model")]
    with tf.GradientTape() as tape:
        logits = model({name: tokens[name] for name in ("input_ids", "attention_mask")})
        loss = tf.nn.l2_loss(logits)
    grads = zip(layer.model.get_params(), tape.gradient(loss, layer.trainable_weights), strict=True)
    np.testing.assert_allclose(logits, expected, atol=1e-5)
    assert_gradients_match({name: grad for name, grad in grads if grad is not None}, twin)


@pytest.mark.needs("transformers", "torch", "jax", "tqdm")
def test_minilm_in_a_chain_matches_torch():
    from transformers import AutoModel

    model = importlib.import_module("minilm_with_jax_head").build(AutoModel.from_pretrained(MINILM))
    encoder, head = model.layers
    tokens, twin, expected = minilm_in_torch(**head.get_params())
    logits, backprop = model.begin_update(tokens, train=False)
    assert dict(backprop(logits)) == dict.fromkeys(tokens)
    np.testing.assert_allclose(logits, expected, atol=1e-5)
    assert_gradients_match(encoder.get_grads(), twin)


@pytest.mark.needs("transformers", "torch", "jax", "flax", "optax", "sklearn", "tqdm")
def test_resnet_under_jit_matches_torch():
    import jax
    import torch
    from transformers import AutoModel

    freeze = importlib.import_module("resnet_in_optax").partly_frozen
    backbone, twin = (freeze(AutoModel.from_pretrained("microsoft/resnet-50")) for _ in range(2))
    images, f = np.random.default_rng(0).normal(size=(4, 3, 64, 64)).astype("f"), cg.embed(backbone, "jax")

    def loss(params, state):
        output, state = f.train(params, state, jax.random.key(0), images)
        return (output.pooler_output**2).sum(), (output.pooler_output, state)

    grads, (output, state) = jax.jit(jax.grad(loss, has_aux=True))(f.params, f.state)
    expected = twin(torch.tensor(images)).pooler_output
    (expected**2).sum().backward()
    np.testing.assert_allclose(output, expected.detach(), atol=1e-5)
    assert_gradients_match(grads, twin)
    for name, buffer in twin.named_buffers():
        np.testing.assert_allclose(state[name], buffer, atol=1e-6, err_msg=name)
