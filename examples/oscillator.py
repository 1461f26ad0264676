"""A JAX network solves a damped oscillator's equation, under a physics loss that is written in torch."""

import argparse
import math

import jax.numpy as jnp
import numpy as np
import torch
from matplotlib.figure import Figure
from tqdm import tqdm

import crossgrad as cg

# x'' + 2 DAMPING x' + FREQUENCY² x = 0, with x(0) = 1 and x'(0) = 0, for a time from 0 to 1.
DAMPING, FREQUENCY, WIDTH = 1.5, 12.0, 32


def network(params, time):
    hidden = jnp.sin(time[:, None] * params["rates"] + params["phases"])
    return jnp.tanh(hidden @ params["mixing"]) @ params["readout"]


def first_weights(generator):
    weights = {
        "rates": generator.normal(scale=8, size=WIDTH),
        "phases": generator.uniform(-math.pi, math.pi, WIDTH),
        "mixing": generator.normal(scale=0.5 / math.sqrt(WIDTH), size=(WIDTH, WIDTH)),
        "readout": generator.normal(scale=0.1 / math.sqrt(WIDTH), size=WIDTH),
    }
    return {name: weight.astype(np.float32) for name, weight in weights.items()}


def physics_loss(position_at, time):
    """No solution is given: only the equation, and how the motion starts."""
    position = position_at(time)
    (speed,) = torch.autograd.grad(position.sum(), time, create_graph=True)
    (acceleration,) = torch.autograd.grad(speed.sum(), time, create_graph=True)
    residual = (acceleration + 2 * DAMPING * speed) / FREQUENCY**2 + position
    return 10 * residual.square().mean() + (position[0] - 1) ** 2 + (speed[0] / FREQUENCY) ** 2


def exact(time):
    rate = math.sqrt(FREQUENCY**2 - DAMPING**2)
    return torch.exp(-DAMPING * time) * (torch.cos(rate * time) + DAMPING / rate * torch.sin(rate * time))


def plot(time, learnt, path):
    figure = Figure(figsize=(6, 3), layout="constrained")
    axes = figure.subplots()
    axes.plot(time, exact(time), color="0.75", linewidth=5, label="exact solution")
    axes.plot(time, learnt, label="JAX network")
    axes.set(xlabel="time (s)", ylabel="position")
    axes.legend()
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--plot", default="oscillator.png")
    args = parser.parse_args()
    layer = cg.embed(
        cg.wrap(network, framework="jax", params=first_weights(np.random.default_rng(0))), "torch"
    )
    optimizer = torch.optim.Adam(layer.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-2, total_steps=args.steps)
    points, time = torch.linspace(0, 1, 64, requires_grad=True), torch.linspace(0, 1, 200)
    before = layer(time).detach()
    for _ in tqdm(range(args.steps), "training"):
        optimizer.zero_grad()
        physics_loss(layer, points).backward()
        optimizer.step()
        schedule.step()
    after = layer(time).detach()
    plot(time, after, args.plot)
    print(f"largest error before training: {(before - exact(time)).abs().max():.4f}")
    print(f"largest error after training: {(after - exact(time)).abs().max():.4f}")


if __name__ == "__main__":
    main()
