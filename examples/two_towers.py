"""A torch tower and a Keras tower learn, by a contrastive loss, which halves of handwritten digits match."""

import argparse

import keras
import numpy as np
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import normalize
from tqdm import tqdm

import crossgrad as cg

WIDTH, BATCH, CANDIDATES = 32, 128, 20


def similarities(params, left, right):
    """Score every left half against every right half: their cosine, over a learned temperature."""
    return normalize(left) @ normalize(right).T * params["log_scale"].exp()


def build():
    left = cg.chain(
        nn.Linear(32, 64),
        cg.residual(nn.Sequential(nn.GELU(), nn.Linear(64, 64))),
        nn.Linear(64, WIDTH),
    )
    features = cg.concatenate(keras.layers.Dense(64, "relu"), keras.layers.Dense(16, "tanh"))
    right = cg.chain(features, keras.layers.Dense(WIDTH))
    scores = cg.wrap(similarities, framework="torch", params={"log_scale": np.array(2.0, "f")})
    return cg.chain(cg.parallel(left, right), scores)


def halves(images):
    return images[:, :, :4].reshape(-1, 32), images[:, :, 4:].reshape(-1, 32)


def contrastive_loss(scores):
    """Each half must pick its own other half out of the batch, in both directions."""
    own = np.arange(len(scores))
    (by_row, d_rows), (by_column, d_columns) = cg.cross_entropy(scores, own), cg.cross_entropy(scores.T, own)
    return (by_row + by_column) / 2, (d_rows + d_columns.T) / 2


def share_matched(model, images):
    """Return how often a left half picks its own right half among the candidates."""
    groups = images.reshape(-1, CANDIDATES, 8, 8)
    return np.mean([model.predict(halves(group)).argmax(axis=1) == np.arange(CANDIDATES) for group in groups])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    args = parser.parse_args()
    cg.seed(0)
    rng = np.random.default_rng(0)
    images = rng.permutation(load_digits().images.astype("f") / 16)
    test, train = images[:400], images[400:]
    model = build().initialize(halves(train[:2]))
    # The towers are clipped by one norm. The temperature learns more slowly, and does not decay.
    groups = {"1.log_scale": {"lr": 1e-3, "weight_decay": 0.0}}
    optimizer = cg.Adam(5e-3, weight_decay=0.05, max_grad_norm=1.0, groups=groups)

    print(f"matched before training: {share_matched(model, test):.2f}")
    progress = tqdm(range(args.steps), "training")
    for _ in progress:
        scores, backprop = model.begin_update(halves(rng.choice(train, BATCH, replace=False)))
        loss, d_scores = contrastive_loss(scores)
        backprop(d_scores)
        model.finish_update(optimizer)
        progress.set_postfix(loss=f"{loss:.3f}", refresh=False)
    print(f"matched after training: {share_matched(model, test):.2f}")


if __name__ == "__main__":
    main()
