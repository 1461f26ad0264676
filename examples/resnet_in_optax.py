"""Trains the last block of a torch ResNet-50, and a JAX head, on digits in a jitted optax loop."""

import argparse

import jax
import jax.numpy as jnp
import optax
from sklearn.datasets import load_digits
from tqdm import tqdm
from transformers import AutoModel

import crossgrad as cg


def partly_frozen(backbone):
    """Freeze all weights and batch statistics but the last block's."""
    backbone.requires_grad_(False).train()
    for child in backbone.children():
        child.eval()
    backbone.encoder.stages[-1].layers[-1].requires_grad_(True).train()
    return backbone


def as_images(digits):
    return jax.image.resize(digits[:, None] / 8 - 1, (len(digits), 3, 32, 32), "linear")


def classify(head, output):
    features = output.pooler_output[..., 0, 0]
    return features @ head["weight"] + head["bias"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="microsoft/resnet-50", help="a name or a folder")
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()
    digits = load_digits()
    images, labels = as_images(digits.images.astype("f")), jnp.asarray(digits.target)
    backbone = partly_frozen(AutoModel.from_pretrained(args.model))
    f = cg.embed(backbone, "jax")

    # optax gets only what is trained, so it keeps no moments for the rest.
    frozen = f.params
    trained = {name: frozen.pop(name) for name, weight in backbone.named_parameters() if weight.requires_grad}
    params = trained, {"weight": jnp.zeros((backbone.config.hidden_sizes[-1], 10)), "bias": jnp.zeros(10)}
    optimizer = optax.adam(optax.cosine_decay_schedule(3e-3, args.steps))

    def loss(params, frozen, state, key, images, labels):
        output, state = f.train(frozen | params[0], state, key, images)
        return optax.softmax_cross_entropy_with_integer_labels(
            classify(params[1], output), labels
        ).mean(), state

    @jax.jit
    def step(params, moments, *rest):
        grads, state = jax.grad(loss, has_aux=True)(params, *rest)
        updates, moments = optimizer.update(grads, moments)
        return optax.apply_updates(params, updates), moments, state

    moments, state = optimizer.init(params), f.state
    for key in tqdm(jax.random.split(jax.random.key(0), args.steps), "training"):
        rows = jax.random.randint(key, (32,), 200, len(labels))
        params, moments, state = step(params, moments, frozen, state, key, images[rows], labels[rows])
        jax.block_until_ready(params)

    f.params, f.state = params[0], state  # writes them back into the torch model
    predicted = classify(params[1], f(f.params, images[:200])).argmax(axis=1)
    print(f"test accuracy: {(predicted == labels[:200]).mean():.2f}")


if __name__ == "__main__":
    main()
