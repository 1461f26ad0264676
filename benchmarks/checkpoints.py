"""Time and extra memory of saving and loading a large model, against the safetensors library.

    python benchmarks/checkpoints.py [--megabytes 1024] [--layers 16] [--framework numpy] [--folder DIR]

Both sides write to the same folder and sync the file, and both read from a warm page cache. The library
verifies nothing and cannot undo a load. Memory is the rise in the process's peak, and needs Linux.
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import safetensors.numpy

import crossgrad as cg


def build(framework, layers, width):
    weight = np.random.default_rng(0).random((width, width), np.float32)
    params = {f"w{index}": weight + index for index in range(layers)}
    return cg.wrap(lambda params, x: x, framework=framework, params=params), params


def status(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def measure(action):
    """Return the seconds that an action takes, and the most memory it adds."""
    try:
        Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
        before = status("VmRSS")
    except OSError:
        before = None
    start = time.perf_counter()
    action()
    seconds = time.perf_counter() - start
    return seconds, float("nan") if before is None else status("VmHWM") - before


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--megabytes", type=int, default=1024)
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--framework", default="numpy")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder")
    args = parser.parse_args()
    width = int((args.megabytes * 2**20 / 4 / args.layers) ** 0.5)
    model, params = build(args.framework, args.layers, width)
    largest = width * width * 4

    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        ours, theirs = Path(folder, "ours.safetensors"), Path(folder, "theirs.safetensors")

        def library_save():
            safetensors.numpy.save_file(params, theirs)
            with theirs.open("rb+") as file:
                os.fsync(file.fileno())

        cases = {
            "save": (lambda: model.to_disk(ours), library_save),
            "load": (lambda: model.from_disk(ours), lambda: safetensors.numpy.load_file(theirs)),
        }
        print(f"{args.framework}, {args.layers} tensors of {largest / 2**20:.0f} MiB, {args.rounds} rounds\n")
        print("| action | crossgrad | safetensors | ratio (range) | extra memory | allowed |")
        print("|---|---|---|---|---|---|")
        for name, (own, library) in cases.items():
            rounds = [(*measure(own), measure(library)[0]) for _ in range(args.rounds)]
            seconds, memory, baseline = zip(*rounds, strict=True)
            ratios = [a / b for a, b in zip(seconds, baseline, strict=True)]
            print(
                f"| {name} | {statistics.median(seconds):.2f} s | {statistics.median(baseline):.2f} s "
                f"| {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) "
                f"| {max(memory) / 2**20:.0f} MiB | {(args.layers / 4 + 1) * largest / 2**20:.0f} MiB |"
            )


if __name__ == "__main__":
    main()
