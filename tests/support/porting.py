"""Uses a ported model as its owner would: in a process that has neither crossgrad nor the source."""

import subprocess
import sys

import numpy as np

import crossgrad as cg

from .processes import run_code, xla_flags

RATE = 0.1
_FRAMEWORKS = {
    "torch": ["torch", "transformers"],
    "tensorflow": ["tensorflow", "keras"],
    "jax": ["jax", "flax"],
    "mxnet": ["mxnet"],
}

# Each of these finds `Y` in inference mode, and the `variables` after one step of SGD.
_STEPS = {
    "torch": """
import torch
Y = model.eval()(torch.tensor(X)).detach()
((model.train()(torch.tensor(X)) - torch.tensor(targets)).square().sum() / 2).backward()
torch.optim.SGD(model.parameters(), RATE).step()
variables = model.state_dict()
""",
    "tensorflow": """
import keras, tensorflow as tf
net = keras.Sequential([keras.Input(X.shape[1:], dtype=X.dtype), model])
Y = net.predict_on_batch(X)
net.compile(keras.optimizers.SGD(RATE), lambda targets, Y: tf.reduce_sum((Y - targets) ** 2) / 2)
net.train_on_batch(X, targets)
variables = {name: each.numpy() for name, each in model.named_variables.items()}
""",
    "jax": """
import jax
Y = jax.jit(model)(model.params, X)
def loss(params):
    Y, state = model.train(params, model.state, jax.random.key(0), X)
    return ((Y - targets) ** 2).sum() / 2, state
grads, state = jax.jit(jax.grad(loss, has_aux=True))(model.params)
variables = state | {name: value - RATE * grads[name] for name, value in model.params.items()}
""",
}


def assert_trains_alone_like(model, host, folder, X, tolerance=1e-4):
    """Compare the output and a training step. The model takes the step too. It must not draw."""
    Y = model.predict(X)
    targets = np.random.default_rng(0).standard_normal(Y.shape).astype(Y.dtype)
    np.savez(folder.parent / "given.npz", X=X, targets=targets)
    script = f"""
import numpy as np
from {folder.name}.model import load
model, RATE, (X, targets) = load(), {RATE}, np.load("given.npz").values()
{_STEPS[host]}
np.savez("found.npz", Y=Y, **variables)
"""
    others = [module for name, modules in _FRAMEWORKS.items() if name != host for module in modules]
    flags = xla_flags() if host == "jax" else {}
    run_code(script, without=["crossgrad", *others], cwd=folder.parent, **flags)
    found = dict(np.load(folder.parent / "found.npz"))
    np.testing.assert_allclose(found.pop("Y"), Y, rtol=0, atol=1e-4 * np.abs(Y).max())

    before = model.get_params() | model.get_state()
    Y, backprop = model.begin_update(X)
    backprop(Y - targets)
    model.finish_update(cg.SGD(RATE))
    assert found.keys() == before.keys()
    for after in filter(None, (model.get_params(), model.get_state())):
        change, error = (
            np.linalg.norm(np.concatenate([np.ravel(after[name] - other[name]) for name in after]))
            for other in (before, found)
        )
        assert error < tolerance * change, error / change


def assert_clean(folder):
    """ruff's defaults, and a few stricter families."""
    stricter = ["--extend-select", "E,W,I,B,UP,SIM,C4", "--line-length", "110"]
    for options in ([], stricter):
        command = [sys.executable, "-m", "ruff", "check", "--isolated", "--no-cache", *options, folder]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr


def functions_in(folder):
    """Return the names of the functions that stand for the source's blocks."""
    lines = (folder / "model.py").read_text().splitlines()
    return [line[4:].partition("(")[0] for line in lines if line.startswith("def ") and "(scope, " in line]
