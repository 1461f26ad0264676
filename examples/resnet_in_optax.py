"""Trains the last block of a torch ResNet-50, and a Flax head, on digits in a jitted optax loop."""

import argparse

import jax
import jax.numpy as jnp
import optax
from flax import nnx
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


class Classifier(nnx.Module):
    def __init__(self, backbone):
        self.backbone = cg.embed(backbone, "jax").to_nnx()  # only what torch would train is an nnx.Param
        width = backbone.config.hidden_sizes[-1]
        self.head = nnx.Linear(width, 10, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))

    def __call__(self, images):
        return self.head(self.backbone(images).pooler_output[..., 0, 0])


@nnx.jit
def step(model, optimizer, images, labels):
    def loss(model):
        return optax.softmax_cross_entropy_with_integer_labels(model(images), labels).mean()

    value, grads = nnx.value_and_grad(loss)(model)
    optimizer.update(model, grads)
    return value


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="microsoft/resnet-50", help="a name or a folder")
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()
    digits = load_digits()
    images, labels = as_images(digits.images.astype("f")), jnp.asarray(digits.target)
    model = Classifier(partly_frozen(AutoModel.from_pretrained(args.model)))
    optimizer = nnx.Optimizer(model, optax.adam(optax.cosine_decay_schedule(3e-3, args.steps)), wrt=nnx.Param)

    for key in tqdm(jax.random.split(jax.random.key(0), args.steps), "training"):
        rows = jax.random.randint(key, (32,), 200, len(labels))
        step(model, optimizer, images[rows], labels[rows]).block_until_ready()

    model.eval()
    predicted = model(images[:200]).argmax(axis=1)
    print(f"test accuracy: {(predicted == labels[:200]).mean():.2f}")


if __name__ == "__main__":
    main()
