"""A step of SGD on a GPU through wrap, embed and translate, against the host alone, and then `convert`.

    python benchmarks/gpu.py [--device gpu:0] [--sizes tiny deep wide] [--rounds 15]

It covers torch, JAX and CuPy, as far as they are installed. The arrays start and end on the device, and each
timed call waits until the device has finished.
"""

import argparse
import functools
import itertools
import os
import statistics

from harness import installed, race, spread
from steps import LR, SIZES, Task, checked, jax_apply, jax_params, torch_network

import crossgrad as cg

# The harness keeps to one core, where a thread that waits for the GPU would hold up those that feed it.
if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, range(os.cpu_count()))
# JAX would take most of the memory, and would round its products where torch does not.
os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false", JAX_DEFAULT_MATMUL_PRECISION="highest")


def place(array, framework, device):
    with cg.use_ops(framework, device) as ops:
        return ops.asarray(array)


def finished(framework, arrays):
    """Return a framework's arrays once the device has computed them."""
    if framework == "jax":
        import jax

        return jax.block_until_ready(arrays)
    if framework == "cupy":
        arrays[0].device.synchronize()
    elif arrays[0].is_cuda:
        import torch

        torch.cuda.synchronize(arrays[0].device)
    return arrays


def wrapped(task, framework, device):
    if framework == "torch":
        return cg.wrap(torch_network(task), device=device)
    return cg.wrap(jax_apply, framework="jax", params=jax_params(task), device=device)


def wrapped_step(model, X, targets):
    optimizer = cg.SGD(LR)

    def step():
        Y, backprop = model.begin_update(X)
        dX = backprop(Y - targets)
        model.finish_update(optimizer)
        return Y, dX

    return step


def torch_step(task, layer, X, targets):
    import torch

    network = (torch_network(task) if layer is None else layer).to(X.device)
    optimizer = torch.optim.SGD(network.parameters(), LR)

    def step():
        x = X.detach().requires_grad_()
        y = network(x)
        y.backward(y.detach() - targets)
        optimizer.step()
        optimizer.zero_grad()
        return y.detach(), x.grad

    return step


def jax_step(task, layer, X, targets):
    import jax

    @jax.jit
    def whole(params, x, targets):
        y, pull_back = jax.vjp(jax_apply if layer is None else layer, params, x)
        grads, dx = pull_back(y - targets)
        return jax.tree.map(lambda weight, grad: weight - LR * grad, params, grads), y, dx

    params = jax.device_put(jax_params(task) if layer is None else layer.params, X.device)

    def step():
        nonlocal params
        params, y, dx = whole(params, X, targets)
        return y, dx

    return step


HOST_STEPS = {"torch": torch_step, "jax": jax_step}


def contenders_in(host, guests, task, device):
    """Return the host's own step, and each way of taking the same step with crossgrad."""
    batch = place(task.X, host, device), place(task.targets, host, device)
    steps = {
        "baseline": HOST_STEPS[host](task, None, *batch),
        "wrap": wrapped_step(wrapped(task, host, device), *batch),
    }
    for guest in guests:
        embedded = cg.embed(wrapped(task, guest, device), host)
        translated = cg.translate(wrapped(task, guest, device), host, task.X)
        steps[f"embed {guest}"] = HOST_STEPS[host](task, embedded, *batch)
        steps[f"translate {guest}"] = HOST_STEPS[host](task, translated, *batch)
    checked({name: lambda step=step: cg.convert(step(), "numpy") for name, step in steps.items()})
    return {name: lambda step=step: finished(host, step()) for name, step in steps.items()}


def step_rows(hosts, options):
    print("| host | size | way in | host's step | against it |\n|---|---|---|---|---|")
    for host, size in itertools.product(hosts, options.sizes):
        guests = [guest for guest in hosts if guest != host]
        times = race(contenders_in(host, guests, Task(size), options.device), options.rounds)
        baseline = times.pop("baseline")
        for name, own in times.items():
            ratios = [a / b for a, b in zip(own, baseline, strict=True)]
            duration = f"{statistics.median(baseline) * 1e6:,.0f} µs"
            print(f"| {host} | {size} | {name} | {duration} | {spread(ratios)} |", flush=True)


def converted(array, target):
    return finished(target, [cg.convert(array, target)])


def convert_rows(frameworks, options):
    print("\n| convert | bytes | µs |\n|---|---|---|")
    for size, (source, target) in itertools.product(options.sizes, itertools.permutations(frameworks, 2)):
        values = Task(size).weights
        convert = functools.partial(converted, place(values, source, options.device), target)
        times = [seconds * 1e6 for seconds in race({"convert": convert}, options.rounds)["convert"]]
        print(f"| {source} to {target} | {values.nbytes:,} | {spread(times, 0)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--device", default="gpu:0")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    hosts = [name for name in HOST_STEPS if installed(name)]
    if not hosts:
        parser.error("this needs torch or JAX")
    print(f"On {options.device}. Each figure is a median, with its quartiles.\n")
    step_rows(hosts, options)
    convert_rows([*hosts, "cupy"] if installed("cupy") and options.device != "cpu" else hosts, options)


if __name__ == "__main__":
    main()
