"""A whole Adam step through `embed`, against the same network written in the host and in the guest.

    python benchmarks/hosting.py [time memory] [GUEST-in-HOST ...]

A callback cannot beat the guest's own framework, so the target is set against the slower native step.
"""

import functools
import itertools
import resource
import statistics
import subprocess
import sys

from harness import race, spread
from steps import LR, SIZES, Task, checked, jax_apply, jax_params, keras_network, torch_network

# isort: split
import numpy as np

import crossgrad as cg

PAIRS = [(guest, host) for host, guest in itertools.permutations(("torch", "tensorflow", "jax"), 2)]
TARGETS = {"tiny": 2.5, "deep": 1.5, "wide": 1.2}
LARGE = (6, 2048, 16)  # 100 MB of weights


def torch_step(task, layer=None):
    import torch

    network = torch_network(task) if layer is None else layer
    optimizer = torch.optim.Adam(network.parameters(), LR, fused=True)
    targets = torch.from_numpy(task.targets)

    def step():
        x = torch.from_numpy(task.X).requires_grad_()
        y = network(x)
        y.backward(y.detach() - targets)
        optimizer.step()
        optimizer.zero_grad()
        return y.detach().numpy(), x.grad.numpy()

    return step


def tensorflow_step(task, layer=None):
    import keras
    import tensorflow as tf

    network = keras_network(task) if layer is None else layer
    optimizer = keras.optimizers.Adam(LR, epsilon=1e-8)

    @tf.function
    def whole(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = network(x, training=True)
        dx, *grads = tape.gradient(y, [x, *network.trainable_variables], y - task.targets)
        optimizer.apply(grads, network.trainable_variables)
        return y, dx

    return lambda: [tensor.numpy() for tensor in whole(tf.constant(task.X))]


def jax_forward(f, params, x):
    import jax

    return jax_apply(params, x) if f is None else f.train(params, {}, jax.random.key(0), x)[0]


def jitted_adam_step(task, f, gradients):
    """`gradients(params, x)` returns the weights' gradients, and the arrays that the step returns."""
    import jax
    import optax

    def whole(params, moments, x):
        grads, results = gradients(params, x)
        updates, moments = adam.update(grads, moments)
        return results, optax.apply_updates(params, updates), moments

    adam, compiled = optax.adam(LR), jax.jit(whole, donate_argnums=(0, 1))
    params = jax.tree.map(jax.numpy.array, jax_params(task)) if f is None else f.params
    carried = [params, adam.init(params)]

    def step():
        results, *carried[:] = jax.block_until_ready(compiled(*carried, task.X))
        return tuple(map(np.asarray, results))

    return step


def jax_step(task, f=None):
    import jax

    def gradients(params, x):
        y, pull = jax.vjp(functools.partial(jax_forward, f), params, x)
        grads, dx = pull(y - task.targets)
        return grads, (y, dx)

    return jitted_adam_step(task, f, gradients)


STEPS = {"torch": torch_step, "tensorflow": tensorflow_step, "jax": jax_step}
GUESTS = {
    "torch": torch_network,
    "tensorflow": keras_network,
    "jax": lambda task: cg.wrap(jax_apply, framework="jax", params=jax_params(task)),
}


def embedded_step(task, guest, host, steps=STEPS):
    return steps[host](task, cg.embed(GUESTS[guest](task), host))


def time_rows(pairs, steps, targets):
    print("| guest in host | size | host's step | against the host | against the slower | target |")
    print("|---|---|---|---|---|---|")
    for (guest, host), size in itertools.product(pairs, targets):
        task = Task(size)
        contenders = {
            "baseline": steps[host](task),
            "guest": steps[guest](task),
            "crossgrad": embedded_step(task, guest, host, steps),
        }
        times = race(checked(contenders), rounds=15, seconds=0.1 if size == "wide" else 0.025)
        slower = max("baseline", "guest", key=lambda name: statistics.median(times[name]))
        against_host, against_slower = (
            np.divide(times["crossgrad"], times[name]) for name in ("baseline", slower)
        )
        print(
            f"| {guest} in {host} | {size} | {statistics.median(times['baseline']) * 1e6:,.0f} µs "
            f"| {spread(against_host)} | {spread(against_slower)} | {targets[size]} |",
            flush=True,
        )


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def measure_memory(guest, host, contender):
    """Print how far three steps raise the peak, in a process that has already run both frameworks."""
    SIZES["large"] = LARGE
    embedded_step(Task("tiny"), guest, host)()
    before = peak_megabytes()
    task = Task("large")
    step = embedded_step(task, guest, host) if contender == "crossgrad" else STEPS[host](task)
    task.weights = None
    for _ in range(3):
        step()
    print(peak_megabytes() - before)


def memory_rows(pairs):
    depth, width, _ = LARGE
    weights = depth * width * width * 4 / 2**20
    print("\n| guest in host | host's own peak | embedded | ratio | more copies of the weights |")
    print("|---|---|---|---|---|")
    for guest, host in pairs:
        own, ours = (
            float(subprocess.check_output([sys.executable, __file__, "--peak", guest, host, contender]))
            for contender in ("baseline", "crossgrad")
        )
        print(
            f"| {guest} in {host} | {own:,.0f} MiB | {ours:,.0f} MiB | {ours / own:.2f} "
            f"| {(ours - own) / weights:.1f} |",
            flush=True,
        )


def main(*words):
    chosen = [tuple(word.split("-in-")) for word in words if "-in-" in word]
    # Memory comes first, since a new process starts from its parent's peak.
    if "time" not in words or "memory" in words:
        memory_rows(chosen or [("torch", "torch"), *PAIRS])
        print()
    if "memory" not in words or "time" in words:
        time_rows(chosen or PAIRS, STEPS, TARGETS)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--peak"]:
        measure_memory(*sys.argv[2:])
    else:
        main(*sys.argv[1:])
