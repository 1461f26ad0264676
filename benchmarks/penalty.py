"""An Adam step on a loss with a gradient penalty, through `embed` and in each framework alone.

    python benchmarks/penalty.py [GUEST-in-HOST ...]

The loss is half the squared error, plus half the squared gradient of the outputs' sum by the input.
"""

import sys

from hosting import PAIRS, jax_forward, jitted_adam_step, time_rows
from steps import LR, keras_network, torch_network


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

    def loss(params, x):
        y, pull = jax.vjp(lambda x: jax_forward(f, params, x), x)
        (slope,) = pull(jax.numpy.ones_like(y))
        return (((y - task.targets) ** 2).sum() + (slope**2).sum()) / 2, (y, slope)

    return jitted_adam_step(task, f, jax.grad(loss, has_aux=True))


STEPS = {"torch": torch_step, "tensorflow": tensorflow_step, "jax": jax_step}

if __name__ == "__main__":
    chosen = [tuple(word.split("-in-")) for word in sys.argv[1:]]
    time_rows(chosen or PAIRS, STEPS, targets={"deep": 2})
