"""An Adam step on a loss with a gradient penalty, through `embed` and in each framework alone.

    python benchmarks/penalty.py [GUEST-in-HOST ...]

The loss is half the squared error, plus half the squared gradient of the outputs' sum by the input.
"""

import sys

from hosting import PAIRS, time_rows
from steps import LR, jax_apply, jax_params, keras_network, torch_network

# isort: split
import numpy as np


def torch_step(task, layer=None):
    import torch

    network = torch_network(task) if layer is None else layer
    optimizer = torch.optim.Adam(network.parameters(), LR, fused=True)
    targets = torch.from_numpy(task.targets)

    def step():
        x = torch.from_numpy(task.X).requires_grad_()
        y = network(x)
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        loss = ((y - targets).square().sum() + slope.square().sum()) / 2
        loss.backward(inputs=list(network.parameters()))
        optimizer.step()
        optimizer.zero_grad()
        return y.detach().numpy(), slope.detach().numpy()

    return step


def tensorflow_step(task, layer=None):
    import keras
    import tensorflow as tf

    network = keras_network(task) if layer is None else layer
    optimizer = keras.optimizers.Adam(LR, epsilon=1e-8)

    @tf.function
    def whole(x):
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                inner.watch(x)
                y = network(x, training=True)
            slope = inner.gradient(y, x)
            loss = tf.nn.l2_loss(y - task.targets) + tf.nn.l2_loss(slope)
        optimizer.apply(outer.gradient(loss, network.trainable_variables), network.trainable_variables)
        return y, slope

    return lambda: [tensor.numpy() for tensor in whole(tf.constant(task.X))]


def jax_step(task, f=None):
    import jax
    import optax

    def loss(params, x):
        def apply(x):
            return jax_apply(params, x) if f is None else f.train(params, {}, jax.random.key(0), x)[0]

        y, pull = jax.vjp(apply, x)
        (slope,) = pull(jax.numpy.ones_like(y))
        return (((y - task.targets) ** 2).sum() + (slope**2).sum()) / 2, (y, slope)

    def whole(params, moments, x):
        grads, (y, slope) = jax.grad(loss, has_aux=True)(params, x)
        updates, moments = adam.update(grads, moments)
        return y, slope, optax.apply_updates(params, updates), moments

    adam, compiled = optax.adam(LR), jax.jit(whole, donate_argnums=(0, 1))
    params = jax.tree.map(jax.numpy.array, jax_params(task)) if f is None else f.params
    carried = [params, adam.init(params)]

    def step():
        y, slope, *carried[:] = jax.block_until_ready(compiled(*carried, task.X))
        return np.asarray(y), np.asarray(slope)

    return step


STEPS = {"torch": torch_step, "tensorflow": tensorflow_step, "jax": jax_step}

if __name__ == "__main__":
    chosen = [tuple(word.split("-in-")) for word in sys.argv[1:]]
    time_rows(chosen or PAIRS, STEPS, targets={"deep": 2})
