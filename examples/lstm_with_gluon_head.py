"""A torch LSTM with carried state and a Gluon head name the last beep. Halfway, a new beep appears."""

import argparse

import numpy as np
import torch
from tqdm import tqdm

import crossgrad as cg
from crossgrad_mxnet import import_mxnet

STREAMS, CHUNK, CHANNELS, HIDDEN = 32, 10, 4, 32


class Streams:
    """Noise with a rare beep on one channel. The last one is often in an earlier chunk."""

    def __init__(self):
        self.rng = np.random.default_rng(0)
        self.last = np.zeros(STREAMS, int)

    def chunk(self, classes):
        X, labels = self.rng.normal(0, 0.1, (CHUNK, STREAMS, CHANNELS)), []
        for frame in X:
            (beeping,) = np.nonzero(self.rng.random(STREAMS) < 0.1)
            self.last[beeping] = self.rng.integers(classes, size=len(beeping))
            frame[beeping, self.last[beeping]] += 2
            labels.append(self.last.copy())
        return X, np.array(labels)


class Carry:
    """Converters that keep the LSTM's state from one chunk to the next, and pass on only its output."""

    state = None

    def inputs(self, model, X, is_train):
        return cg.ArgsKwargs((X, self.state)), lambda grads: grads.args[0]

    def outputs(self, model, pair, is_train):
        _, (output, self.state) = pair
        return output, lambda d_output: (d_output, None)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400)
    args = parser.parse_args()
    mx = import_mxnet()
    cg.seed(0)
    carry, streams, classes = Carry(), Streams(), CHANNELS - 1
    lstm = cg.wrap(
        torch.nn.LSTM(CHANNELS, HIDDEN), convert_inputs=carry.inputs, convert_outputs=carry.outputs
    )
    model, optimizer = cg.chain(lstm, mx.gluon.nn.Dense(classes, flatten=False)), cg.Adam(1e-2)

    for step in tqdm(range(args.steps), "training"):
        if step == args.steps // 2:
            classes += 1
            model.resize_output(classes)
        X, labels = streams.chunk(classes)
        logits, backprop = model.begin_update(X)
        backprop(cg.cross_entropy(logits, labels)[1])
        model.finish_update(optimizer)

    chunks = [streams.chunk(classes) for _ in range(20)]
    labels = np.concatenate([labels for _, labels in chunks])
    right = np.concatenate([model.predict(X).argmax(axis=-1) for X, _ in chunks]) == labels
    print(f"accuracy on the new class: {right[labels == classes - 1].mean():.2f}")
    print(f"test accuracy: {right.mean():.2f}")


if __name__ == "__main__":
    main()
