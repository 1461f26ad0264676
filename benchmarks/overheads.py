"""Fixed costs: conversion, import, and how time grows with the number of layers and of arrays."""

import statistics
import subprocess
import sys

from harness import installed, race, spread

# isort: split
import numpy as np

import crossgrad as cg
from crossgrad.plugin import aligned_empty


def added(work, times, unit, target):
    scale = {"µs": 1e6, "ms": 1e3}[unit]
    extra = spread([(a - b) * scale for a, b in zip(times["crossgrad"], times["baseline"], strict=True)], 1)
    print(
        f"| {work} | {statistics.median(times['baseline']) * scale:.1f} {unit} | {extra} {unit} | {target} |"
    )


def conversion(name, array, framework, raw):
    times = race(
        {"baseline": lambda: raw(array), "crossgrad": lambda: cg.convert(array, framework)}, 15, 0.005
    )
    assert np.shares_memory(cg.convert(cg.convert(array, framework), "numpy"), cg.convert(array, "numpy"))
    added(f"convert {name}", times, "µs", "5 µs")


def conversions():
    import jax
    import tensorflow as tf
    import torch

    def into_tensorflow(tensor):
        return tf.experimental.dlpack.from_dlpack(tensor.__dlpack__())

    for label, size in (("1 KB", 2**10), ("1 GB", 2**30)):
        array = aligned_empty((size // 4,), np.dtype("f"), 64)
        tensor = torch.from_numpy(array)
        conversion(f"NumPy to torch, {label}", array, "torch", torch.from_dlpack)
        conversion(f"torch to NumPy, {label}", tensor, "numpy", np.from_dlpack)
        conversion(f"torch to JAX, {label}", tensor, "jax", jax.dlpack.from_dlpack)
        conversion(f"torch to TensorFlow, {label}", tensor, "tensorflow", into_tensorflow)


def imports():
    def seconds(module):
        code = f"import time; t = time.perf_counter(); import {module}; print(time.perf_counter() - t)"
        return float(subprocess.check_output([sys.executable, "-c", code], stderr=subprocess.DEVNULL))

    for module, rounds, target in (("crossgrad", 15, "60 ms"), ("thinc.api", 3, "")):
        if installed(module.partition(".")[0]):
            seconds(module)  # writes the bytecode
            baseline, ours = zip(*[(seconds("numpy"), seconds(module)) for _ in range(rounds)], strict=True)
            added(f"import {module}", {"baseline": baseline, "crossgrad": ours}, "ms", target)


def training(model, X):
    optimizer = cg.Adam(1e-6)

    def step():
        Y, backprop = model.begin_update(X)
        backprop(Y)
        model.finish_update(optimizer)

    return step


def scaling(what, steps):
    times = race(steps, 9)
    smallest = min(steps)
    for count in steps:
        each = [seconds / count for seconds in times[count]]
        ratios = [a / (b / smallest) for a, b in zip(each, times[smallest], strict=True)]
        print(f"| {count:,} {what} | {statistics.median(each) * 1e6:.1f} µs | {spread(ratios)} |")


def main():
    import torch

    print("| work | baseline | time added | target |\n|---|---|---|---|")
    conversions()
    imports()
    print("\n| step with | time for each | against 10 |\n|---|---|---|")
    X = np.ones((4, 8), "f")

    def block():
        return torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.LayerNorm(8))

    chains = {n: cg.chain(*[block() for _ in range(n)]) for n in (10, 100, 1000)}
    scaling("chained torch layers", {n: training(model, X) for n, model in chains.items()})
    double = cg.wrap(lambda *arrays: [array * 2 for array in arrays], framework="torch")
    scaling("input arrays", {n: training(double, [X] * n) for n in (10, 100, 1000, 10_000)})


if __name__ == "__main__":
    main()
