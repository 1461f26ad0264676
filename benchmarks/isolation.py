"""What isolation adds to a call on small arrays, and how fast large ones cross.

Each model runs in a worker and in this process, turn about. The models are built-in layers, whose own
work is slight, so no framework is needed. Times are on the wall clock, since two processes take part.
"""

import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import crossgrad as cg
from crossgrad_isolate import isolate

ROUNDS = 15


def linear() -> cg.Model:
    return cg.Linear(32, n_in=32)


def relu() -> cg.Model:
    return cg.Relu()


def seconds(call: Callable[[], object], repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def interleaved(calls: list[Callable[[], object]], repeats: int) -> list[list[float]]:
    """Return each round's seconds for each call, leaving out a first round that warms up."""
    return [[seconds(call, repeats) for call in calls] for _ in range(ROUNDS + 1)][1:]


def summary(values: list[float], digits: int) -> str:
    low, median, high = statistics.quantiles(values)
    return f"{median:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def small_calls(model: cg.Model) -> dict[str, tuple[int, Callable[[], object]]]:
    """Return each workload, with the number of the model's methods that it calls."""
    X, optimizer = np.random.default_rng(0).normal(size=(16, 32)).astype(np.float32), cg.Adam(1e-4)

    def passes() -> None:
        model.begin_update(X)[1](X)

    def step() -> None:
        passes()
        model.finish_update(optimizer)

    return {
        "`predict`": (1, lambda: model.predict(X)),
        "`begin_update`, `backprop`": (2, passes),
        "`begin_update`, `backprop`, `finish_update`": (3, step),
    }


def report_small(isolated: cg.Model) -> None:
    print("| 16 x 32 floats | in process, ms | isolated, ms | ratio | added per call, ms |")
    print("|---|---|---|---|---|")
    remote = small_calls(isolated)
    for name, (count, call) in small_calls(linear()).items():
        rounds = interleaved([call, remote[name][1]], 200)
        here, there = (1000 * statistics.median(times) for times in zip(*rounds, strict=True))
        ratio = summary([b / a for a, b in rounds], 1)
        added = summary([1000 * (b - a) / count for a, b in rounds], 3)
        print(f"| {name} | {here:.3f} | {there:.3f} | {ratio} | {added} |")


def report_large(isolated: cg.Model) -> None:
    print("| `predict` on | in process, ms | isolated, ms | ratio | GB/s, whole call | GB/s, added time |")
    print("|---|---|---|---|---|---|")
    plain = relu()
    for megabytes in (4, 16, 64):
        X = np.random.default_rng(0).random((megabytes, 250_000), np.float32)
        rounds = interleaved([lambda X=X, model=model: model.predict(X) for model in (plain, isolated)], 1)
        here, there = (1000 * statistics.median(times) for times in zip(*rounds, strict=True))
        ratio = summary([b / a for a, b in rounds], 1)
        rate = summary([2 * X.nbytes / 1e9 / b for _, b in rounds], 2)
        crossing = 2 * megabytes / (there - here)
        print(f"| {megabytes} MB | {here:.1f} | {there:.1f} | {ratio} | {rate} | {crossing:.2f} |")


def main() -> None:
    here = {"PYTHONPATH": str(Path(__file__).parent)}
    with isolate("isolation:linear", env=here) as isolated:
        report_small(isolated)
    print()
    with isolate("isolation:relu", env=here) as isolated:
        report_large(isolated)
    print(f"\nMedians of {ROUNDS} rounds, with the quartiles in brackets. Rates count bytes both ways.")


if __name__ == "__main__":
    main()
