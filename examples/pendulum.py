"""A torch controller learns to swing a pendulum upright, by gradients through a JAX simulator."""

import argparse

import jax
import jax.numpy as jnp
import torch
from matplotlib.figure import Figure
from torch import nn
from tqdm import tqdm

import crossgrad as cg

SECONDS, DECISIONS, SUBSTEPS, MAX_TORQUE = 2.5, 25, 5, 12.0


def simulate(angle, speed, torque):
    """Advance to the next decision. An angle of 0 is upright."""
    dt = SECONDS / DECISIONS / SUBSTEPS

    def substep(_, state):
        speed = state[1] + dt * (9.81 * jnp.sin(state[0]) - 0.1 * state[1] + torque)
        return state[0] + dt * speed, speed

    return jax.lax.fori_loop(0, SUBSTEPS, substep, (angle, speed))


class ClosedLoop(nn.Module):
    def __init__(self):
        super().__init__()
        self.policy = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 1), nn.Tanh())
        self.pendulum = cg.embed(cg.wrap(simulate, framework="jax"), "torch")

    def forward(self, angle):
        angles, speed = [angle], torch.zeros_like(angle)
        for _ in range(DECISIONS):
            torque = MAX_TORQUE * self.policy(torch.stack([angle, speed / 4], dim=1))[:, 0]
            angle, speed = self.pendulum(angle, speed, torque)
            angles.append(angle)
        return torch.stack(angles)


def plot(runs, path):
    figure = Figure(figsize=(8, 3), layout="constrained")
    for axes, (title, angles) in zip(figure.subplots(1, 2, sharey=True), runs.items(), strict=True):
        axes.plot(torch.linspace(0, SECONDS, DECISIONS + 1), angles)
        axes.set(title=title, xlabel="time (s)")
    figure.axes[0].set_ylabel("angle from upright (rad)")
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--plot", default="pendulum.png")
    args = parser.parse_args()
    cg.seed(0)
    loop, starts = ClosedLoop(), torch.linspace(-3, 3, 8)
    optimizer = torch.optim.Adam(loop.parameters(), 1e-2)
    runs = {"before training": loop(starts).detach()}
    for _ in tqdm(range(args.steps), "training"):
        optimizer.zero_grad()
        loop(torch.empty(64).uniform_(-torch.pi, torch.pi)).square().mean().backward()
        nn.utils.clip_grad_norm_(loop.parameters(), 1.0)
        optimizer.step()
    runs["after training"] = loop(starts).detach()
    plot(runs, args.plot)
    for title, angles in runs.items():
        print(f"final angle {title}: {angles[-1].abs().mean():.3f}")


if __name__ == "__main__":
    main()
