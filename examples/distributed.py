"""Train a JAX layer in a torch model, on several processes.

    torchrun --nproc-per-node 2 examples/distributed.py [weights.npz]

An embedded model is an ordinary module, so DistributedDataParallel averages its gradients like any
other's. Run with plain `python`, the script trains on the whole batch and reaches the same weights.
"""

import os
import sys

import jax.numpy as jnp
import numpy as np
import torch
import torch.distributed as dist

import crossgrad as cg


def gated(params, x):
    return jnp.tanh(x @ params["weight"]) * params["gain"]


def main():
    rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))

    # Each process starts from its own weights, and takes rank 0's when the model is wrapped below.
    torch.manual_seed(rank)
    params = {"weight": torch.randn(8, 16) / 3, "gain": torch.ones(16)}
    guest = cg.wrap(gated, framework="jax", params=params)
    net = torch.nn.Sequential(cg.embed(guest, "torch"), torch.nn.Linear(16, 1))
    if size > 1:
        dist.init_process_group("gloo")
        net = torch.nn.parallel.DistributedDataParallel(net)

    X = torch.randn(96, 8, generator=torch.Generator().manual_seed(0))
    Y = X[:, :1] * X[:, 1:2]
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9)
    for step in range(31):
        loss = torch.nn.functional.mse_loss(net(X[rank::size]), Y[rank::size])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if rank == 0 and step % 10 == 0:
            print(f"step {step}: loss {loss.item():.3f}")

    if rank == size - 1 and len(sys.argv) > 1:  # every rank has the same weights
        np.savez(sys.argv[1], **guest.get_params())
    if size > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
