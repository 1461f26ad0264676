"""Each host's own training loop, behind one interface, so that a test can be written once for all.

A loop trains `tanh dense -> guest -> tanh dense` with plain SGD on the mean squared error.
"""

import numpy as np

import crossgrad as cg
from support.networks import dense

HOSTS = ["torch", "tensorflow", "mxnet", "jax", "thinc"]


def train(host, model, before, after, batches, lr, calls=1):
    """Return each step's loss, the two native layers' trained weights, and the host layer.

    `before` and `after` are `(weight, bias)` pairs. The guest is applied `calls` times in a row.
    """
    layer = cg.embed(model, host)
    losses, weights = globals()[f"_train_{host}"](layer, before, after, batches, lr, calls)
    return np.array(losses), [np.array(w) for w in weights], layer


def predict(host, layer, *inputs):
    """Return the layer's output in inference mode, as NumPy's."""
    if host == "jax":
        import jax

        return cg.convert(jax.jit(layer)(layer.params, *inputs), "numpy")
    if host == "thinc":
        return layer.predict(inputs[0] if len(inputs) == 1 else inputs)
    if host == "torch":
        layer.eval()
    return cg.convert(layer(*cg.convert(inputs, host, copy=True)), "numpy")


def _train_torch(layer, before, after, batches, lr, calls):
    import torch

    first, last = dense("torch", *before), dense("torch", *after)
    net = torch.nn.Sequential(first, *[layer] * calls, last)
    optimizer = torch.optim.SGD(net.parameters(), lr)
    losses = []
    for X, Y in batches:
        loss = torch.nn.functional.mse_loss(net(torch.tensor(X)), torch.tensor(Y))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses, [w.detach().numpy().T for each in (first, last) for w in each.parameters()]


def _train_tensorflow(layer, before, after, batches, lr, calls):
    import keras

    first, last = dense("tensorflow", *before), dense("tensorflow", *after)
    inputs = keras.Input((len(before[0]),))
    hidden = first(inputs)
    for _ in range(calls):
        hidden = layer(hidden)
    net = keras.Model(inputs, last(hidden))
    net.compile(keras.optimizers.SGD(lr), "mse")
    X, Y = map(np.concatenate, zip(*batches, strict=True))
    means = []
    log = keras.callbacks.LambdaCallback(on_train_batch_end=lambda _, logs: means.append(logs["loss"]))
    net.fit(X, Y, batch_size=len(batches[0][0]), shuffle=False, verbose=0, callbacks=[log])
    losses = np.diff([0, *(mean * count for count, mean in enumerate(means, 1))])  # Keras logs running means
    return losses, first.get_weights() + last.get_weights()


def _train_mxnet(layer, before, after, batches, lr, calls):
    from crossgrad_mxnet import import_mxnet

    mx = import_mxnet()
    first, last = dense("mxnet", *before), dense("mxnet", *after)
    net = mx.gluon.nn.Sequential()
    net.add(first, *[layer] * calls, last)
    trainer = mx.gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": lr})
    losses = []
    for X, Y in batches:
        with mx.autograd.record():
            loss = ((net(mx.nd.array(X)) - mx.nd.array(Y)) ** 2).mean()
        loss.backward()
        trainer.step(1)
        losses.append(loss.asscalar())
    return losses, [p.data().asnumpy().T for each in (first, last) for p in (each.weight, each.bias)]


def _train_jax(layer, before, after, batches, lr, calls):
    import jax
    import jax.numpy as jnp
    import optax

    def loss_of(weights, state, key, X, Y):
        first, own, last = weights
        hidden = jnp.tanh(X @ first[0] + first[1])
        for subkey in jax.random.split(key, calls):
            hidden, state = layer.train(own, state, subkey, hidden)
        return jnp.mean((jnp.tanh(hidden @ last[0] + last[1]) - Y) ** 2), state

    @jax.jit
    def step(weights, state, moments, key, X, Y):
        (loss, state), grads = jax.value_and_grad(loss_of, has_aux=True)(weights, state, key, X, Y)
        updates, moments = optimizer.update(grads, moments)
        return optax.apply_updates(weights, updates), state, moments, loss

    optimizer = optax.sgd(lr)
    weights, state, losses = (before, layer.params, after), layer.state, []
    moments = optimizer.init(weights)
    for index, (X, Y) in enumerate(batches):
        weights, state, moments, loss = step(weights, state, moments, jax.random.key(index), X, Y)
        losses.append(float(loss))
    layer.params, layer.state = weights[1], state
    return losses, [*weights[0], *weights[2]]


def _train_thinc(layer, before, after, batches, lr, calls):
    import thinc.api

    first, last = dense("thinc", *before), dense("thinc", *after)
    net = thinc.api.chain(first, *[layer] * calls, last)
    optimizer = thinc.api.SGD(lr, L2=0.0, grad_clip=0.0, use_averages=False)
    losses = []
    for X, Y in batches:
        output, backprop = net.begin_update(X)
        backprop(2 * (output - Y) / Y.size)
        net.finish_update(optimizer)
        losses.append(np.mean((output - Y) ** 2))
    return losses, [each.layers[0].get_param(name).T for each in (first, last) for name in "Wb"]
