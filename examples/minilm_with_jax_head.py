"""Chains a torch sentence encoder and a JAX head, resumes in a new process, and exports to transformers."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import sentences
from tqdm import tqdm
from transformers import AutoModel, AutoTokenizer

import crossgrad as cg


def with_mask(model, pair, is_train):
    """Hand the head the attention mask too."""
    tokens, output = pair
    return (output.last_hidden_state, tokens["attention_mask"]), lambda dY: {"last_hidden_state": dY[0]}


def head(params, hidden, mask):
    pooled = (hidden * mask[..., None]).sum(axis=1) / mask.sum(axis=1, keepdims=True)
    return pooled @ params["weight"] + params["bias"]


def build(encoder):
    shape = encoder.config.hidden_size, len(sentences.TOPICS)
    params = {"weight": np.random.normal(0, 0.05, shape).astype("f"), "bias": np.zeros(shape[1], "f")}
    return cg.chain(
        cg.wrap(encoder, convert_outputs=with_mask), cg.wrap(head, framework="jax", params=params)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a name or a folder"
    )
    parser.add_argument("--steps", type=int, default=20, help="in each of the two processes")
    parser.add_argument("--resume", type=Path, help="the checkpoint to go on from")
    args = parser.parse_args()
    cg.seed(0)
    tokenizer, encoder = AutoTokenizer.from_pretrained(args.model), AutoModel.from_pretrained(args.model)
    model, optimizer = build(encoder), cg.Adam(2e-4, max_grad_norm=1.0)

    def batch(size, seed):
        texts, labels = sentences.generate(size, seed)
        return tokenizer(texts, padding=True, return_tensors="np"), labels

    if args.resume:
        model.from_disk(args.resume, optimizer=optimizer)
    start = args.steps if args.resume else 0
    for step in tqdm(range(start, start + args.steps), "resumed" if args.resume else "training"):
        tokens, labels = batch(16, step)
        logits, backprop = model.begin_update(tokens)
        backprop(cg.cross_entropy(logits, labels)[1])
        model.finish_update(optimizer)

    with tempfile.TemporaryDirectory() as folder:
        if not args.resume:
            model.to_disk(Path(folder, "model.safetensors"), optimizer=optimizer)
            options = [
                f"--model={args.model}",
                f"--steps={args.steps}",
                f"--resume={folder}/model.safetensors",
            ]
            subprocess.run([sys.executable, __file__, *options], check=True)
            return
        tokens, labels = batch(64, 10_000)
        encoder.save_pretrained(folder)  # it was trained in place
        plain = AutoModel.from_pretrained(folder)(**cg.convert(tokens, "torch")).last_hidden_state
        difference = np.abs(plain.detach().numpy() - model.layers[0].predict(tokens)[0]).max()
    print(f"plain transformers differs by: {difference:.6f}")
    print(f"test accuracy: {np.mean(model.predict(tokens).argmax(axis=1) == labels):.2f}")


if __name__ == "__main__":
    main()
