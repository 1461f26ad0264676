"""A whole Adam step of a translated network, against the same network written in the host.

    python benchmarks/translation.py [memory time blocks minilm bert] [SOURCE-in-HOST ...]

`memory` runs only on Linux, where a process can forget the peak that it reached while translating.
"""

import ctypes
import gc
import itertools
import os
import re
import subprocess
import sys
from pathlib import Path

from harness import clock, header, installed, race, row
from hosting import GUESTS, LARGE, PAIRS, STEPS
from steps import LR, SIZES, Task, checked

# isort: split
import numpy as np
from blocks import BlockTask, flax_block, keras_block, torch_block

import crossgrad as cg

TARGETS = {"tiny": 1.15, "deep": 1.10, "wide": 1.10}
# Batch, length, width and heads.
BLOCKS = {"small": (8, 32, 64, 4), "large": (16, 64, 384, 12)}
CLEAR_REFS = Path("/proc/self/clear_refs")


def translated_step(task, source, host):
    return STEPS[host](task, cg.translate(GUESTS[source](task), host, task.X))


def time_rows(pairs):
    header()
    for (source, host), (size, target) in itertools.product(pairs, TARGETS.items()):
        task = Task(size)
        steps = {"baseline": STEPS[host](task), "crossgrad": translated_step(task, source, host)}
        times = race(checked(steps), rounds=15, seconds=0.1 if size == "wide" else 0.025)
        row(f"{source} in {host}, {size}", times, target)


def block_rows(_):
    header()
    sources = {"Flax": flax_block, "Keras": keras_block} if installed("flax") else {"Keras": keras_block}
    for (name, block), (size, lengths) in itertools.product(sources.items(), BLOCKS.items()):
        task = BlockTask(*lengths)
        steps = {
            "baseline": STEPS["torch"](task, torch_block(task)),
            "crossgrad": STEPS["torch"](task, cg.translate(block(task), "torch", task.X)),
        }
        row(f"{name} transformer block in torch, {size}", race(checked(steps), rounds=15), 1.15)


def resident_megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 2**10


def release_garbage():
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def measure_memory(source, host, contender):
    """Print how much three steps need, in a process that has already run both frameworks."""
    SIZES["large"] = LARGE
    translated_step(Task("tiny"), source, host)()
    release_garbage()
    before = resident_megabytes("VmRSS")
    task = Task("large")
    step = translated_step(task, source, host) if contender == "crossgrad" else STEPS[host](task)
    task.weights = None
    release_garbage()
    CLEAR_REFS.write_text("5")
    for _ in range(3):
        step()
    print(resident_megabytes("VmHWM") - before)


def memory_rows(pairs):
    if not CLEAR_REFS.exists():
        return
    depth, width, _ = LARGE
    weights = depth * width * width * 4 / 2**20
    # Otherwise malloc and oneDNN's allocator keep large blocks that have been freed, and those would count.
    env = os.environ | {"MALLOC_MMAP_THRESHOLD_": str(2**20), "TF_ENABLE_ONEDNN_OPTS": "0"}
    print("| source in host | host's own peak | translated | more copies of the weights | target |")
    print("|---|---|---|---|---|")
    for source, host in pairs:
        own, ours = (
            float(
                subprocess.check_output(
                    [sys.executable, __file__, "--peak", source, host, contender], env=env
                )
            )
            for contender in ("baseline", "crossgrad")
        )
        copies = (ours - own) / weights
        print(f"| {source} in {host} | {own:,.0f} MiB | {ours:,.0f} MiB | {copies:.1f} | 0 |", flush=True)


def minilm_rows(_):
    if not installed("transformers"):
        return
    import finetuning
    import jax
    import optax
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    encoder = transformers.AutoModel.from_pretrained(finetuning.NAME)
    f, adam = cg.translate(encoder, "jax", {"input_ids": finetuning.IDS[:2]}), optax.adam(LR)
    with torch.no_grad():
        expected = encoder.eval()(input_ids=torch.from_numpy(finetuning.IDS)).last_hidden_state
    np.testing.assert_allclose(f(f.params, input_ids=finetuning.IDS).last_hidden_state, expected, atol=1e-3)

    def whole(params, moments, key, ids, targets):
        key, used = jax.random.split(key)
        y, pull = jax.vjp(lambda p: f.train(p, {}, used, input_ids=ids)[0].last_hidden_state, params)
        updates, moments = adam.update(*pull(y - targets), moments)
        return y, optax.apply_updates(params, updates), moments, key

    compiled = jax.jit(whole, donate_argnums=(0, 1))
    carried = [f.params, adam.init(f.params), jax.random.key(0)]

    def step():
        y, *carried[:] = jax.block_until_ready(compiled(*carried, finetuning.IDS, finetuning.TARGETS))
        return np.asarray(y)

    times = race({"baseline": finetuning.contender("baseline"), "crossgrad": step}, rounds=7)
    own, ours = (np.median(times[name]) for name in ("baseline", "crossgrad"))
    print("| work | in torch | translated to JAX | ratio |\n|---|---|---|---|")
    print(f"| MiniLM fine-tuning step | {own * 1e3:,.0f} ms | {ours * 1e3:,.0f} ms | {ours / own:.2f} |")


def bert_rows(pairs):
    if not installed("transformers"):
        return
    import transformers

    bert, rng = transformers.BertModel(transformers.BertConfig()), np.random.default_rng(0)
    samples = [
        {
            "input_ids": rng.integers(1000, 20000, (2, length)),
            "attention_mask": np.tri(2, length, length - 2, int),
        }
        for length in (8, 12)
    ]
    print("| translating a 12-layer BERT | seconds | target |\n|---|---|---|")
    for host in [host for source, host in pairs if source == "torch"]:
        cg.translate(cg.Relu(), host, np.ones((2, 2), "f"))  # imports the host
        start = clock()
        cg.translate(bert, host, *samples)
        print(f"| to {host} | {clock() - start:.0f} | 60 |", flush=True)


ROWS = {
    "memory": memory_rows,
    "time": time_rows,
    "blocks": block_rows,
    "minilm": minilm_rows,
    "bert": bert_rows,
}


def main(*words):
    chosen = [tuple(word.split("-in-")) for word in words if "-in-" in word]
    pairs = chosen or PAIRS
    for name in [word for word in words if "-in-" not in word] or ROWS:
        ROWS[name](pairs)
        print()


if __name__ == "__main__":
    if sys.argv[1:2] == ["--peak"]:
        measure_memory(*sys.argv[2:])
    else:
        main(*sys.argv[1:])
