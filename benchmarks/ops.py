"""What a portable operation costs beyond the framework's own call, on 4 x 4 float32 arrays.

python benchmarks/ops.py [FRAMEWORK ...]
"""

import statistics
import sys
import time

import harness  # before any framework
import numpy as np

import crossgrad as cg

ROUNDS, CALLS = 21, 100
BUDGET = 2.0  # microseconds

PORTABLE = {
    "exp": "ops.exp(x)",
    "tanh": "ops.tanh(x)",
    "relu": "ops.relu(x)",
    "multiply": "ops.multiply(x, y)",
    "where": "ops.where(mask, x, y)",
    "sum": "ops.sum(x, 1)",
    "max": "ops.max(x, 1)",
    "reshape": "ops.reshape(x, (2, 8))",
    "concat": "ops.concat([x, y], 1)",
    "matmul": "ops.matmul(x, y)",
}

# Each framework's module, and its own spelling of the calls above, in their order.
NATIVE = {
    "numpy": (
        "numpy",
        "m.exp(x); m.tanh(x); m.maximum(x, 0); m.multiply(x, y); m.where(mask, x, y); m.sum(x, 1); "
        "m.max(x, 1); m.reshape(x, (2, 8)); m.concatenate([x, y], 1); m.matmul(x, y)",
    ),
    "torch": (
        "torch",
        "m.exp(x); m.tanh(x); m.relu(x); m.multiply(x, y); m.where(mask, x, y); m.sum(x, 1); "
        "m.amax(x, 1); m.reshape(x, (2, 8)); m.cat([x, y], 1); m.matmul(x, y)",
    ),
    "tensorflow": (
        "tensorflow",
        "m.exp(x); m.tanh(x); m.nn.relu(x); m.multiply(x, y); m.where(mask, x, y); m.reduce_sum(x, 1); "
        "m.reduce_max(x, 1); m.reshape(x, (2, 8)); m.concat([x, y], 1); m.matmul(x, y)",
    ),
    "mxnet": (
        "mxnet",
        "m.nd.exp(x); m.nd.tanh(x); m.nd.relu(x); m.nd.broadcast_mul(x, y); "
        "m.nd.where(mask.astype('f'), x, y); "
        "m.nd.sum(x, 1); m.nd.max(x, 1); m.nd.reshape(x, (2, 8)); m.nd.concat(x, y, dim=1); "
        "m.nd.linalg.gemm2(x, y)",
    ),
    "jax": (
        "jax",
        "m.numpy.exp(x); m.numpy.tanh(x); m.nn.relu(x); m.numpy.multiply(x, y); m.numpy.where(mask, x, y); "
        "m.numpy.sum(x, 1); m.numpy.max(x, 1); m.numpy.reshape(x, (2, 8)); m.numpy.concat([x, y], axis=1); "
        "m.numpy.matmul(x, y)",
    ),
}


def microseconds(call):
    """Return the calling thread's CPU time for one call, which other processes disturb least."""
    start = time.thread_time()
    for _ in range(CALLS):
        call()
    return (time.thread_time() - start) / CALLS * 1e6


def measure(framework):
    ops = cg.get_ops(framework)
    module, calls = NATIVE[framework]
    x, y = (ops.asarray(values, "float32") for values in np.random.default_rng(0).normal(size=(2, 4, 4)))
    names = {"ops": ops, "m": sys.modules[module], "x": x, "y": y, "mask": ops.asarray(np.eye(4, dtype=bool))}
    for (name, ours), theirs in zip(PORTABLE.items(), calls.split("; "), strict=True):
        native, portable = (eval(f"lambda: {source}", names) for source in (theirs, ours))
        np.testing.assert_allclose(ops.to_numpy(portable()), ops.to_numpy(native()), rtol=1e-6)
        pairs = [(microseconds(native), microseconds(portable)) for _ in range(ROUNDS)]
        low, extra, high = statistics.quantiles([b - a for a, b in pairs])
        print(
            f"| {framework} | `{name}` | {statistics.median(a for a, _ in pairs):.1f} "
            f"| {statistics.median(b / a for a, b in pairs):.2f} "
            f"| {extra:+.1f} | {low:+.1f} to {high:+.1f} |",
            flush=True,
        )
        yield extra


def main(frameworks):
    print("| framework | operation | native, µs | ratio | extra, µs | middle half of the rounds, µs |")
    print("|---|---|---|---|---|---|")
    extras = [extra for framework in frameworks for extra in measure(framework)]
    print(f"\n{sum(extra <= BUDGET for extra in extras)} of {len(extras)} cost at most {BUDGET:g} µs extra.")


if __name__ == "__main__":
    main(sys.argv[1:] or [name for name in NATIVE if harness.installed(name)])
