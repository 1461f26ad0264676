"""A training step of a wrapped model against the framework's own loop.

    python benchmarks/steps.py [torch predict keras gluon jax flax mixed]

A step takes a NumPy batch, does forward, backward and Adam, and returns the output and the input's gradient.
"""

import sys

from harness import header, installed, race, row

# isort: split
import numpy as np

import crossgrad as cg

SIZES = {"tiny": (2, 32, 8), "deep": (24, 64, 32), "wide": (4, 1024, 64)}
LR = 1e-5


class Task:
    def __init__(self, size, seed=0):
        self.depth, self.width, batch = SIZES[size]
        rng = np.random.default_rng(seed)
        shape = (self.depth, self.width, self.width)
        self.weights = rng.standard_normal(shape, "f")  # never in float64, which would set the peak memory
        self.weights *= (2 / self.width) ** 0.5
        self.X, self.targets = rng.normal(size=(2, batch, self.width)).astype("f")

    def wrapped_step(self, model, optimizer=None):
        optimizer = optimizer or cg.Adam(LR)

        def step():
            Y, backprop = model.begin_update(self.X)
            dX = backprop(Y - self.targets)
            model.finish_update(optimizer)
            return Y, dX

        return step


def checked(contenders):
    """Return the contenders, having seen that their third steps agree, and differ from their first."""
    results = {name: [step() for _ in range(3)] for name, step in contenders.items()}
    first, _, expected = results["baseline"]
    moved = np.linalg.norm(expected[0] - first[0])
    for name, (_, _, (Y, dX)) in results.items():
        assert np.linalg.norm(Y - expected[0]) < 0.05 * moved, f"{name} trains differently"
        assert np.linalg.norm(dX - expected[1]) < 0.05 * np.linalg.norm(dX), f"{name} gives another gradient"
    return contenders


def torch_network(task):
    import torch

    layers = []
    for weight in task.weights:
        layers += [torch.nn.Linear(task.width, task.width), torch.nn.ReLU()]
        layers[-2].load_state_dict({"weight": torch.tensor(weight.T), "bias": torch.zeros(task.width)})
    return torch.nn.Sequential(*layers)


def torch_loop(task, **options):
    import torch

    network = torch_network(task)
    optimizer = torch.optim.Adam(network.parameters(), LR, **options)

    def step():
        x = torch.from_numpy(task.X).requires_grad_()
        y = network(x)
        Y = y.detach().numpy()
        y.backward(torch.from_numpy(Y - task.targets))
        optimizer.step()
        optimizer.zero_grad()
        return Y, x.grad.numpy()

    return step


def torch_rows():
    for size, target in (("tiny", 1.25), ("deep", 1.10), ("wide", 1.05)):
        task = Task(size)
        contenders = {
            "baseline": torch_loop(task, fused=True),
            "crossgrad": task.wrapped_step(cg.wrap(torch_network(task))),
            "default Adam": torch_loop(task),
        }
        if installed("thinc"):
            from thinc.api import Adam, PyTorchWrapper

            contenders["Thinc"] = task.wrapped_step(
                PyTorchWrapper(torch_network(task)), Adam(LR, grad_clip=0)
            )
        # Several steps to a round, since page faults make single wide steps vary by a tenth.
        row(
            f"torch step, {size}",
            race(checked(contenders), seconds=0.25 if size == "wide" else 0.025),
            target,
        )


def predict_row(size, target):
    import torch

    task = Task(size)
    network, model = torch_network(task).eval(), cg.wrap(torch_network(task).eval())

    def native():
        with torch.no_grad():
            return network(torch.from_numpy(task.X)).numpy()

    contenders = {"baseline": native, "crossgrad": lambda: model.predict(task.X)}
    if installed("thinc"):
        from thinc.api import PyTorchWrapper

        peer = PyTorchWrapper(torch_network(task).eval())
        contenders["Thinc"] = lambda: peer.predict(task.X)
    for predict in contenders.values():
        np.testing.assert_allclose(predict(), native(), rtol=1e-5)
    row(f"torch predict, {size}", race(contenders), target)


def predict_rows():
    predict_row("tiny", 1.6)
    predict_row("deep", 1.10)


def keras_network(task):
    import keras

    layers = [keras.layers.Dense(task.width, "relu") for _ in task.weights]
    network = keras.Sequential([keras.Input((task.width,)), *layers])
    network.set_weights([array for weight in task.weights for array in (weight, np.zeros(task.width))])
    return network


def keras_loop(task, decorate):
    import keras
    import tensorflow as tf

    network, optimizer = keras_network(task), keras.optimizers.Adam(LR, epsilon=1e-8)

    @decorate
    def whole(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = network(x, training=True)
        dx, *grads = tape.gradient(y, [x, *network.trainable_variables], y - task.targets)
        optimizer.apply(grads, network.trainable_variables)
        return y, dx

    return lambda: [tensor.numpy() for tensor in whole(tf.constant(task.X))]


def keras_rows():
    import tensorflow as tf

    for size in ("tiny", "deep"):
        task = Task(size)
        contenders = {
            "baseline": keras_loop(task, tf.function),
            "crossgrad": task.wrapped_step(cg.wrap(keras_network(task))),
            "eager": keras_loop(task, lambda function: function),
        }
        row(f"Keras step, {size}", race(checked(contenders)), 1.3)


def gluon_network(task):
    from crossgrad_mxnet import import_mxnet

    mx = import_mxnet()
    network = mx.gluon.nn.HybridSequential()
    for weight in task.weights:
        network.add(layer := mx.gluon.nn.Dense(task.width, "relu", in_units=task.width))
        layer.initialize()
        layer.weight.set_data(mx.nd.array(weight.T))
    network.hybridize()
    return network


def gluon_rows():
    from crossgrad_mxnet import import_mxnet

    mx, task = import_mxnet(), Task("deep")
    network = gluon_network(task)
    trainer = mx.gluon.Trainer(network.collect_params(), "adam", {"learning_rate": LR})

    def native():
        x = mx.nd.array(task.X)
        x.attach_grad()
        with mx.autograd.record():
            y = network(x)
        Y = y.asnumpy()
        y.backward(mx.nd.array(Y - task.targets))
        trainer.step(1)
        mx.nd.waitall()
        return Y, x.grad.asnumpy()

    wrapped = task.wrapped_step(cg.wrap(gluon_network(task)))
    contenders = {"baseline": native, "crossgrad": lambda: (wrapped(), mx.nd.waitall())[0]}
    row("Gluon step, deep", race(checked(contenders)), 1.15)


def jax_apply(params, x):
    import jax

    for layer in params["layers"]:
        x = jax.nn.relu(x @ layer["weight"] + layer["bias"])
    return x


def jax_params(task):
    return {"layers": [{"weight": weight, "bias": np.zeros(task.width, "f")} for weight in task.weights]}


def jax_loop(task):
    import jax
    import optax

    adam = optax.adam(LR)
    params = jax.device_put(jax_params(task))
    carried = [params, adam.init(params)]

    @jax.jit
    def whole(params, state, x):
        y, vjp = jax.vjp(jax_apply, params, x)
        grads, dx = vjp(y - task.targets)
        updates, state = adam.update(grads, state)
        return y, dx, optax.apply_updates(params, updates), state

    def native():
        y, dx, *carried[:] = whole(*carried, task.X)
        return np.asarray(y), np.asarray(dx)

    return native


def jax_rows():
    task = Task("deep")
    model = cg.wrap(jax_apply, framework="jax", params=jax_params(task))
    contenders = {"baseline": jax_loop(task), "crossgrad": task.wrapped_step(model)}
    row("JAX step, deep", race(checked(contenders)), 1.4)


def flax_network(task):
    import jax
    from flax import nnx

    layers = []
    for weight in task.weights:
        layers += [nnx.Linear(task.width, task.width, rngs=nnx.Rngs(0)), jax.nn.relu]
        layers[-2].kernel[...] = jax.device_put(weight)
    return nnx.Sequential(*layers)


def flax_rows():
    task = Task("deep")
    contenders = {"baseline": jax_loop(task), "crossgrad": task.wrapped_step(cg.wrap(flax_network(task)))}
    row("Flax step, deep", race(checked(contenders)), 1.4)


def mixed_rows():
    tasks = [Task("deep", seed) for seed in range(3)]

    def layers():
        third = cg.wrap(jax_apply, framework="jax", params=jax_params(tasks[2]))
        return cg.wrap(torch_network(tasks[0])), cg.wrap(keras_network(tasks[1])), third

    alone, together = layers(), cg.chain(*layers())
    one_by_one = alone[2].predict(alone[1].predict(alone[0].predict(tasks[0].X)))
    np.testing.assert_allclose(together.predict(tasks[0].X), one_by_one, rtol=1e-5)
    steps = [task.wrapped_step(model) for task, model in zip(tasks, alone, strict=True)]
    contenders = {
        "baseline": lambda: [step() for step in steps],
        "crossgrad": tasks[0].wrapped_step(together),
    }
    row("torch, Keras and JAX chain, deep", race(contenders), 1.3)


ROWS = {
    "torch": (torch_rows, "torch"),
    "predict": (predict_rows, "torch"),
    "keras": (keras_rows, "tensorflow"),
    "gluon": (gluon_rows, "mxnet"),
    "jax": (jax_rows, "jax", "optax"),
    "flax": (flax_rows, "flax", "optax"),
    "mixed": (mixed_rows, "torch", "tensorflow", "jax"),
}

if __name__ == "__main__":
    header()
    for name in sys.argv[1:] or ROWS:
        rows, *modules = ROWS[name]
        if installed(*modules):
            rows()
