"""Interleaved timing on one thread. Import this before any framework."""

import importlib.util
import os
import statistics
import time

for variable in ("OMP", "MKL", "OPENBLAS"):
    os.environ[f"{variable}_NUM_THREADS"] = "1"
os.environ.update(TF_NUM_INTRAOP_THREADS="1", TF_NUM_INTEROP_THREADS="1", TF_CPP_MIN_LOG_LEVEL="3")
if hasattr(os, "sched_setaffinity"):  # JAX and MXNet have no setting that keeps them to one thread
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})

# On a busy machine, CROSSGRAD_BENCH_CLOCK=process_time is steadier.
clock = getattr(time, os.environ.get("CROSSGRAD_BENCH_CLOCK", "perf_counter"))


def installed(*modules):
    return all(importlib.util.find_spec(module) for module in modules)


def _seconds_per_call(function, calls):
    start = clock()
    for _ in range(calls):
        function()
    return (clock() - start) / calls


def race(contenders, rounds=31, seconds=0.025):
    """Return each contender's time per call in each round. The order rotates from round to round."""
    calls = {}
    for name, function in contenders.items():
        function()
        calls[name] = max(1, round(seconds / _seconds_per_call(function, 3)))
    names, times = list(contenders), {name: [] for name in contenders}
    for index in range(rounds):
        shift = index % len(names)
        for name in names[shift:] + names[:shift]:
            times[name].append(_seconds_per_call(contenders[name], calls[name]))
    return times


def spread(values, digits=2):
    """Format the median, and the quartiles around it."""
    low, median, high = statistics.quantiles(values, n=4)
    return f"{median:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def header():
    print("| work | baseline | crossgrad | target | others |\n|---|---|---|---|---|")


def row(work, times, target):
    """Print ratios to the contender called "baseline"."""
    baseline = times["baseline"]
    ratios = {name: [a / b for a, b in zip(own, baseline, strict=True)] for name, own in times.items()}
    others = [name for name in times if name not in ("baseline", "crossgrad")]
    shown = ", ".join(f"{name} {statistics.median(ratios[name]):.2f}" for name in others)
    duration = f"{statistics.median(baseline) * 1e6:,.0f} µs"
    print(f"| {work} | {duration} | {spread(ratios['crossgrad'])} | {target:.2f} | {shown} |", flush=True)
